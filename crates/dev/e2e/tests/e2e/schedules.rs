//! Playbooks that a server runs at the times of their `schedule`.

use std::{
    thread::sleep,
    time::{Duration, SystemTime},
};

use noetl_testkit::{Noetl, Server, wait_until};

use crate::serving::Sql;

const EVERY_SECOND: &str = "* * * * * *";
const YEARLY: &str = "0 3 1 1 *";

fn write(noetl: &Noetl, cron: Option<&str>, query: &str) {
    let schedule = cron.map(|cron| format!("schedule: {{cron: '{cron}', timezone: Asia/Tokyo}}"));
    let playbook = format!(
        "{}\nworkload: {{factor: 1}}\nworkflow:
        - {{step: file, kind: source, tool: {{kind: file, path: rows.csv}}}}
        - {{step: rows, kind: table, upstream: file, primary_key: [id]}}
        - {{step: total, kind: mv, upstream: rows, query: '{query}'}}",
        schedule.unwrap_or_default()
    );
    noetl.write("p.yaml", playbook);
}

const SUM: &str = "SELECT sum(id) * {{ workload.factor }} AS n FROM rows";

fn started(cron: &str) -> (Noetl, Server, Sql) {
    let noetl = Noetl::new();
    noetl.write("rows.csv", "id\n1\n");
    write(&noetl, Some(cron), SUM);
    let server = noetl.serve();
    let sql = Sql::connect(&server.url());
    (noetl, server, sql)
}

fn until_idle(sql: &mut Sql) {
    let running = "SELECT count(*) FROM noetl.execution WHERE status = 'running'";
    wait_until("the run to end", || sql.run(running) == "0");
}

#[test]
fn runs_never_overlap_and_those_missed_in_a_restart_become_one() {
    let (noetl, mut server, mut sql) = started(EVERY_SECOND);
    noetl.cli(&["run", "p.yaml", "--detach", "--set", "factor=10", "--server", &server.address]);
    let total = |sql: &mut Sql| sql.try_run("SELECT n FROM p.total").unwrap_or_default();
    wait_until("the first run", || total(&mut sql) == "10");
    noetl.replace("rows.csv", "id\n1\n2\n");
    wait_until("a scheduled run", || total(&mut sql) == "30");

    // With no worker, a run stays unfinished. A command on the data directory starts none.
    server.processes.clear();
    let last = || noetl.sql("SELECT last_execution_id FROM noetl.schedules").concat();
    let before = last();
    noetl.try_cli(&["cancel", &before]);
    sleep(Duration::from_secs(3));
    assert_eq!(last(), before);
    let restarted = humantime::format_rfc3339_micros(SystemTime::now());
    let (mut server, run) = (noetl.cluster(0), before.parse::<u64>().unwrap() + 1);
    let exists = |id: u64| {
        noetl.try_cli(&["status", &id.to_string(), "--server", &server.address]).code == 0
    };
    wait_until("the run that was missed", || exists(run));
    sleep(Duration::from_secs(2));
    assert!(!exists(run + 1));

    server.processes.clear();
    let is_moved_on = format!(
        "SELECT last_execution_id, (next_run_at > '{restarted}')::int FROM noetl.schedules"
    );
    assert_eq!(noetl.sql(&is_moved_on), [format!("{run},1")]);
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    let completed = format!(
        "SELECT count(*) FROM noetl.execution WHERE status = 'completed' AND execution_id IN ({run}, {run} + 1)"
    );
    wait_until("that run to resume, and the next", || sql.run(&completed) == "2");
}

#[test]
fn a_schedule_is_replaced_by_a_submission_and_goes_with_its_key_or_its_playbook() {
    let (noetl, server, mut sql) = started(YEARLY);
    let run = |flags: &[&str]| {
        noetl.try_cli(&[&["run", "p.yaml", "--server", &server.address], flags].concat())
    };
    let listed = "SELECT playbook, cron, timezone, to_char(next_run_at, 'MM-DD HH24:MI'), \
                  last_execution_id FROM noetl.schedules";
    assert!(run(&[]).stderr.contains("its `schedule` starts with --server and --detach"));
    assert_eq!(run(&["--detach", "--follow"]).code, 2);
    assert_eq!(sql.run(listed), "");

    assert!(run(&["--detach"]).stderr.contains("-12-31T18:00:00Z"));
    until_idle(&mut sql);
    assert_eq!(run(&["--set", "factor=2"]).code, 0);
    assert_eq!(sql.run(listed), "p|0 3 1 1 *|Asia/Tokyo|12-31 18:00|2");

    write(&noetl, Some("0 4 1 1 *"), SUM);
    assert_eq!(run(&["--fresh"]).code, 0);
    let replaced = "p|0 4 1 1 *|Asia/Tokyo|12-31 19:00|4";
    assert_eq!(sql.run(listed), replaced);
    write(&noetl, Some("0 5 1 1 *"), "SELECT missing FROM rows");
    assert_eq!(run(&[]).code, 2);
    assert_eq!(sql.run(listed), replaced);

    write(&noetl, None, SUM);
    assert_eq!(run(&[]).code, 0);
    assert_eq!(sql.run(listed), "");
    write(&noetl, Some(YEARLY), SUM);
    for drop in [["drop", "p"], ["sql", "DROP SCHEMA p"]] {
        assert_eq!(run(&["--detach"]).code, 0);
        until_idle(&mut sql);
        assert_ne!(sql.run(listed), "");
        noetl.cli(&[&drop[..], &["--server", &server.address]].concat());
        assert_eq!(sql.run(listed), "");
    }
}
