# Stripe's style: the cursor is the id of a page's last row. Nested JSON becomes child tables.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: stripe

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/v1/invoices"
      auth: api
      params: { limit: 100 }
      rows: data
      paginate: { kind: cursor, param: starting_after, last: id, while: has_more }

  - step: invoices
    kind: table
    upstream: api
    schema: { id: text, lines: jsonb, metadata: jsonb }
    primary_key: [id]

  - step: lines
    kind: mv
    upstream: invoices
    query: |
      SELECT id AS invoice, line.description, line.amount
      FROM invoices, jsonb_to_recordset(lines -> 'data') AS line (description text, amount bigint)

  - step: metadata
    kind: mv
    upstream: invoices
    query: SELECT id AS invoice, key, value FROM invoices, jsonb_each_text(metadata)
