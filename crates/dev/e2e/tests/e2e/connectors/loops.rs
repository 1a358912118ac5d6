//! `for_each`, `drain` and `pop`.

use noetl_testkit::{Noetl, Postgres, wait_until};

use super::{RUN, api::Api, assert_has, playbook, rows};

const FAN_OUT: &str = r#"
- {step: file, kind: source, tool: {kind: file, path: users.csv}}
- {step: users, kind: table, upstream: file, primary_key: [name]}
- {step: fetch, kind: source, for_each: users, tool: {kind: http, url: "API/{{ row.name }}"}}
- {step: posts, kind: table, upstream: fetch, primary_key: [name, post]}
"#;

#[test]
fn for_each_follows_its_parents_and_their_latest_reads() {
    let api = Api::start(&[
        ("/a%2Fb", r#"[{"post":1},{"post":2}]"#),
        ("/c", r#"[{"post":3,"name":"c"}]"#),
        ("/d", "[]"),
    ]);
    let noetl = playbook(FAN_OUT, Some(&api));
    let run = |users: &str| {
        noetl.write("users.csv", format!("name\n{users}"));
        noetl.cli(&RUN);
        rows(&noetl, "SELECT name, post FROM p.posts ORDER BY 2")
    };
    assert_eq!(run("a/b\nc\nd"), "a/b,1 a/b,2 c,3");
    assert_eq!(api.take_paths(), "/a%2Fb /c /d");

    api.answer("/a%2Fb", 200, r#"[{"post":2},{"post":4}]"#);
    assert_eq!(run("a/b\nd"), "a/b,2 a/b,4");
    assert_eq!(api.take_paths(), "/a%2Fb /d");

    api.answer("/d", 200, r#"[{"post":5,"name":"someone else"}]"#);
    assert_has(&noetl.fails(1, &RUN), "`name`");
}

#[test]
fn a_table_that_cannot_upsert_says_so() {
    let api = Api::start(&[("/a", r#"[{"post":1}]"#)]);
    let noetl =
        playbook(&FAN_OUT.replace("fetch, primary", "fetch, load: upsert, primary"), Some(&api));
    noetl.write("users.csv", "name\na");
    assert_has(&noetl.try_cli(&RUN).stderr, "`load: upsert` does not apply to `posts`");
}

const QUEUE: &str = r#"
- step: pending
  kind: source
  drain: true
  tool: {kind: postgres, query: SELECT id FROM queue ORDER BY id LIMIT 2}
- {step: work, kind: table, upstream: pending, primary_key: [id]}
- step: fetch
  kind: source
  for_each: work
  on_error: fail
  tool: {kind: http, url: "API/{{ row.id }}", retry: {attempts: 1}}
- {step: results, kind: table, upstream: fetch, schema: {id: int, v: int}, primary_key: [id]}
- step: out
  kind: sink
  upstream: results
  delivery: exactly_once
  tool: {kind: postgres, table: done, pop: "DELETE FROM queue WHERE id = :id"}
"#;

fn queue(steps: &str) -> (Noetl, Postgres, Api) {
    let pages = [("/1", r#"{"v":10}"#), ("/2", "[]"), ("/3", r#"{"v":30}"#), ("/5", r#"{"v":50}"#)];
    let (api, postgres) = (Api::start(&pages), Postgres::start());
    postgres.psql("CREATE TABLE queue AS SELECT generate_series(1, 5) AS id");
    (playbook(steps, Some(&api)).with(postgres.env()), postgres, api)
}

fn ids(postgres: &Postgres, table: &str) -> String {
    postgres.psql(&format!("SELECT string_agg(id::text, ' ' ORDER BY id) FROM {table}"))
}

#[test]
fn a_row_whose_fetch_fails_stays_queued_until_it_is_mended() {
    for on_error in ["fail", "continue"] {
        let (noetl, postgres, api) =
            queue(&QUEUE.replace("on_error: fail", &format!("on_error: {on_error}")));
        let error = noetl.fails(1, &RUN);
        if on_error == "fail" {
            assert_has(&error, "/4: the server answered 404");
            assert!(ids(&postgres, "queue").ends_with("4 5"));
        } else {
            assert_eq!(ids(&postgres, "queue"), "4", "{error}");
        }

        api.answer("/4", 200, r#"{"v":40}"#);
        noetl.cli(&RUN);
        assert_eq!([ids(&postgres, "queue"), ids(&postgres, "done")], ["", "1 3 4 5"]);

        // A row that has not changed is still fetched for, and popped.
        api.take_paths();
        postgres.psql("INSERT INTO queue VALUES (3)");
        noetl.cli(&RUN);
        assert_eq!(
            [api.take_paths(), ids(&postgres, "queue"), ids(&postgres, "done")],
            ["/3", "", "1 3 4 5"]
        );
    }
}

#[test]
fn a_pop_that_removes_nothing_is_an_error_and_not_an_endless_loop() {
    let (noetl, postgres, _api) = queue(&QUEUE.replace("id = :id", "id = -:id"));
    assert_has(&noetl.fails(1, &RUN), "the same 2 rows");
    assert_eq!(ids(&postgres, "queue"), "1 2 3 4 5");
}

#[test]
fn a_queue_that_starts_empty_ends_at_once() {
    let (noetl, postgres, api) = queue(QUEUE);
    postgres.psql("TRUNCATE queue");
    noetl.cli(&RUN);
    assert_eq!([api.take_paths(), rows(&noetl, "SELECT count(*) FROM p.results")], ["", "0"]);
}

#[test]
fn a_row_stays_queued_until_its_nested_fetch_is_mended() {
    let nested = r#"
- step: more
  kind: source
  for_each: results
  on_error: continue
  tool: {kind: http, url: "API/v{{ row.v }}", retry: {attempts: 1}}
- {step: details, kind: table, upstream: more, schema: {id: int, w: int}, primary_key: [id]}"#;
    let (noetl, postgres, api) = queue(&(QUEUE.to_owned() + nested));
    postgres.psql("DELETE FROM queue WHERE id = 4");
    api.answer("/v10", 200, r#"{"w":1}"#);
    assert_has(&noetl.fails(1, &RUN), "failed twice");
    assert_eq!(ids(&postgres, "queue"), "3 5");

    // One row is mended. The other is given up, and must not hold later rows back.
    api.answer("/v30", 200, r#"{"w":3}"#);
    postgres.psql("DELETE FROM queue WHERE id = 5");
    noetl.cli(&RUN);
    assert_eq!(ids(&postgres, "queue"), "");
    assert_eq!(rows(&noetl, "SELECT id, w FROM p.details ORDER BY 1"), "1,1 3,3");
}

#[test]
fn inferring_columns_leaves_no_sample_in_a_drained_table_with_no_key() {
    let steps = QUEUE.replace("pending, primary_key: [id]", "pending");
    let (noetl, postgres, api) = queue(&steps.replace("schema: {id: int, v: int}, ", ""));
    api.answer("/4", 200, r#"{"v":40}"#);
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT id FROM p.work ORDER BY 1"), "1 2 3 4 5");
    assert_eq!([ids(&postgres, "queue"), ids(&postgres, "done")], ["", "1 3 4 5"]);
}

const HISTORIES: &str = r#"
- {step: file, kind: source, tool: {kind: file, path: users.csv}}
- {step: users, kind: table, upstream: file}
- step: fetch
  kind: source
  for_each: users
  concurrency: 2
  incremental: {column: post, initial: 0}
  tool: {kind: http, url: "API/{{ row.name }}/{{ cursor }}"}
- {step: posts, kind: table, upstream: fetch, schema: {name: text, post: int}}
"#;

#[test]
fn an_incremental_parent_keeps_its_own_history() {
    let api = Api::start(&[
        ("/ann/0", r#"[{"post":7}]"#),
        ("/ann/7", r#"[{"post":8}]"#),
        ("/ann/8", "[]"),
        ("/bo/0", r#"[{"post":1}]"#),
        ("/bo/1", "[]"),
    ]);
    let noetl = playbook(HISTORIES, Some(&api));
    for users in ["name\nann", "name\nbo\nann"] {
        noetl.write("users.csv", users);
        noetl.cli(&RUN);
    }
    assert_eq!(rows(&noetl, "SELECT name, post FROM p.posts ORDER BY 2"), "bo,1 ann,7 ann,8");

    noetl.write("p.yaml", noetl.read("p.yaml").replace("concurrency: 2", "concurrency: 3"));
    noetl.cli(&RUN);
    assert_eq!(rows(&noetl, "SELECT name, post FROM p.posts ORDER BY 2"), "bo,1 ann,7 ann,8");
    noetl.write("p.yaml", noetl.read("p.yaml").replace("initial: 0", "initial: 1"));
    assert_has(&noetl.fails(1, &RUN), "--fresh");
}

#[test]
fn a_polled_for_each_keeps_only_its_latest_recordings() {
    let api = Api::start(&[("/a", r#"[{"post":1}]"#)]);
    let mut noetl =
        playbook(&FAN_OUT.replace("for_each: users", "for_each: users, poll: 50ms"), Some(&api));
    noetl.set("NOETL_BARRIER_INTERVAL_MS", 20).write("users.csv", "name\na");
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    noetl.cli(&["run", "p.yaml", "--follow", "--detach"]);
    wait_until("many polls", || api.calls().len() > 15);
    noetl.cli(&["pause", "1"]);
    let listed = noetl.cli(&["store", "ls"]);
    let packs = listed.lines().filter(|line| line.contains("/fetch/")).count();
    assert!((1..=4).contains(&packs), "{listed}");
}

#[test]
fn an_incremental_read_passes_on_only_its_new_rows_and_a_parent_takes_all_its_reads_away() {
    let posts: Vec<_> = (1..=500).map(|post| format!(r#"{{"post":{post}}}"#)).collect();
    let api = Api::start(&[
        ("/ann/0", &format!("[{}]", posts.join(","))),
        ("/ann/500", r#"[{"post":501}]"#),
        ("/ann/501", r#"[{"post":502}]"#),
        ("/bo/0", "[]"),
    ]);
    let noetl = playbook(
        &HISTORIES.replace("upstream: file}", "upstream: file, primary_key: [name]}"),
        Some(&api),
    );
    for (users, passed_on, count) in
        [("ann,1", 500, "500"), ("ann,1", 1, "501"), ("ann,2", 1, "502"), ("bo,1", 502, "0")]
    {
        noetl.write("users.csv", format!("name,visits\n{users}"));
        noetl.cli(&["run", "p.yaml", "--summary", "summary.json"]);
        let summary: serde_json::Value = serde_json::from_str(&noetl.read("summary.json")).unwrap();
        assert_eq!(summary["steps"][3]["rows_in"], passed_on, "{users}");
        assert_eq!(rows(&noetl, "SELECT count(*) FROM p.posts"), count);
    }
}
