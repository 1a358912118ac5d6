//! Sources and targets that are down, refuse a password, or go silent.

use std::fs;

use noetl_testkit::{Network, Trouble, wait_until};

use super::*;
use crate::connectors::api::Api;

const STATES: &str =
    "SELECT step, state FROM noetl.steps WHERE kind IN ('source', 'sink') ORDER BY 1";

#[test]
fn a_polled_source_that_is_down_holds_up_no_other_and_comes_back() {
    let api = Api::start(&[("/a", r#"[{"n": 1}]"#), ("/b", r#"[{"n": 1}]"#)]);
    let steps = "
- {step: a, kind: source, poll: 50ms, tool: {kind: http, url: API/a, retry: {attempts: 1}}}
- {step: b, kind: source, poll: 50ms, tool: {kind: http, url: API/b}}
- {step: ta, kind: table, upstream: a}
- {step: tb, kind: table, upstream: b}
- {step: out, kind: sink, upstream: tb, mode: upsert, tool: {kind: file, path: b.csv}}
";
    let mut noetl = folder(&steps.replace("API", &api.url), None);
    let server = follow(&mut noetl);
    wait_for_rows(&noetl, "SELECT * FROM p.ta", "1");
    let generation = rows(&noetl, "SELECT max(generation) FROM noetl.actors");
    let file = || fs::read_to_string(noetl.dir().join("b.csv")).unwrap_or_default();

    for (status, state, n) in [(503, "retrying", 2), (404, "failed", 3)] {
        api.answer("/a", status, "away");
        wait_for_rows(&noetl, STATES, &format!("a,{state} b,running out,running"));
        api.answer("/b", 200, &format!(r#"[{{"n": {n}}}]"#));
        wait_for(&format!("n\n{n}\n"), file);
        assert_eq!(rows(&noetl, "SELECT * FROM p.ta"), (n - 1).to_string());
        assert_has(&noetl.cli(&["status"]), &format!("answered {status}"));
        let series =
            format!(r#"noetl_step_state{{pipeline="p",step="a",kind="source",state="{state}"#);
        wait_until(&series, || metric(&server, &series) == 1.0);
        assert!(metric(&server, r#"noetl_step_lag_seconds{pipeline="p",step="a""#) > 0.0);

        api.answer("/a", 200, &format!(r#"[{{"n": {n}}}]"#));
        wait_for_rows(&noetl, "SELECT * FROM p.ta", &n.to_string());
    }
    wait_for_rows(&noetl, STATES, "a,running b,running out,running");
    assert_eq!(rows(&noetl, "SELECT max(generation) FROM noetl.actors"), generation);
    assert_eq!(rows(&noetl, "SELECT cpu_seconds > 0 FROM noetl.steps WHERE step = 'tb'"), "t");
    assert_has(&server.log(), "a source is retrying");
    assert_has(&server.log(), "a source has recovered");
}

#[test]
fn a_read_that_cannot_go_on_from_its_offset_starts_again_at_the_next_poll() {
    let page = |n: u32, next: &str| format!(r#"{{"rows": [{{"n": {n}}}], "next": {next}}}"#);
    let api = Api::start(&[("/a", &page(1, r#""x""#)), ("/a?at=x", &page(2, "null"))]);
    let steps = "
- step: a
  kind: source
  poll: 50ms
  tool: {kind: http, url: API/a, rows: rows, paginate: {kind: cursor, next: next, param: at}}
- {step: t, kind: table, upstream: a, primary_key: [n]}
";
    let mut noetl = folder(&steps.replace("API", &api.url), None);
    let _server = follow(&mut noetl);
    wait_for_rows(&noetl, "SELECT * FROM p.t ORDER BY 1", "1 2");
    api.answer("/a?at=x", 410, "expired");
    wait_for_rows(&noetl, "SELECT last_error LIKE '%410%' FROM noetl.sources", "t");
    assert_eq!(rows(&noetl, "SELECT * FROM p.t ORDER BY 1"), "1 2");
    api.answer("/a?at=y", 200, &page(4, "null"));
    api.answer("/a", 200, &page(3, r#""y""#));
    wait_for_rows(&noetl, "SELECT * FROM p.t ORDER BY 1", "3 4");
}

#[test]
fn a_for_each_waits_for_its_server_only_under_follow() {
    let api = Api::start(&[]);
    api.answer("/1", 503, "away");
    let steps = "
- {step: file, kind: source, poll: 1h, tool: {kind: file, path: in.csv}}
- {step: ids, kind: table, upstream: file}
- step: fetch
  kind: source
  for_each: ids
  schema: {n: int}
  tool: {kind: http, url: 'API/{{ row.id }}', retry: {attempts: 1}}
- {step: t, kind: table, upstream: fetch}
";
    let mut noetl = folder(&steps.replace("API", &api.url), None);
    noetl.write("in.csv", "id\n1\n");
    assert_has(&noetl.fails(1, RUN), "503");
    let _server = follow(&mut noetl);
    wait_for_rows(&noetl, STATES, "fetch,retrying file,running");
    api.answer("/1", 200, r#"[{"n": 5}]"#);
    wait_for_rows(&noetl, "SELECT n FROM p.t", "5");
}

const COPY: &str = "
- {step: cdc, kind: source, tool: {kind: postgres, auth: db, table: t, cdc: true}}
- {step: t, kind: table, upstream: cdc}
- {step: out, kind: sink, upstream: t, delivery: exactly_once, tool: {kind: postgres, auth: db, table: copy}}
";
const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);";
const COPIED: &str = "SELECT id FROM copy ORDER BY 1";

fn with_credential(url: &str) -> Noetl {
    let mut noetl = folder(COPY, None);
    let credentials = noetl.write("credentials/db", url);
    noetl.set("NOETL_CREDENTIALS_DIR", credentials.parent().unwrap().display());
    noetl
}

#[test]
fn a_capture_and_a_sink_outlast_an_outage_and_a_new_password() {
    let postgres = database(&format!("{TABLE} CREATE ROLE app SUPERUSER LOGIN PASSWORD 'first'"));
    let rules = "host all app 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n";
    fs::write(postgres.data_dir().join("pg_hba.conf"), rules).unwrap();
    postgres.restart();
    let url =
        |password| format!("postgres://app:{password}@127.0.0.1:{}/postgres", postgres.port());
    let mut noetl = with_credential(&url("first"));
    let server = follow(&mut noetl);
    wait_for_target(&postgres, COPIED, "1");
    assert_eq!(rows(&noetl, "SELECT rows_out FROM noetl.steps WHERE step = 'cdc'"), "1");
    let generation = rows(&noetl, "SELECT max(generation) FROM noetl.actors");
    let position = "SELECT position LIKE '%/%' AND retained_bytes >= lag_bytes FROM noetl.sources";
    wait_for_rows(&noetl, position, "t");

    postgres.stop();
    wait_for_rows(&noetl, STATES, "cdc,retrying out,running");
    postgres.restart();
    postgres.psql("INSERT INTO t VALUES (2)");
    wait_for_target(&postgres, COPIED, "1 2");

    postgres.psql(
        "ALTER ROLE app PASSWORD 'second'; \
         SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'",
    );
    postgres.psql("INSERT INTO t VALUES (3)");
    wait_for_rows(&noetl, "SELECT last_error LIKE '%password auth%' FROM noetl.sources", "t");
    noetl.write("credentials/db", url("second"));
    wait_for_target(&postgres, COPIED, "1 2 3");
    assert_eq!(rows(&noetl, "SELECT max(generation) FROM noetl.actors"), generation);
    assert!(!server.log().contains("second@"));
}

#[test]
fn connections_that_go_silent_are_replaced_and_slow_statements_are_not() {
    let slow = "CREATE TABLE copy (id int PRIMARY KEY); CREATE SEQUENCE tries;
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM nextval(''tries''), pg_sleep(4); RETURN new; END';
        CREATE TRIGGER slow BEFORE INSERT ON copy FOR EACH ROW WHEN (new.id = 1) EXECUTE FUNCTION slow()";
    let (postgres, network) = (database(&format!("{TABLE} {slow}")), Network::default());
    let url = |node| {
        format!("postgres://postgres@127.0.0.1:{}/postgres", network.proxy(node, postgres.port()))
    };
    let mut noetl = with_credential(&url(0));
    noetl.set("NOETL_CONNECTION_TIMEOUT_S", 2);
    let _server = follow(&mut noetl);
    wait_for_target(&postgres, COPIED, "1");
    assert_eq!(postgres.psql("SELECT last_value FROM tries"), "1");

    // The old connections stay open and hear nothing, while new ones work.
    noetl.write("credentials/db", url(1));
    network.trouble(0, Trouble::Cut);
    postgres.psql("INSERT INTO t VALUES (2)");
    wait_for_target(&postgres, COPIED, "1 2");
    // Either of a capture's two connections may be the first to be found silent.
    let error = rows(&noetl, "SELECT last_error FROM noetl.sources");
    assert!(error.contains("gone silent") || error.contains("is dead"), "{error}");
    assert_has(&rows(&noetl, "SELECT last_error FROM noetl.sinks"), "is dead");
}

#[test]
fn a_sink_that_fails_for_good_stops_no_other_and_goes_on_once_its_target_is_mended() {
    let postgres =
        database(&format!("{TABLE} CREATE TABLE strict (id int CONSTRAINT small CHECK (id < 2))"));
    let other =
        "- {step: picky, kind: sink, upstream: t, tool: {kind: postgres, auth: db, table: strict}}";
    let mut noetl = with_credential(&postgres.url());
    noetl.write("p.yaml", [COPY, other].concat());
    let server = follow(&mut noetl);
    wait_for_target(&postgres, "SELECT id FROM strict", "1");
    postgres.psql("INSERT INTO t VALUES (2)");
    wait_for_rows(&noetl, STATES, "cdc,running out,running picky,failed");
    postgres.psql("INSERT INTO t VALUES (3)");
    wait_for_target(&postgres, COPIED, "1 2 3");
    let behind = "SELECT step FROM noetl.sinks WHERE lag_seconds > 0 AND lag_bytes > 0";
    wait_for_rows(&noetl, behind, "picky");
    assert_has(&noetl.cli(&["status"]), "refused the row (2)");
    assert_eq!(metric(&server, "noetl_pipeline_failed{"), 0.0);

    postgres.psql("ALTER TABLE strict DROP CONSTRAINT small");
    wait_for_target(&postgres, "SELECT id FROM strict ORDER BY 1", "1 2 3");
    wait_for_rows(&noetl, behind, "");
}
