//! Pipelines that run on only some of a cluster's workers.

use std::time::Duration;

use noetl_testkit::{Cluster, Noetl, WORKERS, wait_until};

use crate::views::client::Client;

fn playbook(parallelism: &str, total: &str) -> String {
    format!(
        "{parallelism}
workflow:
- {{step: events, kind: table, schema: [{{id: int}}], primary_key: [id]}}
- {{step: total, kind: mv, upstream: events, query: SELECT {total} AS n FROM events}}"
    )
}

fn workers_of(noetl: &Noetl, pipeline: &str) -> Vec<String> {
    noetl.sql(&format!("SELECT worker FROM noetl.actors WHERE pipeline = '{pipeline}' ORDER BY 1"))
}

#[test]
fn each_pipeline_has_its_own_slots_and_every_worker_shows_them_all() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_PARALLELISM", 1).set("NOETL_PIPELINE_PARALLELISM", 1);
    let mut cluster = Cluster::start(noetl, None);
    let run = |noetl: &Noetl, name: &str, text: String| {
        noetl.cli(&["run", noetl.write(&format!("{name}.yaml"), text).to_str().unwrap()]);
    };
    let noetl = &cluster.noetl;
    ["a", "b", "c"].iter().for_each(|name| run(noetl, name, playbook("", "count(*)")));
    let mut spread: Vec<_> =
        ["a", "b", "c"].iter().flat_map(|name| workers_of(noetl, name)).collect();
    spread.sort();
    assert_eq!(spread, ["worker-3", "worker-4", "worker-5"]);

    noetl.sql(
        "CREATE MATERIALIZED VIEW both_totals AS SELECT a.n + b.n AS n FROM a.total a, b.total b",
    );
    for (turn, worker) in WORKERS.enumerate() {
        let mut client = Client::connect(&cluster.url(worker));
        for name in ["a", "b"] {
            client.run(&format!(
                "INSERT INTO {name}.events SELECT generate_series(1, {})",
                100 * (turn + 1)
            ));
        }
        client.run("FLUSH");
        assert_eq!(noetl.sql("TABLE both_totals"), [(200 * (turn + 1)).to_string()]);
    }

    noetl.write("a.yaml", playbook("parallelism: 2", "count(*)"));
    crate::assert_has(&noetl.try_cli(&["diff", "a.yaml"]).stderr, "`parallelism` becomes 2");

    // Alone, and together with an edit that rebuilds a view.
    for (slots, total, expected) in
        [(2, "count(*)", "300"), (3, "sum(id)", "45150"), (1, "sum(id)", "45150")]
    {
        run(noetl, "a", playbook(&format!("parallelism: {slots}"), total));
        wait_until("its slots", || workers_of(noetl, "a").len() == slots);
        assert_eq!(noetl.sql("TABLE a.total"), [expected]);
    }
    cluster.stop(WORKERS.start, libc::SIGKILL);
    for name in ["a", "b", "c"] {
        let insert = ["sql", &format!("INSERT INTO {name}.events VALUES (0)")];
        wait_until("a write", || cluster.noetl.try_cli(&insert).code == 0);
    }
    assert_eq!(cluster.noetl.sql("FLUSH; TABLE both_totals"), ["45451"]);
}

#[test]
fn an_idle_session_sees_what_a_pipeline_on_another_worker_has_committed_since() {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_PARALLELISM", 1);
    let cluster = Cluster::start(noetl, None);
    cluster.noetl.write("a.yaml", playbook("parallelism: 1", "count(*)"));
    cluster.noetl.cli(&["run", "a.yaml"]);
    let mut sessions = Vec::from_iter(WORKERS.map(|worker| Client::connect(&cluster.url(worker))));
    let count = |session: &mut Client| session.run("SELECT count(*) FROM a.events")[0][0].clone();
    sessions.iter_mut().for_each(|session| assert_eq!(count(session).unwrap(), "0"));

    // After 30 s with no read, a worker is no longer sent the commits of other workers' pipelines.
    std::thread::sleep(Duration::from_secs(33));
    sessions[0].run("INSERT INTO a.events VALUES (1)");
    sessions.iter_mut().for_each(|session| assert_eq!(count(session).unwrap(), "1"));
}
