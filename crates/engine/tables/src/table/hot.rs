//! A table's recently written rows: a hash index over the very log that is handed to storage.
//!
//! A slot is 32 bits of a key's hash and the address of its latest entry. The hash's top bits pick
//! the slot, so growing the index is one sequential pass that reads no key.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use noetl_core::{Error, Result};
use noetl_state::{Address, Entry, EntryLog, WriteBatch, prefetch};

const LEAST_SLOTS: usize = 64;
/// The log is packed at a barrier once it has this many more replaced entries than keys.
const SPARE_ENTRIES: usize = 1 << 16;
/// Half of what a slot can address, so that one more epoch always fits.
const FULL_LOG: Address = 1 << 31;

/// Names one version of a row, until the next barrier.
pub(super) type Version = u32;

/// Where a key is in the index, or would go. Valid until the next write.
#[derive(Clone, Copy)]
pub(super) struct Place {
    slot: usize,
    hash: u32,
    pub(super) version: Option<Version>,
}

#[derive(Default)]
pub(super) struct HotRows {
    hasher: RandomState,
    /// 0 is a free slot, and no hash is 0. There are none, or a power of two.
    slots: Vec<u64>,
    log: EntryLog,
    keys: usize,
    entries: usize,
    /// A key that is not here is not in storage either.
    pub(super) complete: bool,
}

impl HotRows {
    pub(super) fn new(complete: bool) -> Self {
        Self { complete, ..Self::default() }
    }

    pub(super) fn surely_no_rows(&self) -> bool {
        self.complete && self.keys == 0
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.slots.len() * size_of::<u64>() + self.log.memory_bytes()
    }

    #[inline]
    pub(super) fn hash(&self, key: &[u8]) -> u32 {
        (self.hasher.hash_one(key) >> 32) as u32 | 1
    }

    /// Makes room for more keys. It must precede finding or writing them.
    pub(super) fn reserve(&mut self, more: usize) {
        let needed = (self.keys + more) * 3 / 2 + 1;
        if needed <= self.slots.len() {
            return;
        }
        let size = needed.next_power_of_two().max(LEAST_SLOTS);
        for taken in std::mem::replace(&mut self.slots, vec![0; size]) {
            if taken != 0 {
                let mut slot = self.home((taken >> 32) as u32);
                while self.slots[slot] != 0 {
                    slot = (slot + 1) & (size - 1);
                }
                self.slots[slot] = taken;
            }
        }
    }

    #[inline]
    pub(super) fn prefetch(&self, hash: u32) {
        prefetch(&self.slots[self.home(hash)]);
    }

    #[inline]
    pub(super) fn find(&self, key: &[u8], hash: u32) -> Place {
        let mut slot = self.home(hash);
        loop {
            let taken = self.slots[slot];
            if taken == 0 {
                return Place { slot, hash, version: None };
            }
            if (taken >> 32) as u32 == hash && self.get(taken as Version).0 == key {
                return Place { slot, hash, version: Some(taken as Version) };
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
    }

    #[inline]
    pub(super) fn get(&self, version: Version) -> Entry<'_> {
        self.log.get(version.into())
    }

    #[inline]
    pub(super) fn put_with(
        &mut self,
        place: Place,
        key: &[u8],
        append: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Version> {
        let address = self.log.put_with(key, append);
        self.point(place, address)
    }

    pub(super) fn delete(&mut self, place: Place, key: &[u8]) -> Result<Version> {
        let address = self.log.delete(key);
        self.point(place, address)
    }

    /// The latest version of each key.
    pub(super) fn versions(&self) -> impl Iterator<Item = Version> {
        self.slots.iter().filter(|taken| **taken != 0).map(|taken| *taken as Version)
    }

    /// What was written since the last call.
    pub(super) fn take_batch(&mut self) -> WriteBatch {
        self.log.take_batch()
    }

    /// Drops replaced entries if there are many. Everything must have been taken.
    pub(super) fn tidy(&mut self) {
        if self.entries < 2 * self.keys + SPARE_ENTRIES && self.log.end() < FULL_LOG {
            return;
        }
        let mut packed = Self::new(self.complete);
        packed.reserve(self.keys);
        for version in self.versions() {
            let (key, Some(value)) = self.get(version) else { continue };
            let place = packed.find(key, packed.hash(key));
            let copied = packed.put_with(place, key, |out| out.extend_from_slice(value));
            if copied.is_err() || packed.log.end() >= FULL_LOG / 2 {
                packed = Self::new(false);
                break;
            }
        }
        packed.take_batch();
        *self = packed;
    }

    /// Everything must have been taken.
    pub(super) fn evict(&mut self) {
        *self = Self::new(self.surely_no_rows());
    }

    #[inline]
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn point(&mut self, place: Place, address: Address) -> Result<Version> {
        let version = Version::try_from(address)
            .map_err(|_| Error::exhausted("one actor wrote over 2 GB of rows in one epoch"))?;
        self.slots[place.slot] = u64::from(place.hash) << 32 | address;
        self.keys += usize::from(place.version.is_none());
        self.entries += 1;
        Ok(version)
    }
}
