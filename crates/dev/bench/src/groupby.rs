//! A CSV file into a grouped view, beside DuckDB running the same query once.
//!
//! Each time is that of a whole process, from a new data directory to the printed result, with the
//! default settings and so with checkpoints. Every result must equal DuckDB's.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::Noetl;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::measure::{Measured, measure};

const QUERY: &str = "SELECT customer, count(*) AS orders, sum(quantity) AS items, \
                     max(price) AS top_price FROM orders GROUP BY customer";
const ON_SOURCE: &str = "
- {step: orders, kind: source, tool: {kind: file, path: orders.csv}}";
const THROUGH_TABLE: &str = "
- {step: file, kind: source, tool: {kind: file, path: orders.csv}}
- {step: orders, kind: table, upstream: file, primary_key: [id]}";
const REGIONS: [&str; 5] = ["north", "south", "east", "west", "overseas"];

/// CSV rows into a grouped view, on the source and through a keyed table, beside DuckDB
#[derive(Args)]
pub(crate) struct Options {
    /// The sizes to measure
    #[arg(long, value_delimiter = ',', default_value = "1000000,2000000,5000000,10000000")]
    rows: Vec<u32>,
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    groups: u32,
    /// Runs of each program, of which the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Write the primary keys in random order instead of ascending
    #[arg(long)]
    shuffled: bool,
    /// Leave the input and the playbooks in this folder, for profiling
    #[arg(long)]
    keep: Option<PathBuf>,
}

pub(crate) fn run(options: Options) -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let dir = options.keep.as_deref().unwrap_or(temporary.path());
    fs::create_dir_all(dir)?;
    let view = format!("- {{step: totals, kind: mv, upstream: orders, query: \"{QUERY}\"}}");
    fs::write(dir.join("source.yaml"), format!("{ON_SOURCE}\n{view}\n"))?;
    fs::write(dir.join("table.yaml"), format!("{THROUGH_TABLE}\n{view}\n"))?;

    println!("| rows | program | seconds | × DuckDB | CPU ns a row | peak MB |");
    println!("|--:|---|--:|--:|--:|--:|");
    for &rows in &options.rows {
        write_orders(&dir.join("orders.csv"), rows, &options)?;
        // The programs take turns, so that a noisy moment does not fall on one of them alone.
        let mut runs = [const { Vec::new() }; 3];
        for _ in 0..options.runs {
            runs[0].push(duckdb(dir)?);
            runs[1].push(noetl(dir, "source.yaml")?);
            runs[2].push(noetl(dir, "table.yaml")?);
        }
        let expected = result(&runs[0][0])?;
        for run in runs.iter().flatten() {
            ensure!(result(run)? == expected, "a result differs from DuckDB's");
        }
        let medians = runs.map(|mut runs| {
            runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            runs.swap_remove(runs.len() / 2)
        });
        for (name, run) in ["DuckDB", "view on the source", "through a table"].iter().zip(&medians)
        {
            let Measured { seconds, peak_mb, .. } = run;
            let (ratio, cpu) =
                (seconds / medians[0].seconds, run.cpu_seconds * 1e9 / f64::from(rows));
            println!("| {rows} | {name} | {seconds:.2} | {ratio:.2} | {cpu:.0} | {peak_mb:.0} |");
        }
    }
    Ok(())
}

fn write_orders(path: &Path, rows: u32, options: &Options) -> Result<()> {
    let mut random = StdRng::seed_from_u64(1);
    let mut ids: Vec<_> = (1..=rows).collect();
    if options.shuffled {
        ids.shuffle(&mut random);
    }
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "id,customer,region,quantity,price")?;
    for id in ids {
        let customer = random.random_range(0..options.groups);
        let region = REGIONS[random.random_range(0..REGIONS.len())];
        let (quantity, cents) = (random.random_range(1..100), random.random_range(0..100_000));
        writeln!(file, "{id},{customer},{region},{quantity},{}.{:02}", cents / 100, cents % 100)?;
    }
    // Sync now, or the first checkpoint's sync would be timed with this file's write-back.
    Ok(file.into_inner()?.sync_all()?)
}

fn duckdb(dir: &Path) -> Result<Measured> {
    let mut command = Command::new(noetl_testkit::program("duckdb"));
    let query = QUERY.replace("FROM orders", "FROM read_csv('orders.csv')");
    command.current_dir(dir).args(["-csv", "-c", &query]);
    measure(command)
}

fn noetl(dir: &Path, playbook: &str) -> Result<Measured> {
    let (noetl, playbook) = (Noetl::new(), std::path::absolute(dir.join(playbook))?);
    let mut command = noetl.command("noetl", &["run", "--print", "totals", "--format", "csv"]);
    command.arg(playbook);
    measure(command)
}

/// The printed rows as numbers, in order.
fn result(run: &Measured) -> Result<Vec<Vec<f64>>> {
    let rows = run.stdout.lines().skip(1).map(|line| line.split(',').map(str::parse).collect());
    let mut rows: Vec<Vec<f64>> = rows.collect::<Result<_, _>>()?;
    rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
    Ok(rows)
}
