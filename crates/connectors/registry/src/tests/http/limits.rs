use std::time::{Duration, SystemTime};

use super::*;

#[tokio::test]
async fn a_rate_limit_is_waited_out_and_every_row_arrives_once() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(5));
    let five_seconds_at_most = Instant::now();
    let server = Server::start([
        status(200, r#"[{"id":1}]"#),
        answer(429, ("retry-after", "3"), ""),
        status(200, r#"[{"id":2}]"#),
        answer(503, ("retry-after", &date), ""),
        status(500, ""),
        status(200, "[]"),
    ])
    .await;
    let reader = Site::new().source(&server.tool("paginate: {kind: page}, retry: {delay: 1ms}"));
    assert_eq!(reader.ids().await, "(1)(2)");
    assert_eq!(server.uris(), "/x?page=1 /x?page=2 /x?page=2 /x?page=3 /x?page=3 /x?page=3");
    let calls = server.calls.lock();
    assert!(calls[2].at - calls[1].at >= Duration::from_secs(3));
    assert!(calls[4].at - five_seconds_at_most >= Duration::from_millis(3900));
}

#[tokio::test]
async fn reads_share_the_rate() {
    let server = Server::pages(&["[]"; 4]).await;
    let (reader, start) = (Site::new().source(&server.tool("rate: 10/s")), Instant::now());
    futures::future::join_all([(); 4].map(|()| reader.ids())).await;
    assert!(server.calls.lock()[3].at - start >= Duration::from_millis(300));
}

fn limited(code: u16, headers: &[(&'static str, &str)], body: &str) -> Response {
    let mut response = status(code, body);
    for (name, value) in headers {
        response.headers_mut().insert(*name, value.parse().unwrap());
    }
    response
}

#[tokio::test]
async fn each_way_to_ask_for_a_wait_is_obeyed() {
    let reset = [
        ("x-ratelimit-remaining", "0"),
        ("x-ratelimit-reset", "1767225601"),
        ("date", "Thu, 01 Jan 2026 00:00:00 GMT"),
    ];
    let refusals = [
        limited(403, &reset, ""),
        limited(403, &[("retry-after", "1")], "secondary limit"),
        limited(429, &[("ratelimit", "\"default\";r=0;t=1")], ""),
        limited(429, &[("x-ratelimit-reset-after", "1.0")], ""),
        limited(429, &[("retry-after-ms", "1000")], ""),
        limited(202, &[("retry-after", "1")], ""),
    ];
    let reads = refusals.map(async |refusal| {
        let server = Server::start([refusal, status(200, r#"[{"id":1}]"#)]).await;
        assert_eq!(Site::new().source(&server.tool("retry: {delay: 1ms}")).ids().await, "(1)");
        let calls = server.calls.lock();
        assert!(calls[1].at - calls[0].at >= Duration::from_secs(1));
    });
    futures::future::join_all(reads).await;

    let server = Server::start([
        status(200, r#"{"errors":[{"type":"RATE_LIMITED"}]}"#),
        status(403, r#"[{"errorCode":"REQUEST_LIMIT_EXCEEDED"}]"#),
        status(403, "not yours"),
    ])
    .await;
    let error = Site::new().source(&server.tool("rows: d, retry: {delay: 1ms}")).ids().await;
    assert_has(&error, "after 3 attempts: the server answered 403 Forbidden: not yours");
}

#[tokio::test]
async fn a_quota_that_one_step_has_used_up_holds_back_another() {
    let used_up = [("ratelimit-remaining", "0"), ("ratelimit-reset", "1")];
    let server = Server::start([limited(200, &used_up, "[]"), status(200, "[]")]).await;
    let mut site = Site::new();
    for step in ["one", "other"] {
        site.environment.step = step.to_owned();
        assert_eq!(site.source(&server.tool("")).ids().await, "");
    }
    let calls = server.calls.lock();
    assert!(calls[1].at - calls[0].at >= Duration::from_millis(999));
}
