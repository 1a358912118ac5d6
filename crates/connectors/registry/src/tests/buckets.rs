use noetl_testkit::{BUCKET, Gcs, Minio};

use super::*;

async fn round_trip(kind: &str, credential: &str) {
    let site = Site::new();
    site.put("cloud", credential);
    let tool = |rest: &str| format!("kind: {kind}, auth: cloud, bucket: {BUCKET}, {rest}");

    let mut log = site.sink(&tool("prefix: log"), Mode::Append, "a").await.unwrap();
    for (epoch, ids) in [(1, &[1, 2][..]), (2, &[-1]), (1, &[1, 2])] {
        deliver(&mut log, epoch, rows(ids)).await.unwrap();
    }
    let listed = site.source(&tool("prefix: log/")).pieces("key", None).await.unwrap();
    assert_eq!(listed[0].0, "(log/sink-1.ndjson)(log/sink-2.ndjson)");
    let reader = site.source(&tool("prefix: log/sink-, format: ndjson"));
    assert_eq!(reader.ids().await, "(1)(2)(1)");
    let resume = reader.pieces("id", None).await.unwrap().remove(0).1;
    assert_eq!(reader.ids_after(Some(resume)).await, "(1)");

    let current = tool("prefix: now/, format: parquet");
    let mut sink = site.sink(&current, Mode::Upsert, "a").await.unwrap();
    replace(&mut sink, &[1, 2]).await;
    replace(&mut sink, &[2, 3]).await;
    write_and_abort(&mut sink, &[9]).await;
    assert_eq!(site.source(&current).ids().await, "(2)(3)");

    let by_id = tool("prefix: lake, format: csv, partition_by: [id]");
    let mut sink = site.sink(&by_id, Mode::Upsert, "a").await.unwrap();
    replace(&mut sink, &[1, 2]).await;
    replace(&mut sink, &[2, 3]).await;
    assert_eq!(site.source(&tool("prefix: lake/, format: csv")).ids().await, "(2)(3)");
    assert_eq!(site.source(&tool("prefix: lake/id=3, format: csv")).ids().await, "(3)");
}

#[tokio::test(flavor = "multi_thread")]
async fn s3_gives_back_what_the_sinks_wrote() {
    noetl_testkit::needs!("minio");
    let minio = Minio::start();
    round_trip("s3", &minio.credential()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_batch_is_uploaded_in_parts_and_only_once() {
    noetl_testkit::needs!("minio");
    let (minio, site) = (Minio::start(), Site::new());
    site.put("cloud", &minio.credential());
    let tool = format!("kind: s3, auth: cloud, bucket: {BUCKET}, prefix: log/, format: ndjson");
    let mut sink = site.sink(&tool, Mode::Append, "a").await.unwrap();
    let wide = |ids: std::ops::Range<i64>| {
        let batch = |id| {
            let columns: [(_, ArrayRef); 2] = [
                ("id", Arc::new(Int64Array::from(vec![id]))),
                ("name", Arc::new(StringArray::from(vec!["x".repeat(6 << 20)]))),
            ];
            Ok(SinkBatch::new(RecordBatch::try_from_iter(columns).unwrap(), vec![1]))
        };
        futures::stream::iter(ids.map(batch)).boxed()
    };
    deliver(&mut sink, 1, wide(1..5)).await.unwrap();
    deliver(&mut sink, 1, wide(5..9)).await.unwrap();
    assert_eq!(site.source(&tool).ids().await, "(1)(2)(3)(4)");
}

#[tokio::test(flavor = "multi_thread")]
async fn gcs_gives_back_what_the_sinks_wrote() {
    let gcs = Gcs::start();
    round_trip("gcs", &json!({"token": "test", "endpoint": gcs.endpoint()}).to_string()).await;
}
