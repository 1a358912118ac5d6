//! Gives byte strings dense ids, a batch at a time.
//!
//! It is not a library's hash table because it loads the slots of `STRIDE` keys before it probes
//! any, so that their cache misses overlap.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use noetl_codec::Rows;

use super::{Arena, Span, vec_bytes};

const INLINE_BYTES: usize = 24;
const STRIDE: usize = 128;
/// A table with fewer slots is in the processor's cache already.
const CACHED_SLOTS: usize = 1 << 13;

/// `MASKS[INLINE_BYTES - n..]` starts with `n` bytes of ones.
const MASKS: [u8; 2 * INLINE_BYTES] = {
    let mut masks = [0; 2 * INLINE_BYTES];
    let mut index = 0;
    while index < INLINE_BYTES {
        masks[index] = 0xff;
        index += 1;
    }
    masks
};

/// A short key, padded with zeros, or the page and start of a long one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, align(32))]
struct StoredKey {
    words: [[u8; 8]; 3],
    len: u32,
    scope: u32,
}

/// Interns (scope, bytes) pairs. A scope is any number, such as a group's id, so one table can hold
/// a separate set of strings for each group.
#[derive(Default)]
pub(crate) struct KeyTable {
    /// Open addressing, at most half full. A slot is 0, or 32 bits of hash above the id plus one.
    slots: Vec<u64>,
    entries: Vec<StoredKey>,
    long_keys: Arena,
    hasher: RandomState,
}

impl KeyTable {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn key(&self, id: u32) -> &[u8] {
        let entry = &self.entries[id as usize];
        if entry.len as usize <= INLINE_BYTES {
            return &entry.words.as_flattened()[..entry.len as usize];
        }
        let [page, start, _] = entry.words.map(|word| u64::from_le_bytes(word) as u32);
        self.long_keys.get(Span { page, start, len: entry.len })
    }

    #[inline]
    pub(crate) fn prefetch(&self, id: u32) {
        noetl_state::prefetch(&self.entries[id as usize]);
    }

    #[inline]
    pub(crate) fn scope(&self, id: u32) -> u32 {
        self.entries[id as usize].scope
    }

    /// Replaces `ids` by the id of each key. New keys take the next ids, in order.
    pub(crate) fn intern_all(&mut self, keys: &Rows, scopes: Option<&[u32]>, ids: &mut Vec<u32>) {
        ids.clear();
        ids.reserve(keys.len());
        let mut rest = keys.bytes();
        let mut probes = Vec::with_capacity(keys.len().min(STRIDE));
        for first in (0..keys.len()).step_by(STRIDE) {
            let rows = first..keys.len().min(first + STRIDE);
            self.reserve(rows.len());
            probes.clear();
            for row in rows.clone() {
                let len = keys.get(row).len();
                probes.push(self.probe(rest, len, scopes.map_or(0, |scopes| scopes[row])));
                rest = &rest[len..];
            }
            if self.slots.len() > CACHED_SLOTS {
                self.preload(&probes);
            }
            ids.extend(rows.zip(&probes).map(|(row, probe)| self.find(probe, || keys.get(row))));
        }
    }

    pub(crate) fn intern(&mut self, key: &[u8], scope: u32) -> u32 {
        self.reserve(1);
        let probe = self.probe(key, key.len(), scope);
        self.find(&probe, || key)
    }

    /// A new table of only the `kept` ids, renumbered in that order, with their scopes mapped by
    /// `rescope`.
    pub(crate) fn retained(&self, kept: &[u32], rescope: impl Fn(u32) -> u32) -> Self {
        let mut table = Self::default();
        table.reserve(kept.len());
        for id in kept {
            table.intern(self.key(*id), rescope(self.scope(*id)));
        }
        table
    }

    /// Forgets the keys. The slots stay allocated, unless they were mostly empty.
    pub(crate) fn clear(&mut self) {
        if self.slots.len() > 8 * self.entries.len() {
            self.slots = Vec::new();
        }
        self.slots.fill(0);
        self.entries.clear();
        self.long_keys = Arena::default();
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        vec_bytes(&self.slots) + vec_bytes(&self.entries) + self.long_keys.memory_bytes()
    }

    /// Builds the entry to search for, and its hash. The key is the first `len` of `bytes`.
    #[inline(always)]
    fn probe(&self, bytes: &[u8], len: usize, scope: u32) -> (StoredKey, u32) {
        let mut entry = StoredKey { words: [[0; 8]; 3], len: len as u32, scope };
        if len > INLINE_BYTES {
            return (entry, (self.hasher.hash_one((&bytes[..len], scope)) >> 32) as u32);
        }
        let inline = entry.words.as_flattened_mut();
        match bytes.first_chunk::<INLINE_BYTES>() {
            // Reading past the key and masking is a few instructions, where a copy is a call.
            Some(chunk) => {
                let masks = &MASKS[INLINE_BYTES - len..][..INLINE_BYTES];
                for index in 0..INLINE_BYTES {
                    inline[index] = chunk[index] & masks[index];
                }
            }
            None => inline[..len].copy_from_slice(&bytes[..len]),
        }
        let [first, second, third] = entry.words.map(u64::from_le_bytes);
        let hash = self.hasher.hash_one((first, second, third, entry.len, scope));
        (entry, (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32)
    }

    fn preload(&self, probes: &[(StoredKey, u32)]) {
        let mask = self.slots.len() - 1;
        let mut slots = [0; STRIDE];
        for (slot, (_, hash)) in slots.iter_mut().zip(probes) {
            *slot = self.slots[*hash as usize & mask];
        }
        let likely = slots.iter().zip(probes).map(|(slot, (_, hash))| {
            let id = if (slot >> 32) as u32 == *hash { (*slot as u32).wrapping_sub(1) } else { 0 };
            self.entries.get(id as usize).map_or(0, |entry| entry.len)
        });
        std::hint::black_box(likely.fold(0, u32::wrapping_add));
    }

    #[inline(always)]
    fn find<'a>(&mut self, (wanted, hash): &(StoredKey, u32), key: impl Fn() -> &'a [u8]) -> u32 {
        let mask = self.slots.len() - 1;
        let inline = wanted.len as usize <= INLINE_BYTES;
        let mut index = *hash as usize & mask;
        while let slot @ 1.. = self.slots[index] {
            if (slot >> 32) as u32 == *hash {
                let id = slot as u32 - 1;
                let entry = &self.entries[id as usize];
                let equal = match inline {
                    true => entry == wanted,
                    false => entry.scope == wanted.scope && self.key(id) == key(),
                };
                if equal {
                    return id;
                }
            }
            index = (index + 1) & mask;
        }
        let mut entry = *wanted;
        if !inline {
            let span = self.long_keys.push(key());
            entry.words = [span.page, span.start, 0].map(|word| u64::from(word).to_le_bytes());
        }
        self.entries.push(entry);
        self.slots[index] = u64::from(*hash) << 32 | self.entries.len() as u64;
        self.entries.len() as u32 - 1
    }

    #[inline]
    fn reserve(&mut self, more: usize) {
        if (self.entries.len() + more) * 2 > self.slots.len() {
            self.grow(((self.entries.len() + more) * 2).next_power_of_two());
        }
    }

    #[cold]
    fn grow(&mut self, capacity: usize) {
        let old = std::mem::replace(&mut self.slots, vec![0; capacity]);
        for slot in old.into_iter().filter(|slot| *slot != 0) {
            let mut index = (slot >> 32) as usize & (capacity - 1);
            while self.slots[index] != 0 {
                index = (index + 1) & (capacity - 1);
            }
            self.slots[index] = slot;
        }
    }
}
