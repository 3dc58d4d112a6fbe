# One batch on a cluster of its own, for KubeRay 1.7. It needs what raycluster.yaml needs, and a
# manifest at /data/jobs.json.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: haloband-batch
spec:
  entrypoint: haloband batch /data/jobs.json
  # A second try gets a new cluster, skips the finished targets and resumes the others.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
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
        replicas: 4
        minReplicas: 0
        maxReplicas: 4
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
