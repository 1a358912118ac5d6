//! A primary-key lookup over the wire, against PostgreSQL's. pgbench asks both, one query at a time.

use std::process::Command;

use anyhow::{Context, Result};
use noetl_testkit::{Noetl, Postgres, program};

use crate::measure::measure;

/// Primary-key lookups over the Postgres protocol, against PostgreSQL
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 1_000_000)]
    rows: u32,
    /// The length of each run
    #[arg(long, default_value_t = 2)]
    seconds: u32,
    /// Runs of each kind; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (noetl, postgres) = (Noetl::new(), Postgres::start());
    let server = noetl.serve();
    let urls = [server.url(), postgres.url()];
    let rows = options.rows;
    for url in &urls {
        let mut psql = Command::new(program("psql"));
        psql.args(["-X", url, "-c"]).arg(format!(
            "CREATE TABLE accounts (id int PRIMARY KEY, name text, balance bigint);
             INSERT INTO accounts SELECT n, 'account ' || n, n % 1000
             FROM generate_series(1, {rows}) AS numbers(n)"
        ));
        measure(psql)?;
    }
    postgres.psql("VACUUM ANALYZE accounts");
    let script =
        format!("\\set id random(1, {rows})\nSELECT name, balance FROM accounts WHERE id = :id;\n");
    let script = noetl.write("lookup.sql", script);
    let micros = |url: &str, protocol: &str| {
        let mut pgbench = Command::new(program("pgbench"));
        pgbench.args(["-n", "-M", protocol, "-T", &options.seconds.to_string(), "-f"]);
        pgbench.arg(&script).arg(url);
        let report = measure(pgbench)?.stdout;
        let rate = report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next());
        anyhow::Ok(1e6 / rate.context("pgbench reported no rate")?.parse::<f64>()?)
    };

    // Warm both servers up.
    urls.iter().try_for_each(|url| micros(url, "prepared").map(drop))?;
    println!("{rows} rows, one connection, mean time of a lookup");
    println!("{:<10} {:>10} {:>14} {:>6}", "protocol", "NoETL µs", "PostgreSQL µs", "ratio");
    for protocol in ["simple", "extended", "prepared"] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..options.runs {
            for (times, url) in times.iter_mut().zip(&urls) {
                times.push(micros(url, protocol)?);
            }
        }
        let [ours, theirs] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        println!("{protocol:<10} {ours:>10.1} {theirs:>14.1} {:>6.2}", ours / theirs);
    }
    Ok(())
}
