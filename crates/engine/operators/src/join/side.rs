//! One side of a join in memory: for each key, a linked list of encoded rows with their counts.

use noetl_codec::{RowCodec, Rows};
use noetl_core::Result;
use noetl_state::{StateTable, prefetch};
use noetl_stream::{Change, OperatorContext};

use super::{LEFT, output::JoinLayout};
use crate::{
    ordinal::{is_timestamp, times},
    state::{
        Arena, Dirty, Expiry, KeyTable, LOOK_AHEAD, Span, renumbering, vec_bytes, worth_compacting,
    },
    stateless,
};

const END: u32 = u32::MAX;
/// An append-only side is evicted if its rows take more than this, and it has had fewer than one
/// probe for every `ROWS_PER_PROBE` rows.
const UNREAD_BYTES: usize = if cfg!(test) { 100 << 10 } else { 32 << 20 };
const ROWS_PER_PROBE: usize = 256;

/// One join key's rows on one side.
#[derive(Clone, Copy)]
pub(super) struct RowList {
    /// The sum of the rows' counts, whether they are in memory or not.
    pub(super) total: i64,
    head: u32,
    /// All of the key's rows are in memory.
    pub(super) loaded: bool,
    /// Storage had rows of this key at the last barrier.
    stored: bool,
}

#[derive(Clone, Copy)]
pub(super) struct RowEntry {
    pub(super) count: i64,
    next: u32,
    /// Whether the entry is in its key's list. One whose count is 0 is unlinked when the list is
    /// next walked.
    linked: bool,
    /// Whether storage has the row. Until that is known, `count` is only the change to its count.
    pub(super) stored: Option<bool>,
}

enum RowBytes {
    /// For an input with retractions. Equal rows share an entry, so that a retraction can find it.
    /// A row's scope in the table is its join key.
    Unique(KeyTable),
    /// For an append-only input. Each row has its own entry, with its join key, and never changes.
    Appended(Arena, Vec<(Span, u32)>),
}

/// The rows in memory, by entry.
pub(super) struct RowStore {
    bytes: RowBytes,
    pub(super) entries: Vec<RowEntry>,
    /// Each row's degree. Empty unless the join has a condition and emits this side's rows
    /// unpaired.
    pub(super) degrees: Vec<i64>,
    /// Each row's value in the column that it expires by. Empty unless rows expire.
    pub(super) times: Vec<i64>,
}

pub(super) struct JoinSide {
    pub(super) number: u8,
    pub(super) table: StateTable,
    pub(super) time_index: StateTable,
    /// When rows expire, and the index of the time column among the stored columns.
    pub(super) expiry: Option<(Expiry, usize)>,
    codec: RowCodec,
    has_degrees: bool,
    pub(super) lists: Vec<RowList>,
    pub(super) rows: RowStore,
    /// The unique rows that have changed.
    pub(super) dirty: Dirty,
    /// Appended rows before this entry are in storage. In a key's list, the unstored rows come
    /// first.
    pub(super) first_new: usize,
    pub(super) garbage: usize,
    /// How many probes have wanted any of the rows since they were last evicted.
    pub(super) probes: usize,
    /// The bytes of the longest row in memory.
    pub(super) widest: usize,
}

impl RowStore {
    fn new(appended: bool) -> Self {
        let bytes = match appended {
            true => RowBytes::Appended(Arena::default(), Vec::new()),
            false => RowBytes::Unique(KeyTable::default()),
        };
        Self { bytes, entries: Vec::new(), degrees: Vec::new(), times: Vec::new() }
    }

    pub(super) fn are_appended(&self) -> bool {
        matches!(self.bytes, RowBytes::Appended(..))
    }

    #[inline]
    pub(super) fn bytes(&self, entry: u32) -> &[u8] {
        match &self.bytes {
            RowBytes::Unique(rows) => rows.key(entry),
            RowBytes::Appended(arena, spans) => arena.get(spans[entry as usize].0),
        }
    }

    #[inline]
    pub(super) fn key(&self, entry: u32) -> u32 {
        match &self.bytes {
            RowBytes::Unique(rows) => rows.scope(entry),
            RowBytes::Appended(_, spans) => spans[entry as usize].1,
        }
    }

    /// Prefetches in two steps for a loop over appended rows: the span of the entry `far` ahead,
    /// and the bytes of the `near` one, whose span was prefetched earlier.
    #[inline]
    pub(super) fn prefetch(&self, far: Option<u32>, near: Option<u32>) {
        let RowBytes::Appended(arena, spans) = &self.bytes else { return };
        if let Some(far) = far {
            prefetch(&spans[far as usize]);
        }
        if let Some(near) = near {
            arena.prefetch(spans[near as usize].0);
        }
    }

    pub(super) fn time(&self, entry: u32) -> i64 {
        self.times.get(entry as usize).copied().unwrap_or(i64::MAX)
    }
}

impl JoinSide {
    pub(super) fn new(
        context: &OperatorContext,
        plan: &noetl_pb::Join,
        layout: &JoinLayout,
        side: usize,
    ) -> Self {
        let (append_only, expire) = match side {
            LEFT => (plan.left_append_only, &plan.left_expire),
            _ => (plan.right_append_only, &plan.right_expire),
        };
        let types = &layout.stored_types[side];
        let expiry = expire.as_ref().and_then(|bound| {
            let position = layout.stored[side].iter().position(|column| *column == bound.column)?;
            is_timestamp(&types[position]).then(|| (Expiry::new(context, bound), position))
        });
        let has_degrees = layout.has_condition() && layout.is_outer(side);
        Self {
            number: side as u8,
            table: context.table(side as u8),
            time_index: context.table(3),
            expiry,
            codec: RowCodec::new(types),
            has_degrees,
            lists: Vec::new(),
            rows: RowStore::new(append_only && !has_degrees && !types.is_empty()),
            dirty: Dirty::default(),
            first_new: 0,
            garbage: 0,
            probes: 0,
            widest: 0,
        }
    }

    pub(super) fn resize(&mut self, keys: usize) {
        self.lists.resize(keys, RowList { total: 0, head: END, loaded: true, stored: false });
    }

    /// Records how many rows storage has of a key that is new in memory.
    pub(super) fn set_stored(&mut self, key: u32, total: i64) {
        self.lists[key as usize] =
            RowList { total, head: END, loaded: total == 0, stored: total != 0 };
    }

    /// Notes that the key's total is being stored, and returns whether it had rows before.
    pub(super) fn note_stored(&mut self, key: u32) -> bool {
        let list = &mut self.lists[key as usize];
        std::mem::replace(&mut list.stored, list.total != 0)
    }

    #[inline]
    pub(super) fn total(&self, key: u32) -> i64 {
        self.lists[key as usize].total
    }

    /// Accounts for rows that expiry has deleted from storage. Appended rows stay in memory until a
    /// compaction, but a unique row goes at once, since an equal row may yet arrive.
    pub(super) fn remove_expired(&mut self, key: u32, count: i64, row: &[u8]) {
        self.lists[key as usize].total -= count;
        self.garbage += count as usize;
        if !self.rows.are_appended() {
            let entry = self.restore(key, row, [0, 0, i64::MIN]);
            let entry = &mut self.rows.entries[entry as usize];
            (entry.count, entry.stored) = (0, Some(false));
        }
    }

    #[inline]
    pub(super) fn count(&self, entry: u32) -> i64 {
        self.rows.entries[entry as usize].count
    }

    pub(super) fn degree(&self, entry: u32) -> i64 {
        self.rows.degrees.get(entry as usize).copied().unwrap_or(0)
    }

    /// Adds to an entry's degree. Returns the entry with its former degree, if that or the new one
    /// is 0.
    #[inline]
    pub(super) fn add_degree(&mut self, entry: u32, matches: i64) -> Option<(u32, i64)> {
        let degree = self.rows.degrees.get_mut(entry as usize)?;
        let before = std::mem::replace(degree, *degree + matches);
        self.dirty.mark(entry);
        (before == 0 || before + matches == 0).then_some((entry, before))
    }

    /// Prefetches in two steps for a loop over keys: the list of the key `far` ahead, and the first
    /// entry of the `near` one.
    #[inline]
    pub(super) fn prefetch_lists(&self, far: Option<&u32>, near: Option<&u32>) {
        if let Some(far) = far {
            prefetch(&self.lists[*far as usize]);
        }
        let head = near.map_or(END, |near| self.lists[*near as usize].head);
        self.rows.entries.get(head as usize).into_iter().for_each(prefetch);
    }

    #[inline]
    pub(super) fn first(&mut self, key: u32) -> Option<u32> {
        let first = self.live_from(self.lists[key as usize].head);
        self.lists[key as usize].head = first;
        (first != END).then_some(first)
    }

    #[inline]
    pub(super) fn next(&mut self, entry: u32) -> Option<u32> {
        let next = self.live_from(self.rows.entries[entry as usize].next);
        self.rows.entries[entry as usize].next = next;
        (next != END).then_some(next)
    }

    #[inline]
    fn live_from(&mut self, mut at: u32) -> u32 {
        while let Some(entry) =
            self.rows.entries.get_mut(at as usize).filter(|entry| entry.count == 0)
        {
            entry.linked = false;
            at = entry.next;
        }
        at
    }

    /// The stored columns of these entries, weighted by their counts.
    pub(super) fn rows(&self, entries: &[u32]) -> Result<Change> {
        let mut rows: Vec<&[u8]> = entries.iter().map(|entry| self.rows.bytes(*entry)).collect();
        let counts = entries.iter().map(|entry| self.count(*entry)).collect();
        Ok(Change::weighted(self.codec.decode(&mut rows)?, counts))
    }

    pub(super) fn insert(&mut self, change: &Change, keys: &[u32], degrees: &[i64]) -> Result<()> {
        let times = self.expiry.as_ref().map(|(_, position)| times(&change.columns[*position]));
        let mut encoded = Rows::default();
        self.codec.encode(&change.columns, change.rows, &mut encoded)?;
        let mut ids = Vec::new();
        match &mut self.rows.bytes {
            RowBytes::Unique(rows) => rows.intern_all(&encoded, Some(keys), &mut ids),
            RowBytes::Appended(arena, spans) => {
                ids.extend(spans.len() as u32..(spans.len() + change.rows) as u32);
                spans.extend(encoded.iter().zip(keys).map(|(row, key)| (arena.push(row), *key)));
            }
        }
        self.widest = encoded.iter().map(<[u8]>::len).fold(self.widest, usize::max);
        let appended = self.rows.are_appended();
        for (row, (entry, key)) in ids.into_iter().zip(keys.iter().copied()).enumerate() {
            self.prefetch_lists(keys.get(row + 2 * LOOK_AHEAD), None);
            if entry as usize == self.rows.entries.len() {
                let stored = (appended || self.lists[key as usize].loaded).then_some(false);
                self.push_entry(stored, times.as_ref().map_or(0, |times| times[row]));
            }
            // No row's count, and no degree on the other side, is greater than its key's total.
            let total = &mut self.lists[key as usize].total;
            *total = stateless::add(*total, change.weight(row))?;
            self.add(key, entry, change.weight(row));
            if !appended {
                self.dirty.mark(entry);
            }
            if self.has_degrees {
                self.rows.degrees[entry as usize] = degrees[row];
            }
        }
        Ok(())
    }

    /// After `insert`, the keys that the change gave their first row, or left with none.
    pub(super) fn flipped_keys(&self, keys: &[u32], change: &Change) -> Vec<u32> {
        let mut weights: Vec<_> =
            keys.iter().enumerate().map(|(row, key)| (*key, change.weight(row))).collect();
        weights.sort_unstable_by_key(|(key, _)| *key);
        let flipped = weights.chunk_by(|a, b| a.0 == b.0).filter(|rows| {
            let after = self.total(rows[0].0);
            (after == 0) != (after == rows.iter().map(|(_, weight)| weight).sum::<i64>())
        });
        flipped.map(|rows| rows[0].0).collect()
    }

    /// Brings a stored row into memory, unless it is there.
    pub(super) fn restore(&mut self, key: u32, row: &[u8], [count, degree, time]: [i64; 3]) -> u32 {
        let entry = match &mut self.rows.bytes {
            RowBytes::Unique(rows) => rows.intern(row, key),
            RowBytes::Appended(arena, spans) => {
                spans.push((arena.push(row), key));
                spans.len() as u32 - 1
            }
        };
        if entry as usize == self.rows.entries.len() {
            self.push_entry(None, time);
            self.rows.degrees.last_mut().into_iter().for_each(|last| *last = degree);
        }
        self.widest = self.widest.max(row.len());
        self.resolve(key, entry, count);
        entry
    }

    /// Adds an entry's count in storage to its count in memory, unless that has been done.
    pub(super) fn resolve(&mut self, key: u32, entry: u32, stored_count: i64) {
        let stored = &mut self.rows.entries[entry as usize].stored;
        if stored.is_none() {
            *stored = Some(stored_count != 0);
            self.add(key, entry, stored_count);
        }
    }

    /// Empties a list of appended rows, and returns those that storage does not have yet.
    pub(super) fn detach_new_rows(&mut self, key: u32) -> Vec<u32> {
        let mut new = Vec::new();
        let mut at = std::mem::replace(&mut self.lists[key as usize].head, END);
        while let Some(entry) = self.rows.entries.get_mut(at as usize) {
            entry.linked = false;
            if entry.stored == Some(false) && entry.count != 0 {
                new.push(at);
            } else {
                self.garbage += 1;
            }
            at = entry.next;
        }
        new
    }

    #[inline]
    pub(super) fn add(&mut self, key: u32, id: u32, count: i64) {
        let entry = &mut self.rows.entries[id as usize];
        entry.count += count;
        if !entry.linked {
            entry.linked = true;
            entry.next = std::mem::replace(&mut self.lists[key as usize].head, id);
        }
    }

    #[inline]
    fn push_entry(&mut self, stored: Option<bool>, time: i64) {
        self.rows.entries.push(RowEntry { count: 0, next: END, linked: false, stored });
        if self.has_degrees {
            self.rows.degrees.push(0);
        }
        if self.expiry.is_some() {
            self.rows.times.push(time);
        }
    }

    #[inline]
    pub(super) fn is_closed(&self, time: i64) -> bool {
        self.expiry.as_ref().is_some_and(|(expiry, _)| expiry.is_closed(time))
    }

    pub(super) fn wants_compaction(&self) -> bool {
        worth_compacting(self.garbage, self.rows.entries.len())
    }

    /// Keeps the live rows of the `kept` keys, and renumbers those keys. Nothing may be dirty.
    pub(super) fn compact(&mut self, kept: &[u32]) {
        let old = self.take_rows();
        let new_keys = renumbering(kept, self.lists.len());
        self.lists =
            kept.iter().map(|key| RowList { head: END, ..self.lists[*key as usize] }).collect();
        for (at, entry) in
            (0..).zip(&old.entries).filter(|(_, entry)| entry.linked && entry.count != 0)
        {
            if let Some(key) =
                new_keys[old.key(at) as usize].filter(|_| !self.is_closed(old.time(at)))
            {
                let degree = old.degrees.get(at as usize).copied().unwrap_or(0);
                self.restore(key, old.bytes(at), [entry.count, degree, old.time(at)]);
            }
        }
        self.first_new = self.rows.entries.len();
    }

    pub(super) fn is_rarely_read(&self) -> bool {
        let rare = self.probes * ROWS_PER_PROBE < self.rows.entries.len();
        rare && self.rows.are_appended() && self.row_bytes() > UNREAD_BYTES
    }

    pub(super) fn evict_rows(&mut self) {
        self.probes = 0;
        self.take_rows();
        (0..self.lists.len() as u32).for_each(|key| self.set_stored(key, self.total(key)));
    }

    fn take_rows(&mut self) -> RowStore {
        (self.dirty, self.first_new, self.garbage, self.widest) = (Dirty::default(), 0, 0, 0);
        let empty = RowStore::new(self.rows.are_appended());
        std::mem::replace(&mut self.rows, empty)
    }

    pub(super) fn row_bytes(&self) -> usize {
        let RowStore { bytes, entries, degrees, times } = &self.rows;
        let bytes = match bytes {
            RowBytes::Unique(rows) => rows.memory_bytes(),
            RowBytes::Appended(arena, spans) => arena.memory_bytes() + vec_bytes(spans),
        };
        bytes + vec_bytes(entries) + vec_bytes(degrees) + vec_bytes(times)
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.row_bytes() + vec_bytes(&self.lists)
    }
}
