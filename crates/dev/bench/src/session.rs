//! A server of its own, with one SQL connection to it.

use anyhow::{Context, Result, ensure};
use noetl_testkit::{Noetl, Server};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, postgres::PgRow};

/// A load is split into statements of about this size, so that each fits the smallest memory limit.
const LOAD_BYTES: u64 = 8 << 20;

pub(crate) struct Session {
    connection: PgConnection,
    pub(crate) server: Server,
    noetl: Noetl,
}

impl Session {
    pub(crate) async fn start(noetl: Noetl) -> Result<Self> {
        let server = noetl.serve();
        Ok(Self { connection: PgConnection::connect(&server.url()).await?, server, noetl })
    }

    pub(crate) fn process(&self) -> u32 {
        self.server.processes[0].id()
    }

    /// Runs a playbook named `p`.
    pub(crate) fn submit(&self, playbook: &str) {
        self.noetl.write("p.yaml", playbook);
        self.noetl.cli(&["run", "p.yaml", "--server", &self.server.address]);
    }

    /// Returns the rows, as `a|b; c|d`.
    pub(crate) async fn run(&mut self, sql: &str) -> Result<String> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.connection).await;
        let rows = rows.with_context(|| format!("{sql:.200}"))?;
        let line = |row: &PgRow| {
            let value = |column| row.get_unchecked::<Option<&str>, _>(column).unwrap_or("NULL");
            (0..row.len()).map(value).collect::<Vec<_>>().join("|")
        };
        Ok(rows.iter().map(line).collect::<Vec<_>>().join("; "))
    }

    pub(crate) async fn expect(&mut self, sql: &str, rows: impl ToString) -> Result<()> {
        let (found, rows) = (self.run(sql).await?, rows.to_string());
        ensure!(found == rows, "{sql} gave {found}, and not {rows}");
        Ok(())
    }

    /// Inserts a row for each `n` from 1. `values` are its columns, of about `row_bytes` together.
    pub(crate) async fn load(
        &mut self,
        table: &str,
        values: &str,
        rows: u64,
        row_bytes: u64,
    ) -> Result<()> {
        let step = LOAD_BYTES / (row_bytes + 24);
        for first in (1..=rows).step_by(step as usize) {
            let numbers = format!("generate_series({first}, {})", rows.min(first + step - 1));
            self.run(&format!("INSERT INTO {table} SELECT {values} FROM {numbers} s(n)")).await?;
        }
        Ok(())
    }
}
