# A local kind cluster, as deploy/kind/up makes it.

image:
  repository: localhost/noetl
  tag: dev
  pullPolicy: Never

engine:
  fileRoot: /opt/noetl/data/files

worker:
  volume:
    shared: true
    size: 10Gi
    hostPath: /var/local/noetl
  resources:
    requests: {cpu: 250m, memory: 1Gi}

nats:
  enabled: true
postgres:
  enabled: true
