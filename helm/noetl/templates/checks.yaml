{{- /* Refuses values that would make a cluster that fails later. It renders nothing. */ -}}
{{- $worker := .Values.worker -}}
{{- $meta := int64 .Values.cache.meta.capacityMb -}}
{{- if lt $meta 128 -}}
  {{- fail (printf "cache.meta.capacityMb is %d, and the meta pool needs at least 128 MB" $meta) -}}
{{- end -}}

{{- $caches := 1 -}}
{{- if $worker.volume.shared -}}
  {{- $caches = ternary $worker.autoscaling.maxReplicas $worker.replicas $worker.autoscaling.enabled | max 1 -}}
{{- end -}}
{{- $needed := div (add (mul (add .Values.cache.data.capacityMb $meta) $caches 5) 3) 4 -}}
{{- $unit := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[A-Z]i" $worker.volume.size) -}}
{{- if lt (mul (regexFind "[0-9]+" $worker.volume.size) $unit) $needed -}}
  {{- fail (printf "worker.volume.size is %s, but %d cache(s) of data + meta + 25 %% need %dMi" $worker.volume.size $caches $needed) -}}
{{- end -}}
{{- range list "hostPath" "setOwner" -}}
  {{- if and (get $worker.volume .) (not $worker.volume.shared) -}}
    {{- fail (printf "worker.volume.%s needs worker.volume.shared" .) -}}
  {{- end -}}
{{- end -}}

{{- $storage := .Values.storage -}}
{{- $bundled := include "noetl.store" . -}}
{{- if and $bundled (or $storage.s3.bucket $storage.s3.endpoint) -}}
  {{- fail "storage.s3 names your own bucket: set seaweedfs.enabled=false" -}}
{{- end -}}
{{- if not (or (get $storage $storage.cloudTier).bucket (and $bundled (eq $storage.cloudTier "s3"))) -}}
  {{- fail (printf "the pods need a cloud tier to share: set storage.%s.bucket" $storage.cloudTier) -}}
{{- end -}}

{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-meta" (include "noetl.name" .)) -}}
  {{- $installed := get (.metadata.annotations | default dict) "noetl.io/members" -}}
  {{- if and $installed (ne $installed (toString $.Values.meta.replicas)) -}}
    {{- fail (printf "meta.replicas was %s at install, and Raft's members cannot change" $installed) -}}
  {{- end -}}
{{- end -}}
