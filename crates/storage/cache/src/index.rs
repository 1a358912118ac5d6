//! The in-memory index of a pool's entries, and its eviction policy. No I/O.
//!
//! Entries are appended to segments, and space comes back a segment at a time. An entry that has
//! been read since it was written is hot. When a segment is reclaimed, its hot entries move to a
//! new one and the rest are evicted, so a scan that reads everything once displaces only cold
//! entries.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

pub(crate) type Key = Arc<[u8]>;
pub(crate) type SegmentId = u64;

/// The share of the capacity that may be hot. Beyond it, the least recently read entries become
/// cold.
const HOT_PERCENT: u64 = 70;
/// A segment with more than this share of hot bytes frees too little to be worth rewriting.
const KEEP_PERCENT: u64 = 80;
/// A segment with less than this still live is reclaimed first, and evicts nothing.
const SPARSE_PERCENT: u64 = 50;
/// How many small segments are merged at once.
const MERGE_WIDTH: usize = 32;

/// The space that an entry takes: its key is stored twice, with some framing.
pub(crate) fn charge(key: &[u8], value_bytes: u64) -> u64 {
    value_bytes + 2 * key.len() as u64 + 96
}

pub(crate) fn keys_with_prefix<T>(map: &BTreeMap<Key, T>, prefix: &[u8]) -> Vec<Key> {
    let from = map.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
    from.map(|(key, _)| key).take_while(|key| key.starts_with(prefix)).cloned().collect()
}

struct IndexEntry {
    segment: SegmentId,
    bytes: u64,
    /// The logical time of the last read, or `None` if the entry is cold.
    hot_since: Option<u64>,
}

#[derive(Default)]
struct SegmentUsage {
    /// Every key written to the segment. Some may have been removed or moved since.
    keys: Vec<Key>,
    written_bytes: u64,
    live_bytes: u64,
    hot_bytes: u64,
}

/// Segments to drop, after moving `survivors` out of them.
#[derive(Debug, PartialEq)]
pub(crate) struct CleaningPlan {
    pub(crate) segments: Vec<SegmentId>,
    pub(crate) survivors: Vec<(SegmentId, Key)>,
}

#[derive(Default)]
pub(crate) struct PoolIndex {
    hot_limit_bytes: u64,
    /// Ordered, so that the keys with one prefix are found without a scan.
    entries: BTreeMap<Key, IndexEntry>,
    segments: BTreeMap<SegmentId, SegmentUsage>,
    hot: BTreeMap<u64, Key>,
    hot_bytes: u64,
    tick: u64,
}

impl PoolIndex {
    pub(crate) fn new(capacity_bytes: u64) -> Self {
        Self { hot_limit_bytes: capacity_bytes * HOT_PERCENT / 100, ..Self::default() }
    }

    pub(crate) fn entry_count(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn segment_count(&self) -> usize {
        self.segments.len()
    }

    pub(crate) fn live_bytes(&self) -> u64 {
        self.segments.values().map(|segment| segment.live_bytes).sum()
    }

    pub(crate) fn segment_of(&self, key: &[u8]) -> Option<SegmentId> {
        self.entries.get(key).map(|entry| entry.segment)
    }

    /// Records a write. An entry that was hot stays hot.
    pub(crate) fn insert(&mut self, key: Key, segment: SegmentId, bytes: u64) {
        let hot_since = self.entries.get(&key).and_then(|entry| entry.hot_since);
        self.remove(&key);
        let into = self.segments.entry(segment).or_default();
        into.keys.push(key.clone());
        into.written_bytes += bytes;
        into.live_bytes += bytes;
        self.entries.insert(key.clone(), IndexEntry { segment, bytes, hot_since: None });
        self.set_hot_since(&key, hot_since);
    }

    /// Records a read.
    pub(crate) fn touch(&mut self, key: &[u8]) {
        self.tick += 1;
        self.set_hot_since(key, Some(self.tick));
        while self.hot_bytes > self.hot_limit_bytes && self.demote_one() {}
    }

    pub(crate) fn remove(&mut self, key: &[u8]) -> Option<SegmentId> {
        self.set_hot_since(key, None);
        let entry = self.entries.remove(key)?;
        self.segments.get_mut(&entry.segment)?.live_bytes -= entry.bytes;
        Some(entry.segment)
    }

    pub(crate) fn remove_prefix(&mut self, prefix: &[u8]) {
        for key in keys_with_prefix(&self.entries, prefix) {
            self.remove(&key);
        }
    }

    /// Forgets a segment, and returns how many entries that evicts.
    pub(crate) fn drop_segment(&mut self, id: SegmentId) -> u64 {
        let evicted = self.live_keys(id, false);
        for (_, key) in &evicted {
            self.remove(key);
        }
        self.segments.remove(&id);
        evicted.len() as u64
    }

    /// The cheapest way to free some space, or `None` if the pool is empty.
    pub(crate) fn choose_for_space(&mut self) -> Option<CleaningPlan> {
        if let Some(sparse) = self.choose_emptier_than(SPARSE_PERCENT) {
            return Some(sparse);
        }
        loop {
            let mostly_cold =
                |s: &SegmentUsage| s.hot_bytes * 100 <= s.written_bytes * KEEP_PERCENT;
            if let Some((&id, _)) = self.segments.iter().find(|(_, s)| mostly_cold(s)) {
                return Some(CleaningPlan {
                    segments: vec![id],
                    survivors: self.live_keys(id, true),
                });
            }
            if !self.demote_one() {
                return None;
            }
        }
    }

    /// Picks a segment of which less than `percent` is live. All of its live entries survive.
    pub(crate) fn choose_emptier_than(&self, percent: u64) -> Option<CleaningPlan> {
        let (&id, _) = (self.segments.iter())
            .filter(|(_, segment)| segment.live_bytes * 100 < segment.written_bytes * percent)
            .min_by_key(|(_, segment)| segment.live_bytes)?;
        Some(CleaningPlan { segments: vec![id], survivors: self.live_keys(id, false) })
    }

    /// The smallest segments, to be merged into one.
    pub(crate) fn choose_smallest(&self) -> CleaningPlan {
        let mut segments: Vec<_> = self.segments.keys().copied().collect();
        segments.sort_by_key(|id| self.segments[id].live_bytes);
        segments.truncate(MERGE_WIDTH);
        let survivors = segments.iter().flat_map(|id| self.live_keys(*id, false)).collect();
        CleaningPlan { segments, survivors }
    }

    fn live_keys(&self, id: SegmentId, only_hot: bool) -> Vec<(SegmentId, Key)> {
        let wanted =
            |entry: &IndexEntry| entry.segment == id && (entry.hot_since.is_some() || !only_hot);
        let keys = self.segments.get(&id).into_iter().flat_map(|segment| &segment.keys);
        keys.filter(|key| self.entries.get(*key).is_some_and(wanted))
            .map(|key| (id, key.clone()))
            .collect()
    }

    fn demote_one(&mut self) -> bool {
        let Some(key) = self.hot.values().next().cloned() else { return false };
        self.set_hot_since(&key, None);
        true
    }

    fn set_hot_since(&mut self, key: &[u8], hot_since: Option<u64>) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Some(segment) = self.segments.get_mut(&entry.segment) else { return };
        let mut shared_key = None;
        if let Some(tick) = std::mem::replace(&mut entry.hot_since, hot_since) {
            shared_key = self.hot.remove(&tick);
            segment.hot_bytes -= entry.bytes;
            self.hot_bytes -= entry.bytes;
        }
        if let Some(tick) = hot_since {
            self.hot.insert(tick, shared_key.unwrap_or_else(|| key.into()));
            segment.hot_bytes += entry.bytes;
            self.hot_bytes += entry.bytes;
        }
    }
}
