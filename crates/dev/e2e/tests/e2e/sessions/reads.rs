//! What an unfinished read keeps from garbage collection.

use std::{collections::BTreeSet, path::PathBuf};

use noetl_testkit::{Noetl, wait_until};

use super::protocol::RawClient;
use crate::{compaction::runs, serving::Sql};

#[test]
fn an_idle_portal_keeps_only_the_runs_that_it_reads() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let mut writer = Sql::connect(&server.url());
    writer.run("CREATE TABLE t (id int PRIMARY KEY, version int)");
    writer.run("INSERT INTO t SELECT generate_series(1, 30000), 0");
    let read = runs(&noetl);
    let mut reader = RawClient::connect(&server.url());
    reader.run("BEGIN");
    reader.open_portal("SELECT version FROM t");
    assert_eq!(reader.fetch(1).values, ["0"]);

    let mut later = BTreeSet::<PathBuf>::new();
    wait_until("runs that came later to be collected", || {
        writer.run("UPDATE t SET version = version + 1");
        let now = runs(&noetl);
        later.extend(&now - &read);
        (&later - &now).len() >= 2
    });
    assert!(read.is_subset(&runs(&noetl)));
    assert_eq!(reader.fetch(0).values, vec!["0"; 29_999]);
    assert_eq!(reader.run("SELECT max(version) FROM t; COMMIT").values, ["0"]);
    wait_until("the runs that it read to go", || read.is_disjoint(&runs(&noetl)));
}

#[test]
fn the_idle_timeout_ends_only_a_session_that_is_in_a_transaction() {
    let noetl = Noetl::new();
    let server = noetl.serve();
    let [mut outside, mut inside] = [(); 2].map(|()| RawClient::connect(&server.url()));
    outside.run("SET idle_in_transaction_session_timeout = 1");
    inside.run("SET idle_in_transaction_session_timeout = 100; BEGIN");
    assert_eq!(inside.answer().error, "25P03");
    assert_eq!(outside.run("SELECT 1").values, ["1"]);
}
