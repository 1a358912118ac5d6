//! The catalog of objects: ids, names and dependencies, and views that fail or run away.

mod connectors;
mod failures;
mod filling;
mod restore;
mod upstream;

use std::thread;

use noetl_testkit::{Noetl, Postgres, wait_until};

use crate::serving::Sql;

const SHOP: &str = "
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- {step: orders, kind: table, upstream: file, primary_key: [id]}
- {step: total, kind: mv, upstream: orders, query: 'SELECT sum(n) AS n FROM orders'}
";

/// A folder with the playbook `shop.yaml`, whose table `orders` has this many rows of `id` and `n`.
fn shop(rows: u32) -> Noetl {
    let noetl = Noetl::new();
    noetl.write("shop.yaml", SHOP);
    noetl.write(
        "orders.csv",
        (1..=rows).fold("id,n\n".to_owned(), |csv, id| csv + &format!("{id},1\n")),
    );
    noetl
}

fn state_of(sql: &mut Sql, name: &str) -> String {
    sql.run(&format!("SELECT state FROM noetl.objects WHERE name = '{name}'"))
}

fn until_state(sql: &mut Sql, name: &str, state: &str) {
    wait_until(&format!("`{name}` to be {state}"), || state_of(sql, name) == state);
}

fn until_rows(sql: &mut Sql, query: &str, rows: &str) {
    wait_until(&format!("`{query}` to give {rows}"), || {
        sql.try_run(query).is_ok_and(|r| r == rows)
    });
}

#[test]
fn playbooks_and_ddl_make_objects_whose_ids_outlast_edits_and_restarts() {
    let noetl = shop(3);
    noetl.cli(&["run", "shop.yaml"]);
    noetl.write("shop.yaml", SHOP.replace("sum(n) AS n", "count(*) AS orders, sum(n) AS n"));
    noetl.cli(&["run", "shop.yaml"]);
    let server = noetl.serve();
    Sql::connect(&server.url()).script(
        r#"
        CREATE TABLE t (id int PRIMARY KEY)
        CREATE MATERIALIZED VIEW v AS SELECT n FROM total JOIN t ON n = id
        SELECT object_id, schema_name, name, kind, owner, state, depends_on FROM noetl.objects ORDER BY 1 => 1|NULL|shop|schema|noetl|live|{}; 2|shop|file|source|noetl|live|{}; 3|shop|orders|table|noetl|live|{2}; 4|shop|total|materialized view|noetl|live|{3}; 5|NULL|public|schema|noetl|live|{}; 6|public|t|table|root|live|{}; 7|public|v|materialized view|root|live|{4,6}
        SELECT columns -> 0 ->> 'name', columns -> 0 ->> 'id', columns -> 1 ->> 'id' FROM noetl.objects WHERE name = 'total' => orders|2|1
        SELECT relname, oid FROM pg_class WHERE relname IN ('t', 'v') ORDER BY 1 => t|16396; v|16398
        DROP TABLE t !> 2BP01 used by the materialized view "v"
        DROP MATERIALIZED VIEW v, shop.total !> 2BP01 is a step of the playbook
        SELECT count(*) FROM v => 0
        DROP SCHEMA shop CASCADE
        CREATE TABLE v (id int)
        SELECT object_id, name FROM noetl.objects ORDER BY 1 => 5|public; 6|t; 8|v
        "#,
    );
}

#[test]
fn a_view_finds_its_tables_as_a_query_does() {
    let noetl = shop(3);
    noetl.cli(&["run", "shop.yaml"]);
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script(
        "
        CREATE TABLE orders (id int, only_here int)
        SET search_path = shop
        CREATE MATERIALIZED VIEW in_shop AS SELECT count(*) FROM orders
        SELECT (SELECT count(*) FROM orders), count FROM in_shop => 3|3
        EXPLAIN CREATE MATERIALIZED VIEW v AS SELECT only_here FROM orders !> 42703 only_here
        RESET search_path
        CREATE MATERIALIZED VIEW in_public AS SELECT count(*) FROM orders
        SELECT (SELECT count(*) FROM orders), count FROM in_public => 0|0
        CREATE MATERIALIZED VIEW v AS SELECT * FROM shop.file !> 42P01 stores no rows
        DROP TABLE orders CASCADE
        SELECT * FROM in_shop => 3
        ",
    );
}

#[test]
fn a_drop_and_a_new_view_that_race_on_two_workers_never_both_succeed() {
    let noetl = shop(3);
    let mut server = noetl.cluster(1);
    let other = crate::serving::add_worker(&noetl, &mut server);
    let (mut first, mut second) = (Sql::connect(&server.url()), Sql::connect(&other));
    for _ in 0..5 {
        noetl.cli(&["run", "shop.yaml", "--server", &server.address]);
        let (dropped, made) = thread::scope(|scope| {
            let drop = scope.spawn(|| first.try_run("DROP SCHEMA shop").is_ok());
            let made = second.try_run("CREATE MATERIALIZED VIEW v AS SELECT id FROM shop.orders");
            (drop.join().unwrap(), made.is_ok())
        });
        assert_ne!(dropped, made);
        second.run("DROP MATERIALIZED VIEW IF EXISTS v");
    }
}

#[test]
fn a_slot_that_could_not_be_dropped_with_its_playbook_goes_at_the_next_run() {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE t (id int PRIMARY KEY)");
    let noetl = Noetl::new().with(postgres.env());
    noetl.write(
        "p.yaml",
        "- {step: changes, kind: source, tool: {kind: postgres, table: t, cdc: true}}\n\
         - {step: kept, kind: table, upstream: changes}",
    );
    let slots = || postgres.psql("SELECT slot_name FROM pg_replication_slots");
    noetl.cli(&["run", "p.yaml"]);
    let first = slots();
    postgres.stop();
    let error = noetl.fails(1, &["sql", "DROP SCHEMA p"]);
    assert!(error.contains("the pipeline was dropped, but"), "{error}");
    postgres.restart();
    noetl.cli(&["run", "p.yaml"]);
    let second = slots();
    assert!(second.lines().count() == 1 && second != first, "{first}, then {second}");
}
