//! One suite for every tier.

use std::collections::BTreeSet;

use noetl_core::CloudTier;
use noetl_testkit::{Gcs, Nats, Postgres};

use super::*;
use crate::payload::{PIECE_BYTES, sha256};

const NAMES: &[&str] = &[
    "a b",
    "a_b",
    "a/b",
    "a.b",
    "a:b",
    "a%2Fb",
    "A/B",
    ".",
    "..",
    "a..b",
    "../../../escaped",
    "/root",
    "größe",
    "日本語",
    "a#1",
    "*.>",
    "a?b=c&d",
    "'); DROP TABLE results; --",
    "line\nbreak",
    "back\\slash",
];

async fn conform(site: &Site, tier: Tier) -> ResultStore {
    let store = site.worker("w");
    let mut sizes = vec![0, 1];
    sizes.extend([10 * KB, 65 * KB, MB].into_iter().flat_map(|edge| edge - 1..=edge + 1));
    sizes.extend(PIECE_BYTES - 1..=PIECE_BYTES + 1);
    let mut stored = Vec::new();
    for size in sizes {
        let payload = bytes(1, size);
        match store.put(in_tier(tier), payload.clone()).await {
            Ok(envelope) if size < tier.limit_bytes() => stored.push((envelope, payload)),
            Err(error) if size >= tier.limit_bytes() => assert_eq!(error, tier.too_large()),
            other => panic!("{size} bytes in {tier}: {other:?}"),
        }
    }
    let longest = "é".repeat(256);
    for (seed, name) in (2..).zip(NAMES.iter().copied().chain([&*longest])) {
        let options = PutOptions { execution: name.to_owned(), tier: Some(tier), ..named(name) };
        stored.push((store.put(options, bytes(seed, 100)).await.unwrap(), bytes(seed, 100)));
        let listed: Vec<_> = store.list(Some(name)).unwrap().try_collect().await.unwrap();
        assert_eq!(listed.len(), 1, "the results of execution `{name}`");
    }
    for (envelope, payload) in &stored {
        assert_eq!((envelope.store, envelope.meta.bytes), (tier, payload.len() as u64));
        assert_eq!(envelope.meta.sha256, Some(sha256(payload)));
        assert_holds(&store, envelope, payload).await;
    }
    store.flush().await.unwrap();
    for path in files(site.dir.path()) {
        let folders = ["disk_cache/w/v1", "objects/blobs", "objects/results"];
        let inside = |folder| path.starts_with(site.settings.data_dir.join(folder));
        assert!(folders.into_iter().any(inside), "{path:?} is outside the store's folders");
    }
    let refs: BTreeSet<_> = stored.iter().map(|(envelope, _)| &envelope.uri).collect();
    assert_eq!(refs.len(), stored.len());

    store.close().await;
    let store = site.worker("w");
    for (envelope, payload) in &stored {
        match tier {
            Tier::Memory => assert!(is_gone(&store, envelope).await),
            _ => assert_holds(&store, envelope, payload).await,
        }
        assert!(store.delete(&envelope.uri).await.unwrap());
        assert!(is_gone(&store, envelope).await && !store.delete(&envelope.uri).await.unwrap());
    }
    assert_eq!((site.objects_in("blobs").await, site.objects_in("results").await), (0, 0));
    assert_eq!(store.tiers.sweep_held(Duration::ZERO).await.unwrap(), 0);
    assert_eq!(
        store
            .tiers
            .records
            .scan::<serde_json::Value>(String::new())
            .try_next()
            .await
            .unwrap()
            .map(|r| r.value),
        None
    );
    store
}

#[tokio::test]
async fn memory() {
    conform(&Site::new(), Tier::Memory).await;
}

#[tokio::test]
async fn event_log() {
    conform(&Site::new(), Tier::EventLog).await;
}

#[tokio::test]
async fn embedded_kv() {
    conform(&Site::new(), Tier::Kv).await;
}

#[tokio::test]
async fn nats_kv() {
    let nats = Nats::start();
    let site = Site::with(|settings| settings.nats_url = Some(Secret::new(nats.url())));
    conform(&site, Tier::Kv).await;
    let jetstream = async_nats::jetstream::new(connect_nats(&site.settings).await.unwrap());
    let stream = jetstream.get_stream("KV_noetl_result_store").await.unwrap();
    let state = &stream.cached_info().state;
    assert!(state.last_sequence > NAMES.len() as u64 && state.messages == 0, "{state:?}");
}

#[tokio::test]
async fn disk_and_s3_on_a_directory() {
    conform(&Site::new(), Tier::Disk).await;
    conform(&Site::new(), Tier::S3).await;
}

#[tokio::test]
async fn disk_and_s3_on_minio() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    conform(&Site::new().on(&minio), Tier::Disk).await;
    conform(&Site::new().on(&minio), Tier::S3).await;
}

#[tokio::test]
async fn disk_and_gcs_on_the_emulator() {
    let gcs = Gcs::start();
    for (cloud_tier, tier) in
        [(CloudTier::Gcs, Tier::Disk), (CloudTier::Gcs, Tier::Gcs), (CloudTier::S3, Tier::Gcs)]
    {
        let site = Site::with(|settings| {
            settings.cloud_tier = cloud_tier;
            settings.gcs_bucket = Some(BUCKET.to_owned());
            settings.gcs_endpoint = Some(gcs.endpoint());
        });
        conform(&site, tier).await;
        noetl_objects::claim(&site.objects, "cluster").await.unwrap();
    }
}

#[tokio::test]
async fn postgres() {
    let postgres = Postgres::start();
    let site = Site::with(|settings| settings.postgres_url = Some(Secret::new(postgres.url())));
    let store = conform(&site, Tier::Db).await;
    assert_eq!(postgres.psql("SELECT count(*) FROM noetl.result_data"), "0");

    let queryable = PutOptions { queryable: true, ..named("rows") };
    for json in [r#"[{"n": 450000000000000000001},  {"n": 1}]"#, r#""jsonb has no \u0000""#] {
        let envelope = store.put(queryable.clone(), json.into()).await.unwrap();
        assert_holds(&store, &envelope, &json.into()).await;
    }
    let sum = "SELECT sum((r->>'n')::numeric) FROM noetl.result_data, jsonb_array_elements(data) r";
    assert_eq!(postgres.psql(sum), "450000000000000000002");
}

#[tokio::test]
async fn duckdb() {
    noetl_testkit::needs!("libduckdb");
    let site = Site::new();
    let store = conform(&site, Tier::DuckDb).await;
    store.put(in_tier(Tier::DuckDb), r#"{"n": 7}"#.into()).await.unwrap();
    let sql = "SELECT name, (decode(payload)->>'n')::int AS n FROM results";
    let rows =
        noetl_libduckdb::query(&site.settings, Some(&site.cache_files(".duckdb")[0]), sql, false)
            .await;
    assert_eq!(rows.unwrap().to_string(), r#"[{"name":"fetch","n":7}]"#);
}

#[tokio::test]
async fn a_tier_that_is_not_set_up_says_what_to_set() {
    let site =
        Site::with(|settings| settings.duckdb_library = Some(settings.data_dir.join("absent.so")));
    let store = site.worker("w");
    for (tier, variable) in [
        (Tier::Db, "NOETL_POSTGRES_URL"),
        (Tier::Gcs, "NOETL_GCS_BUCKET"),
        (Tier::DuckDb, "NOETL_DUCKDB_LIBRARY"),
    ] {
        let refused = store.put(in_tier(tier), bytes(1, 1)).await.unwrap_err();
        assert!(refused.message().contains(variable), "{refused}");
    }
    assert!(store.stats().await.unwrap().tiers.is_empty());
}
