//! Counts the copies of each value in each group. A DISTINCT call is fed a value when its first
//! copy arrives, and a retraction when its last goes. Calls with the same arguments share one entry
//! for a value, with a count for each call's FILTER.

use std::ops::Range;

use arrow::{array::ArrayRef, buffer::NullBuffer};
use noetl_codec::{KeyCodec, Rows};
use noetl_core::{Epoch, Result};
use noetl_state::{StateTable, WriteBatch};
use noetl_types::Type;

use crate::{
    accumulator::{Accumulator, Feed},
    state::{
        Dirty, Groups, KeyTable, LOOK_AHEAD, ValueReader, put_int, vec_bytes, worth_compacting,
    },
};

pub(super) struct Distinct {
    table: StateTable,
    tag: [u8; 2],
    codec: KeyCodec,
    calls: usize,
    /// Gives each (group, value) pair an id. The group is the key's scope.
    values: KeyTable,
    /// A count for each call, for each value.
    counts: Counts,
    dirty: Dirty,
    garbage: usize,
    /// The value id of each row that was last passed to `find`.
    ids: Vec<u32>,
    scratch: Rows,
}

enum Counts {
    Exact(Vec<i64>),
    /// Where nothing is retracted, a count need not go past 1.
    Seen(Vec<bool>),
}

impl Counts {
    fn resize(&mut self, len: usize) {
        match self {
            Self::Exact(counts) => counts.resize(len, 0),
            Self::Seen(seen) => seen.resize(len, false),
        }
    }

    #[inline]
    fn get(&self, index: usize) -> i64 {
        match self {
            Self::Exact(counts) => counts[index],
            Self::Seen(seen) => seen[index].into(),
        }
    }

    /// Returns the count before and after.
    #[inline(always)]
    fn add(&mut self, index: usize, copies: i64) -> (i64, i64) {
        let before = self.get(index);
        match self {
            Self::Exact(counts) => counts[index] += copies,
            Self::Seen(seen) => seen[index] |= copies != 0,
        }
        (before, self.get(index))
    }

    fn retain(&mut self, indices: impl Iterator<Item = usize>) {
        match self {
            Self::Exact(counts) => *counts = indices.map(|index| counts[index]).collect(),
            Self::Seen(seen) => *seen = indices.map(|index| seen[index]).collect(),
        }
    }

    fn memory_bytes(&self) -> usize {
        match self {
            Self::Exact(counts) => vec_bytes(counts),
            Self::Seen(seen) => vec_bytes(seen),
        }
    }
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
            values: KeyTable::default(),
            counts: if append_only { Counts::Seen(Vec::new()) } else { Counts::Exact(Vec::new()) },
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
        self.counts.resize(self.values.len() * self.calls);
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
        for (id, stored) in (before as u32..).zip(stored) {
            let Some(stored) = stored else { continue };
            let mut stored = ValueReader::new(&stored);
            for index in indices(id, self.calls) {
                self.counts.add(index, stored.int()?);
            }
        }
        Ok(())
    }

    /// Counts the rows last passed to `find` for one call, and feeds its accumulator the values
    /// that appeared or disappeared.
    pub(super) fn update(
        &mut self,
        call: usize,
        weights: Option<&[i64]>,
        mask: Option<NullBuffer>,
        accumulator: &mut dyn Accumulator,
    ) -> Result<()> {
        let (mut changed, mut signs) = (Vec::new(), Vec::new());
        Feed { groups: &self.ids, arguments: &[], weights, mask }.for_each(
            #[inline(always)]
            |_, id, weight| {
                let (before, after) = self.counts.add(id * self.calls + call, weight);
                if before != after {
                    self.dirty.mark(id as u32);
                }
                if (before == 0) != (after == 0) {
                    changed.push(id as u32);
                    signs.push(if after == 0 { -1 } else { 1 });
                }
            },
        );
        let groups: Vec<u32> = changed.iter().map(|id| self.values.scope(*id)).collect();
        // Decode the key rather than use the row, so that `0` is retracted as `0` even if its last
        // copy was `-0`.
        let mut keys: Vec<&[u8]> = changed.iter().map(|id| self.values.key(*id)).collect();
        let arguments = &self.codec.decode(&mut keys)?;
        accumulator.update(Feed { groups: &groups, arguments, weights: Some(&signs), mask: None })
    }

    pub(super) fn store(&mut self, groups: &Groups, epoch: Epoch) {
        let (mut writes, mut key) = (WriteBatch::default(), Vec::new());
        let dirty = self.dirty.take();
        for (step, &id) in dirty.iter().enumerate() {
            if let Some(ahead) = dirty.get(step + LOOK_AHEAD) {
                self.values.prefetch(*ahead);
            }
            if groups.is_closed(self.values.scope(id)) {
                continue;
            }
            self.storage_key(id, groups, &mut key);
            if self.is_live(id) {
                writes.put_with(&key, |out| self.counts(id).for_each(|n| put_int(out, n)));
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
        self.counts.retain(kept.iter().flat_map(|id| indices(*id, self.calls)));
        self.values = self.values.retained(&kept, |group| new_id(group).unwrap_or(group));
        self.dirty = Dirty::default();
        self.garbage = 0;
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.values.memory_bytes() + self.counts.memory_bytes()
    }

    fn counts(&self, id: u32) -> impl Iterator<Item = i64> {
        indices(id, self.calls).map(|index| self.counts.get(index))
    }

    fn is_live(&self, id: u32) -> bool {
        self.counts(id).any(|count| count != 0)
    }

    fn storage_key(&self, id: u32, groups: &Groups, out: &mut Vec<u8>) {
        groups.storage_key(self.values.scope(id), out);
        out.extend_from_slice(&self.tag);
        out.extend_from_slice(self.values.key(id));
    }
}

/// Where a value's counts are.
fn indices(id: u32, calls: usize) -> Range<usize> {
    id as usize * calls..(id as usize + 1) * calls
}
