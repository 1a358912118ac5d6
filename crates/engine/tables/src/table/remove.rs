//! The two ways in which a table loses rows that its input does not name: `load: mirror`, and
//! `TRUNCATE`.

use std::time::Duration;

use noetl_core::{Error, Result};
use noetl_pb::Barrier;
use noetl_stream::{BATCH_ROWS, Frontier, Operator, Output};

use super::{KeyLookup, Table};
use crate::{layout::RowOrigin, scan::SliceBudget};

const SWEEP_TIME: Duration = Duration::from_millis(500);
const SWEEP_DELETES: usize = 32 * BATCH_ROWS;

impl Table {
    /// Goes on deleting the rows that the current read did not return, once that is known.
    pub(super) async fn mirror(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.sweep.load(self.read).await?;
        if self.hot.is_known_empty() {
            // Whatever comes from now on comes from this read.
            self.sweep.finish();
        }
        if !self.sweep.is_done() && frontier.complete && !frontier.faulty {
            self.sweep_slice(frontier.any_rows || self.plan.allow_empty, out).await?;
            self.write(barrier, out).await?;
            if !self.sweep.is_done() {
                frontier.complete = false;
                self.signals.busy(&self.node);
            }
        }
        self.sweep.save(barrier.epoch);
        Ok(())
    }

    async fn sweep_slice(&mut self, may_delete: bool, out: &mut dyn Output) -> Result<()> {
        let mut budget = SliceBudget::new(SWEEP_TIME, SWEEP_DELETES);
        while let Some(vnode) = self.sweep.next_vnode() {
            let mut cursor = self.sweep.cursor(vnode, &self.stored);
            while let Some(entries) = cursor.next(BATCH_ROWS).await? {
                let mut deleted = 0;
                for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                    if RowOrigin::split(value)?.0.read == self.read {
                        continue;
                    }
                    if !may_delete {
                        return Err(Error::failed(
                            "the source returned no rows, and `load: mirror` would delete every \
                             row of the table: set `allow_empty: true` if that is meant",
                        ));
                    }
                    self.delete_key(key, Some(value))?;
                    deleted += 1;
                }
                if self.pending.is_full() {
                    self.emit_pending(out).await?;
                }
                if !budget.spend(deleted) {
                    self.sweep.advance_past(entries.keys.get(entries.keys.len() - 1));
                    return Ok(());
                }
            }
            self.sweep.finish_vnode(vnode);
        }
        Ok(())
    }

    /// Deletes every row. Only a single actor is asked to, so it owns them all.
    pub(super) async fn truncate(&mut self, out: &mut dyn Output) -> Result<()> {
        self.spill(out).await?;
        let mut cursor = self.stored.scan(&[], None);
        while let Some(entries) = cursor.next(BATCH_ROWS).await? {
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                self.delete_key(key, Some(value))?;
            }
            if self.hot.memory_bytes() > self.working_bytes {
                self.spill(out).await?;
            } else if self.pending.is_full() {
                self.emit_pending(out).await?;
            }
        }
        Ok(())
    }

    fn delete_key(&mut self, key: &[u8], cold: Option<&[u8]>) -> Result<()> {
        self.hot.reserve(1);
        let probe = self.hot.find(key, self.hot.hash(key));
        self.delete(KeyLookup { key, probe, cold }).map(drop)
    }
}
