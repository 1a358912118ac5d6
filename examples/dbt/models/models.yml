version: 2
models:
  - name: revenue
    description: What each customer has paid, kept current.
    columns:
      - name: name
        data_tests: [unique, not_null]
  - name: order_history
    columns:
      - name: customer_id
        data_tests:
          - relationships:
              arguments: {to: ref('customers'), field: id}
