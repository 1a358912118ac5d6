//! Views that free state behind a watermark still give every row that PostgreSQL does.

use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::pair::{Pair, for_postgres};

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
    }
    let with_rows = pair.compare_views("at the end");
    pair.assert_agreed();
    assert_eq!(with_rows.len(), queries.len(), "only these queries have rows: {with_rows:?}");
}
