//! The command line's own behaviour: formats, pipes, interrupts and the small commands.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use noetl_testkit::{Noetl, Postgres, free_port, spawn, wait_until};
use serde_json::{Value, json};

/// The starter playbook, in the working folder.
fn starter() -> Noetl {
    let noetl = Noetl::new();
    noetl.cli(&["init"]);
    noetl
}

/// The starter, changed to keep running under `--follow`.
fn polling() -> Noetl {
    let noetl = starter();
    let polled =
        noetl.read("playbook.yaml").replace("kind: source", "kind: source\n    poll: 100ms");
    noetl.write("playbook.yaml", polled);
    noetl
}

fn execution_status(noetl: &Noetl) -> Value {
    let shown = noetl.cli(&["status", "1", "--format", "json"]);
    serde_json::from_str::<Value>(&shown).unwrap()["status"].clone()
}

fn wait_for_report(noetl: &Noetl) {
    let report = noetl.dir().join("revenue.csv");
    wait_until("the report", || fs::read_to_string(&report).is_ok_and(|rows| rows.contains("Ada")));
}

#[test]
fn the_starter_runs_prints_and_sums_up() {
    let noetl = starter();
    assert!(noetl.cli(&["run", "playbook.yaml"]).contains("127.90"));
    let again =
        ["run", "playbook.yaml", "--print", "revenue", "--format", "csv", "--summary", "s.json"];
    assert_eq!(
        noetl.cli(&again),
        "customer,orders,total\nAda,2,127.90\nBo,2,48.25\nChidi,1,64.00\n"
    );
    let summary: Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
    assert_eq!((&summary["execution_id"], &summary["status"]), (&json!(2), &json!("completed")));
    assert_eq!(summary["steps"][1], json!({"name": "orders", "rows_in": 6, "rows_out": 0}));
    assert!(noetl.cli(&["status"]).contains("completed"));
    assert!(noetl.fails(1, &["init"]).contains("exists already"));
}

#[test]
fn a_wrong_command_exits_2_and_starts_nothing() {
    let noetl = starter();
    for (arguments, cause) in [
        (&["run", "missing.yaml"][..], "cannot read missing.yaml"),
        (&["run", "playbook.yaml", "--print", "report"], "this playbook has: orders, revenue"),
        (&["run", "playbook.yaml", "--detach"], "needs --server"),
        (&["run", "playbook.yaml", "--set", "input"], "KEY=VALUE"),
        (&["run", "playbook.yaml", "--summary", "no/s.json"], "--summary cannot write no/s.json"),
        (&["run", "orders.csv"], "orders.csv"),
    ] {
        let error = noetl.fails(2, arguments);
        assert!(error.contains(cause), "{arguments:?}: {error}");
    }
    assert!(!noetl.dir().join(".noetl").exists());
}

#[test]
fn rows_keep_their_values_in_each_format() {
    let noetl = Noetl::new();
    let query = r#"SELECT NULL::text AS "a,b", '' AS e, 'x"y' || chr(27) AS q, 1.50 AS n, ARRAY[1, 2] AS l"#;
    let print = |format| noetl.cli(&["sql", query, "--format", format]);
    assert_eq!(print("csv"), "\"a,b\",e,q,n,l\n,\"\",\"x\"\"y\u{1b}\",1.50,\"{1,2}\"\n");
    let object: Value = serde_json::from_str(&print("json")).unwrap();
    assert_eq!(object, json!({"a,b": null, "e": "", "q": "x\"y\u{1b}", "n": 1.5, "l": [1, 2]}));
    assert!(print("table").contains(r#"x"y\u{1b}"#));
}

#[test]
fn a_reader_that_leaves_ends_the_command_quietly() {
    let noetl = Noetl::new();
    let mut command = noetl
        .command("noetl", &["sql", "SELECT * FROM generate_series(1, 200000)", "--format", "csv"]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = spawn(command);
    BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), String::from_utf8_lossy(&output.stderr)),
        (Some(0), "".into())
    );
}

/// The exit code of a command whose stdout has no reader.
fn unread(noetl: &Noetl, arguments: &[&str]) -> Option<i32> {
    let mut command = noetl.command("noetl", arguments);
    command.stdout(std::io::pipe().unwrap().1);
    spawn(command).wait().unwrap().code()
}

#[test]
fn a_reader_that_leaves_changes_neither_the_work_nor_the_exit_status() {
    let mut noetl = starter();
    noetl.sql("CREATE TABLE z (n int)");
    let sql = "SELECT * FROM generate_series(1, 50000); INSERT INTO z VALUES (1)";
    assert_eq!(unread(&noetl, &["sql", sql]), Some(0));
    assert_eq!(noetl.sql("SELECT * FROM z"), ["1"]);
    assert_eq!(unread(&noetl, &["store", "stats"]), Some(0));

    noetl.write("playbook.yaml", noetl.read("playbook.yaml").replace("total: 10.50", "total: 1"));
    assert_eq!(unread(&noetl, &["test", "playbook.yaml"]), Some(1));
    noetl.set("NOETL_CREDENTIAL_API", "{");
    assert_eq!(unread(&noetl, &["doctor"]), Some(1));
}

#[test]
fn a_watch_of_nothing_starts_at_once_ends_with_its_pipe_and_makes_way() {
    let mut noetl = Noetl::new();
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    noetl.sql("CREATE TABLE t (id int)");
    let mut connected = noetl.start("noetl", &["watch", "t", "--format", "csv"]);
    wait_until("the header", || connected.log().contains("_epoch"));
    // With the one above, this is one more than the limit.
    for _ in 0..64 {
        let mut command = noetl.command("noetl", &["watch", "t", "--format", "csv"]);
        command.stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = spawn(command);
        let header = BufReader::new(child.stdout.take().unwrap()).lines().next();
        assert_eq!(header.unwrap().unwrap(), "_epoch,_weight,id");
        assert!(child.wait().unwrap().success());
    }
    assert!(!noetl.cli(&["status"]).contains("SINKS"));
    noetl.sql("INSERT INTO t VALUES (7)");
    wait_until("the insert", || connected.log().contains(",1,7\n"));
    assert!(connected.stop(libc::SIGINT).success());
}

#[test]
fn a_sink_replaces_its_own_file_and_no_other() {
    let noetl = starter();
    noetl.write("revenue.csv", "precious");
    assert!(noetl.fails(1, &["run", "playbook.yaml"]).contains("no record of writing it"));
    assert_eq!(noetl.read("revenue.csv"), "precious");
    fs::remove_file(noetl.dir().join("revenue.csv")).unwrap();
    noetl.cli(&["run", "playbook.yaml"]);
    noetl.cli(&["run", "playbook.yaml", "--fresh"]);
    noetl.cli(&["run", "playbook.yaml", "--data-dir", "another"]);
}

#[test]
fn likely_slips_are_pointed_out() {
    let noetl = starter();
    let said = |arguments: &[&str]| noetl.try_cli(arguments).stderr;
    let validate = |set| said(&["validate", "playbook.yaml", "--set", set]);
    assert!(validate("inptu=x").contains("--set inptu has no effect"));
    assert_eq!(validate("input=orders.csv"), "playbook.yaml is valid\n");
    assert!(said(&["sql", "SELECT * FROM orders.revenue"]).contains(".noetl has no tables"));

    noetl.write(
        "p.yaml",
        "- {step: raw, kind: source, tool: {kind: postgres, query: 'SELECT {{ workload.n }}'}}
- {step: v, kind: mv, upstream: raw, query: SELECT nope FROM raw}",
    );
    let report = said(&["validate", "p.yaml", "--set", "n=1"]);
    assert!(report.contains("not checked: `v`") && !report.contains("warning"), "{report}");
    assert!(noetl.cli(&["explain", "p.yaml", "--set", "n=1"]).contains("v (from raw)"));
}

#[test]
fn a_run_shows_its_plain_steps_and_a_replay_says_what_it_lacks() {
    let postgres = Postgres::start();
    let noetl = Noetl::new().with(postgres.env());
    noetl.write(
        "p.yaml",
        "- {step: setup, tool: {kind: postgres, command: SELECT 1}}
- step: raw
  kind: source
  incremental: {column: id, initial: 0}
  tool: {kind: postgres, query: 'SELECT 1 AS id WHERE 1 > {{ cursor }}'}
- {step: t, kind: table, upstream: raw, primary_key: [id]}",
    );
    let run = noetl.try_cli(&["run", "p.yaml", "--summary", "s.json"]);
    assert!(run.stderr.contains("setup  plain"), "{}", run.stderr);
    let summary: Value = serde_json::from_str(&noetl.read("s.json")).unwrap();
    assert_eq!(summary["steps"][0], json!({"name": "setup", "rows_in": 0, "rows_out": 0}));
    let replay = noetl.try_cli(&["run", "p.yaml", "--replay"]).stderr;
    assert!(replay.contains("`raw` is incremental") && !replay.contains("plain"), "{replay}");
}

#[test]
fn a_detached_run_does_not_wait_for_another_workload() {
    let mut noetl = Noetl::new();
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    // It never answers, so the execution stays unfinished.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/{{{{ workload.n }}}}", silent.local_addr().unwrap());
    noetl.write(
        "p.yaml",
        format!(
            "- {{step: raw, kind: source, tool: {{kind: http, url: '{url}'}}}}
- {{step: t, kind: table, upstream: raw, schema: {{id: int}}}}"
        ),
    );
    let detach = |set| ["run", "p.yaml", "--detach", "--set", set];
    assert_eq!(noetl.cli(&detach("n=1")), "1\n");
    assert!(noetl.fails(1, &detach("n=2")).contains("--replace"));
    assert_eq!(noetl.cli(&[&detach("n=2")[..], &["--replace"]].concat()), "2\n");
}

#[test]
fn doctor_signs_in_with_each_form_of_a_postgres_credential() {
    let postgres = Postgres::start();
    let (mut noetl, port) = (Noetl::new(), postgres.port());
    for (user, code, verdict) in [("postgres", 0, "ok  "), ("nobody", 1, "FAIL")] {
        let object = json!({"host": "127.0.0.1", "port": port, "user": user, "dbname": "postgres"});
        let pairs = format!("host=127.0.0.1 port={port} user={user} dbname=postgres");
        noetl.set("NOETL_CREDENTIAL_OBJECT", object).set("NOETL_CREDENTIAL_PAIRS", pairs);
        let report = noetl.try_cli(&["doctor"]);
        assert_eq!(report.code, code, "{}", report.stdout);
        for name in ["object", "pairs"] {
            assert!(
                report.stdout.contains(&format!("{verdict}  credential `{name}`")),
                "{}",
                report.stdout
            );
        }
    }
}

#[test]
fn an_interrupt_stops_at_a_checkpoint_and_says_how_to_resume() {
    let noetl = polling();
    let mut run =
        noetl.start("noetl", &["run", "playbook.yaml", "--follow", "--summary", "s.json"]);
    wait_for_report(&noetl);
    assert!(noetl.fails(1, &["status"]).contains("is in use"));
    assert!(run.stop(libc::SIGINT).success());
    assert!(run.log().contains("`noetl resume 1`"), "{}", run.log());
    assert!(noetl.cli(&["status"]).contains("interrupted"));
    assert_eq!(execution_status(&noetl), "interrupted");
    assert!(noetl.read("s.json").contains("interrupted"));

    noetl.write("orders.csv", noetl.read("orders.csv") + "7,Dev,paid,1.00\n");
    assert_eq!(noetl.sql("SELECT count(*) FROM orders.orders"), ["6"], "a query resumes nothing");
    let mut resumed = noetl.start("noetl", &["resume", "1"]);
    resumed.wait_until("the new order", || noetl.read("revenue.csv").contains("Dev"));
    assert_eq!(resumed.stop(libc::SIGTERM).code(), Some(130));
    noetl.cli(&["cancel", "1"]);
    assert_eq!(execution_status(&noetl), "cancelled");
}

#[test]
fn a_detached_run_is_watched_paused_resumed_and_cancelled() {
    let mut noetl = polling();
    let server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    assert_eq!(noetl.cli(&["run", "playbook.yaml", "--follow", "--detach"]), "1\n");
    wait_for_report(&noetl);
    let mut watch = noetl.start("noetl", &["watch", "revenue", "--format", "csv"]);
    wait_until("the first rows", || watch.log().contains(",1,Chidi,1,64.00"));
    assert!(watch.stop(libc::SIGINT).success());

    noetl.cli(&["pause", "1"]);
    assert_eq!(execution_status(&noetl), "paused");
    noetl.write("next.csv", noetl.read("orders.csv") + "7,Chidi,paid,1.00\n");
    fs::rename(noetl.dir().join("next.csv"), noetl.dir().join("orders.csv")).unwrap();
    assert!(noetl.cli(&["status"]).contains("execution 1 is paused"));
    noetl.cli(&["resume", "1"]);

    let log = watch.log();
    let flags = log.lines().find_map(|line| line.strip_prefix("resume with ")).unwrap();
    let arguments: Vec<_> =
        ["watch", "revenue", "--format", "csv"].into_iter().chain(flags.split(' ')).collect();
    let watch = noetl.start("noetl", &arguments);
    wait_until("the change", || {
        [",-1,Chidi,1,64.00", ",1,Chidi,2,65.00"].iter().all(|row| watch.log().contains(row))
    });
    assert!(!watch.log().contains("Ada"), "{}", watch.log());
    noetl.cli(&["cancel", "1"]);
    assert!(noetl.fails(1, &["pause", "1"]).contains("already ended"));
}

/// Each change that a CSV watch has printed, as its epoch and the rest of its line.
fn watched(log: &str) -> Vec<(u64, &str)> {
    let lines = log.lines().filter_map(|line| line.split_once(','));
    lines.filter_map(|(epoch, change)| Some((epoch.parse().ok()?, change))).collect()
}

#[test]
fn a_watch_resumes_after_an_epoch_with_no_gap_or_duplicate() {
    let mut noetl = Noetl::new();
    let mut server = noetl.serve();
    noetl.set("NOETL_SERVER", &server.address);
    noetl.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)");
    let watch = ["watch", "t", "--format", "csv"];
    let mut first = noetl.start("noetl", &watch);
    wait_until("the stored row", || watched(&first.log()).len() == 1);
    noetl.sql("UPDATE t SET n = 1");
    wait_until("the update", || watched(&first.log()).len() == 3);
    assert!(first.stop(libc::SIGINT).success());

    noetl.sql("INSERT INTO t VALUES (2, 0); DELETE FROM t WHERE id = 1");
    noetl.restart(&mut server);
    noetl.sql("INSERT INTO t VALUES (3, 0)");

    let log = first.log();
    let before = watched(&log);
    let flags = log.lines().find_map(|line| line.strip_prefix("resume with ")).unwrap();
    let (subscription, last_epoch) = flags.rsplit_once(' ').unwrap();
    assert_eq!(last_epoch, before[2].0.to_string());
    let all = ["1,1,0", "-1,1,0", "1,1,1", "1,2,0", "-1,1,1", "1,3,0"];
    // From an earlier epoch than its last, a subscription repeats exactly what followed that one.
    for seen in [3, 1] {
        let flags = format!("{subscription} {}", before[seen - 1].0);
        let arguments: Vec<_> = watch.into_iter().chain(flags.split(' ')).collect();
        let resumed = noetl.start("noetl", &arguments);
        wait_until("the last insert", || resumed.log().contains(",1,3,0\n"));
        let log = resumed.log();
        let whole = [&before[..seen], &watched(&log)].concat();
        assert_eq!(whole.iter().map(|change| change.1).collect::<Vec<_>>(), all);
        assert!(whole.is_sorted_by_key(|change| change.0), "{whole:?}");
    }

    noetl.sql("CREATE TABLE u (id int)");
    let other: Vec<_> = ["watch", "u"].into_iter().chain(flags.split(' ')).collect();
    assert!(noetl.fails(2, &other).contains("is to `public.t`, not to `u`"));
    let future = format!("watch t {subscription} {}", u64::MAX);
    assert!(noetl.fails(2, &future.split(' ').collect::<Vec<_>>()).contains("in the future"));

    noetl.sql("DROP TABLE t");
    let arguments: Vec<_> = watch.into_iter().chain(flags.split(' ')).collect();
    assert!(noetl.fails(1, &arguments).contains("the subscription has ended"));
}

#[test]
fn doctor_names_what_is_wrong() {
    let postgres = Postgres::start();
    let mut noetl = Noetl::new();
    noetl.set("NOETL_CREDENTIAL_WAREHOUSE", postgres.url());
    assert!(noetl.cli(&["doctor"]).contains("ok    credential `warehouse`: PostgreSQL"));
    noetl
        .set("NATS_URL", format!("nats://127.0.0.1:{}", free_port()))
        .set("NOETL_CREDENTIAL_API", "{");
    let finished = noetl.try_cli(&["doctor"]);
    let failures =
        finished.stdout.lines().filter_map(|line| line.strip_prefix("FAIL  ")?.split(':').next());
    assert_eq!((finished.code, failures.collect()), (1, vec!["NATS", "credential `api`"]));
}

#[test]
fn the_schema_and_completions_describe_the_product() {
    let noetl = Noetl::new();
    let schema: Value = serde_json::from_str(&noetl.cli(&["schema"])).unwrap();
    assert!(schema["$schema"].is_string());
    assert!(noetl.cli(&["completions", "bash"]).contains("--replay"));
}
