# GKE for development: the caches share one Filestore volume, and the bundled store is the cloud
# tier. Set image.repository to where you pushed the image.

cache:
  # Filestore's throughput, shared by all workers, is the limit.
  insertRateMb: 50

worker:
  volume:
    shared: true
    # Filestore makes none smaller, and on older GKE none under 1Ti.
    size: 100Gi
    storageClass: standard-rwx
    setOwner: true

nats:
  enabled: true
postgres:
  enabled: true
