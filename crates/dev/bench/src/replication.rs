//! A table kept in another PostgreSQL, beside PostgreSQL's own logical replication.
//!
//! Both read one source and write a database of their own on one target server, in turn. After each
//! stage both targets must equal the source.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::{Noetl, Postgres};
use sqlx::{Connection, PgConnection};

use crate::measure::measure;

const TABLE: &str = "CREATE TABLE orders \
    (id bigint PRIMARY KEY, customer int, region text, price numeric(10,2), placed timestamp)";
const VALUES: &str = "n, n % 99991, 'region ' || n % 5, n % 99989 / 100.0, timestamp '2024-03-01' + n * interval '1 s'";
const DIGEST: &str = "SELECT count(*), sum(hashtext(orders::text)) FROM orders";
/// Half of a transaction's changes are updates, a quarter deletes and a quarter inserts.
const TRANSACTION_ROWS: u64 = 100;
const PROBES: i64 = 1000;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// A first copy, a catch-up and the delay, beside PostgreSQL's logical replication
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 10_000_000)]
    rows: u64,
    #[arg(long, default_value_t = 1_000_000)]
    changes: u64,
}

struct Servers {
    source: Postgres,
    target: Postgres,
}

impl Servers {
    fn in_target(&self, database: &str, sql: &str) -> String {
        self.target.psql(&format!("\\c {database}\n{sql}"))
    }

    fn target_url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.target.port())
    }

    /// Neither contender then pays for the other's dirty pages.
    fn settle(&self) {
        self.source.psql("CHECKPOINT");
        self.target.psql("CHECKPOINT");
    }

    /// The seconds from a statement to the subscription until a query is true there. It is then disabled.
    fn subscription(&self, statement: &str, is_done: &str) -> f64 {
        self.settle();
        let started = Instant::now();
        let wait = format!(
            "DO $$ BEGIN WHILE NOT ({is_done}) LOOP PERFORM pg_sleep(0.02); COMMIT; END LOOP; END $$"
        );
        self.in_target("native", &format!("{statement}; {wait}"));
        let seconds = started.elapsed().as_secs_f64();
        self.in_target("native", "ALTER SUBSCRIPTION native DISABLE");
        seconds
    }

    fn pipeline(&self, noetl: &Noetl) -> Result<f64> {
        self.settle();
        let seconds = measure(noetl.command("noetl", &["run", "playbook.yaml"]))?.seconds;
        let expected = self.source.psql(DIGEST);
        for database in ["native", "noetl"] {
            ensure!(
                self.in_target(database, DIGEST) == expected,
                "`{database}` differs from the source"
            );
        }
        Ok(seconds)
    }

    /// The median and the 99th percentile of the milliseconds from a commit until a query sees it.
    /// The first probe only shows that the stream has started.
    fn delays(&self, database: &str, first_id: i64) -> Result<[f64; 2]> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let mut source = PgConnection::connect(&self.source.url()).await?;
            let mut target = PgConnection::connect(&self.target_url(database)).await?;
            let (mut committed, mut delays) = (Vec::<Instant>::new(), Vec::new());
            while delays.len() <= PROBES as usize {
                let is_due = committed
                    .last()
                    .is_none_or(|at| !delays.is_empty() && at.elapsed() > PROBE_INTERVAL);
                if is_due && committed.len() <= PROBES as usize {
                    let insert = sqlx::query("INSERT INTO orders (id) VALUES ($1)");
                    insert.bind(first_id + committed.len() as i64).execute(&mut source).await?;
                    committed.push(Instant::now());
                }
                let newest: i64 =
                    sqlx::query_scalar("SELECT max(id) FROM orders").fetch_one(&mut target).await?;
                let arrived = (newest + 1 - first_id).max(0) as usize;
                delays.extend(
                    committed[delays.len()..arrived]
                        .iter()
                        .map(|at| at.elapsed().as_secs_f64() * 1e3),
                );
                std::thread::sleep(Duration::from_micros(500));
            }
            delays[1..].sort_by(f64::total_cmp);
            Ok([50, 99].map(|percent| delays[PROBES as usize * percent / 100]))
        })
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let servers = Servers { source: Postgres::start_durable(), target: Postgres::start_durable() };
    let (Servers { source, target }, Options { rows, changes }) = (&servers, options);
    source.psql(&format!(
        "{TABLE}; INSERT INTO orders SELECT {VALUES} FROM generate_series(1, {rows}) n; VACUUM ANALYZE;
         CREATE PUBLICATION native FOR TABLE orders"
    ));
    // By default a subscription may wait 5 s to start a worker.
    target.psql(
        "CREATE DATABASE native; CREATE DATABASE noetl;
         ALTER SYSTEM SET wal_retrieve_retry_interval = 10; SELECT pg_reload_conf()",
    );
    servers.in_target("native", TABLE);
    let mut noetl = Noetl::new();
    noetl
        .set("NOETL_CREDENTIAL_SHOP", source.url())
        .set("NOETL_CREDENTIAL_COPY", servers.target_url("noetl"));
    noetl.cli(&["init", "--from", "shop", "--to", "copy"]);

    println!("| | logical replication | NoETL | ratio |\n|---|--:|--:|--:|");
    let report = |what: &str, theirs: f64, ours: f64| {
        println!("| {what} | {theirs:.1} | {ours:.1} | {:.2} |", ours / theirs);
    };
    let subscribe =
        format!("CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION native", source.url());
    let theirs = servers
        .subscription(&subscribe, "SELECT srsubstate IN ('s', 'r') FROM pg_subscription_rel");
    report(&format!("first copy of {rows} rows, s"), theirs, servers.pipeline(&noetl)?);

    let (transactions, quarter) = (changes / TRANSACTION_ROWS, TRANSACTION_ROWS / 4);
    let scattered = |count: u64| {
        format!("ARRAY(SELECT ceil(random() * {rows})::bigint FROM generate_series(1, {count}))")
    };
    source.psql(&format!(
        "SET synchronous_commit = off; SELECT setseed(0.5); DO $$ BEGIN FOR t IN 0..{transactions} - 1 LOOP
           UPDATE orders SET price = price + 1 WHERE id = ANY ({}); DELETE FROM orders WHERE id = ANY ({});
           INSERT INTO orders SELECT {VALUES} FROM generate_series({rows} + t * {quarter} + 1, {rows} + (t + 1) * {quarter}) n;
           COMMIT; END LOOP; END $$",
        scattered(2 * quarter),
        scattered(quarter)
    ));
    let last_id = rows + transactions * quarter;
    let enable = "ALTER SUBSCRIPTION native ENABLE";
    let theirs = servers.subscription(enable, &format!("SELECT max(id) = {last_id} FROM orders"));
    report(&format!("catching up on {changes} changes, s"), theirs, servers.pipeline(&noetl)?);

    servers.in_target("native", enable);
    let mut first_id = last_id as i64 + 1;
    let theirs = servers.delays("native", first_id)?;
    servers.in_target("native", "ALTER SUBSCRIPTION native DISABLE");
    for interval in [1000, 50] {
        let _run = noetl
            .set("NOETL_BARRIER_INTERVAL_MS", interval)
            .start("noetl", &["run", "playbook.yaml", "--follow"]);
        first_id += PROBES + 1;
        let ours = servers.delays("noetl", first_id)?;
        for (at, name) in ["p50", "p99"].into_iter().enumerate() {
            report(
                &format!("delay at {name} with barriers every {interval} ms, ms"),
                theirs[at],
                ours[at],
            );
        }
    }
    Ok(())
}
