# Prometheus rules. With the Prometheus Operator, this is the `spec` of a PrometheusRule.
groups:
  - name: noetl
    rules:
      - alert: NoetlAbsent
        expr: absent(noetl_meta_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No meta node is being scraped. Check the pods, and that Prometheus sends the token.
      - alert: NoetlNoLeader
        expr: max by (namespace) (noetl_meta_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Meta has no leader, so nothing commits. A majority of its pods must be up.
      - alert: NoetlNoWorkers
        expr: max by (namespace) (noetl_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The cluster has no worker.
      - alert: NoetlPipelineDown
        expr: max by (namespace, pipeline) (noetl_pipeline_deployed) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} is not running. `noetl status` says why.
      - alert: NoetlPipelineFailed
        expr: max by (namespace, pipeline) (noetl_pipeline_failed) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The last execution of {{ $labels.pipeline }} failed. `noetl status` says why.
      - alert: NoetlPipelineStalled
        expr: max by (namespace, pipeline) (noetl_pipeline_checkpoint_age_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} has passed no checkpoint for over two minutes.
      - alert: NoetlStepFailing
        expr: sum by (namespace, pipeline, step) (noetl_step_state{state=~"retrying|failed"}) >= 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Step {{ $labels.pipeline }}.{{ $labels.step }} has been failing for 5 minutes. `noetl status` has its last error.
      - alert: NoetlStepLagging
        expr: max by (namespace, pipeline, step) (noetl_step_lag_seconds unless ignoring (state) noetl_step_state{state="idle"} == 1) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Step {{ $labels.pipeline }}.{{ $labels.step }} is over 5 minutes behind.
      - alert: NoetlSourceRetainsLog
        expr: max by (namespace, pipeline, step) (noetl_source_retained_bytes) > 10 * 1024 * 1024 * 1024
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server of {{ $labels.pipeline }}.{{ $labels.step }} keeps over 10 GB of WAL for it, which can fill its disk.
      - alert: NoetlPipelineFailing
        expr: sum by (namespace, pipeline) (increase(noetl_pipeline_failures_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Pipeline {{ $labels.pipeline }} keeps restarting from its last checkpoint.
      - alert: NoetlBarriersSlow
        expr: histogram_quantile(0.99, sum by (namespace, pipeline, le) (rate(noetl_barrier_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Checkpoints of {{ $labels.pipeline }} take over 10 s. Look for back-pressure or a slow bucket.
      - alert: NoetlSourcesHeldBack
        expr: max by (namespace, pipeline) (noetl_pipeline_throttled) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The sources of {{ $labels.pipeline }} are waiting for a sink or for compaction.
      - alert: NoetlSinkBehind
        expr: min_over_time(noetl_sink_lag_bytes[15m]) > 64 * 1024 * 1024
        labels: {severity: warning}
        annotations:
          summary: Sink {{ $labels.pipeline }}.{{ $labels.step }} has been over 64 MB behind for 15 minutes.
      - alert: NoetlSpillFilling
        expr: noetl_cache_spill_backlog_bytes / noetl_cache_capacity_bytes > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Half of the cache of {{ $labels.instance }} awaits upload. Puts fail when it is full.
      - alert: NoetlCacheDamaged
        expr: increase(noetl_cache_damage_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The cache of {{ $labels.instance }} dropped damaged data. Its disk may be full or failing.
      - alert: NoetlCompactionFailing
        expr: increase(noetl_compactor_failures_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Compaction keeps failing, so reads will slow down. See the compactor's log.
