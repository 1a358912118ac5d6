{{- $role := list . "worker" -}}
{{- $name := include "noetl.name" . -}}
{{- $worker := .Values.worker -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "noetl.metadata" $role | nindent 2 }}
spec:
  serviceName: {{ $name }}-worker
  {{- if or .Values.maintenance (not $worker.autoscaling.enabled) }}
  {{- include "noetl.replicas" (list . $worker.replicas) | nindent 2 }}
  {{- end }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "noetl.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "noetl.selector" $role | nindent 8 }}
    spec:
      {{- include "noetl.pod" $role | nindent 6 }}
        {{- with .Values.secrets.credentials }}
        - {name: credentials, secret: {secretName: {{ quote . }}, defaultMode: 288}}
        {{- end }}
        {{- if $worker.volume.shared }}
        - {name: data, persistentVolumeClaim: {claimName: {{ $name }}-data-shared}}
        {{- end }}
      {{- if $worker.volume.setOwner }}
      initContainers:
        - name: set-owner
          image: {{ include "noetl.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [chown, "10001:10001", /data]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: data, mountPath: /data}]
      {{- end }}
      containers:
        - name: worker
          command: [noetl-worker]
          args:
            - --name=$(POD_NAME)
            - --advertise=$(POD_NAME).{{ include "noetl.domain" $role }}:5688
            - --listen=0.0.0.0:5688
            - --http-listen=0.0.0.0:8082
            - --pg-listen=0.0.0.0:4566
          ports:
            - {name: grpc, containerPort: 5688}
            - {name: http, containerPort: 8082}
            - {name: sql, containerPort: 4566}
          {{- include "noetl.probes" . | nindent 10 }}
          {{- include "noetl.container" $role | nindent 10 }}
            - {name: data, mountPath: /opt/noetl/data}
            {{- if .Values.secrets.credentials }}
            - {name: credentials, mountPath: /etc/noetl/credentials, readOnly: true}
            {{- end }}
  {{- if not $worker.volume.shared }}
  {{- include "noetl.claimTemplate" $worker.volume | nindent 2 }}
  {{- end }}
---
{{ include "noetl.headlessService" (append $role (dict "grpc" 5688 "http" 8082)) }}
---
{{ include "noetl.disruptionBudget" $role }}
---
# For clients: it leads only to workers that are ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "noetl.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson (.Values.service.annotations | default dict) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "noetl.selector" $role | nindent 4 }}
  ports:
    - {name: sql, port: 4566}
    - {name: http, port: 8082}
    - {name: grpc, port: 5688}
{{- if $worker.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "noetl.metadata" $role | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}-worker}
  minReplicas: {{ $worker.autoscaling.minReplicas }}
  maxReplicas: {{ $worker.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $worker.autoscaling.cpuPercent }}}
  # Each change moves vnodes to caches that are cold for them.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
