//! A lookup join. A left row meets the right rows of its key once, in the epoch in which it comes.
//!
//! While the right side is being read or filled it would give too few rows, so left rows are then
//! stored, and wait.

use async_trait::async_trait;
use noetl_core::{Epoch, Result, Vnode};
use noetl_pb::{Barrier, TemporalJoin};
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};

use super::{
    pairs::Pairs,
    timeline::{Groups, Timeline, split_nulls},
};
use crate::state::{SCAN_ENTRIES, ValueReader};

pub(crate) struct LookupJoin {
    context: OperatorContext,
    sides: [Timeline; 2],
    keys: [Vec<u32>; 2],
    pairs: Pairs,
    /// Whether the right side is, by the channels that have passed the next barrier.
    is_whole: bool,
    may_have_waiting_rows: bool,
    open_epoch: Epoch,
}

impl LookupJoin {
    pub(crate) fn new(context: &OperatorContext, plan: &TemporalJoin) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            sides: [
                Timeline::new(context, 0, &plan.left_keys)?,
                Timeline::new(context, 1, &plan.right_keys)?,
            ],
            keys: [plan.left_keys.clone(), plan.right_keys.clone()],
            pairs: Pairs::new(context, plan.is_outer)?,
            is_whole: true,
            may_have_waiting_rows: true,
            open_epoch: context.state.open_epoch(),
        })
    }

    async fn join(&mut self, left: &Groups, out: &mut dyn Output) -> Result<()> {
        for (group, rows) in left {
            let partners = self.sides[1].load(group, 0, |_| true).await?;
            for ((_, row), weight) in rows {
                for ((_, partner), copies) in &partners {
                    self.pairs.push(row, Some(partner), weight * copies, out).await?;
                }
                if partners.is_empty() {
                    self.pairs.push(row, None, *weight, out).await?;
                }
            }
        }
        self.pairs.flush(out).await
    }

    async fn apply(&mut self, can_join: bool, out: &mut dyn Output) -> Result<()> {
        let [left, right] = self.sides.each_mut().map(Timeline::take_pending);
        self.sides[1].store(self.open_epoch, &right).await?;
        self.may_have_waiting_rows |= !can_join;
        if can_join {
            self.join(&left, out).await
        } else {
            self.sides[0].store(self.open_epoch, &left).await
        }
    }

    async fn join_waiting_rows(&mut self, vnode: Vnode, out: &mut dyn Output) -> Result<()> {
        let (table, end) =
            (self.sides[0].table.clone(), vnode.checked_add(1).map(Vnode::to_be_bytes));
        let mut cursor = table.scan(&vnode.to_be_bytes(), end.as_ref().map(|end| &end[..]));
        while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
            let (mut waiting, mut batch) = (Groups::new(), WriteBatch::default());
            for ((group, row), (key, value)) in self.sides[0]
                .split_keys(&entries.keys)?
                .into_iter()
                .zip(entries.keys.iter().zip(entries.values.iter()))
            {
                waiting
                    .entry(group.to_vec())
                    .or_default()
                    .insert((0, row.to_vec()), ValueReader::new(value).int()?);
                batch.delete(key);
            }
            self.join(&waiting, out).await?;
            table.write_and_spill(self.open_epoch, batch).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for LookupJoin {
    async fn change(&mut self, input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let (change, unmatched) = split_nulls(change, &self.keys[input])?;
        self.sides[input].add(&change, |_| 0)?;
        if input == 0 { self.pairs.emit_unmatched(unmatched, out).await } else { Ok(()) }
    }

    fn input_frontier(&mut self, input: usize, frontier: &Frontier) {
        self.is_whole &= input == 0 || frontier.complete && !frontier.backfilling;
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let is_whole = std::mem::replace(&mut self.is_whole, true);
        self.open_epoch = barrier.epoch;
        self.apply(is_whole, out).await?;
        if is_whole
            && std::mem::take(&mut self.may_have_waiting_rows)
            && !self.sides[0].table.is_empty()
        {
            for vnode in self.context.vnodes.clone().iter() {
                self.join_waiting_rows(*vnode, out).await?;
            }
        }
        // The rows that wait may be behind the watermark by the time that they go on.
        frontier.backfilling |= !is_whole;
        self.open_epoch += 1;
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.sides.iter().map(Timeline::memory_bytes).sum()
    }

    /// In the middle of an epoch the right side may have lost a row whose replacement is yet to come.
    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        self.apply(false, out).await
    }
}
