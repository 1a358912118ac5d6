//! A playbook that reads a table or view of another playbook, or of `public`.

use noetl_testkit::{Postgres, wait_until};

use super::{SHOP, shop};
use crate::serving::Sql;

const REPORT: &str = "
- {step: big, kind: mv, upstream: shop.orders, query: 'SELECT count(*), sum(n) FROM orders'}
- {step: out, kind: sink, upstream: big, tool: {kind: file, path: big.csv}}
- {step: copy, kind: table, upstream: shop.total}
- {step: direct, kind: sink, upstream: shop.total, tool: {kind: file, path: total.csv}}
";

#[test]
fn a_run_ends_with_all_that_the_other_playbook_had_committed() {
    // Enough rows that the other playbook logs them over several checkpoints.
    let noetl = shop(20_000);
    noetl.write("report.yaml", REPORT);
    let error = noetl.fails(2, &["run", "report.yaml"]);
    assert!(error.contains("report.yaml:2: `big` reads `shop.orders`"), "{error}");
    noetl.cli(&["run", "shop.yaml"]);
    noetl.cli(&["run", "report.yaml"]);
    assert_eq!(noetl.read("big.csv"), "count,sum\n20000,20000\n");
    assert_eq!(noetl.read("total.csv"), "n\n20000\n");

    noetl.write("orders.csv", "id,n\n1,5\n2,6\n");
    noetl.cli(&["run", "shop.yaml"]);
    noetl.cli(&["run", "report.yaml"]);
    assert_eq!(noetl.read("big.csv"), "count,sum\n2,11\n");
    assert_eq!(noetl.sql("SELECT * FROM report.copy"), ["11"]);

    let error = noetl.fails(2, &["sql", "DROP SCHEMA shop"]);
    assert!(error.contains("used by the materialized view \"report.big\""), "{error}");
    noetl.write("shop.yaml", format!("{SHOP}- {{step: back, kind: table, upstream: report.copy}}"));
    let error = noetl.fails(2, &["run", "shop.yaml"]);
    assert!(error.contains("cycle"), "{error}");

    // With no step left that reads it, the other playbook keeps no log and can go.
    noetl.write("report.yaml", "- {step: own, kind: table, schema: [{id: int}]}");
    noetl.cli(&["run", "report.yaml"]);
    assert!(!noetl.cli(&["status"]).contains("reader:"));
    noetl.cli(&["sql", "DROP SCHEMA shop"]);
}

#[test]
fn a_followed_run_gets_sqls_writes_and_fails_if_its_input_is_dropped() {
    let noetl = shop(3);
    noetl.cli(&["run", "shop.yaml"]);
    noetl.write(
        "report.yaml",
        "- step: joined\n  kind: mv\n  upstream: [shop.orders, public.orders]\n  \
           query: SELECT sum(a.n * b.n) AS n FROM shop.orders a JOIN public.orders b USING (id)\n\
         - {step: out, kind: sink, upstream: joined, tool: {kind: file, path: out.csv}}",
    );
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE orders (id int PRIMARY KEY, n int)");
    noetl.cli(&["run", "report.yaml", "--follow", "--detach", "--server", &server.address]);
    let has =
        |text: &str| std::fs::read_to_string(noetl.dir().join("out.csv")).is_ok_and(|f| f == text);
    for (id, total) in [(1, "n\n10\n"), (2, "n\n20\n")] {
        sql.run(&format!("INSERT INTO orders VALUES ({id}, 10)"));
        wait_until("the sink", || has(total));
    }
    sql.script(
        r#"
        SELECT depends_on FROM noetl.objects WHERE name = 'joined' => {3,6}
        DROP TABLE orders !> 2BP01 "report.joined"
        DROP TABLE orders CASCADE
        SELECT status, error FROM noetl.execution WHERE playbook = 'report' => failed|it reads the table "orders", which was dropped
        "#,
    );
}

#[test]
fn an_edit_on_either_side_reaches_the_targets_as_a_difference() {
    let postgres = Postgres::start();
    let noetl = shop(6).with(postgres.env());
    let few =
        "- {step: few, kind: mv, upstream: orders, query: 'SELECT id FROM orders WHERE id < 6'}";
    let report = "
- {step: some, kind: mv, upstream: shop.few, materialize: false, query: 'SELECT id FROM few WHERE id > 1'}
- {step: out, kind: sink, upstream: some, primary_key: [id], tool: {kind: postgres, table: out}}
";
    let server = noetl.serve();
    let run = |name: &str, text: String| {
        noetl.write(name, text);
        noetl.cli(&["run", name, "--server", &server.address]);
    };
    let ids = |table: &str| {
        postgres.psql(&format!("SELECT string_agg(id::text, '' ORDER BY id) FROM {table}"))
    };
    run("shop.yaml", format!("{SHOP}{few}"));
    run("report.yaml", report.to_owned());
    Sql::connect(&server.url()).run(
        "CREATE SINK s FROM few WITH (connector = 'postgres', table = 's', primary_key = 'id')",
    );
    assert_eq!([ids("out"), ids("s")], ["2345", "12345"]);

    run("report.yaml", report.replace("> 1", "> 2"));
    assert_eq!(ids("out"), "345");
    run("shop.yaml", format!("{SHOP}{}", few.replace("< 6", "< 5")));
    run("report.yaml", report.replace("> 1", "> 2"));
    assert_eq!(ids("out"), "34");
    wait_until("the sink made over SQL", || ids("s") == "1234");
}
