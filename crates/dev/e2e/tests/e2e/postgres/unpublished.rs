//! Changes that PostgreSQL does not publish are repaired, or stop the capture by name.

use std::process::Command;

use super::{
    Setup,
    capture::{COPY, SLOTS, capture, simple},
};

const TABLE: &str = "
    CREATE TYPE state AS ENUM ('open', 'done');
    CREATE TABLE t (id int PRIMARY KEY, price int, v text, states state[]) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE mid PARTITION OF t FOR VALUES FROM (10) TO (20);
    INSERT INTO t VALUES (1, 5, 'a', '{done}'), (2, 0, 'b', '{}'), (11, 7, 'c', '{open}')";
const REWRITES: [&str; 7] = [
    "ALTER TABLE t ALTER price TYPE bigint USING price * 100",
    "ALTER TABLE t DROP v; ALTER TABLE t ADD v text DEFAULT 'new'",
    "ALTER TYPE state RENAME VALUE 'done' TO 'closed'",
    "CREATE TABLE high (LIKE t); INSERT INTO high (id) VALUES (21); ALTER TABLE t ATTACH PARTITION high DEFAULT",
    "ALTER TABLE t DETACH PARTITION mid",
    "TRUNCATE high",
    "BEGIN; CREATE TABLE late (LIKE t); INSERT INTO late (id) VALUES (12);
     ALTER TABLE t ATTACH PARTITION late FOR VALUES FROM (10) TO (20); COMMIT",
];
const HISTORY: &str =
    "\n- {step: log, kind: sink, upstream: kept, mode: append, tool: {kind: postgres, table: log}}";

impl Setup {
    /// By name, since a column that is added again has moved.
    fn differs(&self) -> String {
        let [a, b] = ["t", COPY].map(|table| format!("(SELECT id, price, v, states FROM {table})"));
        self.difference(&a, &b)
    }
}

#[test]
fn rows_that_change_unseen_between_runs_are_copied_again_and_only_the_difference_flows() {
    let setup = capture(TABLE, "t", HISTORY);
    setup.run();
    for rewrite in REWRITES {
        setup.change_and_run(rewrite);
        assert_eq!(setup.differs(), "", "{rewrite}");
    }
    setup.change_and_run("UPDATE t SET price = 1 WHERE id = 1");
    assert_eq!((setup.differs(), setup.psql(SLOTS)), (String::new(), "1|1".into()));
    let history = setup.psql("SELECT _op, v FROM log WHERE id = 2 ORDER BY _epoch, _op");
    assert_eq!(history, "insert|b\ndelete|b\ninsert|new");
}

#[test]
fn the_same_holds_while_the_table_is_followed() {
    let setup = capture(TABLE, "t", "");
    let mut run = setup.follow();
    run.wait_until("the snapshot", || setup.differs().is_empty());
    for rewrite in [0, 2, 4].map(|number| REWRITES[number]) {
        setup.psql(rewrite);
        run.wait_until(rewrite, || setup.differs().is_empty());
    }
    setup.psql(
        "BEGIN; ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); COMMIT",
    );
    noetl_testkit::wait_until("the cause", || run.log().contains("no longer has the table"));
}

#[test]
fn changes_that_leave_the_rows_alone_cause_no_copy() {
    let partitioned = [
        "CREATE TABLE high PARTITION OF t DEFAULT; INSERT INTO t (id) VALUES (21)",
        "ALTER TYPE state ADD VALUE 'lost'; ALTER TABLE t ADD unused int DEFAULT 1",
    ];
    let plain = ["VACUUM FULL t", "ALTER TABLE t ALTER v SET DEFAULT 'x'", "TRUNCATE t"];
    for (setup, changes) in [(capture(TABLE, "t", ""), &partitioned[..]), (simple(""), &plain)] {
        setup.run();
        for change in changes {
            setup.psql(change);
            let log = setup.noetl.try_cli(super::RUN).stderr;
            setup.assert_same("(SELECT id, v FROM t)", &format!("(SELECT id, v FROM {COPY})"));
            assert!(!log.contains("copied again"), "{change}: {log}");
        }
    }
}

#[test]
fn a_changed_key_or_publication_stops_the_capture_until_a_fresh_run() {
    let setup = simple("");
    setup.run();
    let wider = "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v); INSERT INTO t VALUES (1, 'z')";
    let dropped = "ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey";
    for (change, cause) in [
        (
            "ALTER PUBLICATION OURS SET (publish = 'insert'); DELETE FROM t WHERE id = 2",
            "publication altered",
        ),
        (
            "ALTER PUBLICATION OURS DROP TABLE t; UPDATE t SET v = 'x'; ALTER PUBLICATION OURS ADD TABLE t",
            "publication altered",
        ),
        (wider, "key or replica identity changed"),
    ] {
        setup.psql(&change.replace("OURS", &setup.psql("SELECT pubname FROM pg_publication")));
        (0..2).for_each(|_| setup.assert_run_fails(&[cause, "--fresh"]));
        setup.noetl.cli(&["run", "p.yaml", "--fresh"]);
        setup.assert_same("t", COPY);
    }
    let mut run = setup.follow();
    run.wait_until("the stream", || {
        setup.psql("SELECT state FROM pg_stat_replication") == "streaming"
    });
    setup.psql(dropped);
    noetl_testkit::wait_until("the cause", || {
        run.log().contains("key or replica identity changed")
    });
}

#[test]
fn a_server_that_was_restored_stops_the_capture_even_after_it_has_written_more() {
    let setup = simple("");
    setup.run();
    let (data, saved) = (setup.postgres.data_dir(), setup.noetl.dir().join("saved"));
    setup.postgres.stop();
    assert!(Command::new("cp").arg("-a").args([&data, &saved]).status().unwrap().success());
    setup.postgres.restart();
    let filler = "CREATE TABLE filler AS SELECT generate_series(1, 20000)";
    setup.change_and_run(&format!("INSERT INTO t VALUES (3, 'c'); {filler}"));

    setup.postgres.stop();
    std::fs::remove_dir_all(&data).unwrap();
    assert!(Command::new("mv").args([&saved, &data]).status().unwrap().success());
    setup.postgres.restart();
    setup.psql("INSERT INTO t VALUES (4, 'd')");
    setup.assert_run_fails(&["restored to an earlier point", "--fresh"]);
    setup.psql(&format!("{filler}; INSERT INTO filler TABLE filler"));
    setup.assert_run_fails(&["--fresh"]);
    setup.noetl.cli(&["run", "p.yaml", "--fresh"]);
    assert_eq!(setup.noetl.sql("SELECT id FROM p.kept ORDER BY id"), ["1", "2", "4"]);
}

#[test]
fn a_refused_update_gives_its_large_value_to_no_other_row() {
    let setup = Setup::new(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 1, repeat('A', 9000)), (2, 2, repeat('B', 9000))",
        "
- {step: changes, kind: source, on_error: continue, tool: {kind: postgres, table: t, cdc: true}}
- {step: kept, kind: table, upstream: changes, on_error: continue}",
    );
    setup.run();
    setup.psql("UPDATE t SET id = 3, n = 'NaN' WHERE id = 1; UPDATE t SET n = 5 WHERE id = 2");
    setup.noetl.try_cli(super::RUN);
    assert_eq!(setup.noetl.sql("SELECT id, n::int, left(body, 2) FROM p.kept"), ["2,5,BB"]);
}
