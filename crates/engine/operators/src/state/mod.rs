//! The in-memory structures that stateful operators share, and their layouts in the state tables.

mod arena;
mod bag;
mod bags;
mod expiry;
mod groups;
mod key_table;
mod output_buffer;
mod sorted_rows;
mod value;

pub(crate) use arena::{Arena, Span};
pub(crate) use bag::{Bag, Position};
pub(crate) use bags::{Bags, DeltaSlice, Deltas};
pub(crate) use expiry::{Expiry, Sweep};
pub(crate) use groups::Groups;
pub(crate) use key_table::KeyTable;
pub(crate) use output_buffer::OutputBuffer;
pub(crate) use sorted_rows::{SortedRows, order_of, row_of};
pub(crate) use value::{ValueReader, put_bytes, put_int, put_wide};

/// How many entries one step of a scan reads.
pub(crate) const SCAN_ENTRIES: usize = 4096;
/// How many groups' scans start at once.
pub(crate) const CONCURRENT_SCANS: usize = if cfg!(test) { 2 } else { 16 };
/// How many items ahead a loop over scattered state prefetches.
pub(crate) const LOOK_AHEAD: usize = 8;

/// The ids that have changed since the last barrier, in the order of their first change.
#[derive(Default)]
pub(crate) struct Dirty {
    flags: Vec<bool>,
    ids: Vec<u32>,
}

impl Dirty {
    /// Marks an id dirty, and returns whether it was clean.
    #[inline]
    pub(crate) fn mark(&mut self, id: u32) -> bool {
        if id as usize >= self.flags.len() {
            self.flags.resize((id as usize + 1).next_multiple_of(1024), false);
        }
        let clean = !self.flags[id as usize];
        if clean {
            self.flags[id as usize] = true;
            self.ids.push(id);
        }
        clean
    }

    pub(crate) fn take(&mut self) -> Vec<u32> {
        for id in &self.ids {
            self.flags[*id as usize] = false;
        }
        std::mem::take(&mut self.ids)
    }
}

/// Whether to rebuild a cache without its garbage. Waiting for half keeps the cost per change fixed.
pub(crate) fn worth_compacting(garbage: usize, entries: usize) -> bool {
    garbage > 8 && garbage * 2 > entries
}

/// Keeps the items whose ids are in `kept`, which ascends.
pub(crate) fn retain<T: Default>(items: &mut Vec<T>, kept: &[u32]) {
    *items = kept.iter().map(|id| std::mem::take(&mut items[*id as usize])).collect();
}

/// For each old id, its new one if it is in `kept`.
pub(crate) fn renumbering(kept: &[u32], before: usize) -> Vec<Option<u32>> {
    let mut new_ids = vec![None; before];
    for (new, old) in kept.iter().enumerate() {
        new_ids[*old as usize] = Some(new as u32);
    }
    new_ids
}

pub(crate) fn vec_bytes<T>(items: &Vec<T>) -> usize {
    items.capacity() * size_of::<T>()
}
