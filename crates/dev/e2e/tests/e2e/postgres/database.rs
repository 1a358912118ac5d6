//! Many tables of one database: one slot, schema changes, and what a DBA has to do.

use noetl_testkit::{Noetl, Postgres, wait_until};

use super::{
    RUN, Setup,
    capture::{COPY, SLOTS, capture},
};

/// A database, and the playbook that `noetl init` writes to mirror it in another.
struct Mirror {
    setup: Setup,
    target: Postgres,
}

impl Mirror {
    fn new(sql: &str) -> Self {
        let (mut setup, target) = (Setup::new(sql, ""), Postgres::start());
        setup.noetl.set("NOETL_CREDENTIAL_TARGET", target.url());
        let mirror = Self { setup, target };
        mirror.init();
        mirror
    }

    fn init(&self) {
        let noetl = &self.setup.noetl;
        _ = std::fs::remove_dir_all(noetl.dir().join("p"));
        noetl.cli(&["init", "p", "--from", "postgres", "--to", "target"]);
        noetl.write("p.yaml", noetl.read("p/playbook.yaml"));
    }

    /// The rows of a table in the source and in the target.
    fn rows(&self, table: &str) -> [String; 2] {
        let sql = format!("SELECT to_jsonb(r)::text FROM {table} r ORDER BY 1");
        [&self.setup.postgres, &self.target]
            .map(|server| server.try_psql(&sql).unwrap_or_else(|error| error))
    }

    #[track_caller]
    fn assert_equal(&self, table: &str, after: &str) {
        let [source, target] = self.rows(table);
        assert_eq!(target, source, "{table} after {after}");
    }
}

#[test]
fn twelve_tables_take_one_slot_and_one_transaction_and_one_more_copies_no_other() {
    let each = |sql: &str| (1..=12).map(|n| sql.replace('#', &n.to_string())).collect::<String>();
    let mirror = Mirror::new(&each(
        "CREATE TABLE t# (id int PRIMARY KEY, n int); INSERT INTO t# VALUES (1, #);",
    ));
    let Mirror { setup, target } = &mirror;
    setup.run();
    setup.change_and_run(&format!("BEGIN; {} COMMIT", each("UPDATE t# SET n = -n;")));
    let writers = format!(
        "SELECT count(DISTINCT x), sum(n) FROM ({} SELECT NULL, 0) a",
        each("SELECT xmin::text x, n FROM t# UNION ALL ")
    );
    assert_eq!((target.psql(&writers), setup.psql(SLOTS)), ("1|-78".into(), "1|1".into()));

    setup.psql(r#"CREATE SCHEMA "a b"; CREATE TABLE "a b".t1 (id int PRIMARY KEY); INSERT INTO "a b".t1 VALUES (7)"#);
    setup.psql("UPDATE t2 SET n = 0");
    let more = r#"
  - {step: more_changes, kind: source, tool: {kind: postgres, auth: postgres, table: '"a b".t1', cdc: true}}
  - {step: more, kind: table, upstream: more_changes}"#;
    setup.noetl.write("p.yaml", setup.noetl.read("p.yaml") + more);
    let before = setup.scans("t1");
    setup.run();
    assert_eq!(
        (setup.noetl.sql("SELECT * FROM p.more"), setup.scans("t1")),
        (vec!["7".into()], before)
    );
    mirror.assert_equal("t2", "a table was added");

    setup.noetl.cli(&["refresh", "p.t3"]);
    setup.change_and_run("UPDATE t3 SET n = 0");
    mirror.assert_equal("t3", "a refresh");
    assert_eq!((setup.psql(SLOTS), setup.scans("t1")), ("1|1".into(), before));
}

const SCHEMA_CHANGES: [&str; 6] = [
    "ALTER TABLE t ADD state text DEFAULT 'new'",
    "ALTER TABLE t ALTER n TYPE bigint; UPDATE t SET n = 5000000000 WHERE id = 1",
    "ALTER TABLE t RENAME n TO amount; UPDATE t SET amount = 1 WHERE id = 2",
    "ALTER TABLE t ALTER amount TYPE numeric(14,2) USING amount / 100.0",
    "ALTER TABLE t DROP state; INSERT INTO t VALUES (3, 3)",
    "CREATE TABLE t_new (LIKE t INCLUDING ALL); INSERT INTO t_new VALUES (4, 4); BEGIN; DROP TABLE t; ALTER TABLE t_new RENAME TO t; COMMIT",
];
const TWO_TABLES: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2);
    CREATE TABLE other AS TABLE t; ALTER TABLE other ADD PRIMARY KEY (id)";

#[test]
fn schema_changes_between_runs_reach_the_target() {
    let mirror = Mirror::new(TWO_TABLES);
    mirror.setup.run();
    for change in SCHEMA_CHANGES {
        mirror.setup.change_and_run(&format!("{change}; UPDATE other SET n = n + 1"));
        ["t", "other"].iter().for_each(|table| mirror.assert_equal(table, change));
    }
    assert_eq!(mirror.setup.psql(SLOTS), "1|1");
}

#[test]
fn schema_changes_reach_the_target_while_it_is_followed() {
    let mirror = Mirror::new(TWO_TABLES);
    let mut run = mirror.setup.follow();
    for change in ["SELECT 1"].into_iter().chain(SCHEMA_CHANGES) {
        mirror.setup.psql(&format!("{change}; UPDATE other SET n = n + 1"));
        run.wait_until(change, || {
            ["t", "other"].map(|table| mirror.rows(table)).iter().all(|[a, b]| a == b)
        });
    }
}

#[test]
fn the_rarer_forms_of_alter_table_and_alter_type_reach_the_target() {
    let mirror = Mirror::new(
        "CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, v text, w text NOT NULL, p pair);
         INSERT INTO t VALUES (1, 'a', 'x', '(1,2)'), (2, 'b', 'y', '(3,4)')",
    );
    mirror.setup.run();
    for change in [
        "ALTER TYPE pair DROP ATTRIBUTE a",
        "ALTER TABLE t ADD chance float DEFAULT random()",
        "ALTER TABLE t RENAME v TO old; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME old TO w",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v); INSERT INTO t VALUES (1, 'c', 'z')",
        "CREATE UNIQUE INDEX own ON t (v); ALTER TABLE t REPLICA IDENTITY USING INDEX own; UPDATE t SET id = -id",
        "CREATE TABLE root (LIKE t) PARTITION BY LIST (id); ALTER TABLE root ATTACH PARTITION t DEFAULT; UPDATE root SET w = 'r'",
    ] {
        mirror.setup.change_and_run(change);
        mirror.assert_equal("(SELECT id, v, w, p::text FROM t)", change);
    }
    mirror.assert_equal("(SELECT chance FROM t)", "all of them");
}

#[test]
fn a_new_column_is_left_out_with_a_warning_or_stops_the_run() {
    let setup = super::capture::simple("");
    setup.run();
    setup.psql("ALTER TABLE t ADD more int");
    assert!(setup.noetl.try_cli(RUN).stderr.contains("new column `more`"));
    setup.noetl.write(
        "p.yaml",
        setup.noetl.read("p.yaml").replace("kind: source", "kind: source, on_schema_change: fail"),
    );
    setup.assert_run_fails(&["`more`", "on_schema_change: fail"]);
}

#[test]
fn equal_rows_and_keys_that_collide_within_a_statement_all_arrive() {
    let mirror = Mirror::new(
        "CREATE TABLE bag (v text, j json); INSERT INTO bag VALUES ('a', '1'), ('a', '1'), (NULL, NULL), (NULL, NULL);
         CREATE TABLE list (pos int PRIMARY KEY DEFERRABLE, v text); INSERT INTO list VALUES (1, 'a'), (2, 'b'), (3, 'c');
         ALTER TABLE bag REPLICA IDENTITY FULL; ALTER TABLE list REPLICA IDENTITY FULL",
    );
    for change in [
        "",
        "DELETE FROM bag WHERE ctid IN ('(0,1)', '(0,3)'); UPDATE list SET pos = pos + 1",
        "INSERT INTO bag TABLE bag; INSERT INTO bag TABLE bag; UPDATE bag SET v = 'b' WHERE ctid = '(0,2)'",
        "TRUNCATE bag; INSERT INTO bag VALUES ('a', '1'), ('a', '1')",
    ] {
        mirror.setup.change_and_run(change);
        ["bag", "list"].iter().for_each(|table| mirror.assert_equal(table, change));
    }
}

#[test]
fn a_copy_is_not_shown_until_it_is_whole_and_resumes_after_a_kill() {
    let mut setup = capture(
        "CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t ALTER v SET STORAGE PLAIN;
         INSERT INTO t SELECT id, repeat('x', 1000) FROM generate_series(1, 60000) id; ANALYZE t",
        "t",
        "",
    );
    setup.noetl.set("NOETL_LOG", "info");
    let mut run = setup.follow();
    let read =
        "SELECT idx_tup_fetch + seq_tup_read > 25000 FROM pg_stat_user_tables WHERE relname = 't'";
    run.wait_until("some ranges", || setup.psql(read) == "t");
    drop(run);
    let shown = setup.postgres.try_psql(&format!("SELECT count(*) FROM {COPY}"));
    assert!(matches!(shown.as_deref(), Ok("0" | "60000") | Err(_)), "{shown:?}");
    setup.change_and_run(
        "UPDATE t SET id = -id WHERE id % 1000 = 0; DELETE FROM t WHERE id % 999 = 0",
    );
    setup.assert_same("t", COPY);
}

#[test]
fn a_schema_change_during_the_first_copy_shows_no_state_from_before_it() {
    let Mirror { setup, target } = Mirror::new(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO a VALUES (1), (2)",
    );
    let steps = "
  - {step: size, kind: mv, upstream: a, query: 'SELECT count(id) AS n FROM a WHERE id > 0'}
  - {step: log, kind: sink, upstream: size, mode: append, tool: {kind: postgres, auth: target, table: sizes}}";
    setup.noetl.write("p.yaml", setup.noetl.read("p.yaml") + steps);
    // A slot is not made while a transaction that has written is open.
    let change = "SELECT txid_current(); DO $$ BEGIN
        WHILE NOT EXISTS (SELECT FROM pg_replication_slots) LOOP PERFORM pg_sleep(0.02); END LOOP;
        ALTER TABLE a ALTER id TYPE bigint; END $$";
    std::thread::scope(|scope| {
        scope.spawn(|| setup.psql(&format!("BEGIN; {change}; COMMIT")));
        let is_open = "SELECT count(*) FROM pg_stat_activity WHERE backend_xid IS NOT NULL";
        wait_until("the transaction", || setup.psql(is_open) == "1");
        setup.run();
    });
    assert_eq!(target.psql("SELECT n, _op FROM sizes"), "2|insert");
}

/// Runs the statements that `noetl doctor` prints, and says how many there were.
fn follow_advice(noetl: &Noetl, postgres: &Postgres) -> usize {
    let report = noetl.try_cli(&["doctor", "p.yaml"]).stdout;
    let statements = report.lines().filter(|line| line.ends_with(';') && !line.contains(": "));
    statements.inspect(|statement| _ = postgres.psql(statement)).count()
}

#[test]
fn the_statements_of_doctor_are_enough_and_a_dbas_publication_and_slot_are_left_alone() {
    let mut setup = Setup::new(
        "CREATE USER reader; CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT;
         INSERT INTO t VALUES (1); CREATE TABLE other (id int PRIMARY KEY)",
        "
- {step: changes, kind: source, tool: {kind: postgres, table: t, cdc: true, publication: feed, slot: kept_by_dba}}
- {step: kept, kind: table, upstream: changes}",
    );
    setup
        .noetl
        .set("NOETL_CREDENTIAL_POSTGRES", setup.postgres.url().replace("//postgres", "//reader"));
    assert!(follow_advice(&setup.noetl, &setup.postgres) >= 5);
    setup.noetl.cli(&["doctor", "p.yaml"]);
    setup.run();
    setup.change_and_run("ALTER PUBLICATION feed ADD TABLE other; INSERT INTO other VALUES (5); INSERT INTO t VALUES (2); DELETE FROM t WHERE id = 1");
    assert_eq!(setup.noetl.sql("SELECT * FROM p.kept"), ["2"]);

    setup.psql("ALTER PUBLICATION feed SET TABLE t WHERE (id > 5)");
    setup.assert_run_fails(&["publication"]);
    setup.noetl.cli(&["sql", "DROP SCHEMA p CASCADE"]);
    assert_eq!(setup.psql(SLOTS), "1|1");
}

#[test]
fn postgresql_18_does_not_publish_what_would_make_updates_fail() {
    noetl_testkit::needs!("postgres18");
    let postgres = Postgres::start_version("18");
    postgres.psql(
        "CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED, span interval);
         ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t (id) VALUES (1)",
    );
    let noetl = Noetl::new().with(postgres.env());
    noetl.cli(&["init", "p", "--from", "postgres"]);
    let run = ["run", "p/playbook.yaml"];
    assert!(noetl.fails(1, &run).contains("generated column `twice`"));
    postgres.psql("UPDATE t SET id = 2; ALTER TABLE t REPLICA IDENTITY DEFAULT");
    noetl.cli(&run);
    postgres.psql("UPDATE t SET id = 3");
    noetl.cli(&run);
    assert_eq!(noetl.sql("SELECT id FROM p.t"), ["3"]);
}

#[test]
fn no_query_sees_a_table_that_was_copied_again_ahead_of_the_others() {
    let mirror = Mirror::new(TWO_TABLES);
    let Setup { noetl, postgres } = &mirror.setup;
    let server = noetl.serve();
    let run = ["run", "p.yaml", "--server", &server.address];
    noetl.cli(&run);
    let mut sql = crate::serving::Sql::connect(&server.url());
    for column in ["a", "b", "c"] {
        postgres.psql(&format!(
            "ALTER TABLE t ADD {column} int; UPDATE t SET n = n + 1; UPDATE other SET n = n - 1"
        ));
        std::thread::scope(|scope| {
            let running = scope.spawn(|| noetl.cli(&run));
            while !running.is_finished() {
                assert_eq!(
                    sql.run("SELECT sum(t.n + other.n) FROM p.t JOIN p.other USING (id)"),
                    "6"
                );
            }
        });
    }
}
