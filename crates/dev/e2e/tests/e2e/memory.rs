//! State that is larger than the memory limit. `just bench memory` measures the peak.

use std::{
    fmt::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use noetl_testkit::{Noetl, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::serving::Sql;

const VIEWS: [(&str, &str); 3] = [
    ("baskets", "SELECT basket, count(*) AS items, max(note) AS last FROM $items GROUP BY basket"),
    ("pairs", "SELECT a.id, b.note FROM $items a JOIN $items b ON b.id = a.basket"),
    (
        "firsts",
        "SELECT id, note FROM (SELECT id, note, row_number() OVER (PARTITION BY basket ORDER BY id) \
         AS place FROM $items) q WHERE place = 1",
    ),
];

#[test]
fn views_stay_right_when_their_state_is_read_back_through_the_disk_cache() {
    let mut noetl = Noetl::new();
    let (mut random, mut rows) = (StdRng::seed_from_u64(1), "id,basket,note\n".to_owned());
    for _ in 0..20_000 {
        let note: String = (0..500).map(|_| random.random_range('a'..='z')).collect();
        let (id, basket) = (random.random_range(0..15_000), random.random_range(0..3000));
        writeln!(rows, "{id},{basket},{note}").unwrap();
    }
    noetl.write("rows.csv", rows);
    let mut playbook = "- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: items, kind: table, upstream: file, primary_key: [id]}\n"
        .to_owned();
    for (name, query) in VIEWS {
        let query = query.replace('$', "");
        writeln!(playbook, "- {{step: {name}, kind: mv, upstream: items, query: '{query}'}}")
            .unwrap();
    }
    noetl.write("p.yaml", playbook);

    noetl.set("NOETL_MEMORY_LIMIT_MB", 16).cli(&["run", "p.yaml", "--summary", "summary.json"]);
    let summary: serde_json::Value = serde_json::from_str(&noetl.read("summary.json")).unwrap();
    assert!(summary["cache"]["hits"].as_u64() > Some(100), "{summary}");

    noetl.set("NOETL_MEMORY_LIMIT_MB", 2048);
    for (name, query) in VIEWS {
        let expected = noetl.sql(&format!("{} ORDER BY 1", query.replace('$', "p.")));
        assert!(expected.len() > 2000);
        assert!(noetl.sql(&format!("SELECT * FROM p.{name} ORDER BY 1")) == expected, "{name}");
    }
}

/// Under this limit operators have about a megabyte, and statements four.
const TIGHT_MB: u32 = 16;

const FANNED_OUT: [(&str, &str); 6] = [
    ("joined", "SELECT id, name FROM facts LEFT JOIN dims USING (k)"),
    ("grouped", "SELECT id / 2 AS half, max(name), 10 / count(*) AS share FROM joined GROUP BY 1"),
    (
        "listed",
        "SELECT id % 50 AS g, string_agg(left(name, 3), '' ORDER BY id) FROM joined GROUP BY 1",
    ),
    ("lagged", "SELECT id, lag(name) OVER (ORDER BY id), count(name) OVER () FROM joined"),
    ("top", "SELECT id, name FROM joined ORDER BY name, id LIMIT 3"),
    (
        "unmatched",
        "SELECT id FROM facts WHERE NOT EXISTS (SELECT 1 FROM dims WHERE dims.k = facts.k)",
    ),
];

#[test]
fn an_epoch_that_is_larger_than_memory_spills_and_shows_whole() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_VIEW_TIMEOUT_S", 3600);
    let mut server = noetl.set("NOETL_MEMORY_LIMIT_MB", TIGHT_MB).serve();
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE dims (k int PRIMARY KEY, name text); CREATE TABLE facts (id int PRIMARY KEY, k int)");
    for (name, query) in FANNED_OUT {
        sql.run(&format!("CREATE MATERIALIZED VIEW {name} AS {query}"));
    }
    sql.run(
        "CREATE SINK log FROM grouped WITH (connector = 'file', path = 'log.csv', mode = 'append')",
    );
    let rows: Vec<_> = (0..3000).map(|id| format!("({id}, 1)")).collect();
    sql.run(&format!("INSERT INTO facts VALUES {}", rows.join(", ")));
    sql.run("INSERT INTO dims VALUES (1, repeat('a', 600))");
    sql.run("UPDATE dims SET name = repeat('b', 600)");
    // Each group was inserted once and replaced twice, with no result from between two barriers.
    let lines = || noetl.read("log.csv").lines().count();
    wait_until("the sink", || lines() > 5 * 1500);

    noetl.set("NOETL_MEMORY_LIMIT_MB", 2048).restart(&mut server);
    let mut sql = Sql::connect(&server.url());
    for (name, query) in FANNED_OUT {
        let [kept, fresh] = [name, &format!("({query}) q")]
            .map(|from| sql.run(&format!("SELECT * FROM {from} ORDER BY 1")));
        assert!(kept == fresh, "{name}");
    }
    assert_eq!(noetl.read("log.csv").lines().count(), 1 + 5 * 1500);
}

#[test]
fn a_write_that_is_larger_than_memory_spills_and_shows_whole_or_not_at_all() {
    let mut noetl = Noetl::new();
    let mut server = noetl.set("NOETL_MEMORY_LIMIT_MB", 32).serve();
    let mut sql = Sql::connect(&server.url());
    // Each write is about 12 MB, and statements have 8.
    let rows = "SELECT n, lpad('', 600, 'x') FROM generate_series(1, 20000) s(n)";
    sql.script(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, note text NOT NULL, n int DEFAULT 0, at timestamptz DEFAULT now())
         CREATE MATERIALIZED VIEW v AS SELECT count(*), sum(n), count(DISTINCT at) AS times FROM t
         INSERT INTO t (id, note) {rows} UNION ALL SELECT 0, NULL !> 23502
         INSERT INTO t (id, note) SELECT n, lpad('', 2000) FROM generate_series(1, 200000) s(n) !> 53200 split the write
         INSERT INTO t (id, note) {rows}
         SELECT * FROM v => 20000|0|1
         SELECT count(*) FROM t WHERE at < now() AND now() = (SELECT current_timestamp) => 20000"
    ));
    let (url, is_done) = (server.url(), AtomicBool::new(false));
    let increments = thread::scope(|scope| {
        let by_key = scope.spawn(|| {
            let mut sql = Sql::connect(&url);
            let update = |_: &i32| sql.run("UPDATE t SET n = n + 1 WHERE id = 1").is_empty();
            (0..).take_while(|_| !is_done.load(Relaxed)).filter(update).count()
        });
        let updated = sql.try_run("UPDATE t SET n = n + 1");
        is_done.store(true, Relaxed);
        updated.map(|_| by_key.join().unwrap()).unwrap()
    });
    assert_eq!(sql.run("SELECT sum FROM v"), (20_000 + increments).to_string());

    sql.run("DELETE FROM t WHERE id < 20000");
    let lines: String = (1..20_000).map(|id| format!("{id}\t{:600}\n", "")).collect();
    sql.runtime.block_on(async {
        let mut copy = sql.connection.copy_in_raw("COPY t (id, note) FROM STDIN").await.unwrap();
        for part in lines.as_bytes().chunks(1 << 16) {
            copy.send(part).await.unwrap();
        }
        assert_eq!(copy.finish().await.unwrap(), 19_999);
    });
    noetl.restart(&mut server);
    assert_eq!(Sql::connect(&url).run("SELECT * FROM v"), "20000|1|2");
}

#[test]
fn a_value_that_cannot_fit_fails_only_its_view() {
    let mut noetl = Noetl::new();
    let server = noetl.set("NOETL_MEMORY_LIMIT_MB", TIGHT_MB).serve();
    Sql::connect(&server.url()).script(
        "
        CREATE TABLE t (id int PRIMARY KEY, note text)
        INSERT INTO t SELECT n, repeat('x', 1000) FROM generate_series(1, 1500) s(n)
        CREATE MATERIALIZED VIEW v AS SELECT string_agg(note, '') FROM t !> 54000 larger than 1 MB
        INSERT INTO t VALUES (0, '')
        ",
    );
}

#[test]
fn a_join_that_does_not_fit_spills_whether_or_not_that_was_foreseen() {
    let mut noetl = Noetl::new();
    let server = noetl.set("NOETL_MEMORY_LIMIT_MB", 128).serve();
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE t (id int PRIMARY KEY, k int)");
    sql.run("INSERT INTO t SELECT n, nullif(n % 50000, 7) FROM generate_series(1, 100000) s(n)");
    // The estimate takes a text for short, and that of `wide` is 400 bytes.
    let wide = "WITH wide AS (SELECT id, k, lpad(id::text, 400) AS note FROM t)";
    let many = "WITH wide AS (SELECT id, k, id::text AS note FROM t, generate_series(1, 4))";
    for (with, join, rows) in [
        (wide, "JOIN wide b ON b.k = a.k AND a.note < b.note", "49999|49999"),
        (wide, "LEFT JOIN wide b ON b.k = a.k AND a.note < b.note", "100000|49999"),
        (many, "JOIN wide b ON b.id = a.id AND a.note = b.note", "1600000|1600000"),
    ] {
        let query = format!("{with} SELECT count(*), count(b.id) FROM wide a {join}");
        assert_eq!(sql.run(&query), rows, "{query}");
    }
}

#[test]
fn distinct_values_and_subqueries_that_do_not_fit_spill() {
    let mut noetl = Noetl::new();
    let server = noetl.set("NOETL_MEMORY_LIMIT_MB", 128).serve();
    let wide = "WITH w AS (SELECT id, lpad(k::text, 800) AS note FROM t)";
    Sql::connect(&server.url()).script(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, k int)
         INSERT INTO t SELECT n, nullif(n % 50000, 7) FROM generate_series(1, 100000) s(n)
         {wide} SELECT count(DISTINCT note), sum(DISTINCT id % 3), count(*), count(DISTINCT note) FILTER (WHERE id > 99990) FROM w => 49999|3|100000|10
         {wide} SELECT count(*) FROM w WHERE note NOT IN (SELECT note FROM w WHERE id BETWEEN 10 AND 49999) => 18
         {wide} SELECT count(*) FROM w WHERE note NOT IN (SELECT note FROM w WHERE id < 49999) => 0
         {wide} SELECT count(note), count(*) FILTER (WHERE EXISTS (SELECT FROM t)) FROM w WHERE NOT EXISTS (SELECT FROM t WHERE k < 0) => 99998|100000
         {wide} SELECT max(length(note) + n) FROM (SELECT note, count(*) OVER () AS n FROM w) q !> 53200 materialized view"
    ));
}

#[test]
fn a_large_write_checks_its_keys_a_part_at_a_time() {
    let mut noetl = Noetl::new();
    let server = noetl.set("NOETL_MEMORY_LIMIT_MB", 64).serve();
    let mut sql = Sql::connect(&server.url());
    let rows = |to: u32| format!("SELECT n, 1, lpad('', 150) FROM generate_series(1, {to}) s(n)");
    let (some, more) = (rows(60_000), rows(120_000));
    sql.script(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int, note text)
         INSERT INTO t {some} UNION ALL {some} ON CONFLICT DO NOTHING
         INSERT INTO t {more} UNION ALL SELECT 5, 1, '' ON CONFLICT (id) DO UPDATE SET n = 0 !> 21000 (5)
         INSERT INTO t {more} ON CONFLICT (id) DO UPDATE SET n = t.n + excluded.n
         UPDATE t SET id = id + 1 WHERE id < 120000 !> 23505 (120000)
         UPDATE t SET id = id + 1
         UPDATE t SET n = t.n + 1 FROM generate_series(1, 240003) s(n) WHERE id = s.n / 2
         SELECT count(*), min(id), sum(n) FROM t => 120000|2|300000
         CREATE TABLE log (id int PRIMARY KEY, n int, note text) WITH (append_only = true)
         INSERT INTO log {more} UNION ALL SELECT 77, 1, '' !> 23505 (77)
         INSERT INTO log {more}
         INSERT INTO log {some} !> 23505"
    ));
    for items in ["note, n", "note || '!', n"] {
        let returned = sql.run(&format!("UPDATE t SET n = 7 RETURNING {items}"));
        assert_eq!(returned.matches("|7").count(), 120_000);
    }
}

#[test]
fn a_window_goes_through_more_ties_than_fit_and_refuses_a_frame_that_does_not() {
    let mut noetl = Noetl::new();
    let server = noetl.set("NOETL_MEMORY_LIMIT_MB", TIGHT_MB).serve();
    Sql::connect(&server.url()).script(
        "CREATE TABLE t (id int PRIMARY KEY, day int, note text)
         INSERT INTO t SELECT n, n % 2, lpad(n::text, 300) FROM generate_series(1, 20000) s(n)
         CREATE MATERIALIZED VIEW v AS SELECT id, rank() OVER w, count(note) OVER w FROM t WINDOW w AS (ORDER BY day)
         DELETE FROM t WHERE id = 19998
         SELECT rank, count FROM v WHERE id = 2 => 1|9999
         SELECT rank, count FROM v WHERE id = 19999 => 10000|19999
         CREATE MATERIALIZED VIEW l AS SELECT string_agg(note, '') OVER () FROM t !> 54000 one window frame
         CREATE MATERIALIZED VIEW f AS SELECT max(note) OVER (ORDER BY id ROWS 15000 PRECEDING) FROM t !> 54000 one window frame",
    );
}
