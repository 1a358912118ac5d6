//! A Bloom filter that keeps each key's bits in one 32-byte line: one bit in each of eight words.

use xxhash_rust::xxh3::xxh3_64;

const BITS_PER_KEY: usize = 14;
const LINE_BYTES: usize = 32;

#[inline]
pub(crate) fn key_hash(key: &[u8]) -> u64 {
    xxh3_64(key)
}

pub(super) fn build(hashes: &[u64]) -> Vec<u8> {
    let mut lines = vec![[0; LINE_BYTES]; (hashes.len() * BITS_PER_KEY).div_ceil(LINE_BYTES * 8)];
    for hash in hashes {
        let index = line_of(*hash, lines.len());
        for (word, bit) in lines[index].as_chunks_mut().0.iter_mut().zip(bits(*hash)) {
            *word = (u32::from_le_bytes(*word) | bit).to_le_bytes();
        }
    }
    lines.into_flattened()
}

#[inline]
pub(super) fn may_contain(filter: &[u8], hash: u64) -> bool {
    let lines = filter.as_chunks::<LINE_BYTES>().0;
    lines.get(line_of(hash, lines.len())).is_none_or(|line| {
        let words = line.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        words.zip(bits(hash)).fold(0, |missing, (word, bit)| missing | !word & bit) == 0
    })
}

/// The high 24 bits of the hash pick the line.
#[inline]
fn line_of(hash: u64, lines: usize) -> usize {
    (((hash >> 40) * lines as u64) >> 24) as usize
}

/// The low 40 bits, five at a time, pick the bits.
#[inline]
fn bits(hash: u64) -> [u32; 8] {
    std::array::from_fn(|word| 1 << (hash >> (5 * word) & 31))
}
