//! File, bucket and HTTP sinks, and a sink whose target changes.

use std::collections::BTreeMap;

use noetl_testkit::{BUCKET, Gcs, Minio, Noetl, Postgres, wait_until};
use serde_json::Value;

use super::{RUN, api::Api, assert_has, playbook, rows};

const TABLE: &str = "
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: file, primary_key: [id]}
";

/// Runs twice, with one row changed, one deleted and one added between.
fn run_twice(noetl: &Noetl) {
    for file in ["id,v\n1,a\n2,b\n3,c\n", "id,v\n1,a\n2,x\n4,d\n"] {
        noetl.write("in.csv", file);
        noetl.cli(&RUN);
    }
}

/// Writes with both modes, and reads back with another playbook.
fn round_trip(environment: Vec<(String, String)>, current: &str, log: &str) {
    let sinks = format!(
        "- {{step: current, kind: sink, upstream: t, mode: upsert, tool: {{{current}}}}}\n\
         - {{step: log, kind: sink, upstream: t, mode: append, delivery: exactly_once, tool: {{{log}}}}}"
    );
    let noetl = playbook(&format!("{TABLE}{sinks}"), None).with(environment);
    run_twice(&noetl);
    let sources = [("current", current), ("log", log)].map(|(name, tool)| {
        format!(
            "- {{step: read_{name}, kind: source, tool: {{{tool}}}}}\n\
             - {{step: {name}, kind: table, upstream: read_{name}}}\n"
        )
    });
    noetl.write("back.yaml", sources.concat());
    noetl.cli(&["run", "back.yaml"]);
    assert_eq!(rows(&noetl, "SELECT * FROM back.current ORDER BY 1"), "1,a 2,x 4,d");
    assert_eq!(
        rows(&noetl, "SELECT _op, id, v FROM back.log ORDER BY id, _epoch, _op"),
        "insert,1,a insert,2,b delete,2,b insert,2,x insert,3,c delete,3,c insert,4,d"
    );
}

#[test]
fn files_hold_the_current_rows_or_every_change() {
    round_trip(Vec::new(), "kind: file, path: out/now.parquet", "kind: file, path: out/log.csv");
}

#[test]
fn buckets_hold_the_current_rows_or_every_change() {
    noetl_testkit::needs!("minio");
    let (minio, gcs) = (Minio::start(), Gcs::start());
    let credentials = vec![
        ("NOETL_CREDENTIAL_S3".to_owned(), minio.credential()),
        (
            "NOETL_CREDENTIAL_GCS".to_owned(),
            format!(r#"{{"token": "t", "endpoint": "{}"}}"#, gcs.endpoint()),
        ),
    ];
    let tool = |cloud, rest| format!("kind: {cloud}, auth: {cloud}, bucket: {BUCKET}, {rest}");
    round_trip(
        credentials,
        &tool("gcs", "prefix: now/, format: json"),
        &tool("s3", "prefix: log/, format: parquet"),
    );
}

const HOOK: &str = "- step: hook
  kind: sink
  upstream: t
  delivery: exactly_once
  tool: {kind: http, url: API/hook, batch_size: 1, retry: {attempts: 1}}";

#[test]
fn an_http_target_that_is_down_loses_nothing_and_sees_the_same_keys_after_a_kill() {
    let api = Api::start(&[]);
    api.answer("/hook", 503, "");
    let noetl = playbook(&format!("{TABLE}{HOOK}"), Some(&api));
    noetl.write("in.csv", "id,v\n1,a\n2,b\n3,c\n");
    let first = noetl.start("noetl", &RUN);
    wait_until("a second attempt", || api.calls().len() > 1);
    drop(first);
    api.answer("/hook", 200, "");
    noetl.cli(&RUN);

    let mut bodies = BTreeMap::new();
    for call in api.calls() {
        assert_eq!(*bodies.entry(call.idempotency_key).or_insert(call.body.clone()), call.body);
    }
    let id =
        |body: &String| serde_json::from_str::<Value>(body).unwrap()[0]["id"].as_i64().unwrap();
    let mut ids: Vec<i64> = bodies.values().map(id).collect();
    ids.sort();
    assert_eq!(ids, [1, 2, 3]);
}

#[test]
fn a_refusal_names_the_row_which_the_next_run_delivers() {
    let api = Api::start(&[]);
    api.answer("/hook", 422, "no thanks");
    let noetl = playbook(&format!("{TABLE}{HOOK}"), Some(&api));
    noetl.write("in.csv", "id,v\n1,a\n");
    let error = noetl.fails(1, &RUN);
    ["step `hook`", "row (1, a)", "no thanks"].iter().for_each(|part| assert_has(&error, part));
    api.answer("/hook", 200, "");
    noetl.cli(&RUN);
    assert_eq!(api.take_paths(), "/hook /hook");
}

#[test]
fn a_table_that_the_workload_newly_names_gets_every_row() {
    let postgres = Postgres::start();
    let steps = r#"
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: kept, kind: table, upstream: file, primary_key: [id]}
- {step: out, kind: sink, upstream: kept, tool: {kind: postgres, table: "{{ workload.target }}"}}
"#;
    let noetl = playbook(steps, None).with(postgres.env());
    noetl.write("in.csv", "id\n1\n2\n");
    for target in ["first", "second"] {
        noetl.cli(&["run", "p.yaml", "--set", &format!("target={target}")]);
        assert_eq!(postgres.psql(&format!("SELECT sum(id) FROM {target}")), "3");
    }
}
