apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "noetl.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
---
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace (printf "%s-generated" (include "noetl.name" .))).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "noetl.metadata" (list . "generated") | nindent 2 }}
  # It must last as long as the volumes that were set up with its passwords.
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range list "api-token" "minio-password" "seaweedfs-password" "nats-password" "postgres-password" }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
