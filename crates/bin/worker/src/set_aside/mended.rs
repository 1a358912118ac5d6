//! Finds the changes that make a sink's refused rows obsolete.

use std::collections::HashMap;

use arrow::{
    array::{ArrayRef, BooleanArray},
    compute::filter_record_batch,
    datatypes::SchemaRef,
};
use bytes::Bytes;
use futures::TryStreamExt;
use noetl_codec::{KeyCodec, RowCodec, Rows};
use noetl_connect::{Mode, SinkBatch, SinkSetup};
use noetl_core::{Epoch, Result};
use noetl_stream::Change;
use noetl_types::{schema, types};
use xxhash_rust::xxh3::xxh3_128;

use super::stored::Entry;
use crate::changelog::ChangeLog;

/// The log is looked through until this many different rows have changed in it.
const LOOK_AHEAD_ROWS: usize = 1 << 20;

/// Encodes a sink's rows.
pub(super) struct Codec {
    rows: RowCodec,
    schema: SchemaRef,
    /// In upsert mode.
    key: Option<(Vec<u32>, KeyCodec)>,
}

impl Codec {
    pub(super) fn new(setup: &SinkSetup) -> Result<Self> {
        let types = types(&setup.columns)?;
        let key = setup.key.clone().filter(|_| setup.mode == Mode::Upsert).map(|key| {
            let key_types: Vec<_> = key.iter().map(|at| types[*at as usize].clone()).collect();
            (key, KeyCodec::new(&key_types))
        });
        Ok(Self { rows: RowCodec::new(&types), schema: schema(&setup.columns)?, key })
    }

    /// The entries' rows, if there are any.
    pub(super) fn batch_of(&self, entries: &[Entry]) -> Result<Option<SinkBatch>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let columns = self.rows.decode(&mut Vec::from_iter(entries.iter().map(|e| &e.row[..])))?;
        let rows = Change::inserts(columns, entries.len()).to_batch(&self.schema)?;
        Ok(Some(SinkBatch::new(rows, entries.iter().map(|entry| entry.weight).collect())))
    }

    pub(super) fn encode(&self, columns: &[ArrayRef], rows: usize) -> Result<Rows> {
        let mut encoded = Rows::default();
        self.rows.encode(columns, rows, &mut encoded)?;
        Ok(encoded)
    }

    /// What a later change shares with the row that it replaces: the key, or else every value.
    pub(super) fn ids(&self, batch: &SinkBatch) -> Result<Rows> {
        let (columns, rows) = (batch.rows.columns(), batch.weights.len());
        let Some((key, codec)) = &self.key else { return self.encode(columns, rows) };
        let key: Vec<_> = key.iter().map(|at| columns[*at as usize].clone()).collect();
        let mut ids = Rows::default();
        codec.encode(&key, rows, &mut ids)?;
        Ok(ids)
    }
}

/// The rows that were set aside before a range, as that range passes.
pub(super) struct Waiting {
    /// The places of the entries, by their id and weight.
    entries: HashMap<(Bytes, i64), Vec<usize>>,
    pub mended: Vec<usize>,
}

impl Waiting {
    pub(super) fn new(all: &[Entry]) -> Self {
        let mut entries: HashMap<_, Vec<_>> = HashMap::new();
        for (place, entry) in all.iter().enumerate() {
            entries.entry((entry.id.clone(), entry.weight)).or_default().push(place);
        }
        Self { entries, mended: Vec::new() }
    }

    /// The place of such an entry, each only once.
    pub(super) fn take(&mut self, id: &[u8], weight: i64) -> Option<usize> {
        self.entries.get_mut(&(Bytes::copy_from_slice(id), weight))?.pop()
    }

    /// Returns what is still to be sent of a batch. In append mode, the target gets neither a row
    /// that it refused nor that row's retraction.
    pub(super) fn pass(&mut self, batch: SinkBatch, codec: &Codec) -> Result<Option<SinkBatch>> {
        if self.entries.is_empty() {
            return Ok(Some(batch));
        }
        let mut keep = Vec::new();
        for (id, weight) in codec.ids(&batch)?.iter().zip(&batch.weights) {
            let found = self.take(id, -weight);
            let found = found.or_else(|| codec.key.as_ref().and_then(|_| self.take(id, *weight)));
            keep.push(found.is_none() || codec.key.is_some());
            self.mended.extend(found);
        }
        let weights = batch.weights.iter().zip(&keep).filter(|(_, keep)| **keep);
        let weights: Vec<_> = weights.map(|(weight, _)| *weight).collect();
        let rows = filter_record_batch(&batch.rows, &BooleanArray::from(keep))?;
        Ok((!weights.is_empty()).then_some(SinkBatch { rows, weights, epoch: batch.epoch }))
    }
}

/// The net changes that wait in a sink's log behind a range.
#[derive(Default)]
pub(super) struct LaterChanges(HashMap<u128, i64>);

impl LaterChanges {
    /// It stops at a switch, after which the rows may have other columns.
    pub(super) async fn read(log: &ChangeLog, after: Epoch, codec: &Codec) -> Result<Self> {
        let last = log.next_switch(after).map_or(Epoch::MAX, |switch| switch - 1);
        let (mut entries, mut reached) = (log.entries(after + 1..=last), after);
        let mut net: HashMap<u128, i64> = HashMap::new();
        while let Some((epoch, change)) = entries.try_next().await?
            && (epoch == reached || net.len() < LOOK_AHEAD_ROWS)
        {
            for (index, row) in codec.encode(&change.columns, change.rows)?.iter().enumerate() {
                *net.entry(xxh3_128(row)).or_default() += change.weight(index);
            }
            reached = epoch;
        }
        Ok(Self(net))
    }

    pub(super) fn has_retractions(&self) -> bool {
        self.0.values().any(|weight| *weight < 0)
    }

    /// Whether they undo this change of an encoded row.
    pub(super) fn undo(&self, row: &[u8], weight: i64) -> bool {
        self.0.get(&xxh3_128(row)).is_some_and(|later| later.signum() == -weight)
    }
}
