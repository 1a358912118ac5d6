# OData: the next page's link is under a key that has a dot.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: odata

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/odata/Orders"
      auth: api
      rows: value
      paginate: { kind: link, next: ["@odata.nextLink"] }

  - step: orders
    kind: table
    upstream: api
    schema: { order_id: int, freight: "numeric(10,2)" }
    primary_key: [order_id]
