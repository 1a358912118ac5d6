# A small cluster on one machine, with SeaweedFS, NATS and PostgreSQL:
#   export NOETL_API_TOKEN=$(openssl rand -hex 16) SERVICE_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build -d
#   docker compose -f deploy/compose.yaml exec -T worker-1 noetl run /dev/stdin --base-dir= < playbook.yaml
# If release 0.1.0 made the volumes, add `-f deploy/compose.minio.yaml`.
name: noetl

x-role: &role
  image: localhost/noetl:dev
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  stop_grace_period: 90s
  environment:
    NOETL_API_TOKEN: ${NOETL_API_TOKEN:?set it to a random text}
    NOETL_META: &meta meta:5690,meta-2:5690,meta-3:5690
    NOETL_SERVER: *meta
    NOETL_PEERS: 1=meta:5690,2=meta-2:5690,3=meta-3:5690
    NOETL_HTTP_LISTEN: 0.0.0.0:8082
    NOETL_PG_LISTEN: 0.0.0.0:4566
    NOETL_S3_BUCKET: noetl
    NOETL_S3_ENDPOINT: http://store:9000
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
    command: noetl-meta --listen=0.0.0.0:5690 --id=1
    volumes: ["meta:/opt/noetl/data"]
  meta-2:
    <<: *role
    command: noetl-meta --listen=0.0.0.0:5690 --id=2
    volumes: ["meta-2:/opt/noetl/data"]
  meta-3:
    <<: *role
    command: noetl-meta --listen=0.0.0.0:5690 --id=3
    volumes: ["meta-3:/opt/noetl/data"]
  worker-1:
    <<: *role
    command: noetl-worker --listen=0.0.0.0:5688 --advertise=worker-1:5688
    mem_limit: ${WORKER_MEMORY:-2g}
    volumes: ["worker-1:/opt/noetl/data"]
    ports: ["127.0.0.1:4566:4566", "127.0.0.1:8082:8082"]
  worker-2:
    <<: *role
    command: noetl-worker --listen=0.0.0.0:5688 --advertise=worker-2:5688
    mem_limit: ${WORKER_MEMORY:-2g}
    volumes: ["worker-2:/opt/noetl/data"]
  compactor:
    <<: *role
    command: noetl-compactor

  store:
    image: docker.io/chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 API asks for a password, so the rest stays on loopback.
    entrypoint: >-
      weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -master.volumeSizeLimitMB=64 -volume.max=0 -volume.preStopSeconds=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=9000 -s3.port.iceberg=0 -s3.iam=false
    environment:
      AWS_ACCESS_KEY_ID: noetl
      AWS_SECRET_ACCESS_KEY: ${SERVICE_PASSWORD}
    volumes: ["store:/data"]
  nats:
    image: docker.io/library/nats:2.10-alpine
    restart: unless-stopped
    command: nats-server --jetstream --store_dir=/data --user=noetl --pass=${SERVICE_PASSWORD}
    volumes: ["nats:/data"]
  postgres:
    image: docker.io/library/postgres:16-alpine
    restart: unless-stopped
    command: postgres -c wal_level=logical
    environment:
      POSTGRES_PASSWORD: ${SERVICE_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]

volumes: {meta: {}, meta-2: {}, meta-3: {}, worker-1: {}, worker-2: {}, store: {}, nats: {}, postgres: {}}
