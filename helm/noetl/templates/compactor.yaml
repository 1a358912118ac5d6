{{- $role := list . "compactor" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "noetl.metadata" $role | nindent 2 }}
spec:
  {{- include "noetl.replicas" (list . .Values.compactor.replicas) | nindent 2 }}
  selector:
    matchLabels: {{- include "noetl.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "noetl.selector" $role | nindent 8 }}
    spec:
      {{- include "noetl.pod" $role | nindent 6 }}
      containers:
        - name: compactor
          command: [noetl-compactor]
          args: [--http-listen=0.0.0.0:8082]
          ports:
            - {name: http, containerPort: 8082}
          {{- include "noetl.probes" . | nindent 10 }}
          {{- include "noetl.container" $role | nindent 10 }}
---
{{ include "noetl.headlessService" (append $role (dict "http" 8082)) }}
