//! Each way to reach a table's rows gives PostgreSQL's result: by key, range, index and column.

use noetl_testkit::Noetl;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{client::Client, pair::Pair};

const TABLES: &str = "
    CREATE TABLE t (a int, b bigint, d date, n numeric(12,2), s text, f float8, y boolean,
                    at timestamptz, wide numeric(38,0), PRIMARY KEY (a, b));
    INSERT INTO t SELECT i / 100 - 150, i % 100 - 3, date '2020-01-01' + i / 50,
        CASE WHEN i % 11 > 0 THEN (i * 7919 % 20011 - 9000) / 100.0 END, 'k' || i % 23, i / 4.0, i % 3 = 0,
        timestamptz '2021-01-01 00:00+00' + i * interval '1 minute', i * 1000000000000000000000
    FROM generate_series(0, 39999) s (i);
    CREATE TABLE names (name text PRIMARY KEY, v smallint NOT NULL);
    INSERT INTO names SELECT md5(i::text), i % 100 FROM generate_series(1, 60000) s (i)";

fn condition(random: &mut StdRng) -> String {
    let (a, b) = (random.random_range(-155..255), random.random_range(-5..100));
    let (day, c) = (random.random_range(0..800), random.random_range(-155..255));
    let op = ["=", "<", "<=", ">", ">=", "<>"].choose(random).unwrap();
    let conditions = [
        format!("a = {a} AND b = {b}"),
        format!("a = {a} AND b = {b} AND n {op} 0"),
        format!("a = {a} AND b {op} {b}"),
        format!("{b} {op} b AND {a} = a"),
        format!("a = {a} AND b BETWEEN {b} AND {b} + 7"),
        format!("a = {a} AND b > {b} AND b < {b}.5 + 3"),
        format!("a = {a}.0 AND b = {b}.5"),
        format!("a = {a} AND b NOT BETWEEN 3 AND {b}"),
        format!("a IN ({a}, {c}, NULL) AND b IN ({b}, 4, 4)"),
        format!("a = ANY (ARRAY[{a}, {c}]) AND b NOT IN ({b}, 4)"),
        format!("(a, b) IN (({a}, {b}), ({c}, 1))"),
        format!("(a, b) > ({a}, {b}) AND (a, b) <= ({a} + 1, 2)"),
        format!("a = {a} AND b = {b} OR a = {c} AND b = 0"),
        format!("a = {a} AND (b = {b} OR n IS NULL)"),
        format!("a BETWEEN {a} AND {a} + 1"),
        format!("a = {a} AND a = {c} AND b = {b}"),
        format!("a = 3000000000 AND b = {b}"),
        format!("a = {a} AND b = NULL"),
        format!("d = date '2020-01-01' + {day}"),
        format!("d >= timestamp '2020-01-01 12:00' + interval '{day} days' AND b = {b}"),
        format!("d = date '2020-01-01' + {day} AND n {op} 0"),
        format!("s = 'k{}' AND b BETWEEN {b} AND {b} + 1", day % 23),
        format!("n IN ({a}.5 / 2, {b}.01, {b}.1, {b}, 1.01)"),
        format!("n {op} {c}.005 / 4 AND b = {b}"),
        format!("n BETWEEN 109.5 AND 110.11 OR a = {a} AND y"),
        "at < '2021-01-01 02:00+01' OR wide > 39990 * 1e21".to_owned(),
    ];
    conditions.choose(random).unwrap().clone()
}

fn compare_reads(pair: &mut Pair, random: &mut StdRng, when: &str) {
    let mut queries = vec![
        "SELECT s, count(*), count(n), sum(n), avg(b), min(at), max(wide), sum(f), bool_or(y) FROM t GROUP BY s".to_owned(),
        "SELECT count(*), sum(n) FILTER (WHERE y), sum(a), avg(n) FROM t".to_owned(),
        "SELECT sum(n), avg(a) FROM t WHERE n IS NULL AND b > 1000".to_owned(),
        "SELECT y, sum(r), avg(r), sum(l), sum(NULL::int) FROM
         (SELECT y, rank() OVER (ORDER BY b) AS r, length(s) AS l FROM t WHERE a = 7) u GROUP BY ROLLUP (y)".to_owned(),
        "SELECT sum(r) FROM (SELECT row_number() OVER () AS r FROM t WHERE a = 7) u".to_owned(),
        "SELECT * FROM names WHERE name >= 'a00' AND name < 'a01'".to_owned(),
        "SELECT * FROM names WHERE name > 'ffe' OR name <= '001'".to_owned(),
        "SELECT count(*), sum(v) FROM names WHERE name BETWEEN '8' AND 'c'".to_owned(),
        "SELECT b AS n, n AS b FROM t WHERE a = 5 AND b IN (1, 2, 3, 4) ORDER BY n DESC LIMIT 2".to_owned(),
        "SELECT b FROM t WHERE a = 5 AND b BETWEEN 1 AND 9 ORDER BY n NULLS FIRST LIMIT 3".to_owned(),
    ];
    queries.extend((0..60).map(|_| format!("SELECT * FROM t WHERE {}", condition(random))));
    for query in queries {
        pair.compare(when, &query, &query);
    }
}

#[test]
fn reads_and_writes_by_key_range_and_column_agree_with_postgres() {
    let (mut pair, random) = (Pair::start(), &mut StdRng::seed_from_u64(1));
    pair.both(TABLES);
    pair.until_copied_by_column();
    compare_reads(&mut pair, random, "by column");
    pair.both("CREATE INDEX ON t (d, n); CREATE INDEX ON t (n); CREATE INDEX ON t (s, b)");
    let view = |pair: &mut Pair, name, query| pair.create_view(name, query, query);
    view(&mut pair, "before", "SELECT s, d, sum(n) AS n FROM t WHERE b < 5 GROUP BY s, d");

    for _ in 0..80 {
        let changes = [
            "UPDATE t SET n = n + b / 3.0, s = NULL",
            "UPDATE t AS u SET (n, y) = (1.005, NOT u.y), f = '1e3'",
            "UPDATE t SET d = d + 1, s = CASE WHEN y THEN s || b ELSE 'none' END",
            "UPDATE t SET n = DEFAULT, at = '2030-01-01'",
            "DELETE FROM t",
        ];
        let change = changes.choose(random).unwrap();
        let returned = ["*", "b, n AS m", "a + b"].choose(random).unwrap();
        let statement = format!("{change} WHERE {} RETURNING {returned}", condition(random));
        pair.compare("a write", &statement, &statement);
    }
    compare_reads(&mut pair, random, "after writes");
    view(
        &mut pair,
        "after",
        "SELECT y, count(*) AS c, min(wide) AS w, max(s) AS s FROM t GROUP BY y",
    );
    view(&mut pair, "no_column", "SELECT count(*) AS c FROM t");
    view(&mut pair, "copies", "SELECT v FROM names");
    view(&mut pair, "of_copies", "SELECT count(*) AS c FROM (SELECT v FROM names) copies");
    pair.compare_views("after writes");
    pair.crash();
    compare_reads(&mut pair, random, "after a crash");

    let name = "name = 'c4ca4238a0b923820dcc509a6f75849b'";
    for (change, code) in [
        ("v = NULL", "23502"),
        ("v = v * 40000", "22003"),
        ("v = 1 / (v - 1)", "22012"),
        ("v = 'x'", "22P02"),
        ("w = 1", "42703"),
    ] {
        let error =
            pair.engine.try_run(&format!("UPDATE names SET {change} WHERE {name}")).unwrap_err();
        assert_eq!(error.as_database_error().unwrap().code().unwrap(), code, "{change}");
    }
    pair.assert_agreed();
}

#[test]
fn writes_to_a_wide_table_agree_with_postgres() {
    let mut pair = Pair::start();
    let columns: String = (1..80).map(|n| format!("c{n} int DEFAULT {n}, ")).collect();
    pair.both(&format!(
        "CREATE TABLE keyed ({columns} s text, id int, PRIMARY KEY (id, s));
         CREATE TABLE keyless ({columns} s text, id int);
         CREATE TABLE picks (id int, v int);
         INSERT INTO picks VALUES (3, 30), (3, 30), (4, 40), (900, 0)"
    ));
    for t in ["keyed", "keyless"] {
        pair.both(&format!(
            "INSERT INTO {t} (id, s, c1, c79) SELECT i, 's' || i % 3, i % 7, -i FROM generate_series(1, 300) g (i)"
        ));
        for write in [
            "UPDATE T SET c2 = c79 * 2, c40 = NULL WHERE c1 = 3",
            "UPDATE T SET c3 = picks.v FROM picks WHERE picks.id = T.id",
            "UPDATE T SET id = id + 1000 WHERE c1 = 5",
            "UPDATE T SET c4 = 0 WHERE c1 = 99",
            "DELETE FROM T USING picks WHERE picks.v = T.id",
            "DELETE FROM T WHERE c40 IS NULL AND c79 < -200",
            "INSERT INTO keyed (id, s) VALUES (7, 's1'), (7, 'x') ON CONFLICT (id, s) DO UPDATE SET c5 = keyed.c79 + excluded.c9",
        ] {
            pair.both(&write.replace(" T ", &format!(" {t} ")).replace("T.", &format!("{t}.")));
            let all = format!("SELECT * FROM {t}");
            pair.compare(write, &all, &all);
        }
    }
    pair.assert_agreed();
}

#[test]
fn an_index_is_used_while_it_is_narrow_and_goes_with_its_table() {
    let mut pair = Pair::start();
    pair.both(
        "CREATE TABLE log (who text, n int, f float8);
         INSERT INTO log SELECT 'user ' || i % 500, i % 2 FROM generate_series(1, 2000) s (i);
         CREATE INDEX ON log (who); CREATE INDEX ON log (who); CREATE INDEX \"By n\" ON log (n, who);
         CREATE INDEX IF NOT EXISTS log_who_idx ON log (n); DROP INDEX log_who_idx1;
         UPDATE log SET who = 'moved' WHERE who = 'user 7'; DELETE FROM log WHERE who = 'user 8'",
    );
    pair.crash();
    let listed = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'log'";
    pair.compare("the catalog", listed, listed);
    for (condition, access) in [
        ("who = 'moved'", "Index log_who_idx"),
        ("who IN ('user 7', 'user 8', 'user 9')", "Index log_who_idx"),
        ("n = 1", "Scan"),
    ] {
        let query = format!("SELECT * FROM log WHERE {condition}");
        pair.compare(access, &query, &query);
        let plan = format!("{:?}", pair.engine.run(&format!("EXPLAIN ANALYZE {query}")));
        assert!(plan.contains(&format!("{access} on public.log")), "{plan}");
    }
    for (statement, cause) in [
        ("CREATE UNIQUE INDEX ON log (n)", "has duplicates"),
        ("CREATE INDEX ON log (lower(who))", "such as lower(who)"),
        ("CREATE INDEX ON log (n DESC)", "such as n DESC"),
        ("CREATE INDEX ON log (n) WHERE n > 0", "WHERE"),
        ("CREATE INDEX ON log USING gin (n)", "btree"),
        ("CREATE INDEX ON log (f)", "double precision"),
        ("CREATE INDEX ON log (nope)", "does not exist"),
        ("CREATE INDEX log ON log (n)", "already exists"),
        ("CREATE MATERIALIZED VIEW v AS SELECT 1 AS n; CREATE INDEX ON v (n)", "only a table"),
        ("SELECT * FROM log_who_idx", "is an index"),
        ("DROP TABLE log_who_idx", "use DROP INDEX"),
    ] {
        let error = pair.engine.try_run(statement).unwrap_err().to_string();
        assert!(error.contains(cause), "{statement}: {error}");
    }
    pair.both("DROP TABLE log");
    assert!(pair.engine.run("SELECT name FROM noetl.objects WHERE kind = 'index'").is_empty());
    pair.assert_agreed();
}

#[test]
fn writers_of_keys_and_of_the_whole_table_lose_nothing() {
    let mut pair = Pair::start();
    pair.both("CREATE TABLE c (id int PRIMARY KEY, n int); INSERT INTO c SELECT i, 0 FROM generate_series(1, 6) s (i)");
    let total = "SELECT sum(n) AS n FROM c";
    pair.create_view("total", total, total);
    let statements = |client: u64| {
        let mut random = StdRng::seed_from_u64(client);
        (0..60).map(move |_| {
            let (id, other) = (random.random_range(1..=6), random.random_range(1..=6));
            match random.random_range(0..8) {
                0 => format!("UPDATE c SET n = n + 1 WHERE id % 2 = {id} % 2"),
                1 => format!(
                    "INSERT INTO c VALUES ({id}, 0) ON CONFLICT (id) DO UPDATE SET n = c.n + 1"
                ),
                2 | 3 => format!("UPDATE c SET n = n + 1 WHERE id IN ({id}, {other})"),
                _ => format!("UPDATE c SET n = n + 1 WHERE id = {id}"),
            }
        })
    };
    let url = &pair.url();
    std::thread::scope(|scope| {
        for client in 0..8 {
            scope.spawn(move || {
                let mut connection = Client::connect(url);
                statements(client).for_each(|statement| drop(connection.run(&statement)));
            });
        }
    });
    pair.postgres.run(&(0..8).flat_map(statements).collect::<Vec<_>>().join(";"));
    pair.crash();
    pair.compare("the table", "SELECT * FROM c", "SELECT * FROM c");
    pair.compare_views("the view");
    pair.assert_agreed();
}

#[test]
fn sorts_and_groups_larger_than_memory_spill_and_a_join_holds_its_smaller_side() {
    let mut home = Noetl::new();
    home.set("NOETL_MEMORY_LIMIT_MB", 128);
    let mut pair = Pair::in_home(home);
    pair.both("CREATE TABLE big (id int PRIMARY KEY, s text); CREATE TABLE one (id int); INSERT INTO one VALUES (7)");
    for part in 0..8 {
        pair.both(&format!(
            "INSERT INTO big SELECT i * 8 + {part}, repeat(md5((i * 8 + {part} / 2)::text), 3) FROM generate_series(1, 40000) s (i)"
        ));
    }
    for query in [
        "SELECT sum(id * (n % 7)) FROM (SELECT id, row_number() OVER (ORDER BY s, id) AS n FROM big) a",
        "SELECT count(*), max(total), sum(mean) FROM (SELECT s, sum(id) AS total, avg(id) AS mean FROM big GROUP BY s) a",
        "SELECT s FROM big JOIN one ON big.id % 100000 = one.id",
        "SELECT s FROM one JOIN big ON big.id % 100000 = one.id",
    ] {
        pair.compare("in 32 MB", query, query);
    }
    pair.assert_agreed();
}

#[test]
fn long_chains_and_lists_are_planned() {
    let mut pair = Pair::start();
    pair.both("CREATE TABLE c0 (id int PRIMARY KEY, v int); INSERT INTO c0 SELECT i, i % 50 FROM generate_series(1, 3000) s (i)");
    let steps = |kind: &str| {
        let step = |k| {
            format!(
                "c{k} AS {kind} (SELECT id, CASE WHEN v > {k} THEN v - 1 ELSE v END AS v FROM c{})",
                k - 1
            )
        };
        format!(
            "WITH {} SELECT * FROM c20 WHERE v > 20",
            Vec::from_iter((1..=20).map(step)).join(", ")
        )
    };
    // PostgreSQL would write each step's `CASE` three times into the next.
    pair.compare("a chain", &steps(""), &steps("MATERIALIZED"));
    pair.create_view("chain", &steps(""), &steps("MATERIALIZED"));
    pair.compare_views("a chain");
    let pairs = Vec::from_iter((0..1000).map(|n| format!("({}, {})", n * 3, n % 50))).join(", ");
    for test in ["IN", "NOT IN"] {
        let query = format!("SELECT * FROM c0 WHERE (id, v) {test} ({pairs}, (1, NULL))");
        pair.compare(test, &query, &query);
    }
    pair.assert_agreed();
}
