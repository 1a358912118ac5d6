//! A view that fails does so alone, and says why.

use std::{fs, thread};

use noetl_testkit::{Noetl, wait_until};

use super::{SHOP, shop, state_of};
use crate::serving::Sql;

const BAD_FRAME: &str = "sum(n) OVER (ORDER BY id::text RANGE 1 PRECEDING)";

/// Two empty tables, and views on both. `pairs` runs away once `t` has many rows.
const VIEWS: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v int)
    CREATE TABLE other (id int PRIMARY KEY)
    CREATE MATERIALIZED VIEW pairs AS SELECT count(*) AS n FROM t a, t b WHERE a.v + b.v > 0
    CREATE MATERIALIZED VIEW doubled AS SELECT 2 * n AS n FROM pairs
    CREATE MATERIALIZED VIEW sound AS SELECT count(*) FROM t
";
const MANY_ROWS: &str = "INSERT INTO t SELECT i, i FROM generate_series(1, 100000) AS i";

#[test]
fn a_view_whose_operators_cannot_be_built_is_refused_before_it_is_stored() {
    let noetl = shop(3);
    let server = noetl.serve();
    let run = ["run", "shop.yaml", "--server", &server.address];
    noetl.cli(&run);
    noetl.write("shop.yaml", SHOP.replace("sum(n) AS n", BAD_FRAME));
    let error = noetl.fails(2, &run);
    assert!(error.contains("step `total`") && error.contains("RANGE"), "{error}");

    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE t (id int PRIMARY KEY, n int)");
    let error = sql.try_run(&format!("CREATE MATERIALIZED VIEW v AS SELECT {BAD_FRAME} FROM t"));
    assert!(error.unwrap_err().to_string().contains("RANGE"));
    sql.script(
        "
        INSERT INTO t VALUES (1, 1)
        SELECT * FROM v !> 42P01 does not exist
        SELECT * FROM shop.total => 3
        ",
    );
}

#[test]
fn a_live_view_that_runs_away_fails_alone_and_no_write_is_lost() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_VIEW_TIMEOUT_S", 3);
    let server = noetl.cluster(2);
    let (mut sql, mut other) = (Sql::connect(&server.url()), Sql::connect(&server.url()));
    sql.script(VIEWS);
    let mut inserted = 0;
    thread::scope(|scope| {
        let large = scope.spawn(|| sql.run(MANY_ROWS));
        while !large.is_finished() {
            inserted += 1;
            other.run(&format!("INSERT INTO other VALUES ({inserted})"));
        }
    });
    drop(server);
    let status = noetl.cli(&["status", "--format", "json"]);
    assert!(status.contains(r#""name":"public.pairs","state":"failed""#), "{status}");

    let server = noetl.serve();
    Sql::connect(&server.url()).script(&format!(
        "
        SELECT * FROM sound => 100000
        SELECT count(*) FROM other => {inserted}
        SELECT * FROM pairs !> 55000 NOETL_VIEW_TIMEOUT_S
        SELECT * FROM doubled !> 55000 it reads the materialized view \"pairs\", which failed
        SELECT matviewname FROM pg_matviews WHERE ispopulated => sound
        CREATE MATERIALIZED VIEW IF NOT EXISTS pairs AS SELECT 1 !> 55000 has failed
        CREATE MATERIALIZED VIEW more AS SELECT * FROM pairs !> 55000 has failed
        DROP MATERIALIZED VIEW pairs CASCADE
        CREATE MATERIALIZED VIEW pairs AS SELECT max(v) FROM t
        SELECT * FROM pairs => 100000
        "
    ));
}

#[test]
fn dropping_a_view_that_runs_away_frees_the_write_that_it_holds_up() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_VIEW_TIMEOUT_S", 3600);
    let server = noetl.serve();
    let (mut sql, mut other) = (Sql::connect(&server.url()), Sql::connect(&server.url()));
    sql.script(VIEWS);
    other.run("SET statement_timeout = '2s'");
    thread::scope(|scope| {
        scope.spawn(|| sql.run(MANY_ROWS));
        wait_until("the view to hold up a checkpoint", || other.try_run("FLUSH").is_err());
        other.run("DROP MATERIALIZED VIEW pairs CASCADE");
    });
    assert_eq!(sql.run("SELECT * FROM sound"), "100000");
}

#[test]
fn a_view_or_a_subscriber_on_a_damaged_table_fails_and_other_writes_go_on() {
    let noetl = Noetl::new();
    noetl.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY)");
    noetl.sql("INSERT INTO t SELECT * FROM generate_series(1, 1000)");
    for run in fs::read_dir(noetl.dir().join(".noetl/objects/state")).unwrap() {
        let path = run.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        bytes[20] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    _ = fs::remove_dir_all(noetl.dir().join(".noetl/disk_cache"));

    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script("CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM t !> XX001 could not be filled");
    assert_eq!(state_of(&mut sql, "v"), "");
    let error = noetl.fails(1, &["watch", "t", "--server", &server.address]);
    assert!(error.contains("the subscription has ended"), "{error}");
    sql.script("INSERT INTO other VALUES (1) RETURNING id => 1");
}
