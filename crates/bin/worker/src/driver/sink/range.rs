//! The rows that a sink is to get for a range of epochs.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use arrow::array::{BooleanArray, new_null_array};
use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream};
use noetl_connect::{Mode, SinkBatch, SinkBatches, SinkSetup};
use noetl_core::{Epoch, Result};
use noetl_pb::{Column, Shape};
use noetl_stream::Change;
use noetl_types::{schema, types};

use crate::{
    changelog::{ChangeLog, Changes},
    driver::{net_changes::NetChanges, netting},
};

pub(super) struct Range {
    pub(super) last: Epoch,
    pub(super) rows: Rows,
    /// If the sink's columns, key or mode change in the range: the old rows to delete first.
    pub(super) removed: Option<Rows>,
    /// If it has this, `rows` has only the setup.
    history: Option<Arc<History>>,
}

/// Epochs that are netted one by one as they are sent, so that every change is seen.
struct History {
    log: ChangeLog,
    after: Epoch,
    folder: PathBuf,
}

/// Net changes, with how they are to be written.
#[derive(Clone)]
pub(super) struct Rows {
    pub(super) setup: SinkSetup,
    net: NetChanges,
    keeps_lost_rows: bool,
    only_retractions: bool,
}

/// A sink's setup, with the columns, key and mode that it had earlier.
pub(super) fn earlier_setup(current: &SinkSetup, shape: &Shape) -> SinkSetup {
    SinkSetup {
        columns: shape
            .columns
            .iter()
            .map(|column| Column::new(&column.name, &column.r#type))
            .collect(),
        key: shape.key.clone().map(|key| key.columns),
        mode: if shape.upserts { Mode::Upsert } else { Mode::Append },
        ..current.clone()
    }
}

impl Range {
    /// The epochs after `after`, through `last`. `current` is the setup after every switch.
    pub(super) async fn load(
        log: &ChangeLog,
        (after, last): (Epoch, Epoch),
        current: &SinkSetup,
        folder: &Path,
    ) -> Result<Self> {
        let within = || log.switches.iter().filter(|(epoch, _)| (after + 1..=last).contains(epoch));
        let keeps_lost_rows = within().any(|(_, switch)| switch.keeps_lost_rows);
        let load = async |changes: Changes, setup: SinkSetup, only_retractions| -> Result<Rows> {
            let net = NetChanges::of(changes, &setup.columns, setup.key.as_deref(), folder).await?;
            Ok(Rows { setup, net, keeps_lost_rows, only_retractions })
        };
        let mut later = log.switches.iter().filter(|(epoch, _)| *epoch > last);
        let shape = later.find_map(|(_, switch)| switch.before.as_ref());
        let setup = shape.map_or_else(|| current.clone(), |shape| earlier_setup(current, shape));

        let mut reshapes = within().filter_map(|(epoch, switch)| {
            Some((*epoch, switch.before.as_ref()?, switch.removed.as_ref()?))
        });
        let Some((first, before, removed)) = reshapes.next() else {
            let rows = load(log.changes(after + 1..=last)?, setup, false).await?;
            return Ok(Self { last, rows, removed: None, history: None });
        };
        // The rows of any shape in between come and go again, so they are left out.
        let new = reshapes.next_back().map_or(first, |(epoch, ..)| epoch)..=last;
        let previous = earlier_setup(current, before);
        let mut old = log.changes(after + 1..=first - 1)?.chain(log.rows_of(removed)?).boxed();
        if upsert_key(&previous).is_some_and(|key| Some(key) == upsert_key(&setup)) {
            // A key that stays is updated in place, so only the others are deleted.
            let new = keys_only(log.changes(new.clone())?, &setup, &previous)?;
            old = keys_only(old, &previous, &previous)?.chain(new).boxed();
        }
        let removed = Some(load(old, previous, true).await?);
        Ok(Self {
            last,
            rows: load(log.changes(new)?, setup, false).await?,
            removed,
            history: None,
        })
    }

    /// The same for epochs with no switch among them.
    pub(super) async fn of_each_epoch(
        log: ChangeLog,
        (after, last): (Epoch, Epoch),
        current: &SinkSetup,
        folder: PathBuf,
    ) -> Result<Self> {
        let empty = Self::load(&log, (last, last), current, &folder).await?;
        Ok(Self { history: Some(Arc::new(History { log, after, folder })), ..empty })
    }

    pub(super) fn holds_log(&self) -> bool {
        self.history.is_some()
    }

    pub(super) fn batches(&self) -> SinkBatches {
        let Some(history) = self.history.clone() else { return self.rows.batches() };
        let (last, setup) = (self.last, self.rows.setup.clone());
        Box::pin(try_stream! {
            let (History { log, folder, .. }, mut after) = (&*history, history.after);
            while let Some(epoch) = log.next_epoch(after).await?.filter(|epoch| *epoch <= last) {
                let changes = log.changes(epoch..=epoch)?;
                let net = NetChanges::of(changes, &setup.columns, setup.key.as_deref(), folder).await?;
                let rows = Rows { setup: setup.clone(), net, keeps_lost_rows: false, only_retractions: false };
                for await batch in rows.batches() {
                    yield SinkBatch { epoch: Some(epoch), ..batch? };
                }
                after = epoch;
            }
        })
    }

    /// How many rows the target keeps, although the sink's upstream has lost them.
    pub(super) async fn rows_left(&self) -> Result<u64> {
        let mut left = 0;
        for rows in self.removed.iter().chain([&self.rows]).filter(|rows| rows.keeps_lost_rows) {
            left += Rows { keeps_lost_rows: false, ..rows.clone() }.count().await?;
            left -= rows.count().await?;
        }
        Ok(left)
    }
}

impl Rows {
    pub(super) fn is_empty(&self) -> bool {
        self.net.is_empty()
    }

    pub(super) fn batches(&self) -> SinkBatches {
        let (this, columns) = (self.clone(), self.setup.columns.clone());
        let copies = self.net.map(move |change| this.reduce(change));
        let copies = copies.map_ok(|change| stream::iter(netting::single_copies(change)));
        let batch = move |change: Result<Change>| {
            let change = change?;
            let weights = (0..change.rows).map(|row| change.weight(row)).collect();
            Ok(SinkBatch::new(change.to_batch(&schema(&columns)?)?, weights))
        };
        copies.try_flatten().map(batch).boxed()
    }

    async fn count(&self) -> Result<u64> {
        self.batches().try_fold(0, async |sum, batch| Ok(sum + batch.weights.len() as u64)).await
    }

    fn reduce(&self, mut change: Change) -> Result<Change> {
        let SinkSetup { columns, key, mode, .. } = &self.setup;
        if self.keeps_lost_rows {
            change = netting::without_lost(&change, columns, key.as_deref())?;
        }
        if let (Mode::Upsert, Some(key)) = (mode, key) {
            change = netting::upserts(&change, columns, key)?;
        }
        if !self.only_retractions {
            return Ok(change);
        }
        let retracts: Vec<_> = (0..change.rows).map(|row| change.weight(row) < 0).collect();
        change.filter(&BooleanArray::from(retracts))
    }
}

fn upsert_key(setup: &SinkSetup) -> Option<Vec<&Column>> {
    let key = setup.key.as_ref().filter(|_| setup.mode == Mode::Upsert)?;
    Some(key.iter().map(|column| &setup.columns[*column as usize]).collect())
}

/// Rows as `from` has them, with the columns of `to`, and NULL in all but its key.
fn keys_only(changes: Changes, from: &SinkSetup, to: &SinkSetup) -> Result<Changes> {
    let pairs: Vec<(u32, u32)> =
        from.key.iter().flatten().copied().zip(to.key.iter().flatten().copied()).collect();
    let types = types(&to.columns)?;
    let convert = move |change: Change| {
        let mut columns: Vec<_> =
            types.iter().map(|own| new_null_array(&own.arrow(), change.rows)).collect();
        for (from, to) in &pairs {
            columns[*to as usize] = change.columns[*from as usize].clone();
        }
        change.with_columns(columns)
    };
    Ok(changes.map_ok(convert).boxed())
}
