mod buckets;
mod limits;
mod oauth;
mod pages;
mod sink;

use std::time::Instant;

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

    fn bodies(&self) -> String {
        self.calls.lock().iter().map(|call| call.body.as_str()).collect::<Vec<_>>().join(" ")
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
