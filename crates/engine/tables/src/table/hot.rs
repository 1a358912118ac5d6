//! A table's recently written rows. They are kept once, in the log of writes that also goes to
//! storage, with a hash index over it.
//!
//! A slot is 32 bits of a key's hash and the low 32 bits of the address of its latest entry. The
//! hash's top bits pick the slot, so growing the index is one sequential pass that reads no key.
//! The rest of each address is in a second array, which exists only once the log has passed 4 GB.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use noetl_state::{Address, Entry, EntryLog, WriteBatch, prefetch};

const MIN_SLOTS: usize = 64;
/// The log is compacted at a barrier once it has this many more replaced entries than keys.
const SPARE_ENTRIES: usize = 1 << 16;
/// The log is also compacted at this size, so that an ordinary epoch never takes it past 4 GB.
const MAX_LOG_BYTES: Address = 1 << 31;

/// The log address of one version of a row. Valid until the next barrier.
pub(super) type Version = Address;

/// Where a key is in the index, or would go. Valid until the next write.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    slot: usize,
    hash: u32,
    pub(super) version: Option<Version>,
}

#[derive(Default)]
pub(super) struct HotRows {
    hasher: RandomState,
    /// 0 is a free slot, and no hash is 0. There are none, or a power of two.
    slots: Vec<u64>,
    /// The high 32 bits of each slot's address. Empty while they are all 0.
    high_bits: Vec<u32>,
    log: EntryLog,
    keys: usize,
    entries: usize,
    /// Every row of the table is here, so a missing key need not be looked up in storage.
    pub(super) complete: bool,
}

impl HotRows {
    pub(super) fn new(complete: bool) -> Self {
        Self { complete, ..Self::default() }
    }

    pub(super) fn is_known_empty(&self) -> bool {
        self.complete && self.keys == 0
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.slots.len() * size_of::<u64>()
            + self.high_bits.len() * size_of::<u32>()
            + self.log.memory_bytes()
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
        let size = needed.next_power_of_two().max(MIN_SLOTS);
        let high_bits = std::mem::take(&mut self.high_bits);
        if !high_bits.is_empty() {
            self.high_bits = vec![0; size];
        }
        for (old, bits) in std::mem::replace(&mut self.slots, vec![0; size]).into_iter().enumerate()
        {
            if bits != 0 {
                let mut slot = self.first_slot((bits >> 32) as u32);
                while self.slots[slot] != 0 {
                    slot = (slot + 1) & (size - 1);
                }
                self.slots[slot] = bits;
                if let Some(high) = high_bits.get(old) {
                    self.high_bits[slot] = *high;
                }
            }
        }
    }

    #[inline]
    pub(super) fn prefetch(&self, hash: u32) {
        prefetch(&self.slots[self.first_slot(hash)]);
    }

    #[inline]
    pub(super) fn find(&self, key: &[u8], hash: u32) -> Probe {
        let mut slot = self.first_slot(hash);
        loop {
            let bits = self.slots[slot];
            if bits == 0 {
                return Probe { slot, hash, version: None };
            }
            if (bits >> 32) as u32 == hash && self.get(self.version_in(slot)).0 == key {
                return Probe { slot, hash, version: Some(self.version_in(slot)) };
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
    }

    #[inline]
    pub(super) fn get(&self, version: Version) -> Entry<'_> {
        self.log.get(version)
    }

    #[inline]
    pub(super) fn put_with(
        &mut self,
        probe: Probe,
        key: &[u8],
        append: impl FnOnce(&mut Vec<u8>),
    ) -> Version {
        let address = self.log.put_with(key, append);
        self.index(probe, address)
    }

    pub(super) fn delete(&mut self, probe: Probe, key: &[u8]) -> Version {
        let address = self.log.delete(key);
        self.index(probe, address)
    }

    /// The latest version of each key.
    fn versions(&self) -> impl Iterator<Item = Version> {
        (0..self.slots.len())
            .filter(|slot| self.slots[*slot] != 0)
            .map(|slot| self.version_in(slot))
    }

    /// What was written since the last call.
    pub(super) fn take_batch(&mut self) -> WriteBatch {
        self.log.take_batch()
    }

    /// Drops replaced entries if there are many. It must follow [`Self::take_batch`].
    pub(super) fn compact(&mut self) {
        if self.entries < 2 * self.keys + SPARE_ENTRIES && self.log.end() < MAX_LOG_BYTES {
            return;
        }
        let mut packed = Self::new(self.complete);
        packed.reserve(self.keys);
        for version in self.versions() {
            let (key, Some(value)) = self.get(version) else { continue };
            let probe = packed.find(key, packed.hash(key));
            packed.put_with(probe, key, |out| out.extend_from_slice(value));
            if packed.log.end() >= MAX_LOG_BYTES / 2 {
                packed = Self::new(false);
                break;
            }
        }
        packed.take_batch();
        *self = packed;
    }

    /// Frees every row. It must follow [`Self::take_batch`].
    pub(super) fn evict(&mut self) {
        *self = Self::new(self.is_known_empty());
    }

    #[inline]
    fn first_slot(&self, hash: u32) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 32) as usize
    }

    #[inline]
    fn version_in(&self, slot: usize) -> Version {
        let high = self.high_bits.get(slot).copied().unwrap_or(0);
        Version::from(high) << 32 | Version::from(self.slots[slot] as u32)
    }

    #[inline]
    fn index(&mut self, probe: Probe, address: Address) -> Version {
        self.slots[probe.slot] = u64::from(probe.hash) << 32 | u64::from(address as u32);
        // Addresses only rise, so the slot's old high bits are 0 whenever the new ones are.
        if let high @ 1.. = (address >> 32) as u32 {
            self.high_bits.resize(self.slots.len(), 0);
            self.high_bits[probe.slot] = high;
        }
        self.keys += usize::from(probe.version.is_none());
        self.entries += 1;
        address
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn rows_are_found_after_the_log_has_passed_4_gb() {
        let (mut hot, mut model) = (HotRows::new(true), BTreeMap::new());
        let mut random = StdRng::seed_from_u64(1);
        let assert_holds = |hot: &HotRows, model: &BTreeMap<[u8; 4], Option<[u8; 4]>>| {
            for (key, value) in model {
                let found = hot.find(key, hot.hash(key)).version.and_then(|at| hot.get(at).1);
                assert_eq!(found, value.as_ref().map(|value| &value[..]));
            }
        };
        // Taking a batch starts a new chunk, which uses up 64 KB of addresses but no more memory.
        // The keys keep growing in number, so the index also grows beyond that point.
        for write in 0..150_000_u32 {
            let key = random.random_range(0..=write / 2).to_be_bytes();
            let value = random.random_bool(0.8).then(|| write.to_be_bytes());
            hot.reserve(1);
            let probe = hot.find(&key, hot.hash(&key));
            match value {
                Some(value) => hot.put_with(probe, &key, |out| out.extend(value)),
                None => hot.delete(probe, &key),
            };
            model.insert(key, value);
            hot.take_batch();
        }
        assert!(hot.versions().any(|version| version > 2 << 32));
        assert_eq!(hot.versions().count(), model.len());
        assert_holds(&hot, &model);
        hot.compact();
        assert!(hot.high_bits.is_empty());
        assert_holds(&hot, &model);
    }
}
