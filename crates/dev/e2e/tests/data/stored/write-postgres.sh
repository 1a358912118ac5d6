#!/usr/bin/env bash
# capture: a server killed while it follows two tables, which have changed since.
# sinks: exactly-once sinks with one batch delivered but not acknowledged, and one not yet sent.
# queue: a server killed in the middle of a drain.
# postgres: the data directory of the PostgreSQL that all three used, with its slots.
# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# PostgreSQL refuses to run as root.
as_owner=()
enter postgres
if [ "$(id -u)" = 0 ]; then
    as_owner=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    chmod o+x "$scratch"
    chown 65534:65534 .
fi
"${as_owner[@]}" initdb -D . -U postgres -A trust -E UTF8 --locale=C --wal-segsize=1 --no-sync >/dev/null
# Dropping the WAL that `initdb` wrote, and the template databases below, keeps the archive small.
"${as_owner[@]}" pg_resetwal -D . >/dev/null
port=$(free_port)
"${as_owner[@]}" postgres -D . -p "$port" -h 127.0.0.1 -k '' -c wal_level=logical -c fsync=off \
    -c full_page_writes=off -c autovacuum=off -c wal_recycle=off 2>"$scratch/postgres.log" &
postgres=$!
export NOETL_POSTGRES_URL=postgres://postgres@127.0.0.1:$port/postgres
export NOETL_CREDENTIAL_POSTGRES=$NOETL_POSTGRES_URL
pg() {
    psql -XAtq -v ON_ERROR_STOP=1 "$NOETL_POSTGRES_URL" -c "$1"
}
pg_holds() {
    [ "$(pg "$1")" = t ]
}
await pg 'SELECT 1'
for template in template0 template1; do
    pg "ALTER DATABASE $template IS_TEMPLATE false"
    pg "DROP DATABASE $template"
done

enter sinks
cat >deliver.yaml <<'YAML'
workload: {webhook: ""}
workflow:
  - {step: stock, kind: table, schema: [{id: int}, {n: int}], primary_key: [id], storage: db}
  - &sink {step: current, kind: sink, upstream: stock, delivery: exactly_once, tool: {kind: postgres, table: stock_now}}
  - {<<: *sink, step: logged, mode: append, tool: {kind: postgres, table: stock_log}}
  - {<<: *sink, step: filed, mode: append, tool: {kind: file, path: stock.csv}}
  - {<<: *sink, step: posted, mode: append, tool: {kind: http, url: "{{ workload.webhook }}/stock"}}
YAML
webhook=$(free_port)
python3 "$here/webhook.py" "$webhook" requests.txt 2>/dev/null &
deliver() {
    run deliver.yaml --set "webhook=http://127.0.0.1:$webhook"
}
deliver
noetl sql 'INSERT INTO stock VALUES (1, 10), (2, 20), (3, 30)'
deliver
# Putting the data directory back leaves what a crash between a delivery and its record does.
noetl sql 'INSERT INTO stock VALUES (1, 11), (4, 40)'
cp -a .noetl "$scratch/undelivered"
deliver
rm -r .noetl
mv "$scratch/undelivered" .noetl
noetl sql 'DELETE FROM stock WHERE id = 2'
archive sinks

enter queue
pg 'CREATE TABLE jobs (id int PRIMARY KEY); INSERT INTO jobs SELECT generate_series(1, 6)'
cat >drain.yaml <<'YAML'
- {step: next, kind: source, drain: true, tool: {kind: postgres, query: "SELECT id FROM jobs ORDER BY id LIMIT 2"}}
- {step: taken, kind: table, upstream: next, primary_key: [id]}
- {step: squares, kind: source, for_each: taken, schema: [{id: int}, {square: int}],
   tool: {kind: postgres, query: "SELECT {{ row.id }} * {{ row.id }} AS square"}}
- {step: results, kind: table, upstream: squares}
- step: done
  kind: sink
  upstream: results
  mode: append
  delivery: exactly_once
  tool: {kind: postgres, table: jobs_done, pop: "DELETE FROM jobs WHERE id = :id"}
YAML
# A lock on job 3 stops the second pass at its `pop`.
PGAPPNAME=lock pg 'SELECT FROM jobs WHERE id = 3 FOR UPDATE; SELECT pg_sleep(600)' >/dev/null 2>&1 &
await pg_holds "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
serve
run drain.yaml --detach
await pg_holds 'SELECT count(*) = 1 FROM pg_locks WHERE NOT granted'
crash
pg "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'lock'" >/dev/null
archive queue

enter capture
pg "CREATE TABLE customers (id int PRIMARY KEY, name text);
    CREATE TABLE orders (id int PRIMARY KEY, customer int, amount numeric(10,2));
    INSERT INTO customers VALUES (1, 'Ada'), (2, 'Grace');
    INSERT INTO orders SELECT i, 1 + i % 2, i FROM generate_series(1, 100) i"
cat >shop.yaml <<'YAML'
- {step: prepare, tool: {kind: postgres, command: "CREATE TABLE IF NOT EXISTS starts (n int); INSERT INTO starts VALUES (1)"}}
- {step: customer_changes, kind: source, tool: {kind: postgres, table: public.customers, cdc: true}}
- {step: order_changes, kind: source, tool: {kind: postgres, table: public.orders, cdc: true}}
- {step: customers, kind: table, upstream: customer_changes}
- {step: orders, kind: table, upstream: order_changes}
- step: spent
  kind: mv
  upstream: [customers, orders]
  query: SELECT name, sum(amount) AS total FROM customers c JOIN orders ON c.id = customer GROUP BY name
- {step: current, kind: sink, upstream: spent, delivery: exactly_once, tool: {kind: postgres, table: spent}}
- {step: logged, kind: sink, upstream: orders, mode: append, delivery: exactly_once, tool: {kind: postgres, table: order_log}}
YAML
serve
run shop.yaml --follow --detach
await pg_holds 'SELECT count(*) = 100 FROM order_log'
pg "INSERT INTO customers VALUES (3, 'Edsger'); INSERT INTO orders VALUES (101, 3, 7)"
await pg_holds "SELECT (SELECT count(*) FROM order_log) = 101 AND (SELECT count(*) FROM spent) = 3"
crash
archive capture
# Only the slots have these. The later order reaches one table's slot alone.
pg "UPDATE customers SET name = 'Grace H' WHERE id = 2; UPDATE orders SET amount = 8 WHERE id = 101"
pg 'DELETE FROM orders WHERE id = 1'

kill -INT "$postgres"
wait "$postgres"
rm "$scratch/postgres/postmaster.opts"
archive postgres
