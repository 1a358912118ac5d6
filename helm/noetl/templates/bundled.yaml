{{- /* An object store, NATS and PostgreSQL: one pod each, with its data in /data. */ -}}
{{- $servers := dict
  "seaweedfs" (dict "user" 1000 "port" 9000 "password" "AWS_SECRET_ACCESS_KEY"
    "env" (dict "AWS_ACCESS_KEY_ID" "noetl")
    "command" (list "weed" "server" "-dir=/data" "-ip=127.0.0.1" "-ip.bind=127.0.0.1" "-master.telemetry=false"
      "-master.volumeSizeLimitMB=64" "-volume.max=0" "-volume.preStopSeconds=0"
      "-s3" "-s3.ip.bind=0.0.0.0" "-s3.port=9000" "-s3.port.iceberg=0" "-s3.iam=false"))
  "minio" (dict "user" 1000 "port" 9000 "password" "MINIO_ROOT_PASSWORD"
    "env" (dict "MINIO_ROOT_USER" "noetl" "MINIO_BROWSER" "off" "MINIO_UPDATE" "off" "HOME" "/tmp")
    "command" (list "sh" "-c" "mkdir -p /data/minio/noetl && exec minio server --address=0.0.0.0:9000 /data/minio"))
  "nats" (dict "user" 1000 "port" 4222 "password" "NATS_PASSWORD"
    "command" (list "nats-server" "--addr=0.0.0.0" "--jetstream" "--store_dir=/data" "--user=noetl" "--pass=$(NATS_PASSWORD)"))
  "postgres" (dict "user" 70 "port" 5432 "password" "POSTGRES_PASSWORD"
    "env" (dict "PGDATA" "/data/postgres")
    "command" (list "docker-entrypoint.sh" "postgres" "-c" "wal_level=logical"))
-}}
{{- $chosen := pick .Values "nats" "postgres" -}}
{{- with include "noetl.store" . }}
  {{- $store := deepCopy ($.Values.seaweedfs | default dict) }}
  {{- if eq . "minio" }}
    {{- $_ := set $store "image" "quay.io/minio/minio:RELEASE.2025-04-22T22-12-26Z" }}
  {{- end }}
  {{- $_ := set $chosen . (mergeOverwrite $store ($.Values.minio | default dict) (dict "enabled" true)) }}
{{- end }}
{{- range $name, $values := $chosen }}
{{- $server := get $servers $name }}
{{- $role := list $ $name }}
{{- if $values.enabled }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "noetl.metadata" $role | nindent 2 }}
spec:
  serviceName: {{ include "noetl.name" $ }}-{{ $name }}
  replicas: 1
  selector:
    matchLabels: {{- include "noetl.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "noetl.selector" $role | nindent 8 }}
    spec:
      {{- include "noetl.podSecurity" $server.user | nindent 6 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: run, emptyDir: {}}
      containers:
        - name: {{ $name }}
          image: {{ quote $values.image }}
          command: {{ toJson $server.command }}
          {{- include "noetl.containerSecurity" $ | nindent 10 }}
          env:
            - name: {{ $server.password }}
              {{ include "noetl.generated" (list $ (printf "%s-password" $name)) }}
            {{- range $variable, $value := $server.env }}
            - {name: {{ $variable }}, value: {{ quote $value }}}
            {{- end }}
          readinessProbe:
            tcpSocket: {port: {{ $server.port }}}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if eq $name "postgres" }}
            - {name: run, mountPath: /var/run/postgresql}
            {{- end }}
  {{- include "noetl.claimTemplate" $values | nindent 2 }}
---
{{ include "noetl.headlessService" (append $role (dict "tcp" $server.port)) }}
{{- end }}
{{- end }}
