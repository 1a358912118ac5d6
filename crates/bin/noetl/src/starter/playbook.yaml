# Run it:    noetl run playbook.yaml
# Test it:   noetl test playbook.yaml
# Query it:  noetl sql 'SELECT * FROM orders.revenue'
#
# Then change a line of orders.csv and run it again: only the difference flows through.
apiVersion: noetl.io/v2
kind: Playbook
metadata:
  name: orders

workload:
  input: orders.csv # change it with --set input=other.csv

workflow:
  - step: order_file
    kind: source
    tool:
      kind: file
      path: "{{ workload.input }}"

  - step: orders
    kind: table
    upstream: order_file
    schema:
      - id: bigint
      - customer: text
      - status: text
      - amount: numeric(10,2)
    primary_key: [id]

  - step: revenue
    kind: mv
    upstream: orders
    query: |
      SELECT customer, count(*) AS orders, sum(amount) AS total
      FROM orders
      WHERE status = 'paid'
      GROUP BY customer

  - step: report
    kind: sink
    upstream: revenue
    tool:
      kind: file
      path: revenue.csv

tests:
  - name: refunds earn nothing
    given:
      order_file:
        - { id: 1, customer: Ada, status: paid, amount: 10.50 }
        - { id: 2, customer: Ada, status: refunded, amount: 99.00 }
    expect:
      revenue:
        - { customer: Ada, orders: 1, total: 10.50 }
