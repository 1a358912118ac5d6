# Copies an API's tickets to PostgreSQL. Each run asks only for what changed since the last.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: helpdesk

workload:
  api_url: http://127.0.0.1:5556

workflow:
  - step: changed
    kind: source
    incremental:
      column: updated_at
      initial: "2000-01-01T00:00:00+00:00"
      lookback: 5m # for changes that the API shows late
    tool:
      kind: http
      url: "{{ workload.api_url }}/tickets"
      params:
        updated_since: "{{ cursor }}"
      rows: tickets
      paginate: { kind: cursor, param: after, next: next }
      rate: 20/s

  - step: tickets
    kind: table
    upstream: changed
    schema:
      - id: bigint
      - subject: text
      - status: text
      - updated_at: timestamptz
    primary_key: [id]

  - step: copy
    kind: sink
    upstream: tickets
    tool:
      kind: postgres
      table: tickets

  - step: by_status
    kind: mv
    upstream: tickets
    query: SELECT status, count(*) AS tickets FROM tickets GROUP BY status
