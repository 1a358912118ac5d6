# GitHub's style: the Link header names the next page, and a rate limit is a 403.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: github

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/repos/acme/shop/issues"
      auth: api
      params: { state: all, per_page: 100 }
      paginate: { kind: link }

  - step: issues
    kind: table
    upstream: api
    schema: { number: int, title: text, labels: jsonb }
    primary_key: [number]

  - step: labels
    kind: mv
    upstream: issues
    query: |
      SELECT number, label.place, label.name #>> '{}' AS name
      FROM issues, jsonb_path_query(labels, '$[*].name') WITH ORDINALITY AS label (name, place)
