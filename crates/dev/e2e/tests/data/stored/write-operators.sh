#!/usr/bin/env bash
# operators: every kind of plan node with state in it, views made over SQL on those playbooks, and
# a subscription with a change that its client has not received.
# shellcheck source-path=SCRIPTDIR source=common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"
enter operators

# Each line is a view's name and its query, so that a test can compare the two.
cat >views.txt <<'SQL'
sums SELECT k, count(*) AS c, sum(n) AS s, avg(d) AS a, sum(f) AS x, sum(span) AS t, var_pop(n) AS v FROM items GROUP BY k
bits SELECT k, bool_and(n > 0) AS a, bool_or(n > 20) AS o, bit_and(n) AS b, bit_or(n) AS c, bit_xor(n) AS d FROM items GROUP BY k
extremes SELECT k, min(n) AS a, max(label) AS b, count(DISTINCT n) AS c, sum(DISTINCT n) FILTER (WHERE id > 9) AS d FROM items GROUP BY k
lists SELECT k, string_agg(n::text, '+' ORDER BY id) AS a, array_agg(n ORDER BY id DESC) AS b FROM other GROUP BY k
total SELECT count(*) AS c, sum(n) AS s, max(n) AS m FROM items
rolled SELECT k, n % 2 AS odd, count(*) AS c FROM items GROUP BY ROLLUP (k, n % 2)
kinds SELECT DISTINCT k, f FROM items
copies SELECT k, label FROM items WHERE n > 3
inner_join SELECT i.id, o.id AS o FROM items i JOIN other o ON i.n = o.n AND i.k <> o.k
left_join SELECT i.id, o.id AS o FROM items i LEFT JOIN other o ON i.id = o.n AND i.k < o.k
right_join SELECT i.label, o.id FROM items i RIGHT JOIN other o ON i.id = o.n
full_join SELECT o.id, l.n FROM other o FULL JOIN loose l ON o.n = l.n
cross_join SELECT o.id, l.n FROM other o JOIN loose l ON o.n < l.n
semi_join SELECT id FROM items WHERE n IN (SELECT n FROM other)
anti_join SELECT id FROM items i WHERE NOT EXISTS (SELECT 1 FROM other o WHERE o.n = i.n AND o.k > i.k)
mark_join SELECT id FROM items i WHERE k = 1 OR EXISTS (SELECT 1 FROM other o WHERE o.n = i.n)
not_in SELECT id FROM other WHERE n NOT IN (SELECT n FROM loose)
scalar SELECT id, (SELECT n FROM other o WHERE o.id + 1 = i.id) AS n FROM items i
page SELECT id, n FROM items ORDER BY n DESC, id LIMIT 5 OFFSET 2
ranked SELECT id, r FROM (SELECT id, rank() OVER (PARTITION BY k ORDER BY n) AS r FROM items) x WHERE r <= 3
latest SELECT DISTINCT ON (k) k, id FROM items ORDER BY k, id DESC
running SELECT id, sum(n) OVER (ORDER BY id) AS s, dense_rank() OVER (ORDER BY id) AS r FROM items
sliding SELECT id, lead(n) OVER w AS l, max(n) OVER (w RANGE BETWEEN 9 PRECEDING AND 3 FOLLOWING) AS m FROM items WINDOW w AS (PARTITION BY k ORDER BY id)
above SELECT id FROM items WHERE n > (SELECT avg(n) FROM other)
past SELECT id FROM items WHERE seen < now() - INTERVAL '1 hour'
tagged SELECT tag, count(*) AS c FROM (SELECT unnest(tags) AS tag FROM items) x GROUP BY tag
merged SELECT n FROM other UNION ALL SELECT n FROM loose UNION ALL VALUES (100), (101)
left_over SELECT n FROM items EXCEPT ALL SELECT n FROM loose
appended SELECT k, min(n) AS a, max(n) AS b, count(DISTINCT n) AS c FROM a GROUP BY k
greatest_two SELECT k, n FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY n DESC) AS r FROM a) x WHERE r <= 2
appended_join SELECT a.n, b.n AS m FROM a JOIN b ON a.n = b.n
tumbled SELECT window_start, count(*) AS c, count(DISTINCT k) AS d FROM TUMBLE(a, at, INTERVAL '10s') GROUP BY 1
hopped SELECT window_end, k, sum(n) AS s FROM HOP(a, at, INTERVAL '5s', INTERVAL '15s') GROUP BY 1, 2
window_top SELECT n FROM (SELECT n, rank() OVER (PARTITION BY window_start ORDER BY n % 7) AS r FROM TUMBLE(b, at, INTERVAL '10s')) x WHERE r <= 2
near SELECT a.n, b.n AS m FROM a LEFT JOIN b ON a.k = b.k AND b.at BETWEEN a.at - INTERVAL '2s' AND a.at + INTERVAL '3s'
SQL
cat >ops.yaml <<'YAML'
- step: items
  kind: table
  primary_key: [id]
  schema: [{id: int}, {k: int}, {n: int}, {f: float8}, {d: "numeric(10,2)"}, {label: text},
           {tags: "int[]"}, {span: interval}, {seen: timestamptz}]
- {step: other, kind: table, schema: [{id: int}, {k: int}, {n: int}], primary_key: [id]}
- {step: loose, kind: table, schema: [{n: int}]}
- &events
  step: a
  kind: table
  schema: [{k: int}, {n: int}, {at: timestamp}]
  append_only: true
  watermark: {column: at, delay: 10s}
- {<<: *events, step: b}
YAML
add_views() {
    while read -r name query; do
        upstream=$(grep -oP '(FROM|JOIN|TUMBLE\(|HOP\() ?\K(items|other|loose|a|b)\b' <<<"$query" | sort -u | paste -sd,)
        echo "- {step: $name, kind: mv, upstream: [$upstream], query: \"$query\"}"
    done >>ops.yaml
}
add_views <views.txt
run ops.yaml
noetl sql "INSERT INTO items SELECT i, i % 3, i * 7 % 23, i % 4 * 0.25, i * 1.25, 'item ' || i % 5,
        ARRAY[i % 2, i % 5], INTERVAL '1 day 2 hours', TIMESTAMPTZ '2001-01-01' FROM generate_series(1, 300) i;
    INSERT INTO other SELECT i, i % 4, i * 5 % 17 FROM generate_series(1, 12) i;
    INSERT INTO loose VALUES (1), (5), (5), (8), (40);
    UPDATE items SET seen = '2999-01-01' WHERE id % 10 = 0; DELETE FROM items WHERE id % 50 = 1"
# The later rows close windows, so some state is freed and some is not.
for first in 0 20 40; do
    events="SELECT i % 2, i, TIMESTAMP '2026-01-01' + i * INTERVAL '1s' FROM generate_series($first, $first + 19) i"
    noetl sql "INSERT INTO a $events; INSERT INTO b $events WHERE i % 3 > 0; FLUSH; FLUSH"
done
echo "added_later SELECT window_start, sum(n) AS s FROM TUMBLE(a, at, INTERVAL '10s') GROUP BY 1" | tee -a views.txt | add_views
run ops.yaml

printf 'id,region,amount\n1,east,10\n2,east,20\n3,west,30\n' >orders.csv
printf 'region\neast\nwest\n' >regions.csv
printf 'shop,staff\nQuay,3\nMill,4\n' >east.csv
printf 'shop,staff\nPier,5\n' >west.csv
printf 'id\n1\n2\n3\n' >after-0.csv
cat >feeds.yaml <<'YAML'
- {step: order_file, kind: source, tool: {kind: file, path: orders.csv}}
- {step: mirrored, kind: table, upstream: order_file, primary_key: [id]}
- {step: kept, kind: table, upstream: order_file, primary_key: [id], load: upsert, storage: s3}
- {step: keyless, kind: table, upstream: order_file}
- {step: direct, kind: mv, upstream: order_file, query: "SELECT region, sum(amount) AS total FROM order_file GROUP BY 1"}
- {step: large, kind: mv, upstream: mirrored, materialize: false, query: "SELECT * FROM mirrored WHERE amount > 10"}
- {step: counted, kind: mv, upstream: large, query: "SELECT count(*) AS n FROM large"}
- {step: copied, kind: table, upstream: direct, primary_key: [region]}
- {step: report, kind: sink, upstream: direct, tool: {kind: file, path: report.csv}}
- {step: dropped, kind: sink, upstream: mirrored, tool: {kind: blackhole}}
- {step: region_file, kind: source, poll: 1h, tool: {kind: file, path: regions.csv}}
- {step: regions, kind: table, upstream: region_file, primary_key: [region]}
- {step: polled, kind: mv, upstream: region_file, query: "SELECT count(*) AS n FROM region_file"}
- {step: shop_files, kind: source, for_each: regions, schema: [{shop: text}, {staff: int}], tool: {kind: file, path: "{{ row.region }}.csv"}}
- {step: shops, kind: table, upstream: shop_files, primary_key: [shop]}
- {step: news, kind: source, incremental: {column: id, initial: 0}, tool: {kind: file, path: "after-{{ cursor }}.csv"}}
- {step: history, kind: table, upstream: news}
YAML
run feeds.yaml

# Row 3 comes behind the watermark.
cat >late.yaml <<'YAML'
- step: readings
  kind: table
  schema: [{id: int}, {at: timestamp}]
  primary_key: [id]
  watermark: {column: at, delay: 10s}
  on_error: continue
- {step: minutes, kind: mv, upstream: readings, query: "SELECT date_trunc('minute', at) AS minute, count(*) AS n FROM readings GROUP BY 1"}
YAML
run late.yaml
noetl sql "INSERT INTO readings VALUES (1, '2026-01-01 00:00:00'), (2, '2026-01-01 00:05:00'); FLUSH; FLUSH;
    INSERT INTO readings VALUES (3, '2026-01-01 00:01:00'); FLUSH"

noetl sql "CREATE TABLE names (k int PRIMARY KEY, name text NOT NULL DEFAULT 'unnamed');
    CREATE TABLE notes (note text) APPEND ONLY;
    INSERT INTO names VALUES (0, 'zero'), (1, 'one'); INSERT INTO notes VALUES ('first')"
while read -r name query; do
    noetl sql "CREATE MATERIALIZED VIEW $name AS $query"
    echo "$name $query" >>views.txt
done <<'SQL'
named SELECT name, s FROM names JOIN ops.sums USING (k)
shouted SELECT upper(name) AS name, s FROM named
two_playbooks SELECT m.region, sum(o.n) AS n FROM feeds.mirrored m JOIN ops.other o USING (id) GROUP BY 1
noted SELECT max(note) AS note, count(*) AS n FROM notes
SQL

serve
noetl watch ops.other --format csv >"$scratch/watched" 2>"$scratch/resume" &
await grep -q , "$scratch/watched"
kill -INT $!
wait $!
grep -o -- '--subscription.*' "$scratch/resume" >subscription.txt
noetl sql "UPDATE other SET n = 16 WHERE id = 1; FLUSH"
crash
archive operators
