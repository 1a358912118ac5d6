//! A cluster of three meta members, three workers and a compactor: how soon commits resume after a
//! death, and how long barriers take under load.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::future::try_join_all;
use noetl_testkit::{Cluster, Noetl, WORKERS, wait_until};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, raw_sql};
use tokio::time::{sleep, sleep_until};

const GROUPS: u64 = 1000;
const BATCH_ROWS: u64 = 20_000;
const GIVE_UP: Duration = Duration::from_secs(60);

/// The time from a worker's or the leader's death to the next commit, with 1× and 10× the state
#[derive(Args)]
pub(crate) struct Recovery {
    /// Rows in the smaller state
    #[arg(long, default_value_t = 200_000)]
    rows: u64,
    /// Deaths of each kind
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    deaths: u8,
}

/// Barrier latency at peak load, at 80 % of it, and at overload
#[derive(Args)]
pub(crate) struct Barriers {
    /// How long each load lasts
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

fn start() -> Cluster {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_PARALLELISM", 1);
    Cluster::start(noetl, None)
}

async fn execute(url: &str, sql: String) -> sqlx::Result<()> {
    raw_sql(AssertSqlSafe(sql)).execute(&mut PgConnection::connect(url).await?).await.map(drop)
}

/// A keyed table, and a view whose `max` keeps every value.
fn create(cluster: &Cluster, name: &str) {
    let playbook = "\
- {step: items, kind: table, schema: [{id: bigint}, {amount: bigint}, {note: text}], primary_key: [id]}
- step: totals
  kind: mv
  upstream: items
  query: SELECT id % GROUPS AS bucket, count(*) AS items, max(amount) AS top FROM items GROUP BY 1";
    let file = format!("{name}.yaml");
    cluster.noetl.write(&file, playbook.replace("GROUPS", &GROUPS.to_string()));
    cluster.noetl.cli(&["run", &file]);
}

fn insert(name: &str, first: u64, rows: u64) -> String {
    let last = first + rows - 1;
    format!(
        "INSERT INTO {name}.items SELECT n, n::bigint * 7919 % 1000003, 'item ' || n \
         FROM generate_series({first}, {last}) AS s(n)"
    )
}

async fn check_count(url: &str, name: &str, expected: u64) -> Result<()> {
    let query = AssertSqlSafe(format!("SELECT sum(items)::bigint FROM {name}.totals"));
    let row = raw_sql(query).fetch_one(&mut PgConnection::connect(url).await?).await?;
    let counted: i64 = row.try_get(0)?;
    ensure!(counted as u64 == expected, "the view counts {counted} rows of {expected}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn recovery(options: &Recovery) -> Result<()> {
    println!("Seconds from the signal until a write that touches every worker is acknowledged.\n");
    println!("| rows | who | signal | mean | worst |\n|--:|---|---|--:|--:|");
    let mut cluster = start();
    create(&cluster, "bench");
    let mut loaded = 0;
    for rows in [options.rows, 10 * options.rows] {
        while loaded < rows {
            let batch = (rows - loaded).min(5 * BATCH_ROWS);
            execute(&cluster.url(WORKERS.start), insert("bench", loaded, batch)).await?;
            loaded += batch;
        }
        for (leader, frozen) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut seconds = Vec::new();
            for death in 0..usize::from(options.deaths) {
                let worker = |offset: usize| WORKERS.start + (death + offset) % WORKERS.len();
                let victim = if leader { cluster.noetl.leader() } else { worker(0) };
                let (url, write) = (cluster.url(worker(1)), insert("bench", 0, rows.min(100)));
                execute(&url, write.clone()).await?;
                let died = Instant::now();
                if frozen {
                    cluster.freeze(victim)
                } else {
                    cluster.stop(victim, libc::SIGKILL)
                }
                while let Err(error) = execute(&url, write.clone()).await {
                    ensure!(died.elapsed() < GIVE_UP, "commits did not resume: {error}");
                    sleep(Duration::from_millis(10)).await;
                }
                seconds.push(died.elapsed().as_secs_f64());
                cluster.revive();
                wait_until("every worker to have its share", || {
                    cluster
                        .noetl
                        .status("pipeline")
                        .iter()
                        .any(|shown| shown["actors"] == WORKERS.len())
                });
            }
            let mean = seconds.iter().sum::<f64>() / seconds.len() as f64;
            let worst = seconds.into_iter().fold(0.0, f64::max);
            let who = if leader { "meta's leader" } else { "a worker" };
            let signal = if frozen { "STOP" } else { "KILL" };
            println!("| {rows} | {who} | {signal} | {mean:.2} | {worst:.2} |");
        }
        check_count(&cluster.url(WORKERS.start), "bench", rows).await?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn barriers(options: &Barriers) -> Result<()> {
    println!("From injection to commit, over the last 300 barriers or fewer.\n");
    println!("| load | rows a second | p50 ms | p99 ms |\n|---|--:|--:|--:|");
    let cluster = start();
    let peak = load(&cluster, "peak", 4, None, options.duration).await?;
    load(&cluster, "80_percent", 4, Some(0.8 * peak), options.duration).await?;
    load(&cluster, "overload", 16, None, options.duration).await?;
    Ok(())
}

/// Writes new rows from some connections, as fast as it can or at a rate. Returns the rate reached.
async fn load(
    cluster: &Cluster,
    label: &str,
    connections: u64,
    rate: Option<f64>,
    duration: Duration,
) -> Result<f64> {
    let (name, url) = (&format!("at_{label}"), &cluster.url(WORKERS.start));
    create(cluster, name);
    let started = tokio::time::Instant::now();
    let writers = (0..connections).map(|writer| async move {
        let mut rows = 0;
        while started.elapsed() < duration {
            let first = rows * connections + writer * BATCH_ROWS;
            sleep_until(started + Duration::from_secs_f64(rate.map_or(0.0, |r| first as f64 / r)))
                .await;
            execute(url, insert(name, first, BATCH_ROWS)).await?;
            rows += BATCH_ROWS;
        }
        Ok::<_, sqlx::Error>(rows)
    });
    let rows: u64 = try_join_all(writers).await?.into_iter().sum();
    let reached = rows as f64 / started.elapsed().as_secs_f64();
    let shown = cluster.noetl.status("pipeline").into_iter().find(|shown| shown["name"] == *name);
    let shown = shown.context("the pipeline is not in the status")?;
    let (p50, p99) = (&shown["barrier_p50_ms"], &shown["barrier_p99_ms"]);
    println!("| {} | {reached:.0} | {p50} | {p99} |", label.replace('_', " "));
    check_count(url, name, rows).await?;
    execute(url, format!("DROP SCHEMA {name}")).await?;
    Ok(reached)
}
