//! The layout of a change log, and how it is read.
//!
//! Every entry is in vnode 0, under `epoch | the writing actor's first vnode | sequence`, and holds
//! one encoded change. So an epoch is one range, in an order that never changes once committed.
//!
//! A relation's changes are logged once, however many readers it has. Each reader has a log too,
//! which is its cursor: it holds the rows of its backfill, and after that only a [`Reference`] for
//! each epoch and actor. One that computes its own rows holds those.
//!
//! An epoch in which the log's input was replaced also has the rows of that `Switch`.

use std::ops::RangeInclusive;

use async_stream::try_stream;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use noetl_core::{Epoch, Error, RELATION_LOG_SLOT, Result, Vnode, table_id};
use noetl_pb::{Relation, Switch};
use noetl_serve::Committed;
use noetl_state::Snapshot;
use noetl_stream::Change;
use noetl_tables::RelationReader;
use prost::Message;

use crate::state::snapshot_of;

pub(crate) type Changes = BoxStream<'static, Result<Change>>;

pub(crate) const SLOT: u8 = 0;
/// The sequence of an entry that holds a [`Reference`].
pub(crate) const REFERENCE_SEQUENCE: u32 = u32::MAX;
const ENTRIES_AT_ONCE: usize = 16;

/// Stands for a relation's entries of the same epoch and actor. It is a stored format.
#[derive(Clone, Message)]
pub(crate) struct Reference {
    /// The node that stores the relation.
    #[prost(uint64, tag = "1")]
    pub(crate) relation: u64,
    /// Those that the reader takes.
    #[prost(uint32, repeated, tag = "2")]
    pub(crate) columns: Vec<u32>,
}

pub(crate) fn key(epoch: Epoch, actor: Vnode, sequence: u32) -> Vec<u8> {
    [&[0, 0][..], &epoch.to_be_bytes(), &actor.to_be_bytes(), &sequence.to_be_bytes()].concat()
}

fn epoch_of(key: &[u8]) -> Result<Epoch> {
    let epoch = key.get(2..).and_then(|rest| rest.first_chunk());
    Ok(Epoch::from_be_bytes(
        *epoch.ok_or_else(|| Error::corrupt("a change log's key is cut short"))?,
    ))
}

/// The entries of a relation's log whose keys start with `prefix`. There is always one.
fn referred(snapshot: &Snapshot, reference: Reference, prefix: &[u8]) -> Changes {
    let table = snapshot.table(table_id(reference.relation, RELATION_LOG_SLOT));
    let (mut cursor, mut is_missing) = (table.scan_prefix(prefix), true);
    Box::pin(try_stream! {
        while let Some(entries) = cursor.next(ENTRIES_AT_ONCE).await? {
            for value in entries.values.iter() {
                let change = Change::decode(Bytes::copy_from_slice(value))?;
                is_missing = false;
                yield change.with_columns(change.pick(&reference.columns));
            }
        }
        if is_missing {
            Err(Error::corrupt("a relation's change log lacks an epoch that a reader needs"))?;
        }
    })
}

/// One reader's log, as of one view.
pub(crate) struct ChangeLog {
    snapshot: Snapshot,
    node: u64,
    vnode_count: u16,
    /// Oldest first. One that is not committed yet has the highest epoch that there is.
    pub(crate) switches: Vec<(Epoch, Switch)>,
}

impl ChangeLog {
    pub(crate) fn open(view: &Committed, pipeline: u64, node: u64) -> Result<Self> {
        let progress = view.progress.get(&pipeline);
        let dated = |switch: &Switch| {
            (progress.and_then(|now| now.epoch_of(switch)).unwrap_or(Epoch::MAX), switch.clone())
        };
        let all =
            view.pipelines.iter().filter(|own| own.id == pipeline).flat_map(|own| own.switches());
        Ok(Self {
            snapshot: snapshot_of(view, pipeline)?,
            node,
            vnode_count: view.vnode_count,
            switches: all
                .filter(|(log, _)| *log == node)
                .map(|(_, switch)| dated(switch))
                .collect(),
        })
    }

    /// The epoch of the first switch after an epoch.
    pub(crate) fn next_switch(&self, after: Epoch) -> Option<Epoch> {
        self.switches.iter().map(|(epoch, _)| *epoch).find(|epoch| *epoch > after)
    }

    /// The first epoch after `after` that has entries or a switch.
    pub(crate) async fn next_epoch(&self, after: Epoch) -> Result<Option<Epoch>> {
        let table = self.snapshot.table(table_id(self.node, SLOT));
        let first = table.scan(&key(after.saturating_add(1), 0, 0), None).next(1).await?;
        let written = first.map(|first| epoch_of(first.keys.get(0))).transpose()?;
        Ok(written.into_iter().chain(self.next_switch(after)).min().filter(|at| *at != Epoch::MAX))
    }

    /// The log's own entries in these epochs, each with its epoch.
    pub(crate) fn entries(
        &self,
        epochs: RangeInclusive<Epoch>,
    ) -> BoxStream<'static, Result<(Epoch, Change)>> {
        let (from, below) = (key(*epochs.start(), 0, 0), key(epochs.end().saturating_add(1), 0, 0));
        let mut cursor = self.snapshot.table(table_id(self.node, SLOT)).scan(&from, Some(&below));
        let snapshot = self.snapshot.clone();
        Box::pin(try_stream! {
            while let Some(entries) = cursor.next(ENTRIES_AT_ONCE).await? {
                for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                    let epoch = epoch_of(key)?;
                    let Some(prefix) = key.strip_suffix(&REFERENCE_SEQUENCE.to_be_bytes()) else {
                        yield (epoch, Change::decode(Bytes::copy_from_slice(value))?);
                        continue;
                    };
                    let reference = Reference::decode(value).map_err(Error::corrupt)?;
                    for await change in referred(&snapshot, reference, prefix) {
                        yield (epoch, change?);
                    }
                }
            }
        })
    }

    /// Everything in these epochs, but for the rows that a switch has `removed`.
    pub(crate) fn changes(&self, epochs: RangeInclusive<Epoch>) -> Result<Changes> {
        let within = self.switches.iter().filter(|(epoch, _)| epochs.contains(epoch));
        let differences = within.flat_map(|(_, switch)| &switch.difference);
        let mut parts = differences.map(|rows| self.rows_of(rows)).collect::<Result<Vec<_>>>()?;
        parts.push(self.entries(epochs).map_ok(|(_, change)| change).boxed());
        Ok(futures::stream::iter(parts).flatten().boxed())
    }

    pub(crate) fn rows_of(&self, relation: &Relation) -> Result<Changes> {
        Ok(RelationReader::new(self.snapshot.clone(), relation, self.vnode_count)?.changes())
    }
}
