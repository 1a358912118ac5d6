//! Booleans, integers, floats, `bytea`, `uuid` and array literals as text.

use std::{borrow::Cow, fmt::LowerExp, num::IntErrorKind};

use noetl_core::{Error, Result};

use crate::{Type, errors};

#[inline]
pub(crate) fn parse_bool(text: &str) -> Result<bool> {
    let word = text.trim_ascii();
    let starts = |full: &str, least: usize| {
        word.len() >= least && full.get(..word.len()).is_some_and(|s| s.eq_ignore_ascii_case(word))
    };
    if starts("true", 1) || starts("yes", 1) || starts("on", 2) || word == "1" {
        Ok(true)
    } else if starts("false", 1) || starts("no", 1) || starts("off", 2) || word == "0" {
        Ok(false)
    } else {
        Err(errors::syntax(&Type::Bool, text))
    }
}

#[inline]
pub(crate) fn parse_integer<T: TryFrom<i64>>(text: &str, ty: &Type) -> Result<T> {
    let value = match text.parse::<i64>() {
        Ok(value) => value,
        Err(_) => parse_padded_integer(text, ty)?,
    };
    T::try_from(value).map_err(|_| errors::input_range(ty, text))
}

#[cold]
fn parse_padded_integer(text: &str, ty: &Type) -> Result<i64> {
    text.trim_ascii().parse::<i64>().map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => errors::input_range(ty, text),
        _ => errors::syntax(ty, text),
    })
}

#[inline]
pub(crate) fn parse_float<T>(text: &str, ty: &Type) -> Result<T>
where
    T: std::str::FromStr + Into<f64> + Copy,
{
    let number = text.trim_ascii();
    let value: T = number.parse().map_err(|_| errors::syntax(ty, text))?;
    let wide: f64 = value.into();
    if wide.is_nan() {
        // Every NaN becomes the positive one, which sorts above every number.
        return "NaN".parse().map_err(|_| errors::syntax(ty, text));
    }
    if wide == 0.0 || wide.is_infinite() {
        let mut mantissa = number.bytes().take_while(|byte| !b"eE".contains(byte));
        if mantissa.any(|byte| matches!(byte, b'1'..=b'9')) {
            return Err(errors::input_range(ty, text));
        }
    }
    Ok(value)
}

/// The shortest text that reads back the same, with an exponent from `plain_below` upwards.
pub(crate) fn write_float<T>(value: T, plain_below: f64, out: &mut Vec<u8>)
where
    T: ryu::Float + Into<f64> + LowerExp,
{
    let wide: f64 = value.into();
    if wide.is_nan() {
        out.extend_from_slice(b"NaN");
    } else if wide.is_infinite() {
        out.extend_from_slice(if wide < 0.0 { b"-Infinity" } else { b"Infinity" });
    } else if wide == 0.0 || (1e-4..plain_below).contains(&wide.abs()) {
        let mut buffer = ryu::Buffer::new();
        let text = buffer.format_finite(value);
        out.extend_from_slice(text.strip_suffix(".0").unwrap_or(text).as_bytes());
    } else {
        let text = format!("{value:e}");
        let (mantissa, exponent) = text.split_once('e').expect("the format has an exponent");
        let text = match exponent.parse::<i32>().expect("an exponent is a number") {
            // The `real` nearest to 0.0001 lies just below it.
            -4 => "-0.0001"[usize::from(wide > 0.0)..].to_owned(),
            exponent => format!("{mantissa}e{exponent:+03}"),
        };
        out.extend_from_slice(text.as_bytes());
    }
}

pub(crate) fn parse_bytea(text: &str) -> Result<Vec<u8>> {
    let syntax_error = || errors::syntax(&Type::Bytea, text);
    if let Some(digits) = text.strip_prefix("\\x") {
        let spaceless = || digits.split_ascii_whitespace().collect::<String>();
        return hex::decode(digits)
            .or_else(|_| hex::decode(spaceless()))
            .map_err(|_| syntax_error());
    }
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    loop {
        let (byte, after) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', after @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), after)
            }
            [b'\\', ..] => return Err(syntax_error()),
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

pub(crate) fn write_bytea(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    let start = out.len();
    out.resize(start + bytes.len() * 2, 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("the space is exact");
}

pub(crate) fn parse_uuid(text: &str) -> Result<[u8; 16]> {
    let bare = || text.trim_start_matches('{').trim_end_matches('}').replace('-', "");
    uuid::Uuid::try_parse(text)
        .or_else(|_| uuid::Uuid::try_parse(&bare()))
        .map(uuid::Uuid::into_bytes)
        .map_err(|_| errors::syntax(&Type::Uuid, text))
}

#[cold]
pub(crate) fn unsupported_array() -> Error {
    Error::failed("only arrays of one dimension that start at index 1 are supported: use text")
        .with_sqlstate("0A000")
}

/// The elements of `{a,"b c",NULL}`.
pub(crate) fn parse_array(text: &str) -> Result<Vec<Option<Cow<'_, str>>>> {
    let syntax_error = || {
        Error::failed(format!("malformed array literal: \"{}\"", errors::excerpt(text)))
            .with_sqlstate("22P02")
    };
    let literal = text.trim_ascii();
    if literal.starts_with('[') && literal.contains("]={") {
        return Err(unsupported_array());
    }
    let inner = literal.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    let mut rest = inner.ok_or_else(syntax_error)?.trim_ascii_start();
    let mut elements = Vec::new();
    while !rest.is_empty() {
        if !elements.is_empty() {
            rest = rest.strip_prefix(',').ok_or_else(syntax_error)?.trim_ascii_start();
        }
        if rest.starts_with('{') {
            return Err(unsupported_array());
        }
        let (quoted, body) = rest.strip_prefix('"').map_or((false, rest), |body| (true, body));
        let mut escaped = false;
        let end = body.find(|c| {
            let ends = !escaped && (c == '"' || !quoted && ",{}".contains(c));
            escaped = !escaped && c == '\\';
            ends
        });
        let (raw, after) = body.split_at(end.unwrap_or(body.len()));
        rest = if quoted { after.strip_prefix('"').ok_or_else(syntax_error)? } else { after };
        rest = rest.trim_ascii_start();
        elements.push(match raw.trim_ascii_end() {
            _ if quoted => Some(unescape(raw)),
            "" => return Err(syntax_error()),
            word if word.eq_ignore_ascii_case("null") => None,
            word => Some(unescape(word)),
        });
    }
    Ok(elements)
}

fn unescape(raw: &str) -> Cow<'_, str> {
    if !raw.contains('\\') {
        return Cow::Borrowed(raw);
    }
    let mut chars = raw.chars();
    std::iter::from_fn(|| chars.next().and_then(|c| if c == '\\' { chars.next() } else { Some(c) }))
        .collect()
}

/// Quotes the array element that `out` holds from `start` on, if it needs that.
pub(crate) fn quote_element(start: usize, out: &mut Vec<u8>) {
    let element = &out[start..];
    let special = |byte: &u8| b"{},\"\\ \t\n\r\x0b\x0c".contains(byte);
    if element.is_empty() || element.eq_ignore_ascii_case(b"null") || element.iter().any(special) {
        let element = out.split_off(start);
        out.push(b'"');
        for byte in element {
            if byte == b'"' || byte == b'\\' {
                out.push(b'\\');
            }
            out.push(byte);
        }
        out.push(b'"');
    }
}
