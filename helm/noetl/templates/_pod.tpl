{{/* What the pods have in common. */}}

{{/* Takes the user's id. */}}
{{- define "noetl.podSecurity" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "noetl.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes a key of the generated Secret, as (list $ KEY). */}}
{{- define "noetl.generated" -}}
valueFrom: {secretKeyRef: {name: {{ include "noetl.name" (first .) }}-generated, key: {{ last . }}}}
{{- end -}}

{{/* Ends inside `volumes`, for the caller to add to. */}}
{{- define "noetl.pod" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $role := get $values (last .) -}}
{{ include "noetl.podSecurity" 10001 }}
serviceAccountName: {{ include "noetl.name" $root }}
terminationGracePeriodSeconds: 90
imagePullSecrets: [{{ range $values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
nodeSelector: {{ toJson $role.nodeSelector }}
tolerations: {{ toJson $role.tolerations }}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "noetl.selector" $ | nindent 8 }}
  {{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with $values.secrets.tls }}
  - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
{{- end -}}

{{- define "noetl.image" -}}
"{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
{{- end -}}

{{/* Ends inside `volumeMounts`, for the caller to add to. */}}
{{- define "noetl.container" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
image: {{ include "noetl.image" $root }}
imagePullPolicy: {{ $values.image.pullPolicy }}
{{ include "noetl.containerSecurity" . }}
resources: {{ toJson (get $values (last .)).resources }}
{{- with $values.secrets.environment }}
envFrom: [{secretRef: {name: {{ quote . }}}}]
{{- end }}
env: {{- include "noetl.env" $root | nindent 2 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $values.secrets.tls }}
  - {name: tls, mountPath: /etc/noetl/tls, readOnly: true}
  {{- end }}
{{- end -}}

{{- define "noetl.probes" -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.secrets.tls) -}}
startupProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end -}}

{{/* Takes a size and a storage class. */}}
{{- define "noetl.claimTemplate" -}}
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources: {requests: {storage: {{ .size }}}}
{{- end -}}

{{/* Peers must find each other before they are ready. Takes (list $ ROLE PORTS). */}}
{{- define "noetl.headlessService" -}}
apiVersion: v1
kind: Service
metadata: {{- include "noetl.metadata" (initial .) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "noetl.selector" (initial .) | nindent 4 }}
  ports:
    {{- range $name, $port := last . }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end -}}

{{- define "noetl.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "noetl.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "noetl.selector" . | nindent 6 }}
{{- end -}}
