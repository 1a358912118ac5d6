//! Options from SQL's `WITH`.

use serde_json::Value;

use super::*;

fn pairs(options: Value) -> Vec<(String, Value)> {
    options.as_object().unwrap().clone().into_iter().collect()
}

#[test]
fn pairs_give_the_tool_that_yaml_gives_and_the_steps_own_options() {
    let source = builtin().source_with(&pairs(json!({
        "connector": "http", "url": "http://h/{{ cursor }}", "retry.attempts": 3, "rate": "10/s",
        "params.zip": "007", "paginate.kind": "page", "incremental.column": "id", "poll": "1m",
    })));
    let source = source.unwrap();
    let yaml = "kind: http, url: 'http://h/X', retry: {attempts: 3}, rate: 10/s, \
                params: {zip: '007'}, paginate: {kind: page}";
    let mut expected = tool_of(&builtin().sources, yaml).spec().clone();
    expected.options["url"] = "http://h/{{ cursor }}".into();
    assert_eq!(*source.tool.spec(), expected);
    assert_eq!(source.poll.unwrap().as_secs(), 60);
    assert_eq!(source.incremental.as_ref().unwrap().column, "id");

    let capture = json!({"connector": "postgres", "table": "orders", "cdc": "true"});
    assert!(builtin().source_with(&pairs(capture)).unwrap().tool.capabilities().endless);

    let options = json!({
        "connector": "postgres", "table": "t", "delivery": "exactly_once", "primary_key": ["a", "b"],
    });
    let sink = builtin().sink_with("revenue", &pairs(options)).unwrap();
    assert_eq!((sink.delivery, sink.primary_key.len()), (Delivery::ExactlyOnce, 2));
    assert_eq!(sink.tool, tool_of(&builtin().sinks, "kind: postgres, table: t"));
}

#[test]
fn every_mistake_in_the_pairs_is_reported_at_once() {
    let errors = |options| builtin().source_with(&pairs(options)).unwrap_err().to_string();
    let options = json!({
        "connector": "postgres", "cdc": true, "tabel": "t", "pol": "1s", "drain": true, "auth.x": 1,
    });
    let report = errors(options);
    for part in [
        "WITH has 5 errors",
        "WITH: unknown key `tabel` in `postgres`\n  hint: did you mean `table`?",
        "did you mean `poll`?",
        "either `query`, or `table` with `cdc: true`",
        "`drain` does not apply to a CDC source",
        "`auth` must be text, but is a mapping",
    ] {
        assert_has(&report, part);
    }
    assert_has(&errors(json!({"connector": "htp"})), "did you mean `http`?");
    assert_has(&errors(json!({"url": "http://h"})), "`connector` is missing");
    assert_has(&errors(json!({"connector": "file"})), "`file` has no `path`");
    assert_has(&errors(json!({"connector": "file", "path": "a", "path.b": 1})), "given twice");
    assert_has(&errors(json!({"connector": "file", ("a.".repeat(10_000)): 1})), "nested deeper");

    let options =
        json!({"connector": "s3", "bucket": "b", "mode": "upsert", "delivery": "exactly_once"});
    let refusal = builtin().sink_with("t", &pairs(options)).unwrap_err();
    assert_has(refusal.message(), "with `mode: upsert` cannot be `exactly_once`");
}

#[test]
fn a_tool_lists_the_options_whose_change_keeps_state() {
    let http = tool_of(&builtin().sinks, "kind: http, url: 'http://h'");
    assert_eq!(http.retune_keys(), ["auth", "timeout", "retry", "rate", "error"]);
    assert_eq!(tool_of(&builtin().sources, "kind: gcs, bucket: b").retune_keys(), ["auth"]);
}
