# GraphQL with Relay's connections: the cursor is a variable in the body.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: graphql

workload:
  api_url: http://127.0.0.1:5557

workflow:
  - step: api
    kind: source
    tool:
      kind: http
      url: "{{ workload.api_url }}/graphql"
      auth: api
      body:
        query: |
          query ($after: String) {
            products(first: 100, after: $after) {
              edges { node { id title } }
              pageInfo { hasNextPage endCursor }
            }
          }
        variables: {}
      rows: $.data.products.edges[*].node
      paginate:
        kind: cursor
        in: body
        param: variables.after
        next: data.products.pageInfo.endCursor
        while: data.products.pageInfo.hasNextPage

  - step: products
    kind: table
    upstream: api
    schema: { id: bigint, title: text }
    primary_key: [id]
