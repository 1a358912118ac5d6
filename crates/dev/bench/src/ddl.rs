//! What one more view costs as a pipeline grows.

use std::time::Instant;

use anyhow::{Result, ensure};
use noetl_testkit::Noetl;

use crate::{
    measure::{self, cpu_seconds},
    session::Session,
};

/// The cost of `CREATE MATERIALIZED VIEW`, and of a write, beside more and more views
#[derive(clap::Args)]
pub(crate) struct Options {
    /// The views whose cost is reported, in rising order
    #[arg(long, value_delimiter = ',', default_value = "30,100,300")]
    views: Vec<u32>,
    /// Rows in the table that the views read
    #[arg(long, default_value_t = 100)]
    rows: u32,
    /// How often each reported view is made; the median is reported
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

/// Milliseconds: as the client waits, and of the server's CPU.
type Cost = [f64; 2];

impl Session {
    async fn cost(&mut self, sql: &str) -> Result<Cost> {
        let (cpu, started) = (cpu_seconds(self.process())?, Instant::now());
        self.run(sql).await?;
        Ok([started.elapsed().as_secs_f64(), cpu_seconds(self.process())? - cpu].map(|s| s * 1e3))
    }

    async fn create_view(&mut self, number: u32) -> Result<Cost> {
        self.cost(&format!(
            "CREATE MATERIALIZED VIEW v{number} AS SELECT customer, count(*), sum(amount) \
             FROM orders WHERE amount <> {number} GROUP BY customer"
        ))
        .await
    }
}

fn median(costs: &[Cost]) -> Cost {
    [0, 1].map(|kind| measure::median(costs.iter().map(|cost| cost[kind]).collect()))
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(options: &Options) -> Result<()> {
    ensure!(options.views.is_sorted_by(|a, b| a < b), "--views must rise");
    let mut session = Session::start(Noetl::new()).await?;
    let tables = format!(
        "CREATE TABLE orders (id int PRIMARY KEY, customer int, amount bigint);
         CREATE TABLE other (id int);
         INSERT INTO orders SELECT n, n % 10, n FROM generate_series(1, {}) AS numbers(n)",
        options.rows
    );
    session.run(&tables).await?;

    println!("making the nth view, with its ratio to the first row; a write that no view reads");
    println!("    n  view ms  ratio  view CPU ms  ratio  write ms  write CPU ms");
    let (mut made, mut first) = (0, None);
    for &nth in &options.views {
        while made + 1 < nth {
            made += 1;
            session.create_view(made).await?;
        }
        let (mut views, mut writes) = (Vec::new(), Vec::new());
        for _ in 0..options.runs {
            views.push(session.create_view(nth).await?);
            writes.push(session.cost("INSERT INTO other VALUES (1)").await?);
            session.run(&format!("DROP MATERIALIZED VIEW v{nth}")).await?;
            // A write waits for the new plan, so that the next view does not.
            session.run("INSERT INTO other VALUES (1)").await?;
        }
        let ([time, cpu], [write_time, write_cpu]) = (median(&views), median(&writes));
        let [first_time, first_cpu] = *first.get_or_insert([time, cpu]);
        let (ratio, cpu_ratio) = (time / first_time, cpu / first_cpu);
        println!(
            "{nth:>5} {time:>8.1} {ratio:>6.2} {cpu:>12.1} {cpu_ratio:>6.2} {write_time:>9.1} \
             {write_cpu:>13.1}"
        );
    }
    Ok(())
}
