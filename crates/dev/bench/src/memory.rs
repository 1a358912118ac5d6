//! Peak memory with state several times the memory limit.
//!
//! A keyed table is loaded in random order, and a tenth of the input then replaces rows at random,
//! so old state is read back. A view with a group for every eight rows is kept as it goes.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{BufWriter, Write},
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::Args;
use noetl_testkit::Noetl;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::measure::{MB, files_and_mb, measure};

const ROWS_PER_GROUP: u32 = 8;
const PLAYBOOK: &str = "
- {step: file, kind: source, tool: {kind: file, path: rows.csv}}
- {step: items, kind: table, upstream: file, primary_key: [id]}
- step: baskets
  kind: mv
  upstream: items
  query: SELECT basket, count(*) AS items, sum(amount) AS amount FROM items GROUP BY basket
- step: total
  kind: mv
  upstream: baskets
  query: SELECT count(*) AS baskets, sum(items) AS items, sum(amount) AS amount FROM baskets
";

/// Peak memory with state several times the limit
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 256)]
    limit_mb: u32,
    /// The live state, as a multiple of the limit
    #[arg(long, default_value_t = 10.0)]
    times: f64,
    /// The text in each row
    #[arg(long, default_value = "1024")]
    row_bytes: NonZeroUsize,
    /// Leave the input and the playbook in this folder, for profiling
    #[arg(long)]
    keep: Option<PathBuf>,
}

pub(crate) fn run(Options { limit_mb, times, row_bytes, keep }: Options) -> Result<()> {
    let mut noetl = Noetl::new();
    noetl.set("NOETL_MEMORY_LIMIT_MB", limit_mb);
    let dir = &std::path::absolute(keep.as_deref().unwrap_or(noetl.dir()))?;
    fs::create_dir_all(dir)?;
    let live_mb = f64::from(limit_mb) * times;
    let keys = (live_mb * MB) as usize / row_bytes;
    let expected = write_rows(&dir.join("rows.csv"), keys.try_into()?, row_bytes.get())?;
    fs::write(dir.join("memory.yaml"), PLAYBOOK)?;

    let mut command = noetl.command("noetl", &["run", "--print", "total", "--format", "csv"]);
    command.arg(dir.join("memory.yaml"));
    let run = measure(command)?;
    ensure!(run.stdout.lines().nth(1) == Some(&expected), "not {expected}: {}", run.stdout);

    let (seconds, peak_mb) = (run.seconds, run.peak_mb);
    let (stored_mb, ratio) =
        (files_and_mb(&noetl.dir().join(".noetl/objects")).1, peak_mb / f64::from(limit_mb));
    println!("| limit MB | keys | live MB | stored MB | seconds | peak MB | × limit |");
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    println!(
        "| {limit_mb} | {keys} | {live_mb:.0} | {stored_mb:.0} | {seconds:.1} | {peak_mb:.0} | \
         {ratio:.2} |"
    );
    Ok(())
}

/// Writes the input, and returns the row that the `total` view must end with.
fn write_rows(path: &Path, keys: u32, row_bytes: usize) -> Result<String> {
    let mut random = StdRng::seed_from_u64(1);
    let mut ids: Vec<_> = (0..keys).collect();
    ids.shuffle(&mut random);
    ids.extend_from_within(..ids.len() / 10);
    ids[keys as usize..].iter_mut().for_each(|id| *id = random.random_range(0..keys));

    let mut payload = vec![0_u8; row_bytes];
    let mut latest = vec![(0, 0); keys as usize];
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "id,basket,amount,payload")?;
    for id in ids {
        let basket = random.random_range(0..keys.div_ceil(ROWS_PER_GROUP));
        let amount = random.random_range(0..1000_u32);
        latest[id as usize] = (basket, amount);
        write!(file, "{id},{basket},{amount},")?;
        // Random letters, which block compression cannot shorten.
        random.fill(&mut payload[..]);
        payload.iter_mut().for_each(|byte| *byte = b'a' + *byte % 26);
        file.write_all(&payload)?;
        writeln!(file)?;
    }
    file.flush()?;
    let baskets = latest.iter().map(|row| row.0).collect::<HashSet<_>>().len();
    let amount: u64 = latest.iter().map(|row| u64::from(row.1)).sum();
    Ok(format!("{baskets},{keys},{amount}"))
}
