//! HTTP sources, `incremental`, `poll`, and plain steps.

use std::fs;

use noetl_testkit::{Noetl, Postgres, in_repository, wait_until};

use super::{
    RUN,
    api::{Api, Mock},
    assert_has, playbook, rows,
};

const PAGED: &str = "
- {step: api, kind: source, tool: {kind: http, url: API/x, rows: d, paginate: {kind: cursor, next: c}}}
- {step: t, kind: table, upstream: api, primary_key: [id]}
";

#[test]
fn a_cursor_that_stands_still_ends_after_two_requests() {
    let pages =
        [("/x", r#"{"d":[{"id":1},{"id":2}],"c":"p2"}"#), ("/x?cursor=p2", r#"{"d":[],"c":"p2"}"#)];
    let api = Api::start(&pages);
    let noetl = playbook(PAGED, Some(&api));
    noetl.cli(&RUN);
    assert_eq!(
        [rows(&noetl, "SELECT id FROM p.t ORDER BY 1"), api.take_paths()],
        ["1 2", "/x /x?cursor=p2"]
    );

    // A read that fails half way deletes nothing.
    api.answer("/x", 200, r#"{"d":[{"id":1}],"c":"gone"}"#);
    assert_has(&noetl.fails(1, &RUN), "page 2");
    assert_eq!(rows(&noetl, "SELECT id FROM p.t ORDER BY 1"), "1 2");
}

#[test]
fn the_nightly_sync_asks_for_and_writes_only_what_is_new() {
    let postgres = Postgres::start();
    let noetl = Noetl::new().with(postgres.env());
    let example = in_repository("examples/nightly-sync");
    let tickets = fs::read_to_string(example.join("tickets.json")).unwrap();
    let file = noetl.write("tickets.json", &tickets);
    let api = Mock::start(&noetl, "nightly-sync", &["--file", file.to_str().unwrap()]);
    let playbook = example.join("playbook.yaml");
    let run = || {
        noetl.cli(&["run", playbook.to_str().unwrap(), "--set", &api.setting()]);
        postgres.psql("SELECT string_agg(left(status, 1), '' ORDER BY id) FROM tickets")
    };
    assert_eq!(run(), "cooco");
    let versions = "SELECT xmin FROM tickets WHERE id <> 2 ORDER BY id";
    let before = postgres.psql(versions);

    let edit = r#""closed", "updated_at": "2025-03-04"#;
    noetl.write("tickets.json", tickets.replace(r#""open", "updated_at": "2025-03-01"#, edit));
    assert_eq!([run(), run()], ["ccoco"; 2]);
    assert_eq!(postgres.psql(versions), before);
    let log = api.process.log();
    assert_has(&log, "updated_since=2025-03-03T10%3A55%3A00");
    assert_has(log.lines().last().unwrap(), "updated_since=2025-03-04T14%3A35%3A00");
}

#[test]
fn a_cursor_advances_only_after_a_complete_read() {
    let steps = r#"
- step: api
  kind: source
  incremental: {column: id, initial: 0}
  schema: {id: int}
  tool: {kind: http, url: "API/{{ cursor }}", paginate: {kind: page}}
- {step: t, kind: table, upstream: api, primary_key: [id]}
"#;
    let api =
        Api::start(&[("/0?page=1", r#"[{"id":9}]"#), ("/0?page=3", "[]"), ("/9?page=1", "[]")]);
    let noetl = playbook(steps, Some(&api));
    noetl.fails(1, &RUN);
    api.answer("/0?page=2", 200, r#"[{"id":4}]"#);
    noetl.cli(&RUN);
    api.take_paths();
    noetl.cli(&RUN);
    assert_eq!(
        [api.take_paths(), rows(&noetl, "SELECT id FROM p.t ORDER BY 1")],
        ["/9?page=1", "4 9"]
    );
}

#[test]
fn a_polled_source_is_read_again_only_under_follow() {
    let steps = "
- {step: api, kind: source, poll: 100ms, tool: {kind: http, url: API/x}}
- {step: t, kind: table, upstream: api, primary_key: [id]}
- {step: total, kind: mv, upstream: t, query: SELECT sum(id) AS total FROM t}
- {step: out, kind: sink, upstream: total, tool: {kind: file, path: total.csv}}
";
    let api = Api::start(&[("/x", r#"[{"id":1},{"id":2}]"#)]);
    let noetl = playbook(steps, Some(&api));
    noetl.cli(&RUN);
    assert_eq!(api.take_paths(), "/x");

    let mut follower = noetl.start("noetl", &["run", "p.yaml", "--follow"]);
    for (page, total) in [(r#"[{"id":2},{"id":5}]"#, "total\n7\n"), (r#"[{"id":9}]"#, "total\n9\n")]
    {
        api.answer("/x", 200, page);
        wait_until("the new total", || noetl.read("total.csv") == total);
    }
    assert!(follower.stop(libc::SIGINT).success(), "{}", follower.log());
}

#[test]
fn plain_steps_run_once_around_the_pipeline_and_a_failure_stops_the_rest() {
    let steps = r#"
- {step: before, tool: {kind: http, url: API/before}, store: object}
- {step: api, kind: source, schema: {id: int}, tool: {kind: http, url: API/x}}
- {step: t, kind: table, upstream: api}
- {step: after, tool: {kind: http, url: API/after, body: {ok: true}}, store: object}
"#;
    let api = Api::start(&[("/x", r#"[{"id":1}]"#), ("/after", "")]);
    let noetl = playbook(steps, Some(&api));
    assert_has(&noetl.fails(1, &RUN), "step `before`");
    assert_eq!(api.take_paths(), "/before");

    api.answer("/before", 200, "{}");
    let run = noetl.try_cli(&RUN);
    assert_eq!(
        (run.code, run.stderr.matches("store='object' is removed").count()),
        (0, 1),
        "{run:?}"
    );
    let calls: Vec<_> = api.calls().into_iter().map(|call| call.path + &call.body).collect();
    assert_eq!(calls, ["/before", "/x", r#"/after{"ok":true}"#]);
}

#[test]
fn an_incremental_read_that_fails_half_way_loses_no_row_and_repeats_none() {
    let postgres = Postgres::start();
    postgres.psql(
        "CREATE TABLE t AS SELECT id, 60000 - id AS n, repeat('x', 200) AS padding
         FROM generate_series(1, 60000) id",
    );
    let steps = r#"
- step: new
  kind: source
  incremental: {column: id, initial: 0}
  tool: {kind: postgres, query: "SELECT * FROM t WHERE id > {{ cursor }} ORDER BY id"}
- {step: kept, kind: table, upstream: new}
- {step: shares, kind: mv, upstream: kept, query: "SELECT count(*), max(100 / n) FROM kept"}
"#;
    let mut noetl = playbook(steps, None).with(postgres.env());
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 10);
    assert_has(&noetl.fails(1, &RUN), "division by zero");
    assert_ne!(rows(&noetl, "SELECT count(*) FROM p.kept"), "0", "no checkpoint came half way");

    postgres.psql("UPDATE t SET n = 1 WHERE n = 0");
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT * FROM p.shares"), "60000,100");
    postgres.psql("INSERT INTO t VALUES (60001, 1, '')");
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT * FROM p.shares"), "60001,100");
}

#[test]
fn an_incremental_read_whose_later_page_fails_doubles_no_row() {
    let steps = r#"
- step: api
  kind: source
  incremental: {column: id, initial: 0}
  schema: {id: int}
  tool: {kind: http, url: "API/{{ cursor }}", paginate: {kind: page}, retry: {attempts: 3}}
- {step: t, kind: table, upstream: api}
"#;
    let api = Api::start(&[("/0?page=1", r#"[{"id":9}]"#), ("/0?page=3", "[]")]);
    let mut noetl = playbook(steps, Some(&api));
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 10);
    for code in [500, 404] {
        api.answer("/0?page=2", code, "");
        noetl.fails(1, &RUN);
    }
    api.answer("/0?page=2", 200, r#"[{"id":4}]"#);
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT id FROM p.t ORDER BY 1"), "4 9");
}
