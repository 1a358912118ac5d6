//! The sink. One epoch is one transaction: its rows, its `pop`, and for `exactly_once` a marker that
//! only moves forward, so that a repeat or a stale writer changes nothing.

mod destination;
mod load;
mod pop;

use async_trait::async_trait;
use noetl_connect::{Delivery, Sink, SinkBatch, SinkSetup};
use noetl_core::{Context, Error, Result};
use noetl_types::row_text;

use self::{
    destination::{Destination, PROGRESS_VERSION},
    load::Load,
};
use crate::{
    names::{TableName, literal},
    wire::{Connection, Target},
};

/// The SQLSTATE classes that one row can cause: data, constraints, triggers, check options, limits.
const ROW_FAULTS: [&str; 7] = ["09", "22", "23", "27", "44", "54", "P0"];
const UNIQUE_VIOLATION: &str = "23505";

/// A writer that hangs in a transaction must not keep its successor from the marker for ever.
const SESSION: &str = "SET TimeZone = 'UTC'; SET idle_in_transaction_session_timeout = '2min'";

pub(crate) struct TableSink {
    target: Target,
    table: TableName,
    setup: SinkSetup,
    pop: Option<String>,
    /// The table is NoETL's own copy, to be started afresh for a new incarnation.
    owned: bool,
    /// Taken out during a write, so that a failed or cancelled one leaves none behind.
    session: Option<(Connection, Destination)>,
    /// The last batch had only new keys, so the next is first tried as a plain `COPY`.
    expects_new_keys: bool,
}

impl TableSink {
    pub(crate) fn new(
        target: Target,
        table: TableName,
        setup: SinkSetup,
        pop: Option<String>,
        owned: bool,
    ) -> Self {
        Self { target, table, setup, pop, owned, session: None, expects_new_keys: true }
    }

    async fn session(&mut self) -> Result<(Connection, Destination)> {
        if let Some(session) = self.session.take() {
            return Ok(session);
        }
        let mut connection = self.target.connect().await?;
        connection.run(SESSION).await?;
        let destination =
            Destination::prepare(&mut connection, &self.table, &self.setup, self.owned).await;
        Ok((connection, destination.with_context(|| format!("table {}", self.table))?))
    }

    /// Begins the transaction, and says whether the epoch is new to the target.
    async fn begin(
        &self,
        connection: &mut Connection,
        to: &Destination,
        batch: &SinkBatch,
    ) -> Result<bool> {
        if self.setup.delivery != Delivery::ExactlyOnce {
            return connection.run("BEGIN").await.map(|_| true);
        }
        let claim = format!(
            "BEGIN; INSERT INTO {} AS progress (sink, epoch, version) \
             VALUES ({}, {}, {PROGRESS_VERSION}) ON CONFLICT (sink) \
             DO UPDATE SET epoch = excluded.epoch WHERE progress.epoch < excluded.epoch",
            to.progress,
            literal(&self.setup.incarnation),
            batch.epoch
        );
        Ok(connection.run(&claim).await?.count() == Some(1))
    }

    async fn deliver(&mut self, connection: &mut Connection, load: &Load<'_>) -> Result<()> {
        if !self.begin(connection, load.to, load.batch).await? {
            return connection.run("ROLLBACK").await.map(drop);
        }
        let rows = load.rows();
        match load.apply(connection, &rows, self.expects_new_keys).await {
            Ok(all_new) => self.expects_new_keys = all_new,
            Err(error) if self.expects_new_keys && error.sqlstate() == Some(UNIQUE_VIOLATION) => {
                self.expects_new_keys = false;
                connection.recover("ROLLBACK").await?;
                return Box::pin(self.deliver(connection, load)).await;
            }
            Err(error) => return Err(blame(connection, load, error).await),
        }
        if let Some((sql, popped)) = self.pop.as_ref().zip(load.batch.pop.as_ref()) {
            pop::run(connection, sql, popped).await.context("`pop`")?;
        }
        match connection.run("COMMIT").await {
            Ok(_) => Ok(()),
            Err(deferred) => Err(blame(connection, load, deferred).await),
        }
    }
}

fn is_row_fault(error: &Error) -> bool {
    error.sqlstate().is_some_and(|state| ROW_FAULTS.iter().any(|class| state.starts_with(class)))
}

/// Names the row behind a refusal, by applying halves of the batch in a transaction that is never
/// committed.
async fn blame(connection: &mut Connection, load: &Load<'_>, error: Error) -> Error {
    let search = async {
        connection.recover("ROLLBACK; BEGIN; SET CONSTRAINTS ALL IMMEDIATE").await?;
        let all = load.rows();
        let mut suspects = all.as_slice();
        while !suspects.is_empty() {
            let (half, rest) = suspects.split_at(suspects.len().div_ceil(2));
            connection.run("SAVEPOINT half").await?;
            suspects = match (load.apply(connection, half, false).await, half) {
                (Ok(_), _) => rest,
                (Err(error), _) if !is_row_fault(&error) => return Err(error),
                (Err(error), [row]) => return Ok(Some((*row, error))),
                (Err(_), _) => connection.recover("ROLLBACK TO half").await.map(|()| half)?,
            };
        }
        Ok(None)
    };
    let found = if is_row_fault(&error) { search.await.ok().flatten() } else { None };
    match found {
        Some((row, error)) => {
            let what = if load.batch.weights[row] < 0 { "to delete the row" } else { "the row" };
            let row = row_text(load.batch.rows.columns(), row);
            error.context(format!("table {} refused {what} {row}", load.to.table))
        }
        None => error.context(format!("table {}", load.to.table)),
    }
}

#[async_trait]
impl Sink for TableSink {
    async fn prepare(&mut self) -> Result<()> {
        self.session = Some(self.session().await?);
        Ok(())
    }

    async fn write(&mut self, batch: &SinkBatch) -> Result<()> {
        let (mut connection, destination) = self.session().await?;
        self.deliver(&mut connection, &Load::new(&destination, batch)?).await?;
        self.session = Some((connection, destination));
        Ok(())
    }
}
