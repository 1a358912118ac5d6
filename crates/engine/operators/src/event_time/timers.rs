//! Tells which groups have state to free, once the watermark has closed a time. A stored key is
//! `vnode | time | the rest of the group`.

use std::collections::BTreeSet;

use noetl_core::{Epoch, Result, Vnode};
use noetl_pb::{Barrier, TimeBound};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{Frontier, OperatorContext};

use super::timeline::time_bytes;
use crate::state::{Expiry, Sweep};

const SLOT: u8 = 2;
const VNODE_BYTES: usize = size_of::<Vnode>();

pub(super) struct Timers {
    table: StateTable,
    expiry: Expiry,
    unsaved: WriteBatch,
}

pub(super) struct Due {
    /// Every earlier time is closed.
    pub closed: i64,
    sweep: Sweep,
}

impl Timers {
    pub(super) fn new(context: &OperatorContext, bound: &TimeBound) -> Self {
        Self {
            table: context.table(SLOT),
            expiry: Expiry::new(context, bound),
            unsaved: WriteBatch::default(),
        }
    }

    pub(super) fn set(&mut self, group: &[u8], time: i64) {
        let (vnode, key) = group.split_at(VNODE_BYTES);
        self.unsaved.put(&[vnode, &time_bytes(time), key].concat(), &[1]);
    }

    pub(super) fn save(&mut self, epoch: Epoch) {
        self.table.write(epoch, std::mem::take(&mut self.unsaved));
    }

    /// `None` if the barrier closes no time.
    pub(super) fn advance(&mut self, barrier: &Barrier, frontier: &Frontier) -> Option<Due> {
        self.expiry.advance(barrier, frontier);
        let [from, closed] = self.expiry.closing()?;
        Some(Due {
            closed,
            sweep: self.expiry.sweep(
                &self.table,
                [&time_bytes(from), &time_bytes(closed)],
                barrier.epoch,
            ),
        })
    }
}

impl Due {
    /// Some more of the groups.
    pub(super) async fn next(&mut self) -> Result<Option<BTreeSet<Vec<u8>>>> {
        let group =
            |key: &[u8]| [&key[..VNODE_BYTES], &key[VNODE_BYTES + size_of::<i64>()..]].concat();
        Ok(self.sweep.next().await?.map(|timers| timers.keys.iter().map(group).collect()))
    }
}
