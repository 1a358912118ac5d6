{{- if .Values.playbooks }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "noetl.metadata" (list . "playbooks") | nindent 2 }}
data:
  {{- range $name, $playbook := .Values.playbooks }}
  {{ $name }}.yaml: {{ toJson $playbook.text }}
  {{- end }}
{{- end }}
{{- range $name, $playbook := ternary dict .Values.playbooks (not (empty .Values.maintenance)) }}
{{- $job := list $ (printf "run-%s" (replace "_" "-" $name)) }}
{{- /* It is as small as a meta pod, and runs where those do. */}}
{{- $like := list $ "meta" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "noetl.metadata" $job | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  # It tries again until meta is up, but not if the playbook is invalid.
  backoffLimit: 8
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]
  template:
    metadata:
      labels: {{- include "noetl.selector" $job | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "noetl.pod" $like | nindent 6 }}
        - {name: playbooks, configMap: {name: {{ include "noetl.name" $ }}-playbooks}}
      containers:
        - name: run
          command: [noetl, run, /etc/noetl/playbooks/{{ $name }}.yaml]
          args:
            - --base-dir=
            - --detach
            - --replace
            {{- if $playbook.follow }}
            - --follow
            {{- end }}
            {{- range $key, $value := $playbook.set }}
            {{- /* Kubernetes expands $(NAME) in arguments, and reads $$ as $. */}}
            - {{ printf "--set=%s=%s" $key (include "noetl.text" $value) | replace "$" "$$" | quote }}
            {{- end }}
          {{- include "noetl.container" $like | nindent 10 }}
            - {name: playbooks, mountPath: /etc/noetl/playbooks, readOnly: true}
{{- end }}
