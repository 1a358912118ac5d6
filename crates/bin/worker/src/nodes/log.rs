//! The ends of a pipeline: a change log for one reader, or nothing.

use async_trait::async_trait;
use noetl_core::{MB, Result};
use noetl_proto::Barrier;
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};

use crate::changelog;

/// A reader takes an epoch whole, so past this an actor asks for the barrier that ends it.
const EPOCH_BYTES: usize = 32 * MB as usize;

pub(super) struct Log {
    context: OperatorContext,
    changes: Vec<Change>,
    bytes: usize,
}

impl Log {
    pub(super) fn new(context: &OperatorContext) -> Self {
        Self { context: context.clone(), changes: Vec::new(), bytes: 0 }
    }
}

#[async_trait]
impl Operator for Log {
    async fn change(&mut self, _input: usize, change: Change, _out: &mut dyn Output) -> Result<()> {
        self.bytes += change.memory_bytes().max(1);
        self.changes.push(change);
        if self.bytes > EPOCH_BYTES {
            self.context.signals.request_barrier();
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        _frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if self.changes.is_empty() {
            return Ok(());
        }
        let actor = self.context.vnodes[0];
        let mut batch = WriteBatch::default();
        for (sequence, change) in self.changes.drain(..).enumerate() {
            batch.put(&changelog::key(barrier.epoch, actor, sequence as u32), &change.encode()?);
        }
        self.context.table(changelog::SLOT).write(barrier.epoch, batch);
        report_growth(&self.context, std::mem::take(&mut self.bytes));
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.bytes
    }
}

/// Keeps nothing, but lets meta see in which epochs its input changed.
pub(super) struct Discard {
    context: OperatorContext,
    changed: bool,
}

impl Discard {
    pub(super) fn new(context: &OperatorContext) -> Self {
        Self { context: context.clone(), changed: false }
    }
}

#[async_trait]
impl Operator for Discard {
    async fn change(
        &mut self,
        _input: usize,
        _change: Change,
        _out: &mut dyn Output,
    ) -> Result<()> {
        self.changed = true;
        Ok(())
    }

    async fn barrier(
        &mut self,
        _barrier: &Barrier,
        _frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if std::mem::take(&mut self.changed) {
            report_growth(&self.context, 0);
        }
        Ok(())
    }
}

fn report_growth(context: &OperatorContext, bytes: usize) {
    context.signals.report(|report| _ = report.log_bytes.insert(context.node.id, bytes as u64));
}
