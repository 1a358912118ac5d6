use std::time::{Duration, Instant, SystemTime};

use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;

use super::*;

struct Call {
    uri: String,
    headers: HeaderMap,
    body: String,
    at: Instant,
}

/// A server on loopback that gives these answers in turn, and then hangs.
struct Server {
    url: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Server {
    async fn start(answers: impl IntoIterator<Item = Response>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            calls: Arc::default(),
        };
        let answers = Arc::new(Mutex::new(Vec::from_iter(answers).into_iter()));
        let calls = server.calls.clone();
        let app =
            Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: String| {
                calls.lock().push(Call { uri: uri.to_string(), headers, body, at: Instant::now() });
                let answer = answers.lock().next();
                match answer {
                    Some(answer) => answer,
                    None => std::future::pending().await,
                }
            });
        tokio::spawn(axum::serve(listener, app).into_future());
        server
    }

    async fn pages(bodies: &[&'static str]) -> Self {
        Self::start(bodies.iter().map(|body| body.into_response())).await
    }

    fn tool(&self, rest: &str) -> String {
        format!("kind: http, url: '{}/x', {rest}", self.url)
    }

    fn uris(&self) -> String {
        self.calls.lock().iter().map(|call| call.uri.as_str()).collect::<Vec<_>>().join(" ")
    }

    fn headers(&self, name: &str) -> Vec<String> {
        let text =
            |call: &Call| call.headers.get(name).map_or("", |v| v.to_str().unwrap()).to_owned();
        self.calls.lock().iter().map(text).collect()
    }
}

fn answer(status: u16, header: (&'static str, &str), body: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [header], body.to_owned()).into_response()
}

fn status(status: u16, body: &str) -> Response {
    answer(status, ("server", "test"), body)
}

#[tokio::test]
async fn each_pagination_asks_for_the_right_pages() {
    let cases: [(&str, &[&str], &str); 5] = [
        (
            "rows: d, params: {n: 2}, paginate: {kind: page, while: p.more}",
            &[
                r#"{"d":[{"id":1},{"id":2}],"p":{"more":true}}"#,
                r#"{"d":[],"p":{"more":true}}"#,
                r#"{"d":[{"id":3}],"p":{"more":false}}"#,
            ],
            "/x?n=2&page=1 /x?n=2&page=2 /x?n=2&page=3",
        ),
        (
            "paginate: {kind: offset, param: skip}",
            &[r#"[{"id":1},{"id":2}]"#, r#"[{"id":3}]"#, "[]"],
            "/x?skip=0 /x?skip=2 /x?skip=3",
        ),
        (
            "rows: d, paginate: {kind: cursor, next: c}",
            &[r#"{"d":[{"id":1},{"id":2}],"c":"a&b"}"#, r#"{"d":[{"id":3}]}"#],
            "/x /x?cursor=a%26b",
        ),
        (
            "rows: d, params: {n: 2}, paginate: {kind: link, next: c}",
            &[r#"{"d":[{"id":1},{"id":2}],"c":"y?p=2"}"#, r#"{"d":[{"id":3}],"c":null}"#],
            "/x?n=2 /y?p=2",
        ),
        // A cursor that stands still.
        (
            "rows: d, paginate: {kind: cursor, next: c}",
            &[r#"{"d":[{"id":1},{"id":2},{"id":3}],"c":"p2"}"#, r#"{"d":[],"c":"p2"}"#],
            "/x /x?cursor=p2",
        ),
    ];
    for (tool, pages, uris) in cases {
        let server = Server::pages(pages).await;
        let reader = Site::new().source(&server.tool(tool));
        let columns = reader.source.discover(&Variables::default()).await.unwrap();
        assert_eq!(columns, vec![Column::new("id", "bigint")].into());
        assert_eq!((reader.ids().await.as_str(), server.uris().as_str()), ("(1)(2)(3)", uris));
    }
}

#[tokio::test]
async fn a_read_resumes_at_its_next_page() {
    let server =
        Server::pages(&[r#"[{"id":1}]"#, r#"[{"id":2}]"#, "[]", r#"[{"id":2}]"#, "[]"]).await;
    let reader = Site::new().source(&server.tool("paginate: {kind: page}"));
    let resume = reader.pieces("id", None).await.unwrap().remove(0).1;
    assert_eq!(reader.ids_after(Some(resume)).await, "(2)");
    assert!(server.uris().ends_with("page=3 /x?page=2 /x?page=3"));
}

#[tokio::test]
async fn a_page_that_would_lose_rows_or_never_end_is_an_error() {
    let cursor = "rows: d, paginate: {kind: cursor, next: next_cursor}";
    let cases: [(&str, &[&str], &str); 6] = [
        ("rows: data", &[r#"{"error": 1}"#], "no `data`, which `rows` names; there it has `error`"),
        ("rows: d, paginate: {kind: page, while: more}", &[r#"{"d": []}"#], "no `more`"),
        ("", &["<html>"], "it is not JSON"),
        ("paginate: {kind: page}", &["[1]", "[1]"], "does the API take `page`?"),
        (cursor, &[r#"{"d": [], "nextCursor": "a"}"#], "no `next_cursor`"),
        (
            cursor,
            &[
                r#"{"d":[],"next_cursor":1}"#,
                r#"{"d":[],"next_cursor":2}"#,
                r#"{"d":[],"next_cursor":1}"#,
            ],
            "an earlier page",
        ),
    ];
    for (tool, pages, expected) in cases {
        assert_has(
            &Site::new().source(&Server::pages(pages).await.tool(tool)).ids().await,
            expected,
        );
    }
}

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
async fn used_up_retries_leave_an_error_that_may_pass() {
    let server = Server::start([]).await;
    let tool = server.tool("timeout: 50ms, retry: {attempts: 2, delay: 1ms}");
    let error = Site::new().source(&tool).ids().await;
    assert!(
        error.starts_with("Unavailable") && error.ends_with("2 attempts: timed out after 50ms"),
        "{error}"
    );
}

#[tokio::test]
async fn reads_share_the_rate() {
    let server = Server::pages(&["[]"; 4]).await;
    let (reader, start) = (Site::new().source(&server.tool("rate: 10/s")), Instant::now());
    futures::future::join_all([(); 4].map(|()| reader.ids())).await;
    assert!(server.calls.lock()[3].at - start >= Duration::from_millis(300));
}

#[tokio::test]
async fn credentials_reach_their_own_server_and_no_other_place() {
    for (credential, name, value) in [
        ("hunter2", "authorization", "Bearer hunter2"),
        (r#"{"username": "u", "password": "hunter2"}"#, "authorization", "Basic dTpodW50ZXIy"),
        (r#"{"header": "X-Key", "value": "hunter2"}"#, "x-key", "hunter2"),
    ] {
        let site = Site::new();
        site.put("api", credential);
        let other = Server::start([status(200, "[]"), status(401, "no hunter2")]).await;
        let link = format!("</p>; rel=prev, <{}/z>; rel=\"next\"", other.url);
        let home = Server::start([
            answer(302, ("location", "/y"), ""),
            answer(200, ("link", &link), r#"[{"id":1}]"#),
            answer(307, ("location", &other.url), ""),
        ])
        .await;
        let reader = site.source(&home.tool("auth: api, paginate: {kind: link}"));
        assert_eq!(reader.ids().await, "(1)");
        assert!(reader.ids().await.ends_with("401 Unauthorized: no ***"));
        assert_eq!(
            (home.headers(name), other.headers(name)),
            (vec![value.into(); 3], vec![String::new(); 2])
        );

        site.put("api", r#"{"token": "hunter2", "hosts": ["localhost"]}"#);
        assert_has(&reader.ids().await, "does not list `127.0.0.1`");
    }
}

#[tokio::test]
async fn a_sink_repeats_a_list_with_the_same_key_and_names_a_refused_row() {
    let server = Server::start([200, 503, 200, 422].map(|code| status(code, ""))).await;
    let tool = server.tool("batch_size: 2, retry: {attempts: 1}");
    let mut sink = Site::new().sink(&tool, Mode::Upsert, "a").await.unwrap();
    let in_one_batch = stream::iter([Ok(changes(&[1, 2, -3]))]).boxed();
    assert!(deliver(&mut sink, 7, in_one_batch).await.unwrap_err().is_transient());
    deliver(&mut sink, 7, rows(&[1, 2, -3])).await.unwrap();
    let refusal = deliver(&mut sink, 8, rows(&[4])).await.unwrap_err();
    assert!(!refusal.is_transient() && refusal.message().starts_with("row (4, x): POST"));
    assert_eq!(server.headers("idempotency-key"), ["sink-7-0", "sink-7-1", "sink-7-1", "sink-8-0"]);
    let last = r#"[{"id":3,"name":"x","_op":"delete","_epoch":7}]"#;
    assert!(server.calls.lock()[1..3].iter().all(|call| call.body == last));
}

#[tokio::test]
async fn a_plain_post_is_not_repeated_when_it_may_have_been_carried_out() {
    let server =
        Server::start([status(429, ""), status(201, r#"{"ok":1}"#), status(500, "")]).await;
    let tool = tool_of(&builtin().plain_steps, &server.tool("body: {a: 1}"));
    let site = Site::new();
    let result = tool.run(&site.environment).await;
    assert_eq!(result, Ok(json!({"status": 201, "data": {"ok": 1}})));
    assert_has(tool.run(&site.environment).await.unwrap_err().message(), "answered 500");
    assert_eq!(server.headers("content-type"), ["application/json"; 3]);
}
