# Patient-facility throughput: drain a queue of patients, fetch each one's records from a paginated
# API, and keep a count per facility that shows whether anyone was lost.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: pft

workload:
  api_url: http://127.0.0.1:5555
  claim: 200

workflow:
  - step: facility_source
    kind: source
    tool:
      kind: postgres
      auth: pg_k8s
      query: SELECT facility_mapping_id, patients FROM pft_test_facilities WHERE active

  - step: facility_state
    kind: table
    upstream: facility_source
    primary_key: [facility_mapping_id]

  - step: pending
    desc: Reads again after each pass, until the queue is empty.
    kind: source
    drain: true
    tool:
      kind: postgres
      auth: pg_k8s
      query: |
        SELECT facility_mapping_id, patient_id, data_type
        FROM pft_test_patient_work_queue
        WHERE status = 'pending'
        ORDER BY 1, 2, 3
        LIMIT {{ workload.claim }}

  - step: work
    kind: table
    upstream: pending
    primary_key: [facility_mapping_id, patient_id, data_type]

  - step: fetch
    kind: source
    for_each: work
    concurrency: 32
    tool:
      kind: http
      url: "{{ workload.api_url }}/facilities/{{ row.facility_mapping_id }}/patients/{{ row.patient_id }}/{{ row.data_type }}"
      rows: data
      paginate: { kind: page, param: page, while: paging.hasMore }
      timeout: 2s
      retry: { attempts: 10, delay: 50ms }

  - step: records
    kind: table
    upstream: fetch
    schema:
      - facility_mapping_id: int
      - patient_id: int
      - data_type: text
      - record_id: int
      - detail: jsonb
    primary_key: [facility_mapping_id, patient_id, data_type, record_id]

  - step: records_sink
    kind: sink
    upstream: records
    tool:
      kind: postgres
      auth: pg_k8s
      table: pft_test_patient_records

  - step: facility_done_agg
    kind: mv
    upstream: [facility_state, records]
    query: |
      SELECT facility_mapping_id, data_type, count_done, patients AS count_total, records
      FROM facility_state
      JOIN (
        SELECT facility_mapping_id, data_type,
               count(DISTINCT patient_id) AS count_done, count(*) AS records
        FROM records
        GROUP BY facility_mapping_id, data_type
      ) AS fetched USING (facility_mapping_id)

  - step: validation_sink
    desc: Pops a row in the transaction that counts it, once its records are delivered.
    kind: sink
    upstream: facility_done_agg
    primary_key: [facility_mapping_id, data_type]
    delivery: exactly_once
    tool:
      kind: postgres
      auth: pg_k8s
      table: pft_test_validation_log
      pop: |
        UPDATE pft_test_patient_work_queue SET status = 'done'
        WHERE facility_mapping_id = :facility_mapping_id
          AND patient_id = :patient_id AND data_type = :data_type

tests:
  - name: a patient counts once, however many records it has
    given:
      facility_source:
        - { facility_mapping_id: 1, patients: 2 }
      fetch:
        - { facility_mapping_id: 1, patient_id: 7, data_type: conditions, record_id: 1 }
        - { facility_mapping_id: 1, patient_id: 7, data_type: conditions, record_id: 2 }
    expect:
      facility_done_agg:
        - { data_type: conditions, count_done: 1, count_total: 2, records: 2 }
