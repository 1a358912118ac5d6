use super::*;

const ROW: &str = r#"[{"id":1}]"#;

fn site_with(issuer: &Server, mut grant: serde_json::Value) -> Site {
    let site = Site::new();
    (grant["token_url"], grant["client_id"]) = (json!(issuer.url), json!("app"));
    site.put("api", &json!({"oauth2": grant}).to_string());
    site
}

#[tokio::test]
async fn a_token_serves_every_step_until_it_expires_or_is_refused() {
    let issuer = Server::pages(&[
        r#"{"access_token":"brief","expires_in":0}"#,
        r#"{"access_token":"first","expires_in":"3600"}"#,
        r#"{"access_token":"second"}"#,
        r#"{"access_token":"third"}"#,
    ])
    .await;
    let codes = [200, 200, 200, 401, 200, 401, 401];
    let api = Server::start(codes.map(|code| status(code, ROW))).await;
    let site = site_with(&issuer, json!({"client_secret": "hunter2", "scope": ["a", "b"]}));
    for _ in 0..4 {
        assert_eq!(site.source(&api.tool("auth: api")).ids().await, "(1)");
    }
    assert_has(&site.source(&api.tool("auth: api")).ids().await, "401 Unauthorized");
    assert_eq!(
        api.headers("authorization").concat().replace("Bearer", ""),
        " brief first first first second second third"
    );
    assert_eq!(issuer.headers("authorization"), ["Basic YXBwOmh1bnRlcjI="; 4]);
    assert_eq!(issuer.calls.lock()[0].body, "grant_type=client_credentials&scope=a+b");
}

#[tokio::test]
async fn a_rotated_refresh_token_is_used_once_by_all_readers_together() {
    let issuer = Server::start([
        status(200, r#"{"access_token":"first","refresh_token":"rotated"}"#),
        status(400, r#"{"error":"invalid_grant","error_description":"rotated is revoked"}"#),
    ])
    .await;
    let api = Server::start([200, 200, 200, 401].map(|code| status(code, ROW))).await;
    let site = site_with(&issuer, json!({"refresh_token": "original"}));
    let read = async || site.source(&api.tool("auth: api")).ids().await;
    assert_eq!(futures::future::join_all([read(), read(), read()]).await, ["(1)"; 3]);
    assert_has(&read().await, "*** is revoked\"}; give the credential a new `refresh_token`");
    let form = |token| format!("grant_type=refresh_token&refresh_token={token}&client_id=app");
    assert_eq!(issuer.bodies(), [form("original"), form("rotated")].join(" "));
}

#[tokio::test]
async fn a_token_that_the_api_echoes_reaches_no_row_and_no_offset() {
    let token = "an-access-token-of-usual-length";
    let issued = status(200, &json!({"access_token": token}).to_string());
    let issuer = Server::start([status(401, r#"{"error":"invalid_client"}"#), issued]).await;
    let echo = json!({"d": [{"id": token}], "next": format!("/y?access_token={token}")});
    let api = Server::start([status(200, &echo.to_string()), status(200, r#"{"d":[]}"#)]).await;
    let site = site_with(&issuer, json!({"client_secret": "hunter2"}));
    let reader = site.source(&api.tool("auth: api, rows: d, paginate: {kind: link, next: next}"));
    let pieces = format!("{:?}", reader.pieces("id", None).await.unwrap());
    assert!(pieces.contains("(NOETL_ACCESS_TOKEN)") && !pieces.contains(token), "{pieces}");
    assert_eq!(api.uris(), format!("/x /y?access_token={token}"));
    // This issuer takes the secret only in the form.
    assert!(issuer.bodies().ends_with("client_id=app&client_secret=hunter2"));
}
