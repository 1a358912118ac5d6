//! The type of one value. It is chosen only if it keeps what the value says: `007` is text, an
//! integer past 64 bits is numeric, and only ISO dates are dates.

use noetl_types::Type;

use crate::digits;

/// Whether a value belongs in a column that was inferred to be of this type.
pub(crate) fn fits(text: &str, ty: &Type) -> bool {
    use Type::*;
    let special = || ["nan", "infinity", "-infinity"].iter().any(|s| text.eq_ignore_ascii_case(s));
    match ty {
        Float8 if special() => true,
        Bool | Int8 | Float8 | Numeric | Date | Timestamp | TimestampTz => {
            text_type(text.as_bytes()).is_none_or(|found| widen(found, ty.clone()) == *ty)
        }
        _ => true,
    }
}

pub(crate) fn may_mean_null(text: &[u8]) -> bool {
    let words = ["na", "n/a", "#n/a", "null", "none", "nil", "nan", "-", "--", "?", "\\n"];
    words.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(text.trim_ascii()))
}

pub(super) fn widen(a: Type, b: Type) -> Type {
    use Type::*;
    match (a, b) {
        (a, b) if a == b => a,
        (Jsonb, _) | (_, Jsonb) => Jsonb,
        (Int2, Int4) | (Int4, Int2) => Int4,
        (a, b) if a.is_integer() && b.is_integer() => Int8,
        (a, b) if a.is_number() && b.is_number() => {
            if a.is_decimal() || b.is_decimal() {
                Numeric
            } else {
                Float8
            }
        }
        (Array(a), Array(b)) => widen(*a, *b).array(),
        (Date, Timestamp) | (Timestamp, Date) => Timestamp,
        (Date | Timestamp, TimestampTz) | (TimestampTz, Date | Timestamp) => TimestampTz,
        _ => Text,
    }
}

pub(super) fn json_type(value: &str) -> Option<Type> {
    match value.as_bytes() {
        b"null" | b"\"\"" => None,
        [b'{' | b'[', ..] => Some(Type::Jsonb),
        [b'"', inner @ .., b'"'] => Some(time_type(inner).unwrap_or(Type::Text)),
        other => text_type(other),
    }
}

pub(super) fn text_type(text: &[u8]) -> Option<Type> {
    let text = Some(text.trim_ascii()).filter(|text| !text.is_empty())?;
    if text.eq_ignore_ascii_case(b"true") || text.eq_ignore_ascii_case(b"false") {
        return Some(Type::Bool);
    }
    Some(number_type(text).or_else(|| time_type(text)).unwrap_or(Type::Text))
}

fn number_type(text: &[u8]) -> Option<Type> {
    let split = |text: &'_ [u8]| text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (whole, rest) = unsigned.split_at(split(unsigned));
    let (fraction, exponent) = match rest {
        [b'.', rest @ ..] if split(rest) > 0 => rest.split_at(split(rest)),
        _ => (&[][..], rest),
    };
    if matches!(whole, [b'0', _, ..]) || whole.len() + fraction.len() == 0 {
        return None;
    }
    let fraction_digits = fraction.iter().rposition(|digit| *digit != b'0').map_or(0, |at| at + 1);
    let significant = whole.iter().chain(&fraction[..fraction_digits]).skip_while(|d| **d == b'0');
    match exponent {
        [] if rest.is_empty() && lexical_core::parse::<i64>(text).is_ok() => Some(Type::Int8),
        [] if !rest.is_empty() && significant.count() <= 17 => Some(Type::Float8),
        [] => (whole.len() <= 46 && fraction_digits <= 30).then_some(Type::Numeric),
        // `12E345` is more likely a code than a number.
        [b'e' | b'E', sign, ..]
            if !fraction.is_empty() || b"+-".contains(sign) || whole.len() == 1 =>
        {
            lexical_core::parse::<f64>(text).is_ok_and(f64::is_finite).then_some(Type::Float8)
        }
        _ => None,
    }
}

fn time_type(text: &[u8]) -> Option<Type> {
    let (day, clock) = text.split_at_checked(10)?;
    digits::date(day)?;
    let ty = match clock {
        [] => return Some(Type::Date),
        _ if digits::timestamp(text, &mut digits::LastDate::default()).is_some() => {
            return Some(Type::Timestamp);
        }
        [b' ' | b'T', _, _, b':', rest @ ..] => {
            let local = rest.iter().all(|byte| byte.is_ascii_digit() || b":.".contains(byte));
            if local { Type::Timestamp } else { Type::TimestampTz }
        }
        _ => return None,
    };
    noetl_types::literal(&ty, Some(str::from_utf8(text).ok()?)).is_ok().then_some(ty)
}
