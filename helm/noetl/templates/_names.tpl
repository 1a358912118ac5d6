{{/* Names, labels and addresses. Helpers for one role take (list $ ROLE). */}}

{{/* Short enough for the longest suffix, and for the revision label of a StatefulSet's pods. */}}
{{- define "noetl.name" -}}
{{- $name := ternary .Release.Name (printf "%s-noetl" .Release.Name) (contains "noetl" .Release.Name) -}}
{{- $name | trunc 36 | trimSuffix "-" -}}
{{- end -}}

{{- define "noetl.releaseSelector" -}}
app.kubernetes.io/name: noetl
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "noetl.selector" -}}
{{ include "noetl.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "noetl.metadata" -}}
{{- $root := first . -}}
name: {{ include "noetl.name" $root }}{{ with last . }}-{{ . }}{{ end }}
labels:
  {{- include "noetl.selector" (list $root (last . | default "cluster")) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{- define "noetl.domain" -}}
{{ include "noetl.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end -}}

{{- define "noetl.metaAddresses" -}}
{{- range $index := until (int .Values.meta.replicas) -}}
{{- if $index }},{{ end -}}
{{ include "noetl.name" $ }}-meta-{{ $index }}.{{ include "noetl.domain" (list $ "meta") }}:5690
{{- end -}}
{{- end -}}

{{- define "noetl.tokenSecret" -}}
{{ .Values.secrets.apiToken | default (printf "%s-generated" (include "noetl.name" .)) }}
{{- end -}}

{{/*
The bundled object store: `seaweedfs`, `minio` or nothing. An upgrade with --reuse-values sees no key
that the installed chart lacked.
*/}}
{{- define "noetl.store" -}}
{{- $minio := .Values.minio | default dict -}}
{{- if and (dig "enabled" true $minio) (dig "enabled" true (.Values.seaweedfs | default dict)) -}}
  {{- $claim := printf "data-%s-minio-0" (include "noetl.name" .) -}}
  {{- if or $minio.image (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim) -}}
    minio
  {{- else -}}
    seaweedfs
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ REPLICAS). */}}
{{- define "noetl.replicas" -}}
replicas: {{ if (first .).Values.maintenance }}0{{ else }}{{ last . }}{{ end }}
{{- end -}}

{{/* Helm reads numbers as floats, and would print a large one as 1e+06. */}}
{{- define "noetl.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end -}}
