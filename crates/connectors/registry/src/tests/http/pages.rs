use axum::http::HeaderValue;

use super::*;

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
        (
            "rows: data",
            &[r#"{"items": []}"#],
            "no `data`, which `rows` names; there it has `items`",
        ),
        ("rows: d, paginate: {kind: page, while: more}", &[r#"{"d": []}"#], "no `more`"),
        ("", &["<html>"], "it is not JSON"),
        ("paginate: {kind: page}", &["[1]", "[1]"], "does the API take `page` in its query?"),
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
async fn no_content_ends_a_read_unless_more_was_promised() {
    for (paginate, expected) in
        [("kind: page", "(1)"), ("kind: page, while: more", "promises more")]
    {
        let server =
            Server::start([status(200, r#"{"d":[{"id":1}],"more":true}"#), status(204, "")]).await;
        let tool = server.tool(&format!("rows: d, paginate: {{{paginate}}}"));
        assert_has(&Site::new().source(&tool).ids().await, expected);
    }
}

#[tokio::test]
async fn a_cursor_is_found_and_sent_wherever_the_api_has_it() {
    let cases: [(&str, &[&str], &str, &str); 7] = [
        (
            "rows: d, paginate: {kind: cursor, param: after, last: id, while: more}",
            &[r#"{"d":[{"id":1},{"id":2}],"more":true}"#, r#"{"d":[{"id":3}],"more":false}"#],
            "/x /x?after=2",
            "",
        ),
        (
            "rows: d, body: {v: {n: 2}}, paginate: {kind: cursor, in: body, param: v.at, next: c}",
            &[r#"{"d":[{"id":1},{"id":2}],"c":"a\"b"}"#, r#"{"d":[{"id":3}],"c":null}"#],
            "/x /x",
            r#"{"v":{"n":2}} {"v":{"n":2,"at":"a\"b"}}"#,
        ),
        // A cursor that is no string goes back as it came.
        (
            "rows: d, body: {}, paginate: {kind: cursor, in: body, param: from, next: key}",
            &[r#"{"d":[{"id":1},{"id":2}],"key":{"id":2}}"#, r#"{"d":[{"id":3}]}"#],
            "/x /x",
            r#"{} {"from":{"id":2}}"#,
        ),
        // A scroll id never changes.
        (
            "rows: d, paginate: {kind: cursor, next: c}",
            &[
                r#"{"d":[{"id":1}],"c":"s"}"#,
                r#"{"d":[{"id":2}],"c":"s"}"#,
                r#"{"d":[{"id":3}],"c":"s"}"#,
                r#"{"d":[],"c":"s"}"#,
            ],
            "/x /x?cursor=s /x?cursor=s /x?cursor=s",
            "",
        ),
        (
            "rows: d, paginate: {kind: link, next: '@odata.nextLink'}",
            &[r#"{"d":[{"id":1},{"id":2}],"@odata.nextLink":"y"}"#, r#"{"d":[{"id":3}]}"#],
            "/x /y",
            "",
        ),
        (
            "rows: [a.b, d], paginate: {kind: link, next: [a.b, c]}",
            &[r#"{"a.b":{"d":[{"id":1},{"id":2}],"c":"y"}}"#, r#"{"a.b":{"d":[{"id":3}]}}"#],
            "/x /y",
            "",
        ),
        (
            "rows: '$.e[*].node', paginate: {kind: cursor, next: '$.e[-1].c'}",
            &[
                r#"{"e":[{"node":{"id":1},"c":"a"},{"node":{"id":2},"c":"b"}]}"#,
                r#"{"e":[{"node":{"id":3},"c":"c"}]}"#,
                r#"{"e":[]}"#,
            ],
            "/x /x?cursor=b /x?cursor=c",
            "",
        ),
    ];
    for (tool, pages, uris, bodies) in cases {
        let server = Server::pages(pages).await;
        assert_eq!(Site::new().source(&server.tool(tool)).ids().await, "(1)(2)(3)", "{tool}");
        assert_eq!((server.uris().as_str(), server.bodies().trim()), (uris, bodies));
    }

    let first = answer(200, ("x-next", "b"), r#"[{"id":1}]"#);
    let server = Server::start([first, status(200, r#"[{"id":2}]"#)]).await;
    let tool = server.tool("paginate: {kind: cursor, in: header, param: X-From, next: X-Next}");
    assert_eq!(Site::new().source(&tool).ids().await, "(1)(2)");
    assert_eq!(server.headers("x-from"), ["", "b"]);
}

#[tokio::test]
async fn an_answer_that_only_looks_like_the_end_fails_the_read() {
    let first = r#"{"d":[{"id":1}],"c":"a"}"#;
    let cursor = "rows: d, paginate: {kind: cursor, next: c}, retry: {attempts: 1}";
    for (code, second, expected) in [
        (200, r#"{"ok":false,"error":"invalid_cursor"}"#, "reports an error: \"invalid_cursor\""),
        (200, r#"{"d":null,"errors":[{"message":"timeout"}]}"#, "timeout"),
        (200, r#"{"d":[{"id":2}],"errors":[{"message":"partial"}]}"#, "partial"),
        (200, r#"{"d":[],"error":{"code":7}}"#, "reports an error"),
        (200, r#"{"d":null,"fault":"busy"}"#, "nothing shows that this is the last page"),
        (200, first, "the same as an earlier page"),
        (200, r#"{"d":[{"id":2}],"c":"#, "page 2"),
        (202, r#"{"d":[]}"#, "not ready"),
    ] {
        let server = Server::start([status(200, first), status(code, second)]).await;
        assert_has(&Site::new().source(&server.tool(cursor)).ids().await, expected);
    }
    let promised = "rows: d, paginate: {kind: cursor, next: c, while: more}";
    let cases: [(&str, &[&str], &str); 4] = [
        ("rows: d, error: s.why", &[r#"{"d":[],"s":{"why":"quota"}}"#], "error: \"quota\""),
        ("", &[r#"{"error":"no such list"}"#], "no such list"),
        (promised, &[r#"{"d":[{"id":1}],"c":null,"more":true}"#], "names no next one"),
        ("paginate: {kind: page}", &[r#"[{"id":1}]"#, r#"{"note":"slow"}"#], "were lists"),
    ];
    for (tool, pages, expected) in cases {
        let server = Server::pages(pages).await;
        assert_has(&Site::new().source(&server.tool(tool)).ids().await, expected);
    }

    // A row may be about an error.
    let server = Server::pages(&[r#"{"id":1,"error":"disk full"}"#]).await;
    assert_eq!(Site::new().source(&server.tool("")).ids().await, "(1)");
}

#[tokio::test]
async fn a_scroll_fails_when_an_answer_may_have_been_lost() {
    let page = |id| status(200, &format!(r#"{{"d":[{{"id":{id}}}],"c":"s"}}"#));
    let server = Server::start([page(1), status(502, ""), page(3)]).await;
    let tool = server.tool("rows: d, paginate: {kind: cursor, next: c}, retry: {delay: 1ms}");
    assert_has(&Site::new().source(&tool).ids().await, "may have moved past a page");
}

#[tokio::test]
async fn a_link_header_is_followed_however_it_is_spelled_or_else_fails_the_read() {
    let cases: [(&[u8], &str); 6] = [
        (b"</y?a=1,2>; rel=next", "/x /y?a=1,2"),
        (br#"</p>; title="a, <b>; rel=next"; rel="prev", </y>; REL="last NEXT""#, "/x /y"),
        (b"</y>; title=\"caf\xe9\"; rel=\"next\"", "/x /y"),
        ("</é>; rel=\"next\"".as_bytes(), "/x /%C3%A9"),
        (b"</p>; rel=\"next-archive\"", "/x"),
        (b"/y; rel=next", "cannot be read"),
    ];
    for (link, expected) in cases {
        let first = ([("link", HeaderValue::from_bytes(link).unwrap())], r#"[{"id":1}]"#);
        let server = Server::start([first.into_response(), status(200, "[]")]).await;
        let read = Site::new().source(&server.tool("paginate: {kind: link}")).ids().await;
        match expected.starts_with('/') {
            true => assert_eq!((read.as_str(), server.uris().as_str()), ("(1)", expected)),
            false => assert_has(&read, expected),
        }
    }
}
