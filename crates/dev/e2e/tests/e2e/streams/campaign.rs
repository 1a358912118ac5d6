//! Messages flow through a cluster while its workers, its meta and the brokers are killed.
//! Tables must get each once, and sinks keep their promises. `NOETL_TEST_SEED` picks the faults.

use std::collections::BTreeMap;

use async_nats::jetstream::stream::{Config, DiscardPolicy};
use noetl_testkit::{Cluster, WORKERS, wait_until};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::Value;

use super::{DEPLOY, kafka::Kafka, nats, numbered};
use crate::serving::Sql;

const PLAYBOOK: &str = "freshness: 30ms
workflow:
- {step: n, kind: source, schema: {id: int}, tool: {kind: nats, stream: in}}
- {step: k, kind: source, schema: {id: int}, tool: {kind: kafka, auth: k, topic: in}}
- {step: t, kind: table, upstream: k}
- {step: ids, kind: mv, upstream: [n, t], query: SELECT id FROM n UNION ALL SELECT id FROM t}
- {step: counts, kind: mv, upstream: ids, query: 'SELECT id % 7 AS k, count(*) AS n FROM ids GROUP BY 1'}
- {step: once, kind: sink, upstream: ids, delivery: exactly_once, tool: {kind: nats, subject: out}}
- {step: latest, kind: sink, upstream: counts, tool: {kind: kafka, auth: k, topic: out}}";
const PARTITIONS: i32 = 5;
const ROUNDS: i64 = 10;
const BATCH: i64 = 700;

#[test]
fn each_message_counts_once_through_crashes_of_workers_and_brokers() {
    let seed = std::env::var("NOETL_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, kafka) = (StdRng::seed_from_u64(seed), Kafka::start(PARTITIONS));
    let (mut noetl, nats) = nats::setup(PLAYBOOK);
    nats.create_stream("out", Config::default());
    noetl.set("NOETL_CREDENTIAL_K", kafka.cluster.bootstrap_servers());
    let mut cluster = Cluster::start(noetl, None);
    cluster.noetl.cli(DEPLOY);

    for round in 0..ROUNDS {
        let first = 2 * round * BATCH;
        kafka.publish(rng.random_range(0..PARTITIONS), numbered(first..first + BATCH));
        nats.publish("in", numbered(first + BATCH..first + 2 * BATCH));
        let pause = |rng: &mut StdRng| {
            std::thread::sleep(std::time::Duration::from_millis(rng.random_range(0..600)))
        };
        pause(&mut rng);
        match round % 5 {
            0 => nats.restart(),
            1 => {
                kafka.cluster.broker_down(1).unwrap();
                pause(&mut rng);
                kafka.cluster.broker_up(1).unwrap();
            }
            fault => {
                let node =
                    if fault == 2 { cluster.noetl.leader() } else { rng.random_range(WORKERS) };
                cluster.stop(node, libc::SIGKILL);
                pause(&mut rng);
                cluster.revive();
            }
        }
    }

    let total = 2 * ROUNDS * BATCH;
    let count = || {
        Sql::try_connect(&cluster.url(WORKERS.start))
            .and_then(|mut sql| sql.try_run("SELECT count(*), count(DISTINCT id) FROM p.ids"))
    };
    wait_until("every row once", || {
        count().is_ok_and(|counts| counts == format!("{total}|{total}"))
    });
    wait_until("every message", || nats.messages("out").len() as i64 >= total);
    let id = |(_, text): (String, String)| {
        serde_json::from_str::<Value>(&text).unwrap()["id"].as_i64().unwrap()
    };
    let mut ids: Vec<_> = nats.messages("out").into_iter().map(id).collect();
    ids.sort_unstable();
    assert!(
        ids.iter().copied().eq(0..total),
        "the sink sent {} messages for {total} rows",
        ids.len()
    );
    let expected: BTreeMap<_, _> =
        (0..7).map(|k| (k.to_string(), format!(r#"{{"k":{k},"n":{}}}"#, total / 7))).collect();
    let pair = |message: String| {
        message.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()))
    };
    wait_until("the last counts", || {
        kafka.messages().into_iter().filter_map(pair).collect::<BTreeMap<_, _>>() == expected
    });
}

#[test]
fn a_range_that_was_sent_in_part_is_not_merged_with_later_epochs() {
    let (noetl, nats) = nats::setup(
        "- {step: n, kind: source, schema: {id: int}, tool: {kind: nats, stream: in}}
- {step: t, kind: table, upstream: n}
- {step: once, kind: sink, upstream: t, delivery: exactly_once, tool: {kind: nats, subject: out}}",
    );
    let full = Config { max_messages: 15, discard: DiscardPolicy::New, ..Config::default() };
    nats.create_stream("out", full);
    let server = noetl.serve();
    noetl.cli(&[DEPLOY, &["--server", &server.address]].concat());
    let mut sql = Sql::connect(&server.url());
    for (first, sent) in [(0, 10), (10, 15), (20, 15)] {
        nats.publish("in", numbered(first..first + 10));
        wait_until("the rows", || {
            sql.try_run("SELECT count(*) FROM p.t").is_ok_and(|n| n == (first + 10).to_string())
        });
        wait_until("the messages", || nats.messages("out").len() == sent);
    }
    nats.with(async |jetstream| {
        let own = jetstream.get_stream("out").await.unwrap().cached_info().config.clone();
        jetstream.update_stream(Config { max_messages: -1, ..own }).await.unwrap();
    });
    wait_until("the last row", || {
        nats.messages("out").iter().any(|own| own.1.contains(r#""id":29"#))
    });
    wait_until("every message", || nats.messages("out").len() >= 30);
    assert_eq!(nats.messages("out").len(), 30);
}
