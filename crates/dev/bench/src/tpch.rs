//! TPC-H on stored tables: each query ad hoc and as a new view, against DuckDB on its own tables.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use noetl_testkit::{Noetl, program, tpch};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, ValueRef};

use crate::measure::{cpu_seconds, measure, median};

/// The specification's values for validation. Q11's last is for scale 0.5.
const PARAMETERS: [&[&str]; 22] = [
    &["90"],
    &["15", "BRASS", "EUROPE"],
    &["BUILDING", "1995-03-15"],
    &["1993-07-01"],
    &["ASIA", "1994-01-01"],
    &["1994-01-01", "0.06", "24"],
    &["FRANCE", "GERMANY"],
    &["BRAZIL", "AMERICA", "ECONOMY ANODIZED STEEL"],
    &["green"],
    &["1993-10-01"],
    &["GERMANY", "0.0002"],
    &["MAIL", "SHIP", "1994-01-01"],
    &["special", "requests"],
    &["1995-09-01"],
    &["1996-01-01"],
    &["Brand#45", "MEDIUM POLISHED", "49", "14", "23", "45", "19", "3", "36", "9"],
    &["Brand#23", "MED BOX"],
    &["300"],
    &["Brand#12", "Brand#23", "Brand#34", "1", "10", "20"],
    &["forest", "1994-01-01", "CANADA"],
    &["SAUDI ARABIA"],
    &["13", "31", "23", "29", "30", "18", "17"],
];
const RUNS: usize = 3;
/// Longer than the compactor waits before it merges a table that has stopped changing.
const QUIET: Duration = Duration::from_secs(3);

/// The 22 TPC-H queries on keyed tables, ad hoc and as views, against DuckDB
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 0.5)]
    scale: f64,
    /// The queries to run, by number [default: all]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u8).range(1..=22))]
    queries: Vec<u8>,
    /// Leave the views out
    #[arg(long)]
    ad_hoc_only: bool,
}

#[tokio::main]
pub(crate) async fn run(options: &Options) -> Result<()> {
    let noetl = Noetl::new();
    let server = noetl.serve();
    load(noetl.dir(), &server.url(), options.scale)?;
    let mut sql = PgConnection::connect(&server.url()).await?;
    let process = server.processes[0].id();

    println!(
        "{:<5} {:>9} {:>9} {:>6} {:>9} {:>6}",
        "query", "DuckDB s", "ad hoc s", "ratio", "view s", "ratio"
    );
    let (mut ad_hoc_ratios, mut view_ratios) = (Vec::new(), Vec::new());
    for number in (1..=22).filter(|n| options.queries.is_empty() || options.queries.contains(n)) {
        let query = tpch::query(number.into(), PARAMETERS[usize::from(number) - 1]);
        until_idle(process)?;
        let (theirs, expected) = in_duckdb(noetl.dir(), &query)?;
        let mut checked = async |statements: &str| {
            let (seconds, rows) = timed(&mut sql, statements).await?;
            ensure!(rows == expected, "q{number} differs from DuckDB's result");
            Ok(seconds)
        };
        let mut times = Vec::new();
        for _ in 0..RUNS {
            times.push(checked(&query).await?);
        }
        let ad_hoc = median(times);
        ad_hoc_ratios.push(ad_hoc / theirs);
        print!("q{number:<4} {theirs:>9.3} {ad_hoc:>9.3} {:>6.1}", ad_hoc / theirs);
        if !options.ad_hoc_only {
            let view =
                checked(&format!("CREATE MATERIALIZED VIEW v AS {query}; SELECT * FROM v")).await?;
            timed(&mut sql, "DROP MATERIALIZED VIEW v").await?;
            view_ratios.push(view / theirs);
            print!(" {view:>9.3} {:>6.1}", view / theirs);
        }
        println!();
    }
    for (what, ratios) in [("ad hoc", ad_hoc_ratios), ("as views", view_ratios)] {
        if !ratios.is_empty() {
            let logarithm =
                ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64;
            println!("geometric mean, {what}: {:.1} times DuckDB's", logarithm.exp());
        }
    }
    Ok(())
}

fn duckdb(dir: &Path, script: &[&str]) -> Result<String> {
    let mut command = Command::new(program("duckdb"));
    command.current_dir(dir).args(["-list", "-noheader", "tpch.duckdb"]).args(script);
    Ok(measure(command)?.stdout)
}

fn load(dir: &Path, url: &str, scale: f64) -> Result<()> {
    let psql = |statement: &str| {
        let mut command = Command::new(program("psql"));
        command.current_dir(dir).args(["-X", url, "-c", statement]);
        measure(command)
    };
    let schema: String = tpch::schema().collect();
    psql(&schema)?;
    duckdb(dir, &[&schema])?;
    for (table, mut lines) in tpch::tables(scale) {
        let mut file = BufWriter::new(File::create(dir.join("rows"))?);
        lines.try_for_each(|line| file.write_all(line.as_bytes()))?;
        file.flush()?;
        duckdb(dir, &[&format!("COPY {table} FROM 'rows' (DELIMITER '|', HEADER false)")])?;
        psql(&format!("\\copy {table} FROM 'rows' (DELIMITER '|')"))?;
    }
    sleep(QUIET);
    Ok(std::fs::remove_file(dir.join("rows"))?)
}

/// Waits out merges, which would slow both engines down.
fn until_idle(process: u32) -> Result<()> {
    const WINDOW: Duration = Duration::from_millis(300);
    loop {
        let before = cpu_seconds(process)?;
        sleep(WINDOW);
        if cpu_seconds(process)? - before < WINDOW.as_secs_f64() / 20.0 {
            return Ok(());
        }
    }
}

/// The median time after a run that warms its cache, and the result.
fn in_duckdb(dir: &Path, query: &str) -> Result<(f64, Vec<String>)> {
    std::fs::write(
        dir.join("timed.sql"),
        format!(".timer on\n{}", format!("{query};\n").repeat(RUNS + 1)),
    )?;
    let report = duckdb(dir, &[".read timed.sql"])?;
    let times = report.lines().filter_map(|line| line.strip_prefix("Run Time (s): real ")).skip(1);
    let times = times.map(|line| line.split(' ').next().unwrap_or_default().parse());
    let times: Vec<f64> = times.collect::<Result<_, _>>().context("DuckDB's timer")?;
    ensure!(times.len() == RUNS, "DuckDB timed {} runs", times.len());
    let rows = report.lines().take_while(|line| !line.starts_with("Run Time"));
    Ok((median(times), comparable(rows.map(|line| line.split('|').collect()))))
}

async fn timed(sql: &mut PgConnection, statements: &str) -> Result<(f64, Vec<String>)> {
    let started = Instant::now();
    let rows = sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(sql).await?;
    let seconds = started.elapsed().as_secs_f64();
    let rows = rows.iter().map(|row| {
        let values = (0..row.len()).filter_map(|column| row.try_get_raw(column).ok());
        values.map(|v| if v.is_null() { "NULL" } else { v.as_str().unwrap_or_default() }).collect()
    });
    Ok((seconds, comparable(rows)))
}

/// Sorted, with numbers to ten digits, since DuckDB divides in floating point.
fn comparable<'a>(rows: impl Iterator<Item = Vec<&'a str>>) -> Vec<String> {
    let value = |text: &str| text.parse::<f64>().map_or(text.to_owned(), |n| format!("{n:.9e}"));
    let mut rows: Vec<_> =
        rows.map(|row| row.into_iter().map(value).collect::<Vec<_>>().join("|")).collect();
    rows.sort();
    rows
}
