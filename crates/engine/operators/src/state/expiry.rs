//! Frees an operator's state behind a watermark. A time is *closed* once no later change can have it.

use std::{ops::Range, sync::Arc};

use noetl_core::{Epoch, Result, Vnode};
use noetl_pb::{Barrier, TimeBound};
use noetl_state::{BATCH_BYTES, Cursor, Entries, StateTable, WriteBatch};
use noetl_stream::{Frontier, OperatorContext};

use super::SCAN_ENTRIES;

const SWEPT_AT_ONCE: usize = if cfg!(test) { 2 } else { 8 * SCAN_ENTRIES };

pub(crate) struct Expiry {
    bound: TimeBound,
    vnodes: Arc<[Vnode]>,
    /// The times that the latest barrier closed.
    closing: Range<i64>,
}

impl Expiry {
    pub(crate) fn new(context: &OperatorContext, bound: &TimeBound) -> Self {
        Self { bound: bound.clone(), vnodes: context.vnodes.clone(), closing: i64::MIN..i64::MIN }
    }

    pub(crate) fn advance(&mut self, barrier: &Barrier, frontier: &Frontier) {
        // The barrier has the watermarks of the last checkpoint. The frontier's is an epoch newer,
        // but is `i64::MAX` where no watermark is upstream.
        let newer = (frontier.watermark != i64::MAX)
            .then(|| frontier.watermark.saturating_sub(self.bound.lag_micros));
        let closed = closed_below(&self.bound, barrier).max(newer).unwrap_or(i64::MIN);
        let closed = if frontier.backfilling { i64::MIN } else { closed };
        self.closing = self.closing.end..closed.max(self.closing.end);
    }

    #[inline]
    pub(crate) fn is_closed(&self, time: i64) -> bool {
        time < self.closing.end
    }

    /// The start and the end of the times that the latest barrier closed, if it closed any.
    pub(crate) fn closing(&self) -> Option<[i64; 2]> {
        (!self.closing.is_empty()).then_some([self.closing.start, self.closing.end])
    }

    /// Starts to delete, in each vnode, the keys whose bytes after the vnode are in `from..below`.
    pub(crate) fn sweep(&self, table: &StateTable, range: [&[u8]; 2], epoch: Epoch) -> Sweep {
        let vnodes = if table.is_empty() { Vec::new() } else { self.vnodes.to_vec() };
        let (table, range) = (table.clone(), range.map(<[u8]>::to_vec));
        Sweep { table, range, epoch, vnodes, cursor: None }
    }
}

pub(crate) struct Sweep {
    table: StateTable,
    range: [Vec<u8>; 2],
    epoch: Epoch,
    /// Those that it has yet to start.
    vnodes: Vec<Vnode>,
    cursor: Option<Cursor>,
}

impl Sweep {
    /// Deletes some more entries, and returns them.
    pub(crate) async fn next(&mut self) -> Result<Option<Entries>> {
        let (mut deleted, mut writes) = (Entries::default(), WriteBatch::default());
        while deleted.keys.len() < SWEPT_AT_ONCE && deleted.values.bytes().len() < BATCH_BYTES {
            let cursor = match &mut self.cursor {
                Some(cursor) => cursor,
                none => {
                    let Some(vnode) = self.vnodes.pop().map(Vnode::to_be_bytes) else { break };
                    let [from, below] = self.range.each_ref().map(|r| [&vnode, &r[..]].concat());
                    none.insert(self.table.scan(&from, Some(&below)))
                }
            };
            let Some(entries) = cursor.next(SCAN_ENTRIES).await? else {
                self.cursor = None;
                continue;
            };
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                writes.delete(key);
                deleted.keys.push(key);
                deleted.values.push(value);
            }
        }
        self.table.write_and_spill(self.epoch, writes).await?;
        Ok(Some(deleted).filter(|deleted| !deleted.keys.is_empty()))
    }
}

/// The value, in microseconds, below which a bounded column is closed as of this barrier.
fn closed_below(bound: &TimeBound, barrier: &Barrier) -> Option<i64> {
    let least = bound.watermark_nodes.iter().map(|node| barrier.watermarks.get(node)).min()??;
    Some(least.saturating_sub(bound.lag_micros))
}
