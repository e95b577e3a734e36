# A node that only stores, serves and relays, without PyTorch.
# From the checkout's root: docker build -f deploy/hub.Dockerfile -t p2pd-hub .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /opt/p2pd-source
COPY scripts/prerequisites.sh scripts/
RUN scripts/prerequisites.sh build
COPY . .
RUN python3 scripts/environment.py --light /opt/p2pd .

FROM ${BASE}
COPY --from=build /opt/p2pd /opt/p2pd
RUN useradd --uid 4710 --user-group --home-dir /workspace --no-create-home p2pd \
    && install -d -o p2pd -g p2pd /workspace \
    && ln -s /opt/p2pd/bin/p2pd /usr/local/bin/p2pd
USER 4710:4710
ENV P2PD_HOME=/workspace/p2pd
WORKDIR /workspace
VOLUME /workspace
EXPOSE 4710
HEALTHCHECK --interval=30s --timeout=30s --start-period=5m CMD ["p2pd", "health"]
ENTRYPOINT ["p2pd"]
CMD ["up"]
