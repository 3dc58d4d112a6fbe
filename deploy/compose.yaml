# A Ray head, its workers and the service, on one host. From the checkout:
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32) HALOBAND_TOKEN=$(openssl rand -hex 32)
#   HALOBAND_DATA=/srv/images docker compose -f deploy/compose.yaml up --build
name: haloband

x-ray-token: &ray-token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret}

x-node: &node
  image: haloband
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 2gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *ray-token
  # Actors read and write files themselves, uploads included, so every node has the same paths.
  volumes:
    - ${HALOBAND_DATA:?set it to a folder that user 1000 can write}:/data
    - state:/state

x-joins-head: &joins-head
  depends_on:
    head:
      condition: service_healthy

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - ray
      - start
      - --block
      - --head
      - --port=6379
      - --num-cpus=0
      - '--resources={"TPU": 0}'
      - --dashboard-host=0.0.0.0
      - --disable-usage-stats
    # The Jobs API, for this host only.
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      timeout: 10s
      start_period: 60s

  worker:
    <<: [*node, *joins-head]
    command:
      - ray
      - start
      - --block
      - --address=head:6379
      - --num-cpus=${HALOBAND_WORKER_CPUS:-2}
      - '--resources={"TPU": 0}'
    deploy:
      replicas: ${HALOBAND_WORKERS:-2}

  service:
    <<: [*node, *joins-head]
    environment:
      <<: *ray-token
      HALOBAND_TOKEN: ${HALOBAND_TOKEN:?set it to a random secret}
      TINI_KILL_PROCESS_GROUP: "1"
    # A driver needs a Ray node beside it. When either ends, the container starts again.
    command:
      - bash
      - -c
      - |
        trap wait TERM
        ray start --block --address=head:6379 --num-cpus=0 --resources='{"TPU": 0}' &
        haloband serve --host 0.0.0.0 --cluster head:6379 --state-dir /state --data-root /data &
        wait -n
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8000/readyz"]
      interval: 10s
      start_period: 60s

volumes:
  state:
