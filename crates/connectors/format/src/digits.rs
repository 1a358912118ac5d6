//! Fast parsers for the plain forms of numbers and timestamps. They work on eight bytes at once,
//! and leave every other form, such as `007` or `1e5`, to the general parser.
//!
//! Each takes the bytes from the value's start onwards, and the value's length.

use noetl_types::calendar::{self, DAY, SECOND};

const ONES: u64 = 0x0101_0101_0101_0101;
pub(crate) const POWERS: [u64; 20] = {
    let mut powers = [1; 20];
    let mut at = 1;
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

/// The top bit of each byte of `word` that equals `byte`.
#[inline(always)]
pub(crate) fn matching_bytes(word: u64, byte: u8) -> u64 {
    let (differences, low) = (word ^ (ONES * u64::from(byte)), ONES * 0x7f);
    !(((differences & low) + low) | differences | low)
}

#[inline(always)]
fn load(bytes: &[u8]) -> u64 {
    #[cold]
    fn load_short(bytes: &[u8]) -> u64 {
        bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte))
    }
    bytes.first_chunk().map_or_else(|| load_short(bytes), |word| u64::from_le_bytes(*word))
}

/// The value of the first `length` bytes of a word, from 1 to 8, if they are all digits.
#[inline(always)]
fn word_value(word: u64, length: usize) -> Option<u64> {
    let digits = (word ^ (ONES * 0x30)) << (64 - 8 * length);
    if (digits | digits.wrapping_add(ONES * 0x76)) & (ONES * 0x80) != 0 {
        return None;
    }
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    Some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
}

/// From 1 to 18 digits.
#[inline(always)]
fn unsigned(bytes: &[u8], length: usize) -> Option<u64> {
    let word = |at: usize, length| word_value(load(&bytes[at..]), length);
    match length {
        1..=8 => word(0, length),
        9..=16 => Some(word(0, length - 8)? * POWERS[8] + word(length - 8, 8)?),
        17 | 18 => {
            let high = word(0, length - 16)? * POWERS[8] + word(length - 16, 8)?;
            Some(high * POWERS[8] + word(length - 8, 8)?)
        }
        _ => None,
    }
}

/// Takes off a minus sign, and refuses a leading zero.
#[inline(always)]
fn sign(bytes: &[u8], length: usize) -> Option<(bool, &[u8], usize)> {
    let negative = *bytes.first()? == b'-';
    let (bytes, length) = (&bytes[usize::from(negative)..], length.checked_sub(negative.into())?);
    let word = load(bytes);
    let padded = (word as u8 == b'0') & (length > 1) & ((word >> 8) as u8 != b'.');
    (!padded).then_some((negative, bytes, length))
}

#[inline(always)]
pub(crate) fn integer(bytes: &[u8], length: usize) -> Option<i64> {
    let (negative, bytes, length) = sign(bytes, length)?;
    let value = unsigned(bytes, length)? as i64;
    Some(if negative { -value } else { value })
}

/// The sign, the digits as one number, and how many of them follow the point.
#[inline(always)]
pub(crate) fn decimal(bytes: &[u8], length: usize) -> Option<(bool, u64, usize)> {
    let (negative, bytes, length) = sign(bytes, length)?;
    let point_in =
        |at: usize| matching_bytes(load(&bytes[at..]), b'.').trailing_zeros() as usize / 8;
    let point = match point_in(0) {
        8 if length > 8 => 8 + point_in(8),
        point => point,
    };
    if point >= length {
        return Some((negative, unsigned(bytes, length)?, 0));
    }
    if length > 19 || bytes[point] != b'.' {
        return None;
    }
    let scale = length - point - 1;
    let value = unsigned(bytes, point)? * POWERS[scale] + unsigned(&bytes[point + 1..], scale)?;
    Some((negative, value, scale))
}

#[inline(always)]
pub(crate) fn double(bytes: &[u8], length: usize) -> Option<f64> {
    let (negative, digits, scale) = decimal(bytes, length)?;
    if digits >= 1 << 53 {
        // More than 17 digits would be rounded, which is the general parser's to allow.
        return lexical_core::parse(&bytes[..length])
            .ok()
            .filter(|_| digits < POWERS[17] && scale > 0);
    }
    // Both are exact as doubles, so their quotient is correctly rounded.
    let value = digits as i64 as f64 / POWERS[scale] as i64 as f64;
    Some(if negative { -value } else { value })
}

/// `2024-03-01`, as days since 1970.
#[inline(always)]
pub(crate) fn date(text: &[u8]) -> Option<i32> {
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = text else { return None };
    let packed = word_value(u64::from_le_bytes([a, b, c, d, e, f, g, h]), 8)? as u32;
    let year = Some(packed / 10_000).filter(|year| *year > 0)?;
    calendar::valid_day(year.into(), packed / 100 % 100, packed % 100)
}

/// The last date that was parsed, which in most files is the next one too.
#[derive(Default)]
pub(crate) struct LastDate(Option<([u8; 10], i32)>);

impl LastDate {
    #[inline(always)]
    fn parse(&mut self, text: &[u8; 10]) -> Option<i32> {
        match self.0 {
            Some((last, days)) if last == *text => Some(days),
            _ => Some(self.0.insert((*text, date(text)?)).1),
        }
    }
}

/// `2024-03-01 12:30:00`, with a `T` or a space and up to six decimals, as microseconds.
#[inline(always)]
pub(crate) fn timestamp(text: &[u8], dates: &mut LastDate) -> Option<i64> {
    let (day, clock) = text.split_first_chunk()?;
    let &[b' ' | b'T', a, b, b':', c, d, b':', e, f, ref fraction @ ..] = clock else {
        return None;
    };
    let packed = word_value(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), 6)? as i64;
    let (hour, minute, second) = (packed / 10_000, packed / 100 % 100, packed % 100);
    let micros = match fraction.len() {
        0 => 0,
        length @ 2..=7 if fraction[0] == b'.' => {
            let last_word = load(&text[text.len() - 8..]) >> (8 * (9 - length));
            word_value(last_word, length - 1)? * POWERS[7 - length]
        }
        _ => return None,
    };
    let time = (hour * 3600 + minute * 60 + second) * SECOND + micros as i64;
    (hour < 24 && minute < 60 && second < 60).then_some(i64::from(dates.parse(day)?) * DAY + time)
}
