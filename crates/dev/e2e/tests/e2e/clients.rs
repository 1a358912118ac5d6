//! Postgres clients as they come, and logging in.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use noetl_testkit::{Noetl, Postgres, in_repository, program};
use serde_json::json;
use sqlx::{Connection, Executor, SqlSafeStr, Statement, TypeInfo, types::Uuid};

use crate::serving::{Sql, psql};

/// Where Debian's libpostgresql-jdbc-java puts the driver.
const JDBC_DRIVER: &str = "/usr/share/java/postgresql.jar";

fn run_client(mut interpreter: Command, source: &str, url: &str) -> String {
    let source = in_repository("crates/dev/e2e/tests/e2e/clients").join(source);
    let output = interpreter.arg(source).arg(url).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

#[test]
fn psql_lists_and_describes_relations() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    Sql::connect(&server.url()).run(
        "CREATE TABLE orders (id bigint PRIMARY KEY, total numeric(8,2) NOT NULL DEFAULT 0, tags text[]);
         CREATE TABLE bag (at timestamptz);
         CREATE MATERIALIZED VIEW sales AS SELECT count(*) FROM orders",
    );
    let show = |command: &str| psql(&server.url(), &["-At", "-c", command]);
    assert_eq!(show(r"\dt"), "public|bag|table|root\npublic|orders|table|root\n");
    assert_eq!(show(r"\dm"), "public|sales|materialized view|root\n");
    assert_eq!(show(r"\dn"), "noetl|root\npublic|root\n");
    assert_eq!(show(r"\d bag"), "at|timestamp with time zone|||\n");
    assert_eq!(
        show(r"\d orders"),
        "id|bigint||not null|\ntotal|numeric(8,2)||not null|0\ntags|text[]|||\n"
    );
    assert_eq!(show(r"\d noetl.workers").lines().next(), Some("worker_id|bigint|||"));
    let full =
        psql(&server.url(), &["-c", r"\d orders", "-c", r"\d+ sales", "-c", r"\l", "-c", r"\dt+"]);
    assert!(full.contains("\"orders_pkey\" PRIMARY KEY, btree (id)"), "{full}");
    assert!(full.contains("SELECT count(*) FROM orders") && !full.contains("ERROR"), "{full}");
}

#[test]
fn psycopg_works_as_it_comes() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    // The Python that has psycopg is the one beside the other tools from PyPI.
    let python = Command::new(program("gcp-storage-emulator").with_file_name("python3"));
    let passed = run_client(python, "psycopg_client.py", &server.url());
    assert_eq!(passed, "every_type\nprepared_and_pipelined\ncopy\nrollback\ncancel\n");
}

#[test]
fn data_tools_work_as_they_come() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let python = Command::new(program("dbt").with_file_name("python3"));
    assert_eq!(run_client(python, "data_tools.py", &server.url()).lines().count(), 7);
}

#[test]
fn dbt_builds_its_example_twice_and_the_view_stays_current() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let dbt = |command: &str| {
        let mut dbt = Command::new(program("dbt"));
        dbt.args(command.split(' ')).current_dir(in_repository("examples/dbt"));
        dbt.env("PGPORT", server.pg_port.to_string())
            .env("DBT_TARGET_PATH", noetl.dir())
            .env("DBT_LOG_PATH", noetl.dir());
        let output = dbt.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    };
    let mut sql = Sql::connect(&server.url());
    dbt("build");
    sql.script(
        "INSERT INTO shop.orders VALUES (4, 2, 100, 'paid')
         SELECT * FROM shop.revenue ORDER BY name => Ann|550; Bo|100",
    );
    dbt("run");
    sql.script("SELECT count(*) FROM shop.order_history, shop.largest_orders => 12");
    dbt("build");
    sql.script("SELECT * FROM shop.revenue => Ann|550");
    dbt("docs generate");
    assert!(noetl.read("catalog.json").contains("What each customer has paid"));
}

#[test]
fn postgres_fdw_imports_a_schema_and_pgbench_runs() {
    let (noetl, postgres) = (Noetl::new(), Postgres::start());
    let server = noetl.serve();
    for arguments in [&["-i", "-I", "dtgp"][..], &["-n", "-t", "5", "-c", "2", "--max-tries", "50"]]
    {
        let output =
            Command::new(program("pgbench")).args(arguments).arg(server.url()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    postgres.psql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER noetl FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}');
         CREATE USER MAPPING FOR PUBLIC SERVER noetl;
         IMPORT FOREIGN SCHEMA public FROM SERVER noetl INTO public",
        server.pg_port
    ));
    let balanced = "SELECT count(*), sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
    assert_eq!(postgres.psql(balanced).trim(), "10|t");
}

#[test]
fn node_postgres_works_as_it_comes() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    assert_eq!(
        run_client(Command::new(program("node")), "node_client.cjs", &server.url()),
        "[{\"id\":1,\"doc\":{\"a\":[1]}}]\n"
    );
}

#[test]
fn jdbc_works_as_it_comes() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut java = Command::new(program("java"));
    java.args(["-XX:TieredStopAtLevel=1", "-cp", JDBC_DRIVER]);
    let url = format!("jdbc:postgresql://127.0.0.1:{}/dev?user=root", server.pg_port);
    let expected = [
        "inserted 7",
        "n'1 1.25 2024-01-02T01:04:05Z",
        "n'7 8.75 2024-01-02T01:04:05Z",
        "2 3 4 5 6 7",
        "jdbc TABLE",
        "id int4 NO name text NO price numeric YES at timestamptz YES",
        "id 1",
        "public",
        "true public true",
    ];
    assert_eq!(Vec::from_iter(run_client(java, "JdbcClient.java", &url).lines()), expected);
}

#[test]
fn sqlx_works_as_it_comes() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let Sql { mut connection, runtime } = Sql::connect(&server.url());
    runtime.block_on(async {
        let create =
            "CREATE TABLE t (id bigint PRIMARY KEY, tag uuid, doc jsonb, list text[], x real)";
        connection.execute(create).await.unwrap();
        let row = (7_i64, Uuid::from_u128(9), json!({"a": 1}), vec!["x,y".to_owned()], None::<f32>);
        let mut transaction = connection.begin().await.unwrap();
        let insert = sqlx::query("INSERT INTO t VALUES ($1, $2, $3, $4, $5)");
        let insert = insert.bind(row.0).bind(row.1).bind(&row.2).bind(&row.3).bind(row.4);
        assert_eq!(insert.execute(&mut *transaction).await.unwrap().rows_affected(), 1);
        transaction.commit().await.unwrap();

        for query in ["SELECT * FROM t WHERE id = $1", "SELECT * FROM t WHERE id >= $1 LIMIT $1"] {
            let found = sqlx::query_as(query).bind(7_i32).fetch_one(&mut connection).await;
            assert_eq!(row, found.unwrap());
        }
        for (sql, types) in [
            ("SELECT $3::date FROM t WHERE tag = $1 LIMIT $2", ["UUID", "INT8", "DATE"]),
            ("UPDATE t SET x = $1, id = id + $2 WHERE tag = $3", ["FLOAT4", "INT8", "UUID"]),
            ("INSERT INTO t (doc, id, list) VALUES ($1, $2, $3)", ["JSONB", "INT8", "TEXT[]"]),
        ] {
            let prepared = connection.prepare(sql.into_sql_str()).await.unwrap();
            let inferred = prepared.parameters().unwrap().unwrap_left();
            assert_eq!(Vec::from_iter(inferred.iter().map(TypeInfo::name)), types, "{sql}");
        }
    });
}

#[test]
fn the_token_is_the_password_and_tls_is_required_once_it_is_set() {
    let mut noetl = Noetl::new();
    let certified =
        rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()]).unwrap();
    let certificate = noetl.write("cert.pem", certified.cert.pem()).display().to_string();
    noetl.write("key.pem", certified.signing_key.serialize_pem());
    noetl.set("NOETL_API_TOKEN", "open-sesame").set("NOETL_TLS_KEY", "key.pem");
    noetl.set("NOETL_TLS_CERT", &certificate).set("NOETL_TLS_CA", &certificate);
    let [grpc, http, pg] = [(); 3].map(|()| format!("127.0.0.1:{}", noetl_testkit::free_port()));
    let mut server = noetl
        .start("noetl", &["serve", "--listen", &grpc, "--http-listen", &http, "--pg-listen", &pg]);
    let select = |password: &str, options: &str| {
        psql(
            &format!("postgresql://anyone:{password}@{pg}/any?{options}"),
            &["-Atc", "SELECT current_user"],
        )
    };
    let verified = format!("sslmode=verify-full&sslrootcert={certificate}");
    server.wait_until("the SQL port", || TcpStream::connect(&pg).is_ok());
    assert_eq!(select("open-sesame", &verified), "anyone\n");
    assert!(select("wrong", &verified).contains("password authentication failed"));
    assert!(select("open-sesame", "sslmode=disable").contains("needs TLS"));
}

#[test]
fn a_broken_message_gets_an_error_and_harms_no_other_session() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let exchange = |messages: &[u8]| {
        let mut socket = TcpStream::connect(("127.0.0.1", server.pg_port)).unwrap();
        socket.write_all(&[b"\0\0\0\x10\0\x03\0\0user\0u\0\0", messages].concat()).unwrap();
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).unwrap();
        String::from_utf8_lossy(&answer).into_owned()
    };
    let answer =
        exchange(b"P\0\0\0\x06\0\0S\0\0\0\x04Q\0\0\0\x06\xff\0Q\0\0\0\x0dSELECT 5\0X\0\0\0\x04");
    for part in ["a message ends too soon", "invalid byte sequence", "SELECT 1"] {
        assert!(answer.contains(part), "{answer:?}");
    }
    assert!(exchange(b"Q\x7f\0\0\0").contains("the limit is 67108864"));
    assert_eq!(Sql::connect(&server.url()).run("SELECT 1"), "1");
}
