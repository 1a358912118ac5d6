//! How a response says that its request has failed: by its status, or in the body of a 200.

use noetl_core::{Error, Result};
use noetl_format::json::Document;
use noetl_options::Path;

use crate::{
    limits,
    request::{IDEMPOTENCY_KEY, Request},
    transport::{Response, unknown_outcome},
};

/// Marks an answer that finds fault with what was sent.
const DATA_EXCEPTION: &str = "22000";
/// An object with no other keys is not a row.
const ENVELOPE_KEYS: [&str; 13] = [
    "code",
    "data",
    "detail",
    "documentation_url",
    "error",
    "error_description",
    "errors",
    "extensions",
    "message",
    "ok",
    "status",
    "success",
    "type",
];

/// Text from a server, as it follows a message.
fn excerpt(request: &Request, bytes: &[u8]) -> String {
    let text = request.redact(String::from_utf8_lossy(bytes).into_owned());
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
    let excerpt: String = words.filter(|c| !c.is_control()).take(300).collect();
    if excerpt.is_empty() { excerpt } else { format!(":{excerpt}") }
}

pub(crate) fn of_status(request: &Request, response: &Response) -> Error {
    let text = excerpt(request, &response.body);
    let message = format!("the server answered {}{text}", response.status);
    let asks_to_wait = response.header("retry-after").is_some();
    match response.status.as_u16() {
        408 | 425 | 429 | 503 => Error::unavailable(message),
        403 if asks_to_wait || limits::is_used_up(response) || limits::is_named_in(&text) => {
            Error::unavailable(message)
        }
        409 if request.headers.contains_key(IDEMPOTENCY_KEY)
            && (asks_to_wait || response.is_second_try || is_under_way(&text)) =>
        {
            Error::unavailable(message)
        }
        500 | 502 | 504 | 506.. => unknown_outcome(request, Error::unavailable(message)),
        401 => Error::denied(message),
        400 | 409 | 413 | 422 => Error::failed(message).with_sqlstate(DATA_EXCEPTION),
        _ => Error::failed(message),
    }
}

/// Whether a conflict is with an earlier request that has the same key, and has not ended.
fn is_under_way(text: &str) -> bool {
    ["outstanding", "in progress", "in-progress"]
        .iter()
        .any(|words| text.to_lowercase().contains(words))
}

pub(crate) fn is_true(json: &[u8]) -> bool {
    let is_empty = matches!(json, [b'[' | b'{', inner @ .., _] if inner.trim_ascii().is_empty());
    !is_empty && !matches!(json, b"false" | b"null" | b"0" | b"\"\"" | b"\"false\"")
}

fn reported(request: &Request, value: &[u8]) -> Error {
    let text = excerpt(request, value);
    let message = format!("the server reports an error{text}");
    if limits::is_named_in(&text) && request.repeatable {
        Error::unavailable(message)
    } else {
        Error::failed(message)
    }
}

/// For a tool's `error`.
pub(crate) fn check_path(request: &Request, document: &Document, path: &Path) -> Result<()> {
    document
        .find(path)?
        .filter(|value| is_true(value))
        .map_or(Ok(()), |value| Err(reported(request, value)))
}

/// With no `error`: looks for the usual signs, but not in `rows`, which is part of the document. Some
/// APIs have an `error` in every answer, so beside rows that one counts for nothing.
pub(crate) fn check_envelope(request: &Request, document: &Document, rows: &[u8]) -> Result<()> {
    let has_rows = !rows.trim_ascii().is_empty();
    let is_sign = |(key, value): &(String, &[u8])| match key.as_str() {
        _ if has_rows && value.as_ptr_range().contains(&rows.as_ptr()) => false,
        "ok" | "success" => *value == b"false",
        "errors" => is_true(value) && (!has_rows || value.starts_with(b"[")),
        "error" => is_true(value) && !has_rows,
        _ => false,
    };
    let Some((_, sign)) = document.members().find(is_sign) else { return Ok(()) };
    let details =
        document.members().find(|(key, value)| key.starts_with("error") && is_true(value));
    let whole = if sign == b"false" || sign == b"true" { document.text() } else { sign };
    Err(reported(request, details.map(|own| own.1).filter(|own| *own != b"true").unwrap_or(whole)))
}

/// Whether an answer that would be one row has only what surrounds an error.
pub(crate) fn is_only_envelope(document: &Document) -> bool {
    document.members().all(|(key, _)| ENVELOPE_KEYS.contains(&key.as_str()))
}
