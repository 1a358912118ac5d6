//! Change capture: the hand-over, the slot, and the changes that are easy to get wrong.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use noetl_testkit::wait_until;

use super::Setup;

pub(super) const SLOTS: &str =
    "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)";

/// `table` captured as `kept`, upserted into `copy`, and these steps.
pub(super) fn capture(sql: &str, table: &str, steps: &str) -> Setup {
    let playbook = format!(
        "
- {{step: changes, kind: source, tool: {{kind: postgres, table: '{table}', cdc: true}}}}
- {{step: kept, kind: table, upstream: changes}}
- {{step: out, kind: sink, upstream: kept, tool: {{kind: postgres, table: '{table} copy'}}}}{steps}"
    );
    Setup::new(sql, &playbook)
}

pub(super) fn simple(steps: &str) -> Setup {
    capture(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')",
        "t",
        steps,
    )
}

pub(super) const COPY: &str = "\"t copy\"";

#[test]
fn awkward_names_and_one_key_changed_many_times_come_through() {
    let setup = capture(
        r#"CREATE TABLE "Order Lines" ("lineId" int PRIMARY KEY, "unit price" numeric(6,2), "a""b" text);
           INSERT INTO "Order Lines" VALUES (1, 1, 'x'), (2, 2, 'y')"#,
        "Order Lines",
        "",
    );
    let churn = |key: u32| {
        format!(
            r#"INSERT INTO "Order Lines" VALUES ({key}, 0, 'old'); DELETE FROM "Order Lines" WHERE "lineId" = {key};
               INSERT INTO "Order Lines" VALUES ({key}, 0, 'new');"#
        )
    };
    for change in [
        String::new(),
        r#"UPDATE "Order Lines" SET "unit price" = 9.5; DELETE FROM "Order Lines" WHERE "lineId" = 2"#.to_owned(),
        format!("BEGIN; {} COMMIT", churn(4)),
        format!(r#"BEGIN; {} DELETE FROM "Order Lines" WHERE "lineId" >= 4; COMMIT"#, churn(5)),
    ] {
        setup.change_and_run(&change);
        setup.assert_same("\"Order Lines\"", "\"Order Lines copy\"");
    }
}

#[test]
fn an_unchanged_toast_value_stays_through_updates_and_key_changes() {
    let setup = capture(
        "CREATE TABLE t (id int PRIMARY KEY, title text, body text);
         INSERT INTO t SELECT 1, 'a', string_agg(md5(n::text), '') FROM generate_series(1, 3200) n",
        "t",
        "",
    );
    for change in [
        "",
        "UPDATE t SET title = 'x'; UPDATE t SET id = 2; UPDATE t SET title = 'y'",
        "ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET title = 'z'; UPDATE t SET id = 3",
    ] {
        setup.change_and_run(change);
        setup.assert_same("t", COPY);
    }
}

#[test]
fn truncate_reaches_views_and_sinks() {
    let setup =
        simple("\n- {step: ids, kind: mv, upstream: kept, query: 'SELECT sum(id) FROM kept'}");
    setup.run();
    setup
        .change_and_run("INSERT INTO t VALUES (7, 'g'); TRUNCATE t; INSERT INTO t VALUES (3, 'c')");
    setup.run();
    assert_eq!(setup.psql(&format!("TABLE {COPY}")), "3|c");
    assert_eq!(setup.noetl.sql("SELECT * FROM p.ids"), ["3"]);
}

#[test]
fn a_run_leaves_the_slot_past_what_it_took() {
    let setup = simple("");
    setup.run();
    let before = setup.psql("INSERT INTO t VALUES (3, 'c'); SELECT pg_current_wal_lsn()");
    setup.run();
    let passed = format!("SELECT confirmed_flush_lsn >= '{before}' FROM pg_replication_slots");
    wait_until("the slot to advance", || setup.psql(&passed) == "t");
}

#[test]
fn the_hand_over_is_exact_under_writes_and_kills() {
    let setup = capture(
        "CREATE TABLE t AS SELECT id, 0 AS n FROM generate_series(1, 100000) id;
         ALTER TABLE t ADD PRIMARY KEY (id); CREATE SEQUENCE s START 100001",
        "t",
        "",
    );
    let writing = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            let round = "INSERT INTO t VALUES (nextval('s'), 0);
                UPDATE t SET n = n + 1 WHERE id = (SELECT currval('s') * 7 % 100000);
                DELETE FROM t WHERE id = (SELECT currval('s') * 11 % 100000); SELECT pg_sleep(0.005);";
            while writing.load(Relaxed) {
                setup.psql(&round.repeat(20));
            }
        });
        let kills = scope.spawn(|| {
            let copied = |rows: u32| format!("SELECT count(*) > {rows} FROM {COPY}");
            for condition in [
                "SELECT count(*) > 0 FROM pg_replication_slots".to_owned(),
                copied(0),
                copied(95_000),
            ] {
                let holds =
                    || setup.postgres.try_psql(&condition).is_ok_and(|answer| answer == "t");
                setup.follow().wait_until(&condition, holds);
            }
        });
        let kills = kills.join();
        writing.store(false, Relaxed);
        kills.unwrap();
    });
    setup.run();
    setup.assert_same("t", COPY);
    assert_eq!(setup.psql(SLOTS), "1|1");
}

#[test]
fn a_transaction_shows_whole_or_not_at_all() {
    let setup = simple(
        "
- {step: size, kind: mv, upstream: kept, query: 'SELECT count(*) AS n FROM kept'}
- {step: sizes, kind: sink, upstream: size, mode: append, tool: {kind: postgres, table: sizes}}",
    );
    let mut run = setup.follow();
    run.wait_until("the snapshot", || setup.difference("t", COPY).is_empty());
    setup.psql("INSERT INTO t SELECT id, repeat('x', 200) FROM generate_series(3, 30000) id");
    run.wait_until("the transaction", || setup.psql("SELECT max(n) FROM sizes") == "30000");
    assert_eq!(setup.psql("SELECT count(*) FROM sizes WHERE n NOT IN (0, 2, 30000)"), "0");
}

#[test]
fn the_slot_advances_while_the_table_is_idle_and_survives_a_restart() {
    let setup = simple("");
    let mut run = setup.follow();
    run.wait_until("the snapshot", || setup.difference("t", COPY).is_empty());
    let end = setup.psql(
        "CREATE TABLE other (filler text); ALTER TABLE other ALTER filler SET STORAGE EXTERNAL;
         INSERT INTO other SELECT repeat('x', 1000000) FROM generate_series(1, 200); SELECT pg_current_wal_lsn()",
    );
    let passed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
    run.wait_until("the slot to advance", || setup.psql(&passed) == "t");

    setup.postgres.restart();
    setup.psql("UPDATE t SET v = 'after'");
    run.wait_until("the change after the restart", || setup.difference("t", COPY).is_empty());
}

#[test]
fn the_slot_never_passes_a_change_that_a_crash_would_lose() {
    let mut setup = simple("");
    setup.run();
    setup.noetl.set("NOETL_BARRIER_INTERVAL_MS", 60_000);
    let mut run = setup.follow();
    let streaming = "SELECT state = 'streaming' FROM pg_stat_replication";
    run.wait_until("the stream", || setup.psql(streaming) == "t");
    let end = setup.psql("INSERT INTO t VALUES (3, 'c'); SELECT pg_current_wal_lsn()");
    let sent = setup.psql("SELECT now()");
    let answered = format!(
        "SELECT sent_lsn >= '{end}' AND reply_time > '{sent}'::timestamptz + '1s' FROM pg_stat_replication"
    );
    run.wait_until("a report after the change", || setup.psql(&answered) == "t");
    drop(run);
    setup.noetl.set("NOETL_BARRIER_INTERVAL_MS", 50);
    setup.run();
    setup.assert_same("t", COPY);
}

#[test]
fn a_schema_change_is_followed_or_stops_the_capture() {
    let setup = Setup::new(
        "CREATE TABLE t (id int PRIMARY KEY, v int, unused int); INSERT INTO t VALUES (1, 1, 1)",
        "
- {step: changes, kind: source, tool: {kind: postgres, table: t, cdc: true}}
- {step: kept, kind: table, upstream: changes, schema: [{id: int}, {v: int}]}",
    );
    setup.run();
    setup.change_and_run(
        "ALTER TABLE t DROP unused, ADD more text; INSERT INTO t VALUES (2, 2, 'x')",
    );
    assert_eq!(setup.noetl.sql("SELECT * FROM p.kept ORDER BY id"), ["1,1", "2,2"]);

    setup.psql("ALTER TABLE t ALTER v TYPE numeric USING v * 100; INSERT INTO t VALUES (3, 300)");
    setup.assert_run_fails(&["column `v`", "another type", "--fresh"]);
    setup.noetl.cli(&["run", "p.yaml", "--fresh"]);
    assert_eq!(setup.noetl.sql("SELECT sum(v) FROM p.kept"), ["600"]);
    assert_eq!(setup.psql(SLOTS), "1|1");

    setup.psql("ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)");
    setup.assert_run_fails(&["no longer has the table", "--fresh"]);
    setup.noetl.cli(&["sql", "DROP SCHEMA p CASCADE"]);
    assert_eq!(setup.psql(SLOTS), "0|0");
}

#[test]
fn a_table_that_cannot_be_captured_is_refused_and_left_alone() {
    let setup = capture("CREATE TABLE t (id int)", "t", "");
    setup.assert_run_fails(&["no replica identity"]);
    assert_eq!(setup.psql(SLOTS), "0|0");

    setup.psql("ALTER TABLE t ADD PRIMARY KEY (id), ADD code text");
    let other_key = setup
        .noetl
        .read("p.yaml")
        .replace("upstream: changes", "upstream: changes, primary_key: [code]");
    setup.noetl.write("p.yaml", other_key);
    let refused = setup.noetl.try_cli(super::RUN);
    assert!(refused.code > 0 && refused.stderr.contains("REPLICA IDENTITY FULL"), "{refused:?}");

    setup.change_and_run(
        "ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a'), (2, 'b')",
    );
    setup.change_and_run("UPDATE t SET code = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2");
    setup.assert_same("t", COPY);
}

#[test]
fn partitions_are_captured_as_their_table() {
    let setup = capture(
        "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
         CREATE TABLE high (v text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION high DEFAULT;
         INSERT INTO t VALUES (1, 'a'), (11, 'b')",
        "t",
        "",
    );
    for change in ["", "UPDATE t SET id = id + 20, v = v || 'x'; INSERT INTO t VALUES (2, 'c')"] {
        setup.change_and_run(change);
        setup.assert_same("t", COPY);
    }
}

#[test]
fn padded_text_compares_as_it_does_in_postgresql() {
    let setup = capture(
        "CREATE DOMAIN short AS char(4); CREATE TABLE t (code char(5) PRIMARY KEY, own short, v text);
         INSERT INTO t VALUES ('ab', 'ab', 'ab '), ('gone', '', '')",
        "t",
        "
- {step: read, kind: source, tool: {kind: postgres, query: 'TABLE t'}}
- {step: queried, kind: table, upstream: read}",
    );
    setup.run();
    setup.change_and_run("INSERT INTO t VALUES ('c', 'c', 'c'); DELETE FROM t WHERE code = 'gone'");
    for table in ["kept", "queried"] {
        let counts =
            "count(*), count(*) FILTER (WHERE code = own), count(*) FILTER (WHERE code = v)";
        assert_eq!(setup.noetl.sql(&format!("SELECT {counts} FROM p.{table}")), ["2,2,1"]);
    }
}
