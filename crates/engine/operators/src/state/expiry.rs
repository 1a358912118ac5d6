//! Frees an operator's state behind a watermark. A time is *closed* once no later change can have it.

use std::{ops::Range, sync::Arc};

use noetl_core::{Epoch, Result, Vnode};
use noetl_proto::{Barrier, TimeBound};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{Frontier, OperatorContext};

use super::SCAN_ENTRIES;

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

    /// In each vnode, deletes the keys whose bytes after the vnode are in `from..below`.
    pub(crate) async fn sweep(
        &self,
        table: &StateTable,
        [from, below]: [&[u8]; 2],
        epoch: Epoch,
        mut deleted: impl FnMut(&[u8], &[u8]) -> Result<()> + Send,
    ) -> Result<()> {
        if table.is_empty() {
            return Ok(());
        }
        let mut writes = WriteBatch::default();
        for vnode in self.vnodes.iter() {
            let [from, below] = [from, below].map(|rest| [&vnode.to_be_bytes(), rest].concat());
            let mut cursor = table.scan(&from, Some(&below));
            while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
                for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                    writes.delete(key);
                    deleted(key, value)?;
                }
            }
        }
        table.write(epoch, writes);
        Ok(())
    }
}

/// The value, in microseconds, below which a bounded column is closed as of this barrier.
fn closed_below(bound: &TimeBound, barrier: &Barrier) -> Option<i64> {
    let least = bound.watermark_nodes.iter().map(|node| barrier.watermarks.get(node)).min()??;
    Some(least.saturating_sub(bound.lag_micros))
}
