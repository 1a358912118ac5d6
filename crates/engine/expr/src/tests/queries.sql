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
