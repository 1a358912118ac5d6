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
# A view for each layout of operator state. `views.txt` has their queries, to compare them with.
cat >layouts.yaml <<'YAML'
- step: log
  kind: table
  schema: [{k: int}, {n: int}, {at: timestamp}]
  append_only: true
  watermark: {column: at, delay: 10s}
- {step: items, kind: table, schema: [{id: int}, {k: int}, {n: int}, {f: float8}], primary_key: [id]}
YAML
cat >views.txt <<'SQL'
SELECT k, min(n), max(n), sum(f), var_pop(n), string_agg(n::text, '+' ORDER BY id) FROM layouts.items GROUP BY k
SELECT k, min(n), max(n::text), avg(n), bool_or(n > 4), count(DISTINCT n) FROM layouts.log GROUP BY k
SELECT k, n FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY n DESC) AS place FROM layouts.log) l WHERE place <= 2
SELECT id, sum(n) OVER (PARTITION BY k ORDER BY id), lag(n) OVER (PARTITION BY k ORDER BY id) FROM layouts.items
SELECT id FROM layouts.items WHERE n > (SELECT max(n) / 2 FROM layouts.log)
SELECT i.id, l.n FROM layouts.items i LEFT JOIN layouts.log l ON i.k = l.k AND i.n < l.n
SELECT a.n, b.n AS later FROM layouts.log a JOIN layouts.log b ON a.k = b.k AND b.at BETWEEN a.at AND a.at + INTERVAL '5 seconds'
SELECT window_start, count(*) FROM TUMBLE(layouts.log, at, INTERVAL '10' SECOND) GROUP BY window_start
SQL
noetl run layouts.yaml
noetl sql "INSERT INTO layouts.items VALUES (1, 1, 1, 0.5), (2, 1, 4, 1e20), (3, 1, 6, 0.25), (4, 2, 3, 2);
    INSERT INTO layouts.log VALUES (1, 2, '2026-01-01 00:00:01'), (1, 5, '2026-01-01 00:00:03'), (2, 4, '2026-01-01 00:00:04');
    $(awk '{ print "CREATE MATERIALIZED VIEW layout" NR " AS " $0 ";" }' views.txt) FLUSH"
echo 'kept for ever' >note.txt
noetl store put note.txt --scope forever >envelope.json

tar -czf "$archive" --owner 0 --group 0 --numeric-owner --exclude disk_cache --exclude 'LOG*' .
