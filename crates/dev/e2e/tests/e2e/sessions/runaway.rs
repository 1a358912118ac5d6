//! Queries that would run for hours.

use std::{fs, io::Write, net::TcpStream, thread};

use noetl_testkit::{Noetl, Process, wait_until};

use super::protocol::RawClient;
use crate::serving::Sql;

/// A join that no pair passes neither reads nor emits a batch for a long time.
pub(super) const SILENT_JOIN: &str = "SELECT count(*) FROM generate_series(1, 2000000) a (v), \
                                      generate_series(1, 2000000) b (v) WHERE a.v + b.v < 0";

const RUNAWAYS: [&str; 6] = [
    SILENT_JOIN,
    "SELECT count(*) FROM t a, t b, t c WHERE a.v + b.v + c.v > 0",
    "SELECT count(*) FROM t a JOIN t b USING (k) JOIN t c ON b.k = c.k AND a.v + b.v + c.v < 0",
    "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT 1 - i FROM n) SELECT count(*) FROM n",
    "SELECT max(value % 7) FROM range(1, 1000000000000000)",
    "EXPLAIN ANALYZE SELECT max(a.v + b.v + c.v) FROM t a, t b, t c",
];

/// How many of the process's query threads are computing, or waiting for a core.
fn busy_threads(process: &Process) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
    let states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    states.filter(|state| state.contains("(noetl-query) R")).count()
}

fn wait_for_steady(what: &str, holds: impl Fn() -> bool) {
    let mut in_a_row = 0;
    wait_until(what, || {
        in_a_row = if holds() { in_a_row + 1 } else { 0 };
        in_a_row == 10
    });
}

pub(super) fn wait_until_busy(process: &Process, threads: usize) {
    wait_for_steady("the queries to run", || busy_threads(process) >= threads);
}

pub(super) fn wait_until_idle(process: &Process) {
    wait_for_steady("the queries to stop", || busy_threads(process) == 0);
}

#[test]
fn a_timeout_or_a_cancel_request_stops_a_query() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut client = RawClient::connect(&server.url());
    client.run("CREATE TABLE t (v int PRIMARY KEY, k int)");
    assert_eq!(client.run("INSERT INTO t SELECT generate_series(1, 20000), 1").error, "");
    for query in RUNAWAYS {
        let timed_out = client.run(&format!("SET statement_timeout = '500ms'; {query}"));
        assert_eq!(timed_out.error, "57014", "{query}");
        wait_until_idle(&server.processes[0]);
    }
    client.start(&format!("RESET statement_timeout; INSERT INTO t {SILENT_JOIN}"));
    wait_until_busy(&server.processes[0], 1);
    client.cancel();
    assert_eq!(client.answer().error, "57014");
    wait_until_idle(&server.processes[0]);
    assert_eq!(client.run("SELECT count(*) FROM t").values, ["20000"]);
}

#[test]
fn others_are_served_meanwhile_and_a_client_that_goes_stops_its_query() {
    let noetl = Noetl::new();
    let mut server = noetl.serve();
    let url = server.url();
    let start = || {
        let mut client = RawClient::connect(&url);
        client.start(SILENT_JOIN);
        client
    };
    let cores = thread::available_parallelism().unwrap().get();
    let clients: Vec<_> = (0..cores).map(|_| start()).collect();
    let mut http = TcpStream::connect(("127.0.0.1", server.http_port)).unwrap();
    let headers = format!("Host: 127.0.0.1\r\nContent-Length: {}", SILENT_JOIN.len());
    write!(http, "POST /api/sql HTTP/1.1\r\n{headers}\r\n\r\n{SILENT_JOIN}").unwrap();
    let grpc = noetl.start("noetl", &["sql", SILENT_JOIN, "--server", &server.address]);
    wait_until_busy(&server.processes[0], cores + 2);

    Sql::connect(&url).script(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)
         SELECT id FROM t WHERE id = 2 => 2
         SELECT sum(id) FROM t => 3",
    );
    drop((clients, http, grpc));
    wait_until_idle(&server.processes[0]);

    let _client = start();
    wait_until_busy(&server.processes[0], 1);
    assert!(server.processes[0].stop(libc::SIGTERM).success());
}
