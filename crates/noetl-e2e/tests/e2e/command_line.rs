//! The command line's own behaviour: formats, pipes, interrupts and the small commands.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use noetl_testkit::{Noetl, Postgres, free_port, in_repository, spawn, wait_until};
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

#[test]
fn an_interrupt_stops_at_a_checkpoint_and_says_how_to_resume() {
    let noetl = polling();
    let mut run = noetl.start("noetl", &["run", "playbook.yaml", "--follow"]);
    wait_for_report(&noetl);
    assert!(noetl.fails(1, &["status"]).contains("is in use"));
    assert!(run.stop(libc::SIGINT).success());
    assert!(run.log().contains("`noetl resume 1`"), "{}", run.log());
    assert!(noetl.cli(&["status"]).contains("interrupted"));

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

#[test]
fn the_manual_names_every_command_flag_and_setting() {
    let noetl = Noetl::new();
    let manual = fs::read_to_string(in_repository("docs/cli.md")).unwrap();
    let mut commands: Vec<Vec<String>> = ["noetl", "noetl-meta", "noetl-worker", "noetl-compactor"]
        .map(|name| vec![name.to_owned()])
        .into();
    let mut missing = std::collections::BTreeSet::new();
    while let Some(command) = commands.pop() {
        let arguments: Vec<_> = command[1..].iter().map(String::as_str).chain(["--help"]).collect();
        let help =
            String::from_utf8(noetl.command(&command[0], &arguments).output().unwrap().stdout)
                .unwrap();
        let listed = help
            .split("Commands:\n")
            .skip(1)
            .flat_map(|list| list.lines().take_while(|l| !l.is_empty()));
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        commands.extend(
            names
                .filter(|name| !["", "help"].contains(name))
                .map(|name| [&command[..], &[name.to_owned()]].concat()),
        );

        let words = help.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
        let named = words
            .filter(|word| ["--", "NOETL_", "NATS_"].iter().any(|start| word.starts_with(start)));
        missing.extend(
            named
                .map(str::to_owned)
                .chain([command.join(" ")])
                .filter(|name| !manual.contains(name)),
        );
    }
    assert!(missing.is_empty(), "docs/cli.md leaves out {missing:?}");
}
