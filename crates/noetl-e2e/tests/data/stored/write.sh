#!/usr/bin/env bash
# Writes NAME.tar.gz here with the `noetl` on the path: a small data directory, without its cache.
set -euo pipefail
archive=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/${1:?give the archive a name}.tar.gz
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

printf 'id,customer,amount\n1,1,10.00\n2,1,2.50\n3,2,4.00\n' >orders.csv
cat >shop.yaml <<'YAML'
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- step: orders
  kind: table
  upstream: file
  schema: [{id: int}, {customer: int}, {amount: "numeric(10,2)"}]
  primary_key: [id]
- step: totals
  kind: mv
  upstream: orders
  query: SELECT customer, sum(amount) AS total, count(DISTINCT amount) AS sizes FROM orders GROUP BY 1
- {step: changes, kind: sink, upstream: totals, mode: append, tool: {kind: file, path: changes.csv}}
YAML
noetl run shop.yaml
noetl sql "CREATE TABLE customers (id int PRIMARY KEY, name text);
    INSERT INTO customers VALUES (1, 'Ada'), (2, 'Grace');
    CREATE MATERIALIZED VIEW best AS SELECT name, total FROM customers
        JOIN shop.totals ON id = customer ORDER BY total DESC LIMIT 1; FLUSH"
echo 'kept for ever' >note.txt
noetl store put note.txt --scope forever >envelope.json

tar -czf "$archive" --owner 0 --group 0 --numeric-owner --exclude disk_cache --exclude 'LOG*' .
