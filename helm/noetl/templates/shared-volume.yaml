{{- $volume := .Values.worker.volume -}}
{{- $claim := printf "%s-data-shared" (include "noetl.name" .) -}}
{{- if $volume.shared }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "noetl.metadata" (list . "data-shared") | nindent 2 }}
  # It may hold results that are not yet uploaded.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: {{ $volume.size }}}}
  {{- if $volume.hostPath }}
  storageClassName: ""
  volumeName: {{ .Release.Namespace }}-{{ $claim }}
  {{- else if $volume.storageClass }}
  storageClassName: {{ quote $volume.storageClass }}
  {{- end }}
{{- end }}
{{- if $volume.hostPath }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ .Release.Namespace }}-{{ $claim }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: {{ $volume.size }}}
  hostPath: {path: {{ quote $volume.hostPath }}, type: Directory}
{{- end }}
