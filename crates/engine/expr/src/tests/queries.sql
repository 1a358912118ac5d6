-- One query a line, of one column, over the table in mod.rs.
SELECT sum(i) FROM t
SELECT sum(l) FROM t
SELECT sum(d) FROM t
SELECT sum(n) FROM t -- value
SELECT sum(r) FROM t WHERE r > 1
SELECT sum(odd) FROM t
SELECT sum(span) FROM t
SELECT sum(i) FROM t WHERE false
SELECT sum(s) FROM t
SELECT avg(i) FROM t -- value
SELECT avg(d) FROM t -- value
SELECT avg(id::float8) FROM t
SELECT avg(span) FROM t
SELECT variance(d) FROM t -- value
SELECT stddev(id) FROM t -- value
SELECT stddev_pop(d) FROM t -- value
SELECT round(var_pop(id::float8)::numeric, 6) FROM t
SELECT stddev_samp(id) FROM t WHERE id = 1
SELECT round(avg(d), 2) FROM t
SELECT sum(id) FILTER (WHERE d > 0) FROM t GROUP BY b ORDER BY b
SELECT sum(DISTINCT id % 2) + count(DISTINCT b) + sum(id) FROM t
SELECT avg(DISTINCT id / 2) FROM t GROUP BY b ORDER BY b -- value
SELECT sum(id::smallint) + sum(id::bigint) FROM t
SELECT count(*) + count(1) FROM t
SELECT min(s) || max(day) FROM t
SELECT every(id > 0) FROM t
SELECT string_agg(s, ',' ORDER BY id DESC) FROM t
SELECT string_agg(DISTINCT b::text, ',' ORDER BY b::text) || '!' FROM t
SELECT array_agg(d ORDER BY id) FROM t
SELECT jsonb_agg(s ORDER BY id) FROM t
SELECT id % 2 FROM t GROUP BY 1 ORDER BY 1
SELECT id % 2 + 1 FROM t GROUP BY id % 2 HAVING sum(id) > 6 ORDER BY id % 2
SELECT grouping(id % 2) + sum(id) AS x FROM t GROUP BY ROLLUP (id % 2) ORDER BY x
SELECT id % 2 FROM t GROUP BY GROUPING SETS ((id % 2), ()) ORDER BY 1
SELECT DISTINCT ON (id % 2) id FROM t ORDER BY id % 2, id DESC
SELECT DISTINCT id / 2 FROM t ORDER BY 1
SELECT id FROM t ORDER BY -id LIMIT 1 + 1 OFFSET 1
SELECT sum(i) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND CURRENT ROW) FROM t ORDER BY id
SELECT sum(odd) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND CURRENT ROW) FROM t ORDER BY id
SELECT avg(d) OVER (PARTITION BY id % 2) FROM t ORDER BY id -- value
SELECT sum(id) OVER w FROM t WINDOW w AS (ORDER BY id RANGE BETWEEN 1 PRECEDING AND 1 FOLLOWING) ORDER BY id
SELECT count(*) OVER (ORDER BY ts RANGE INTERVAL '400 days' PRECEDING) FROM t ORDER BY id
SELECT row_number() OVER (ORDER BY id) - 2 FROM t ORDER BY id
SELECT rank() OVER (ORDER BY b) FROM t ORDER BY id
SELECT lag(d, 2, 0) OVER (ORDER BY id) FROM t ORDER BY id -- value
SELECT lag(id, nullif(1, 1), 7) OVER (ORDER BY id) FROM t ORDER BY id
SELECT lead(s, 1 + NULL::int) OVER (ORDER BY id) FROM t ORDER BY id
SELECT nth_value(d, nullif(1, 1)) OVER (ORDER BY id) FROM t ORDER BY id
SELECT lag(id, NULL) OVER (ORDER BY id) FROM t ORDER BY id
SELECT lead(id, NULL::int, 7) OVER (ORDER BY id) FROM t ORDER BY id
SELECT nth_value(s, 2) OVER (ORDER BY id) FROM t ORDER BY id
SELECT id FROM t UNION SELECT d FROM t ORDER BY 1 -- value
SELECT day FROM t UNION ALL SELECT '2030-01-01' ORDER BY 1
SELECT NULL UNION ALL SELECT id FROM t ORDER BY 1
SELECT id FROM t UNION SELECT s FROM t
SELECT x + 1 FROM (SELECT id AS x FROM t UNION ALL SELECT 3000000000) q ORDER BY 1
SELECT l FROM t INTERSECT SELECT i FROM t ORDER BY 1
SELECT x FROM (VALUES (1), (2.5), (NULL)) v (x) ORDER BY 1 -- value
SELECT id FROM t WHERE id IN (SELECT l + 7 FROM t WHERE l < 1)
SELECT id FROM t WHERE id > (SELECT avg(id) FROM t) ORDER BY 1
SELECT (SELECT sum(y.id) FROM t y WHERE y.b = x.b) FROM t x ORDER BY id
SELECT id FROM t x WHERE EXISTS (SELECT 1 FROM t y WHERE y.id = x.id + 3) ORDER BY 1
SELECT x.id FROM t x JOIN t y ON x.id = y.d * 2 ORDER BY 1
SELECT x.id FROM t x JOIN t y USING (u) ORDER BY 1
SELECT id FROM t WHERE i <> 0 AND 7 / i = 1
SELECT i = 0 OR 7 / i > 0 OR b FROM t ORDER BY id
SELECT unnest(a) FROM t WHERE id = 1
SELECT jsonb_array_elements(j) FROM t WHERE id = 2
SELECT e FROM jsonb_array_elements_text('[1, "a"]') e
SELECT nothing FROM t
SELECT nothing(id) FROM t
SELECT id FROM nothing
SELECT id::nothing FROM t
SELECT max(x) FROM (VALUES (interval '1 day'), (interval '100 hours'), (NULL)) v (x)
SELECT min(x) FROM (VALUES (interval '1 mon'), (interval '31 days'), (interval '700 hours')) v (x)
SELECT max(span * id - interval '1000 hours' * id) FROM t GROUP BY b ORDER BY b
SELECT x FROM (VALUES (interval '1 day'), (interval '100 hours'), (NULL), (interval '-1 mon 31 days 1 s')) v (x) ORDER BY x
SELECT x FROM (VALUES (interval '1 day'), (interval '100 hours'), (NULL)) v (x) ORDER BY x DESC NULLS LAST LIMIT 1
SELECT id FROM t GROUP BY id ORDER BY sum(span) DESC, id DESC
SELECT count(*) FROM t GROUP BY span ORDER BY span
SELECT span FROM t WHERE id <> 5 GROUP BY span ORDER BY span
SELECT span FROM t WHERE id <> 5 GROUP BY ROLLUP (span) ORDER BY grouping(span), span
SELECT count(*) FROM t GROUP BY GROUPING SETS ((span), (span, b), ()) ORDER BY 1
SELECT count(*) FROM (SELECT DISTINCT span FROM t) q
SELECT count(*) FROM (SELECT span FROM t UNION SELECT interval '1440 minutes') q
SELECT count(*) FROM (SELECT span FROM t EXCEPT SELECT interval '1440 minutes') q
SELECT count(*) FROM (SELECT span FROM t INTERSECT SELECT interval '1440 minutes') q
SELECT count(*) FROM t x JOIN t y USING (span)
SELECT count(*) FROM t x JOIN t y ON x.span = y.span
SELECT count(DISTINCT span) FROM t
SELECT extract(epoch FROM sum(DISTINCT span)) FROM t -- value
SELECT cardinality(array_agg(DISTINCT span)) FROM t
SELECT array_agg(DISTINCT span ORDER BY span DESC) FROM t WHERE id <> 5
SELECT array_agg(id ORDER BY span, id DESC) FROM t
SELECT string_agg(id::text, ',' ORDER BY span DESC, id) FROM t
SELECT rank() OVER (ORDER BY span) FROM t ORDER BY id
SELECT sum(id) OVER (ORDER BY span) FROM t ORDER BY id
SELECT count(*) OVER (PARTITION BY span) FROM t ORDER BY id
SELECT max(span * id) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t ORDER BY id
SELECT rank() OVER (ORDER BY u) + rank() OVER (ORDER BY y) + rank() OVER (ORDER BY clock) FROM t ORDER BY id
SELECT greatest(span, '100 hours') FROM t ORDER BY id
SELECT id FROM t ORDER BY ARRAY[span], id DESC
SELECT max(ARRAY[x]) FROM (VALUES (interval '1 day'), (interval '100 hours')) v (x)
SELECT id FROM t ORDER BY a NULLS FIRST
SELECT max(a) FROM t
SELECT count(DISTINCT x) FROM (VALUES (0::float8), ('-0'), ('NaN'), (-'NaN'::float8)) v (x)
SELECT count(*) FROM (VALUES (0::real), ('-0'), (1)) v (x) GROUP BY x ORDER BY x
SELECT n FROM (VALUES (0::float8, 1), ('-0', 2), (-'NaN'::float8, 3), (1, 4)) v (x, n) ORDER BY x, n
SELECT rank() OVER (ORDER BY odd * 0) FROM t ORDER BY id
SELECT count(*) OVER (ORDER BY f RANGE 1 PRECEDING) + rank() OVER (ORDER BY f) FROM t ORDER BY id
SELECT min(odd) FROM t GROUP BY id ORDER BY id
SELECT max(odd) FROM t GROUP BY b ORDER BY b
SELECT count(*) FROM (SELECT 1.5::float8 AS x GROUP BY 1 UNION ALL SELECT 2) q GROUP BY x
SELECT x::jsonb FROM (SELECT unnest('{12,5,-3,-20,-3.5,0,0.25,true,false,null,[],[9],"[1,2]",[[]],"{}"}'::text[] || ARRAY['"b"', '"ab"', '{"b": 1}', '{"aa": 0}', '{"b": 0, "c": 1}'])) u (x) ORDER BY 1
SELECT rank() OVER (ORDER BY to_jsonb(id * 4)) FROM t ORDER BY id
SELECT array_agg(DISTINCT to_jsonb(id / 2 * 6) ORDER BY to_jsonb(id / 2 * 6)) FROM t
SELECT sum(DISTINCT n) FROM (SELECT dense_rank() OVER (ORDER BY b) AS n FROM t) q
SELECT jsonb_path_query(j, '$.b[*]') FROM t WHERE id = 1
