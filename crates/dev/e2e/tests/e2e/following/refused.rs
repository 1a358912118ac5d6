//! Rows that a sink's target refuses.

use super::*;
use crate::connectors::api::Api;

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, n int);
    INSERT INTO t SELECT i, i FROM generate_series(1, 5) i;
    CREATE TABLE copy (id int PRIMARY KEY, n int CONSTRAINT positive CHECK (n > 0));
    CREATE TABLE log (id int, n int CONSTRAINT positive CHECK (n > 0), _op text)";
const STEPS: &str = "
- {step: cdc, kind: source, tool: {kind: postgres, table: t, cdc: true}}
- {step: t, kind: table, upstream: cdc}
- {step: copy, kind: sink, upstream: t, on_error: continue, delivery: exactly_once, tool: {kind: postgres, table: copy}}
- {step: log, kind: sink, upstream: t, on_error: continue, delivery: exactly_once, mode: append, tool: {kind: postgres, table: log}}
";
const POISON: &str = "INSERT INTO t VALUES (6, -6), (7, 7), (8, -8), (9, -9)";
const COPY: &str = "SELECT n FROM copy WHERE id > 5 ORDER BY id";
const LOG: &str = "SELECT _op, n FROM log WHERE id > 5 ORDER BY id";
const COUNTS: &str = "SELECT step, rows_set_aside FROM noetl.steps WHERE kind = 'sink' ORDER BY 1";

#[test]
fn refused_rows_outlast_a_crash_and_go_when_they_are_mended_or_retried() {
    let postgres = database(TABLES);
    let mut noetl = folder(STEPS, Some(&postgres));
    let mut server = follow(&mut noetl);
    wait_for_target(&postgres, "SELECT count(*) FROM copy", "5");
    postgres.psql(POISON);
    wait_for_target(&postgres, COPY, "7");
    wait_for_target(&postgres, LOG, "insert|7");
    noetl.restart(&mut server);
    assert_eq!(rows(&noetl, COUNTS), "copy,3 log,3");
    let listed = noetl.cli(&["errors", "p", "--step", "copy", "--format", "csv"]).replace('"', "");
    assert_has(&listed, "copy,{id:6},{id:6,n:-6},table copy refused the row (6, -6)");
    assert_eq!(rows(&noetl, "SELECT count(DISTINCT row_text) FROM noetl.errors"), "3");

    postgres.psql("UPDATE t SET n = 6 WHERE id = 6; DELETE FROM t WHERE id = 9");
    wait_for_target(&postgres, COPY, "6 7");
    wait_for_target(&postgres, LOG, "insert|6 insert|7");
    assert_has(&noetl.cli(&["errors", "p", "--retry"]), "positive");
    assert_eq!(rows(&noetl, COUNTS), "copy,1 log,1");

    postgres.psql(
        "ALTER TABLE copy DROP CONSTRAINT positive; ALTER TABLE log DROP CONSTRAINT positive",
    );
    noetl.cli(&["errors", "p", "--retry", "--step", "log"]);
    assert_eq!(rows(&noetl, COUNTS), "copy,1 log,0");
    for _ in 0..2 {
        assert_eq!(noetl.cli(&["errors", "p", "--retry", "--format", "json"]), "");
    }
    postgres.psql("INSERT INTO t VALUES (10, 10)");
    wait_for_target(&postgres, COPY, "6 7 -8 10");
    wait_for_target(&postgres, LOG, "insert|6 insert|7 insert|-8 insert|10");
}

#[test]
fn without_continue_a_refused_row_fails_each_run_until_it_is_mended_upstream() {
    let postgres = database(TABLES);
    let noetl = folder(&STEPS.replace("continue", "fail"), Some(&postgres));
    noetl.cli(RUN);
    postgres.psql(POISON);
    assert_has(&noetl.fails(1, RUN), "refused the row (6, -6)");
    postgres.psql("UPDATE t SET n = 6 WHERE id = 6; DELETE FROM t WHERE id = 9");
    assert_has(&noetl.fails(1, RUN), "refused the row (8, -8)");
    assert_eq!(postgres.psql(COPY), "");
    postgres.psql("UPDATE t SET n = 8 WHERE id = 8");
    noetl.cli(RUN);
    assert_eq!(postgres.psql(COPY), "6\n7\n8");
    assert_eq!(postgres.psql(LOG), "insert|6\ninsert|7\ninsert|8");
    assert_eq!(rows(&noetl, COUNTS), "copy,0 log,0");
}

#[test]
fn an_http_sink_finds_the_refused_row_of_a_list_and_retries_it_with_no_server() {
    let api = Api::start(&[("/out", "")]);
    api.refuse(Some("bad"));
    let steps = "
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: file, primary_key: [id]}
- {step: out, kind: sink, upstream: t, on_error: continue, tool: {kind: http, url: API/out}}
";
    let noetl = folder(&steps.replace("API", &api.url), None);
    noetl.write("in.csv", "id,s\n1,good\n2,bad\n3,good\n4,good\n5,good\n");
    assert_has(&noetl.try_cli(RUN).stderr, "`out` has 1 row set aside");
    let calls = api.calls();
    let accepted = calls.iter().filter(|call| !call.body.contains("bad"));
    assert_eq!(accepted.map(|call| call.body.matches("good").count()).sum::<usize>(), 4);
    assert_has(&noetl.cli(&["errors", "p"]), "422");

    api.refuse(None);
    assert_eq!(noetl.cli(&["errors", "p", "--retry", "--format", "json"]), "");
    let all = api.calls();
    assert_eq!(all.len(), calls.len() + 1);
    assert_has(&all[calls.len()].body, r#""id":2"#);
    let keys: std::collections::HashSet<_> = all.iter().map(|call| &call.idempotency_key).collect();
    assert_eq!(keys.len(), all.len());
}
