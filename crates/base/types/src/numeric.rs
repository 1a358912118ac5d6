//! Exact decimals. A stored value is an integer that counts units of `10^-scale`.

use std::sync::LazyLock;

use arrow::datatypes::i256;
use bigdecimal::{BigDecimal, RoundingMode, Signed, Zero, num_bigint::BigInt};
use noetl_core::{Error, Result};

use crate::{MAX_DECIMAL_PRECISION, NUMERIC_SCALE, Type, errors, sql_type::NUMERIC_PRECISION};

/// PostgreSQL gives a quotient at least this many significant digits.
const QUOTIENT_DIGITS: i64 = 16;
const SIGN_NEGATIVE: u16 = 0x4000;

const POWERS: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

static WIDE_POWERS: LazyLock<Vec<i256>> =
    LazyLock::new(|| (0..=76).map(|exponent| i256::from_i128(10).wrapping_pow(exponent)).collect());

/// `10^exponent`, up to 38.
#[inline]
pub fn pow10(exponent: u8) -> i128 {
    POWERS[usize::from(exponent)]
}

/// `10^exponent`, up to 76.
#[inline]
pub fn wide_pow10(exponent: u8) -> i256 {
    WIDE_POWERS[usize::from(exponent)]
}

/// The precision and scale that a number type is stored with.
pub fn shape(ty: &Type) -> (u8, u8) {
    match ty {
        Type::Int2 => (5, 0),
        Type::Int4 => (10, 0),
        Type::Int8 => (19, 0),
        Type::Decimal { precision, scale } => (*precision, *scale),
        _ => (NUMERIC_PRECISION, NUMERIC_SCALE),
    }
}

/// The value, if it has no more digits than the type allows.
#[inline]
pub fn checked(value: Option<i256>, ty: &Type) -> Result<i256> {
    let limit = wide_pow10(shape(ty).0);
    value
        .filter(|value| *value < limit && *value > limit.wrapping_neg())
        .ok_or_else(|| errors::out_of_range(ty))
}

/// Changes the scale, rounding halves away from zero.
#[inline]
pub fn rescale(value: i256, from: u8, to: u8) -> Option<i256> {
    if to >= from {
        return value.checked_mul(wide_pow10(to - from));
    }
    let unit = wide_pow10(from - to);
    let half = wide_pow10(from - to - 1).wrapping_mul(i256::from_i128(5));
    let nudged =
        if value.is_negative() { value.checked_sub(half) } else { value.checked_add(half) };
    Some(nudged?.wrapping_div(unit))
}

/// Converts a stored value, keeping the type's scale. Plain `numeric` loses its trailing zeros.
pub fn to_big(value: i256, ty: &Type) -> BigDecimal {
    let digits = BigInt::from_signed_bytes_le(&value.to_le_bytes());
    let big = BigDecimal::new(digits, i64::from(shape(ty).1));
    if *ty == Type::Numeric { trimmed(&big) } else { big }
}

/// Without trailing zeros after the point.
fn trimmed(value: &BigDecimal) -> BigDecimal {
    let value = value.normalized();
    if value.fractional_digit_count() < 0 { value.with_scale(0) } else { value }
}

/// Rounds to the type's scale, and checks its precision.
pub fn from_big(value: &BigDecimal, ty: &Type) -> Result<i256> {
    let rounded = value.with_scale_round(i64::from(shape(ty).1), RoundingMode::HalfUp);
    let (digits, _) = rounded.into_bigint_and_exponent();
    let bytes = digits.to_signed_bytes_le();
    let mut wide = [if digits.is_negative() { 0xff } else { 0 }; 32];
    let head = wide.get_mut(..bytes.len()).ok_or_else(|| errors::out_of_range(ty))?;
    head.copy_from_slice(&bytes);
    checked(Some(i256::from_le_bytes(wide)), ty)
}

/// The exponent and value of the first digit in base 10,000, the base that PostgreSQL computes in.
fn leading_group(value: &BigDecimal) -> (i64, BigInt) {
    if value.is_zero() {
        return (0, BigInt::zero());
    }
    let weight = (value.digits() as i64 - value.fractional_digit_count() - 1).div_euclid(4);
    let (digits, scale) = value.abs().into_bigint_and_exponent();
    let group = BigDecimal::new(digits, scale + weight * 4).with_scale(0);
    (weight, group.into_bigint_and_exponent().0)
}

/// The digits after the point that PostgreSQL gives a quotient, within what `numeric` holds here.
fn division_scale(dividend: &BigDecimal, divisor: &BigDecimal) -> i64 {
    let (top, bottom) = (leading_group(dividend), leading_group(divisor));
    let weight = top.0 - bottom.0 - i64::from(top.1 <= bottom.1);
    (QUOTIENT_DIGITS - weight * 4)
        .max(dividend.fractional_digit_count())
        .max(divisor.fractional_digit_count())
        .clamp(0, i64::from(NUMERIC_SCALE))
}

/// PostgreSQL's `/`, which is also its `avg` and the last step of its variance.
pub fn divide(dividend: &BigDecimal, divisor: &BigDecimal) -> Result<BigDecimal> {
    divide_at(dividend, divisor, division_scale(dividend, divisor), RoundingMode::HalfUp)
}

/// The quotient to `scale` digits. `rounding` is `HalfUp` or `Down`.
pub fn divide_at(
    dividend: &BigDecimal,
    divisor: &BigDecimal,
    scale: i64,
    rounding: RoundingMode,
) -> Result<BigDecimal> {
    if divisor.is_zero() {
        return Err(errors::division_by_zero());
    }
    let (mut top, top_scale) = dividend.as_bigint_and_exponent();
    let (mut bottom, bottom_scale) = divisor.as_bigint_and_exponent();
    let shift = scale + 1 + bottom_scale - top_scale;
    let factor = BigInt::from(10).pow(shift.unsigned_abs() as u32);
    if shift >= 0 {
        top *= factor;
    } else {
        bottom *= factor;
    }
    Ok(BigDecimal::new(top / bottom, scale + 1).with_scale_round(scale, rounding))
}

/// The square root, rounded to `scale` digits.
pub fn sqrt(value: &BigDecimal, scale: i64) -> Result<BigDecimal> {
    if value.is_negative() {
        return Err(
            Error::failed("cannot take square root of a negative number").with_sqlstate("2201F")
        );
    }
    let (digits, _) = value.with_scale(2 * (scale + 1)).into_bigint_and_exponent();
    Ok(BigDecimal::new(digits.sqrt(), scale + 1).with_scale_round(scale, RoundingMode::HalfUp))
}

/// An integer or decimal as plain `numeric`.
pub fn from_scaled(value: i256, scale: u8) -> Result<i256> {
    checked(rescale(value, scale, NUMERIC_SCALE), &Type::Numeric)
}

fn type_of_scale(scale: u8) -> Type {
    match scale {
        NUMERIC_SCALE => Type::Numeric,
        _ => Type::Decimal { precision: MAX_DECIMAL_PRECISION, scale },
    }
}

/// PostgreSQL's `/` on stored values with their scales. The result is plain `numeric`.
pub fn quotient(dividend: (i256, u8), divisor: (i256, u8)) -> Result<i256> {
    if let Some((value, scale)) = short_quotient(dividend, divisor) {
        return from_scaled(i256::from_i128(value), scale);
    }
    let [dividend, divisor] =
        [dividend, divisor].map(|(v, scale)| to_big(v, &type_of_scale(scale)));
    from_big(&divide(&dividend, &divisor)?, &Type::Numeric)
}

/// A fast path for `divide`. Returns the quotient and its scale, or `None` if 128 bits are too few.
fn short_quotient(dividend: (i256, u8), divisor: (i256, u8)) -> Option<(i128, u8)> {
    let power = |exponent: i32| POWERS.get(usize::try_from(exponent).ok()?).copied();
    let measure = |(value, scale): (i256, u8)| {
        let size = value.to_i128().filter(|_| scale != NUMERIC_SCALE)?.checked_abs()?;
        let weight = (size.checked_ilog10()? as i32 - i32::from(scale)).div_euclid(4);
        let shift = i32::from(scale) + weight * 4;
        let group = if shift < 0 { size * power(-shift)? } else { size / power(shift)? };
        Some((size, weight, group))
    };
    let (top, bottom) = (measure(dividend)?, measure(divisor)?);
    let weight = top.1 - bottom.1 - i32::from(top.2 <= bottom.2);
    let scale = (QUOTIENT_DIGITS as i32 - weight * 4)
        .max(dividend.1.max(divisor.1).into())
        .min(NUMERIC_SCALE.into());
    let widened =
        top.0.checked_mul(power(scale + i32::from(divisor.1) - i32::from(dividend.1))?)?;
    let size = widened.checked_add(bottom.0 / 2)? / bottom.0;
    let negative = dividend.0.is_negative() != divisor.0.is_negative();
    Some((if negative { -size } else { size }, scale as u8))
}

/// `avg` of exact numbers, as plain `numeric`.
pub fn average(total: i256, scale: u8, count: i64) -> Result<i256> {
    quotient((total, scale), (i256::from_i128(count.into()), 0))
}

/// The variance of exact numbers, or with `root` their standard deviation, as plain `numeric`.
/// `squares` is the sum of their squares, at twice the scale.
pub fn variance(
    count: i64,
    sum: &BigInt,
    squares: &BigInt,
    scale: u8,
    sample: bool,
    root: bool,
) -> Result<Option<i256>> {
    if count <= i64::from(sample) {
        return Ok(None);
    }
    let mut numerator = BigDecimal::new(squares * count - sum * sum, 2 * i64::from(scale));
    if scale == NUMERIC_SCALE {
        numerator = trimmed(&numerator);
    }
    let denominator = BigDecimal::from(i128::from(count) * i128::from(count - i64::from(sample)));
    let variance = divide(&numerator, &denominator)?;
    let result = if root { sqrt(&variance, variance.fractional_digit_count())? } else { variance };
    from_big(&result, &Type::Numeric).map(Some)
}

/// A fast path for digits with an optional point. `None` unless they fit in 64 bits and need no
/// rounding.
#[inline]
pub(crate) fn parse_short(text: &[u8], scale: u8) -> Option<i128> {
    let (negative, digits) = match text {
        [b'-', rest @ ..] => (true, rest),
        _ => (false, text),
    };
    if digits.len() > 18 || matches!(digits, [] | [b'.']) {
        return None;
    }
    let (mut value, mut point) = (0_u64, None);
    for (index, byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => value = value * 10 + u64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(index),
            _ => return None,
        }
    }
    let places = point.map_or(0, |point| digits.len() - point - 1) as u8;
    let shift = scale.checked_sub(places)?;
    let value = if shift <= 19 {
        i128::from(value) * pow10(shift)
    } else {
        i128::from(value).checked_mul(pow10(shift))?
    };
    Some(if negative { -value } else { value })
}

/// Any decimal that PostgreSQL reads, with the scale that it was written with.
pub fn parse_big(text: &str) -> Result<BigDecimal> {
    const LONGEST: usize = 20_000;
    let number = text.trim_ascii();
    let unsigned = number.strip_prefix(['+', '-']).unwrap_or(number);
    if ["nan", "inf", "infinity"].iter().any(|word| unsigned.eq_ignore_ascii_case(word)) {
        let hint = "use double precision or text";
        return Err(
            Error::failed(format!("numeric cannot hold {number}: {hint}")).with_sqlstate("0A000")
        );
    }
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let exponent = exponent.parse::<i32>().ok();
    let Some(exponent) =
        exponent.filter(|_| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit()))
    else {
        return Err(errors::syntax(&Type::Numeric, text));
    };
    if digits.len() > LONGEST || exponent.unsigned_abs() as usize > LONGEST {
        return Err(errors::input_range(&Type::Numeric, text));
    }
    let digits: BigInt = digits.parse().map_err(|_| errors::syntax(&Type::Numeric, text))?;
    let digits = if number.starts_with('-') { -digits } else { digits };
    Ok(BigDecimal::new(digits, fraction.len() as i64 - i64::from(exponent)))
}

/// Converts an input value to its stored form. `numeric(p,s)` rounds it. Plain `numeric` must not
/// round, so it refuses a value with more decimal places than it holds.
pub(crate) fn store_input(value: &BigDecimal, ty: &Type) -> Result<i256> {
    let limit = i64::from(NUMERIC_SCALE);
    if *ty == Type::Numeric
        && value.fractional_digit_count() > limit
        && value.normalized().fractional_digit_count() > limit
    {
        return Err(Error::failed(format!(
            "value \"{}\" has more than {limit} digits after the point: use numeric(p,s) to round \
             it, or text to keep it",
            errors::excerpt(&value.to_plain_string())
        ))
        .with_sqlstate("22003"));
    }
    from_big(value, ty)
}

/// Appends the text form. `trim` drops trailing zeros after the point.
pub(crate) fn write_text(value: i256, scale: u8, trim: bool, out: &mut Vec<u8>) {
    let (mut short, long);
    let text = match value.to_i128() {
        Some(value) => {
            short = itoa::Buffer::new();
            match i64::try_from(value) {
                Ok(value) => short.format(value),
                Err(_) => short.format(value),
            }
        }
        None => {
            long = value.to_string();
            &long
        }
    };
    let digits = text.trim_start_matches('-').as_bytes();
    if value.is_negative() {
        out.push(b'-');
    }
    let scale = usize::from(scale);
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    let kept = match trim {
        true => fraction.iter().rposition(|digit| *digit != b'0').map_or(0, |last| last + 1),
        false => fraction.len(),
    };
    if kept > 0 {
        out.push(b'.');
        out.resize(out.len() + scale - fraction.len(), b'0');
        out.extend_from_slice(&fraction[..kept]);
    }
}

/// The nearest double.
pub fn to_f64(value: i256, scale: u8) -> f64 {
    // Both operands are exact, so the division rounds once.
    if let Some(small) = value.to_i128().filter(|v| v.unsigned_abs() < 1 << 53 && scale <= 22) {
        return small as i64 as f64 / pow10(scale) as f64;
    }
    let mut text = Vec::with_capacity(80);
    write_text(value, scale, true, &mut text);
    lexical_core::parse(&text).expect("decimal text is a float")
}

/// Appends the wire form: a header, then digits in base 10,000.
pub(crate) fn write_binary(value: i256, scale: u8, trim: bool, out: &mut Vec<u8>) {
    let start = out.len();
    write_text(value, scale, trim, out);
    let text = &out[start + usize::from(value.is_negative())..];
    let whole = text.iter().position(|byte| *byte == b'.').unwrap_or(text.len());
    let places = text.len().saturating_sub(whole + 1);
    let lead = whole.next_multiple_of(4) - whole;
    let mut groups = [0_u16; 24];
    for (index, digit) in text.iter().filter(|byte| **byte != b'.').enumerate() {
        let place = lead + index;
        groups[place / 4] += u16::from(digit - b'0') * [1000, 100, 10, 1][place % 4];
    }
    out.truncate(start);
    let first = groups.iter().position(|group| *group != 0).unwrap_or(0);
    let end = groups.iter().rposition(|group| *group != 0).map_or(0, |last| last + 1);
    let weight = whole.div_ceil(4) as i16 - 1 - first as i16;
    let sign = if value.is_negative() { SIGN_NEGATIVE } else { 0 };
    let header = [(end - first) as u16, weight as u16, sign, places as u16];
    out.extend(header.iter().chain(&groups[first..end]).flat_map(|word| word.to_be_bytes()));
}

pub(crate) fn read_binary(bytes: &[u8]) -> Result<BigDecimal> {
    let (words, rest) = bytes.as_chunks::<2>();
    let words: Vec<u16> = words.iter().map(|word| u16::from_be_bytes(*word)).collect();
    match words.as_slice() {
        [_, _, 0xC000, ..] => parse_big("NaN"),
        [_, _, 0xD000 | 0xF000, ..] => parse_big("Infinity"),
        [count, weight, sign @ (0 | SIGN_NEGATIVE), _, groups @ ..]
            if rest.is_empty()
                && usize::from(*count) == groups.len()
                && groups.iter().all(|group| *group < 10_000) =>
        {
            let digits = groups.iter().fold(BigInt::zero(), |sum, group| sum * 10_000 + group);
            let scale = 4 * (i64::from(*count) - 1 - i64::from(*weight as i16));
            Ok(BigDecimal::new(if *sign == 0 { digits } else { -digits }, scale))
        }
        _ => Err(errors::bad_binary(&Type::Numeric)),
    }
}
