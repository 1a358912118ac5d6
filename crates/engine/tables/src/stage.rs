//! Lets a relation be computed again from nothing, while its readers see only the difference.
//!
//! Rows are kept in the stage's own table until the input is complete. A scan then compares that
//! table with the target's, emits what differs, and empties it. Changes to keys already scanned
//! pass straight through.

use std::{cmp::Ordering, sync::Arc, time::Duration};

use arrow::compute::not;
use async_trait::async_trait;
use noetl_codec::Rows;
use noetl_core::{Epoch, Result, table_id};
use noetl_pb::{Barrier, Node};
use noetl_state::{Cursor, Entries, StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output, Signals};

use crate::{
    layout::{RelationCodec, StoredRows},
    materialize::RowWriter,
    scan::{ResumableScan, SliceBudget},
};

// Generous, so that all but very large relations change from old to new in one epoch.
const SLICE_TIME: Duration = Duration::from_secs(2);
const SLICE_ROWS: usize = 128 * BATCH_ROWS;

pub(crate) struct Stage {
    node: Arc<Node>,
    signals: Signals,
    staged: RowWriter,
    target: StateTable,
    /// Nothing was stored, here or in the target, when the actor started.
    started_empty: bool,
    scan: ResumableScan,
}

impl Stage {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Stage) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        let (staged, target) =
            (context.table(0), context.state.table(table_id(plan.target_node, 0)));
        Ok(Self {
            node: context.node.clone(),
            signals: context.signals.clone(),
            started_empty: staged.is_empty() && target.is_empty(),
            scan: ResumableScan::new(context.table(1), codec.vnodes_of(context)),
            staged: RowWriter::new(codec, context),
            target,
        })
    }

    async fn emit_slice(&mut self, epoch: Epoch, out: &mut dyn Output) -> Result<()> {
        let mut budget = SliceBudget::new(SLICE_TIME, SLICE_ROWS);
        while let Some(vnode) = self.scan.next_vnode() {
            let mut old = BufferedCursor::new(self.scan.cursor(vnode, &self.target));
            let mut new = BufferedCursor::new(self.scan.cursor(vnode, &self.staged.table));
            while old.fill().await? | new.fill().await? {
                let mut deletes = WriteBatch::default();
                let found = difference(&self.staged.codec, &mut old, &mut new, &mut deletes)?;
                self.staged.table.write_and_spill(epoch, deletes).await?;
                out.emit(found.change).await?;
                if !budget.spend(found.keys) {
                    self.scan.advance_past(&found.last_key);
                    return Ok(());
                }
            }
            self.scan.finish_vnode(vnode);
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for Stage {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        self.scan.load(0).await?;
        if self.scan.is_done() {
            return out.emit(change).await;
        }
        if !self.scan.has_begun() {
            return self.staged.add(&change);
        }
        let mut keys = Rows::default();
        self.staged.codec.keys(&change.columns, change.rows, &mut keys)?;
        let reached = self.scan.reached(&keys);
        self.staged.add(&change.filter(&not(&reached)?)?)?;
        out.emit(change.filter(&reached)?).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.scan.load(0).await?;
        if self.scan.is_done() {
            return Ok(());
        }
        self.staged.write(barrier.epoch).await?;
        if frontier.complete || self.started_empty || self.scan.has_begun() {
            self.emit_slice(barrier.epoch, out).await?;
            self.scan.save(barrier.epoch);
            if !self.scan.is_done() {
                (frontier.complete, frontier.backfilling) = (false, true);
                self.signals.busy(&self.node);
            }
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.staged.net.memory_bytes()
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.staged.net.spill()
    }
}

/// One of the two tables being compared.
struct BufferedCursor {
    cursor: Cursor,
    entries: Entries,
    next: usize,
    ended: bool,
}

impl BufferedCursor {
    fn new(cursor: Cursor) -> Self {
        Self { cursor, entries: Entries::default(), next: 0, ended: false }
    }

    /// Reads more entries if the buffer is used up. False at the end of the table.
    async fn fill(&mut self) -> Result<bool> {
        if self.next == self.entries.keys.len() && !self.ended {
            let entries = self.cursor.next(BATCH_ROWS).await?;
            (self.ended, self.next) = (entries.is_none(), 0);
            self.entries = entries.unwrap_or_default();
        }
        Ok(!self.ended)
    }
}

struct Difference {
    change: Change,
    keys: usize,
    last_key: Vec<u8>,
}

/// Compares the buffered entries of both tables, until one buffer runs out.
fn difference(
    codec: &RelationCodec,
    old: &mut BufferedCursor,
    new: &mut BufferedCursor,
    deletes: &mut WriteBatch,
) -> Result<Difference> {
    let (mut rows, mut keys, mut last_key) = (StoredRows::default(), 0, &[][..]);
    loop {
        let old_key = (old.next < old.entries.keys.len()).then(|| old.entries.keys.get(old.next));
        let new_key = (new.next < new.entries.keys.len()).then(|| new.entries.keys.get(new.next));
        let (key, order) = match (old_key, new_key) {
            (Some(old), Some(new)) => (old.min(new), old.cmp(new)),
            (Some(old), None) if new.ended => (old, Ordering::Less),
            (None, Some(new)) if old.ended => (new, Ordering::Greater),
            _ => break,
        };
        let (mut before, mut after) = ((&[][..], 0), (&[][..], 0));
        if order.is_le() {
            before = codec.split_value(old.entries.values.get(old.next))?;
            old.next += 1;
        }
        if order.is_ge() {
            after = codec.split_value(new.entries.values.get(new.next))?;
            new.next += 1;
            deletes.delete(key);
        }
        let weighted = match before.0 == after.0 {
            true => [(after.0, after.1 - before.1), (after.0, 0)],
            false => [(before.0, -before.1), after],
        };
        for (rest, weight) in weighted.into_iter().filter(|(_, weight)| *weight != 0) {
            rows.push(key, rest, weight);
        }
        (keys, last_key) = (keys + 1, key);
    }
    Ok(Difference { change: codec.decode(rows)?, keys, last_key: last_key.to_vec() })
}
