//! What connectors tell an operator.

use noetl_testkit::Postgres;

use super::{api::Api, *};

#[test]
fn snapshots_slots_and_retries_are_logged_without_secrets() {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let api = Api::start(&[]);
    api.answer("/?key=hunter2", 503, "busy, s3cret-token");
    let steps = "
- {step: changes, kind: source, tool: {kind: postgres, table: t, cdc: true}}
- {step: copy, kind: table, upstream: changes}
- {step: out, kind: sink, upstream: copy, tool: {kind: http, url: 'API/?key=hunter2', auth: api, retry: {attempts: 2}}}";
    let mut noetl = playbook(steps, Some(&api)).with(postgres.env());
    noetl.set("RUST_LOG", "noetl=info").set("NOETL_CREDENTIAL_API", "s3cret-token");

    let mut run = noetl.start("noetl", &["run", "p.yaml", "--follow"]);
    run.wait_until("the sink retries", || api.calls().len() > 2);
    api.answer("/?key=hunter2", 200, "");
    noetl_testkit::wait_until("the sink recovers", || run.log().contains("a sink has recovered"));
    run.stop(libc::SIGINT);
    let log = run.log();
    for part in [
        "a snapshot begins",
        "created a replication slot",
        "a snapshot has ended",
        "retrying a request",
        "a sink is retrying",
        "503 Service Unavailable: busy",
    ] {
        assert_has(&log, part);
    }
    assert!(!log.contains("hunter2") && !log.contains("s3cret"), "{log}");
    assert_has(
        &noetl.try_cli(&["sql", "DROP SCHEMA p CASCADE"]).stderr,
        "dropped a replication slot",
    );
}
