{{- if .Values.maintenance }}
{{- $like := list . "meta" }}
{{- range $index := until (int .Values.meta.replicas) }}
---
apiVersion: v1
kind: Pod
metadata: {{- include "noetl.metadata" (list $ (printf "maintenance-%d" $index)) | nindent 2 }}
spec:
  {{- include "noetl.pod" $like | nindent 2 }}
    - {name: data, persistentVolumeClaim: {claimName: data-{{ include "noetl.name" $ }}-meta-{{ $index }}}}
  containers:
    - name: maintenance
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      {{- include "noetl.container" $like | nindent 6 }}
        - {name: data, mountPath: /opt/noetl/data}
{{- end }}
{{- end }}
