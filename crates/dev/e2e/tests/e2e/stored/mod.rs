//! What an earlier release stored must open whole, and carry on.
//!
//! Each archive in `tests/data/stored` is a working folder. The script beside it that wrote it says
//! what it holds.

mod backups;
mod operators;
mod postgres;
mod unfinished;

use std::{collections::BTreeMap, path::PathBuf, process::Command};

use noetl_testkit::{Noetl, in_repository};

fn stored_file(name: &str) -> PathBuf {
    in_repository("crates/dev/e2e/tests/data/stored").join(name)
}

fn unpack(archive: &str) -> Noetl {
    let noetl = Noetl::new();
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(stored_file(archive)).current_dir(noetl.dir());
    assert!(tar.status().unwrap().success(), "{archive}");
    noetl
}

/// Runs a playbook as the scripts did, and gives each step's `rows_out`.
fn run(noetl: &Noetl, arguments: &[&str]) -> BTreeMap<String, u64> {
    noetl.cli(&[&["run", "--base-dir", ".", "--summary", "summary.json"], arguments].concat());
    let summary: serde_json::Value = serde_json::from_str(&noetl.read("summary.json")).unwrap();
    let rows_out = |step: &serde_json::Value| {
        (step["name"].as_str().unwrap().to_owned(), step["rows_out"].as_u64().unwrap())
    };
    summary["steps"].as_array().unwrap().iter().map(rows_out).collect()
}

/// The steps that emitted rows, with how many. A rebuilt step emits all of its rows again.
fn changed(rows_out: &BTreeMap<String, u64>) -> String {
    let changed = rows_out.iter().filter(|(_, rows)| **rows > 0);
    changed.map(|(step, rows)| format!("{step}:{rows}")).collect::<Vec<_>>().join(" ")
}

/// A query's rows, sorted as text, on one line.
fn rows(noetl: &Noetl, query: &str) -> String {
    let mut rows = noetl.sql(query);
    rows.sort();
    rows.join(" ")
}

/// CSV lines that end in `_op` and `_epoch`, without the header and the epoch, and sorted.
fn appended(file: &str) -> String {
    let mut lines: Vec<_> = file.lines().skip(1).map(|l| l.rsplit_once(',').unwrap().0).collect();
    lines.sort_unstable();
    lines.join(" ")
}

#[test]
fn a_playbook_its_views_and_a_stored_result_open_and_carry_on() {
    let noetl = unpack("0.1.0.tar.gz");
    assert_eq!(noetl.sql("SELECT * FROM shop.totals ORDER BY 1"), ["1,12.50,2", "2,4.00,1"]);
    assert_eq!(noetl.sql("SELECT * FROM best"), ["Ada,12.50"]);
    assert_eq!(noetl.cli(&["store", "get", "envelope.json"]), "kept for ever\n");

    // Operator state, the table's keys and the sink's place all have to be understood for this.
    noetl.write("orders.csv", "id,customer,amount\n1,1,10.00\n3,2,4.00\n4,2,9.00\n");
    noetl.cli(&["run", "shop.yaml", "--summary", "s.json"]);
    let summary: serde_json::Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
    assert_eq!(summary["steps"][1]["rows_out"], 2, "nothing was rebuilt");
    assert_eq!(summary["steps"][3]["rows_out"], 4);
    noetl.cli(&["sql", "UPDATE customers SET name = 'Grace H' WHERE id = 2; FLUSH"]);
    assert_eq!(noetl.sql("SELECT * FROM best"), ["Grace H,13.00"]);
    assert_views_carry_on(&noetl);
}

/// Each change meets stored state of every layout, and the last row makes some of it expire.
fn assert_views_carry_on(noetl: &Noetl) {
    noetl.sql(
        "DELETE FROM layouts.items WHERE id IN (1, 2); INSERT INTO layouts.items VALUES (5, 2, 1, 1);
         INSERT INTO layouts.log VALUES (1, 5, '2026-01-01 00:00:05'), (2, 9, '2026-01-01 00:00:06'); FLUSH;
         INSERT INTO layouts.log VALUES (1, 3, '2026-01-01 00:05:00'); FLUSH",
    );
    for (query, number) in noetl.read("views.txt").lines().zip(1..) {
        let [mut stored, mut computed] =
            [&format!("SELECT * FROM layout{number}"), query].map(|query| noetl.sql(query));
        stored.sort();
        computed.sort();
        assert!(!stored.is_empty(), "{query}");
        assert_eq!(stored, computed, "{query}");
    }
}
