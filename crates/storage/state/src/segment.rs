//! A write batch in key order, with each key once. The entries stay where they were written.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use noetl_codec::VNODE_BYTES;
use noetl_core::Epoch;

use crate::{Address, Entry, EntryLog, WriteBatch};

/// How many entries ahead a sequential reader prefetches.
const PREFETCH_DISTANCE: usize = 12;
/// Below this many entries, counting them by vnode costs more than it saves.
const COUNTING_SORT_ENTRIES: usize = 1024;
const DIGIT_BYTES: usize = 7;
const ADDRESS_BITS: u32 = 48;
const SUPERSEDED: u64 = u64::MAX;

pub(crate) struct Segment {
    pub(crate) epoch: Epoch,
    log: EntryLog,
    order: Vec<Address>,
    /// The pipeline's count of buffered bytes, which includes this segment until it is dropped.
    counted_in: Arc<AtomicUsize>,
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.counted_in.fetch_sub(self.memory_bytes(), Relaxed);
    }
}

impl Segment {
    pub(crate) fn new(
        epoch: Epoch,
        WriteBatch(log): WriteBatch,
        counted_in: Arc<AtomicUsize>,
    ) -> Self {
        let segment = Self { epoch, order: sorted_addresses(&log), log, counted_in };
        segment.counted_in.fetch_add(segment.memory_bytes(), Relaxed);
        segment
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.log.memory_bytes() + self.order.len() * size_of::<Address>()
    }

    #[inline]
    pub(crate) fn entry(&self, index: usize) -> Entry<'_> {
        self.log.get(self.order[index])
    }

    #[inline]
    pub(crate) fn prefetch_after(&self, index: usize) {
        if let Some(address) = self.order.get(index + PREFETCH_DISTANCE) {
            self.log.prefetch(*address);
        }
    }

    /// The index of the first key that is not below this one.
    pub(crate) fn seek(&self, key: &[u8]) -> usize {
        self.order.partition_point(|address| self.log.get(*address).0 < key)
    }

    pub(crate) fn find(&self, key: &[u8]) -> Option<Entry<'_>> {
        self.order.get(self.seek(key)).map(|at| self.log.get(*at)).filter(|entry| entry.0 == key)
    }
}

#[derive(Clone, Copy, Default)]
struct SortEntry {
    /// The seven bytes of its key that are being compared, as [`digit`] packs them.
    digit: u64,
    /// Its vnode, then its address in the log.
    location: u64,
}

impl SortEntry {
    fn vnode(self) -> usize {
        (self.location >> ADDRESS_BITS) as usize
    }

    fn address(self) -> Address {
        self.location & ((1 << ADDRESS_BITS) - 1)
    }
}

/// Packs up to seven bytes into an integer that sorts as they do. Its last byte is their length, or
/// 8 if more bytes follow.
#[inline]
fn digit(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(eight) => u64::from_be_bytes(*eight) & !0xFF | 8,
        None => {
            let value = bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte));
            value << (8 * (DIGIT_BYTES - bytes.len())) << 8 | bytes.len() as u64
        }
    }
}

/// Sorts by vnode, then within each vnode, which mostly fits the processor's cache, by seven bytes
/// at a time. Keys are read again only where those bytes tie.
fn sorted_addresses(log: &EntryLog) -> Vec<Address> {
    let mut items = by_vnode(log);
    let mut order = Vec::with_capacity(items.len());
    let mut ties = Vec::new();
    for vnode in items.chunk_by_mut(|a, b| a.vnode() == b.vnode()) {
        ties.push((0..vnode.len(), VNODE_BYTES));
        while let Some((range, depth)) = ties.pop() {
            let mut start = range.start;
            let tied = &mut vnode[range];
            if depth > VNODE_BYTES {
                tied.iter_mut().for_each(|i| i.digit = digit(&log.get(i.address()).0[depth..]));
            }
            tied.sort_unstable_by_key(|item| item.digit);
            for equal in tied.chunk_by_mut(|a, b| a.digit == b.digit) {
                let count = equal.len();
                if count > 1 && equal[0].digit & 0xFF > DIGIT_BYTES as u64 {
                    ties.push((start..start + count, depth + DIGIT_BYTES));
                } else if count > 1 {
                    let last = equal.iter().map(|item| item.location).max();
                    let older = equal.iter_mut().filter(|item| Some(item.location) != last);
                    older.for_each(|item| item.location = SUPERSEDED);
                }
                start += count;
            }
        }
        order.extend(vnode.iter().filter(|i| i.location != SUPERSEDED).map(|item| item.address()));
    }
    order
}

fn by_vnode(log: &EntryLog) -> Vec<SortEntry> {
    let vnode = |key: &[u8]| u16::from_be_bytes([key[0], key[1]]);
    let item = |address: Address, key: &[u8]| SortEntry {
        digit: digit(&key[VNODE_BYTES..]),
        location: u64::from(vnode(key)) << ADDRESS_BITS | address,
    };
    if log.memory_bytes() < COUNTING_SORT_ENTRIES * size_of::<SortEntry>() {
        let mut items = Vec::new();
        log.for_each(|address, (key, _)| items.push(item(address, key)));
        items.sort_unstable_by_key(|item| item.location);
        return items;
    }
    let mut next = Vec::new();
    log.for_each(|_, (key, _)| {
        let vnode = usize::from(vnode(key));
        if vnode >= next.len() {
            next.resize(vnode + 1, 0);
        }
        next[vnode] += 1;
    });
    let mut total = 0;
    for start in &mut next {
        total += std::mem::replace(start, total);
    }
    let mut items = vec![SortEntry::default(); total];
    log.for_each(|address, (key, _)| {
        let next = &mut next[usize::from(vnode(key))];
        items[*next] = item(address, key);
        *next += 1;
    });
    items
}
