{{/* The environment of every role. It is in the pod, so that a change of a value restarts it. */}}
{{- define "noetl.env" -}}
{{- $values := .Values -}}
{{- $env := dict
  "NOETL_DATA_DIR" "/opt/noetl/data"
  "NOETL_META" (include "noetl.metaAddresses" .)
  "NOETL_SERVER" (include "noetl.metaAddresses" .)
  "NOETL_STORAGE_CLOUD_TIER" $values.storage.cloudTier
  "NOETL_S3_BUCKET" $values.storage.s3.bucket
  "NOETL_S3_REGION" $values.storage.s3.region
  "NOETL_S3_ENDPOINT" $values.storage.s3.endpoint
  "NOETL_GCS_BUCKET" $values.storage.gcs.bucket
  "NOETL_GCS_ENDPOINT" $values.storage.gcs.endpoint
  "NOETL_STORAGE_LOCAL_CACHE_DIR" $values.cache.dir
  "NOETL_SHARD_COUNT" $values.engine.shardCount
  "NOETL_BARRIER_INTERVAL_MS" $values.engine.barrierIntervalMs
  "NOETL_FILE_ROOT" $values.engine.fileRoot
  "NOETL_PARALLELISM" $values.worker.parallelism
  "NOETL_LOG_JSON" $values.telemetry.logJson
  "OTEL_EXPORTER_OTLP_ENDPOINT" $values.telemetry.otlpEndpoint
-}}
{{- range $prefix, $pool := dict "" $values.cache "DATA_" $values.cache.data "META_" $values.cache.meta -}}
  {{- range $key, $value := omit $pool "dir" "data" "meta" -}}
    {{- $_ := set $env (printf "NOETL_STORAGE_LOCAL_%sCACHE_%s" $prefix (snakecase $key | upper)) $value -}}
  {{- end -}}
{{- end -}}
{{- if $values.secrets.credentials -}}
  {{- $_ := set $env "NOETL_CREDENTIALS_DIR" "/etc/noetl/credentials" -}}
{{- end -}}
{{- if $values.secrets.tls -}}
  {{- $_ := set $env "NOETL_TLS_CERT" "/etc/noetl/tls/tls.crt" -}}
  {{- $_ := set $env "NOETL_TLS_KEY" "/etc/noetl/tls/tls.key" -}}
  {{- $_ := set $env "NOETL_TLS_CA" "/etc/noetl/tls/ca.crt" -}}
{{- end -}}
- {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: NOETL_API_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "noetl.tokenSecret" . }}, key: api-token}}}
{{- with include "noetl.store" . }}
  {{- $_ := set $env "NOETL_S3_BUCKET" "noetl" }}
  {{- $_ := set $env "NOETL_S3_ENDPOINT" (printf "http://%s:9000" (include "noetl.domain" (list $ .))) }}
  {{- $_ := set $env "AWS_ACCESS_KEY_ID" "noetl" }}
- name: AWS_SECRET_ACCESS_KEY
  {{ include "noetl.generated" (list $ (printf "%s-password" .)) }}
{{- end }}
{{- if $values.nats.enabled }}
  {{- $_ := set $env "NATS_URL" (printf "nats://%s:4222" (include "noetl.domain" (list . "nats"))) }}
  {{- $_ := set $env "NATS_USER" "noetl" }}
- name: NATS_PASSWORD
  {{ include "noetl.generated" (list . "nats-password") }}
{{- end }}
{{- if $values.postgres.enabled }}
  {{- $url := printf "postgres://postgres:$(POSTGRES_PASSWORD)@%s:5432/postgres" (include "noetl.domain" (list . "postgres")) }}
  {{- $_ := set $env "NOETL_POSTGRES_URL" $url }}
  {{- $_ := set $env "NOETL_CREDENTIAL_POSTGRES" $url }}
- name: POSTGRES_PASSWORD
  {{ include "noetl.generated" (list . "postgres-password") }}
{{- end }}
{{- range $name, $value := mergeOverwrite $env $values.extraEnv }}
{{- with include "noetl.text" $value }}
- {name: {{ quote $name }}, value: {{ quote . }}}
{{- end }}
{{- end }}
{{- end -}}
