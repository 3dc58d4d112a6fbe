# One image serves as Ray head, Ray worker, service and command line. From the checkout:
#   docker build -f deploy/Dockerfile -t haloband .
#   docker build -f deploy/Dockerfile --target gpu -t haloband:gpu .

FROM python:3.11-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY planner planner
COPY workers workers
COPY service service
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim-bookworm AS base
# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 haloband \
    && install --directory --owner haloband /data /state
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[cluster,fits,s3]"
# Without the file and the report address, Ray's head asks cloud metadata addresses where it runs
# and sends one usage report, even with usage statistics off.
RUN echo '{}' > /home/haloband/ray_bootstrap_config.yaml
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
WORKDIR /data
CMD ["haloband", "--help"]

# The gpu extra brings CUDA's libraries, and the container runtime the driver.
FROM base AS gpu
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000
