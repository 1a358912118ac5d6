//! A capture keeps its connection and its snapshot while the plan around it changes.

use noetl_testkit::wait_until;

use super::Setup;
use crate::serving::{Sql, add_worker};

/// The server's processes that read a slot.
const READERS: &str = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walsender'";

const TABLES: &str = "
    CREATE TABLE big (id int PRIMARY KEY);
    INSERT INTO big SELECT n FROM generate_series(1, 3000) n";

const PLAYBOOK: &str = "
- {step: changes, kind: source, tool: {kind: postgres, table: big, cdc: true}}
- {step: big, kind: table, upstream: changes, append_only: true}
- {step: file, kind: source, tool: {kind: file, path: small.csv}}
- {step: small, kind: table, upstream: file, primary_key: [id]}";

#[test]
fn a_snapshot_outlasts_a_watch_a_new_view_a_new_worker_and_an_edit() {
    let setup = Setup::new(TABLES, PLAYBOOK);
    setup.noetl.write("small.csv", "id\n1\n2\n");
    let mut server = setup.noetl.cluster(1);
    let mut sql = Sql::connect(&server.url());
    // Making a slot waits for every open transaction, so the snapshot cannot end before this does.
    let mut blocker = Sql::connect(&setup.postgres.url());
    blocker.run("BEGIN; SELECT pg_current_xact_id()");
    setup.noetl.cli(&["run", "p.yaml", "--follow", "--detach", "--server", &server.address]);
    let mut count = |name: &str| sql.try_run(&format!("SELECT count(*) FROM {name}")).ok();
    wait_until("the small table", || count("p.small").as_deref() == Some("2"));
    wait_until("the slot", || !setup.psql("SELECT 1 FROM pg_replication_slots").is_empty());

    let watch = setup.noetl.start("noetl", &["watch", "p.small", "--server", &server.address]);
    let mut other = Sql::connect(&server.url());
    wait_until("the watched rows", || watch.log().lines().count() >= 3);
    other.run("CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM p.small");
    add_worker(&setup.noetl, &mut server);
    wait_until("the second worker to have slots", || {
        other.run("SELECT count(DISTINCT worker_id) FROM noetl.actors WHERE pipeline = 'p'") == "2"
    });
    other.run("DROP MATERIALIZED VIEW v");
    let edit = "\n- {step: n, kind: mv, upstream: small, query: 'SELECT count(*) FROM small'}";
    setup.noetl.write("p.yaml", format!("{PLAYBOOK}{edit}"));
    setup.noetl.cli(&["run", "p.yaml", "--follow", "--detach", "--server", &server.address]);
    wait_until("the edit", || other.try_run("SELECT * FROM p.n").is_ok_and(|n| n == "2"));
    blocker.run("COMMIT");
    wait_until("the snapshot", || count("p.big").as_deref() == Some("3000"));
    wait_until("the stream", || !setup.psql(READERS).is_empty());
    let reader = setup.psql(READERS);

    other.run("CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM p.big");
    setup.psql("INSERT INTO big VALUES (0)");
    wait_until("a change", || other.run("SELECT * FROM v") == "3001");
    assert_eq!(setup.psql(READERS), reader);
    assert_eq!(server.log().matches("a snapshot begins").count(), 1);
}
