# A node that trains. From the checkout's root: docker build -f deploy/Dockerfile -t p2pd .
# docs/containers.md lists the variables that set it.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The compiler stays, since PyTorch builds kernels with it.
WORKDIR /opt/p2pd-source
COPY scripts/prerequisites.sh scripts/
RUN scripts/prerequisites.sh build && rm -rf /var/lib/apt/lists/*

# pip's arguments for PyTorch, which brings its own CUDA. Leave them empty if BASE has one.
ARG TORCH="torch==2.13.0"
# hadolint ignore=DL3013
RUN [ -z "$TORCH" ] || python3 -m pip install --quiet $TORCH

COPY . .
RUN python3 scripts/environment.py /opt/p2pd . && rm -rf build ./*.egg-info \
    && ln -s /opt/p2pd/bin/p2pd /usr/local/bin/p2pd

# It runs as root, to whom the volumes of rented machines belong.
ENV PATH=/opt/p2pd/bin:$PATH P2PD_HOME=/workspace/p2pd HF_HOME=/workspace/huggingface \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /workspace
VOLUME /workspace
EXPOSE 4710
HEALTHCHECK --interval=30s --timeout=30s --start-period=5m CMD ["p2pd", "health"]
ENTRYPOINT ["p2pd"]
CMD ["up"]
