{{- if .Values.telemetry.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "noetl.metadata" (list . "") | nindent 2 }}
    {{- range $name, $value := .Values.telemetry.serviceMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "noetl.releaseSelector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [meta, worker, compactor]}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: {{ include "noetl.tokenSecret" . }}, key: api-token}
      {{- with .Values.secrets.tls }}
      scheme: https
      tlsConfig:
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        serverName: {{ include "noetl.name" $ }}.{{ $.Release.Namespace }}.svc
      {{- end }}
{{- end }}
