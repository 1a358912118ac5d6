# GKE for development: the caches share one Filestore volume, and the bundled MinIO is the cloud
# tier. Set image.repository to where you pushed the image.

cache:
  # Filestore's throughput, shared by all workers, is the limit.
  insertRateMb: 50

worker:
  volume:
    shared: true
    size: 10Gi
    storageClass: standard-rwx

nats:
  enabled: true
postgres:
  enabled: true
