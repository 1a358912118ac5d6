//! From version 1 of meta's state, which has plans alone, to version 2, which has objects too.
//!
//! The upgrade is an entry in the log, so that every member makes it from the same state and gives
//! the objects the same ids, whichever snapshot it started from.

use noetl_catalog::BLOCK_BITS;
use noetl_core::Result;
use noetl_pb::{CatalogObject, ObjectState, Step, StepKind, node::Op};

use super::{PipelineRecord, STATE_VERSION, State};

/// Blocks from here up are for clusters that were restored from a backup.
const FIRST_RESTORED_BLOCK: u64 = 1 << 44;

/// A block above any that a cluster restored earlier has used, at up to 4,096 changes a second.
/// It stays below 2^46, so that node ids and their state tables' ids fit 64 bits.
pub(crate) fn block_after_restore(now_micros: i64) -> u64 {
    FIRST_RESTORED_BLOCK + ((now_micros.unsigned_abs() / 1_000_000) << 12)
}

impl State {
    pub(super) fn upgrade(&mut self, now: i64) -> Result<()> {
        if self.version == STATE_VERSION {
            return Ok(());
        }
        // Version 1 took blocks from the counter, which a restore raised too far to serve as one.
        let was_restored = self.counter >= FIRST_RESTORED_BLOCK;
        self.last_block = if was_restored { block_after_restore(now) } else { self.counter };
        self.version = STATE_VERSION;
        self.lower_plans(now)?;

        // Lowering takes every view for a new one. Most were filled long ago.
        let is_filled = |object: &&CatalogObject| {
            object.state() == ObjectState::Creating && !self.was_filling(object)
        };
        let filled: Vec<_> = self.objects.values().filter(is_filled).map(|o| o.id).collect();
        // In the order of their ids, an object's inputs come before it.
        for id in filled {
            let is_live = |input| self.objects[input].state() == ObjectState::Live;
            if self.objects[&id].depends_on.iter().all(is_live) {
                self.objects.entry(id).and_modify(|object| object.set_state(ObjectState::Live));
            }
        }
        Ok(())
    }

    /// Makes the objects match plans that were stored without them.
    pub(super) fn lower_plans(&mut self, now: i64) -> Result<()> {
        self.edit(now, |edit| {
            edit.lower_all();
            edit.fail_disconnected_views();
        })
    }

    fn was_filling(&self, object: &CatalogObject) -> bool {
        let Some(record) = self.pipelines.get(&object.pipeline) else { return false };
        let Some(step) = record.definition.step(&object.name) else { return false };
        let tap_was_filling = |op: &Option<Op>| {
            let Some(Op::Follow(follow)) = op else { return false };
            self.pipelines.get(&follow.pipeline).is_some_and(|upstream| {
                let feeds = |tap: &&Step| {
                    tap.kind() == StepKind::Tap
                        && tap.sink.as_ref().is_some_and(|feed| feed.node == follow.log_node)
                };
                upstream.definition.steps.iter().filter(feeds).any(|tap| upstream.was_filling(tap))
            })
        };
        record.was_filling(step) || step.nodes.iter().any(|node| tap_was_filling(&node.op))
    }
}

impl PipelineRecord {
    /// Whether a step's backfill was under way, or came with a change that never ran.
    fn was_filling(&self, step: &Step) -> bool {
        let newest_block = self.definition.nodes().map(|node| node.id >> BLOCK_BITS).max();
        let is_newest = step.nodes.iter().any(|node| Some(node.id >> BLOCK_BITS) == newest_block);
        self.is_backfilling(step)
            || is_newest && self.progress.pipeline_revision != self.definition.revision
    }
}
