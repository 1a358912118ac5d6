//! State that is larger than the memory limit. `just bench memory` measures the peak.

use std::fmt::Write;

use noetl_testkit::Noetl;
use rand::{Rng, SeedableRng, rngs::StdRng};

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
