//! What a sink must do.
//!
//! The engine delivers committed changes one [`EpochRange`] at a time, in two phases:
//!
//! 1. Each *writer* takes a stream of batches, its share of the range, in [`Sink::write`], and
//!    returns a [`Committable`].
//! 2. One *committer* is given every writer's committable in [`Sink::commit`], and makes them
//!    visible.
//!
//! The engine then records the range as delivered. If it crashes before that, the same range comes
//! again, with the same name and the same rows in the same order. It may even come late, from a
//! worker that has been replaced. Under `exactly_once`, a repeat must change nothing.
//!
//! The engine opens one [`Sink`] for a step, which is both the only writer and the committer. It may
//! therefore keep an open transaction from one phase to the next.
//!
//! Sinks that name the same [`SinkConnector::transaction`] get the same ranges. All of them write a
//! range before any commits it, so that they can share a transaction through [`Shared`].
//!
//! After an `Unavailable` error in either phase, the engine waits and starts the range again from
//! `write`. Under `--follow` it does so after any error, so read credentials when connecting. An
//! error that a row caused should name it, and pass [`is_refusal`].

use std::{
    any::Any,
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
    time::Duration,
};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_core::{Epoch, Error, MB, Result};
use noetl_options::{Options, Report};
use noetl_pb::Column;
use serde::{Deserialize, Serialize};

use crate::{Delivery, Environment, Mode};

/// The options of a sink. No method here connects to anything.
pub trait SinkConnector: Send + Sync {
    fn capabilities(&self) -> SinkCapabilities;

    /// Reports what is wrong across keys. Each key has been checked by itself.
    fn check(&self, _report: &mut Report<'_>) {}

    /// The template that names a target which changes keep current. When the workload makes it name
    /// another, the sink starts again from all the rows.
    fn target_template(&self) -> Option<&str> {
        None
    }

    /// The options that say where rows go. While they stay the same, an edit of the pipeline sends
    /// the target only what it changes. None means that all the options do.
    fn target_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// As [`crate::SourceConnector::server`].
    fn server(&self, _environment: &Environment) -> Result<Option<String>> {
        Ok(None)
    }

    /// The same for the sinks that can commit in one transaction.
    fn transaction(&self, _environment: &Environment) -> Result<Option<String>> {
        Ok(None)
    }

    /// For a sink that appends and wants few large ranges.
    fn roll(&self) -> Option<Roll> {
        None
    }

    fn sink(&self, setup: SinkSetup, environment: &Environment) -> Result<Box<dyn Sink>>;
}

/// Changes wait in the sink's log until one of these is reached, or the execution ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Options, Serialize, Deserialize)]
#[serde(default)]
pub struct Roll {
    /// The size of a full file.
    #[option(shape = Size)]
    pub size: u64,
    /// The longest that rows wait for a file.
    #[option(shape = Period)]
    pub every: Duration,
}

impl Default for Roll {
    fn default() -> Self {
        Self { size: 128 * MB, every: Duration::from_secs(300) }
    }
}

impl Roll {
    /// The most that may wait in the log. Rows take less room in a file, which is compressed.
    pub fn waiting_bytes(self) -> u64 {
        (8 * self.size).max(128 * MB)
    }
}

/// What the sinks of one transaction have in common, such as a connection.
#[derive(Clone, Debug, Default)]
pub struct Shared(Arc<OnceLock<Arc<dyn Any + Send + Sync>>>);

impl Shared {
    /// The first caller makes it. One that asks for another type gets one of its own.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        self.0.get_or_init(|| Arc::new(T::default())).clone().downcast().unwrap_or_default()
    }
}

/// What a sink can do. The default takes changes, appends, and is at least once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SinkCapabilities {
    /// The modes in which it can deliver `exactly_once`.
    pub exactly_once: &'static [Mode],
    /// If it has none and users might expect one, the reason.
    pub why_at_least_once: &'static str,
    pub default_mode: DefaultMode,
    /// In upsert mode it replaces its whole target. It is then given all the current rows, once
    /// the reads have ended, in place of changes.
    pub rewrites: bool,
    /// It can upsert a relation whose key has no columns, which is one of at most one row.
    pub empty_key: bool,
    /// With `exactly_once`, it can keep a relation with no key current, by deleting one equal row.
    pub no_key: bool,
    /// It takes the rows of a draining source off their queue as it commits.
    pub pops: bool,
    /// It wants no rows. The engine counts them, keeps no log, and never opens it.
    pub discards: bool,
}

/// The mode of a sink that names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DefaultMode {
    #[default]
    Append,
    Upsert,
    /// Upsert if the sink or its upstream has a key, and else append.
    UpsertByKey,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SinkSetup {
    pub columns: Vec<Column>,
    pub key: Option<Vec<u32>>,
    pub mode: Mode,
    pub delivery: Delivery,
    /// Differs from that of any other sink. It lasts for as long as the sink keeps its target.
    pub incarnation: String,
}

#[async_trait]
pub trait Sink: Send {
    /// Connects, and creates the target if it is missing. It succeeds once before the first write.
    async fn prepare(&mut self) -> Result<()>;

    /// Before a change to the pipeline goes live: refuses it if the target could not take this
    /// sink's rows. It must leave the target as it is. `previous` is how it is written now, if it is.
    async fn check(&mut self, _previous: Option<&SinkSetup>) -> Result<()> {
        Ok(())
    }

    /// When the columns, the key or the mode have changed, and in place of `prepare`: deletes the
    /// `removed` rows, which are as `previous` says, and gives the target its new shape. The same
    /// range is then written, and all of it must show at `commit`.
    ///
    /// The default declines. The engine then sends `removed` as a range of its own, to a sink that
    /// it opens with `previous`.
    async fn migrate(
        &mut self,
        _range: &EpochRange,
        _previous: &SinkSetup,
        _removed: SinkBatches,
    ) -> Result<bool> {
        Ok(false)
    }

    /// For a sink that `rewrites`: copies its target to a place named for `label`, where the target's
    /// readers will not meet it, unless that place is taken. Returns it, if there is a copy.
    async fn keep_copy(&mut self, _label: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// As a writer: sends or stages the batches. If one is an error, it must return that error.
    async fn write(&mut self, range: &EpochRange, batches: SinkBatches) -> Result<Committable>;

    /// As [`Self::write`], but tells `refusals` of each row that the target refuses, and goes on
    /// with the rest if that returns `Ok`. The default suits a target that refuses no single row.
    async fn write_accepted(
        &mut self,
        range: &EpochRange,
        batches: SinkBatches,
        _refusals: &mut dyn Refusals,
    ) -> Result<Committable> {
        self.write(range, batches).await
    }

    /// As the committer: publishes what was written. `pop` has the source rows to take off their
    /// queue in the same transaction. The default suits a sink whose `write` leaves nothing to do.
    async fn commit(
        &mut self,
        _range: &EpochRange,
        _written: Vec<Committable>,
        _pop: Option<&RecordBatch>,
    ) -> Result<()> {
        Ok(())
    }

    /// For a sink that rolls: the most bytes that its last range added to any one folder.
    fn bytes_written(&self) -> u64 {
        0
    }

    /// After a failure: whether to try the range again at once, as when that would find the row.
    async fn wants_another_try(&mut self) -> bool {
        false
    }

    /// Once its playbook is dropped, and in place of `prepare`: removes its record of progress from
    /// the target, and none of its rows. An error should name what is left.
    async fn release(&mut self) -> Result<()> {
        Ok(())
    }

    /// In place of `commit`, when another worker has taken the sink over or another sink of its
    /// transaction has failed: discards what was staged.
    /// A crash skips it, so a later `prepare` should clean up too.
    async fn abort(&mut self, _written: Vec<Committable>) -> Result<()> {
        Ok(())
    }
}

/// Hears of the rows of one range that a target refuses. Each attempt at the range must report all
/// of them, or else that it was delivered before.
pub trait Refusals: Send {
    fn refuse(&mut self, batch: &SinkBatch, row: usize, error: Error) -> Result<()>;

    /// The target has the range already, so no row of it is tried.
    fn delivered_before(&mut self) {}
}

/// For [`Sink::write`], which stops at the first refusal.
pub struct NoRefusals;

impl Refusals for NoRefusals {
    fn refuse(&mut self, _: &SinkBatch, _: usize, error: Error) -> Result<()> {
        Err(error)
    }
}

/// Whether a row caused an error: its SQLSTATE is of the class for data, constraints, triggers,
/// check options or limits.
pub fn is_refusal(error: &Error) -> bool {
    const CLASSES: [&str; 7] = ["09", "22", "23", "27", "44", "54", "P0"];
    error.sqlstate().is_some_and(|state| CLASSES.iter().any(|class| state.starts_with(class)))
}

/// The epochs whose net changes are delivered together. Each range follows the last.
#[derive(Clone, Debug)]
pub struct EpochRange {
    /// Differs from that of any other range of any sink, and sorts after this sink's earlier ones.
    pub name: String,
    pub epochs: RangeInclusive<Epoch>,
}

impl EpochRange {
    pub fn new(incarnation: &str, epochs: RangeInclusive<Epoch>) -> Self {
        Self { name: format!("{incarnation}-{:020}", epochs.end()), epochs }
    }

    /// The epoch that the target is at once it has the range.
    pub fn last(&self) -> Epoch {
        *self.epochs.end()
    }
}

/// What a writer tells the committer, such as the name of a staged file. It is bytes so that it
/// can pass between workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Committable(pub Bytes);

/// Retractions come first, and in upsert mode a key appears once in the whole stream. A sink that
/// rolls gets one such stream after another, one for each epoch.
pub type SinkBatches = BoxStream<'static, Result<SinkBatch>>;

/// One or more rows.
#[derive(Clone, Debug)]
pub struct SinkBatch {
    pub rows: RecordBatch,
    /// For each row, +1 to insert or upsert it, or -1 to delete it.
    pub weights: Vec<i64>,
    /// That of its rows, if it is not the last of their range.
    pub epoch: Option<Epoch>,
}

impl SinkBatch {
    pub fn new(rows: RecordBatch, weights: Vec<i64>) -> Self {
        Self { rows, weights, epoch: None }
    }

    /// The rows, followed by the columns `_op` and `_epoch`. `last` is that of their range.
    pub fn labelled(&self, mode: Mode, last: Epoch) -> Result<RecordBatch> {
        let epoch = self.epoch.unwrap_or(last);
        let added = if mode == Mode::Upsert { "upsert" } else { "insert" };
        let ops = self.weights.iter().map(|weight| if *weight > 0 { added } else { "delete" });
        let labels: [(&str, ArrayRef); 2] = [
            ("_op", Arc::new(StringArray::from_iter_values(ops))),
            ("_epoch", Arc::new(Int64Array::from_value(epoch as i64, self.weights.len()))),
        ];
        let names = self.rows.schema_ref().fields().iter().map(|field| field.name().as_str());
        if let Some(taken) = names.clone().find(|name| labels.iter().any(|label| label.0 == *name))
        {
            return Err(Error::invalid(format!(
                "the sink adds `{taken}`, so rename that column in an `mv`"
            )));
        }
        let columns = names.zip(self.rows.columns().iter().cloned()).chain(labels);
        Ok(RecordBatch::try_from_iter_with_nullable(
            columns.map(|(name, array)| (name, array, true)),
        )?)
    }

    pub fn slice(&self, first: usize, count: usize) -> Self {
        Self {
            rows: self.rows.slice(first, count),
            weights: self.weights[first..first + count].to_vec(),
            epoch: self.epoch,
        }
    }

    /// The batches as one; `None` if there are none.
    pub fn concat(mut batches: Vec<Self>) -> Result<Option<Self>> {
        if batches.len() <= 1 {
            return Ok(batches.pop());
        }
        let rows = batches.iter().map(|batch| &batch.rows);
        let rows = arrow::compute::concat_batches(batches[0].rows.schema_ref(), rows)?;
        Ok(Some(Self::new(rows, batches.into_iter().flat_map(|batch| batch.weights).collect())))
    }
}
