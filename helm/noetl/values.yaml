# These defaults suit any cluster with a default storage class. docs/reference/kubernetes.md explains them.

image:
  repository: noetl
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The names of Secrets. No secret is ever a value.
secrets:
  # Has the key `api-token`. Empty makes a random token, which upgrades keep.
  apiToken: ""
  # Has `tls.crt`, `tls.key` and `ca.crt`. Turns on TLS, mutual between the roles.
  tls: ""
  # Each key is a credential that playbooks name in `auth:`.
  credentials: ""
  # Each key is a variable for every role: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, NATS_URL,
  # NATS_USER, NATS_PASSWORD, NOETL_POSTGRES_URL and so on.
  environment: ""

storage:
  # `s3` or `gcs`.
  cloudTier: s3
  s3:
    # `bucket` or `bucket/prefix`. Leave it and the endpoint empty to use the bundled store.
    bucket: ""
    # Empty means AWS_REGION, or else us-east-1.
    region: ""
    endpoint: ""
  gcs:
    bucket: ""
    # Only for an emulator.
    endpoint: ""

cache:
  dir: /opt/noetl/data/disk_cache
  insertRateMb: 200
  # `Quiet` or `None`.
  recoverMode: Quiet
  refillLevels: 0-6
  # A pool may also have its own insertRateMb, recoverMode and refillLevels.
  data:
    capacityMb: 2048
  meta:
    capacityMb: 256

engine:
  # Fixed at the first install.
  shardCount: 256
  barrierIntervalMs: 1000
  # The folder that playbooks' files may be in. Empty allows no files.
  fileRoot: ""

meta:
  # Fixed at the first install.
  replicas: 3
  volume:
    size: 2Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 2
  # Actor slots. Keep it near the CPU request.
  parallelism: 2
  volume:
    # True puts every worker's cache on the one claim `<release>-data-shared`.
    shared: false
    size: 10Gi
    storageClass: ""
    # With `shared`: a folder on the node to back the claim, for a cluster of one node.
    hostPath: ""
    # With `shared`: hand the volume to NoETL's user first, for a driver that ignores `fsGroup`, such
    # as Filestore's. It runs as root, which the restricted Pod Security level forbids.
    setOwner: false
  # A worker sizes its own memory from the limit.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    cpuPercent: 70
  nodeSelector: {}
  tolerations: []

compactor:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# Submitted at each install and upgrade:
#   orders:
#     text: …          # or: --set-file playbooks.orders.text=orders.yaml
#     follow: true
#     set: {day: "2024-03-01"}
playbooks: {}

telemetry:
  logJson: false
  otlpEndpoint: ""
  # Needs the Prometheus Operator.
  serviceMonitor:
    enabled: false
    labels: {}

# Stops every role, and starts an idle pod on each meta member's volume, to restore a backup in.
maintenance: false

# More variables for every role, by name.
extraEnv: {}

serviceAccount:
  annotations: {}

service:
  type: ClusterIP
  annotations: {}

networkPolicy:
  enabled: true
  # Who may reach NoETL besides its own pods. The default is every pod of its namespace.
  clients:
    - podSelector: {}

# Single pods for trying NoETL out, with no backups.
seaweedfs:
  enabled: true
  image: docker.io/chrislusf/seaweedfs:4.18
  size: 20Gi
# Chart 0.1.0 bundled MinIO. A release that has its volume keeps it, and so does one that sets
# `minio.image`. `minio.enabled` and `minio.size` apply to either store.
minio: {}
nats:
  enabled: false
  image: docker.io/library/nats:2.10-alpine
  size: 2Gi
postgres:
  enabled: false
  image: docker.io/library/postgres:16-alpine
  size: 5Gi
