//! The one shape that every operator has: changes and barriers go in, and changes come out.
//!
//! Sources stand still until their first barrier, but what an operator emits at that barrier
//! reaches the next one ahead of it. An operator writes state at a barrier or when it spills, and
//! what it has written by the end of a barrier is all that it will find after a crash.
//!
//! When the plan changes, an operator whose node is unchanged goes on in the next generation. To it,
//! the old generation's last barrier and the new one's first are two barriers like any others.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use noetl_core::{Error, Result, Vnode, table_id};
use noetl_pb::{Barrier, Column, Node};
use noetl_state::{PipelineState, StateTable};

use crate::{Change, Derivation, MemoryBudget, Origin, Signals};

#[async_trait]
pub trait Operator: Send {
    /// Takes a change on one of its inputs. Only a source keeps this default.
    async fn change(
        &mut self,
        _input: usize,
        _change: Change,
        _out: &mut dyn Output,
    ) -> Result<()> {
        Err(Error::internal("a source was given an input"))
    }

    /// Before [`Self::barrier`]: the frontier of one of the channels of an input.
    fn input_frontier(&mut self, _input: usize, _frontier: &Frontier) {}

    /// Emits what was held back, and writes what is dirty under `barrier.epoch`. `frontier` comes
    /// in as that of the inputs together, and goes on as the operator leaves it.
    async fn barrier(
        &mut self,
        _barrier: &Barrier,
        _frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        Ok(())
    }

    /// About how much memory its state takes. Asked often, so it must not walk the state.
    fn memory_bytes(&self) -> usize {
        0
    }

    /// Frees the state that can be read back. Called only straight after a barrier.
    fn evict(&mut self) {}

    /// Frees what memory it can between two changes. The epoch's net output must stay the same.
    async fn spill(&mut self, _out: &mut dyn Output) -> Result<()> {
        Ok(())
    }

    /// For an operator that works of its own accord: ready when [`Self::produce`] has work.
    fn poll_ready(&mut self, _context: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    async fn produce(&mut self, _out: &mut dyn Output) -> Result<()> {
        Ok(())
    }

    /// Keeps barriers out, for a source in the middle of a transaction.
    fn holds_barrier(&self) -> bool {
        false
    }

    /// Whether it goes on as the operator of `node` in the next generation, after running `before`.
    /// Their columns, vnodes and error handling are the same. If not, a new operator is built.
    fn takes_over(&mut self, before: &Node, node: &Node) -> bool {
        std::ptr::eq(before, node) || before.op == node.op
    }
}

/// Where an operator's changes go. It waits while downstream has no room, and drops empty changes.
#[async_trait]
pub trait Output: Send {
    async fn emit(&mut self, change: Change) -> Result<()>;

    /// The same, for rows that each stand for one row of the operator's input.
    async fn emit_derived(&mut self, change: Change, _from: Derivation<'_>) -> Result<()> {
        self.emit(change).await
    }

    /// Of the change that the operator is handling, if that was emitted as derived.
    fn origin(&self) -> Option<&Origin<'_>> {
        None
    }
}

#[async_trait]
impl Output for Vec<Change> {
    async fn emit(&mut self, change: Change) -> Result<()> {
        self.extend((change.rows > 0).then_some(change));
        Ok(())
    }
}

/// How far the current reads have got on an edge, at a barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frontier {
    /// The edge has carried every row that the reads will bring.
    pub complete: bool,
    /// A read set a row aside.
    pub faulty: bool,
    /// A read returned at least one row.
    pub any_rows: bool,
    /// The least watermark that the actors upstream enforce from this barrier on. It is an epoch
    /// ahead of the barrier's own.
    pub watermark: i64,
    /// The event time that the slowest partition upstream has reached, of those that are not idle.
    /// The next watermark downstream does not pass it.
    pub slowest_time: i64,
    /// Between a Read and its table: the read that rows belong to, which is an earlier one than the
    /// barrier's if that only adds to it. Elsewhere 0.
    pub continued_read: u64,
    /// Stored rows are still to come in key order, however far behind a watermark they are. No state
    /// may be freed by time meanwhile.
    pub backfilling: bool,
}

impl Frontier {
    /// The frontier of a node with no inputs, and the neutral value for `merge`.
    pub const COMPLETE: Self = Self {
        complete: true,
        faulty: false,
        any_rows: false,
        watermark: i64::MAX,
        slowest_time: i64::MAX,
        continued_read: 0,
        backfilling: false,
    };

    /// The read of a source that rows belong to from this barrier on, if one is current.
    pub fn read_of(&self, source_node: u64, barrier: &Barrier) -> Option<u64> {
        let current = *barrier.reads.get(&source_node)?;
        Some(if self.continued_read == 0 { current } else { self.continued_read })
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            complete: self.complete && other.complete,
            faulty: self.faulty || other.faulty,
            any_rows: self.any_rows || other.any_rows,
            watermark: self.watermark.min(other.watermark),
            slowest_time: self.slowest_time.min(other.slowest_time),
            continued_read: self.continued_read.max(other.continued_read),
            backfilling: self.backfilling || other.backfilling,
        }
    }
}

/// What one actor's operator is built from.
#[derive(Clone)]
pub struct OperatorContext {
    pub node: Arc<Node>,
    /// The columns of each input.
    pub inputs: Vec<Vec<Column>>,
    /// The vnodes that this actor owns, ascending; just vnode 0 for a single node.
    pub vnodes: Arc<[Vnode]>,
    pub vnode_count: u16,
    pub state: PipelineState,
    pub signals: Signals,
    pub memory: MemoryBudget,
}

impl OperatorContext {
    /// One of the node's four state tables. An actor touches only the keys of its own vnodes.
    pub fn table(&self, slot: u8) -> StateTable {
        self.state.table(table_id(self.node.id, slot))
    }
}
