//! Sources, sinks and tables with a connector, made over SQL.

use noetl_testkit::{Noetl, Postgres, wait_until};

use super::{shop, until_rows};
use crate::{
    connectors::api::Api,
    serving::{Sql, add_worker},
};

const CAPTURE: &str = "
    CREATE TABLE orders (id int PRIMARY KEY, n int) WITH (connector = 'postgres', table = 'orders', cdc = true)
    CREATE SINK log FROM orders WITH (connector = 'postgres', table = 'log', mode = 'append', delivery = 'exactly_once')
    CREATE MATERIALIZED VIEW sums AS SELECT id % 2 AS odd, sum(n) AS n FROM orders GROUP BY 1
    CREATE SINK report FROM sums WITH (connector = 'postgres', table = 'report', delivery = 'exactly_once')
";
const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

fn database() -> (Postgres, Noetl) {
    let postgres = Postgres::start();
    postgres.psql("CREATE TABLE orders (id int PRIMARY KEY, n int)");
    postgres.psql("INSERT INTO orders SELECT i, 1 FROM generate_series(1, 100) AS i");
    let noetl = Noetl::new().with(postgres.env());
    (postgres, noetl)
}

/// Waits until both targets of `CAPTURE` agree with their source.
fn until_delivered(postgres: &Postgres) {
    let sums = postgres.psql("SELECT id % 2, sum(n) FROM orders GROUP BY 1 ORDER BY 1");
    let log = "SELECT id % 2, sum(CASE _op WHEN 'delete' THEN -n ELSE n END) FROM log GROUP BY 1 ORDER BY 1";
    wait_until("the targets", || {
        postgres.psql("SELECT odd, n::bigint FROM report ORDER BY 1") == sums
            && postgres.psql(log) == sums
    });
}

fn error_of(name: &str) -> String {
    format!("SELECT count(last_error) > 0 FROM noetl.steps WHERE pipeline = 'public.{name}'")
}

#[test]
fn a_captured_table_and_its_sinks_run_with_no_execution_and_outlast_a_crash() {
    let (postgres, noetl) = database();
    let mut server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script(CAPTURE);
    assert_eq!(postgres.psql("SELECT count(*) FROM log"), "100");
    sql.script(
        r#"
        SELECT count(*) FROM orders => 100
        SELECT (SELECT count(*) FROM noetl.execution), (SELECT count(*) FROM noetl.event) => 0|0
        SELECT object_id, name, kind, state, depends_on FROM noetl.objects WHERE schema_name = 'public' ORDER BY 1 => 1|orders|table|live|{}; 2|log|sink|live|{1}; 4|sums|materialized view|live|{1}; 5|report|sink|live|{4}
        DELETE FROM orders !> 42809 its connector fills it
        DROP MATERIALIZED VIEW sums !> 2BP01 used by the sink "report"
        DROP TABLE report !> 42809 use DROP SINK
        "#,
    );
    postgres.psql("UPDATE orders SET n = 5 WHERE id < 10");
    server.processes[0].stop(libc::SIGKILL);
    postgres.psql("DELETE FROM orders WHERE id > 90");
    noetl.restart(&mut server);
    until_delivered(&postgres);

    let mut sql = Sql::connect(&server.url());
    sql.script("DROP SINK report \n DROP SINK IF EXISTS report \n DROP TABLE orders CASCADE");
    assert_eq!(sql.run("SELECT name FROM noetl.objects"), "public");
    assert_eq!(postgres.psql(SLOTS), "0");
    assert_eq!(postgres.psql("SELECT count(*) FROM noetl_sink_progress"), "0");
}

#[test]
fn another_worker_takes_over_and_the_frozen_one_delivers_nothing_twice() {
    let (postgres, noetl) = database();
    let mut server = noetl.cluster(1);
    Sql::connect(&server.url()).script(CAPTURE);
    let first = server.processes.len() - 1;
    let mut sql = Sql::connect(&add_worker(&noetl, &mut server));
    postgres.psql("UPDATE orders SET n = n + 1");
    server.processes[first].signal(libc::SIGSTOP);
    until_rows(&mut sql, "SELECT count(*) FROM noetl.workers", "1");
    postgres.psql("UPDATE orders SET n = n * 3 WHERE id < 50");
    until_delivered(&postgres);
    server.processes[first].signal(libc::SIGCONT);
    until_rows(&mut sql, "SELECT count(*) FROM noetl.workers", "2");
    postgres.psql("DELETE FROM orders WHERE id < 20");
    until_delivered(&postgres);
}

#[test]
fn a_slot_that_could_not_be_dropped_goes_when_its_server_is_back() {
    let (postgres, noetl) = database();
    noetl.cli(&["sql", "CREATE TABLE o WITH (connector = postgres, table = orders, cdc = true)"]);
    assert_eq!(noetl.sql("SELECT count(*) FROM o"), ["100"]);
    postgres.stop();
    noetl.fails(1, &["sql", "DROP TABLE o"]);
    postgres.restart();
    assert_eq!(postgres.psql(SLOTS), "1");
    let _server = noetl.serve();
    wait_until("the slot to go", || postgres.psql(SLOTS) == "0");
}

#[test]
fn a_source_or_sink_that_fails_later_stops_nothing_else_and_recovers() {
    let (postgres, noetl) = database();
    postgres.psql("CREATE TABLE strict (id int PRIMARY KEY CONSTRAINT small CHECK (id < 10))");
    noetl.write("in.csv", "id\n1\n");
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script(
        "
        CREATE TABLE t (id int PRIMARY KEY)
        CREATE SINK strict FROM t WITH (connector = 'postgres', table = 'strict')
        CREATE SINK lax FROM t WITH (connector = 'postgres', table = 'lax')
        CREATE SOURCE polled (id int) WITH (connector = 'file', path = 'in.csv', poll = '50ms')
        CREATE MATERIALIZED VIEW total AS SELECT sum(id) FROM polled
        INSERT INTO t VALUES (10)
        CREATE SINK again FROM t WITH (connector = 'postgres', table = 'strict') !> 22000 small
        DROP SINK again !> 42704 does not exist
        ",
    );
    noetl.replace("in.csv", "id\n2\nthree\n");
    until_rows(&mut sql, &error_of("strict"), "t");
    until_rows(&mut sql, &error_of("polled"), "t");
    sql.script("INSERT INTO t VALUES (11) \n SELECT * FROM total => 1");
    wait_until("the sound sink", || postgres.psql("SELECT count(*) FROM lax") == "2");

    postgres.psql("ALTER TABLE strict DROP CONSTRAINT small");
    noetl.replace("in.csv", "id\n2\n3\n");
    until_rows(&mut sql, "SELECT * FROM total", "5");
    wait_until("the mended sink", || postgres.psql("SELECT count(*) FROM strict") == "2");
    until_rows(&mut sql, "SELECT count(error) FROM noetl.objects", "0");
    until_rows(&mut sql, "SELECT DISTINCT state FROM noetl.steps", "running");
}

#[test]
fn a_table_takes_the_options_of_a_playbooks_source_and_table() {
    let api = Api::start(&[
        ("/new?after=0", r#"[{"id": 1}, {"id": 2}]"#),
        ("/new?after=2", "[]"),
        ("/new?after=3", "[]"),
        ("/item/1", r#"[{"name": "a"}]"#),
        ("/item/2", r#"[{"name": "b"}]"#),
        ("/item/3", r#"[{"name": "c"}]"#),
    ]);
    let noetl = shop(3);
    noetl.cli(&["run", "shop.yaml"]);
    noetl.write("in.csv", "id,v\n1,1\nx,2\n");
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script(
        &"
        CREATE TABLE ids (PRIMARY KEY (id)) WITH (connector = 'http', url = 'API/new', params.after = '{{ cursor }}', incremental.column = 'id', incremental.initial = 0, poll = '50ms')
        CREATE TABLE items WITH (connector = 'http', url = 'API/item/{{ row.id }}', for_each = 'ids')
        SELECT id, name FROM items ORDER BY 1 => 1|a; 2|b
        CREATE TABLE kept (id int PRIMARY KEY, v int) WITH (connector = 'file', path = 'in.csv', poll = '50ms', load = 'upsert', on_error = 'continue')
        SELECT DISTINCT pipeline, execution_id FROM noetl.errors => public.kept|NULL
        CREATE SINK copy FROM shop.total WITH (connector = 'file', path = 'total.csv')
        CREATE SINK nowhere FROM items WITH (connector = 'blackhole')
        "
        .replace("API", &api.url),
    );
    assert_eq!(noetl.read("total.csv"), "n\n3\n");
    api.answer("/new?after=2", 200, r#"[{"id": 3}]"#);
    until_rows(&mut sql, "SELECT string_agg(name, '' ORDER BY id) FROM items", "abc");
    noetl.replace("in.csv", "id,v\n2,2\n");
    until_rows(&mut sql, "SELECT id FROM kept ORDER BY 1", "1; 2");
    noetl.replace("orders.csv", "id,n\n1,7\n");
    noetl.cli(&["run", "shop.yaml", "--server", &server.address]);
    wait_until("the file", || noetl.read("total.csv") == "n\n7\n");
}

#[test]
fn a_watermark_refuses_late_rows_and_lets_a_view_free_its_windows() {
    let noetl = Noetl::new();
    let mut csv = "id,at\n1,2030-01-01 00:00:00\n".to_owned();
    noetl.write("in.csv", &csv);
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    let view =
        "AS SELECT window_start, count(*) FROM TUMBLE(clicks, at, INTERVAL '1 minute') GROUP BY 1";
    sql.run(
        "CREATE TABLE clicks (id int PRIMARY KEY, at timestamp, WATERMARK FOR at AS at - INTERVAL '90 seconds')
         WITH (connector = 'file', path = 'in.csv', poll = '50ms', on_error = 'continue')",
    );
    sql.run(&format!("CREATE MATERIALIZED VIEW minutes {view}"));
    // Each second row is a minute behind the first, and so just in time.
    for (id, minute) in (2..).zip([2, 1, 4, 3, 6, 5]) {
        csv += &format!("{id},2030-01-01 00:0{minute}:00\n");
        noetl.replace("in.csv", &csv);
        until_rows(&mut sql, "SELECT sum(count) FROM minutes", &id.to_string());
    }
    noetl.replace("in.csv", &(csv + "8,2030-01-01 00:04:00\n9,2030-01-01 00:05:30\n"));
    until_rows(
        &mut sql,
        "SELECT string_agg(count::text, '' ORDER BY window_start) FROM minutes",
        "1111121",
    );
    assert_eq!(sql.run("SELECT count(*) FROM clicks WHERE id = 8"), "0");
    let plan = sql.run(&format!("EXPLAIN CREATE MATERIALIZED VIEW v {view}"));
    assert!(plan.contains("frees"), "{plan}");
}

#[test]
fn a_statement_that_cannot_be_honoured_is_refused_and_leaves_nothing() {
    let (_postgres, noetl) = database();
    noetl.write("in.csv", "id,v\n1,a\n");
    let server = noetl.serve();
    Sql::connect(&server.url()).script(
        &"
        CREATE SOURCE s WITH (FILE)
        CREATE SOURCE IF NOT EXISTS s WITH (FILE)
        CREATE SOURCE s WITH (FILE) !> 42P07
        CREATE TABLE t (id int)
        CREATE SOURCE x WITH (connector = 'fil') !> 42000 did you mean `file`
        CREATE SOURCE x WITH (FILE, pol = '1s') !> 42000 did you mean `poll`
        CREATE SOURCE x WITH (FILE, poll = now()) !> 42000 `poll` must be a string
        CREATE SOURCE x WITH (FILE, drain = true) !> 0A000 `drain`
        CREATE SOURCE x (id int PRIMARY KEY) WITH (FILE) !> 0A000 `primary_key`
        CREATE SOURCE x WITH (connector = 'postgres', table = 'orders', cdc = true) !> 0A000 CREATE TABLE
        CREATE SOURCE x WITH (connector = 'file', path = '../in.csv') !> 22000 NOETL_FILE_ROOT
        CREATE SOURCE x (id int) WITH (connector = 'file', path = 'absent.csv') !> 22000 absent.csv
        CREATE TABLE x (v int) WITH (FILE) !> 22000 in.csv
        CREATE TABLE x (id int DEFAULT 1) WITH (FILE) !> 0A000 DEFAULT
        CREATE TABLE x (id int, PRIMARY KEY (di)) WITH (FILE) !> 42000 `di`
        CREATE TABLE x WITH (FILE, storage = 'db') !> 0A000 CREATE SINK
        CREATE TABLE x WITH (FILE, load = 'mirror', incremental.column = 'id') !> 42000 needs every row
        CREATE TABLE x (id int, WATERMARK FOR id AS id) WITH (FILE) !> 42000 timestamp
        CREATE TABLE x (at timestamp, WATERMARK FOR at AS at) !> 42601 connector
        CREATE TABLE x WITH (connector = 'postgres', table = 'absent', cdc = true) !> 22000 absent
        CREATE SINK x FROM s WITH (connector = 'file', path = 'out.csv') !> 42000 it is a source
        CREATE SINK x FROM absent WITH (connector = 'blackhole') !> 42P01
        CREATE SINK x FROM t WITH (connector = 'postgres', table = 'x', mode = 'upsert') !> 42000 primary_key
        CREATE SINK x FROM t WITH (connector = 'postgres', table = 'x', auth = 'absent') !> 22000 absent
        CREATE SINK x FROM t WITH (connector = 'file', path = '../out.csv') !> 22000 NOETL_FILE_ROOT
        SET default_transaction_read_only = on
        CREATE SINK x FROM t WITH (connector = 'blackhole') !> 25006
        DROP SOURCE s !> 25006
        SELECT name, kind FROM noetl.objects ORDER BY 1 => public|schema; s|source; t|table
        SELECT * FROM s => 1|a
        "
        .replace("(FILE", "(connector = 'file', path = 'in.csv'"),
    );
}
