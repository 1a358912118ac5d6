//! A row that is larger than the 64 MB that a request may have.

use noetl_testkit::{Noetl, wait_until};

const BYTES: usize = 66 << 20;
/// Keys that hash to each of two vnodes, so that one of the rows must go to the other worker.
const IDS_IN_EACH_VNODE: [i64; 2] = [1, 6];

#[test]
fn a_row_over_64_mb_passes_between_workers_and_reaches_clients() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_PARALLELISM", 1).set("NOETL_SHARD_COUNT", 2);
    let server = noetl.cluster(2);
    noetl.set("NOETL_SERVER", &server.address);
    noetl.sql("CREATE TABLE t (id bigint PRIMARY KEY, body text)");
    let workers = || noetl.sql("SELECT count(DISTINCT worker) FROM noetl.actors");
    wait_until("both workers to have actors", || workers() == ["2"]);
    let watch = noetl.start("noetl", &["watch", "t", "--format", "json"]);
    noetl.sql("INSERT INTO t VALUES (9, 'small')");
    wait_until("the subscription", || watch.log().contains("small"));

    for id in IDS_IN_EACH_VNODE {
        noetl.sql(&format!("INSERT INTO t VALUES ({id}, repeat('x', {BYTES}))"));
    }
    let rows = noetl.sql("SELECT body FROM t WHERE id < 9");
    assert_eq!(rows.iter().map(String::len).collect::<Vec<_>>(), [BYTES; 2]);
    wait_until("the subscriber to get the rows", || watch.log().len() > 2 * BYTES);
    assert!(!server.log().contains("exchange"), "{}", server.log());
}
