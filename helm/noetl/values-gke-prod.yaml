# GKE for production: an SSD for each pod, and GCS through Workload Identity. Set image.repository,
# the bucket and the Google service account.

storage:
  cloudTier: gcs
  gcs:
    bucket: noetl.example.com

serviceAccount:
  annotations:
    iam.gke.io/gcp-service-account: noetl@PROJECT.iam.gserviceaccount.com

cache:
  insertRateMb: 150
  data:
    capacityMb: 65536
  meta:
    capacityMb: 6554

meta:
  volume:
    size: 10Gi
    storageClass: premium-rwo

worker:
  replicas: 3
  parallelism: 4
  volume:
    size: 100Gi
    storageClass: premium-rwo
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {memory: 8Gi}

telemetry:
  logJson: true

seaweedfs:
  enabled: false
