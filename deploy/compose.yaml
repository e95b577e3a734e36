# One node on this machine, as a trainer or as a hub. From this folder, with the token in P2PD_TOKEN:
#   docker compose up -d trainer
#   docker compose up -d hub
# Other P2PD_ variables go in trainer.env or hub.env. docs/containers.md lists them.
name: p2pd

x-node: &node
  restart: unless-stopped
  secrets: [token]
  environment:
    P2PD_TOKEN_FILE: /run/secrets/token
    P2PD_STOP_TIMEOUT: &stop_timeout 60s
  stop_grace_period: *stop_timeout
  shm_size: 8gb # a ceiling: heads and cuts pass through here
  ports: ["${PORT:-4710}:4710"]
  logging:
    driver: local # which rotates

services:
  trainer:
    <<: *node
    profiles: [trainer]
    build: { context: .., dockerfile: deploy/Dockerfile }
    env_file: [{ path: trainer.env, required: false }]
    volumes:
      - trainer:/workspace
      - ${DATA:-./data}:/data:ro
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  hub:
    <<: *node
    profiles: [hub]
    build: { context: .., dockerfile: deploy/hub.Dockerfile }
    env_file: [{ path: hub.env, required: false }]
    volumes:
      - hub:/workspace
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  token:
    environment: P2PD_TOKEN

volumes:
  trainer:
  hub:
