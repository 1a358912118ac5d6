//! Read-only sessions and transactions. PostgreSQL runs the same scripts, which checks them.

use noetl_testkit::{Noetl, Postgres};

use crate::serving::Sql;

const SHOWN: &str = "
    SHOW transaction_read_only => on
    SELECT current_setting('transaction_read_only'), count(*) FROM t => on|1";

const WRITES: [&str; 9] = [
    "INSERT INTO t VALUES (2)",
    "UPDATE t SET id = 3",
    "DELETE FROM t",
    "TRUNCATE t",
    "COPY t FROM STDIN",
    "CREATE TABLE u (a int)",
    "CREATE MATERIALIZED VIEW w AS SELECT id FROM t",
    "DROP MATERIALIZED VIEW v",
    "DROP TABLE t CASCADE",
];

const MODES: &str = "
    SET default_transaction_read_only = maybe !> 22023
    SET default_transaction_read_only = 'TRUE'
    SHOW default_transaction_read_only => on
    BEGIN READ WRITE; UPDATE t SET id = 1; SHOW transaction_read_only; COMMIT => off
    BEGIN; SET TRANSACTION READ WRITE; UPDATE t SET id = 1; COMMIT
    BEGIN; SELECT 1; SET TRANSACTION READ WRITE !> 25001
    ROLLBACK
    BEGIN; SET default_transaction_read_only = off; DELETE FROM t !> 25006
    ROLLBACK
    DELETE FROM t !> 25006
    SET transaction_read_only = off
    DELETE FROM t !> 25006
    SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED
    DELETE FROM t !> 25006
    SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE
    BEGIN READ ONLY; RESET ALL; DELETE FROM t !> 25006
    ROLLBACK
    SET TRANSACTION READ ONLY; DELETE FROM t !> 25006
    SHOW transaction_read_only => off
    BEGIN; SAVEPOINT s; SET TRANSACTION READ ONLY; ROLLBACK TO s; UPDATE t SET id = 1; COMMIT
    SELECT id FROM t => 1";

fn check(url: &str) {
    let mut sql = Sql::connect(url);
    sql.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    sql.run("CREATE MATERIALIZED VIEW v AS SELECT id FROM t");
    let mark = if url.contains('?') { '&' } else { '?' };
    let read_only_url = format!("{url}{mark}options=-c%20default_transaction_read_only%3Don");
    for (url, setup) in [
        (url, "SET default_transaction_read_only = on"),
        (url, "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY"),
        (url, "BEGIN READ ONLY"),
        (url, "START TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY"),
        (url, "BEGIN; SET TRANSACTION READ ONLY"),
        (url, "BEGIN; SET LOCAL transaction_read_only = on"),
        (&read_only_url, ""),
        (&read_only_url, "BEGIN"),
        (&read_only_url, "RESET default_transaction_read_only"),
        (&read_only_url, "DISCARD ALL"),
    ] {
        for write in WRITES {
            Sql::connect(url).script(&format!("{setup}{SHOWN}\n{write} !> 25006"));
        }
    }

    let mut prepared = Sql::connect(url);
    let update = |sql: &mut Sql| {
        let statement = sqlx::query("UPDATE t SET id = $1").bind(1);
        sql.runtime.block_on(statement.execute(&mut sql.connection))
    };
    update(&mut prepared).unwrap();
    prepared.run("SET default_transaction_read_only = on");
    let refusal = update(&mut prepared).unwrap_err();
    assert_eq!(refusal.as_database_error().unwrap().code().as_deref(), Some("25006"));

    sql.script(MODES);
}

#[test]
fn a_read_only_session_writes_nothing() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    check(&server.url());
    let statements = "SET default_transaction_read_only = on; DELETE FROM t";
    let refusal = noetl.try_cli(&["sql", statements, "--server", &server.address]).stderr;
    assert!(refusal.contains("cannot execute DELETE in a read-only transaction"), "{refusal}");
}

#[test]
fn postgres_refuses_the_same_writes() {
    check(&Postgres::start().url());
}
