//! What a supervisor such as Kubernetes sees of a worker.

use noetl_testkit::{Noetl, free_port, http_status, wait_until};

fn loopback() -> String {
    format!("127.0.0.1:{}", free_port())
}

#[test]
fn a_worker_is_alive_while_it_waits_for_meta_and_exits_when_meta_refuses_it() {
    let noetl = Noetl::new();
    let (address, http) = (loopback(), free_port());
    let start = |program, line: String| noetl.start(program, &Vec::from_iter(line.split(' ')));
    let meta = |folder: &str| {
        let own = format!("--listen {address} --http-listen {}", loopback());
        start("noetl-meta", format!("--id 1 --data-dir {folder} {own}"))
    };
    let (grpc, pg) = (loopback(), loopback());
    let own = format!("--listen {grpc} --pg-listen {pg} --http-listen 127.0.0.1:{http}");
    let mut worker = start("noetl-worker", format!("--meta {address} {own}"));
    worker.wait_until("a health check", || http_status(http, "/healthz") == Some(200));
    assert_eq!(["/readyz", "/api/sql"].map(|path| http_status(http, path)), [Some(503); 2]);

    let first = meta("first");
    worker.wait_until("it to be ready", || http_status(http, "/readyz") == Some(200));
    drop(first);
    let _stranger = meta("second");
    let refusal = "error: the worker could not join again: meta now belongs to another cluster";
    wait_until("its exit", || worker.log().contains(refusal));
    assert_eq!(worker.stop(0).code(), Some(1));
}
