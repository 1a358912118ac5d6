//! NoETL and PostgreSQL with the same table, under pgbench.

use std::process::Command;

use anyhow::{Context, Result};
use noetl_testkit::{Noetl, Postgres, Server, program};

use crate::measure::{measure, median};

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 1_000_000)]
    pub(crate) rows: u32,
    /// The length of each run
    #[arg(long, default_value_t = 2)]
    seconds: u32,
    /// Runs of each kind; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

/// Both have `accounts (id, name, balance)`, with ids from 1.
pub(crate) struct Servers<'a> {
    options: &'a Options,
    server: Server,
    noetl: Noetl,
    postgres: Postgres,
}

impl<'a> Servers<'a> {
    pub(crate) fn start(options: &'a Options) -> Result<Self> {
        let (noetl, postgres) = (Noetl::new(), Postgres::start_durable());
        let servers = Self { options, server: noetl.serve(), noetl, postgres };
        servers.both(&format!(
            "CREATE TABLE accounts (id int PRIMARY KEY, name text, balance bigint);
             INSERT INTO accounts SELECT n, 'account ' || n, n % 1000
             FROM generate_series(1, {}) AS numbers(n)",
            options.rows
        ))?;
        servers.postgres.psql("VACUUM ANALYZE accounts");
        Ok(servers)
    }

    pub(crate) fn both(&self, statements: &str) -> Result<()> {
        self.urls().iter().try_for_each(|url| {
            let mut psql = Command::new(program("psql"));
            psql.args(["-X", url, "-c", statements]);
            measure(psql).map(drop)
        })
    }

    fn urls(&self) -> [String; 2] {
        [self.server.url(), self.postgres.url()]
    }

    /// How often NoETL and PostgreSQL each run a script in a second. They take turns, after one
    /// run each to warm up.
    pub(crate) fn rates(&self, script: &str, protocol: &str, clients: u32) -> Result<[f64; 2]> {
        let script = self.noetl.write("script.sql", format!("{script}\n"));
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..=self.options.runs {
            for (rates, url) in rates.iter_mut().zip(self.urls()) {
                let mut pgbench = Command::new(program("pgbench"));
                pgbench.args(["-n", "-M", protocol, "-c", &clients.to_string()]);
                pgbench.args(["-T", &self.options.seconds.to_string(), "-f"]).arg(&script).arg(url);
                let report = measure(pgbench)?.stdout;
                let rate = report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next());
                rates.push(rate.context("pgbench reported no rate")?.parse()?);
            }
        }
        Ok(rates.map(|mut rates| median(rates.split_off(1))))
    }
}
