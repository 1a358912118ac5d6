//! Sharing, scopes, expiry, collection and manifests.

use futures::future::try_join_all;
use object_store::ObjectStoreExt;
use serde_json::json;

use super::*;

#[tokio::test]
async fn equal_payloads_are_uploaded_once_and_outlive_each_other() {
    let (site, payload) = (Site::new(), bytes(1, MB));
    let store = site.worker("w");
    let puts = (0..8).map(|_| store.put(named("same"), payload.clone()));
    let mut envelopes = try_join_all(puts).await.unwrap();
    store.flush().await.unwrap();
    let other = site.worker("other");
    envelopes.push(other.put(named("same"), payload.clone()).await.unwrap());
    assert_eq!(other.stats().await.unwrap().pools[1].spill_backlog_bytes, 0);
    for envelope in &envelopes {
        assert_eq!(site.objects_in("blobs").await, 1);
        assert_holds(&other, envelope, &payload).await;
        store.delete(&envelope.uri).await.unwrap();
    }
    assert_eq!(site.objects_in("blobs").await, 0);
}

#[tokio::test]
async fn each_scope_ends_with_its_own_event_and_no_earlier() {
    let site = Site::new();
    let store = site.worker("w");
    let mut stored = Vec::new();
    for (execution, name, scope) in [
        ("4", "a", Scope::Step),
        ("4", "ab", Scope::Step),
        ("4", "a", Scope::Execution),
        ("4", "a", Scope::Workflow),
        ("4", "a", Scope::Forever),
        ("42", "a", Scope::Step),
    ] {
        let options = PutOptions { execution: execution.into(), scope: Some(scope), ..named(name) };
        stored.push(store.put(options, "1".into()).await.unwrap());
    }
    let first_ended = async |count| {
        for (index, envelope) in stored.iter().enumerate() {
            assert_eq!(is_gone(&store, envelope).await, index < count, "result {index}");
        }
    };
    assert_eq!(store.end_step(4, "a").await.unwrap(), 1);
    first_ended(1).await;
    assert_eq!(store.end_execution(4).await.unwrap(), 2);
    first_ended(3).await;
    assert_eq!(store.end_workflow(&[4]).await.unwrap(), 1);
    first_ended(4).await;
}

#[tokio::test]
async fn an_execution_with_more_results_than_a_page_ends_whole() {
    let site = Site::new();
    let store = site.worker("w");
    try_join_all((0..2100).map(|_| store.put(named("n"), "1".into()))).await.unwrap();
    assert_eq!(store.end_execution(42).await.unwrap(), 2100);
    assert_eq!(store.tiers.memory.refs_before(i64::MAX), [""; 0]);
}

#[tokio::test]
async fn an_expired_result_is_gone_at_once_and_its_bytes_follow_unasked() {
    let site = Site::new();
    let store = site.worker("w");
    let put = |ttl| {
        store.put(PutOptions { ttl: parse_ttl(ttl).unwrap(), ..in_tier(Tier::S3) }, "1".into())
    };
    let (lasting, brief) = (put("1h").await.unwrap(), put("1ms").await.unwrap());
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert!(is_gone(&store, &brief).await);
    eventually("the expired object stays", async || site.objects_in("results").await == 1).await;
    assert_holds(&store, &lasting, &"1".into()).await;
}

#[tokio::test]
async fn collection_takes_only_old_objects_that_nothing_maps() {
    let site = Site::new();
    let store = site.worker("w");
    let mut kept = Vec::new();
    for tier in [Tier::Disk, Tier::S3] {
        kept.push(
            store.put(PutOptions { durable: true, ..in_tier(tier) }, "1".into()).await.unwrap(),
        );
    }
    for path in [
        "blobs/orphan",
        "results/execution_1_result_a_0123456789abcdef",
        "results/execution_1_result_python_9f1c02ab",
    ] {
        site.objects.put(&path.into(), "2".into()).await.unwrap();
    }
    assert_eq!(store.collect().await.unwrap().orphaned_objects, 0);
    assert_eq!(store.tiers.sweep_objects(Duration::ZERO).await.unwrap(), 2);
    let cold = site.worker("cold");
    for envelope in &kept {
        assert_holds(&cold, envelope, &"1".into()).await;
    }
    assert_eq!(cold.get("noetl://execution/1/result/python/9f1c02ab").await.unwrap(), "2");
}

#[tokio::test]
async fn a_manifest_combines_its_parts() {
    let site = Site::new();
    let store = site.worker("w");
    let mut parts = Vec::new();
    for part in ["[450000000000000000001,2]", "[]", "[3]"] {
        parts.push(store.put(named("page"), part.into()).await.unwrap().uri);
    }
    for (strategy, expected) in [
        ("", "[[450000000000000000001,2],[],[3]]"),
        ("concat", "[450000000000000000001,2,3]"),
        ("replace", "[3]"),
        ("bytes", "[450000000000000000001,2][][3]"),
    ] {
        let manifest = store.put_manifest(named("all"), &parts, strategy).await.unwrap();
        assert!(manifest.uri.starts_with("noetl://execution/42/manifest/all/"));
        assert_eq!(store.get(&manifest.uri).await.unwrap(), expected);
        assert!(store.put_manifest(named("nested"), &[manifest.uri], "").await.is_err());
    }
    let inline = json!([{"ref": {"data": [2], "a": 2}, "index": 1}, {"ref": {"data": [1], "b": 1}, "index": 0}]);
    for (strategy, expected) in [("concat", "[1,2]"), ("merge", r#"{"a":2,"b":1,"data":[2]}"#)] {
        let pythons = json!({"kind": "manifest", "strategy": strategy, "merge_path": "$.data", "parts": inline});
        assert_eq!(store.get(&pythons.to_string()).await.unwrap(), expected);
    }
    let manifest = store.put_manifest(named("all"), &parts, "").await.unwrap();
    store.delete(&parts[1]).await.unwrap();
    assert!(store.get(&manifest.uri).await.unwrap_err().message().contains(&parts[1]));
}
