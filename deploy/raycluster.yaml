# A lasting cluster for KubeRay 1.7. It needs the image in a registry that the nodes can pull from,
# and a ReadWriteMany claim named haloband-data.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: haloband
spec:
  rayVersion: "2.61.0"
  # KubeRay keeps the token in a Secret named after the cluster.
  authOptions:
    mode: token
  # Actors that wait for a CPU bring up workers, so give jobs --workers.
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      resources: '"{\"TPU\": 0}"'
    template:
      spec:
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: head
            image: &image haloband:0.3.0
            securityContext: &unprivileged
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - name: data
            persistentVolumeClaim:
              claimName: haloband-data
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 4Gi}
  workerGroupSpecs:
    # Workers may be spot machines. The head may not.
    - groupName: cpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 32
      rayStartParams:
        resources: '"{\"TPU\": 0}"'
      template:
        spec:
          securityContext: *user
          containers:
            - name: worker
              image: *image
              securityContext: *unprivileged
              resources:
                requests: {cpu: "8", memory: 12Gi}
                limits: {cpu: "8", memory: 12Gi}
              volumeMounts: *mounts
          volumes: *volumes
