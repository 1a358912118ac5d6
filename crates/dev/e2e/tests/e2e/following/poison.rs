//! Rows that a source, a table or a view cannot take.

use noetl_testkit::wait_until;

use super::*;
use crate::connectors::api::Api;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n text); INSERT INTO t VALUES (1, '1')";
const CAST: &str = "
- {step: cdc, kind: source, tool: {kind: postgres, table: t, cdc: true}}
- {step: t, kind: table, upstream: cdc}
- {step: v, kind: mv, upstream: t, on_error: fail, query: 'SELECT id, n::int AS n FROM t'}
";
const PARSE: &str = "
- {step: cdc, kind: source, on_error: fail, tool: {kind: postgres, table: t, cdc: true}}
- {step: v, kind: table, upstream: cdc, schema: {id: int, n: int}}
";
const RESULT: &str = "SELECT id, n FROM p.v WHERE n IS NOT NULL ORDER BY 1";

#[test]
fn after_a_poison_row_has_failed_a_run_mending_it_upstream_is_enough() {
    for steps in [CAST, PARSE] {
        let postgres = database(TABLE);
        let noetl = folder(steps, Some(&postgres));
        noetl.cli(RUN);
        postgres.psql("INSERT INTO t VALUES (2, 'two')");
        for _ in 0..2 {
            assert_has(&noetl.fails(1, RUN), "two");
        }
        // Enough to be several chunks, which a barrier could otherwise come between.
        postgres.psql(
            "INSERT INTO t SELECT i, repeat(' ', 500) || '0' FROM generate_series(10, 9999) i",
        );
        postgres.psql("DELETE FROM t WHERE id >= 10");
        postgres.psql("UPDATE t SET n = '2' WHERE id = 2");
        noetl.cli(RUN);
        assert_eq!(rows(&noetl, RESULT), "1,1 2,2");
    }
}

#[test]
fn a_poison_row_is_kept_whole_until_it_is_mended_and_on_error_keeps_the_state() {
    for (steps, step) in [(CAST, "v"), (PARSE, "cdc")] {
        let postgres = database(TABLE);
        let mut noetl = folder(steps, Some(&postgres));
        let mut server = follow(&mut noetl);
        wait_for_rows(&noetl, RESULT, "1,1");
        let slot = postgres.psql("SELECT slot_name FROM pg_replication_slots");
        postgres.psql("INSERT INTO t VALUES (2, repeat('x', 900) || 'end'), (3, '3'), (4, 'four')");
        wait_until("the failure's metric", || metric(&server, "noetl_pipeline_failed{") == 1.0);
        assert_eq!(rows(&noetl, "SELECT step FROM noetl.steps WHERE state = 'failed'"), step);

        noetl.write("p.yaml", steps.replace("on_error: fail", "on_error: continue"));
        let ran = noetl.try_cli(&["run", "p.yaml", "--summary", "s.json"]);
        assert_has(&ran.stderr, &format!("`{step}` has 2 rows set aside"));
        assert_has(&noetl.read("s.json"), r#""rows_set_aside": 2"#);
        let read = rows(&noetl, "SELECT rows_in FROM noetl.steps WHERE step = 'v'");
        assert_eq!(read, if step == "v" { "3" } else { "1" }, "the first row was not read again");
        assert_eq!(postgres.psql("SELECT slot_name FROM pg_replication_slots"), slot);

        noetl.cli(&["run", "p.yaml", "--follow", "--detach"]);
        noetl.restart(&mut server);
        let listed = noetl.cli(&["errors", "p.yaml", "--step", step, "--format", "json"]);
        assert_has(&listed, r#""key":"{\"id\":2}""#);
        assert_has(&listed, &format!("{}end", "x".repeat(900)));
        assert_has(&listed, "integer");
        postgres.psql("UPDATE t SET n = '2' WHERE id = 2");
        wait_for_rows(&noetl, RESULT, "1,1 2,2 3,3");
        assert_eq!(rows(&noetl, "SELECT count(*) FROM noetl.set_aside"), "1");
        postgres.psql("DELETE FROM t WHERE id = 4");
        wait_for_rows(&noetl, "SELECT count(*) FROM noetl.set_aside", "0");
        wait_until("the metric to clear", || metric(&server, "noetl_pipeline_failed{") == 0.0);
    }
}

#[test]
fn a_views_bad_row_has_its_key_and_the_columns_that_the_query_leaves_out() {
    let steps = "
- {step: file, kind: source, tool: {kind: file, path: t.csv}}
- {step: t, kind: table, upstream: file, primary_key: [id]}
- {step: v, kind: mv, upstream: t, on_error: fail, query: 'SELECT sum(n::int) AS n FROM t WHERE paid'}
";
    let noetl = folder(steps, None);
    let others: String =
        (10..200).map(|id| format!("{id},c,y,{}\n", ["false", ""][id % 2])).collect();
    let write =
        |rows: &str| noetl.write("t.csv", format!("id,note,n,paid\n{others}1,a,1,true\n{rows}"));
    write("2,b,x,true\n");
    assert_has(&noetl.fails(1, &["run", "p.yaml"]), "row (2, b, x, t): ");

    noetl.write("p.yaml", steps.replace("on_error: fail", "on_error: continue"));
    for note in ["b", "edited"] {
        write(&format!("2,{note},x,true\n"));
        noetl.cli(&["run", "p.yaml"]);
        let listed = noetl.cli(&["errors", "p.yaml", "--format", "json"]);
        let listed: serde_json::Value = serde_json::from_str(&listed).unwrap();
        assert_eq!(listed["key"], r#"{"id":2}"#);
        assert_eq!(listed["row"], format!(r#"{{"id":2,"note":"{note}","n":"x","paid":true}}"#));
    }
    write("2,b,2,true\n");
    noetl.cli(&["run", "p.yaml"]);
    assert_eq!(rows(&noetl, "SELECT n, (SELECT count(*) FROM noetl.set_aside) FROM p.v"), "3,0");
}

#[test]
fn each_read_of_a_file_replaces_the_rows_that_the_last_one_set_aside() {
    let steps = "
- {step: file, kind: source, tool: {kind: file, path: in.csv}}
- {step: t, kind: table, upstream: file, on_error: continue, schema: {id: int, n: int}, primary_key: [id]}
";
    let noetl = folder(steps, None);
    let listed = || {
        rows(&noetl, "SELECT step, row_key, row_data FROM noetl.set_aside ORDER BY 1, 3")
            .replace('"', "")
    };
    noetl.write("in.csv", "id,n\n1,one\nx,2\n3,3\n,4\n");
    for _ in 0..2 {
        noetl.cli(RUN);
        assert_eq!(listed(), "file,{id:1},1,one file,,x,2 t,{id:null},{id:null,n:4}");
    }
    noetl.write("in.csv", "id,n\n1,1\nx,2\n3,3\n4,4\n");
    assert_has(
        &noetl.try_cli(&["errors", "p", "--retry"]).stderr,
        "`file`: 2 set aside before, and 1 now",
    );
    assert_eq!(listed(), "file,,x,2");
    assert_has(&noetl.fails(2, &["errors", "p", "--step", "none"]), "no step `none`");
    assert_has(&noetl.fails(1, &["errors", "other"]), "no playbook named `other`");
}

#[test]
fn a_parent_whose_fetch_failed_is_retried_on_request_while_following() {
    let api = Api::start(&[("/1", r#"[{"n": 1}]"#)]);
    let steps = "
- {step: file, kind: source, poll: 1h, tool: {kind: file, path: in.csv}}
- {step: ids, kind: table, upstream: file, primary_key: [id]}
- {step: fetch, kind: source, for_each: ids, on_error: continue, schema: {n: int}, tool: {kind: http, url: 'API/{{ row.id }}'}}
- {step: t, kind: table, upstream: fetch}
";
    let mut noetl = folder(&steps.replace("API", &api.url), None);
    noetl.write("in.csv", "id\n1\n2\n");
    let _server = follow(&mut noetl);
    wait_for_rows(&noetl, "SELECT row_key::jsonb ->> 'id' FROM noetl.set_aside", "2");
    assert_has(&noetl.cli(&["errors", "p", "--retry"]), "404");
    api.answer("/2", 200, r#"[{"n": 2}]"#);
    assert_eq!(noetl.cli(&["errors", "p", "--retry", "--format", "json"]), "");
    assert_eq!(rows(&noetl, "SELECT n FROM p.t ORDER BY 1"), "1 2");
}
