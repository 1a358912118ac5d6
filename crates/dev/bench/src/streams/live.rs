//! Events at a steady rate, through a view and into a JetStream sink, on one server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{self, stream::Config};
use futures::StreamExt;
use noetl_core::now_micros;
use noetl_testkit::{Nats, Noetl, Server};
use serde_json::Value;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::measure::{cpu_seconds, files_and_mb, resident_mb};

const SOURCE: &str =
    "{step: events, kind: source, tool: {kind: nats, stream: in}, on_error: continue,
   schema: {id: bigint, auction: bigint, sent: bigint, at: timestamptz}";
const SINK: &str =
    "{step: out, kind: sink, upstream: v, mode: upsert, tool: {kind: nats, subject: out}}";
/// The events go round this many keys, each of which has a message for each epoch.
const KEYS: u64 = 100;
const WARM_UP: Duration = Duration::from_secs(2);
const PERIODS: u32 = 10;

fn start(playbook: &str) -> (Server, Noetl, Nats) {
    let nats = Nats::start();
    for name in ["in", "out"] {
        nats.create_stream(name, Config { max_age: Duration::from_secs(300), ..Config::default() });
    }
    let noetl = Noetl::new().with(nats.env());
    let server = noetl.serve();
    noetl.write("p.yaml", playbook);
    noetl.cli(&["run", "p.yaml", "--follow", "--detach", "--server", &server.address]);
    (server, noetl, nats)
}

/// Returns when each event was due, in microseconds. A publisher that falls behind counts against the delay.
async fn publish(
    jetstream: &jetstream::Context,
    rate: u64,
    duration: Duration,
    keys: u64,
) -> Result<impl Fn(u64) -> i64 + use<>> {
    let (client, started, mut ticks) =
        (jetstream.client(), now_micros(), interval(Duration::from_millis(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let due = move |id: u64| started + (id * 1_000_000 / rate) as i64;
    for id in 0..rate * duration.as_secs() {
        while due(id) > now_micros() {
            ticks.tick().await;
        }
        let (sent, at) =
            (due(id), chrono::DateTime::from_timestamp_micros(due(id)).unwrap_or_default());
        let event = format!(r#"{{"id":{id},"auction":{},"sent":{sent},"at":"{at:?}"}}"#, id % keys);
        client.publish("in", event.into()).await?;
    }
    client.flush().await?;
    Ok(due)
}

pub(super) fn delay(rate: u64, duration: Duration) -> Result<()> {
    let view = "{step: v, kind: mv, upstream: events, query: 'SELECT auction, count(*) AS n FROM events GROUP BY 1'}";
    let (server, _noetl, nats) =
        start(&format!("freshness: 50ms\nworkflow:\n- {SOURCE}}}\n- {view}\n- {SINK}"));
    let events = rate * duration.as_secs();
    let mut delays = nats.with(async |jetstream| {
        let mut messages = jetstream.client().subscribe("out").await?;
        // An event has arrived once a message's count includes it.
        let receive = async {
            let (mut counts, mut arrivals) = (vec![0; KEYS as usize], Vec::new());
            while (arrivals.len() as u64) < events {
                let message = timeout(Duration::from_secs(30), messages.next())
                    .await?
                    .context("the subscription ended")?;
                let (row, now): (Value, _) =
                    (serde_json::from_slice(&message.payload)?, now_micros());
                let (key, count) = row["auction"]
                    .as_u64()
                    .zip(row["n"].as_u64())
                    .context("a message has no count")?;
                let before = std::mem::replace(&mut counts[key as usize], count);
                arrivals.extend((before..count).map(|nth| (nth * KEYS + key, now)));
            }
            anyhow::Ok(arrivals)
        };
        let (due, arrivals) = tokio::try_join!(publish(&jetstream, rate, duration, KEYS), receive)?;
        let counted = arrivals.into_iter().filter(|(id, _)| *id >= rate * WARM_UP.as_secs());
        anyhow::Ok(counted.map(|(id, at)| at - due(id)).collect::<Vec<_>>())
    })?;
    ensure!(!delays.is_empty(), "the run is no longer than its warm-up");
    delays.sort_unstable();
    let [p50, p99, most] =
        [50, 99, 100].map(|percent| delays[(delays.len() - 1) * percent / 100] / 1000);
    let cores = cpu_seconds(server.processes[0].id())? / duration.as_secs_f64();
    println!("| events a second | p50 | p99 | most | NoETL's cores |\n|--:|--:|--:|--:|--:|");
    println!("| {rate} | {p50} ms | {p99} ms | {most} ms | {cores:.2} |");
    Ok(())
}

pub(super) fn level(rate: u64, duration: Duration) -> Result<()> {
    let counts = "SELECT auction, window_end, count(*) AS n FROM HOP(events, at, INTERVAL '10s', INTERVAL '1 minute') GROUP BY 1, 2";
    let query =
        format!("SELECT window_end, max(n) AS most, sum(n) AS n FROM ({counts}) counts GROUP BY 1");
    let view = format!("{{step: v, kind: mv, upstream: events, emit: final, query: \"{query}\"}}");
    let (server, noetl, nats) =
        start(&format!("- {SOURCE}, watermark: {{column: at, delay: 2s}}}}\n- {view}\n- {SINK}"));
    println!("| minutes | memory MB | stored MB | objects |\n|--:|--:|--:|--:|");
    let sample = async {
        let (started, objects) = (Instant::now(), noetl.dir().join(".noetl/objects"));
        for period in 1..=PERIODS {
            let (mut sums, mut samples) = ([0.0; 3], 0.0);
            while started.elapsed() < duration * period / PERIODS {
                let (files, stored) = files_and_mb(&objects);
                let now = [resident_mb(server.processes[0].id())?, stored, files as f64];
                (sums, samples) = ([0, 1, 2].map(|at| sums[at] + now[at]), samples + 1.0);
                sleep(Duration::from_secs(1)).await;
            }
            let ([memory, stored, files], minutes) =
                (sums.map(|sum| sum / samples), started.elapsed().as_secs_f64() / 60.0);
            println!("| {minutes:.0} | {memory:.0} | {stored:.1} | {files:.0} |");
        }
        anyhow::Ok(())
    };
    nats.with(async |jetstream| {
        tokio::try_join!(publish(&jetstream, rate, duration, 10_000), sample).map(drop)
    })?;
    let is_full = |(_, text): &(String, String)| text.contains(&format!(r#""n":{},"#, rate * 60));
    ensure!(
        nats.messages("out").last().is_some_and(is_full),
        "the last window has the wrong count"
    );
    Ok(())
}
