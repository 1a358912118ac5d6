//! SQL statements over the Postgres protocol, gRPC and HTTP.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use noetl_testkit::{Noetl, Server, free_port, http_status, program, wait_until};
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tokio::runtime::Runtime;

/// A connection that sends simple queries and waits for them.
pub(crate) struct Sql {
    pub connection: PgConnection,
    pub runtime: Runtime,
}

impl Sql {
    pub(crate) fn try_connect(url: &str) -> Result<Self, sqlx::Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { connection: runtime.block_on(PgConnection::connect(url))?, runtime })
    }

    pub(crate) fn connect(url: &str) -> Self {
        Self::try_connect(url).unwrap()
    }

    /// The rows, as `a|b; c|d`.
    pub(crate) fn try_run(&mut self, sql: &str) -> Result<String, sqlx::Error> {
        let query = sqlx::raw_sql(AssertSqlSafe(sql.to_owned()));
        let rows = self.runtime.block_on(query.fetch_all(&mut self.connection))?;
        let line = |row: &sqlx::postgres::PgRow| {
            let value = |i| row.get_unchecked::<Option<&str>, _>(i).unwrap_or("NULL");
            (0..row.len()).map(value).collect::<Vec<_>>().join("|")
        };
        Ok(rows.iter().map(line).collect::<Vec<_>>().join("; "))
    }

    #[track_caller]
    pub(crate) fn run(&mut self, sql: &str) -> String {
        self.try_run(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// Runs each line. After `=>` come its rows, or after `!>` a SQLSTATE and part of its error.
    #[track_caller]
    pub(crate) fn script(&mut self, script: &str) {
        let mut wrong = Vec::new();
        for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (sql, rows) = line.split_once(" => ").unwrap_or((line, ""));
            let (sql, refusal) = sql.split_once(" !> ").unwrap_or((sql, ""));
            let (sqlstate, words) = refusal.split_once(' ').unwrap_or((refusal, ""));
            let outcome = self.try_run(sql);
            let right = match &outcome {
                Ok(found) => refusal.is_empty() && found == rows,
                Err(sqlx::Error::Database(error)) => {
                    error.code().as_deref() == Some(sqlstate) && error.message().contains(words)
                }
                Err(_) => false,
            };
            if !right {
                let found = outcome.unwrap_or_else(|error| {
                    format!("{:?} {error}", error.as_database_error().and_then(|e| e.code()))
                });
                wrong.push(format!("{line}\n    gave: {found}"));
            }
        }
        assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    }
}

/// Runs psql, and answers with all that it prints.
pub(crate) fn psql(url: &str, arguments: &[&str]) -> String {
    let output = Command::new(program("psql")).args(["-X", "-w", url]).args(arguments).output();
    let output = output.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Adds a worker to a cluster, and answers with its URL.
pub(crate) fn add_worker(noetl: &Noetl, server: &mut Server) -> String {
    let ports = [free_port(), free_port(), free_port()];
    let [grpc, http, pg] = ports.map(|port| format!("127.0.0.1:{port}"));
    let listen = ["--listen", &grpc, "--http-listen", &http, "--pg-listen", &pg];
    let mut worker =
        noetl.start("noetl-worker", &[&["--meta", &server.address], &listen[..]].concat());
    worker.wait_until("the worker", || http_status(ports[1], "/readyz") == Some(200));
    server.processes.push(worker);
    format!("postgresql://root@{pg}/dev")
}

#[test]
fn writes_change_tables_as_in_postgresql() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    Sql::connect(&server.url()).script(
        r"
        CREATE TABLE t (id int PRIMARY KEY, name text NOT NULL DEFAULT 'it''''s', n numeric(6,2) DEFAULT 1 + 1)
        INSERT INTO t VALUES (1, 'a', 1.005), (2, DEFAULT, NULL), (1 + 2, upper('c'), -3)
        INSERT INTO t (id) VALUES (4) RETURNING *, id * 2 => 4|it''s|2.00|8
        SELECT * FROM t ORDER BY id => 1|a|1.01; 2|it''s|NULL; 3|C|-3.00; 4|it''s|2.00
        INSERT INTO t VALUES (1, 'first'), (1, 'last')
        SELECT name, n FROM t WHERE id = 1 => last|2.00
        INSERT INTO t VALUES (5, 'e'), (6, NULL) !> 23502 name
        INSERT INTO t VALUES (NULL) !> 23502 id
        INSERT INTO t VALUES ('x') !> 22P02 id
        INSERT INTO t VALUES (3000000000) !> 22003
        INSERT INTO t VALUES (7, 'g', 1, 2) !> 42601
        INSERT INTO t (nope) VALUES (7) !> 42703 nope
        UPDATE t SET n = 1 / (id - 4) !> 22012
        UPDATE t SET name = NULL WHERE id = 2 !> 23502
        UPDATE t SET id = 2 WHERE id = 1 !> 23505 (2)
        UPDATE t SET id = 9 !> 23505 (9)
        SELECT count(*), sum(n) FROM t => 4|1.00
        UPDATE t SET id = id + 1, n = id
        SELECT id, n FROM t ORDER BY id => 2|1.00; 3|2.00; 4|3.00; 5|4.00
        INSERT INTO t VALUES (2, 'x'), (6, 'f'), (6, 'g') ON CONFLICT DO NOTHING RETURNING id, name => 6|f
        INSERT INTO t VALUES (2, 'x', 5) ON CONFLICT (id) DO UPDATE SET n = t.n + excluded.n RETURNING * => 2|last|6.00
        DELETE FROM t AS x WHERE x.n > (SELECT avg(n) FROM t) + 1 RETURNING id => 2

        CREATE TABLE bag (k int, tag uuid DEFAULT gen_random_uuid())
        INSERT INTO bag (k) SELECT id % 2 FROM t
        SELECT count(*), count(DISTINCT tag) FROM bag => 4|4
        UPDATE t SET (name, n) = ('joined', DEFAULT) FROM bag WHERE bag.k = t.id - 3
        SELECT id, n FROM t WHERE name = 'joined' ORDER BY id => 3|2.00; 4|2.00
        UPDATE bag SET tag = NULL
        DELETE FROM bag USING t WHERE t.id = bag.k + 2
        SELECT * FROM bag => 0|NULL; 0|NULL
        SELECT _row_id FROM bag !> 42703
        TRUNCATE bag
        SELECT count(*) FROM bag => 0

        CREATE TABLE log (id int PRIMARY KEY) APPEND ONLY
        INSERT INTO log VALUES (1)
        INSERT INTO log VALUES (2), (1) !> 23505
        DELETE FROM log !> 42809 append-only
        SELECT * FROM log => 1

        BEGIN; SELECT 1; ROLLBACK => 1
        BEGIN; INSERT INTO log VALUES (3); SAVEPOINT s; ROLLBACK TO s; COMMIT
        BEGIN READ ONLY; INSERT INTO log VALUES (4) !> 25006
        ROLLBACK; SELECT max(id) FROM log => 3
        CREATE TABLE u (a int REFERENCES t) !> 0A000 REFERENCES
        CREATE TABLE u (a int DEFAULT 'x') !> 22P02 default
        CREATE TABLE log (a int) !> 42P07
        CREATE TABLE IF NOT EXISTS log (a int)
        ",
    );
}

#[test]
fn a_key_lookup_agrees_with_a_scan() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.script(
        r#"
        CREATE TABLE t (a int, "B" text, v int, PRIMARY KEY (a, "B"))
        INSERT INTO t SELECT n % 50 - 10, 'k' || n / 50, n FROM generate_series(0, 499) AS s(n)
        EXPLAIN SELECT v FROM t WHERE a = 1 AND "B" = 'k2' => Key lookup on public.t
        SELECT v AS x, x.a, v FROM public.t x WHERE ('k2' = "B") AND x.a = -1 LIMIT 1 => 109|-1|109
        SELECT v FROM t WHERE a = 1 AND "B" = 'k2' LIMIT 0
        SELECT v FROM t WHERE a = 1 AND "B" = 'k2' AND a = 2
        SELECT v FROM t WHERE a = 1.4 AND "B" = 'k2'
        SELECT v FROM t WHERE a = 1.0 AND "B" = 'k2' => 111
        SELECT v FROM t WHERE a = 5000000000 AND "B" = 'k2'
        SELECT v FROM t WHERE a = NULL AND "B" = 'k2'
        SELECT v FROM t WHERE a = 'x' AND "B" = 'k2' !> 22P02
        SELECT sum(v) FROM t WHERE a IN (1, 2, 2, 99, NULL) AND ("B" = 'k0' OR "B" = 'k1') => 146
        SELECT v, * FROM t WHERE v = 0 ORDER BY v => 0|-10|k0|0
        SELECT count(*), count(*), version() LIKE 'PostgreSQL 15%' FROM t => 500|500|t
        SELECT current_setting('nope', true) => NULL
        SELECT current_setting('nope', false) !> 42704
        "#,
    );
    let plan = sql.run(r#"EXPLAIN ANALYZE SELECT v + 1 FROM t WHERE a IN (1, 2) AND "B" = 'k2'"#);
    assert!(plan.contains("selectivity=100%"), "the scan reads only two rows: {plan}");
}

#[test]
fn copy_reads_and_writes_text_and_csv() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE t (id int PRIMARY KEY, note text, n int DEFAULT 7)");
    let copy = |options: &str, data: &str| {
        let command =
            format!("\\copy t (id, note) FROM '{}' {options}", noetl.write("in", data).display());
        psql(&server.url(), &["-c", &command])
    };
    assert_eq!(copy("CSV HEADER", "id,note\r\n1,\"a,\"\"b\"\"\nc\"\r\n2,\r\n3,\"\""), "COPY 3\n");
    assert_eq!(copy("", "4\tx\\ty\\\\\\101\\x42\n5\t\\N\n"), "COPY 2\n");
    assert!(copy("CSV", "6,f\nseven,g\n").contains("line 2, column \"id\""));
    assert!(copy("CSV", "6,f\n7\n").contains("line 2: missing data for column \"note\""));
    assert!(copy("CSV", "6,\"f\n").contains("has no end"));
    let rows = "1|a,\"b\"\nc|7; 2|NULL|7; 3||7; 4|x\ty\\AB|7; 5|NULL|7";
    assert_eq!(sql.run("SELECT * FROM t ORDER BY id"), rows);

    let out = |options| {
        let command = format!("COPY (SELECT id, note FROM t ORDER BY id) TO STDOUT {options}");
        psql(&server.url(), &["-c", &command])
    };
    assert_eq!(out(""), "1\ta,\"b\"\\nc\n2\t\\N\n3\t\n4\tx\\ty\\\\AB\n5\t\\N\n");
    let csv = "id,note\n1,\"a,\"\"b\"\"\nc\"\n2,\n3,\"\"\n4,x\ty\\AB\n5,\n";
    assert_eq!(out("(FORMAT csv, HEADER)"), csv);

    let many: String = (0..6000).map(|id| format!("{id},\"line\n{id}\"\n")).collect();
    assert_eq!(copy("CSV", &many), "COPY 6000\n");
    assert_eq!(sql.run("SELECT count(*) FROM t WHERE note = E'line\\n' || id"), "6000");
}

#[test]
fn concurrent_increments_on_two_workers_lose_nothing() {
    const CLIENTS: usize = 6;
    const ROUNDS: usize = 15;
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    let urls = [server.url(), add_worker(&noetl, &mut server)];
    let mut sql = Sql::connect(&urls[1]);
    sql.run("CREATE TABLE c (id int PRIMARY KEY, n int); INSERT INTO c VALUES (1, 0), (2, 0)");

    let mut seen: Vec<usize> = thread::scope(|scope| {
        let client = |url| {
            let mut sql = Sql::connect(url);
            let round = |round| {
                // Every other statement scans, and the rest go by key.
                let condition = if round % 2 == 0 { "id = 1" } else { "id < 2" };
                let update = format!("UPDATE c SET n = n + 1 WHERE {condition} RETURNING n");
                let own: usize = sql.run(&update).parse().unwrap();
                assert!(sql.run("SELECT n FROM c WHERE id = 1").parse::<usize>().unwrap() >= own);
                own
            };
            (0..ROUNDS).map(round).collect::<Vec<_>>()
        };
        let clients = urls.iter().cycle().take(CLIENTS).map(|url| scope.spawn(move || client(url)));
        let clients: Vec<_> = clients.collect();
        // Each of these deploys the pipeline again, under the writers.
        sql.run("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS n FROM c");
        sql.run("CREATE TABLE other (a int); DROP TABLE other");
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(1..=CLIENTS * ROUNDS));
    assert_eq!(sql.run("FLUSH; SELECT n FROM total"), (CLIENTS * ROUNDS).to_string());

    for (id, url) in (3..).zip(&urls) {
        let file = noetl.write("rows", format!("{id}\t5\n"));
        let copy = format!("\\copy c FROM '{}'", file.display());
        let read = format!("SELECT n FROM c WHERE id = {id}");
        assert_eq!(psql(url, &["-At", "-c", &copy, "-c", &read]), "COPY 1\n5\n");
        Sql::connect(url).script("INSERT INTO c VALUES (NULL, 1) !> 23502");
    }
    sql.script(
        "SELECT count(*) FROM noetl.workers => 2
         SELECT count(DISTINCT worker_id), sum(vnode_count) FROM noetl.actors => 2|256",
    );
}

const SHOP: &str = "
- {step: raw, kind: source, tool: {kind: file, path: items.csv}}
- {step: items, kind: table, upstream: raw, primary_key: [id]}
- {step: events, kind: table, schema: [{id: int}, {g: int}, {n: int}], primary_key: [id]}
";

fn run_shop(noetl: &Noetl, server: &Server, name: &str) {
    noetl.write("items.csv", "id,name\n1,pen\n2,ink\n");
    noetl.write(name, SHOP);
    noetl.cli(&["run", name, "--server", &server.address]);
}

#[test]
fn a_view_backfills_exactly_while_its_table_is_written() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    run_shop(&noetl, &server, "shop.yaml");
    let mut sql = Sql::connect(&server.url());
    sql.run("CREATE TABLE own (id int PRIMARY KEY, g int, n int)");

    for (table, view) in [("own", "of_own"), ("shop.events", "of_events")] {
        let query = format!("SELECT g, count(*), sum(n), min(n) FROM {table} GROUP BY g");
        sql.run(&format!(
            "INSERT INTO {table} SELECT i, i % 7, i FROM generate_series(1, 30000) s(i)"
        ));
        let (writing, created) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut sql = Sql::connect(&server.url());
                for round in (1..).take_while(|_| !created.load(Relaxed)) {
                    let id = round * 7919 % 30_000;
                    sql.run(&format!(
                        "UPDATE {table} SET g = g + 1, n = -n WHERE id IN ({id}, {round});
                         DELETE FROM {table} WHERE id = {id} + 1;
                         INSERT INTO {table} VALUES (-{round}, 3, {round}), ({round} + 30000, 9, 1)"
                    ));
                    writing.store(true, Relaxed);
                }
            });
            wait_until("the writer", || writing.load(Relaxed));
            let result = sql.try_run(&format!("CREATE MATERIALIZED VIEW {view} AS {query}"));
            created.store(true, Relaxed);
            result.unwrap();
        });
        let viewed = sql.run(&format!("FLUSH; SELECT * FROM {view} ORDER BY g"));
        assert_eq!(viewed, sql.run(&format!("{query} ORDER BY g")));
        assert!(viewed.contains("; 9|"), "{viewed}");
    }
}

#[test]
fn names_are_resolved_and_a_drop_names_what_is_in_the_way() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    run_shop(&noetl, &server, "shop.yaml");
    let mut sql = Sql::connect(&server.url());
    sql.script(
        "SELECT * FROM items ORDER BY id => 1|pen; 2|ink
         SELECT * FROM shop.raw !> 42P01 stores no rows
         DELETE FROM shop.items !> 42809 upstream
         SELECT playbook, status FROM noetl.execution => shop|completed
         SELECT count(*) FROM noetl.event WHERE event_type = 'execution.started' => 1
         SELECT DISTINCT status FROM noetl.command => completed",
    );
    run_shop(&noetl, &server, "outlet.yaml");
    sql.script(
        "FLUSH; SELECT * FROM items !> 42P09 outlet.items
         SET search_path = outlet; SELECT name FROM items WHERE id = 2; RESET search_path => ink
         CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0), (1)
         CREATE MATERIALIZED VIEW named (label) AS SELECT name || '''' FROM shop.items JOIN t USING (id)
         CREATE MATERIALIZED VIEW ratio AS SELECT 1 / id AS r FROM t
         SELECT label FROM named => pen'
         SELECT step, message LIKE '%division by zero%' FROM noetl.errors => ratio|t
         DROP TABLE t !> 2BP01 named
         DROP SCHEMA shop !> 2BP01 named
         DROP TABLE named !> 42809 DROP MATERIALIZED VIEW
         INSERT INTO named VALUES ('x') !> 42809 view
         DROP MATERIALIZED VIEW IF EXISTS nothing, named
         DROP SCHEMA shop; DROP TABLE t CASCADE
         SELECT * FROM ratio !> 42P01 does not exist
         SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema <> 'noetl' ORDER BY 2 => outlet|events; outlet|items",
    );
}

#[test]
fn sql_reaches_no_file_and_stays_within_its_limits() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_MEMORY_LIMIT_MB", 64).set("NOETL_MAX_CONNECTIONS", 1);
    let server = noetl.serve();
    let (input, output) = (noetl.write("own.csv", "a\n1\n"), noetl.dir().join("out.csv"));
    let mut sql = Sql::connect(&server.url());
    let (read, written) = (input.display(), output.display());
    let series = |n| format!("generate_series(1, {n})");
    sql.script(&format!(
        "CREATE TABLE t (a int)
         COPY t FROM '{read}' CSV HEADER !> 42501 server's files
         COPY t TO '{written}' !> 42501
         COPY (SELECT 1) TO PROGRAM 'true' !> 42501
         SELECT * FROM '{read}' !> 42P01
         SELECT * FROM read_csv('{read}') !> 42P01
         CREATE EXTERNAL TABLE e (a int) STORED AS TEXTFILE LOCATION '{read}' !> 0A000
         SELECT array_agg(a + b) FROM {many} s(a), {many} t(b) !> 53200 out of memory
         SELECT 1{chain} !> 54001
         SET statement_timeout = '200ms'; SELECT max(a + b) FROM {more} s(a), {more} t(b) !> 57014 timeout
         RESET ALL; SELECT count(*) FROM t => 0",
        many = series(5000),
        more = series(100_000),
        chain = " + 1".repeat(100_000),
    ));
    assert!(!output.exists());
    let refused = Sql::try_connect(&server.url()).err().unwrap().to_string();
    assert!(refused.contains("too many connections"), "{refused}");
}

#[test]
fn http_and_grpc_run_the_same_statements() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", "open-sesame");
    let server = noetl.serve();
    let runtime = Runtime::new().unwrap();
    let post = |token: &str, body: serde_json::Value| {
        let url = format!("http://127.0.0.1:{}/api/sql", server.http_port);
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        runtime.block_on(async {
            let response = client.post(url).bearer_auth(token).json(&body).send().await.unwrap();
            (
                response.status().as_u16(),
                response.json::<serde_json::Value>().await.unwrap_or_default(),
            )
        })
    };
    assert_eq!(post("wrong", json!({"sql": "SELECT 1"})).0, 401);

    let sql = "CREATE TABLE t (id int PRIMARY KEY, note text, doc jsonb);
               INSERT INTO t VALUES ($1, $2, $3), (2, NULL, NULL); SELECT * FROM t ORDER BY id; SELECT 1 / 0";
    let request = json!({"sql": sql, "parameters": [1, "'); --", {"a": [1]}], "max_rows": 1});
    let (status, answer) = post("open-sesame", request);
    assert_eq!((status, &answer["error"]["sqlstate"]), (400, &json!("22012")), "{answer}");
    assert_eq!(answer["results"][1], json!({"tag": "INSERT 0 2"}));
    let selected = &answer["results"][2];
    assert_eq!(selected["columns"][2], json!({"name": "doc", "type": "jsonb"}));
    assert_eq!(selected["rows"], json!([[1, "'); --", {"a": [1]}]]));
    assert_eq!(selected["truncated"], true);

    let query = ["sql", "SELECT max(id) FROM t", "--format", "csv", "--server", &server.address];
    assert_eq!(noetl.cli(&query), "max\n2\n");
}
