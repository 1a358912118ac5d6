//! Runs one query on one engine, and checks NoETL's result against a batch run.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use noetl_testkit::{Noetl, in_repository, program};
use serde::{Deserialize, Serialize};

use super::input::{EventFiles, NexmarkTable};
use crate::measure::{Measured, measure};

const WATERMARK_SECONDS: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
pub(super) enum Engine {
    Noetl,
    FlinkRocksdb,
    FlinkHeap,
    /// One batch run: the floor
    Duckdb,
    /// NoETL with a checkpoint every 60 seconds
    NoetlRareCheckpoints,
    /// NoETL pinned to one core
    NoetlOneCore,
    /// NoETL on a tenth of the events
    NoetlTenth,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Timing {
    pub(super) seconds: f64,
    pub(super) peak_mb: f64,
    /// The job was stopped at its time limit, so `seconds` is a lower bound.
    pub(super) unfinished: bool,
}

impl From<Measured> for Timing {
    fn from(run: Measured) -> Self {
        Self { seconds: run.seconds, peak_mb: run.peak_mb, unfinished: false }
    }
}

pub(super) struct NexmarkQuery<'a> {
    name: &'a str,
    sql: String,
    /// The tables that the query reads.
    pub(super) tables: Vec<&'a NexmarkTable>,
}

impl<'a> NexmarkQuery<'a> {
    pub(super) fn read(name: &'a str, tables: &'a [NexmarkTable]) -> Result<Self> {
        let sql = fs::read_to_string(bench_file(&format!("queries/{name}.sql")));
        let sql = sql.with_context(|| format!("there is no query `{name}`"))?;
        let is_read = |table: &&NexmarkTable| {
            ["FROM ", "JOIN ", "TUMBLE(", "HOP("]
                .iter()
                .any(|before| sql.contains(&format!("{before}{}", table.name)))
        };
        Ok(Self { name, tables: tables.iter().filter(is_read).collect(), sql })
    }

    /// The query's SQL for Flink or DuckDB: their own version if there is one, else the common one.
    fn sql_for(&self, peer: &str) -> String {
        fs::read_to_string(bench_file(&format!("{peer}/{}.sql", self.name)))
            .unwrap_or_else(|_| self.sql.clone())
    }

    /// Writes the query's playbook beside the input, and leaves it there. With `printed`, the view
    /// stores its rows so that they can be printed; otherwise they go to a blackhole sink.
    fn playbook(&self, input: &EventFiles, printed: bool) -> Result<PathBuf> {
        let mut yaml = String::new();
        for table in &self.tables {
            let (name, schema) =
                (&table.name, table.describe(|name, of| format!("{{{name}: {of}}}")));
            yaml += &format!(
                "- step: {name}\n  kind: source\n  tool: {{kind: file, path: {name}/*.csv}}\n  \
                 schema: [{schema}]\n  append_only: true\n  \
                 watermark: {{column: date_time, delay: {WATERMARK_SECONDS}s}}\n"
            );
        }
        let upstream: Vec<&str> = self.tables.iter().map(|table| &table.name[..]).collect();
        yaml += &format!(
            "- step: result\n  kind: mv\n  upstream: [{}]\n  materialize: {printed}\n  query: |\n    {}\n",
            upstream.join(", "),
            self.sql.trim().replace('\n', "\n    ")
        );
        if !printed {
            yaml +=
                "- step: discard\n  kind: sink\n  upstream: result\n  tool: {kind: blackhole}\n";
        }
        let path =
            input.dir.join(format!("{}{}.yaml", self.name, if printed { "_check" } else { "" }));
        fs::write(&path, yaml)?;
        Ok(path)
    }

    /// Times a whole `noetl run` process, from a new data directory.
    pub(super) fn on_noetl(&self, engine: Engine, input: &EventFiles) -> Result<Timing> {
        let noetl = Noetl::new();
        let mut command = noetl.command("noetl", &["run"]);
        command.arg(self.playbook(input, false)?);
        match engine {
            Engine::NoetlRareCheckpoints => drop(command.env("NOETL_BARRIER_INTERVAL_MS", "60000")),
            Engine::NoetlOneCore => command = on_one_core(&command),
            _ => {}
        }
        Ok(measure(command)?.into())
    }

    /// Times the Flink job alone, in a JVM that has already run it on `warm_up`.
    pub(super) fn on_flink(
        &self,
        backend: &str,
        jars: &Path,
        limit: Duration,
        warm_up: &EventFiles,
        input: &EventFiles,
    ) -> Result<Timing> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("query.sql"), self.sql_for("flink"))?;
        for (file, input) in [("warm-up.sql", warm_up), ("tables.sql", input)] {
            let tables: String =
                self.tables.iter().map(|table| flink_table(table, input)).collect();
            fs::write(dir.path().join(file), tables)?;
        }
        let mut command = Command::new(program("java"));
        command.current_dir(dir.path()).arg(format!("-Djava.io.tmpdir={}", dir.path().display()));
        command.args(["-XX:MaxRAMPercentage=50", "-cp"]).arg(jars.join("*"));
        command.arg(bench_file("flink/Runner.java"));
        command.args([backend, "checkpoints", &limit.as_secs().to_string()]);
        command.args(["query.sql", "warm-up.sql", "tables.sql"]);
        let run = measure(command)?;
        let printed = run.stdout.lines().last().context("Flink printed no time")?;
        let unfinished = printed == "unfinished";
        let time = if unfinished { limit } else { Duration::from_millis(printed.parse()?) };
        Ok(Timing { seconds: time.as_secs_f64(), peak_mb: run.peak_mb, unfinished })
    }

    /// Times a whole DuckDB process, which computes every column of the result and prints none.
    pub(super) fn on_duckdb(&self, input: &EventFiles) -> Result<Timing> {
        let statement = format!("SELECT count(COLUMNS(*)) FROM ({})", self.sql_for("duckdb"));
        Ok(measure(self.duckdb(input, &statement)?)?.into())
    }

    fn duckdb(&self, input: &EventFiles, statements: &str) -> Result<Command> {
        let mut script = fs::read_to_string(bench_file("duckdb/windows.sql"))?;
        for table in &self.tables {
            let columns = table.describe(|name, of| format!("'{name}': '{of}'"));
            script += &format!(
                "CREATE VIEW {} AS SELECT * EXCLUDE (blank) FROM read_csv('{}/*.csv', header = true, \
                 auto_detect = false, columns = {{'blank': 'text', {columns}}});\n",
                table.name,
                input.folder(table).replace('\'', "''")
            );
        }
        let mut command = Command::new(program("duckdb"));
        command.args(["-csv", "-noheader", "-c", &format!("{script}{statements}")]);
        Ok(command)
    }

    /// Fails unless NoETL's rows are DuckDB's, and there are some. Returns how many.
    pub(super) fn check(&self, input: &EventFiles) -> Result<u64> {
        let mut noetl = Noetl::new();
        // Many barriers, so that windows close and results are retracted on a small input too.
        noetl.set("NOETL_BARRIER_INTERVAL_MS", 20);
        let mut command = noetl.command("noetl", &["run", "--print", "result", "--format", "csv"]);
        command.arg(self.playbook(input, true)?);
        noetl.write("streamed.csv", measure(command)?.stdout);

        // Leave out the columns that depend on how ties are broken, and round DuckDB's float
        // averages.
        let compared = match self.name {
            "q4" => "category, round(average, 2)",
            "q9" => "* EXCLUDE (bidder, bid_extra)",
            "q17" => "* REPLACE (avg_price::real AS avg_price)",
            "q18" => "auction, bidder, date_time",
            "q19" => "auction, price, place",
            _ => "*",
        };
        let statements = format!(
            "CREATE TABLE batch AS {};
             CREATE TABLE streamed AS FROM batch LIMIT 0;
             COPY streamed FROM 'streamed.csv' (HEADER, AUTO_DETECT false, ALLOW_QUOTED_NULLS false);
             WITH b AS (SELECT {compared} FROM batch), s AS (SELECT {compared} FROM streamed)
             SELECT (SELECT count(*) FROM b),
                    (SELECT count(*) FROM (FROM b EXCEPT ALL FROM s)),
                    (SELECT count(*) FROM (FROM s EXCEPT ALL FROM b))",
            self.sql_for("duckdb")
        );
        let mut command = self.duckdb(input, &statements)?;
        command.current_dir(noetl.dir());
        let counts = measure(command)?.stdout;
        let counts: Vec<u64> =
            counts.trim().split(',').map(str::parse).collect::<Result<_, _>>()?;
        let [rows, missing, extra] = counts[..].try_into()?;
        ensure!(rows > 0, "the batch run has no rows to compare");
        ensure!(
            missing + extra == 0,
            "of {rows} rows, {missing} are missing and {extra} are extra"
        );
        Ok(rows)
    }
}

pub(super) fn bench_file(name: &str) -> PathBuf {
    in_repository("bench/nexmark").join(name)
}

fn flink_table(table: &NexmarkTable, input: &EventFiles) -> String {
    let columns = table.describe(|name, of| match of {
        "text" => format!("`{name}` STRING"),
        "timestamp" => format!("`{name}` TIMESTAMP(3)"),
        _ => format!("`{name}` {of}"),
    });
    format!(
        "CREATE TABLE {} (blank STRING, {columns}, WATERMARK FOR date_time AS date_time - INTERVAL \
         '{WATERMARK_SECONDS}' SECOND) WITH ('connector' = 'filesystem', 'path' = '{}', \
         'format' = 'csv', 'csv.allow-comments' = 'true');\n",
        table.name,
        input.folder(table).replace('\'', "''")
    )
}

fn on_one_core(command: &Command) -> Command {
    let mut pinned = Command::new(program("taskset"));
    pinned.args(["--cpu-list", "0"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => pinned.env(name, value),
            None => pinned.env_remove(name),
        };
    }
    pinned.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
    pinned
}
