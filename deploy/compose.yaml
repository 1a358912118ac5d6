# A small cluster on one machine, with MinIO, NATS and PostgreSQL:
#   export NOETL_API_TOKEN=$(openssl rand -hex 16) SERVICE_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build -d
#   docker compose -f deploy/compose.yaml exec -T worker-1 noetl run /dev/stdin --base-dir= < playbook.yaml
name: noetl

x-role: &role
  image: localhost/noetl:dev
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 90s
  depends_on: [minio, nats, postgres]
  environment:
    NOETL_API_TOKEN: ${NOETL_API_TOKEN:?set it to a random text}
    NOETL_META: meta:5690
    NOETL_SERVER: meta:5690
    NOETL_HTTP_LISTEN: 0.0.0.0:8082
    NOETL_PG_LISTEN: 0.0.0.0:4566
    NOETL_S3_BUCKET: noetl
    NOETL_S3_ENDPOINT: http://minio:9000
    AWS_ACCESS_KEY_ID: noetl
    AWS_SECRET_ACCESS_KEY: ${SERVICE_PASSWORD:?set it to a random text}
    NATS_URL: nats://nats:4222
    NATS_USER: noetl
    NATS_PASSWORD: ${SERVICE_PASSWORD}
    NOETL_POSTGRES_URL: &postgres postgres://postgres:${SERVICE_PASSWORD}@postgres/postgres
    NOETL_CREDENTIAL_POSTGRES: *postgres

services:
  meta:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: noetl-meta --listen=0.0.0.0:5690 --peers=1=meta:5690
    volumes: ["meta:/opt/noetl/data"]
  worker-1:
    <<: *role
    command: noetl-worker --listen=0.0.0.0:5688 --advertise=worker-1:5688
    volumes: ["worker-1:/opt/noetl/data"]
    ports: ["127.0.0.1:4566:4566", "127.0.0.1:8082:8082"]
  worker-2:
    <<: *role
    command: noetl-worker --listen=0.0.0.0:5688 --advertise=worker-2:5688
    volumes: ["worker-2:/opt/noetl/data"]
  compactor:
    <<: *role
    command: noetl-compactor

  minio:
    image: quay.io/minio/minio:RELEASE.2025-04-22T22-12-26Z
    entrypoint: [sh, -c, "mkdir -p /data/noetl && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: noetl
      MINIO_ROOT_PASSWORD: ${SERVICE_PASSWORD}
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]
  nats:
    image: docker.io/library/nats:2.10-alpine
    command: nats-server --jetstream --store_dir=/data --user=noetl --pass=${SERVICE_PASSWORD}
    volumes: ["nats:/data"]
  postgres:
    image: docker.io/library/postgres:16-alpine
    command: postgres -c wal_level=logical
    environment:
      POSTGRES_PASSWORD: ${SERVICE_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]

volumes: {meta: {}, worker-1: {}, worker-2: {}, minio: {}, nats: {}, postgres: {}}
