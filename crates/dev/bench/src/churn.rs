//! Endless updates to a fixed set of keys, to show that nothing grows.
//!
//! One connection replaces single rows, which makes many tiny runs, and another replaces hundreds
//! at a time. Live data is the bytes of the rows' values, with no key or index overhead.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::{Noetl, metric};
use rand::{Rng, SeedableRng, rngs::StdRng};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, raw_sql};

use crate::measure::{MB, files_and_mb, resident_mb};

const PAYLOAD_BYTES: usize = 100;
/// Two `bigint`s and the payload.
const ROW_BYTES: usize = 16 + PAYLOAD_BYTES;
const LARGE_WRITE_ROWS: u32 = 500;
const PERIODS: u32 = 10;
const SAMPLE_EVERY: Duration = Duration::from_millis(250);
/// How long to wait at the end, for the last merge and the garbage collection after it.
const SETTLE: Duration = Duration::from_secs(5);

/// Stored bytes, objects, memory and the Raft log under endless updates to fixed keys
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[arg(long, default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(1..))]
    keys: u32,
    /// The most writes a second on each connection
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
}

pub(crate) fn run(options: Options) -> Result<()> {
    let noetl = Noetl::new();
    let (server, data) = (noetl.serve(), noetl.dir().join(".noetl"));
    let live_mb = f64::from(options.keys) * ROW_BYTES as f64 / MB;
    let sampler = Sampler {
        data: &data,
        process: server.processes[0].id(),
        http_port: server.http_port,
        live_mb,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(churn(&options, &server.url(), &sampler))
}

async fn churn(options: &Options, url: &str, sampler: &Sampler<'_>) -> Result<()> {
    let mut small = LoadWriter::connect(url, 1).await?;
    let mut large = LoadWriter::connect(url, 2).await?;
    for statement in [
        "CREATE TABLE items (id bigint PRIMARY KEY, amount bigint, payload text)",
        "CREATE MATERIALIZED VIEW totals AS \
         SELECT id % 100 AS bucket, count(*) AS items, sum(amount) AS amount FROM items GROUP BY 1",
    ] {
        raw_sql(statement).execute(&mut large.connection).await?;
    }
    for first in (0..options.keys).step_by(LARGE_WRITE_ROWS as usize) {
        large.write((first..options.keys.min(first + LARGE_WRITE_ROWS)).collect()).await?;
    }

    println!("Live data: {:.1} MB. Means over each period.\n", sampler.live_mb);
    println!(
        "| second | writes a second | rows a second | stored × live | objects | memory MB | Raft entries | meta MB |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|");
    let (period, started) = (options.duration / PERIODS, Instant::now());
    for number in 1..=PERIODS {
        let end = started + period * number;
        let (single, batches, figures) = tokio::try_join!(
            small.write_until(end, 1, options),
            large.write_until(end, LARGE_WRITE_ROWS, options),
            sampler.means_until(end),
        )?;
        let rate = |count: u32| f64::from(count) / period.as_secs_f64();
        let (writes, rows) = (rate(single + batches), rate(single + batches * LARGE_WRITE_ROWS));
        println!(
            "| {:.0} | {writes:.0} | {rows:.0} | {figures} |",
            started.elapsed().as_secs_f64()
        );
    }
    tokio::time::sleep(SETTLE).await;
    println!("| at rest | 0 | 0 | {} |", sampler.means_until(Instant::now()).await?);

    let mut answers = Vec::new();
    for query in [
        "SELECT count(*)::bigint, sum(amount)::bigint FROM items",
        "SELECT sum(items)::bigint, sum(amount)::bigint FROM totals",
    ] {
        let row = raw_sql(query).fetch_one(&mut large.connection).await?;
        answers.push((row.try_get::<i64, _>(0)?, row.try_get::<i64, _>(1)?));
    }
    let right = answers[0] == answers[1] && answers[0].0 == i64::from(options.keys);
    ensure!(right, "the table and its view hold {answers:?}");
    Ok(())
}

struct LoadWriter {
    connection: PgConnection,
    random: StdRng,
}

impl LoadWriter {
    async fn connect(url: &str, seed: u64) -> Result<Self> {
        Ok(Self {
            connection: PgConnection::connect(url).await?,
            random: StdRng::seed_from_u64(seed),
        })
    }

    async fn write(&mut self, ids: Vec<u32>) -> Result<()> {
        let row = |id: u32| {
            let payload = self.random.random::<[u8; PAYLOAD_BYTES]>().map(|byte| b'a' + byte % 26);
            format!(
                "({id}, {}, '{}')",
                self.random.random::<u32>(),
                String::from_utf8_lossy(&payload)
            )
        };
        let rows: Vec<_> = ids.into_iter().map(row).collect();
        let insert = AssertSqlSafe(format!("INSERT INTO items VALUES {}", rows.join(", ")));
        raw_sql(insert).execute(&mut self.connection).await?;
        Ok(())
    }

    /// Replaces `rows` random rows at a time until `end`, and returns the number of writes.
    async fn write_until(&mut self, end: Instant, rows: u32, options: &Options) -> Result<u32> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / options.rate);
        let mut writes = 0;
        while Instant::now() < end {
            ticks.tick().await;
            let ids = (0..rows).map(|_| self.random.random_range(0..options.keys)).collect();
            self.write(ids).await?;
            writes += 1;
        }
        Ok(writes)
    }
}

struct Sampler<'a> {
    data: &'a Path,
    process: u32,
    http_port: u16,
    live_mb: f64,
}

impl Sampler<'_> {
    /// Samples until `end`, and returns the means as the last five cells of a row of the printed
    /// table.
    async fn means_until(&self, end: Instant) -> Result<String> {
        let mut samples = Vec::new();
        while samples.is_empty() || Instant::now() + SAMPLE_EVERY < end {
            tokio::time::sleep(SAMPLE_EVERY).await;
            let (objects, stored_mb) = files_and_mb(&self.data.join("objects"));
            let meta_mb = files_and_mb(&self.data.join("meta")).1;
            samples.push([
                stored_mb / self.live_mb,
                objects as f64,
                resident_mb(self.process)?,
                metric(self.http_port, "noetl_meta_log_entries") as f64,
                meta_mb,
            ]);
        }
        let mean = |at: usize| samples.iter().map(|s| s[at]).sum::<f64>() / samples.len() as f64;
        let [stored, objects, memory, log, meta] = [0, 1, 2, 3, 4].map(mean);
        Ok(format!("{stored:.2} | {objects:.0} | {memory:.0} | {log:.0} | {meta:.1}"))
    }
}
