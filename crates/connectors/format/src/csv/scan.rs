//! Finds the delimiters and line ends that are outside quotes, 64 bytes at a time.
//!
//! Each block becomes one bitmask per kind of byte. A running XOR over the quote mask marks what
//! is inside quotes. A quote opens a field only at its start, so `5" pipe` is ordinary text.

use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Quoting, chunker::Cut, window::count};

pub(super) const BLOCK: usize = 64;
pub(super) const PLAIN_QUOTES: &str = "; if quotes mean nothing in this file, set `quoting: none`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Dialect {
    pub delimiter: u8,
    /// LF, which may follow a CR, or else CR alone.
    pub newline: u8,
    /// Spaces around fields are there for looks.
    pub padded: bool,
    #[serde(default)]
    pub quoting: Quoting,
}

impl Dialect {
    /// Calls `visit` with each block's offset and its masks of field ends and of record ends. It
    /// returns whether the text ends inside quotes.
    #[inline(always)]
    pub(super) fn scan(self, text: &[u8], visit: impl FnMut(usize, u64, u64)) -> bool {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("popcnt")
        {
            // SAFETY: the processor has each feature that the function asks for.
            return unsafe { self.scan_wide(text, visit) };
        }
        self.scan_with(mask, text, visit)
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi1,popcnt")]
    fn scan_wide(self, text: &[u8], visit: impl FnMut(usize, u64, u64)) -> bool {
        self.scan_with(|block, byte| wide_mask(block, byte), text, visit)
    }

    #[inline(always)]
    fn scan_with(
        self,
        mask: impl Fn(&[u8; BLOCK], u8) -> u64,
        text: &[u8],
        mut visit: impl FnMut(usize, u64, u64),
    ) -> bool {
        let (blocks, rest) = text.as_chunks::<BLOCK>();
        let mut last = [0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        // All ones inside quotes; and 1 if a quote may open at the next byte.
        let (mut quoted, mut may_open) = (0u64, 1u64);
        for index in 0..=blocks.len() {
            let block = blocks.get(index).unwrap_or(&last);
            let mut quotes = if self.quoting == Quoting::Csv { mask(block, b'"') } else { 0 };
            let newlines = mask(block, self.newline);
            let ends = mask(block, self.delimiter) | newlines;
            let starts = if self.padded { ends | mask(block, b' ') } else { ends };
            let mut inside = quoted;
            while quotes != 0 {
                inside = prefix_xor(quotes) ^ quoted;
                let stray = quotes & inside & !((starts | quotes) << 1 | may_open);
                if stray == 0 {
                    break;
                }
                quotes ^= 1 << stray.trailing_zeros();
                inside = quoted;
            }
            quoted = (inside as i64 >> 63) as u64;
            may_open = (starts | quotes) >> 63;
            visit(index * BLOCK, ends & !inside, newlines & !inside);
        }
        quoted != 0
    }

    /// The whole records in text that starts on `line`, or nothing if more text is needed.
    pub(crate) fn cut(self, text: &[u8], last: bool, line: u64) -> Result<Option<Cut>> {
        let (mut bytes, mut records, mut open) = (0, 0, false);
        let has_quotes = memchr::memchr(b'"', text).is_some();
        if has_quotes {
            open = self.scan(text, |offset, _, newlines| {
                records += u64::from(newlines.count_ones());
                if newlines != 0 {
                    bytes = offset + BLOCK - newlines.leading_zeros() as usize;
                }
            });
        } else {
            bytes = memchr::memrchr(self.newline, text).map_or(0, |at| at + 1);
        }
        let lines = count(self.newline, &text[..bytes]);
        let records = if has_quotes { records } else { lines };
        Ok(match (last, open) {
            (true, true) if bytes == 0 => {
                return Err(Error::failed(format!(
                    "line {line}: a quote is never closed{PLAIN_QUOTES}"
                )));
            }
            (true, false) if bytes < text.len() => {
                Some(Cut { bytes: text.len(), records: records + 1, lines })
            }
            _ => (last || bytes > 0).then_some(Cut { bytes, records, lines }),
        })
    }
}

/// Bit n is set if an odd number of the bits up to n are.
#[inline(always)]
fn prefix_xor(mut bits: u64) -> u64 {
    bits ^= bits << 1;
    bits ^= bits << 2;
    bits ^= bits << 4;
    bits ^= bits << 8;
    bits ^= bits << 16;
    bits ^ bits << 32
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn mask(block: &[u8; BLOCK], byte: u8) -> u64 {
    use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_set1_epi8};
    let part = |at: usize| {
        // SAFETY: every x86-64 has SSE2, and the 16 bytes from `at` are inside the block.
        let bits = unsafe {
            let bytes = _mm_loadu_si128(block.as_ptr().add(at).cast());
            _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte as i8)))
        };
        (bits as u64) << at
    };
    part(0) | part(16) | part(32) | part(48)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn wide_mask(block: &[u8; BLOCK], byte: u8) -> u64 {
    use std::arch::x86_64::{
        _mm256_cmpeq_epi8, _mm256_loadu_si256, _mm256_movemask_epi8, _mm256_set1_epi8,
    };
    let half = |at: usize| {
        // SAFETY: the 32 bytes from `at` are inside the block.
        let bytes = unsafe { _mm256_loadu_si256(block.as_ptr().add(at).cast()) };
        let bits = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(byte as i8)));
        u64::from(bits as u32) << at
    };
    half(0) | half(32)
}

#[cfg(not(target_arch = "x86_64"))]
use portable_mask as mask;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn portable_mask(block: &[u8; BLOCK], byte: u8) -> u64 {
    let words = block.as_chunks::<8>().0.iter().enumerate();
    words.fold(0, |mask, (index, word)| {
        let matches = crate::digits::matching_bytes(u64::from_le_bytes(*word), byte);
        // The multiplication gathers one bit of each byte into the top byte.
        mask | ((matches >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) << (index * 8)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_mask_finds_every_byte() {
        let block: [u8; BLOCK] = std::array::from_fn(|at| (at * at * 7 % 251) as u8);
        for byte in 0..=255 {
            let expected = (0..BLOCK).filter(|at| block[*at] == byte).map(|at| 1 << at).sum();
            assert_eq!((portable_mask(&block, byte), mask(&block, byte)), (expected, expected));
        }
    }

    #[test]
    fn every_processor_finds_the_same_fields() {
        let text: Vec<u8> = (0..5000).map(|at| b"ab,\"\n ,c"[at * at / 7 % 8]).collect();
        let dialect =
            Dialect { delimiter: b',', newline: b'\n', padded: false, quoting: Quoting::Csv };
        let (mut best, mut portable) = (Vec::new(), Vec::new());
        let open = dialect.scan(&text, |at, ends, lines| best.push((at, ends, lines)));
        let visit = |at, ends, lines| portable.push((at, ends, lines));
        assert_eq!(open, dialect.scan_with(portable_mask, &text, visit));
        assert_eq!(best, portable);
    }
}
