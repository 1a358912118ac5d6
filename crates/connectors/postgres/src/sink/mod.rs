//! The sink. A range of epochs is one transaction: its rows, its `pop`, and for `exactly_once` a
//! marker that only moves forward, so that a repeat or a stale writer changes nothing.

mod alter;
mod constraints;
mod destination;
mod first_load;
mod load;
mod migrate;
mod pop;
mod refusals;
mod release;
mod statements;
mod transaction;

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use futures::TryStreamExt;
use noetl_connect::{
    Committable, Delivery, EpochRange, NoRefusals, Refusals, Sink, SinkBatches, SinkSetup,
    is_refusal,
};
use noetl_core::{Context, Epoch, Error, ErrorKind, Result};

use self::{
    destination::{Destination, Matching, PROGRESS_VERSION},
    first_load::LARGE_LOAD_ROWS,
    load::Load,
    refusals::apply_accepted,
    statements::Staged,
    transaction::{Session, Transaction, UNIQUE_VIOLATION},
};
use crate::{
    names::{TableName, literal},
    wire::{Connection, Target},
};

const READ_ONLY: &str = "25006";

/// Asked for each connection, so that a changed credential is used.
type FindTarget = Box<dyn Fn() -> Result<Target> + Send + Sync>;

pub(crate) struct TableSink {
    target: FindTarget,
    table: TableName,
    setup: SinkSetup,
    pop: Option<String>,
    /// The table is NoETL's own copy, to be started afresh for a new incarnation.
    owned: bool,
    session: Arc<Session>,
    /// Found again after any failure, since the table may have been mended.
    destination: Option<Arc<Destination>>,
    /// Whether the open transaction's range is new to the target, once that is known.
    is_new: Option<bool>,
    /// How many ranges it has written, and the first in which keys are again taken to be new.
    ranges: u64,
    expects_new_keys_from: u64,
}

/// An old primary is read-only for a while after a failover.
fn may_pass(error: Error) -> Error {
    if error.sqlstate() == Some(READ_ONLY) {
        error.with_kind(ErrorKind::Unavailable)
    } else {
        error
    }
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
            session: Arc::default(),
            destination: None,
            is_new: None,
            ranges: 0,
            expects_new_keys_from: 0,
        }
    }

    pub(crate) fn sharing(self, session: Arc<Session>) -> Self {
        Self { session, ..self }
    }

    async fn connect(&self) -> Result<Connection> {
        (self.target)()?.connect().await
    }

    fn in_table(&self, error: Error) -> Error {
        may_pass(error).context(format!("table {}", self.table))
    }

    /// On a connection of its own, since the shared one may be in a transaction.
    async fn destination(&mut self) -> Result<Arc<Destination>> {
        if let Some(destination) = self.destination.take() {
            return Ok(destination);
        }
        let mut connection = self.connect().await?;
        let prepared =
            Destination::prepare(&mut connection, &self.table, &self.setup, self.owned).await;
        prepared.map(Arc::new).map_err(|error| self.in_table(error))
    }

    /// Takes the shared transaction, which it begins if it is the first to write.
    async fn transaction(&self) -> Result<Transaction> {
        let mut kept = self.session.0.lock().await;
        let mut transaction = match kept.transaction.take() {
            Some(transaction) => transaction,
            None => Transaction::new(self.connect().await?),
        };
        if !transaction.is_open {
            transaction.begin(kept.refusal.take()).await?;
        }
        Ok(transaction)
    }

    async fn keep(&mut self, transaction: Transaction, destination: Arc<Destination>) {
        self.session.0.lock().await.transaction = Some(transaction);
        self.destination = Some(destination);
    }

    /// Says whether the epoch is new to the target.
    async fn claim(
        &self,
        connection: &mut Connection,
        progress: &TableName,
        epoch: Epoch,
    ) -> Result<bool> {
        if self.setup.delivery != Delivery::ExactlyOnce {
            return Ok(true);
        }
        let claim = format!(
            "INSERT INTO {progress} AS progress (sink, epoch, version) \
             VALUES ({}, {epoch}, {PROGRESS_VERSION}) ON CONFLICT (sink) \
             DO UPDATE SET epoch = excluded.epoch WHERE progress.epoch < excluded.epoch",
            literal(&self.setup.incarnation),
        );
        Ok(connection.run(&claim).await?.count() == Some(1))
    }

    /// Copies rows straight into the table for as long as they can only be new, and stages the rest.
    async fn write_in_bulk(
        &mut self,
        transaction: &mut Transaction,
        to: &Arc<Destination>,
        epoch: Epoch,
        mut batches: SinkBatches,
    ) -> Result<()> {
        let (connection, mut staged) =
            (&mut transaction.connection, Staged::new(to.clone(), epoch));
        let mut is_direct = !to.constraints.depend_on_order();
        let mut may_collide = false;
        if let Matching::Key { enforced, .. } = to.matching {
            is_direct &= self.ranges >= self.expects_new_keys_from;
            may_collide = is_direct
                && !connection
                    .run(&format!("SELECT FROM {} LIMIT 1", to.table))
                    .await?
                    .rows
                    .is_empty();
            is_direct &= enforced || !may_collide;
        }
        self.ranges += 1;
        let mut is_first_load = is_direct && !may_collide && !to.key().is_empty();
        let (mut loaded, mut add_key) = (0, None);
        while let Some(batch) = batches.try_next().await? {
            let load = Load::new(to, &batch, epoch)?;
            let rows = load.rows();
            is_direct &= load.are_inserts() && !(may_collide && load.has_null_key());
            loaded += rows.len();
            if is_first_load && is_direct && loaded >= LARGE_LOAD_ROWS {
                (add_key, is_first_load) =
                    (first_load::drop_key(connection, &to.table).await?, false);
            }
            if is_direct && may_collide {
                connection.run("SAVEPOINT direct").await?;
            }
            match if is_direct { Some(load.insert(connection, &rows).await) } else { None } {
                Some(Err(error)) if may_collide && error.sqlstate() == Some(UNIQUE_VIOLATION) => {
                    connection.recover("ROLLBACK TO direct").await?;
                    // Each such try leaves an error in the server's log, so they get rarer.
                    (is_direct, self.expects_new_keys_from) = (false, 2 * self.ranges);
                }
                Some(inserted) => {
                    inserted?;
                    continue;
                }
                None => {}
            }
            load.stage(connection, &rows, &mut staged).await?;
        }
        if let Some(add_key) = add_key {
            connection.run(&add_key).await?;
        }
        load::analyze(connection, &staged).await?;
        transaction.staged.extend((staged.rows > 0).then_some(staged));
        Ok(())
    }

    async fn write_rows(
        &mut self,
        epoch: Epoch,
        mut batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<()> {
        let claimed = self.is_new.take();
        let to = self.destination().await?;
        let mut transaction = self.transaction().await?;
        let is_new = match claimed {
            Some(is_new) => is_new,
            None => self
                .claim(&mut transaction.connection, &to.progress, epoch)
                .await
                .map_err(|error| self.in_table(error))?,
        };
        if !is_new {
            refusals.delivered_before();
        } else if transaction.refusal.is_some() {
            while let Some(batch) = batches.try_next().await? {
                let load = Load::new(&to, &batch, epoch)?;
                let applied = apply_accepted(&mut transaction.connection, &load, refusals).await;
                applied.map_err(|error| may_pass(transaction.cause(error)))?;
            }
        } else if let Err(error) = self.write_in_bulk(&mut transaction, &to, epoch, batches).await {
            self.session.0.lock().await.refusal = is_refusal(&error).then(|| error.clone());
            return Err(self.in_table(error));
        }
        self.is_new = self.pop.is_some().then_some(is_new);
        self.keep(transaction, to).await;
        Ok(())
    }
}

#[async_trait]
impl Sink for TableSink {
    async fn release(&mut self) -> Result<()> {
        self.delete_progress().await
    }

    async fn prepare(&mut self) -> Result<()> {
        self.destination = Some(self.destination().await?);
        Ok(())
    }

    async fn check(&mut self, previous: Option<&SinkSetup>) -> Result<()> {
        let mut connection = self.connect().await?;
        self.try_change(&mut connection, previous).await.map_err(|error| self.in_table(error))
    }

    async fn migrate(
        &mut self,
        range: &EpochRange,
        previous: &SinkSetup,
        removed: SinkBatches,
    ) -> Result<bool> {
        (self.destination, self.is_new) = (None, None);
        let mut transaction = self.transaction().await?;
        let begun = self
            .begin_migration(&mut transaction.connection, range.last(), previous, removed)
            .await;
        let (destination, is_new) = begun.map_err(|error| self.in_table(error))?;
        self.is_new = Some(is_new);
        self.keep(transaction, Arc::new(destination)).await;
        Ok(true)
    }

    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable> {
        self.write_accepted(range, batches, &mut NoRefusals).await
    }

    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        batches: SinkBatches,
        refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        self.write_rows(range.last(), batches, refusals).await.map(|()| Committable::default())
    }

    async fn wants_another_try(&mut self) -> bool {
        self.session.0.lock().await.refusal.is_some()
    }

    /// The first sink of a transaction commits for all.
    async fn commit(
        &mut self,
        _: &EpochRange,
        _: Vec<Committable>,
        pop: Option<&RecordBatch>,
    ) -> Result<()> {
        let pop = self.pop.as_ref().zip(pop).filter(|_| self.is_new == Some(true));
        self.is_new = None;
        let open = self.session.0.lock().await.transaction.take_if(|own| own.is_open);
        let Some(mut transaction) = open else { return Ok(()) };
        let (destination, is_bulk) = (self.destination.take(), transaction.refusal.is_none());
        let mut committed = transaction.apply_staged().await;
        if let Some((sql, popped)) = pop.filter(|_| committed.is_ok()) {
            pop::run(&mut transaction.connection, sql, popped)
                .await
                .map_err(may_pass)
                .context("`pop`")?;
        }
        if committed.is_ok() {
            committed = transaction.commit().await;
        }
        match committed {
            // A statement may be any sink's, so any lasting error is looked for row by row.
            Err(error) if is_bulk && !may_pass(error.clone()).is_transient() => {
                self.session.0.lock().await.refusal = Some(error.clone());
                return Err(error);
            }
            committed => committed.map_err(may_pass)?,
        }
        (self.destination, self.session.0.lock().await.transaction) =
            (destination, Some(transaction));
        Ok(())
    }

    /// Closing the connection rolls the transaction back.
    async fn abort(&mut self, _: Vec<Committable>) -> Result<()> {
        (self.destination, self.is_new, self.session.0.lock().await.transaction) =
            (None, None, None);
        Ok(())
    }
}
