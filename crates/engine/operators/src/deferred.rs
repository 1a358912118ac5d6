//! Lets an operator that emits only at barriers spill.
//!
//! To spill, it passes a *provisional* barrier, which stores its state but closes no time. What it
//! emits then is held back and netted with the rest, so readers see only the epoch's net change.

use arrow::array::BooleanArray;
use async_trait::async_trait;
use noetl_codec::{RowCodec, Rows};
use noetl_core::{Epoch, Result};
use noetl_pb::Barrier;
use noetl_state::PipelineState;
use noetl_stream::{Change, Frontier, MemoryBudget, NetRows, Operator, OperatorContext, Output};
use noetl_types::Type;

use crate::state::OutputBuffer;

const FIRST_GROUPS_AT_ONCE: u32 = 4;

/// An operator with one input, whose output waits for the barrier.
pub(crate) trait Deferred: Operator {
    /// Says whether the barriers that follow are provisional.
    fn set_provisional(&mut self, _provisional: bool) {}

    /// If loading every group of a change at once might not fit: each row's group, numbered from 0.
    fn large_groups(&self, _change: &Change) -> Result<Option<Vec<u32>>> {
        Ok(None)
    }
}

pub(crate) struct Spilling<O> {
    inner: O,
    state: PipelineState,
    memory: MemoryBudget,
    open_epoch: Epoch,
    /// Present once this epoch has spilled.
    held: Option<HeldRows>,
    groups_at_once: u32,
}

struct HeldRows {
    net: NetRows,
    /// Made from the first change.
    codec: Option<RowCodec>,
}

struct HoldingOutput<'a> {
    held: &'a mut HeldRows,
    max_bytes: usize,
    out: &'a mut dyn Output,
}

#[async_trait]
impl Output for HoldingOutput<'_> {
    async fn emit(&mut self, change: Change) -> Result<()> {
        if change.rows > 0 {
            let HeldRows { net, codec } = self.held;
            let codec = match codec {
                Some(codec) => codec,
                none => {
                    let types = change.columns.iter().map(|c| Type::from_arrow(c.data_type()));
                    none.insert(RowCodec::new(&types.collect::<Result<Vec<_>>>()?))
                }
            };
            let mut rows = Rows::default();
            codec.encode(&change.columns, change.rows, &mut rows)?;
            for (number, row) in rows.iter().enumerate() {
                net.add(row, row.len(), change.weight(number))?;
            }
            if net.memory_bytes() > self.max_bytes {
                net.spill()?;
            }
        }
        // An empty change goes nowhere, but lets the actor yield or be stopped.
        self.out.emit(Change::inserts(Vec::new(), 0)).await
    }
}

impl<O: Deferred + 'static> Spilling<O> {
    pub(crate) fn boxed(context: &OperatorContext, inner: O) -> Box<dyn Operator> {
        Box::new(Self {
            inner,
            state: context.state.clone(),
            memory: context.memory.clone(),
            open_epoch: context.state.open_epoch(),
            held: None,
            groups_at_once: FIRST_GROUPS_AT_ONCE,
        })
    }

    /// Passes on as many groups at a time as have lately fitted.
    async fn change_by_group(
        &mut self,
        change: Change,
        groups: Vec<u32>,
        out: &mut dyn Output,
    ) -> Result<()> {
        let (count, working_bytes) =
            (groups.iter().max().map_or(0, |last| last + 1), self.memory.working_bytes());
        let (mut start, mut loaded_bytes) = (0, 0);
        while start < count {
            let taken = start..start + self.groups_at_once;
            let rows: BooleanArray = groups.iter().map(|g| Some(taken.contains(g))).collect();
            let before = self.inner.memory_bytes();
            self.inner.change(0, change.filter(&rows)?, out).await?;
            let grown = self.inner.memory_bytes().saturating_sub(before);
            if grown > working_bytes / 2 {
                self.groups_at_once = self.groups_at_once.div_ceil(2);
            } else if taken.end <= count && grown < working_bytes / 4 {
                self.groups_at_once *= 2;
            }
            (start, loaded_bytes) = (taken.end, loaded_bytes + grown);
            if loaded_bytes > working_bytes && start < count {
                self.spill(out).await?;
                loaded_bytes = 0;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl<O: Deferred + 'static> Operator for Spilling<O> {
    async fn change(&mut self, input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        match self.inner.large_groups(&change)? {
            Some(groups) => self.change_by_group(change, groups, out).await,
            None => self.inner.change(input, change, out).await,
        }
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.open_epoch = at.epoch + 1;
        let Some(mut held) = self.held.take() else {
            return self.inner.barrier(at, frontier, out).await;
        };
        let max_bytes = self.memory.working_bytes();
        let mut holding = HoldingOutput { held: &mut held, max_bytes, out };
        self.inner.barrier(at, frontier, &mut holding).await?;
        // The operators below are about to need the memory.
        self.inner.evict();
        self.state.spill(at.epoch).await?;
        let HeldRows { mut net, codec: Some(codec) } = held else { return Ok(()) };
        let mut rows = OutputBuffer::default();
        for part in net.take()? {
            part?.changed().for_each(|(row, _, weight)| rows.push(row, None, weight));
            rows.flush(&|rows| codec.decode(rows), out).await?;
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.inner.memory_bytes()
    }

    fn evict(&mut self) {
        self.inner.evict();
    }

    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        let new = || HeldRows { net: NetRows::new(&self.memory), codec: None };
        let (held, max_bytes) = (self.held.get_or_insert_with(new), self.memory.working_bytes());
        let mut holding = HoldingOutput { held, max_bytes, out };
        let (provisional, mut frontier) =
            (Barrier { epoch: self.open_epoch, ..Barrier::default() }, Frontier::COMPLETE);
        self.inner.set_provisional(true);
        self.inner.barrier(&provisional, &mut frontier, &mut holding).await?;
        self.inner.set_provisional(false);
        self.inner.evict();
        held.net.spill()?;
        self.state.spill(self.open_epoch).await
    }
}
