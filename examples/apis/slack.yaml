# Slack's style: an empty cursor ends the list, and a failure is a 200 with `ok: false`.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: slack

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/api/users.list"
      auth: api
      params: { limit: 100 }
      rows: members
      paginate: { kind: cursor, next: response_metadata.next_cursor }

  - step: members
    kind: table
    upstream: api
    schema: { id: text, name: text }
    primary_key: [id]
