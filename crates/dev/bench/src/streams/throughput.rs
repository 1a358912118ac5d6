//! A stream that is already full, read to its end by each contender in turn.

use std::{path::Path, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{
    consumer::{AckPolicy, pull},
    stream::Config,
};
use futures::{StreamExt, TryStreamExt};
use noetl_testkit::{Nats, Noetl};

use super::bids;
use crate::measure::{measure, median};

const ROUNDS: usize = 3;
const PLAYBOOK: &str = "- {step: bids, kind: source, tool: {kind: nats, stream: bids}, schema: {auction: bigint, price: bigint}}
- {step: totals, kind: mv, upstream: bids, query: 'SELECT auction, count(*) AS n, sum(price) AS total FROM bids GROUP BY 1'}";

fn only_count(nats: &Nats, count: usize) -> Result<f64> {
    nats.with(async |jetstream| {
        let started = Instant::now();
        let config = pull::Config {
            ack_policy: AckPolicy::None,
            memory_storage: true,
            ..Default::default()
        };
        let consumer = jetstream.create_consumer_on_stream(config, "bids").await?;
        let messages = consumer.stream().max_messages_per_batch(8192).messages().await?;
        messages.take(count).try_for_each(async |_| Ok(())).await?;
        Ok(started.elapsed().as_secs_f64())
    })
}

pub(super) fn run(count: usize, pathway: Option<&Path>) -> Result<()> {
    let (nats, mut total) = (Nats::start(), 0);
    nats.create_stream("bids", Config::default());
    nats.publish(
        "bids",
        bids().take(count).inspect(|(_, price)| total += price).map(|(message, _)| message),
    );
    let (mut bare, mut ours, mut cpu) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        bare.push(only_count(&nats, count)?);
        let noetl = Noetl::new().with(nats.env());
        noetl.write("p.yaml", PLAYBOOK);
        let measured = measure(noetl.command("noetl", &["run", "p.yaml", "--quiet"]))?;
        ensure!(
            noetl.sql("SELECT sum(n), sum(total) FROM p.totals") == [format!("{count},{total}")],
            "the totals differ"
        );
        ours.push(measured.seconds);
        cpu.push(measured.cpu_seconds);
    }
    let (ours, cpu) = (median(ours), format!("{:.1}", median(cpu)));
    println!("| | messages a second | NoETL's rate over it | CPU seconds |\n|---|--:|--:|--:|");
    let report = |name: &str, seconds: f64, cpu: &str| {
        println!("| {name} | {:.0} | {:.2} | {cpu} |", count as f64 / seconds, seconds / ours)
    };
    report("NoETL", ours, &cpu);
    report("a consumer that only counts", median(bare), "");
    if let Some(python) = pathway {
        let mut command = Command::new(python);
        command.args(["-c", include_str!("pathway_totals.py"), &nats.url(), &count.to_string()]);
        let measured = measure(command)?;
        let (seconds, sum) =
            measured.stdout.trim().split_once(' ').context("Pathway printed no result")?;
        ensure!(sum == total.to_string(), "Pathway's total differs");
        report("Pathway", seconds.parse()?, &format!("{:.1}", measured.cpu_seconds));
    }
    Ok(())
}
