//! A variable-length encoding of integers, whose bytes sort as the values do.
//!
//! The first byte is the value itself, from 0 to 189, or gives the sign and the number of
//! big-endian bytes that follow. It is never `00` or `FF`, which stand for NULL.

use arrow::datatypes::i256;

const ZERO: u8 = 0x21;
const LAST_INLINE: u8 = 0xDE;

/// The most bytes that a 64-bit value takes.
pub(crate) const MAX_BYTES: usize = 9;

/// Appends a value.
#[inline(always)]
pub fn put(value: i64, out: &mut Vec<u8>) {
    let (marker, body, length) = parts(value);
    // A copy of fixed size, cut back afterwards, is much faster than one of varying size.
    let end = out.len() + 1 + length;
    out.reserve(MAX_BYTES);
    out.push(marker);
    out.extend_from_slice(&body.to_be_bytes());
    out.truncate(end);
}

/// Returns a value's first byte, the remaining bytes left-aligned in a word, and their number.
#[inline(always)]
pub(crate) fn parts(value: i64) -> (u8, u64, usize) {
    let magnitude = (value ^ (value >> 63)) as u64;
    let length = (71 - (magnitude | 1).leading_zeros()) / 8;
    let body = (value as u64) << (64 - 8 * length);
    if value as u64 <= u64::from(LAST_INLINE - ZERO) {
        (ZERO + value as u8, body, 0)
    } else {
        (marker(value < 0, length as u8), body, length as usize)
    }
}

/// Reads a value from the front of `input`, and advances it. `None` if the bytes are not valid.
#[inline(always)]
pub fn take(input: &mut &[u8]) -> Option<i64> {
    take_masked(input, 0)
}

pub(crate) fn put_wide(value: i256, out: &mut Vec<u8>) {
    if let Some(narrow) = value.to_i128().and_then(|value| i64::try_from(value).ok()) {
        return put(narrow, out);
    }
    let fill = if value.is_negative() { 0xFF } else { 0 };
    let bytes = value.to_be_bytes();
    let body = &bytes[bytes.iter().take_while(|byte| **byte == fill).count()..];
    out.push(marker(value.is_negative(), body.len() as u8));
    out.extend_from_slice(body);
}

/// `mask` is `FF` if the bytes were inverted.
#[inline(always)]
pub(crate) fn take_masked(input: &mut &[u8], mask: u8) -> Option<i64> {
    let (first, rest) = input.split_first()?;
    let marker = first ^ mask;
    let length = body_length(marker);
    if length == 0 {
        *input = rest;
        return Some(i64::from(marker - ZERO));
    }
    let (body, after) = rest.split_at_checked(length).filter(|_| length <= 8)?;
    *input = after;
    let fill = if marker < ZERO { -1 } else { 0 };
    Some(match rest.first_chunk() {
        // One 8-byte load, which may read past the value, avoids a loop of varying length.
        Some(word) => {
            let word = u64::from_be_bytes(word.map(|byte| byte ^ mask)) ^ fill as u64;
            (word >> (64 - 8 * length)) as i64 ^ fill
        }
        None => body.iter().fold(fill, |value, byte| value << 8 | i64::from(byte ^ mask)),
    })
}

#[inline]
pub(crate) fn take_wide(input: &mut &[u8], mask: u8) -> Option<i256> {
    let marker = input.first()? ^ mask;
    let length = body_length(marker);
    if length < 8 {
        return take_masked(input, mask).map(|value| i256::from_i128(value.into()));
    }
    let body = input.split_off(..=length)?;
    let mut bytes = [if marker < ZERO { 0xFF } else { 0 }; 32];
    for (to, from) in bytes[32_usize.checked_sub(length)?..].iter_mut().zip(&body[1..]) {
        *to = from ^ mask;
    }
    Some(i256::from_be_bytes(bytes))
}

#[inline(always)]
fn marker(negative: bool, length: u8) -> u8 {
    if negative { ZERO - length } else { LAST_INLINE + length }
}

#[inline(always)]
pub(crate) fn body_length(marker: u8) -> usize {
    usize::from(ZERO.saturating_sub(marker) + marker.saturating_sub(LAST_INLINE))
}
