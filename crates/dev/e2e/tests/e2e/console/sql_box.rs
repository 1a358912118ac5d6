//! The SQL page, and signing in as a role.

use libc::SIGKILL;
use noetl_testkit::{Noetl, wait_until};
use serde_json::{Value, json};

use super::browser::{Browser, CONTROL, ENTER};
use crate::assert_has;

#[test]
fn runs_share_a_session_and_say_truly_what_happened() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    let browser = Browser::open(&noetl, server.http_port, "sql");
    browser.run_sql("CREATE TABLE t (n int); INSERT INTO t VALUES (7)");
    browser.wait_for("#relations", "public.t");
    browser.wait_for("#relations li", "n integer");

    browser.run_sql("SET TimeZone = 'Asia/Tokyo'");
    browser.run_sql("BEGIN");
    assert_has(&browser.run_sql("DELETE FROM t"), "DELETE 1");
    assert_has(&browser.text("#sql-transaction"), "open");
    assert_has(&browser.run_sql("SELECT 1 / 0"), "division by zero");
    assert_has(&browser.text("#sql-transaction"), "failed");
    browser.run_sql("ROLLBACK");
    assert_eq!(browser.text("#sql-transaction"), "");
    browser.run_sql("SELECT n, current_setting('TimeZone') FROM t");
    assert_eq!(browser.text("#sql-results td"), "7 Asia/Tokyo");

    browser.type_sql("INSERT INTO t VALUES (8)");
    browser.click("#sql-run", 2);
    browser.wait_for("#sql-results", "INSERT 0 1");
    browser.run_sql("SELECT count(*) FROM t");
    assert_eq!(browser.text("#sql-results td"), "2");

    browser.type_sql("SELECT 'not run yet'");
    browser.post("/refresh", json!({}));
    let draft = || browser.evaluate("document.getElementById('sql-text').value", "");
    wait_until("the draft", || draft() == "SELECT 'not run yet'");
    browser.click("#history [data-sql='DELETE FROM t']", 1);
    assert_eq!(draft(), "DELETE FROM t");

    browser.run_sql("BEGIN");
    browser.type_sql(
        "INSERT INTO t VALUES (9); SELECT sum(a % b) FROM generate_series(1, 999999) AS a, generate_series(1, 999999) AS b",
    );
    browser.press(&format!("{CONTROL}{ENTER}"));
    browser.wait_for("#sql-results", "Running…");
    server.processes[0].stop(SIGKILL);
    browser.wait_for("#sql-results .error", "the outcome is unknown");
    noetl.restart(&mut server);
    // Were this run in a new session, it would commit by itself.
    assert_has(&browser.run_sql("DELETE FROM t"), "the session has ended");
    browser.run_sql("SELECT count(*) FROM t");
    assert_eq!(browser.text("#sql-results td"), "2");
}

#[test]
fn wide_rows_scroll_and_a_mistake_is_marked_on_screen() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let browser = Browser::open(&noetl, server.http_port, "sql");
    let columns: Vec<_> = (1..12).map(|n| format!("'value number {n}' AS column_{n}")).collect();
    browser.run_sql(&format!("SELECT repeat('some words', 27) AS long, {}", columns.join(", ")));
    let size = |selector, side| {
        browser
            .evaluate(&format!("document.querySelector(arguments[0]).{side}"), selector)
            .as_u64()
            .unwrap()
    };
    assert!(
        size("#sql-results td", "clientWidth") > 400
            && size("#sql-results td", "clientHeight") < 150
    );
    assert!(
        size("#sql-results .scroll", "scrollWidth") > size("#sql-results .scroll", "clientWidth")
    );
    assert_eq!(size("html", "scrollWidth"), size("html", "clientWidth"));

    let rows = "SELECT '😀', generate_series(1, 200);\n".repeat(2) + &"\n".repeat(30);
    for (mistake, word) in [
        ("SELECT 1 AS a, nope FROM noetl.workers", "nope"),
        ("SELECT * FROM missing", "missing"),
        ("SELECT 1 FROM noetl.workers WHERE ORDER BY 1", "BY"),
        ("SELECT 1 / 0", "SELECT"),
    ] {
        browser.run_sql(&format!("{rows}{mistake}"));
        assert_eq!(browser.text("#sql-results mark"), word, "{mistake}");
        assert_has(&browser.text("#sql-results pre"), "Line 33: ");
        let selected =
            "(b => b.value.slice(b.selectionStart, b.selectionEnd))(document.activeElement)";
        assert_eq!(browser.evaluate(selected, ""), word);
        assert!(size("#sql-text", "scrollTop") > 0);
        let is_on_screen =
            "document.querySelector('mark').getBoundingClientRect().bottom < innerHeight";
        assert_eq!(browser.evaluate(is_on_screen, ""), true);
    }
}

#[test]
fn a_role_signs_in_and_has_only_its_own_privileges() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", "open-sesame");
    let server = noetl.serve();
    let browser = Browser::open(&noetl, server.http_port, "sql");
    browser.wait_for("dialog[open]", "Sign in");
    browser.press(&format!("open-sesame{ENTER}"));
    browser.wait_for("#account", "Sign out");
    browser.run_sql("CREATE TABLE open AS SELECT 1 AS n; CREATE TABLE shut AS SELECT 2 AS n");
    browser.run_sql("CREATE ROLE ana LOGIN PASSWORD 'sécret'; GRANT SELECT ON open TO ana");
    let stored = browser.evaluate("JSON.stringify([localStorage, sessionStorage])", "").to_string();
    assert!(stored.contains("CREATE TABLE") && !stored.contains("sécret"), "{stored}");

    browser.click("#account", 1);
    browser.wait_for("dialog[open]", "Sign in");
    browser.evaluate("document.getElementById('role').value = 'ana'", "");
    browser.press(&format!("wrong{ENTER}"));
    browser.wait_for("dialog[open] .error", "refused");
    browser.press(&format!("sécret{ENTER}"));
    browser.wait_for("#account", "Sign out ana");
    browser.wait_for("#connection", "Live");
    assert_eq!(browser.text("#history"), "Nothing yet.");
    browser.run_sql("SELECT current_user, n FROM open");
    assert_eq!(browser.text("#sql-results td"), "ana 1");
    assert_has(&browser.run_sql("TABLE shut"), "permission denied");
    assert_eq!(
        browser.evaluate("document.querySelector('header .admin').offsetParent", ""),
        Value::Null
    );
}

#[test]
fn a_session_runs_a_repeated_request_once_and_belongs_to_its_role() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let post = |login: &str, body: Value| {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.post(format!("http://127.0.0.1:{}/api/sql", server.http_port));
        let sent =
            async { request.bearer_auth(login).json(&body).send().await?.json::<Value>().await };
        runtime.block_on(sent).unwrap()
    };
    let setup = "CREATE TABLE t (n int); CREATE ROLE ana LOGIN PASSWORD 'a'";
    let session = post("", json!({"sql": setup, "session": "new"}))["session"].clone();
    let insert = json!({"sql": "INSERT INTO t VALUES (1)", "session": session, "number": 1});
    assert_eq!(post("", insert.clone())["results"][0]["tag"], "INSERT 0 1");
    assert_eq!(post("", insert)["error"]["sqlstate"], "08007");
    let count = json!({"sql": "SELECT count(*) FROM t", "session": session});
    assert_eq!(post("ana:a", count.clone())["error"]["sqlstate"], "08003");

    post("", json!({"sql": "BEGIN; DELETE FROM t", "session": session, "close": true}));
    assert_eq!(post("", count)["error"]["sqlstate"], "08003");
    assert_eq!(
        post("", json!({"sql": "SELECT count(*) FROM t"}))["results"][0]["rows"],
        json!([[1]])
    );
}
