//! The ends of a pipeline: a change log, or nothing.

use std::ops::Range;

use async_trait::async_trait;
use noetl_core::{MB, RELATION_LOG_SLOT, Result, table_id};
use noetl_pb::{Barrier, Node};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output, SpillFile};
use prost::Message;

use super::relation_logs::RelationLogs;
use crate::changelog::{self, Reference};

/// A reader takes an epoch whole, so past this an actor asks for the barrier that ends it.
const EPOCH_BYTES: usize = 32 * MB as usize;

/// Writes a relation's log, or one reader's.
pub(super) struct Log {
    context: OperatorContext,
    table: StateTable,
    is_readers: bool,
    /// The relation's log that has the same changes, once any backfill has ended.
    reference: Option<Reference>,
    /// Whether this epoch's changes are kept here.
    keeps_changes: bool,
    /// This epoch's first changes, encoded. Their keys need the epoch, which only the barrier tells.
    spilled: Option<(SpillFile, Vec<Range<u64>>)>,
    changes: Vec<Change>,
    held_bytes: usize,
    bytes: usize,
}

impl Log {
    pub(super) fn new(context: &OperatorContext, logs: &RelationLogs) -> Self {
        let (relation, reader) = (logs.written_by(context.node.id), logs.reader(context.node.id));
        Self {
            context: context.clone(),
            table: match relation {
                Some(relation) => context.state.table(table_id(relation, RELATION_LOG_SLOT)),
                None => context.table(changelog::SLOT),
            },
            is_readers: relation.is_none(),
            reference: reader.map(|reader| reader.reference.clone()),
            keeps_changes: reader.is_none_or(|reader| reader.backfills),
            spilled: None,
            changes: Vec::new(),
            held_bytes: 0,
            bytes: 0,
        }
    }

    async fn save(&mut self, barrier: &Barrier) -> Result<()> {
        let (actor, mut sequences) = (self.context.vnodes[0], 0..);
        if let Some((file, extents)) = self.spilled.take() {
            for (extent, sequence) in extents.into_iter().zip(&mut sequences) {
                let mut batch = WriteBatch::default();
                batch.put(&changelog::key(barrier.epoch, actor, sequence), &file.read(extent)?);
                self.table.write_and_spill(barrier.epoch, batch).await?;
            }
        }
        let mut batch = WriteBatch::default();
        self.held_bytes = 0;
        for (change, sequence) in self.changes.drain(..).zip(sequences) {
            batch.put(&changelog::key(barrier.epoch, actor, sequence), &change.encode()?);
        }
        if let Some(reference) = self.reference.as_ref().filter(|_| !self.keeps_changes) {
            let key = changelog::key(barrier.epoch, actor, changelog::REFERENCE_SEQUENCE);
            batch.put(&key, &reference.encode_to_vec());
            let (log, relation) = (self.context.node.id, reference.relation);
            self.context
                .signals
                .report(|report| _ = report.referred_relations.insert(log, relation));
        }
        self.table.write(barrier.epoch, batch);
        let bytes = std::mem::take(&mut self.bytes);
        if self.is_readers {
            report_growth(&self.context, bytes);
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for Log {
    async fn change(&mut self, _input: usize, change: Change, _out: &mut dyn Output) -> Result<()> {
        let bytes = change.memory_bytes().max(1);
        self.bytes += bytes;
        if self.keeps_changes {
            self.held_bytes += bytes;
            self.changes.push(change);
        }
        if self.bytes > EPOCH_BYTES {
            self.context.signals.request_barrier();
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        _out: &mut dyn Output,
    ) -> Result<()> {
        if self.bytes > 0 {
            self.save(barrier).await?;
        }
        self.keeps_changes &= self.reference.is_none() || frontier.backfilling;
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.held_bytes
    }

    async fn spill(&mut self, _out: &mut dyn Output) -> Result<()> {
        let (file, extents) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((SpillFile::new(self.context.memory.spill_folder())?, Vec::new())),
        };
        for change in self.changes.drain(..) {
            extents.push(file.append(&change.encode()?)?);
        }
        self.held_bytes = 0;
        Ok(())
    }

    /// What it refers to depends on the nodes above it.
    fn takes_over(&mut self, _: &Node, _: &Node) -> bool {
        false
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
