//! Sessions, as-of joins, lookup joins and final rows, against what PostgreSQL computes from scratch.

use noetl_testkit::Noetl;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::pair::{Pair, for_postgres};
use crate::serving::Sql;

const SESSIONS: &str = "(SELECT *, min(at) OVER w AS window_start, max(at) OVER w + INTERVAL '2s' AS window_end
    FROM (SELECT *, CASE WHEN at IS NOT NULL THEN count(*) FILTER (WHERE is_first) OVER (PARTITION BY k ORDER BY at) END AS session
          FROM (SELECT *, at - lag(at) OVER (PARTITION BY k ORDER BY at) > INTERVAL '2s' AS is_first FROM a) x) y
    WINDOW w AS (PARTITION BY k, session)) a";

/// Each query, and how PostgreSQL spells it. A right row is told only by its time, since rows may tie.
fn queries() -> Vec<(String, String)> {
    let mut queries = Vec::new();
    for select in [
        "SELECT k, v, window_start, window_end FROM {}",
        "SELECT k, window_end, sum(v) FROM {} GROUP BY 1, 2",
    ] {
        queries.push((
            select.replace("{}", "SESSION(a, at, INTERVAL '2s', k)"),
            select.replace("{}", SESSIONS),
        ));
    }
    for (kind, on, order) in [
        ("", "a.k = b.k AND a.at >= b.at", "DESC"),
        ("LEFT", "b.at < a.at AND b.k = a.k AND b.v % 3 > 0", "DESC"),
        ("LEFT", "a.at <= b.at", ""),
        ("", "a.k = b.k AND a.at < b.at", ""),
    ] {
        let select = "SELECT a.v, a.at, b.at AS matched FROM a";
        queries.push((
            format!("{select} ASOF {kind} JOIN b ON {on}"),
            format!("{select} {kind} JOIN LATERAL (SELECT * FROM b WHERE {on} ORDER BY at {order} LIMIT 1) b ON true"),
        ));
    }
    queries
}

fn time(seconds: i32) -> String {
    format!("'2025-01-01 00:{:02}:{:02}'", seconds / 60, seconds % 60)
}

#[test]
fn sessions_and_as_of_joins_follow_any_change_and_answer_ad_hoc() {
    let (mut pair, mut rng) = (Pair::start(), StdRng::seed_from_u64(2));
    pair.both(
        "CREATE TABLE a (k int, v int, at timestamp); CREATE TABLE b (k int, v int, at timestamp)",
    );
    for round in 0..24 {
        let table = ["a", "b"][round % 2];
        let mut row = |_| {
            let (k, at) = (rng.random_range(0..3).to_string(), time(rng.random_range(0..60)));
            let [k, at] =
                [k, at].map(|own| if rng.random_ratio(1, 12) { "NULL".to_owned() } else { own });
            format!("({k}, {}, {at})", rng.random_range(0..9))
        };
        pair.both(&format!(
            "INSERT INTO {table} VALUES {}",
            (0..8).map(&mut row).collect::<Vec<_>>().join(", ")
        ));
        pair.both(&format!("DELETE FROM {table} WHERE v = {} AND k <> 1", rng.random_range(0..9)));
        pair.both(&format!(
            "UPDATE {table} SET at = at + INTERVAL '3s' WHERE v = {}",
            rng.random_range(0..9)
        ));
        match round {
            3 => (0..)
                .zip(queries())
                .for_each(|(n, (own, theirs))| pair.create_view(&format!("q{n}"), &own, &theirs)),
            12 => pair.crash(),
            _ => _ = pair.compare_views(&format!("round {round}")),
        }
    }
    assert_eq!(pair.compare_views("at the end").len(), queries().len());
    queries().iter().for_each(|(own, theirs)| _ = pair.compare("ad hoc", own, theirs));
    pair.assert_agreed();
}

#[test]
fn a_watermark_frees_their_state_and_makes_rows_final() {
    let (mut pair, queries) = (Pair::start(), queries());
    let table = |name| {
        json!({"step": name, "kind": "table", "append_only": true, "watermark": {"column": "at", "delay": "2s"},
               "schema": [{"k": "int"}, {"v": "int"}, {"at": "timestamp"}]})
    };
    let mut steps = vec![table("a"), table("b")];
    let counts = "SELECT k, window_end, count(*) FROM HOP(a, at, INTERVAL '2s', INTERVAL '6s') GROUP BY 1, 2";
    let watermark = |table| format!("(SELECT max(at) - INTERVAL '2s' FROM {table})");
    let (a, b) = (watermark("a"), watermark("b"));
    let mut views: Vec<_> = queries[..4]
        .iter()
        .map(|(own, theirs)| ("changes", own.as_str(), theirs.clone()))
        .collect();
    views.extend([
        (
            "final",
            counts,
            format!("SELECT * FROM ({}) x WHERE window_end <= {a}", for_postgres(counts)),
        ),
        (
            "final",
            &queries[1].0,
            format!("SELECT * FROM ({}) x WHERE window_end < {a}", queries[1].1),
        ),
        (
            "final",
            &queries[3].0,
            format!("SELECT * FROM ({}) x WHERE at < least({a}, {b})", queries[3].1),
        ),
    ]);
    for (number, (emit, query, reference)) in views.iter().enumerate() {
        let name = format!("q{number}");
        steps.push(json!({"step": name, "kind": "mv", "upstream": ["a", "b"], "query": query, "emit": emit}));
        pair.watch_view(&name, reference);
    }
    let plan = pair.run_playbook(&json!(steps).to_string());
    assert_eq!(
        plan.split("\n\n").filter(|step| step.contains("frees")).count(),
        views.len(),
        "{plan}"
    );
    pair.postgres.run("CREATE TABLE a (k int, v int, at timestamp); CREATE TABLE b (LIKE a)");

    let (mut rng, mut seconds) = (StdRng::seed_from_u64(3), [5, 5]);
    for round in 0..40 {
        let side = rng.random_range(0..2);
        seconds[side] += rng.random_range(0..4);
        let row = |number| {
            format!(
                "({}, {}, {})",
                rng.random_range(0..3),
                round * 3 + number,
                time(seconds[side] - rng.random_range(0..3))
            )
        };
        pair.both(&format!(
            "INSERT INTO {} VALUES {}",
            ["a", "b"][side],
            (0..3).map(row).collect::<Vec<_>>().join(", ")
        ));
        if round == 20 {
            pair.crash();
        }
    }
    // One barrier takes the watermark to every actor.
    pair.engine.run("FLUSH");
    assert_eq!(pair.compare_views("at the end").len(), views.len());
    pair.assert_agreed();
}

#[test]
fn a_lookup_join_keeps_what_each_row_met() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    let lookup = "JOIN prices FOR SYSTEM_TIME AS OF PROCTIME() AS p ON p.item = o.item";
    Sql::connect(&server.url()).script(&format!(
        "CREATE TABLE prices (item int PRIMARY KEY, price int)
         CREATE TABLE orders (id int, item int) APPEND ONLY
         INSERT INTO prices SELECT n, n * 10 FROM generate_series(1, 30000) n
         INSERT INTO orders VALUES (1, 29999), (2, 0), (3, NULL)
         CREATE MATERIALIZED VIEW every AS SELECT id, price FROM orders o LEFT {lookup}
         CREATE MATERIALIZED VIEW dear AS SELECT id, price FROM orders o {lookup} AND price > id * 100
         UPDATE prices SET price = 7 WHERE item = 29999
         INSERT INTO prices VALUES (0, 900)
         CREATE MATERIALIZED VIEW no AS SELECT 1 FROM prices o {lookup} !> 42000 must never change
         CREATE MATERIALIZED VIEW no AS SELECT id FROM orders EMIT ON WINDOW CLOSE !> 42000 no watermark closes
         SELECT * FROM orders o ASOF JOIN prices p ON p.item = o.item !> 0A000 exactly one"
    ));
    noetl.restart(&mut server);
    Sql::connect(&server.url()).script(&format!(
        "INSERT INTO orders VALUES (4, 29999), (5, 0)
         SELECT * FROM every ORDER BY 1 => 1|299990; 2|NULL; 3|NULL; 4|7; 5|900
         SELECT * FROM dear ORDER BY 1 => 1|299990; 5|900
         SELECT id, price FROM orders o {lookup} ORDER BY 1 => 1|7; 2|900; 4|7; 5|900"
    ));
}
