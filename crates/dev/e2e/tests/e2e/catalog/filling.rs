//! While a view is filled it cannot be read, holds up no write, and can be stopped.

use std::thread;

use noetl_testkit::{Noetl, wait_until};

use super::{SHOP, shop, state_of, until_state};
use crate::serving::Sql;

/// On the tables here it has 10^10 pairs to look at, so no test sees it end.
fn endless(table: &str) -> String {
    format!("SELECT count(*) FROM {table} a, {table} b WHERE a.id + b.id > 0")
}

const TABLES: &str = "
    CREATE TABLE t (id int PRIMARY KEY, n int)
    CREATE TABLE other (id int PRIMARY KEY)
    INSERT INTO t SELECT i, 1 FROM generate_series(1, 100000) AS i
";

#[test]
fn a_view_is_never_read_half_filled() {
    let noetl = shop(100_000);
    let server = noetl.serve();
    noetl.cli(&["run", "shop.yaml", "--server", &server.address]);
    let (mut sql, mut reader) = (Sql::connect(&server.url()), Sql::connect(&server.url()));
    sql.script(TABLES);
    for table in ["t", "shop.orders"] {
        thread::scope(|scope| {
            let create = format!("CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM {table}");
            let sql = &mut sql;
            scope.spawn(move || sql.run(&create));
            let mut first = None;
            wait_until("the view to be readable", || {
                first = reader.try_run("SELECT * FROM v").ok();
                first.is_some()
            });
            assert_eq!(first.unwrap(), "100000");
        });
        sql.run("DROP MATERIALIZED VIEW v");
    }
}

#[test]
fn a_view_whose_maker_was_killed_is_finished_by_if_not_exists() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    let (mut sql, mut other) = (Sql::connect(&server.url()), Sql::connect(&server.url()));
    sql.script(TABLES);
    let create = "CREATE MATERIALIZED VIEW IF NOT EXISTS v AS SELECT count(DISTINCT id) FROM t";
    thread::scope(|scope| {
        scope.spawn(|| sql.try_run(create));
        wait_until("the view to be stored", || !state_of(&mut other, "v").is_empty());
        noetl.restart(&mut server);
    });
    assert_eq!(Sql::connect(&server.url()).run(&format!("{create}; SELECT * FROM v")), "100000");
}

#[test]
fn an_endless_backfill_holds_up_nothing_and_ends_on_a_timeout_or_a_drop() {
    let noetl = shop(100_000);
    let mut server = noetl.serve();
    let address = server.address.clone();
    let run = ["run", "shop.yaml", "--server", &address];
    noetl.cli(&run);
    let (mut sql, mut other) = (Sql::connect(&server.url()), Sql::connect(&server.url()));
    sql.script(TABLES);
    sql.script(&format!(
        "
        SET statement_timeout = '500ms'
        CREATE MATERIALIZED VIEW v AS {} !> 57014 timeout
        RESET statement_timeout
        SELECT * FROM v !> 42P01 does not exist
        ",
        endless("t")
    ));
    for table in ["t", "shop.orders"] {
        let create = format!("CREATE MATERIALIZED VIEW v AS {}", endless(table));
        thread::scope(|scope| {
            let creator = scope.spawn(|| sql.try_run(&create).unwrap_err().to_string());
            until_state(&mut other, "v", "creating");
            for id in 0..5 {
                other.run(&format!(
                    "INSERT INTO other VALUES ({id}); UPDATE t SET n = 2 WHERE id = {id}"
                ));
            }
            noetl.cli(&run);
            other.script("SELECT * FROM v !> 55000 is still being filled");
            other.run("DROP MATERIALIZED VIEW v");
            assert!(creator.join().unwrap().contains("dropped before it was filled"));
        });
    }

    // It is no more in the way after a crash, and SIGTERM does not wait for it.
    thread::scope(|scope| {
        scope.spawn(|| sql.try_run(&format!("CREATE MATERIALIZED VIEW v AS {}", endless("t"))));
        until_state(&mut other, "v", "creating");
        noetl.restart(&mut server);
    });
    Sql::connect(&server.url()).script(
        "
        INSERT INTO other VALUES (9) RETURNING id => 9
        SELECT * FROM v !> 55000 is still being filled
        ",
    );
    assert!(server.processes[0].stop(libc::SIGTERM).success());
    noetl.sql("DROP MATERIALIZED VIEW v");
}

#[test]
fn cancelling_an_execution_stops_its_view_whether_that_reads_a_source_or_stored_rows() {
    let noetl = shop(100_000);
    let server = noetl.serve();
    let on_server =
        |arguments: &[&str]| noetl.cli(&[arguments, &["--server", &server.address]].concat());
    let mut sql = Sql::connect(&server.url());
    let runaway = SHOP.replace("SELECT sum(n) AS n FROM orders", &endless("orders"));

    noetl.write("shop.yaml", &runaway);
    on_server(&["run", "shop.yaml", "--detach"]);
    sql.run("SET statement_timeout = '2s'");
    wait_until("the view to hold up a checkpoint", || sql.try_run("FLUSH").is_err());
    on_server(&["cancel", "1"]);
    sql.run("RESET statement_timeout; FLUSH");

    noetl.write("shop.yaml", SHOP);
    on_server(&["run", "shop.yaml"]);
    noetl.write("shop.yaml", &runaway);
    let editing = noetl.start("noetl", &["run", "shop.yaml", "--server", &server.address]);
    let preparations = || server.log().matches("preparing a new version").count();
    wait_until("the edit to be prepared", || preparations() == 2);
    assert_eq!(sql.run("SELECT * FROM shop.total"), "100000");
    on_server(&["cancel", "3"]);
    wait_until("the edit to end", || editing.log().contains("cancelled"));

    noetl.write("shop.yaml", SHOP);
    // This is refused while any other change is being prepared.
    on_server(&["diff", "shop.yaml", "--rows"]);
    on_server(&["run", "shop.yaml"]);
    assert_eq!(sql.run("SELECT * FROM shop.total"), "100000");
}
