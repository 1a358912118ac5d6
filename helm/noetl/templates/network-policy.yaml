{{- if .Values.networkPolicy.enabled }}
# Outgoing traffic is left open, since sources and sinks can be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "noetl.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "noetl.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "noetl.releaseSelector" . | nindent 14 }}
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{port: 4566}, {port: 5688}, {port: 5690}, {port: 8082}]
    {{- end }}
{{- end }}
