# Salesforce's style: OAuth2, and a relative link in the body. Each account has a request of its own.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: salesforce

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/services/data/v60.0/query"
      auth: salesforce
      params: { q: "SELECT Id, Name FROM Account" }
      rows: records
      paginate: { kind: link, next: nextRecordsUrl }

  - step: accounts
    kind: table
    upstream: api
    schema: { id: text, name: text }
    primary_key: [id]

  - step: of_account
    kind: source
    for_each: accounts
    tool:
      kind: http
      url: "{{ workload.api_url }}/services/data/v60.0/sobjects/Account/{{ row.id }}/Contacts"
      auth: salesforce
      rows: records
      paginate: { kind: link, next: nextRecordsUrl }

  - step: contacts
    kind: table
    upstream: of_account
    schema: { account_id: text, email: text }
