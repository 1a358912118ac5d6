//! A capture leaves its source's writers and its shutdown alone, and refuses what it would get wrong.

use noetl_testkit::wait_until;

use super::capture::{COPY, SLOTS, capture, simple};

#[test]
fn a_table_whose_changes_would_be_lost_or_fail_is_refused_before_anything_is_made() {
    let setup = capture("", "t", "");
    let keyed = "CREATE TABLE t (id int PRIMARY KEY, v int NOT NULL)";
    let split = "PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF t DEFAULT";
    for (table, cause) in [
        (
            format!("CREATE TABLE t (id int, v int) {split}; ALTER TABLE t REPLICA IDENTITY FULL"),
            "ALTER TABLE part REPLICA IDENTITY FULL",
        ),
        (format!("{keyed} {split}; ALTER TABLE part REPLICA IDENTITY NOTHING"), "publishing part"),
        (format!("{keyed} {split}; ALTER TABLE part SET UNLOGGED"), "part is unlogged"),
        (
            format!(
                "{keyed} {split}; CREATE UNIQUE INDEX by_v ON part (v);
                 ALTER TABLE part REPLICA IDENTITY USING INDEX by_v"
            ),
            "do not carry the table's key",
        ),
        (format!("{keyed}; CREATE TABLE child () INHERITS (t)"), "child inherits from it"),
        (
            "CREATE TABLE t (id int, v int, twice int GENERATED ALWAYS AS (2 * v) STORED, PRIMARY KEY (id, twice))".into(),
            "generated column `twice`",
        ),
    ] {
        setup.psql(&format!("DROP TABLE IF EXISTS t CASCADE; {table}"));
        setup.assert_run_fails(&[cause]);
        assert_eq!(setup.psql(SLOTS), "0|0", "{table}");
    }
    setup.change_and_run(
        "DROP TABLE t; CREATE TABLE t (id int, v int, PRIMARY KEY (id) INCLUDE (v)); INSERT INTO t VALUES (1, 1)",
    );
    setup.change_and_run("UPDATE t SET v = 2");
    setup.assert_same("t", COPY);
}

#[test]
fn a_paused_capture_lets_go_of_the_server_and_later_takes_each_change_once() {
    let mut setup = simple("");
    let server = setup.noetl.serve();
    setup.noetl.set("NOETL_SERVER", &server.address);
    setup.noetl.cli(&["run", "p.yaml", "--follow", "--detach"]);
    wait_until("the snapshot", || setup.difference("t", COPY).is_empty());
    // The second is larger than all that is read ahead, and its updates must not be repeated.
    for change in [
        "INSERT INTO t VALUES (3, 'c')",
        "BEGIN; ALTER TABLE t ALTER v SET STORAGE EXTERNAL; UPDATE t SET v = repeat('x', 9000) WHERE id = 3;
         UPDATE t SET id = 0 WHERE id = 3; INSERT INTO t SELECT id, repeat('y', 1500) FROM generate_series(4, 8000) id; COMMIT",
    ] {
        setup.noetl.cli(&["pause", "1"]);
        setup.psql(change);
        wait_until("the reader to leave", || setup.psql("TABLE pg_stat_replication").is_empty());
        setup.noetl.cli(&["resume", "1"]);
        wait_until("the change", || setup.difference("t", COPY).is_empty());
    }
}
