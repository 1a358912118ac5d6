//! `CREATE OR REPLACE MATERIALIZED VIEW`.

use noetl_testkit::{Server, wait_until};

use super::{PLAYBOOK, Shop};
use crate::serving::Sql;

const REPLACE: &str = "CREATE OR REPLACE MATERIALIZED VIEW";

/// The view `small` reads the playbook's table, and has a view and two sinks on it.
fn started() -> (Shop, Server, Sql) {
    let mut shop = Shop::new(&PLAYBOOK.lines().take(3).collect::<Vec<_>>().join("\n"));
    shop.run(&[]);
    let server = shop.noetl.serve();
    shop.noetl.set("NOETL_SERVER", &server.address);
    let mut sql = Sql::connect(&server.url());
    let exact = "connector = 'postgres', delivery = 'exactly_once'";
    sql.script(&format!(
        "
        {REPLACE} small AS SELECT id, n FROM t WHERE id <= 3
        CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM small
        CREATE SINK current FROM small WITH ({exact}, table = 'kept')
        CREATE SINK changes FROM small WITH ({exact}, table = 'log', mode = 'append')
        "
    ));
    shop.take_log();
    (shop, server, sql)
}

fn until_target(shop: &Shop, query: &str, rows: &str) {
    wait_until(&format!("{query} to give {rows}"), || shop.target(query) == rows);
}

#[test]
fn readers_and_sinks_get_the_difference_and_the_view_keeps_its_id() {
    let (shop, mut server, mut sql) = started();
    let ids = "SELECT object_id, name, state, depends_on FROM noetl.objects ORDER BY 1";
    let objects = sql.run(ids);
    for _ in 0..2 {
        sql.run(&format!("{REPLACE} small AS SELECT id, n FROM t WHERE id BETWEEN 2 AND 4"));
        assert_eq!(sql.run("SELECT n FROM total"), "90");
    }
    assert_eq!(sql.run(ids), objects);
    until_target(&shop, "SELECT * FROM kept ORDER BY 1", "2|20 3|30 4|40");
    until_target(&shop, "SELECT count(*), count(DISTINCT _epoch) FROM log", "2|1");
    assert_eq!(shop.take_log(), "delete|1|10 insert|4|40");

    shop.noetl.restart(&mut server);
    shop.write_rows([2, 3]);
    shop.run(&[]);
    until_target(&shop, "SELECT * FROM kept ORDER BY 1", "2|20 3|30");
    assert_eq!(Sql::connect(&server.url()).run("FLUSH; SELECT n FROM total"), "50");
}

#[test]
fn a_replacement_that_cannot_work_changes_nothing() {
    let (shop, _server, mut sql) = started();
    sql.script(
        &r#"
        CREATE TABLE own (id int)
        REPLACE own AS SELECT 1 AS id !> 42809 not a materialized view
        REPLACE small AS SELECT id, nn FROM t !> 42703 nn
        REPLACE small AS SELECT id FROM t !> 42703 "total" reads it
        REPLACE small AS SELECT 1 AS id, n FROM total !> 42P17 cycle
        REPLACE small AS SELECT * FROM small !> 42P17 cycle
        REPLACE IF NOT EXISTS small AS SELECT 1 !> 42601 IF NOT EXISTS
        SET statement_timeout = 300
        REPLACE total AS SELECT count(*) AS n FROM t, MANY a(x), MANY b(y) WHERE id + x + y < 0 !> 57014
        SET statement_timeout = 0
        SELECT n FROM total => 60
        "#
        .replace("REPLACE", REPLACE)
        .replace("MANY", "generate_series(1, 50000)"),
    );
    let again = format!("{REPLACE} total AS SELECT count(*) AS n FROM small");
    wait_until("the cancelled change to be withdrawn", || sql.try_run(&again).is_ok());
    assert_eq!((sql.run("SELECT n FROM total"), shop.take_log()), ("3".into(), String::new()));
}

#[test]
fn new_columns_and_keys_reach_the_targets_that_noetl_made() {
    let (shop, mut server, mut sql) = started();
    sql.run("CREATE SINK file FROM small WITH (connector = 'file', path = 'small.csv')");
    sql.run(&format!("{REPLACE} small AS SELECT id, n, g FROM t WHERE id <= 2"));
    until_target(&shop, "SELECT * FROM kept ORDER BY 1", "1|10|1 2|20|0");
    until_target(&shop, "SELECT count(*), count(DISTINCT _epoch) FROM log", "5|1");

    sql.run(&format!("{REPLACE} small AS SELECT g, sum(n) AS n FROM t GROUP BY g"));
    shop.noetl.restart(&mut server);
    until_target(&shop, "SELECT g, n::int FROM kept ORDER BY 1", "0|120 1|90");
    shop.write_rows([1, 3]);
    shop.run(&[]);
    until_target(&shop, "SELECT g, n::int FROM kept", "1|40");
    wait_until("the file", || shop.noetl.read("small.csv").starts_with("g,n\n1,40"));

    let mut sql = Sql::connect(&server.url());
    shop.postgres.psql("COMMENT ON TABLE kept IS NULL");
    let wider = "small AS SELECT g, sum(n) AS n, count(*) AS rows FROM t GROUP BY g";
    sql.script(&format!("{REPLACE} {wider} !> 22000 ALTER TABLE"));
    assert_eq!(sql.run("SELECT count(*) FROM noetl.sinks WHERE last_error IS NOT NULL"), "0");
}
