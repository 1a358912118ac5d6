#!/usr/bin/env bash
# backup: an object store that holds only the backup `nightly`.
# restored: a data directory restored from that backup, with a table that was made afterwards.
# After a restore, 0.1.0 overflows the ids of state tables, so it needs a build that lets them wrap,
# as `--release` does.
# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
enter backup

printf 'id,customer,amount\n1,1,10\n2,1,20\n3,2,40\n' >orders.csv
cat >shop.yaml <<'YAML'
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- {step: orders, kind: table, upstream: file, primary_key: [id]}
- {step: totals, kind: mv, upstream: orders, query: "SELECT customer, sum(amount) AS total FROM orders GROUP BY 1"}
- {step: changes, kind: sink, upstream: totals, mode: append, tool: {kind: file, path: changes.csv}}
YAML
serve
run shop.yaml
noetl sql "CREATE TABLE customers (id int PRIMARY KEY, name text);
    INSERT INTO customers VALUES (1, 'Ada'), (2, 'Grace');
    CREATE MATERIALIZED VIEW spent AS SELECT name, total FROM customers JOIN shop.totals ON id = customer; FLUSH"
noetl-meta backup --server "$NOETL_SERVER" --name nightly
crash
find .noetl -mindepth 1 -maxdepth 1 ! -name objects -exec rm -r {} +
rm -r .noetl/objects/state
archive backup

cp -a . "$scratch/restored"
enter restored
noetl-meta restore --id 1 --name nightly
noetl sql "CREATE TABLE later (id int PRIMARY KEY, note text); INSERT INTO later VALUES (1, 'after the restore');
    INSERT INTO customers VALUES (3, 'Edsger'); FLUSH"
archive restored
