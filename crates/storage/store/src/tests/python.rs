//! Results that the Python NoETL stored, and their migration.

use std::io::Write;

use async_nats::jetstream::{self, object_store as nats_objects};
use noetl_testkit::{Nats, Postgres};
use object_store::ObjectStoreExt;
use serde_json::json;

use super::*;
use crate::payload::sha256;

const ROWS: &str = r#"{"rows": [1, 2, 3]}"#;

fn gzip(text: &str) -> Bytes {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap().into()
}

fn envelope(uri: &str, store: &str, stored: &[u8]) -> serde_json::Value {
    let meta = json!({"bytes": stored.len(), "sha256": sha256(stored), "compression": "gzip"});
    json!({"kind": "result_ref", "ref": uri, "store": store, "meta": meta})
}

#[tokio::test]
async fn pythons_results_open_by_envelope_and_by_uri() {
    let nats = Nats::start();
    let site = Site::with(|settings| settings.nats_url = Some(Secret::new(nats.url())));
    let jetstream = jetstream::new(connect_nats(&site.settings).await.unwrap());
    let store = site.worker("w");
    let ours = store.put(in_tier(Tier::Kv), ROWS.into()).await.unwrap();
    let bucket = jetstream.get_key_value("noetl_result_store").await.unwrap();
    bucket.put("execution_42_result_small_9f1c02ab", gzip(ROWS)).await.unwrap();
    let path = object_store::path::Path::parse("results/execution_42_result_große Datei_9f1c02ab");
    site.objects.put(&path.unwrap(), gzip(ROWS).into()).await.unwrap();

    for (name, tier) in [("small", "kv"), ("große Datei", "s3"), ("große Datei", "Object")] {
        let uri = format!("noetl://execution/42/result/{name}/9f1c02ab");
        let mut envelope = envelope(&uri, tier, &gzip(ROWS));
        assert_eq!(store.get(&uri).await.unwrap(), ROWS);
        assert_eq!(store.get(&envelope.to_string()).await.unwrap(), ROWS);
        envelope["meta"]["sha256"] = sha256(b"other").into();
        assert_eq!(store.get(&envelope.to_string()).await.unwrap_err().kind(), ErrorKind::Corrupt);
        envelope["expires_at"] = "2020-01-01T00:00:00.123456".into();
        assert_eq!(store.get(&envelope.to_string()).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
    let key = ours.uri.replace("noetl://", "").replace('/', "_");
    assert_eq!(bucket.get(key).await.unwrap().unwrap(), ROWS);
}

#[tokio::test]
async fn migration_copies_verifies_and_rewrites_and_can_be_repeated() {
    let (nats, postgres) = (Nats::start(), Postgres::start());
    let site = Site::with(|settings| {
        settings.nats_url = Some(Secret::new(nats.url()));
        settings.postgres_url = Some(Secret::new(postgres.url()));
    });
    let jetstream = jetstream::new(connect_nats(&site.settings).await.unwrap());
    let originals = [
        ("noetl_result_objects", "execution_7_result_big_9f1c02ab", gzip(ROWS)),
        ("artifacts", "reports/a.bin", bytes(1, 3 * MB)),
        ("artifacts", "empty", Bytes::new()),
    ];
    for (bucket, key, content) in &originals {
        let config = nats_objects::Config { bucket: bucket.to_string(), ..Default::default() };
        let bucket = jetstream.create_object_store(config).await.unwrap();
        bucket.put(*key, &mut &content[..]).await.unwrap();
    }
    postgres.psql(
        r#"CREATE SCHEMA noetl; CREATE TABLE noetl.event (id int, "Result" jsonb, note text);
        INSERT INTO noetl.event SELECT n, '{"uri": "nats-obj://artifacts/reports/a.bin"}',
            'See nats_object://artifacts/missing.' FROM generate_series(1, 250) n"#,
    );
    let store = site.worker("w");
    for uri in ["nats_object://artifacts/empty", "nats-obj://artifacts/empty"] {
        let refused = store.get(uri).await.unwrap_err().to_string();
        assert!(
            refused.starts_with("StorageDeprecationError")
                && refused.contains("noetl store migrate")
        );
    }
    let migrate = async |dry_run| {
        let reports = store.migrate(vec!["nats_object://artifacts/empty".into()], dry_run);
        let reports: Vec<_> = reports.try_collect().await.unwrap();
        (reports.iter().map(|report| &*report.outcome).collect::<Vec<_>>().join(" "), reports)
    };
    let values = || postgres.psql(r#"SELECT DISTINCT "Result"->>'uri', note FROM noetl.event"#);
    let before = values();
    assert_eq!(migrate(true).await.0, "planned planned planned planned failed");
    assert_eq!((values(), site.objects_in("results").await), (before, 0));

    // A migration that is interrupted after its first object.
    store.migrate(Vec::new(), false).try_next().await.unwrap();
    let (outcomes, reports) = migrate(false).await;
    assert_eq!(outcomes, "copied present copied rewritten failed");
    assert_eq!(reports[3].size, 250);
    assert_eq!(values(), format!("{}|See nats_object://artifacts/missing.", reports[2].r#ref));
    for (report, expected) in reports.iter().zip([Bytes::new(), ROWS.into(), bytes(1, 3 * MB)]) {
        assert!(store.get(&report.r#ref).await.unwrap() == expected, "{}", report.source);
    }
    let old = envelope("noetl://execution/7/result/big/9f1c02ab", "object", &gzip(ROWS));
    assert_eq!(store.get(&old.to_string()).await.unwrap(), ROWS);

    assert_eq!(migrate(false).await.0, "present present failed");
    assert_eq!(store.tiers.sweep_objects(Duration::ZERO).await.unwrap(), 0);
    for (bucket, key, content) in originals {
        let original = jetstream.get_object_store(bucket).await.unwrap().info(key).await.unwrap();
        assert_eq!((original.deleted, original.size), (false, content.len()));
    }
}
