//! Counts each value of each group, and feeds a DISTINCT call only its first and last copy. Calls
//! with the same arguments share one entry for a value, with a count for each call's FILTER.

use arrow::{array::ArrayRef, buffer::NullBuffer};
use noetl_codec::{KeyCodec, Rows};
use noetl_core::{Epoch, Result};
use noetl_state::{StateTable, WriteBatch};
use noetl_types::Type;

use crate::{
    accumulator::{Accumulator, Feed},
    state::{Dirty, Groups, KeyTable, Reader, put_int, vec_bytes, worth_compacting},
};

pub(super) struct Distinct {
    table: StateTable,
    tag: [u8; 2],
    codec: KeyCodec,
    calls: usize,
    /// Then a count need not go past 1, and a value that is seen again changes nothing.
    append_only: bool,
    /// A value's scope is its group.
    values: KeyTable,
    /// `calls` for each value.
    counts: Vec<i64>,
    dirty: Dirty,
    garbage: usize,
    /// The values of the rows last found.
    ids: Vec<u32>,
    scratch: Rows,
}

impl Distinct {
    pub(super) fn new(
        table: StateTable,
        tag: usize,
        types: &[Type],
        calls: usize,
        append_only: bool,
    ) -> Self {
        Self {
            table,
            tag: (tag as u16).to_be_bytes(),
            codec: KeyCodec::new(types),
            calls,
            append_only,
            values: KeyTable::default(),
            counts: Vec::new(),
            dirty: Dirty::default(),
            garbage: 0,
            ids: Vec::new(),
            scratch: Rows::default(),
        }
    }

    pub(super) fn table(&self) -> &StateTable {
        &self.table
    }

    /// Brings the counts of these rows' values into memory.
    pub(super) async fn find(
        &mut self,
        values: &[ArrayRef],
        ids: &[u32],
        groups: &Groups,
    ) -> Result<()> {
        let before = self.values.len();
        self.codec.encode(values, ids.len(), &mut self.scratch)?;
        self.values.intern_all(&self.scratch, Some(ids), &mut self.ids);
        self.counts.resize(self.values.len() * self.calls, 0);
        if groups.is_complete() || before == self.values.len() {
            return Ok(());
        }
        self.scratch.clear();
        let mut key = Vec::new();
        for id in before..self.values.len() {
            self.storage_key(id as u32, groups, &mut key);
            self.scratch.push(&key);
        }
        let stored = self.table.get_many(&self.scratch).await?;
        for (counts, stored) in
            self.counts[before * self.calls..].chunks_mut(self.calls).zip(stored)
        {
            let Some(stored) = stored else { continue };
            let mut stored = Reader::new(&stored);
            for count in counts {
                *count = stored.int()?;
            }
        }
        Ok(())
    }

    /// Counts the rows last found for one call, and tells it which values came and went.
    pub(super) fn update(
        &mut self,
        call: usize,
        weights: Option<&[i64]>,
        mask: Option<NullBuffer>,
        accumulator: &mut dyn Accumulator,
    ) -> Result<()> {
        let (mut changed, mut signs) = (Vec::new(), Vec::new());
        Feed { groups: &self.ids, arguments: &[], weights, mask }.for_each(|_, id, weight| {
            let count = &mut self.counts[id * self.calls + call];
            let was_present = *count != 0;
            if was_present && self.append_only {
                return;
            }
            *count += weight;
            self.dirty.mark(id as u32);
            if was_present != (*count != 0) {
                changed.push(id as u32);
                signs.push(if was_present { -1 } else { 1 });
            }
        });
        let groups: Vec<u32> = changed.iter().map(|id| self.values.scope(*id)).collect();
        // The key, and not the row, so that a value leaves in the form in which it came.
        let mut keys: Vec<&[u8]> = changed.iter().map(|id| self.values.key(*id)).collect();
        let arguments = &self.codec.decode(&mut keys)?;
        accumulator.update(Feed { groups: &groups, arguments, weights: Some(&signs), mask: None })
    }

    pub(super) fn store(&mut self, groups: &Groups, epoch: Epoch) {
        let (mut writes, mut key) = (WriteBatch::default(), Vec::new());
        for id in self.dirty.take() {
            if groups.is_closed(self.values.scope(id)) {
                continue;
            }
            self.storage_key(id, groups, &mut key);
            if self.is_live(id) {
                writes.put_with(&key, |out| self.counts(id).iter().for_each(|n| put_int(out, *n)));
            } else {
                writes.delete(&key);
                self.garbage += 1;
            }
        }
        self.table.write(epoch, writes);
        if worth_compacting(self.garbage, self.values.len()) {
            self.compact(Some);
        }
    }

    /// Forgets the values that have no copies, and those whose group has no new id.
    pub(super) fn compact(&mut self, new_id: impl Fn(u32) -> Option<u32>) {
        let stays = |id: &u32| new_id(self.values.scope(*id)).is_some() && self.is_live(*id);
        let kept: Vec<u32> = (0..self.values.len() as u32).filter(stays).collect();
        self.counts = kept.iter().flat_map(|id| self.counts(*id)).copied().collect();
        self.values = self.values.retained(&kept, |group| new_id(group).unwrap_or(group));
        self.dirty = Dirty::default();
        self.garbage = 0;
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.values.memory_bytes() + vec_bytes(&self.counts)
    }

    fn counts(&self, id: u32) -> &[i64] {
        &self.counts[id as usize * self.calls..][..self.calls]
    }

    fn is_live(&self, id: u32) -> bool {
        self.counts(id).iter().any(|count| *count != 0)
    }

    fn storage_key(&self, id: u32, groups: &Groups, out: &mut Vec<u8>) {
        groups.storage_key(self.values.scope(id), out);
        out.extend_from_slice(&self.tag);
        out.extend_from_slice(self.values.key(id));
    }
}
