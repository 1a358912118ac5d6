//! The token, TLS, the checks against other web sites, and secrets that must stay secret.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use noetl_testkit::{Noetl, Postgres, free_port, http_status, in_repository, program, wait_until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use reqwest::{Client, Method, StatusCode};

use crate::telemetry::Collector;

const TOKEN: &str = "t0ken-5b1f9c";
const UNAUTHENTICATED: &str = "16";
const UNIMPLEMENTED: &str = "12";

/// The contents of every file under a folder.
fn files_under(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| match fs::read(&path) {
        Ok(bytes) => vec![(path.display().to_string(), bytes)],
        Err(_) if path.is_dir() => files_under(&path),
        Err(_) => Vec::new(),
    });
    files.collect()
}

fn sources(folder: &str) -> String {
    let files = files_under(&in_repository(folder))
        .into_iter()
        .filter(|(path, _)| !path.contains("/tests"));
    files.map(|(_, bytes)| String::from_utf8(bytes).unwrap()).collect()
}

pub(crate) fn every_rpc() -> Vec<String> {
    let (protos, mut service) = (sources("proto"), "");
    let mut paths = vec!["/grpc.reflection.v1.ServerReflection/ServerReflectionInfo".to_owned()];
    for line in protos.lines() {
        match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
            ["service", name, ..] => service = name,
            ["rpc", name, ..] => paths.push(format!("/noetl.v1.{service}/{name}")),
            _ => {}
        }
    }
    paths
}

pub(crate) fn every_route() -> BTreeSet<String> {
    let code = sources("crates/sql/serve/src") + &sources("crates/storage/store/src");
    let literals = code
        .split(".route(")
        .filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next());
    literals.chain(["/metrics"]).map(|route| route.replace(['{', '}', '*'], "")).collect()
}

/// The status of a call with no message, which nothing acts on.
pub(crate) async fn grpc_status(client: &Client, url: String, token: Option<&str>) -> String {
    let mut request = client.post(url).header("content-type", "application/grpc");
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let response = request.send().await.unwrap();
    response.headers().get("grpc-status").map_or("", |status| status.to_str().unwrap()).to_owned()
}

pub(crate) fn worker_address(noetl: &Noetl, server: &str) -> String {
    let status = noetl.cli(&["status", "--server", server, "--format", "json"]);
    let mut objects =
        status.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    objects.find(|object| object["kind"] == "worker").unwrap()["address"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn psql(url: &str, password: &str) -> bool {
    let mut command = Command::new(program("psql"));
    command
        .args(["--no-psqlrc", "--no-password", url, "-c", "SELECT 1"])
        .env("PGPASSWORD", password);
    command.output().unwrap().status.success()
}

#[tokio::test]
async fn every_rpc_and_route_is_refused_without_the_token() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_API_TOKEN", TOKEN);
    let server = noetl.serve();
    let roles = [server.address.clone(), worker_address(&noetl, &server.address)];
    let grpc = Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let rpcs = every_rpc();
    assert!(rpcs.len() > 45, "{rpcs:?}");
    for path in rpcs {
        let mut served = false;
        for url in roles.iter().map(|role| format!("http://{role}{path}")) {
            for token in [None, Some("wrong"), Some(&TOKEN[1..])] {
                assert_eq!(grpc_status(&grpc, url.clone(), token).await, UNAUTHENTICATED, "{url}");
            }
            let admitted = grpc_status(&grpc, url.clone(), Some(TOKEN)).await;
            assert_ne!(admitted, UNAUTHENTICATED, "{url}");
            served |= admitted != UNIMPLEMENTED;
        }
        assert!(served, "no role serves {path}");
    }
    let health = format!("http://{}/grpc.health.v1.Health/Check", roles[0]);
    assert_ne!(grpc_status(&grpc, health, None).await, UNAUTHENTICATED);

    let http = Client::builder().no_proxy().build().unwrap();
    let routes = every_route();
    assert!(routes.len() > 8, "{routes:?}");
    for url in routes.iter().map(|route| format!("http://127.0.0.1:{}{route}", server.http_port)) {
        for method in [Method::GET, Method::POST, Method::PUT, Method::DELETE] {
            let status = http.request(method, &url).send().await.unwrap().status();
            assert_eq!(status, StatusCode::UNAUTHORIZED, "{url}");
        }
        let status = http.get(&url).bearer_auth(TOKEN).send().await.unwrap().status();
        assert_ne!(status, StatusCode::UNAUTHORIZED, "{url}");
    }
    assert_eq!(http_status(server.http_port, "/healthz"), Some(200));
    assert!(psql(&server.url(), TOKEN) && !psql(&server.url(), "wrong"));
    let refusal = noetl.fails(1, &["status", "--server", &server.address, "--api-token", "wrong"]);
    assert!(refusal.contains("NOETL_API_TOKEN"), "{refusal}");
}

#[tokio::test]
async fn other_sites_and_foreign_host_names_are_refused() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let own = format!("localhost:{}", server.http_port);
    let http = Client::builder().no_proxy().build().unwrap();
    for (header, value, expected) in [
        ("host", own.as_str(), StatusCode::OK),
        ("host", "rebound.test", StatusCode::FORBIDDEN),
        ("host", "localhost.rebound.test", StatusCode::FORBIDDEN),
        ("origin", &format!("http://127.0.0.1:{}", server.http_port), StatusCode::OK),
        ("origin", "http://other.test", StatusCode::FORBIDDEN),
        ("origin", "null", StatusCode::FORBIDDEN),
        ("sec-fetch-site", "same-origin", StatusCode::OK),
        ("sec-fetch-site", "same-site", StatusCode::FORBIDDEN),
    ] {
        let request = http.get(format!("http://127.0.0.1:{}/api/overview", server.http_port));
        let status = request.header(header, value).send().await.unwrap().status();
        assert_eq!(status, expected, "{header}: {value}");
    }
}

#[test]
fn no_role_listens_beyond_loopback_without_a_token() {
    let noetl = Noetl::new();
    for (role, arguments) in [
        ("noetl", &["serve", "--listen", "0.0.0.0:0"][..]),
        ("noetl-meta", &["--listen", "0.0.0.0:0"]),
        (
            "noetl-worker",
            &["--meta", &format!("127.0.0.1:{}", free_port()), "--listen", "0.0.0.0:0"],
        ),
    ] {
        let output = noetl.command(role, arguments).output().unwrap();
        let refusal = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && refusal.contains("--insecure"), "{role}: {refusal}");
    }
}

/// Writes `<name>-ca.pem`, and `<name>.pem` with `<name>.key` for loopback.
fn issue_certificates(noetl: &Noetl, name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, format!("{name} authority"));
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()]).unwrap();
    noetl.write(&format!("{name}-ca.pem"), authority.pem());
    noetl.write(&format!("{name}.pem"), names.signed_by(&key, &authority).unwrap().pem());
    noetl.write(&format!("{name}.key"), key.serialize_pem());
}

#[tokio::test]
async fn tls_is_on_every_listener_and_mutual_between_roles() {
    let noetl = Noetl::new();
    issue_certificates(&noetl, "cluster");
    issue_certificates(&noetl, "stranger");
    let [grpc, http, pg] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
    let tls =
        ["--tls-ca", "cluster-ca.pem", "--tls-cert", "cluster.pem", "--tls-key", "cluster.key"];
    let listen = ["serve", "--listen", &grpc, "--http-listen", &http, "--pg-listen", &pg];
    let mut server = noetl.start("noetl", &[&listen[..], &tls].concat());
    let log = noetl.dir().join("noetl-0.log");
    server.wait_until("the server", || fs::read_to_string(&log).unwrap().contains("is serving"));

    // A user needs the authority, and no certificate.
    noetl.cli(&["init", "."]);
    let run = ["run", "playbook.yaml", "--print", "revenue", "--server", &grpc, "--tls-ca"];
    assert!(noetl.cli(&[&run[..], &["cluster-ca.pem"]].concat()).contains("127.90"));
    let sql =
        format!("postgresql://root@{pg}/dev?sslrootcert={}/cluster-ca.pem", noetl.dir().display());
    assert!(
        psql(&format!("{sql}&sslmode=verify-full"), "")
            && !psql(&format!("{sql}&sslmode=disable"), "")
    );

    let client = |identity: Option<&str>| {
        let authority = reqwest::Certificate::from_pem(noetl.read("cluster-ca.pem").as_bytes());
        let mut builder = Client::builder().no_proxy().add_root_certificate(authority.unwrap());
        if let Some(name) = identity {
            let pem = noetl.read(&format!("{name}.pem")) + &noetl.read(&format!("{name}.key"));
            builder = builder.identity(reqwest::Identity::from_pem(pem.as_bytes()).unwrap());
        }
        builder.build().unwrap()
    };
    assert!(
        client(None)
            .get(format!("https://{http}/readyz"))
            .send()
            .await
            .unwrap()
            .status()
            .is_success()
    );
    assert!(client(None).get(format!("http://{http}/readyz")).send().await.is_err());
    let register = format!("https://{grpc}/noetl.v1.Cluster/Register");
    assert_eq!(grpc_status(&client(None), register.clone(), None).await, "7");
    assert_eq!(grpc_status(&client(Some("cluster")), register.clone(), None).await, "13");
    assert!(client(Some("stranger")).post(register).send().await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_reaches_no_log_event_trace_or_stored_file() {
    const SECRET: &str = "s3cr3t-7d41e0";
    let (postgres, collector) = (Postgres::start(), Collector::start().await);
    postgres.psql(&format!(
        "CREATE ROLE app SUPERUSER LOGIN PASSWORD '{SECRET}'; CREATE TABLE src AS SELECT 1 AS id"
    ));
    let login =
        |user| format!("postgresql://{user}:{SECRET}@127.0.0.1:{}/postgres", postgres.port());
    let mut noetl = Noetl::new().with(collector.env());
    noetl
        .set("NOETL_API_TOKEN", SECRET)
        .set("NOETL_POSTGRES_URL", login("app"))
        .set("RUST_LOG", "debug,h2=off,openraft=off");
    noetl
        .set("NOETL_CREDENTIAL_GOOD", login("app"))
        .set("NOETL_CREDENTIAL_UNKNOWN", login("nobody"));
    noetl.set("NOETL_CREDENTIAL_BROKEN", format!("{{\"password\": {SECRET}}}"));
    noetl.set("NOETL_CREDENTIAL_BEARER", SECRET);
    let mut server = noetl.serve();
    let mut said = Vec::new();
    let mut run = |code, arguments: &[&str]| {
        let finished = noetl.try_cli(&[arguments, &["--server", &server.address]].concat());
        assert_eq!(finished.code.min(1), code, "{arguments:?}: {}", finished.stderr);
        said.push((format!("{arguments:?}"), (finished.stdout + &finished.stderr).into_bytes()));
    };

    let query = "kind: postgres, query: SELECT id FROM src";
    // NoETL's own server answers this with a 404, which fails the step.
    let api = format!("kind: http, url: 'http://127.0.0.1:{}/missing'", server.http_port);
    for (code, tool, auth) in
        [(0, query, "good"), (1, query, "unknown"), (1, query, "broken"), (1, &api, "bearer")]
    {
        let playbook = format!(
            "- {{step: rows, kind: source, tool: {{{tool}, auth: {auth}}}}}\n\
             - {{step: kept, kind: table, upstream: rows, primary_key: [id]}}\n\
             - {{step: out, kind: sink, upstream: kept, tool: {{kind: postgres, auth: good, table: dst}}}}"
        );
        noetl.write(&format!("{auth}.yaml"), playbook);
        run(code, &["run", &format!("{auth}.yaml")]);
    }
    for table in ["execution", "event", "command", "errors"] {
        run(0, &["sql", &format!("SELECT * FROM noetl.{table}")]);
    }
    run(0, &["explain", "good.yaml"]);
    run(0, &["status"]);
    run(0, &["run", "--help"]);
    run(1, &["doctor"]);
    let failures = "SELECT count(*) FROM noetl.execution WHERE status = 'failed'";
    wait_until("the history's copy", || {
        postgres.try_psql(failures).is_ok_and(|count| count == "3")
    });
    server.processes[0].stop(libc::SIGTERM);

    let copied = postgres.psql("SELECT e FROM noetl.event e; SELECT e FROM noetl.execution e");
    assert!(!collector.spans().is_empty());
    said.push(("traces".to_owned(), format!("{:?}", collector.spans()).into_bytes()));
    said.push(("the history's copy".to_owned(), copied.into_bytes()));
    for (place, bytes) in said.into_iter().chain(files_under(noetl.dir())) {
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(text.lines().find(|line| line.contains(SECRET)), None, "in {place}");
    }
}
