//! Sessions on a worker that does not own the table, or is cut off from meta.

use noetl_testkit::{Noetl, wait_until};

use super::{
    protocol::RawClient,
    runaway::{SILENT_JOIN, wait_until_busy, wait_until_idle},
};
use crate::serving::{Sql, add_worker};

/// Where `Noetl::cluster` keeps its meta.
const META: usize = 0;

#[test]
fn a_write_means_the_same_on_every_worker() {
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    let urls = [server.url(), add_worker(&noetl, &mut server)];
    Sql::connect(&urls[0]).run("CREATE TABLE t (who text DEFAULT current_user, said text)");
    let session = "concat_ws(' ', current_database(), current_setting('app.tenant'), \
                   current_schema(), current_setting('search_path'), pg_backend_pid())";
    for url in &urls {
        let mut sql = Sql::connect(&url.replace("root@", "alice@"));
        sql.run(r#"SET app.tenant = 'ac''me;'; SET search_path = "a, b", public"#);
        let expected = sql.run(&format!("SELECT {session}"));
        sql.script(&format!(
            "INSERT INTO t (said) VALUES ({session}) RETURNING * => alice|{expected}
             INSERT INTO t VALUES ('noetl', 'stays')
             DELETE FROM t WHERE who = current_user RETURNING said => {expected}"
        ));
    }

    // One of the two passes its write on, and the cancel request must follow.
    let mut clients = urls.each_ref().map(|url| RawClient::connect(url));
    let owner = clients[0].run("SELECT worker_id FROM noetl.actors WHERE actor = 0").values;
    let first = clients[0].run("SELECT min(worker_id) FROM noetl.workers").values;
    let owner = &server.processes[if owner == first { 2 } else { 3 }];
    for client in &mut clients {
        client.start(&format!("INSERT INTO t (said) {SILENT_JOIN}"));
        wait_until_busy(owner, 1);
        client.cancel();
        assert_eq!(client.answer().error, "57014");
        wait_until_idle(owner);
    }
    assert_eq!(clients[0].run("SELECT said FROM t").values, ["stays", "stays"]);
}

#[test]
fn a_worker_that_is_cut_off_warns_and_then_refuses() {
    const LOOKUP: &str = "SELECT id FROM t WHERE id = 1";
    let noetl = Noetl::new();
    let mut server = noetl.cluster(1);
    let mut client = RawClient::connect(&server.url());
    client.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    client.run("SET noetl.max_staleness = 0");

    server.processes[META].signal(libc::SIGSTOP);
    wait_until("a warning", || !client.run(LOOKUP).warnings.is_empty());
    let scan = client.run("SELECT sum(id) FROM t");
    assert!(scan.values == ["1"] && scan.warnings[0].contains("cut off from meta"), "{scan:?}");
    let post = format!("http://127.0.0.1:{}/api/sql", server.http_port);
    let post = reqwest::Client::builder().no_proxy().build().unwrap().post(post).body(LOOKUP);
    let answer = async { post.send().await?.json::<serde_json::Value>().await };
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(answer).unwrap();
    assert!(answer["warnings"][0].to_string().contains("cut off from meta"), "{answer}");

    client.run("SET noetl.max_staleness = '2s'");
    for query in [LOOKUP, "SELECT sum(id) FROM t", "COPY t TO STDOUT"] {
        assert_eq!(client.run(query).error, "57P03", "{query}");
    }
    assert_eq!(client.run("SELECT 1").values, ["1"]);

    server.processes[META].signal(libc::SIGCONT);
    wait_until("current rows", || {
        let answer = client.run(LOOKUP);
        answer.values == ["1"] && answer.warnings.is_empty()
    });
}
