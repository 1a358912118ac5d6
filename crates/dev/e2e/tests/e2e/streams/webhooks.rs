//! Webhooks, on one process and on a cluster.

use noetl_testkit::{Noetl, free_port, http_status, wait_until};
use ring::hmac;

use super::{DEPLOY, deploy, into_table};
use crate::{assert_has, serving::Sql};

const TOKEN: (&str, &str) = ("Authorization", "Bearer sesame");
const TABLE: &str = "schema: {id: int}";

/// The status, or 0 if nothing answered, and the body.
pub(super) fn post(port: u16, path: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client =
            reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap();
        let request =
            client.post(format!("http://127.0.0.1:{port}/api/ingest/{path}")).body(body.to_owned());
        match headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .await
        {
            Ok(answer) => (answer.status().as_u16(), answer.text().await.unwrap_or_default()),
            Err(error) => (0, error.to_string()),
        }
    })
}

/// Sends it until it is taken, as a sender does.
pub(super) fn deliver(port: u16, path: &str, headers: &[(&str, &str)], body: &str) {
    wait_until("the webhook", || {
        let (status, answer) = post(port, path, headers, body);
        assert!([0, 200, 404, 503].contains(&status), "{status} {answer}");
        status == 200
    });
}

fn setup(options: &str, table: &str) -> Noetl {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_CREDENTIAL_HOOK", "sesame");
    noetl.write("p.yaml", into_table(&format!("{{kind: webhook, auth: hook, {options}}}"), table));
    noetl
}

#[test]
fn an_answered_request_survives_a_crash_and_its_repeat_is_dropped() {
    let mut noetl = setup("rows: data.items, dedup: X-Delivery", TABLE);
    let (mut server, _) = deploy(&mut noetl);
    let (port, body) = (server.http_port, r#"{"data": {"items": [{"id": 1}, {"id": 2}]}}"#);
    deliver(port, "p/s", &[TOKEN, ("X-Delivery", "a")], body);
    noetl.restart(&mut server);
    let mut sql = Sql::connect(&server.url());
    assert_eq!(sql.run("SELECT count(*) FROM p.t"), "2");
    ["a", "b", "b"].iter().for_each(|id| deliver(port, "p/s", &[TOKEN, ("X-Delivery", id)], body));
    assert_eq!(sql.run("FLUSH; SELECT count(*) FROM p.t"), "4");
}

#[test]
fn a_bad_request_is_told_why_and_stops_nothing() {
    let mut noetl = setup("dedup: id, max_bytes: 100, rate: 4/h", TABLE);
    let (server, mut sql) = deploy(&mut noetl);
    deliver(server.http_port, "p/s", &[TOKEN], r#"[{"id": 1}, {"id": 1}, {"id": 2}]"#);
    let large = format!(r#"{{"id": 1{}}}"#, " ".repeat(100));
    for (path, token, body, status, words) in [
        ("p/t", TOKEN.1, "{}", 404, "no such webhook"),
        ("p/s", "Bearer sesam", "{}", 401, "no valid token"),
        ("p/s", TOKEN.1, "{", 400, "not JSON"),
        ("p/s", TOKEN.1, "{}", 400, "`id` is neither"),
        ("p/s", TOKEN.1, &large, 413, "max_bytes"),
        ("p/s", TOKEN.1, r#"[{"id": 7}, {"id": "x"}]"#, 422, "column `id`"),
        ("p/s", TOKEN.1, r#"[{"id": 2}, {"id": 3}]"#, 200, "durable"),
        ("p/s", TOKEN.1, "[]", 200, "durable"),
        ("p/s", TOKEN.1, r#"{"id": 4}"#, 429, "`rate`"),
    ] {
        let answer = post(server.http_port, path, &[(TOKEN.0, token)], body);
        assert_eq!(answer.0, status, "{body}: {}", answer.1);
        assert_has(&answer.1, words);
    }
    assert_eq!(sql.run("FLUSH; SELECT id FROM p.t ORDER BY 1"), "1; 2; 3");
}

#[test]
fn any_worker_takes_a_signed_request_with_no_api_token() {
    let mut noetl = setup("", "schema: {id: int, _headers: jsonb}");
    noetl.set("NOETL_CREDENTIAL_HOOK", r#"{"secret": "sesame", "header": "X-Signature"}"#);
    let mut server = noetl.set("NOETL_API_TOKEN", "admin-admin-admin").cluster(1);
    let other = free_port();
    let [grpc, http, pg] =
        [free_port(), other, free_port()].map(|port| format!("127.0.0.1:{port}"));
    let arguments =
        ["--meta", &server.address, "--listen", &grpc, "--http-listen", &http, "--pg-listen", &pg];
    server.processes.push(noetl.start("noetl-worker", &arguments));
    wait_until("the worker", || http_status(other, "/readyz") == Some(200));
    noetl.set("NOETL_SERVER", &server.address).cli(DEPLOY);

    let body = r#"{"id": 1}"#;
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"sesame"), body.as_bytes());
    let headers = [
        ("X-Signature", &format!("sha256={}", hex::encode(signature))[..]),
        ("X-Event", "push"),
        TOKEN,
    ];
    for port in [server.http_port, other] {
        deliver(port, "p/s", &headers, body);
        assert_eq!(post(port, "p/s", &headers, r#"{"id": 2}"#).0, 401);
    }
    let query = "SELECT id, _headers ->> 'x-event', _headers ->> 'authorization', _headers ->> 'x-signature' FROM p.t";
    assert_eq!(noetl.sql(query), ["1,push,,", "1,push,,"]);
}

#[test]
fn sql_makes_a_webhook() {
    let noetl = setup("", TABLE);
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text) WITH (connector = 'webhook', auth = 'hook')",
    );
    deliver(
        server.http_port,
        "public/t",
        &[TOKEN],
        r#"[{"id": 1, "v": "a"}, {"id": 1, "v": "b"}]"#,
    );
    assert_eq!(sql.run("FLUSH; SELECT * FROM t"), "1|b");
}
