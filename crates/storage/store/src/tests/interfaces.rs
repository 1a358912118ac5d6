//! The gRPC service and the HTTP routes.

use noetl_pb::{PutResultRequest, ResultOptions, ResultRequest, results_client::ResultsClient};
use reqwest::Method;
use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn grpc_streams_both_ways_and_refuses_a_short_stream() {
    let (site, payload) = (Site::new(), bytes(1, 5 * MB));
    let store = site.serving_worker("w").await;
    let mut client = ResultsClient::new(site.registry.worker("w").await.unwrap().channel);
    let messages = |bytes| {
        let options =
            ResultOptions { execution: "1".into(), name: "n".into(), bytes, ..Default::default() };
        let parts = [(Some(options), payload.slice(..7)), (None, payload.slice(7..))];
        futures::stream::iter(parts.map(|(options, data)| PutResultRequest { options, data }))
    };
    assert!(client.put(messages(Some(6 * MB))).await.is_err());
    assert!(store.stats().await.unwrap().tiers.is_empty());

    let stored = client.put(messages(None)).await.unwrap().into_inner();
    assert_eq!((&*stored.tier, &*stored.scope, stored.bytes), ("disk", "execution", 5 * MB));
    let chunks = client.get(ResultRequest { r#ref: stored.json }).await.unwrap().into_inner();
    let chunks: Vec<_> = chunks.map_ok(|chunk| chunk.data).try_collect().await.unwrap();
    assert!(chunks.concat() == payload && chunks.iter().all(|chunk| chunk.len() as u64 <= MB));
}

#[tokio::test]
async fn the_http_routes_follow_a_result_from_put_to_clean_up() {
    let site = Site::new();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}/api/result", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, site.worker("w").http_routes()).into_future());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = async |method, path: &str, body: Value| {
        let answer =
            client.request(method, format!("{base}/{path}")).json(&body).send().await.unwrap();
        (answer.status().as_u16(), answer.json::<Value>().await.unwrap())
    };
    let get = async |path: &str| call(Method::GET, path, Value::Null).await;
    let delete = async |path| call(Method::DELETE, path, Value::Null).await.1["deleted"].clone();

    let (_, first) =
        call(Method::PUT, "7", json!({"name": "a", "data": {"n": 1}, "ttl": "1h"})).await;
    assert_eq!(
        [&first["store"], &first["scope"], &first["bytes"]],
        [&json!("kv"), &json!("execution"), &json!(7)]
    );
    assert!(first["expires_at"].is_string());
    call(Method::PUT, "7", json!({"name": "a", "data": null, "scope": "step"})).await;
    let resolve = format!("resolve?ref={}", first["ref"].as_str().unwrap());
    assert_eq!(get(&resolve).await, (200, json!({"n": 1})));
    assert_eq!(get("7/a").await, (200, Value::Null));
    assert_eq!(get("7/list").await.1["count"], 2);
    assert_eq!(get("stats").await.1["tiers"]["memory"], json!({"results": 1, "bytes": 4}));
    assert_eq!([delete("7/step/a").await, delete("7").await], [1, 1]);

    for (path, status) in
        [(&*resolve, 404), ("7/a", 404), ("resolve", 400), ("resolve?ref=nats-obj://b/k", 410)]
    {
        assert_eq!(get(path).await.0, status, "{path}");
    }
    for (body, status) in [
        (json!({"name": "a"}), 400),
        (json!({"name": "a", "data": 1, "ttl": "soon"}), 400),
        (json!({"name": "a", "data": "x".repeat(MB as usize), "store": "kv"}), 413),
    ] {
        let (found, answer) = call(Method::PUT, "7", body).await;
        assert!(found == status && answer["detail"].is_string(), "{found} {answer}");
    }
}
