//! Roles and privileges, over every way in.

use noetl_testkit::{Noetl, Server};
use reqwest::{Client, Method, StatusCode};

use crate::{
    security::{every_route, every_rpc, grpc_status, worker_address},
    serving::Sql,
};

const TOKEN: &str = "t0ken-77aa01";
const PERMISSION_DENIED: &str = "7";

fn url(server: &Server, login: &str) -> String {
    server.url().replace("root@", &format!("{login}@"))
}

fn start() -> (Noetl, Server, Sql) {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", TOKEN);
    let server = noetl.serve();
    let mut admin = Sql::connect(&url(&server, &format!("root:{TOKEN}")));
    admin.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE wages (n int); CREATE VIEW payroll AS SELECT sum(n) FROM wages;
         INSERT INTO t VALUES (1, 1); INSERT INTO wages VALUES (5);
         CREATE USER bi PASSWORD 'bi-s3cret'; CREATE USER app PASSWORD 'app-s3cret'; CREATE USER nobody PASSWORD 'n0-s3cret';
         CREATE USER boss SUPERUSER PASSWORD 'boss-s3cret'; CREATE ROLE readers; GRANT readers TO bi;
         GRANT SELECT ON t, payroll TO readers; GRANT INSERT ON t TO app",
    );
    (noetl, server, admin)
}

#[test]
fn a_role_does_only_what_it_was_granted() {
    let (noetl, mut server, admin) = start();
    drop(admin);
    noetl.restart(&mut server);
    let [mut admin, mut bi, mut app] = ["boss:boss-s3cret", "bi:bi-s3cret", "app:app-s3cret"]
        .map(|login| Sql::connect(&url(&server, login)));
    for login in ["bi:wrong", "readers:bi-s3cret", "stranger:bi-s3cret"] {
        assert!(Sql::try_connect(&url(&server, login)).is_err(), "{login}");
    }
    bi.script(
        "SELECT n, current_user FROM t WHERE id = 1 => 1|bi
         SELECT * FROM payroll => 5
         SELECT * FROM wages !> 42501 wages
         SELECT (SELECT max(n) FROM wages) FROM t !> 42501
         SELECT * FROM TUMBLE(wages, n, INTERVAL '1 day') !> 42501
         COPY wages TO STDOUT !> 42501
         EXPLAIN ANALYZE SELECT * FROM wages !> 42501
         SELECT * FROM noetl.errors !> 42501
         INSERT INTO t VALUES (2) !> 42501
         UPDATE t SET n = 2 WHERE id = 1 !> 42501
         MERGE INTO t USING (SELECT 1) s ON true WHEN MATCHED THEN DELETE !> 42501
         TRUNCATE t !> 42501
         DROP TABLE t !> 42501
         ALTER TABLE t RENAME TO mine !> 42501
         ALTER TABLE t ADD COLUMN x int !> 42501
         CREATE INDEX ON t (n) !> 42501
         CREATE TABLE mine (n int) !> 42501
         GRANT SELECT ON wages TO bi !> 42501
         ALTER ROLE bi SUPERUSER !> 42501
         CREATE USER friend !> 42501
         SET ROLE boss !> 42501",
    );
    app.script(
        "INSERT INTO t VALUES (2, 2)
         INSERT INTO t VALUES (1, 9) !> 23505
         INSERT INTO t VALUES (3, 3) RETURNING * !> 42501
         INSERT INTO t SELECT 4, n FROM wages !> 42501
         SELECT * FROM t WHERE id = 1 !> 42501",
    );
    admin.run("REVOKE SELECT ON t FROM readers; CREATE SCHEMA own AUTHORIZATION app; GRANT CREATE ON SCHEMA public TO app");
    bi.script("SELECT * FROM t !> 42501");
    app.script(
        "CREATE TABLE own.notes AS SELECT 1 AS n
         CREATE MATERIALIZED VIEW own.leak AS SELECT * FROM wages !> 42501
         CREATE VIEW own.leak AS SELECT * FROM wages !> 42501
         CREATE SINK leak FROM own.notes WITH (connector = 'postgres', auth = 'warehouse', table = 'notes') !> 42501 warehouse
         GRANT SELECT ON own.notes TO bi",
    );
    bi.script("SELECT * FROM own.notes !> 42501 own");
    app.run("GRANT USAGE ON SCHEMA own TO bi");
    bi.script("SELECT * FROM own.notes => 1");
    admin.script("DROP ROLE app !> 2BP01");
    assert!(!server.log().contains("s3cret"));
}

#[test]
fn every_route_admits_each_kind_of_user_to_no_more_than_sql_does() {
    const FOR_ROLES: [&str; 4] = [
        "/noetl.v1.Sql/Execute",
        "/noetl.v1.Changes/Subscribe",
        "/noetl.v1.Cluster/Status",
        "/noetl.v1.Cluster/GetRevision",
    ];
    let (noetl, server, _admin) = start();
    let processes = [server.address.clone(), worker_address(&noetl, &server.address)];
    let grpc = Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let http = Client::builder().no_proxy().build().unwrap();
    let at = |route: &str| format!("http://127.0.0.1:{}{route}", server.http_port);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        for login in ["bi:bi-s3cret", "app:app-s3cret", "nobody:n0-s3cret", "boss:boss-s3cret"] {
            let is_superuser = login.starts_with("boss");
            for (path, process) in
                every_rpc().iter().flat_map(|path| processes.iter().map(move |own| (path, own)))
            {
                let status =
                    grpc_status(&grpc, format!("http://{process}{path}"), Some(login)).await;
                assert_eq!(
                    status != PERMISSION_DENIED,
                    FOR_ROLES.contains(&path.as_str()),
                    "{login} {path}: {status}"
                );
            }
            for route in every_route().iter().filter(|route| *route != "/api/sql") {
                for method in [Method::GET, Method::POST, Method::PUT, Method::DELETE] {
                    let answer =
                        http.request(method, at(route)).bearer_auth(login).send().await.unwrap();
                    assert_eq!(answer.status(), StatusCode::FORBIDDEN, "{login} {route}");
                }
            }
            for (sql, granted) in
                [("SELECT * FROM t", "bi"), ("INSERT INTO t (id) SELECT random() * 1e9", "app")]
            {
                let answer =
                    http.post(at("/api/sql")).bearer_auth(login).body(sql).send().await.unwrap();
                let is_allowed = is_superuser || login.starts_with(granted);
                assert_eq!(answer.status().is_success(), is_allowed, "{login} {sql}");
                let done =
                    noetl.try_cli(&["sql", sql, "--server", &server.address, "--api-token", login]);
                assert_eq!(
                    (done.code == 0, done.stderr.contains("permission denied")),
                    (is_allowed, !is_allowed),
                    "{login} {sql}: {}",
                    done.stderr
                );
            }
        }
    });
    noetl.write("p.yaml", "- {step: t, kind: table, schema: {id: int}}");
    for (command, refusal) in
        [(["watch", "wages"], "permission denied"), (["run", "p.yaml"], "needs the API token")]
    {
        let done = noetl.try_cli(
            &[&command[..], &["--server", &server.address, "--api-token", "bi:bi-s3cret"]].concat(),
        );
        assert!(done.stderr.contains(refusal), "{}", done.stderr);
    }
}
