//! Transactions under conflict, disconnects and crashes, and what outlasts a restart.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use noetl_testkit::{Noetl, wait_until};

use crate::serving::{Sql, add_worker};

#[test]
fn transfers_on_two_workers_are_whole_and_none_is_lost() {
    const TRANSFERS: usize = 12;
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    let urls = [server.url(), add_worker(&noetl, &mut server)];
    let mut reader = Sql::connect(&urls[0]);
    reader.run(
        "CREATE TABLE payers (id int PRIMARY KEY, n int); CREATE TABLE payees (id serial, n int);
         CREATE MATERIALIZED VIEW total AS SELECT sum(n) FROM (SELECT n FROM payers UNION ALL SELECT n FROM payees) t;
         INSERT INTO payers VALUES (1, 100)",
    );
    let is_done = AtomicBool::new(false);
    let transfer = |url: &str| {
        let (mut sql, mut done) = (Sql::connect(url), 0);
        while done < TRANSFERS {
            let left: i32 = sql.run("BEGIN; SELECT n FROM payers").parse().unwrap();
            sql.run(&format!(
                "UPDATE payers SET n = {}; INSERT INTO payees (n) VALUES (1)",
                left - 1
            ));
            match sql.try_run("COMMIT") {
                Ok(_) => done += 1,
                Err(error) => {
                    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "40001")
                }
            }
        }
    };
    thread::scope(|threads| {
        threads.spawn(|| {
            while !is_done.load(Relaxed) {
                reader.script(
                    "SELECT * FROM total => 100
                     SELECT n + (SELECT count(*) FROM payees) FROM payers => 100",
                );
            }
        });
        let writers =
            Vec::from_iter(urls.iter().chain(&urls).map(|url| threads.spawn(|| transfer(url))));
        let outcomes = Vec::from_iter(writers.into_iter().map(|writer| writer.join()));
        is_done.store(true, Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    Sql::connect(&urls[1])
        .script("SELECT max(p.n), count(DISTINCT e.id) FROM payers p, payees e => 52|48");
}

#[test]
fn the_second_of_two_conflicting_commits_fails_whole() {
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    let [mut first, mut second] =
        [server.url(), add_worker(&noetl, &mut server)].map(|url| Sql::connect(&url));
    first.run("CREATE TABLE t (id int PRIMARY KEY, n int UNIQUE) WITH (on_conflict = 'error'); CREATE TABLE log (n int)");
    first.run("INSERT INTO t VALUES (1, 1)");
    for (one, other, sqlstate) in [
        ("UPDATE t SET n = 2", "UPDATE t SET n = 3", "40001"),
        ("DELETE FROM t", "UPDATE t SET n = 4", "40001"),
        ("INSERT INTO t VALUES (5, 5)", "INSERT INTO t VALUES (5, 6)", "40001"),
        ("INSERT INTO t VALUES (7, 7)", "INSERT INTO t VALUES (8, 7)", "23505"),
    ] {
        second.run(&format!("FLUSH; BEGIN; INSERT INTO log VALUES (1); {other}"));
        first.run(one);
        second.script(&format!("COMMIT !> {sqlstate}"));
    }
    first.script(
        "SELECT count(*) FROM log => 0
         INSERT INTO t VALUES (5, 9) !> 23505
         MERGE INTO t USING (SELECT random() AS r) s ON r < 0.5 WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (7, 7) !> 0A000 random()
         CREATE VIEW dice AS SELECT random() AS r
         MERGE INTO t USING dice ON r < 0.5 WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (7, 7) !> 0A000 random()
         SELECT * FROM t ORDER BY id => 5|5; 7|7
         SELECT pg_try_advisory_lock(1) => t",
    );
    second.script("SELECT pg_try_advisory_lock(1) => f");
    drop(first);
    second.run("SELECT pg_advisory_lock(1)");
}

#[test]
fn what_is_not_committed_is_undone_by_a_disconnect_a_timeout_or_a_crash() {
    const OPEN: &str = "CREATE TEMP TABLE scratch (n int); COMMIT; BEGIN; DELETE FROM t; CREATE TABLE made AS SELECT 1 AS n; ALTER TABLE t RENAME TO gone";
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    Sql::connect(&server.url()).run("CREATE TABLE t (n int); INSERT INTO t VALUES (1)");
    let is_as_before = |url: &str| {
        let mut sql = Sql::connect(url);
        wait_until("the session's objects to go", || {
            sql.run("SELECT name FROM noetl.objects WHERE kind = 'table'") == "t"
        });
        sql.script("SELECT * FROM t => 1");
    };
    Sql::connect(&server.url()).run(OPEN);
    is_as_before(&server.url());

    let mut idle = Sql::connect(&server.url());
    idle.run(&format!("SET idle_in_transaction_session_timeout = 100; {OPEN}"));
    is_as_before(&server.url());
    assert!(idle.try_run("COMMIT").is_err());

    let mut cut = Sql::connect(&server.url());
    cut.run(OPEN);
    noetl.restart(&mut server);
    is_as_before(&server.url());
}

#[test]
fn definitions_sequences_and_a_views_time_zone_outlast_a_crash() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    Sql::connect(&server.url()).run(
        "CREATE SCHEMA shop; CREATE TABLE shop.t (id serial PRIMARY KEY, at timestamptz UNIQUE CHECK (at > '2000-01-01'));
         CREATE VIEW shop.v AS SELECT * FROM shop.t; COMMENT ON VIEW shop.v IS 'all';
         SET timezone = 'Asia/Tokyo'; CREATE MATERIALIZED VIEW days AS SELECT at::date AS day, count(*) FROM shop.v GROUP BY 1;
         INSERT INTO shop.t (at) VALUES ('2024-01-01 20:00+00'); ALTER TABLE shop.t RENAME TO events",
    );
    noetl.restart(&mut server);
    Sql::connect(&server.url()).script(
        "INSERT INTO shop.events (at) VALUES ('2024-01-01 21:00') RETURNING id => 2
         INSERT INTO shop.events (at) VALUES ('2024-01-01 21:00') !> 23505
         INSERT INTO shop.events (at) VALUES ('1999-01-01') !> 23514
         REFRESH MATERIALIZED VIEW days
         SELECT * FROM days => 2024-01-02|2
         CREATE MATERIALIZED VIEW latest AS SELECT count(*), max(at) FROM shop.events
         BEGIN; SET LOCAL timezone = 'Asia/Tokyo'; DELETE FROM shop.events WHERE id = 2
         SELECT * FROM latest, days => 1|2024-01-02 05:00:00+09|2024-01-02|1
         SET LOCAL timezone = 'UTC'; SELECT * FROM days !> 0A000 another time zone
         ROLLBACK
         SELECT count(*), obj_description('shop.v'::regclass) FROM shop.v => 2|all
         CREATE MATERIALIZED VIEW endless AS WITH RECURSIVE r (n) AS (SELECT id FROM shop.v UNION SELECT n + 1 FROM r) SELECT * FROM r !> 54001 64",
    );
}
