# For volumes that release 0.1.0 made: its data is in MinIO, which this keeps as the store.
#   docker compose -f deploy/compose.yaml -f deploy/compose.minio.yaml up --build -d --remove-orphans
services:
  store:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-04-22T22-12-26Z}
    entrypoint: [sh, -c, "mkdir -p /data/noetl && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: noetl
      MINIO_ROOT_PASSWORD: ${SERVICE_PASSWORD}
      MINIO_UPDATE: "off"
    volumes: ["minio:/data"]

volumes: {minio: {}}
