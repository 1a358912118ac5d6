//! Routing, previews, envelopes and DuckDB scripts.

use serde_json::json;

use super::*;
use crate::{preview::preview, router::route};

#[test]
fn size_and_scope_pick_the_tier() {
    use {Scope::*, Tier::*};
    let sizes = [0, 10 * KB - 1, 10 * KB, MB - 1, MB];
    for (scope, tiers) in [
        (None, [Memory, Memory, Kv, Kv, Disk]),
        (Some(Step), [Memory, Memory, Kv, Kv, Disk]),
        (Some(Execution), [Kv, Kv, Kv, Kv, Disk]),
        (Some(Workflow), [Disk; 5]),
        (Some(Forever), [Gcs; 5]),
    ] {
        let routed =
            sizes.map(|size| route(&PutOptions { scope, ..named("n") }, size, Gcs).unwrap());
        let unstated = |tier| if tier == Memory { Step } else { Execution };
        assert_eq!(routed, tiers.map(|tier| (tier, scope.unwrap_or(unstated(tier)))));
    }
}

#[test]
fn a_forced_tier_beats_the_access_pattern_but_not_its_own_limits() {
    use {Scope::*, Tier::*};
    let routed =
        |options: PutOptions| route(&options, 1, S3).map(|(tier, _)| tier).map_err(|e| e.kind());
    assert_eq!(routed(PutOptions { queryable: true, ..named("n") }), Ok(Db));
    assert_eq!(routed(PutOptions { queryable: true, ..in_tier(Disk) }), Ok(Disk));
    assert_eq!(routed(PutOptions { durable: true, ..named("n") }), Ok(Kv));
    assert_eq!(routed(PutOptions { durable: true, ..in_tier(Memory) }), Err(ErrorKind::Invalid));
    for (tier, scope) in [
        (Memory, Execution),
        (Kv, Workflow),
        (EventLog, Workflow),
        (DuckDb, Workflow),
        (Disk, Forever),
    ] {
        assert_eq!(
            routed(PutOptions { scope: Some(scope), ..in_tier(tier) }),
            Err(ErrorKind::Invalid)
        );
    }
}

#[test]
fn a_preview_is_an_object_of_at_most_a_kilobyte() {
    let of = |json: serde_json::Value| preview(json.to_string().as_bytes()).unwrap();
    let long = "\u{1}".repeat(2000);
    assert_eq!(of(json!({"a": 1, "b": long})), json!({"a": 1, "_omitted": 1}));
    assert_eq!(of(json!([1, 2, 3, 4])), json!({"_items": 4, "_sample": [1, 2, 3]}));
    assert_eq!(of(json!(true)), json!({"_value": true}));
    let wide = (0..2000).map(|key| (key.to_string(), key)).collect();
    for json in [wide, json!(long), json!(vec![long; 100])] {
        assert!(of(json).to_string().len() <= 1024);
    }
    assert_eq!([preview(b""), preview(b"{oops"), preview(&bytes(b'{', MB))], [None, None, None]);
}

#[test]
fn an_envelope_keeps_fields_that_it_does_not_know() {
    let mut json = json!({
        "kind": "temp_ref", "ref": "noetl://execution/42/result/fetch/9f1c02ab", "store": "OBJECT",
        "scope": "forever", "expires_at": null, "ipc": {"shm_name": "x"},
        "meta": {"content_type": "text/csv", "bytes": 2, "sha256": null, "compression": "none", "row_count": 3},
        "preview": null, "extracted": {"a": 1}, "correlation": null,
    });
    let read = Envelope::from_json(json.clone()).unwrap();
    (json["store"], json["scope"]) = ("disk".into(), "permanent".into());
    assert_eq!(read.to_json(), json);
    for wrong in
        [json!([]), json!({"ref": "s3://b/k"}), json!({"ref": json["ref"], "store": "tape"})]
    {
        assert_eq!(Envelope::from_json(wrong).unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[tokio::test]
async fn a_duckdb_script_answers_with_its_last_statement() {
    noetl_testkit::needs!("libduckdb");
    let site = Site::new();
    let run = async |sql: &str| noetl_libduckdb::query(&site.settings, None, sql, false).await;
    let script =
        "CREATE TABLE t AS SELECT 1 AS n, 'a;''b' AS s, [DATE '2024-03-01'] AS d; -- one; two
                  SELECT * FROM t WHERE s <> ';'; -- done;";
    assert_eq!(run(script).await.unwrap(), json!([{"n": 1, "s": "a;'b", "d": ["2024-03-01"]}]));
    let insert = "CREATE TABLE t (n int); INSERT INTO t VALUES (1), (2)";
    assert_eq!(run(insert).await.unwrap(), json!({"rows_changed": 2}));
    assert!(run("SELECT nothing FROM nowhere").await.unwrap_err().message().contains("nowhere"));

    let csv = site.dir.path().join("rows.csv");
    fs::write(&csv, "n\n5\n").unwrap();
    let read = format!("FROM '{}'", csv.display());
    assert!(run(&read).await.is_err());
    assert!(run(&format!("SET enable_external_access = true; {read}")).await.is_err());
    assert_eq!(
        noetl_libduckdb::query(&site.settings, None, &read, true).await.unwrap(),
        json!([{"n": 5}])
    );
}
