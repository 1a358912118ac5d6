//! `encode` and `decode`, between bytes and text.

use std::borrow::Cow;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use noetl_core::{Error, Result};
use noetl_types::Type::{Bytea, Text};

use super::data_error;
use crate::{coerce::Argument, registry::Registry};

/// PostgreSQL ends a line of Base64 after every 76 characters, which hold so many bytes.
const BYTES_PER_LINE: usize = 57;

pub(super) fn register(registry: &mut Registry) {
    registry.fixed("encode_bytes", &[Bytea, Text], Text, |c| {
        c.map(|(bytes, format)| encode(bytes, format))
    });
    // A bare literal is `bytea`.
    let of_text =
        |a: &[Argument]| matches!(a, [Argument::Typed(Text), _]).then(|| (vec![Text, Text], Text));
    registry.generic("encode_bytes", of_text, |c| {
        c.map(|(text, format): (&str, _)| encode(text.as_bytes(), format))
    });
    registry.fixed("decode_text", &[Text, Text], Bytea, |c| {
        c.map(|(text, format): (&str, _)| decode(text.as_bytes(), format))
    });
    registry.fixed("decode_text", &[Bytea, Text], Bytea, |c| {
        c.map(|(text, format)| decode(text, format))
    });
}

fn encode(bytes: &[u8], format: &str) -> Result<Cow<'static, str>> {
    let line = |bytes: &[u8]| {
        BASE64_STANDARD.encode(bytes) + if bytes.len() == BYTES_PER_LINE { "\n" } else { "" }
    };
    let escaped = |byte: &u8| match *byte {
        0 | 128.. => format!("\\{byte:03o}"),
        b'\\' => r"\\".to_owned(),
        plain => char::from(plain).to_string(),
    };
    Ok(match format.to_ascii_lowercase().as_str() {
        "hex" => hex::encode(bytes).into(),
        "base64" => bytes.chunks(BYTES_PER_LINE).map(line).collect(),
        "base64pad" => BASE64_STANDARD.encode(bytes).into(),
        "escape" => bytes.iter().map(escaped).collect(),
        _ => return Err(unknown(format)),
    })
}

fn decode(text: &[u8], format: &str) -> Result<Vec<u8>> {
    let mut digits =
        Vec::from_iter(text.iter().copied().filter(|digit| !digit.is_ascii_whitespace()));
    let bytes = match format.to_ascii_lowercase().as_str() {
        "hex" => hex::decode(digits).ok(),
        "base64" | "base64pad" => {
            while digits.pop_if(|last| *last == b'=').is_some() {}
            BASE64_STANDARD_NO_PAD.decode(digits).ok()
        }
        _ => return Err(unknown(format)),
    };
    bytes.ok_or_else(|| data_error("22023", format!("invalid {format} data")))
}

fn unknown(format: &str) -> Error {
    data_error("22023", format!("unrecognized encoding: \"{format}\""))
}
