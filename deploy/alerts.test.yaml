# Run with `promtool test rules deploy/alerts.test.yaml`. Each case has a healthy series too, for
# which nothing may fire.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a failed pipeline, which is still deployed
    interval: 1m
    input_series:
      - {series: 'noetl_pipeline_failed{pipeline="shop"}', values: 0 0 1+0x5 0+0x5}
      - {series: 'noetl_pipeline_deployed{pipeline="shop"}', values: 1+0x15}
      - {series: 'noetl_pipeline_failed{pipeline="fine"}', values: 0+0x15}
    alert_rule_test:
      - {eval_time: 1m, alertname: NoetlPipelineFailed}
      - eval_time: 4m
        alertname: NoetlPipelineFailed
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations: {summary: The last execution of shop failed. `noetl status` says why.}
      - {eval_time: 10m, alertname: NoetlPipelineFailed}

  - name: a stalled pipeline
    interval: 1m
    input_series:
      - {series: 'noetl_pipeline_checkpoint_age_seconds{pipeline="shop"}', values: 1+60x10}
      - {series: 'noetl_pipeline_checkpoint_age_seconds{pipeline="fine"}', values: 1+0x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: NoetlPipelineStalled}
      - eval_time: 4m
        alertname: NoetlPipelineStalled
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop}
            exp_annotations: {summary: Pipeline shop has passed no checkpoint for over two minutes.}

  - name: a step that goes from retrying to failed, and one whose outage is short
    interval: 1m
    input_series:
      - series: noetl_step_state{pipeline="shop", step="out", kind="sink", state="retrying"}
        values: 1 1 1 0+0x7
      - series: noetl_step_state{pipeline="shop", step="out", kind="sink", state="failed"}
        values: 0 0 0 1+0x7
      - series: noetl_step_state{pipeline="shop", step="api", kind="source", state="retrying"}
        values: 1 1 1 0+0x7
      - series: noetl_step_state{pipeline="shop", step="api", kind="source", state="running"}
        values: 0 0 0 1+0x7
    alert_rule_test:
      - {eval_time: 2m, alertname: NoetlStepFailing}
      - eval_time: 6m
        alertname: NoetlStepFailing
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop, step: out}
            exp_annotations:
              summary: Step shop.out has been failing for 5 minutes. `noetl status` has its last error.

  - name: a lagging source, a current one, and one that is between two nightly runs
    interval: 1m
    input_series:
      - {series: 'noetl_step_lag_seconds{pipeline="shop", step="orders", kind="source"}', values: 0+60x15}
      - {series: 'noetl_step_lag_seconds{pipeline="shop", step="users", kind="source"}', values: 1+0x15}
      - {series: 'noetl_step_lag_seconds{pipeline="nightly", step="orders", kind="source"}', values: 0+60x15}
      - series: noetl_step_state{pipeline="shop", step="orders", kind="source", state="idle"}
        values: 0+0x15
      - series: noetl_step_state{pipeline="nightly", step="orders", kind="source", state="idle"}
        values: 1+0x15
    alert_rule_test:
      - {eval_time: 8m, alertname: NoetlStepLagging}
      - eval_time: 12m
        alertname: NoetlStepLagging
        exp_alerts:
          - exp_labels: {severity: warning, pipeline: shop, step: orders}
            exp_annotations: {summary: Step shop.orders is over 5 minutes behind.}

  - name: a slot that keeps ever more WAL
    interval: 1m
    input_series:
      - series: noetl_source_retained_bytes{pipeline="shop", step="orders", kind="source"}
        values: 0+2000000000x15
      - series: noetl_source_retained_bytes{pipeline="shop", step="users", kind="source"}
        values: 1000000+0x15
    alert_rule_test:
      - {eval_time: 5m, alertname: NoetlSourceRetainsLog}
      - eval_time: 12m
        alertname: NoetlSourceRetainsLog
        exp_alerts:
          - exp_labels: {severity: critical, pipeline: shop, step: orders}
            exp_annotations:
              summary: The server of shop.orders keeps over 10 GB of WAL for it, which can fill its disk.
