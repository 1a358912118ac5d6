{{- $role := list . "meta" -}}
{{- $peers := list -}}
{{- range $index, $address := splitList "," (include "noetl.metaAddresses" .) -}}
  {{- $peers = append $peers (printf "%d=%s" $index $address) -}}
{{- end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "noetl.metadata" $role | nindent 2 }}
  annotations: {noetl.io/members: {{ quote .Values.meta.replicas }}}
spec:
  serviceName: {{ include "noetl.name" . }}-meta
  {{- include "noetl.replicas" (list . .Values.meta.replicas) | nindent 2 }}
  # A member is ready only once there is a quorum, so they must start together.
  podManagementPolicy: Parallel
  # Cluster DNS may give a restarted member's old address for this long, so the next one waits.
  minReadySeconds: 30
  selector:
    matchLabels: {{- include "noetl.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "noetl.selector" $role | nindent 8 }}
    spec:
      {{- include "noetl.pod" $role | nindent 6 }}
      containers:
        - name: meta
          command: [noetl-meta]
          args:
            - --id=$(POD_NAME)
            - --peers={{ join "," $peers }}
            - --listen=0.0.0.0:5690
            - --http-listen=0.0.0.0:8082
          ports:
            - {name: grpc, containerPort: 5690}
            - {name: http, containerPort: 8082}
          {{- include "noetl.probes" . | nindent 10 }}
          {{- include "noetl.container" $role | nindent 10 }}
            - {name: data, mountPath: /opt/noetl/data}
  {{- include "noetl.claimTemplate" .Values.meta.volume | nindent 2 }}
---
{{ include "noetl.headlessService" (append $role (dict "grpc" 5690 "http" 8082)) }}
---
{{ include "noetl.disruptionBudget" $role }}
