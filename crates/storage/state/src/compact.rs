//! Merges runs, as a stream: it holds a few blocks of each input and one run of output.
//!
//! A large merge is split into *shares*, which each take a range of every table's vnodes, and run
//! on cores of their own.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures::future::try_join_all;
use noetl_codec::VNODE_BYTES;
use noetl_core::{Epoch, MB, RELATION_LOG_SLOT, Result, TableId, table_id, table_node};
use noetl_pb::{Merge, Run, Tree};
use tokio_util::task::AbortOnDropHandle;

use crate::{RowDecoder, Snapshot, StateStore, lookup, run::RunBuilder};

/// The merge yields to other tasks, and can be cancelled, each time that it has read this much.
const SLICE_BYTES: usize = 256 << 10;
/// A table gets one more share for each of these.
const BYTES_PER_SHARE: u64 = 8 * MB;

/// What one share merges of one table.
struct KeyRange {
    table: TableId,
    from: Vec<u8>,
    below: Option<Vec<u8>>,
    uncached: bool,
    decoder: Option<RowDecoder>,
}

impl StateStore {
    /// Merges the input runs on up to `cores` cores. It uploads and returns the runs that replace
    /// them, of which there may be none. Tables that have a decoder are copied by column too, if
    /// the merge reaches the oldest run.
    pub async fn merge(
        &self,
        lease: u64,
        merge: &Merge,
        decoders: &HashMap<TableId, RowDecoder>,
        cores: usize,
    ) -> Result<Vec<Run>> {
        let inputs =
            self.snapshot(merge.pipeline, Tree { runs: merge.inputs.clone() }, Arc::new(()));
        let max_epoch = merge.inputs.iter().map(|run| run.max_epoch).max().unwrap_or(0);
        let live: BTreeSet<u64> = merge.live_nodes.iter().copied().collect();
        let stored = merge.inputs.iter().flat_map(|run| &run.tables).map(|stored| stored.table);
        let tables: BTreeSet<_> =
            stored.filter(|table| live.contains(&table_node(*table))).collect();

        let mut shares: Vec<_> = (0..cores.max(1)).map(|_| Vec::new()).collect();
        for table in tables {
            let indexes = lookup::indexes(&inputs, &inputs.runs_of(table)).await?;
            let uncached = indexes[0].sections.iter().any(|s| s.table == table && s.uncached);
            let decoder = decoders.get(&table).filter(|_| merge.bottom);
            let sections = indexes.iter().flat_map(|index| &index.sections);
            let starts = sections.filter(|s| s.table == table).map(|s| &s.start[..]).collect();
            let count = (inputs.stored_bytes(table) / BYTES_PER_SHARE + 1).min(shares.len() as u64);
            let bounds = share_bounds(first_kept_key(merge, table), starts, count as usize);
            for (share, from) in bounds.iter().enumerate() {
                let (from, below) = (from.clone(), bounds.get(share + 1).cloned());
                let decoder = decoder.cloned();
                shares[share].push(KeyRange { table, from, below, uncached, decoder });
            }
        }
        let tasks = shares.into_iter().filter(|ranges| !ranges.is_empty()).map(|ranges| {
            let builder = RunBuilder::new(lease, merge.target_level, max_epoch, self.0.run_bytes);
            let share = merge_share(inputs.clone(), ranges, builder, merge.bottom);
            let task = AbortOnDropHandle::new(tokio::spawn(share));
            async { task.await? }
        });
        Ok(try_join_all(tasks).await?.concat())
    }
}

/// The first key of each of up to `count` shares of about equal size, from those of the sections.
fn share_bounds(first: Vec<u8>, mut starts: Vec<&[u8]>, count: usize) -> Vec<Vec<u8>> {
    starts.sort_unstable();
    let later = (1..count).filter_map(|n| starts.get(n * starts.len() / count)?.get(..VNODE_BYTES));
    let later = later.filter(|vnode| **vnode > *first).map(<[u8]>::to_vec);
    let mut bounds: Vec<_> = [first.clone()].into_iter().chain(later).collect();
    bounds.dedup();
    bounds
}

async fn merge_share(
    inputs: Snapshot,
    ranges: Vec<KeyRange>,
    mut builder: RunBuilder,
    bottom: bool,
) -> Result<Vec<Run>> {
    let (store, mut outputs) = (&inputs.store().0, Vec::new());
    for KeyRange { table, from, below, uncached, decoder } in ranges {
        builder.start_table(table, uncached);
        if let Some(decoder) = decoder {
            builder.copy_columns(decoder);
        }
        let mut cursor = inputs.table(table).scan(&from, below.as_deref());
        let mut more = true;
        while more {
            let mut bytes = 0;
            let slice = cursor.visit(|(key, value)| {
                if value.is_some() || !bottom {
                    builder.add((key, value));
                }
                bytes += key.len() + value.map_or(0, <[u8]>::len);
                bytes < SLICE_BYTES
            });
            more = slice.await?;
            for run in builder.take_finished() {
                outputs.push(run.upload(store).await?);
            }
            tokio::task::yield_now().await;
        }
    }
    for run in builder.finish() {
        outputs.push(run.upload(store).await?);
    }
    Ok(outputs)
}

/// Where a table starts once the entries of a change log that have been read are left out.
fn first_kept_key(merge: &Merge, table: TableId) -> Vec<u8> {
    let node = table_node(table);
    let trimmed = merge.trimmed_logs.get(&node).filter(|_| table == table_id(node, 0));
    let is_relation_log = table == table_id(node, RELATION_LOG_SLOT);
    let trimmed = trimmed.or(merge.trimmed_relation_logs.get(&node).filter(|_| is_relation_log));
    trimmed.map_or(Vec::new(), |epoch| log_key_after(*epoch))
}

/// The first key of a change log after `epoch`. A log's keys start with vnode 0, then the epoch.
fn log_key_after(epoch: Epoch) -> Vec<u8> {
    [&[0, 0][..], &epoch.saturating_add(1).to_be_bytes()].concat()
}
