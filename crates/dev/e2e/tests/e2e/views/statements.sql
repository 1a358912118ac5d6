-- One statement a line. Those after `other:` run in a second session.

-- Transactions
CREATE TABLE a (id int PRIMARY KEY, n int NOT NULL CHECK (n >= 0), u text UNIQUE)
CREATE TABLE b (id serial PRIMARY KEY, v text)
INSERT INTO a VALUES (1, 10, 'x'), (2, 20, 'y')
BEGIN
UPDATE a SET n = n - 5 WHERE id = 1
INSERT INTO b (v) VALUES ('one'), ('two') RETURNING id
SELECT * FROM a
other: SELECT * FROM a, (SELECT count(*) FROM b) b
SAVEPOINT s
DELETE FROM a
SELECT count(*) FROM a
ROLLBACK TO s
INSERT INTO a VALUES (3, -1, 'z')
SELECT 1
ROLLBACK TO s
INSERT INTO a VALUES (3, 1, 'x')
ROLLBACK TO nowhere
ROLLBACK TO s
COMMIT
other: SELECT * FROM a, b
INSERT INTO a VALUES (5, 5, 'q'); INSERT INTO a VALUES (6, -5, 'r')
SELECT count(*) FROM a
SAVEPOINT outside
BEGIN; SET application_name = 'kept'; SET LOCAL app.tenant = 'lost'; COMMIT
BEGIN; SET application_name = 'lost'; ROLLBACK
SELECT current_setting('application_name'), coalesce(current_setting('app.tenant', true), '')

-- DDL in a transaction
BEGIN
CREATE TABLE t1 AS SELECT * FROM a
CREATE VIEW v1 AS SELECT id, n * 2 AS d FROM t1
ALTER TABLE t1 RENAME TO t2
SELECT * FROM v1
other: SELECT * FROM v1
ROLLBACK
SELECT * FROM t2
CREATE TABLE model AS SELECT 1 AS version
BEGIN; CREATE TABLE next AS SELECT 2 AS version; ALTER TABLE model RENAME TO old; ALTER TABLE next RENAME TO model; DROP TABLE old
SELECT * FROM model
COMMIT
other: SELECT * FROM model
BEGIN; DROP TABLE model; ROLLBACK
SELECT * FROM model

-- Schemas, temporary tables, identity columns and comments
CREATE SCHEMA s1
CREATE TABLE s1.t (id int GENERATED ALWAYS AS IDENTITY, x numeric(5,2), c varchar(3))
INSERT INTO s1.t (x, c) VALUES (1.234, 'abc') RETURNING *
INSERT INTO s1.t (c) VALUES ('abcd')
INSERT INTO s1.t (id) VALUES (7)
SET search_path = s1, public
CREATE VIEW vv AS SELECT * FROM t
SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = 's1'
SELECT column_name, data_type, character_maximum_length, numeric_scale, is_nullable, is_identity FROM information_schema.columns WHERE table_name = 't'
DROP TABLE t
DROP SCHEMA s1
DROP SCHEMA s1 CASCADE
RESET search_path
CREATE TEMP TABLE a AS SELECT 'mine' AS whose
SELECT * FROM a
other: SELECT * FROM a
DROP TABLE a
COMMENT ON TABLE a IS 'it''s a table'
COMMENT ON COLUMN a.n IS 'a count'
SELECT obj_description('a'::regclass), col_description('a'::regclass, 2)
SELECT conname, contype FROM pg_constraint WHERE conrelid = 'a'::regclass
SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'a'
SELECT relname, 7 / relnatts, relnatts::numeric(4,1) FROM pg_class WHERE relname IN ('a', 'b')
ALTER TABLE a ADD CONSTRAINT small CHECK (n < 5)
UPDATE a SET u = 'y'

-- Cursors and prepared statements
PREPARE p (int) AS SELECT n FROM a WHERE id = $1
EXECUTE p (1)
DEALLOCATE p
EXECUTE p (1)
BEGIN; DECLARE c CURSOR FOR SELECT g FROM generate_series(1, 10) g
FETCH 3 FROM c
MOVE 2 IN c
FETCH ALL FROM c
COMMIT
FETCH c

-- Other writes
CREATE TABLE m (id int PRIMARY KEY, n int DEFAULT 7, list int[])
INSERT INTO m VALUES (1, 1, '{1,2}'), (2, 2, NULL), (3, 3, '{}')
MERGE INTO m USING (VALUES (1, 5), (2, NULL), (4, 6), (5, NULL)) s (id, n) ON m.id = s.id WHEN MATCHED AND s.n > 0 THEN UPDATE SET n = m.n + s.n WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND s.n > 0 THEN INSERT VALUES (s.id, s.n) WHEN NOT MATCHED THEN INSERT (id, n) VALUES (s.id, DEFAULT)
TABLE m
MERGE INTO m USING (VALUES (1), (1)) s (id) ON m.id = s.id WHEN MATCHED THEN DELETE
MERGE INTO m USING (VALUES (9), (9)) s (id) ON m.id = s.id WHEN NOT MATCHED THEN INSERT VALUES (s.id)
UPDATE m SET n = n + 1, list[1] = id RETURNING *
UPDATE m SET list[2] = NULL WHERE list[1] = 3 RETURNING list
WITH few AS (SELECT id FROM a) UPDATE m SET n = 0 FROM few WHERE few.id = m.id RETURNING m.n
WITH few AS (SELECT id FROM a) DELETE FROM m WHERE id IN (SELECT id FROM few) RETURNING id
CREATE TABLE twice AS SELECT g % 3 AS v FROM generate_series(1, 9) g
DELETE FROM twice x USING twice y WHERE x.ctid < y.ctid AND x.v = y.v
TABLE twice

-- Advisory locks
SELECT pg_try_advisory_lock(1), pg_try_advisory_lock(1)
other: SELECT pg_try_advisory_lock(1), pg_advisory_unlock(1), pg_try_advisory_xact_lock(2)
SELECT pg_advisory_unlock(1), pg_try_advisory_lock(2)
other: SET statement_timeout = 300
other: SELECT pg_advisory_lock(1)
other: RESET statement_timeout
SELECT pg_advisory_unlock_all()
other: BEGIN; SELECT pg_advisory_xact_lock(1)
SELECT pg_try_advisory_lock(1)
other: COMMIT
SELECT pg_try_advisory_lock(1)

-- Time zones and DateStyle
SET timezone = 'America/New_York'
SELECT '2024-03-10 12:00'::timestamptz, '2024-11-03 01:30'::timestamptz, '2024-03-10 02:30'::timestamptz, '2024-03-09 12:00'::timestamptz + INTERVAL '1 day'
SELECT date_trunc('day', t), extract(hour FROM t), t::date, t::timestamp, to_char(t, 'YYYY-MM-DD HH24 TZ OF'), to_jsonb(t) FROM (VALUES ('2024-07-10 02:00+00'::timestamptz)) v (t)
SELECT * FROM generate_series('2024-03-09'::timestamptz, '2024-03-11', INTERVAL '1 day')
SET timezone = 'Nowhere/Land'
SET datestyle = 'ISO, DMY'
SELECT '02/03/2024'::date
RESET datestyle
SELECT '02/03/2024'::date

-- Functions
CREATE FUNCTION times(x int, y int) RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT x * y $$
CREATE VIEW doubled AS SELECT times(n, 2) FROM a
SELECT * FROM doubled
DROP FUNCTION times
SELECT encode('\x00ff5c41', 'escape'), encode(repeat('a', 100)::bytea, 'base64'), encode(repeat('a', 57)::bytea, 'base64'), decode('YQ==', 'base64'), decode('00 ff', 'hex')
SELECT array_replace(ARRAY[1, 2, 1, NULL], 1, 5), array_replace(ARRAY[1, NULL], NULL, 3), array_dims(ARRAY[1, 2]), array_ndims('{}'::int[])
SELECT substring('abcd' FROM 'a|ab')

-- How BI tools inspect a database
SELECT trim(path[i]) FROM string_to_array('one, two', ',') path, generate_series(1, array_upper(string_to_array('one, two', ','), 1)) i
SELECT column_name FROM information_schema.columns WHERE ARRAY[table_schema, table_name]::text[] = parse_ident('PUBLIC."b"')
SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND has_any_column_privilege(current_user, format('%I.%I', schemaname, tablename), 'select')
SELECT c.relname, d.description FROM pg_class c LEFT JOIN pg_description d ON d.objoid = c.oid AND d.objsubid = 0 AND d.classoid = 'pg_class'::regclass JOIN pg_stat_user_tables s ON s.relid = c.oid
SELECT k.table_name, k.column_name, t.constraint_type FROM information_schema.table_constraints t JOIN information_schema.key_column_usage k USING (constraint_name) WHERE t.table_schema = 'public'
SELECT pg_get_indexdef(indexrelid, place, false) FROM (SELECT indexrelid, (information_schema._pg_expandarray(indkey)).n AS place FROM pg_index WHERE indrelid = 'a'::regclass) i
SELECT attname, format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid) FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum WHERE attrelid = 'b'::regclass AND attnum > 0
SELECT b.id, b.* FROM b
CREATE VIEW starred AS SELECT b.*, a.n FROM b JOIN public.a USING (id)
CREATE MATERIALIZED VIEW kept AS SELECT starred.* FROM starred
SELECT kept.*, public.b.* FROM public.kept, b

-- Expressions
SELECT -3 ^ 2, 2 ^ -1, -2 * 3 ^ 2, -'1'::int, - -1
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY i) FROM (VALUES (INTERVAL '1 day'), ('2 days')) v (i)
CREATE MATERIALIZED VIEW longest AS SELECT substring(v FROM 'o|on'), regexp_replace(v, 't|tw' || left(v, 0), ''), v SIMILAR TO '(o|t)%' AS fits FROM b
SELECT * FROM longest
