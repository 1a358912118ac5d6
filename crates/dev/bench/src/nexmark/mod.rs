//! Nexmark on NoETL, Apache Flink and DuckDB, over the same CSV files and cores.
//!
//! The queries are in `bench/nexmark`. Each runs on NoETL as an ordinary playbook, which is left
//! beside the input: sources with a watermark, a view that stores no rows, and a blackhole sink.

mod engines;
mod input;
mod report;

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::{
    engines::{Engine, NexmarkQuery, Timing, bench_file},
    input::{EventFiles, NexmarkTable},
    report::Report,
};

const QUERIES: &str = "q0,q1,q2,q3,q4,q5,q7,q8,q9,q14,q15,q16,q17,q18,q19,q20,q21,q22";

const SHORT_RUN_SECONDS: f64 = 4.0;

/// Nexmark, beside Apache Flink and DuckDB
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1000..))]
    events: u64,
    #[arg(long, value_delimiter = ',', default_value = QUERIES)]
    queries: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "noetl,flink-rocksdb,flink-heap,duckdb")]
    engines: Vec<Engine>,
    /// The size of the input that results are checked on and that Flink warms up on
    #[arg(long, default_value_t = 300_000, value_parser = clap::value_parser!(u64).range(1000..))]
    small_events: u64,
    /// Time NoETL without checking its results first
    #[arg(long)]
    no_check: bool,
    /// Take Flink's and DuckDB's times from earlier runs of this size, where there are any
    #[arg(long)]
    reuse: bool,
    /// Keeps the input, the playbooks, the times and the chart
    #[arg(long, default_value_os_t = std::env::temp_dir().join("noetl-nexmark"))]
    dir: PathBuf,
    /// Stop a Flink job after this long. Its speed is then shown as an upper bound
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    flink_limit: Duration,
    /// Flink's jars. By default, those of apache-flink-libraries in the development environment
    #[arg(long)]
    flink_jars: Option<PathBuf>,
}

/// By query, then engine.
type Timings = BTreeMap<String, BTreeMap<Engine, Timing>>;

pub(crate) fn run(options: &Options) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get() as u64;
    let tables = NexmarkTable::parse_all(&fs::read_to_string(bench_file("schema.sql"))?)?;
    let root = std::path::absolute(&options.dir)?;
    // Flink reads a CSV file on one thread, so there is one for each core.
    let generate = |events| EventFiles::generate(&root, &tables, events, cores);
    let (input, small) = (generate(options.events)?, generate(options.small_events)?);
    let saved_path = input.dir.join("times.json");
    let mut saved: Timings =
        fs::read(&saved_path).map_or(Ok(Timings::new()), |json| serde_json::from_slice(&json))?;

    let mut report = Report { events: input.events, cores, queries: Vec::new() };
    let mut failures = 0;
    for name in &options.queries {
        let query = NexmarkQuery::read(name, &tables)?;
        let mut timings = BTreeMap::new();
        for &engine in &options.engines {
            let is_peer =
                matches!(engine, Engine::FlinkRocksdb | Engine::FlinkHeap | Engine::Duckdb);
            let earlier = saved.get(name).and_then(|timings| timings.get(&engine));
            let time = || {
                if let Some(timing) = earlier.filter(|_| options.reuse && is_peer) {
                    return Ok(*timing);
                }
                if engine == Engine::Noetl && !options.no_check {
                    let rows = query.check(&small).context("the check against a batch run")?;
                    eprintln!("{name}: {rows} rows agree with the batch run");
                }
                input.warm(&query.tables)?;
                let flink = |backend| {
                    query.on_flink(
                        backend,
                        &flink_jars(options)?,
                        options.flink_limit,
                        &small,
                        &input,
                    )
                };
                median_if_short(|| match engine {
                    Engine::FlinkRocksdb => flink("rocksdb"),
                    Engine::FlinkHeap => flink("hashmap"),
                    Engine::Duckdb => query.on_duckdb(&input),
                    Engine::NoetlTenth => query.on_noetl(engine, &generate(options.events / 10)?),
                    _ => query.on_noetl(engine, &input),
                })
            };
            match time() {
                Ok(timing) => {
                    eprintln!(
                        "{name}: {}: {:.2} s, {:.0} MB",
                        engine.label(),
                        timing.seconds,
                        timing.peak_mb
                    );
                    timings.insert(engine, timing);
                    saved.entry(name.clone()).or_default().insert(engine, timing);
                    fs::write(&saved_path, serde_json::to_vec_pretty(&saved)?)?;
                }
                Err(error) => {
                    eprintln!("{name}: {} failed: {error:#}", engine.label());
                    failures += 1;
                }
            }
        }
        report.queries.push((name.clone(), timings));
    }

    print!("{}", report.tables(&options.engines));
    let chart = root.join("nexmark.svg");
    fs::write(&chart, report.chart(&options.engines))?;
    eprintln!("the chart is {}", chart.display());
    ensure!(failures == 0, "{failures} runs failed");
    Ok(())
}

/// Times one run, or takes the median of three if it is short enough for noise to matter.
fn median_if_short(run: impl Fn() -> Result<Timing>) -> Result<Timing> {
    let first = run()?;
    if first.seconds >= SHORT_RUN_SECONDS {
        return Ok(first);
    }
    let mut runs = [first, run()?, run()?];
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(runs[1])
}

fn flink_jars(options: &Options) -> Result<PathBuf> {
    if let Some(jars) = &options.flink_jars {
        return Ok(std::path::absolute(jars)?);
    }
    let home = std::env::var("NOETL_DEV_HOME").context("give --flink-jars, or use `just bench`")?;
    let mut found = glob::glob(&format!("{home}/venv/lib/*/site-packages/pyflink/lib"))?.flatten();
    let install = format!("run `{home}/venv/bin/pip install --no-deps apache-flink-libraries`");
    found.next().context(install)
}
