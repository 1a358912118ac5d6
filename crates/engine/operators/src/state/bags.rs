//! One sorted bag for each group, kept in a state table as `group's prefix | entry` → count.
//!
//! Changes wait in a list until the barrier, and are then sorted, summed by entry and merged in. A
//! change to an entry that is not in memory costs one point read, and loads nothing else.

use std::ops::Range;

use noetl_codec::Rows;
use noetl_core::{Epoch, Result};
use noetl_state::{Cursor, StateTable, WriteBatch, prefix_end};

use super::{
    Arena, Bag, CONCURRENT_SCANS, Groups, SCAN_ENTRIES, Span, ValueReader, put_int, retain,
    vec_bytes,
};
use crate::stateless::{add, too_many_rows};

/// Net changes to the counts of entries, sorted by group and entry.
#[derive(Default)]
pub(crate) struct Deltas {
    keys: Rows,
    weights: Vec<i64>,
    groups: Vec<(u32, Range<usize>)>,
}

impl Deltas {
    pub(crate) fn push(&mut self, group: u32, key: &[u8], weight: i64) {
        if weight == 0 {
            return;
        }
        let index = self.weights.len();
        match self.groups.last_mut() {
            Some((last, range)) if *last == group => range.end = index + 1,
            _ => self.groups.push((group, index..index + 1)),
        }
        self.keys.push(key);
        self.weights.push(weight);
    }

    pub(crate) fn by_group(&self) -> impl Iterator<Item = (u32, DeltaSlice<'_>)> {
        let slice =
            |range: &Range<usize>| DeltaSlice { deltas: self, start: range.start, end: range.end };
        self.groups.iter().map(move |(group, range)| (*group, slice(range)))
    }
}

/// Consecutive deltas of one group.
#[derive(Clone, Copy)]
pub(crate) struct DeltaSlice<'a> {
    deltas: &'a Deltas,
    start: usize,
    end: usize,
}

impl<'a> DeltaSlice<'a> {
    pub(crate) fn len(self) -> usize {
        self.end - self.start
    }

    pub(crate) fn iter(self) -> impl DoubleEndedIterator<Item = (&'a [u8], i64)> {
        let Deltas { keys, weights, .. } = self.deltas;
        (self.start..self.end).map(move |index| (keys.get(index), weights[index]))
    }

    pub(crate) fn first(self) -> Option<(&'a [u8], i64)> {
        self.iter().next()
    }

    pub(crate) fn pop_first(&mut self) -> Option<(&'a [u8], i64)> {
        self.first().inspect(|_| self.start += 1)
    }

    /// Splits off the leading deltas whose keys pass.
    pub(crate) fn take_while(&mut self, mut passes: impl FnMut(&[u8]) -> bool) -> Self {
        let start = self.start;
        self.start += self.iter().take_while(|(key, _)| passes(key)).count();
        Self { start, end: self.start, ..*self }
    }

    /// Joins this slice with the one that directly follows it.
    pub(crate) fn through(self, later: Self) -> Self {
        Self { end: later.end, ..self }
    }

    pub(crate) fn key_bytes(self) -> usize {
        self.iter().map(|(key, _)| key.len()).sum()
    }
}

const HEAD_BYTES: usize = 12;

struct PendingDelta {
    /// The group, then the entry's first `HEAD_BYTES`: enough to decide most comparisons.
    sort_prefix: (u64, u64),
    /// The entry in `pending_entries`. Only its length is set if it fits in `sort_prefix`.
    entry: Span,
    weight: i64,
}

impl PendingDelta {
    fn group(&self) -> u32 {
        (self.sort_prefix.0 >> 32) as u32
    }
}

pub(crate) struct Bags {
    table: StateTable,
    /// Follows the group's key, to tell apart the bags that share a table.
    tag: Vec<u8>,
    bags: Vec<Bag>,
    bag_bytes: usize,
    pending: Vec<PendingDelta>,
    pending_entries: Arena,
    /// A delta's weight was out of range, so `apply` must fail the epoch.
    overflowed: bool,
}

impl Bags {
    pub(crate) fn new(table: StateTable, tag: &[u8]) -> Self {
        Self {
            table,
            tag: tag.to_vec(),
            bags: Vec::new(),
            bag_bytes: 0,
            pending: Vec::new(),
            pending_entries: Arena::default(),
            overflowed: false,
        }
    }

    pub(crate) fn table(&self) -> &StateTable {
        &self.table
    }

    #[inline]
    pub(crate) fn get(&self, group: u32) -> &Bag {
        &self.bags[group as usize]
    }

    /// Makes room for new groups. Unless they are known to be `empty`, their bags start as not
    /// loaded.
    pub(crate) fn resize(&mut self, groups: usize, empty: bool) {
        self.bags
            .resize_with(groups, || if empty { Bag::default() } else { Bag::loaded_below(&[]) });
    }

    #[inline]
    pub(crate) fn add(&mut self, group: u32, bytes: &[u8], weight: i64) {
        let (head, entry) = match bytes.first_chunk::<HEAD_BYTES>() {
            Some(head) if bytes.len() > HEAD_BYTES => (&head[..], self.pending_entries.push(bytes)),
            _ => (bytes, Span { len: bytes.len() as u32, ..Span::default() }),
        };
        let sort_prefix = head
            .iter()
            .fold(u128::from(group), |sort_prefix, byte| sort_prefix << 8 | u128::from(*byte));
        let sort_prefix = sort_prefix << (8 * (HEAD_BYTES - head.len()));
        self.pending.push(PendingDelta {
            sort_prefix: ((sort_prefix >> 64) as u64, sort_prefix as u64),
            entry,
            weight,
        });
    }

    pub(crate) fn take_deltas(&mut self) -> Deltas {
        let mut pending = std::mem::take(&mut self.pending);
        let entries = std::mem::take(&mut self.pending_entries);
        pending.sort_unstable_by_key(|change| {
            u128::from(change.sort_prefix.0) << 64 | u128::from(change.sort_prefix.1)
        });
        let mut deltas = Deltas::default();
        for alike in pending.chunk_by_mut(|a, b| a.sort_prefix == b.sort_prefix) {
            let group = alike[0].group();
            let head = [alike[0].sort_prefix.0, alike[0].sort_prefix.1].map(u64::to_be_bytes);
            let head = &head.as_flattened()[size_of_val(&group)..];
            let entry = |change: &PendingDelta| {
                head.get(..change.entry.len()).unwrap_or_else(|| entries.get(change.entry))
            };
            alike.sort_unstable_by_key(entry);
            for equal in alike.chunk_by(|a, b| entry(a) == entry(b)) {
                let sum = equal.iter().try_fold(0_i64, |sum, one| sum.checked_add(one.weight));
                self.overflowed |= sum.is_none();
                deltas.push(group, entry(&equal[0]), sum.unwrap_or(1));
            }
        }
        deltas
    }

    /// Applies the deltas, in memory and in the table.
    pub(crate) async fn apply(
        &mut self,
        deltas: &Deltas,
        groups: &Groups,
        epoch: Epoch,
    ) -> Result<()> {
        if self.overflowed {
            return Err(too_many_rows());
        }
        let mut writes = WriteBatch::default();
        let (mut unknown_keys, mut unknown_weights) = (Rows::default(), Vec::new());
        let mut key = Vec::new();
        for (group, mut slice) in deltas.by_group() {
            self.prefix(groups, group, &mut key);
            let prefix = key.len();
            let bag = &mut self.bags[group as usize];
            slice.iter().try_fold(bag.total(), |total, (_, weight)| add(total, weight))?;
            // An expired group's bag need not be stored, unless part of it is still to be loaded.
            let store = !groups.is_closed(group) || bag.horizon().is_some();
            self.bag_bytes -= bag.memory_bytes();
            bag.apply(slice.take_while(|entry| bag.is_loaded(entry)), |entry, count| {
                if store {
                    key.truncate(prefix);
                    key.extend_from_slice(entry);
                    write_count(&mut writes, &key, count);
                }
            });
            self.bag_bytes += bag.memory_bytes();
            for (entry, weight) in slice.iter() {
                key.truncate(prefix);
                key.extend_from_slice(entry);
                unknown_keys.push(&key);
                unknown_weights.push(weight);
            }
        }
        if !unknown_keys.is_empty() {
            let stored = self.table.get_many(&unknown_keys).await?;
            for ((key, weight), stored) in unknown_keys.iter().zip(unknown_weights).zip(stored) {
                let stored = stored.map_or(Ok(0), |value| ValueReader::new(&value).int())?;
                write_count(&mut writes, key, add(stored, weight)?);
            }
        }
        self.table.write(epoch, writes);
        Ok(())
    }

    /// Brings the next `wanted` stored entries of each bag into memory, or as many as there are.
    pub(crate) async fn load(&mut self, groups: &Groups, ids: &[u32], wanted: usize) -> Result<()> {
        self.load_until(groups, ids, wanted, usize::MAX).await
    }

    /// Brings each bag into memory whole, unless it turns out to take more than `max_bytes`.
    pub(crate) async fn load_small(
        &mut self,
        groups: &Groups,
        ids: &[u32],
        max_bytes: usize,
    ) -> Result<()> {
        self.load_until(groups, ids, usize::MAX, max_bytes).await
    }

    async fn load_until(
        &mut self,
        groups: &Groups,
        ids: &[u32],
        wanted: usize,
        max_bytes: usize,
    ) -> Result<()> {
        let mut prefix = Vec::new();
        for ids in ids.chunks(CONCURRENT_SCANS) {
            let scan = |&group: &u32| {
                let horizon = self.get(group).horizon()?;
                self.prefix(groups, group, &mut prefix);
                let (from, below) = ([&prefix, horizon].concat(), prefix_end(&prefix));
                Some(((group, prefix.len()), self.table.scan(&from, below.as_deref())))
            };
            let (cold, mut cursors): (Vec<_>, Vec<_>) = ids.iter().filter_map(scan).unzip();
            Cursor::start_all(&mut cursors).await?;
            for ((group, prefix_bytes), cursor) in cold.into_iter().zip(cursors) {
                self.load_bag(group, prefix_bytes, cursor, wanted, max_bytes).await?;
            }
        }
        Ok(())
    }

    /// Drops a bag from memory. All of its entries must be in storage, and none below `least`.
    pub(crate) fn unload(&mut self, group: u32, least: &[u8]) {
        self.bag_bytes -= self.get(group).memory_bytes();
        self.bags[group as usize] = Bag::loaded_below(least);
    }

    async fn load_bag(
        &mut self,
        group: u32,
        prefix_bytes: usize,
        mut cursor: Cursor,
        mut wanted: usize,
        max_bytes: usize,
    ) -> Result<()> {
        let bag = &mut self.bags[group as usize];
        self.bag_bytes -= bag.memory_bytes();
        let mut horizon = None;
        while let Some(entries) = cursor.next(wanted.min(SCAN_ENTRIES)).await? {
            for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                bag.push(&key[prefix_bytes..], ValueReader::new(value).int()?);
            }
            wanted = wanted.saturating_sub(entries.keys.len());
            if wanted == 0 || bag.memory_bytes() > max_bytes {
                horizon = bag.last().map(|last| [last, &[0]].concat().into());
                break;
            }
        }
        bag.set_horizon(horizon);
        self.bag_bytes += bag.memory_bytes();
        Ok(())
    }

    /// For groups that have nothing but a bag: frees those that the deltas emptied or the barrier
    /// closed. If that renumbers the groups, it returns the old ids of those that remain.
    pub(crate) async fn free(
        &mut self,
        applied: &Deltas,
        groups: &mut Groups,
        epoch: Epoch,
    ) -> Result<Option<Vec<u32>>> {
        let ended = |group: u32| groups.is_closed(group) || !self.is_live(group as usize);
        groups.add_garbage(applied.by_group().filter(|(group, _)| ended(*group)).count());
        groups.sweep(&self.table, epoch).await?;
        let kept = groups.wants_compaction().then(|| groups.compact(|group| self.is_live(group)));
        Ok(kept.inspect(|kept| self.retain(kept)))
    }

    /// Whether a group may have any entry.
    fn is_live(&self, group: usize) -> bool {
        self.bags[group].total() != 0 || self.bags[group].horizon().is_some()
    }

    pub(crate) fn retain(&mut self, kept: &[u32]) {
        retain(&mut self.bags, kept);
        self.bag_bytes = self.bags.iter().map(Bag::memory_bytes).sum();
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let pending = vec_bytes(&self.pending) + self.pending_entries.memory_bytes();
        vec_bytes(&self.bags) + self.bag_bytes + pending
    }

    /// Replaces `out` by what a bag's keys start with.
    pub(crate) fn prefix(&self, groups: &Groups, group: u32, out: &mut Vec<u8>) {
        groups.storage_key(group, out);
        out.extend_from_slice(&self.tag);
    }
}

fn write_count(writes: &mut WriteBatch, key: &[u8], count: i64) {
    if count == 0 {
        writes.delete(key);
    } else {
        writes.put_with(key, |value| put_int(value, count));
    }
}
