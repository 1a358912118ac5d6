//! Answers of S3 and GCS that their stand-ins never give.

use super::*;

fn site_with(server: &Server) -> Site {
    let site = Site::new();
    let s3 = json!({"access_key_id": "a", "secret_access_key": "s", "endpoint": server.url});
    site.put("s3", &s3.to_string());
    site.put("gcs", &json!({"token": "t", "endpoint": server.url}).to_string());
    site
}

#[tokio::test]
async fn a_put_that_meets_a_conflict_is_not_taken_for_done() {
    let conflict = || status(409, "<Error><Code>ConditionalRequestConflict</Code></Error>");
    let stored = answer(200, ("etag", "\"e\""), "");
    let server = Server::start([conflict(), status(404, ""), conflict(), stored]).await;
    let site = site_with(&server);
    let mut sink = site.sink("kind: s3, auth: s3, bucket: b, prefix: log", Mode::Append, "a").await;
    let sink = sink.as_mut().unwrap();
    assert!(deliver(sink, 1, rows(&[1])).await.unwrap_err().is_transient());
    deliver(sink, 1, rows(&[1])).await.unwrap();
    assert_has(&server.calls.lock()[3].body, r#"{"id":1,"#);
}

#[tokio::test]
async fn only_the_prefix_is_listed_and_gcs_is_told_not_to_unzip() {
    for (kind, encoding) in [("s3", ""), ("gcs", "gzip")] {
        let server = Server::pages(&["<ListBucketResult></ListBucketResult>"]).await;
        let tool = format!("kind: {kind}, auth: {kind}, bucket: b, prefix: exports/2024-");
        assert_eq!(site_with(&server).source(&tool).ids().await, "");
        assert_has(&server.uris(), "prefix=exports%2F2024-");
        assert_eq!(server.headers("accept-encoding"), [encoding]);
    }
}
