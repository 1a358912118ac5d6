//! Views that free state behind a watermark still give every row that PostgreSQL does, and a table
//! and its views refuse the same late changes.

use noetl_testkit::{Noetl, Postgres, Server};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::{
    client::Client,
    pair::{Pair, for_postgres},
};

fn queries() -> Vec<String> {
    let near = "a.k = b.k AND b.at BETWEEN a.at - INTERVAL '2s' AND a.at + INTERVAL '3s'";
    let hops = "HOP(a, at, INTERVAL '2s', INTERVAL '6s')";
    let tumbles = "TUMBLE(b, at, INTERVAL '4s')";
    let counts = |rows| format!("(SELECT k, window_end, count(*) AS n FROM {rows} GROUP BY 1, 2)");
    let (hop_counts, tumble_counts) = (counts(hops), counts(tumbles));
    let second = |time| format!("SELECT date_trunc('second', {time}), count(*)");
    vec![
        format!("SELECT a.v, b.v AS w FROM a JOIN b ON {near}"),
        format!("SELECT a.v, b.v AS w FROM a LEFT JOIN b ON {near}"),
        format!("SELECT v FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE {near})"),
        format!("{} FROM a JOIN b ON {near} GROUP BY 1", second("b.at")),
        format!("SELECT window_start, count(DISTINCT k) FROM {hops} GROUP BY 1"),
        format!(
            "SELECT x.k, x.n, y.n AS m FROM {hop_counts} x FULL JOIN {tumble_counts} y
             ON x.k = y.k AND x.window_end = y.window_end"
        ),
        format!(
            "SELECT v FROM (SELECT v, rank() OVER (PARTITION BY window_start ORDER BY v % 17) AS r
                            FROM {tumbles}) x WHERE r <= 2"
        ),
        format!(
            "{} FROM (SELECT at FROM a UNION ALL SELECT at - INTERVAL '5s' FROM b) u GROUP BY 1",
            second("at")
        ),
    ]
}

#[test]
fn freeing_state_behind_a_watermark_changes_no_result() {
    let (mut pair, queries) = (Pair::start(), queries());
    let table = |name| {
        json!({"step": name, "kind": "table", "append_only": true,
               "schema": [{"k": "int"}, {"v": "int"}, {"at": "timestamp"}],
               "watermark": {"column": "at", "delay": "2s"}})
    };
    let mut steps = vec![table("a"), table("b")];
    for (number, query) in queries.iter().enumerate() {
        let name = format!("q{number}");
        steps.push(json!({"step": name, "kind": "mv", "upstream": ["a", "b"], "query": query}));
        pair.watch_view(&name, &for_postgres(query));
    }
    let plan = pair.run_playbook(&json!(steps).to_string());
    assert_eq!(
        plan.split("\n\n").filter(|step| step.contains("frees")).count(),
        queries.len(),
        "{plan}"
    );
    pair.postgres.run("CREATE TABLE a (k int, v int, at timestamp); CREATE TABLE b (LIKE a)");

    // Each table has its own clock, and rows come as late as its watermark allows.
    let (mut rng, mut seconds) = (StdRng::seed_from_u64(1), [5, 5]);
    for round in 0..30 {
        let side = rng.random_range(0..2);
        seconds[side] += rng.random_range(0..4);
        let row = |number| {
            let (k, at) = (rng.random_range(0..3), seconds[side] - rng.random_range(0..3));
            format!("({k}, {}, '2025-01-01 00:{:02}:{:02}')", round * 3 + number, at / 60, at % 60)
        };
        let rows: Vec<_> = (0..3).map(row).collect();
        pair.both(&format!("INSERT INTO {} VALUES {}", ["a", "b"][side], rows.join(", ")));
        if round == 15 {
            pair.crash();
        }
        // The same views again, which start from rows that are behind the watermark by now.
        if round == 20 {
            for (number, query) in queries.iter().enumerate() {
                let name = format!("later{number}");
                steps.push(
                    json!({"step": name, "kind": "mv", "upstream": ["a", "b"], "query": query}),
                );
                pair.watch_view(&name, &for_postgres(query));
            }
            pair.run_playbook(&json!(steps).to_string());
        }
    }
    let with_rows = pair.compare_views("at the end");
    pair.assert_agreed();
    assert_eq!(with_rows.len(), 2 * queries.len(), "only these queries have rows: {with_rows:?}");
}

const EVENTS: &str = "schema: [{id: int}, {at: timestamp}], primary_key: [id], \
                      watermark: {column: at, delay: 10s}, on_error: continue";
const MINUTES: &str =
    "SELECT date_trunc('minute', at) AS minute, sum(id) AS ids FROM ev GROUP BY 1";

/// A playbook `p` whose table `ev` has a watermark, and a view of it that frees state.
struct Events {
    sql: Client,
    server: Server,
    noetl: Noetl,
}

impl Events {
    fn start(mut noetl: Noetl, steps: &str) -> Self {
        noetl.set("NOETL_PARALLELISM", 2).write("p.yaml", steps.replace("EVENTS", EVENTS));
        let server = noetl.cluster(2);
        let mut events = Self { sql: Client::connect(&server.url()), server, noetl };
        events.add_view("first", MINUTES);
        events
    }

    /// Runs the playbook, and lets every actor learn the watermark.
    fn run(&mut self) {
        self.noetl.cli(&["run", "p.yaml", "--server", &self.server.address]);
        self.sql.run("FLUSH; FLUSH");
    }

    fn add(&mut self, step: serde_json::Value) {
        self.noetl.write("p.yaml", format!("{}\n- {step}", self.noetl.read("p.yaml")));
        self.run();
    }

    fn add_view(&mut self, name: &str, query: &str) {
        self.add(json!({"step": name, "kind": "mv", "upstream": "ev", "query": query}));
    }

    fn rows(&mut self, query: &str) -> String {
        let rows = self.sql.run(&format!("SELECT * FROM ({query}) q ORDER BY 1"));
        rows.into_iter().flatten().flatten().collect::<Vec<_>>().join(" ")
    }

    /// `expected` is each row's id and minute. Views made before and after must agree with it.
    fn assert_holds(&mut self, expected: &str, refused: usize) {
        self.add_view("later", MINUTES);
        self.sql.run(&format!("CREATE MATERIALIZED VIEW over_sql AS {MINUTES}; FLUSH"));
        assert_eq!(self.rows("SELECT id, extract(minute FROM at)::int FROM ev"), expected);
        for view in ["first", "later", "over_sql"] {
            assert_eq!(self.rows(&format!("SELECT * FROM {view}")), self.rows(MINUTES), "{view}");
        }
        let errors = "SELECT count(DISTINCT row_text) FROM noetl.errors WHERE step = 'ev'";
        assert_eq!(self.rows(errors), refused.to_string());
    }
}

const FIRST_ROWS: &str = "INSERT INTO t VALUES (1, '2026-01-01 00:01'), (2, '2026-01-01 00:02'), \
                          (3, '2026-01-01 00:09'), (4, '2026-01-01 00:09')";
/// Deletes and updates an old row, makes a recent row old, and inserts a late one. Only the last
/// two statements are on time.
const LATE_CHANGES: &str =
    "DELETE FROM t WHERE id = 1; UPDATE t SET at = '2026-01-01 00:09' WHERE id = 2;
    UPDATE t SET at = '2026-01-01 00:03' WHERE id = 3; INSERT INTO t VALUES (5, '2026-01-01 00:05');
    DELETE FROM t WHERE id = 4; INSERT INTO t VALUES (6, '2026-01-01 00:09')";
const ADMITTED: &str = "1 1 2 2 3 9 6 9";

#[test]
fn a_table_that_sql_writes_agrees_with_its_views_after_late_changes() {
    let mut events = Events::start(Noetl::new(), "- {step: ev, kind: table, EVENTS}");
    events.sql.run(&format!("{FIRST_ROWS}; FLUSH; FLUSH; {LATE_CHANGES}").replace(" t ", " ev "));
    events.assert_holds(ADMITTED, 4);
}

#[test]
fn a_table_that_follows_another_agrees_with_its_views_after_late_changes() {
    let steps = "- {step: t, kind: table, schema: [{id: int}, {at: timestamp}], primary_key: [id]}\n\
                 - {step: ev, kind: table, upstream: t, EVENTS}";
    let mut events = Events::start(Noetl::new(), steps);
    events.sql.run(&format!("{FIRST_ROWS}; FLUSH; FLUSH; {LATE_CHANGES}"));
    events.assert_holds(ADMITTED, 4);
}

#[test]
fn a_captured_table_agrees_with_its_views_after_late_changes() {
    let postgres = Postgres::start();
    postgres.psql(&format!("CREATE TABLE t (id int PRIMARY KEY, at timestamp); {FIRST_ROWS}"));
    let steps = "- {step: t, kind: source, tool: {kind: postgres, table: t, cdc: true}}\n\
                 - {step: ev, kind: table, upstream: t, EVENTS}";
    let mut events = Events::start(Noetl::new().with(postgres.env()), steps);
    postgres.psql(LATE_CHANGES);
    events.run();
    assert_eq!(events.rows("SELECT id FROM ev"), "1 2 3 6");
    postgres.psql("TRUNCATE t");
    events.assert_holds("1 1 2 2", 4);
}

#[test]
fn a_mirror_agrees_with_its_views_after_late_changes() {
    let file = |rows: &[(u8, u8)]| {
        let lines = rows.iter().map(|(id, minute)| format!("{id},2026-01-01 00:0{minute}\n"));
        format!("id,at\n{}", lines.collect::<String>())
    };
    let noetl = Noetl::new();
    noetl.write("t.csv", file(&[(1, 1), (2, 2), (3, 9), (4, 9)]));
    let steps = "- {step: t, kind: source, tool: {kind: file, path: t.csv}}\n\
                 - {step: ev, kind: table, upstream: t, EVENTS}";
    let mut events = Events::start(noetl, steps);
    events.noetl.write("t.csv", file(&[(2, 9), (3, 3), (5, 5), (6, 9)]));
    events.run();
    events.assert_holds(ADMITTED, 4);
}

#[test]
fn a_step_added_later_takes_every_old_row_and_frees_state_as_explained() {
    let mut events = Events::start(Noetl::new(), "- {step: ev, kind: table, EVENTS}");
    events.sql.run(
        "INSERT INTO ev SELECT i, TIMESTAMP '2026-01-01' + i * INTERVAL '1s' \
         FROM generate_series(1, 3000) i; FLUSH; FLUSH",
    );
    // The expression is slow, so that the backfill takes several barriers.
    let slow = "WHERE md5(repeat(id::text, 20000)) <> ''";
    events.add_view("later", &MINUTES.replace("GROUP", &format!("{slow} GROUP")));
    assert_eq!(events.rows("SELECT * FROM later"), events.rows(MINUTES));

    let url =
        format!("http://127.0.0.1:{}/api/plan?pipeline=p&step=later", events.server.http_port);
    let fetch = async { reqwest::get(url).await.unwrap().text().await.unwrap() };
    let running = tokio::runtime::Runtime::new().unwrap().block_on(fetch);
    let explained = events.noetl.cli(&["explain", "p.yaml"]);
    let frees = explained.rfind("frees").map(|at| explained[at..].lines().next().unwrap()).unwrap();
    assert!(running.contains(frees), "no {frees:?} in {running}");

    // A table with its own watermark, which fails on a late row, is filled in key order too.
    let rows = json!({"step": "slow", "kind": "mv", "upstream": "ev", "query": format!("SELECT * FROM ev {slow}")});
    let playbook = format!("{}\n- {rows}", events.noetl.read("p.yaml"));
    events.noetl.write("p.yaml", playbook);
    let watermark = json!({"column": "at", "delay": "1s"});
    events.add(
        json!({"step": "copied", "kind": "table", "upstream": "slow", "watermark": watermark}),
    );
    assert_eq!(events.rows("SELECT count(*) FROM copied"), "3000");
}
