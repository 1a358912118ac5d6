#!/usr/bin/env bash
# execution: a server killed in the middle of a file.
# backfill: a server killed while a new view is partly filled.
# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
export NOETL_BARRIER_INTERVAL_MS=20

enter execution
awk 'BEGIN { print "k,n"; for (i = 0; i < 1000000; i++) print i % 4 "," i % 10 }' >rows.csv
cat >load.yaml <<'YAML'
- {step: raw, kind: source, tool: {kind: file, path: rows.csv}}
- {step: newest, kind: table, upstream: raw, primary_key: [k]}
- {step: totals, kind: mv, upstream: raw, query: "SELECT k, count(*) AS c, sum(n) AS s FROM raw GROUP BY k"}
- {step: report, kind: sink, upstream: totals, tool: {kind: file, path: report.csv}}
YAML
serve
run load.yaml --detach
await holds 'SELECT sum(c) > 0 FROM load.totals'
crash
# Looking is done on a copy, since it changes the data directory.
cp -a . "$scratch/copy"
(cd "$scratch/copy" && holds 'SELECT sum(c) < 1000000 FROM load.totals')
archive execution

enter backfill
serve
noetl sql 'CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT * FROM generate_series(1, 2000)'
# The expression is slow, so that filling the view takes several barriers.
noetl sql "CREATE MATERIALIZED VIEW slow AS
    SELECT count(*) AS n, sum(id) AS ids FROM t WHERE md5(repeat(id::text, 20000)) <> ''" 2>/dev/null &
await holds 'SELECT n > 0 FROM slow'
crash
rm -r "$scratch/copy"
cp -a . "$scratch/copy"
(cd "$scratch/copy" && holds 'SELECT n < 2000 FROM slow')
archive backfill
