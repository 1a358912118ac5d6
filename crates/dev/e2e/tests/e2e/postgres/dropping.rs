//! `noetl drop`, and what PostgreSQL keeps for a playbook.

use super::Setup;

const TABLES: &str = "
    CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO a VALUES (1)";

const PLAYBOOK: &str = "
- {step: from_a, kind: source, tool: {kind: postgres, table: a, cdc: true}}
- {step: from_b, kind: source, tool: {kind: postgres, table: b, cdc: true}}
- {step: a, kind: table, upstream: from_a}
- {step: b, kind: table, upstream: from_b}
- {step: out, kind: sink, upstream: a, delivery: exactly_once, tool: {kind: postgres, table: copy}}";

/// The names of its slots, publications and rows of progress.
fn kept(setup: &Setup) -> Vec<String> {
    let names = setup.psql(
        "SELECT slot_name::text FROM pg_replication_slots UNION ALL SELECT pubname::text FROM pg_publication \
         UNION ALL SELECT sink FROM noetl_sink_progress ORDER BY 1",
    );
    names.lines().map(str::to_owned).collect()
}

#[test]
fn a_drop_names_what_it_could_not_clean_up_and_can_be_retried_or_forced() {
    let setup = Setup::new(TABLES, PLAYBOOK);
    let noetl = &setup.noetl;
    for force in [false, true] {
        setup.run();
        let names = kept(&setup);
        assert!(names.len() >= 3, "{names:?}");
        setup.postgres.stop();
        for _ in 0..2 {
            let error = noetl.fails(1, &["drop", "p"]);
            assert!(names.iter().all(|name| error.contains(name)), "{names:?}: {error}");
        }
        assert_eq!(noetl.sql("SELECT count(*) FROM noetl.objects"), ["0"]);
        if force {
            let list = noetl.fails(0, &["drop", "p", "--force"]);
            assert!(names.iter().all(|name| list.contains(name)), "{names:?}: {list}");
        }
        setup.postgres.restart();
        assert_eq!(noetl.fails(0, &["drop", "p.yaml"]), "`p` is dropped\n");
        assert_eq!(kept(&setup), if force { names } else { Vec::new() });
        assert_eq!(setup.psql("SELECT id FROM copy").trim(), "1");
    }
}

#[test]
fn a_drop_stops_a_running_playbook_unless_a_view_reads_it() {
    let setup = Setup::new(TABLES, PLAYBOOK);
    setup.run();
    let server = setup.noetl.serve();
    let cli = |code, arguments: &[&str]| {
        setup.noetl.fails(code, &[arguments, &["--server", &server.address]].concat())
    };
    let mut sql = crate::serving::Sql::connect(&server.url());
    cli(0, &["run", "p.yaml", "--follow", "--detach"]);
    sql.run("CREATE MATERIALIZED VIEW v AS SELECT * FROM p.a");
    assert!(cli(1, &["drop", "p"]).contains("\"v\"; drop that first, or add --cascade"));
    assert!(cli(1, &["drop", "q"]).contains("there is no playbook `q`"));
    assert!(cli(2, &["drop", "public"]).contains("no playbook"));
    let status = "SELECT status FROM noetl.execution WHERE execution_id = 2";
    assert_eq!(sql.run(status), "running");

    cli(0, &["drop", "p", "--cascade"]);
    assert_eq!(sql.run(status), "cancelled");
    assert_eq!(sql.run("SELECT name FROM noetl.objects"), "public");
    assert_eq!(kept(&setup), [""; 0]);
}
