# From the project's root:
#   docker build -f deploy/Dockerfile --target cpu -t autodeploy .
#   docker build -f deploy/Dockerfile --target gpu -t autodeploy .
ARG BASE=python:3.12-slim-bookworm
ARG TORCH=2.13.0

FROM ${BASE} AS wheel
COPY . /source
RUN /source/deploy/build-wheel.sh /wheel

FROM ${BASE} AS base
RUN useradd --uid 10001 --user-group --home-dir /var/cache/autodeploy --shell /usr/sbin/nologin autodeploy \
    && install --directory --owner autodeploy --group autodeploy /var/cache/autodeploy
# All that is written goes into the volume. USER spares torch from looking up a `docker run --user` that has no name.
ENV HOME=/var/cache/autodeploy \
    USER=autodeploy \
    AUTODEPLOY_CACHE=/var/cache/autodeploy/compiled \
    HF_HOME=/var/cache/autodeploy/huggingface \
    TRITON_CACHE_DIR=/var/cache/autodeploy/triton
VOLUME /var/cache/autodeploy
EXPOSE 8000
# The first start downloads the model and compiles it.
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

FROM base AS gpu
ARG TORCH
# Triton compiles its launchers with a C compiler. The host provides the driver, and torch brings the rest of CUDA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "torch===${TORCH}"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --only-binary :all: "$(echo /wheel/*.whl)[images]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
# Without a usable GPU it stops and says why, where the default would go on with the CPU.
ENTRYPOINT ["autodeploy", "serve", "--host", "0.0.0.0", "--device", "cuda"]

FROM base AS cpu
ARG TORCH
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch==${TORCH}"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --only-binary :all: "$(echo /wheel/*.whl)[images]"
USER 10001:10001
ENTRYPOINT ["autodeploy", "serve", "--host", "0.0.0.0"]
