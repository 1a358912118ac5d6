//! What one run leaves for the next: errors, edits and `--fresh`.

use noetl_testkit::{Noetl, free_port};

const RUN: &[&str] = &["run", "p.yaml"];
const PLAYBOOK: &str = "
- {step: raw, kind: source, tool: {kind: file, path: in.csv}}
- step: orders
  kind: table
  upstream: raw
  schema: [{id: int}, {region: text}, {n: int}]
  primary_key: [id]
- {step: totals, kind: mv, upstream: orders, query: 'SELECT region, sum(n) AS n FROM orders GROUP BY region'}
";
const INPUT: &str = "id,region,n\n1,eu,10\n2,eu,5\n3,us,7\n";

fn loaded(playbook: &str) -> Noetl {
    let noetl = Noetl::new();
    noetl.write("p.yaml", playbook);
    noetl.write("in.csv", INPUT);
    noetl.cli(RUN);
    assert_eq!(totals(&noetl), ["eu,15", "us,7"]);
    noetl
}

fn totals(noetl: &Noetl) -> Vec<String> {
    noetl.sql("SELECT * FROM p.totals ORDER BY 1")
}

#[track_caller]
fn assert_says(error: &str, parts: &[&str]) {
    for part in parts {
        assert!(error.contains(part), "`{part}` is not in: {error}");
    }
}

#[test]
fn bad_input_is_named_and_what_was_committed_stays() {
    let noetl = loaded(PLAYBOOK);
    std::fs::remove_file(noetl.dir().join("in.csv")).unwrap();
    assert_says(&noetl.fails(1, RUN), &["raw", "in.csv"]);
    noetl.write("in.csv", "id,region,n\n1,eu,10\n2,eu,five\n");
    assert_says(&noetl.fails(1, RUN), &["in.csv", "line 3", "`n`", "five"]);
    noetl.write("in.csv", "id,region,n\n");
    assert_says(&noetl.fails(1, RUN), &["orders", "allow_empty"]);
    assert_eq!(totals(&noetl), ["eu,15", "us,7"]);

    noetl.write("in.csv", "id,region,n\n1,eu,10\n4,asia,1\n");
    noetl.cli(RUN);
    assert_eq!(totals(&noetl), ["asia,1", "eu,10"]);
}

#[test]
fn a_refused_connection_is_named_without_its_password() {
    let port = free_port();
    let mut noetl = Noetl::new();
    noetl.set("NOETL_CREDENTIAL_POSTGRES", format!("postgres://me:hunter2@127.0.0.1:{port}/db"));
    noetl.write(
        "p.yaml",
        PLAYBOOK.replace("kind: file, path: in.csv", "kind: postgres, query: SELECT 1"),
    );
    let error = noetl.fails(1, RUN);
    assert_says(&error, &["raw", &port.to_string(), "refused"]);
    assert!(!error.contains("hunter2"), "{error}");
}

#[test]
fn a_data_directory_in_use_is_refused() {
    let noetl = loaded(PLAYBOOK);
    let server = noetl.serve();
    assert_says(&noetl.fails(1, RUN), &[".noetl", "in use"]);
    drop(server);
    assert_eq!(totals(&noetl), ["eu,15", "us,7"]);
}

#[test]
fn validation_reports_every_mistake_with_its_line() {
    let noetl = Noetl::new();
    noetl.write(
        "p.yaml",
        "- {step: raw, kind: source, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: raw, schema: [{id: int}]}
- {step: u, kind: table, upstream: raw, primary_ky: [id]}
- {step: v, kind: table, upstream: rwa}
- {step: t, kind: table, upstream: raw}
- {step: a, kind: mv, upstream: b, query: SELECT * FROM b}
- {step: b, kind: mv, upstream: a, query: SELECT * FROM a}
- {step: c, kind: mv, upstream: raw, query: SELEC 1}
- {step: out, kind: sink, upstream: raw, tool: {kind: blackhole}}
",
    );
    for command in ["validate", "run"] {
        let error = noetl.fails(2, &[command, "p.yaml"]);
        let lines = ["p.yaml:3:", "p.yaml:4:", "p.yaml:5:", "p.yaml:8:", "p.yaml:9:"];
        assert_says(&error, &lines);
        assert_says(
            &error,
            &["did you mean `primary_key`", "did you mean `raw`", "cycle", "SELEC"],
        );
    }
}

#[test]
fn an_edited_view_is_rebuilt_from_the_table_that_stays() {
    let noetl = loaded(PLAYBOOK);
    noetl.write("p.yaml", PLAYBOOK.replace("sum(n)", "max(n)"));
    noetl.cli(&["run", "p.yaml", "--summary", "s.json"]);
    assert_eq!(totals(&noetl), ["eu,10", "us,7"]);
    let summary: serde_json::Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
    assert_eq!(summary["steps"][1]["rows_out"], 0, "the table was not rebuilt");
}

#[test]
fn a_rebuild_that_would_lose_rows_needs_fresh() {
    let playbook = PLAYBOOK.replace("  primary_key", "  load: upsert\n  primary_key");
    let noetl = loaded(&playbook);
    noetl.write("in.csv", "id,region,n\n9,us,1\n");
    noetl.cli(RUN);
    noetl.write("p.yaml", playbook.replace("{n: int}", "{n: bigint}"));
    assert_says(&noetl.fails(1, RUN), &["orders", "--fresh"]);
    assert_eq!(totals(&noetl), ["eu,15", "us,8"]);

    noetl.cli(&["run", "p.yaml", "--fresh"]);
    assert_eq!(totals(&noetl), ["us,1"]);
}

#[test]
fn a_view_on_a_source_shows_the_latest_complete_read_and_passes_on_the_difference() {
    let noetl = loaded(
        "
- {step: raw, kind: source, tool: {kind: file, path: in.csv}, schema: [{region: text}, {n: int}]}
- {step: totals, kind: mv, upstream: raw, query: 'SELECT region, sum(n) AS n FROM raw GROUP BY region'}
- {step: out, kind: sink, upstream: totals, mode: append, tool: {kind: file, path: out.csv}}
",
    );
    noetl.write("in.csv", "id,region,n\n1,eu,1\n2,eu,oops\n");
    noetl.fails(1, RUN);
    assert_eq!(totals(&noetl), ["eu,15", "us,7"]);

    noetl.write("in.csv", "id,region,n\n1,eu,15\n");
    noetl.cli(RUN);
    assert_eq!(totals(&noetl), ["eu,15"]);
    let sent = noetl.read("out.csv");
    let regions: Vec<_> = sent.lines().skip(1).map(|line| &line[..2]).collect();
    assert_eq!((regions.len(), regions[2]), (3, "us"), "{sent}");
}
