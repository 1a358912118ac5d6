- step: facility_source
  kind: source
  tool:
    kind: postgres
    auth: pg_k8s
    query: |
      SELECT facility_mapping_id, data_type, patient_id, status FROM pft_test_patient_work_queue

- step: facility_work_queue
  kind: table
  upstream: facility_source
  storage: disk
  schema:
    - facility_mapping_id: int
    - data_type: text
    - patient_id: int
    - status: text
  primary_key: [facility_mapping_id, data_type, patient_id]

- step: facility_done_agg
  kind: mv
  upstream: facility_work_queue
  query: |
    SELECT facility_mapping_id,
           COUNT(*) FILTER (WHERE status = 'done') AS done_count
    FROM facility_work_queue
    GROUP BY facility_mapping_id

- step: validation_sink
  kind: sink
  upstream: facility_done_agg
  delivery: at_least_once
  tool:
    kind: postgres
    auth: pg_k8s
    table: pft_test_validation_log
