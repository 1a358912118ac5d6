//! The `Link` header of RFC 8288. It is read as bytes, since it need not be ASCII.

use std::sync::LazyLock;

use noetl_core::{Error, Result};
use regex::bytes::Regex;
use reqwest::header::{HeaderMap, LINK};

/// A target, and its attributes. Those may have anything inside quotes.
static ONE_LINK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s-u)\A[\s,]*<([^>]*)>((?:[^<"]|"(?:[^"\\]|\\.)*")*)"#).expect("it is a pattern")
});
static ATTRIBUTE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s-u)([^\s;,="]+)\s*=\s*("(?:[^"\\]|\\.)*"|[^;,]*)"#).expect("it is a pattern")
});

fn is_next(attributes: &[u8]) -> bool {
    let mut all = ATTRIBUTE.captures_iter(attributes);
    all.find(|attribute| attribute[1].eq_ignore_ascii_case(b"rel")).is_some_and(|relations| {
        relations[2]
            .split(|byte| b" \"'".contains(byte))
            .any(|own| own.eq_ignore_ascii_case(b"next"))
    })
}

/// The target of `rel="next"`. A header that may hide one is an error.
pub(crate) fn next(headers: &HeaderMap) -> Result<Option<String>> {
    let mut is_unreadable = false;
    for value in headers.get_all(LINK) {
        let mut rest = value.as_bytes();
        while let Some(link) = ONE_LINK.captures(rest) {
            if is_next(&link[2]) {
                let escape = |byte: &u8| {
                    if byte.is_ascii() {
                        char::from(*byte).to_string()
                    } else {
                        format!("%{byte:02X}")
                    }
                };
                return Ok(Some(link[1].iter().map(escape).collect()));
            }
            rest = &rest[link[0].len()..];
        }
        is_unreadable |= !rest.trim_ascii().is_empty();
    }
    if is_unreadable { Err(Error::failed("its `Link` header cannot be read")) } else { Ok(None) }
}
