//! The sink. A range of epochs is one transaction: its rows, its `pop`, and for `exactly_once` a
//! marker that only moves forward, so that a repeat or a stale writer changes nothing.

mod alter;
mod destination;
mod load;
mod migrate;
mod pop;
mod refusals;
mod release;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Delivery, EpochRange, Refusals, Sink, SinkBatch, SinkBatches, SinkSetup,
};
use noetl_core::{Context, Epoch, Result};

use self::{
    destination::{Destination, PROGRESS_VERSION},
    load::Load,
    refusals::{apply_accepted, name_refused_row},
};
use crate::{
    names::{TableName, literal},
    wire::{Connection, Target},
};

const UNIQUE_VIOLATION: &str = "23505";

/// A writer that hangs in a transaction must not keep its successor from the marker for ever.
const SESSION: &str = "SET TimeZone = 'UTC'; SET idle_in_transaction_session_timeout = '2min'";

/// Asked for each connection, so that a changed credential is used.
type FindTarget = Box<dyn Fn() -> Result<Target> + Send + Sync>;

pub(crate) struct TableSink {
    target: FindTarget,
    table: TableName,
    setup: SinkSetup,
    pop: Option<String>,
    /// The table is NoETL's own copy, to be started afresh for a new incarnation.
    owned: bool,
    /// Taken out during a write, so that a failed or cancelled one leaves none behind.
    session: Option<(Connection, Destination)>,
    /// The open transaction that `migrate` has left for `write`.
    migrated: Option<(Connection, Destination)>,
    /// What `write` has left for `commit`.
    transaction: Option<Transaction>,
    /// The last batch had only new keys, so the next is first tried as a plain `COPY`.
    expects_new_keys: bool,
}

struct Transaction {
    connection: Connection,
    destination: Destination,
    /// Where to look for the row, if a deferred constraint refuses the commit.
    last_batch: Option<SinkBatch>,
}

impl TableSink {
    pub(crate) fn new(
        target: FindTarget,
        table: TableName,
        setup: SinkSetup,
        pop: Option<String>,
        owned: bool,
    ) -> Self {
        Self {
            target,
            table,
            setup,
            pop,
            owned,
            session: None,
            migrated: None,
            transaction: None,
            expects_new_keys: true,
        }
    }

    async fn session(&mut self) -> Result<(Connection, Destination)> {
        if let Some(session) = self.session.take() {
            return Ok(session);
        }
        let mut connection = self.connect().await?;
        let destination =
            Destination::prepare(&mut connection, &self.table, &self.setup, self.owned).await;
        Ok((connection, destination.with_context(|| format!("table {}", self.table))?))
    }

    async fn connect(&self) -> Result<Connection> {
        let mut connection = (self.target)()?.connect().await?;
        connection.run(SESSION).await.map(|_| connection)
    }

    /// The transaction for a range, and whether that is new to the target.
    async fn begin_range(&mut self, range: &EpochRange) -> Result<(Connection, Destination, bool)> {
        self.transaction = None;
        if let Some((connection, destination)) = self.migrated.take() {
            return Ok((connection, destination, true));
        }
        let (mut connection, destination) = self.session().await?;
        let is_new = self.begin(&mut connection, &destination.progress, range.last()).await?;
        Ok((connection, destination, is_new))
    }

    /// Begins the transaction, and says whether the epoch is new to the target.
    async fn begin(
        &self,
        connection: &mut Connection,
        progress: &TableName,
        epoch: Epoch,
    ) -> Result<bool> {
        if self.setup.delivery != Delivery::ExactlyOnce {
            return connection.run("BEGIN").await.map(|_| true);
        }
        let claim = format!(
            "BEGIN; INSERT INTO {progress} AS progress (sink, epoch, version) \
             VALUES ({}, {}, {PROGRESS_VERSION}) ON CONFLICT (sink) \
             DO UPDATE SET epoch = excluded.epoch WHERE progress.epoch < excluded.epoch",
            literal(&self.setup.incarnation),
            epoch
        );
        Ok(connection.run(&claim).await?.count() == Some(1))
    }

    /// Says whether the range is still new to the target. Only its first batch can be tried as a
    /// plain `COPY`, since a stored key then rolls the transaction back.
    async fn apply(
        &mut self,
        connection: &mut Connection,
        load: &Load<'_>,
        is_first: bool,
    ) -> Result<bool> {
        let rows = load.rows();
        loop {
            let optimistic = is_first && self.expects_new_keys;
            match load.apply(connection, &rows, optimistic).await {
                Ok(all_new) => {
                    self.expects_new_keys = all_new;
                    return Ok(true);
                }
                Err(error) if optimistic && error.sqlstate() == Some(UNIQUE_VIOLATION) => {
                    self.expects_new_keys = false;
                    connection.recover("ROLLBACK").await?;
                    if !self.begin(connection, &load.to.progress, load.epoch).await? {
                        return Ok(false);
                    }
                }
                Err(error) => return Err(name_refused_row(connection, load, error).await),
            }
        }
    }
}

#[async_trait]
impl Sink for TableSink {
    async fn release(&mut self) -> Result<()> {
        self.delete_progress().await
    }

    async fn prepare(&mut self) -> Result<()> {
        self.session = Some(self.session().await?);
        Ok(())
    }

    async fn check(&mut self, previous: Option<&SinkSetup>) -> Result<()> {
        let mut connection = self.connect().await?;
        let tried = self.try_change(&mut connection, previous).await;
        tried.with_context(|| format!("table {}", self.table))
    }

    async fn migrate(
        &mut self,
        range: &EpochRange,
        previous: &SinkSetup,
        removed: SinkBatches,
    ) -> Result<bool> {
        (self.session, self.migrated) = (None, None);
        let begun = self.begin_migration(self.connect().await?, range.last(), previous, removed);
        self.migrated = begun.await.with_context(|| format!("table {}", self.table))?;
        Ok(true)
    }

    async fn write(&mut self, range: &EpochRange, mut batches: SinkBatches) -> Result<Committable> {
        let was_migrated = self.migrated.is_some();
        let (mut connection, destination, mut is_new) = self.begin_range(range).await?;
        let mut last_batch = None;
        while is_new && let Some(batch) = batches.try_next().await? {
            let load = Load::new(&destination, &batch, range.last())?;
            let is_first = last_batch.is_none() && !was_migrated;
            is_new = self.apply(&mut connection, &load, is_first).await?;
            last_batch = Some(batch);
        }
        if is_new {
            self.transaction = Some(Transaction { connection, destination, last_batch });
        } else {
            connection.run("ROLLBACK").await?;
            self.session = Some((connection, destination));
        }
        Ok(Committable::default())
    }

    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        mut batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        let (mut connection, destination, is_new) = self.begin_range(range).await?;
        if !is_new {
            refusals.delivered_before();
            connection.run("ROLLBACK").await?;
            self.session = Some((connection, destination));
            return Ok(Committable::default());
        }
        // A deferred constraint would refuse the whole commit.
        connection.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
        while let Some(batch) = batches.try_next().await? {
            let load = Load::new(&destination, &batch, range.last())?;
            self.expects_new_keys =
                apply_accepted(&mut connection, &load, self.expects_new_keys, refusals).await?;
        }
        self.transaction = Some(Transaction { connection, destination, last_batch: None });
        Ok(Committable::default())
    }

    async fn commit(
        &mut self,
        range: &EpochRange,
        _: Vec<Committable>,
        pop: Option<&RecordBatch>,
    ) -> Result<()> {
        let Some(Transaction { mut connection, destination, last_batch }) = self.transaction.take()
        else {
            return Ok(());
        };
        if let Some((sql, popped)) = self.pop.as_ref().zip(pop) {
            pop::run(&mut connection, sql, popped).await.context("`pop`")?;
        }
        if let Err(deferred) = connection.run("COMMIT").await {
            let Some(batch) = &last_batch else {
                return Err(deferred.context(format!("table {}", destination.table)));
            };
            let load = Load::new(&destination, batch, range.last())?;
            return Err(name_refused_row(&mut connection, &load, deferred).await);
        }
        self.session = Some((connection, destination));
        Ok(())
    }

    /// Closing the connection rolls the transaction back.
    async fn abort(&mut self, _: Vec<Committable>) -> Result<()> {
        self.transaction = None;
        Ok(())
    }
}
