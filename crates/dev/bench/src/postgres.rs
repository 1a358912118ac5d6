//! A PostgreSQL sink's first load, beside `COPY` of the same CSV file into an equal table.
//!
//! NoETL's time is that of the whole process, which also parses the file and checkpoints it as a
//! keyed table. Both targets must end with the same rows.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::{Noetl, Postgres};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::measure::measure;

const COLUMNS: &str =
    "id bigint PRIMARY KEY, customer int, region text, price numeric(10,2), placed timestamp";
const PLAYBOOK: &str = "
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- step: orders
  kind: table
  upstream: file
  primary_key: [id]
  schema: [{id: bigint}, {customer: int}, {region: text}, {price: 'numeric(10,2)'}, {placed: timestamp}]
- {step: out, kind: sink, upstream: orders, delivery: exactly_once, tool: {kind: postgres, table: sunk}}";

/// A PostgreSQL sink's first load, beside COPY
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 2_000_000)]
    rows: u32,
    /// Runs of each, of which the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let postgres = Postgres::start();
    let (mut copies, mut sinks) = (Vec::new(), Vec::new());
    for _ in 0..options.runs {
        let mut noetl = Noetl::new();
        noetl.set("NOETL_CREDENTIAL_POSTGRES", postgres.url()).write("load.yaml", PLAYBOOK);
        let file = noetl.dir().join("orders.csv");
        write_orders(&file, options.rows)?;
        let create = |table| {
            postgres.psql(&format!(
                "DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({COLUMNS}); CHECKPOINT"
            ))
        };

        create("copied");
        let started = Instant::now();
        postgres.psql(&format!("\\copy copied FROM '{}' CSV HEADER", file.display()));
        copies.push(started.elapsed().as_secs_f64());
        create("sunk");
        sinks.push(measure(noetl.command("noetl", &["run", "load.yaml"]))?.seconds);

        let digest = |table| {
            postgres.psql(&format!("SELECT count(*), sum(hashtext(t::text)) FROM {table} t"))
        };
        ensure!(digest("copied") == digest("sunk"), "the sink's rows differ from COPY's");
    }
    let [copy, sink] = [copies, sinks].map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    });
    println!("| rows | COPY, seconds | `noetl run`, seconds | × COPY |\n|--:|--:|--:|--:|");
    println!("| {} | {copy:.2} | {sink:.2} | {:.2} |", options.rows, sink / copy);
    Ok(())
}

fn write_orders(path: &Path, rows: u32) -> Result<()> {
    let (mut random, mut file) = (StdRng::seed_from_u64(1), BufWriter::new(File::create(path)?));
    writeln!(file, "id,customer,region,price,placed")?;
    for id in 1..=rows {
        let [customer, region, cents, day] =
            [100_000, 5, 100_000, 28].map(|n| random.random_range(0..n));
        let price = format_args!("{}.{:02}", cents / 100, cents % 100);
        writeln!(file, "{id},{customer},region {region},{price},2024-03-{:02} 12:00:00", day + 1)?;
    }
    Ok(file.flush()?)
}
