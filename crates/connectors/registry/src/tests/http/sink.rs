use super::*;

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

async fn send(tool: &str, answers: Vec<Response>) -> (Result<()>, usize) {
    let server = Server::start(answers).await;
    let tool = server.tool(&format!("retry: {{delay: 1ms}}, {tool}"));
    let mut sink = Site::new().sink(&tool, Mode::Append, "a").await.unwrap();
    let result = deliver(&mut sink, 1, rows(&[1, 2])).await;
    (result, server.calls.lock().len())
}

#[tokio::test]
async fn rows_count_as_delivered_only_if_the_target_took_them() {
    let see_other = || answer(303, ("location", "/next"), "");
    let login = answer(200, ("content-type", "text/html"), "<form>");
    for (tool, answers, expected) in [
        ("", vec![see_other(), login], "is that a login page?"),
        ("", vec![answer(302, ("location", "/next"), "")], "answered 302"),
        ("", vec![status(207, "[]")], "may have refused some rows"),
        ("", vec![status(200, r#"{"errors":true,"items":[]}"#)], "reports an error"),
        ("", vec![status(200, r#"{"ok":false,"error":"too_long"}"#)], "too_long"),
        ("", vec![status(409, "duplicate id")], "duplicate id"),
        ("error: failed", vec![status(200, r#"{"failed":[2]}"#)], "reports an error: [2]"),
    ] {
        assert_has(send(tool, answers).await.0.unwrap_err().message(), expected);
    }
    for (tool, answers) in [
        ("", vec![see_other(), status(200, r#"{"job":7}"#)]),
        ("", vec![status(409, "a request with this key is outstanding"), status(201, "")]),
        ("error: failed", vec![status(207, r#"{"failed":[]}"#)]),
    ] {
        let count = answers.len();
        assert_eq!(send(tool, answers).await, (Ok(()), count));
    }
}
