//! The image, run by Docker as a hardened cluster would run it.

use noetl_testkit::{
    docker::{self, Container, docker},
    needs, wait_until,
};

use crate::assert_has;

const PLAYBOOK: &str = "
- {step: answer, tool: {kind: duckdb, command: SELECT 6 * 7 AS n}}
- {step: events, kind: table, schema: [{id: int}], primary_key: [id]}
";

#[test]
fn it_runs_as_its_user_on_a_read_only_root_within_its_memory_and_stops_when_told() {
    needs!("docker");
    let server = Container::run(&[
        "--read-only",
        "--cap-drop=ALL",
        "--network=none",
        "--memory=640m",
        "--volume=/opt/noetl/data",
        "--env=NOETL_API_TOKEN=secret",
        "--env=NOETL_SERVER=localhost:5690",
        docker::image(),
    ]);
    let sql = |query| server.exec(&["noetl", "sql", "--format=csv", query]);
    wait_until("the server", || sql("SELECT 1").is_ok());
    assert_eq!(server.exec(&["id", "-u"]).unwrap(), "10001\n");

    let run = r#"echo "$0" | noetl run /dev/stdin --base-dir="#;
    server.exec(&["sh", "-c", run, PLAYBOOK]).unwrap();
    sql("INSERT INTO stdin.events VALUES (1)").unwrap();
    let result = sql("SELECT payload FROM noetl.event WHERE step = 'answer'").unwrap();
    assert_has(&result, "42");
    assert_has(&server.exec(&["noetl", "doctor"]).unwrap_or_else(|said| said), "640 MB");

    // Docker would kill it after a minute, and the code would then be 137.
    docker(&["stop", "--timeout=60", &server.0]);
    assert_eq!(server.inspect(".State.ExitCode"), "0");
    docker(&["start", &server.0]);
    wait_until("the row", || sql("SELECT * FROM stdin.events") == Ok("id\n1\n".into()));
}
