//! PostgreSQL's order of `jsonb` values, as bytes that sort in that order.
//!
//! The planner calls these functions wherever `jsonb` is ordered. The plain comparisons go by text,
//! and must stay so: a stored plan has to retract exactly the rows that it once let through.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use noetl_types::{
    Type::{Bytea, Jsonb},
    json::{as_text, elements, members},
};

use crate::registry::Registry;

/// The function that gives a value's bytes.
pub const JSONB_SORT_KEY: &str = "jsonb_sort_key";

/// The first byte of a value, in the order of the kinds.
enum Kind {
    /// Only as a whole value, not inside another.
    EmptyArray,
    Null,
    String,
    Negative,
    NotNegative,
    False,
    True,
    Array,
    Object,
}

pub(super) fn register(registry: &mut Registry) {
    registry.fixed(JSONB_SORT_KEY, &[Jsonb], Bytea, |call| {
        Ok(Arc::new(jsonb_sort_keys(&call.args[0].array)))
    });
}

pub(crate) fn jsonb_sort_keys(values: &ArrayRef) -> BinaryArray {
    let key = |value: &str| {
        let mut key = Vec::with_capacity(value.len() + 8);
        match value {
            "[]" => key.push(Kind::EmptyArray as u8),
            _ => write(value, &mut key),
        }
        key
    };
    values.as_string::<i64>().iter().map(|value| value.map(key)).collect()
}

/// No value's bytes are a prefix of another's. Of two arrays or objects the longer is the greater.
fn write(value: &str, out: &mut Vec<u8>) {
    match value.as_bytes().first() {
        None | Some(b'n') => out.push(Kind::Null as u8),
        Some(b'f') => out.push(Kind::False as u8),
        Some(b't') => out.push(Kind::True as u8),
        Some(b'"') => write_string(&as_text(value).unwrap_or_default(), out),
        Some(b'[') => {
            write_length(Kind::Array, elements(value).count(), out);
            elements(value).for_each(|element| write(element, out));
        }
        Some(b'{') => {
            write_length(Kind::Object, members(value).count(), out);
            for (key, member) in members(value) {
                write_string(&key, out);
                write(member, out);
            }
        }
        Some(_) => write_number(value, out),
    }
}

fn write_length(kind: Kind, length: usize, out: &mut Vec<u8>) {
    out.push(kind as u8);
    out.extend((length as u32).to_be_bytes());
}

/// A `jsonb` string holds no zero byte.
fn write_string(text: &str, out: &mut Vec<u8>) {
    out.push(Kind::String as u8);
    out.extend(text.bytes().chain([0]));
}

/// A stored number has no exponent and no leading zeros.
fn write_number(number: &str, out: &mut Vec<u8>) {
    let size = number.strip_prefix('-');
    let digits = size.unwrap_or(number);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let start = out.len() + 1;
    write_length(if size.is_some() { Kind::Negative } else { Kind::NotNegative }, whole.len(), out);
    out.extend(whole.bytes().chain(fraction.trim_end_matches('0').bytes()).chain([0]));
    if size.is_some() {
        out[start..].iter_mut().for_each(|byte| *byte = !*byte);
    }
}
