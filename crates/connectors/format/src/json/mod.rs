//! JSON and NDJSON. Values are found by their brackets and quotes alone, and then read by
//! `serde_json` as raw text, so that a number keeps every digit.

mod framing;
mod members;

use bytes::Bytes;
use noetl_core::{Error, Result};
use serde::de::IgnoredAny;

pub(crate) use framing::Framing;
pub(crate) use members::{cells, each_member};

use crate::{
    Chunk,
    chunk::{Layout, Origin},
    window::count,
};

/// A whole JSON document in memory, such as a page of an API.
pub struct Document(Bytes);

impl Document {
    pub fn parse(mut text: Bytes) -> Result<Self> {
        if text.starts_with("\u{feff}".as_bytes()) {
            text = text.slice(3..);
        }
        serde_json::from_slice::<IgnoredAny>(&text)
            .map_err(|error| Error::failed(format!("it is not JSON: {error}")))?;
        Ok(Self(text))
    }

    /// The text of the value at a dotted path, in which a number picks an item of a list.
    pub fn find(&self, path: &str) -> Option<&[u8]> {
        steps(path).try_fold(self.0.trim_ascii(), |value, step| {
            let mut values = Values::new(value.get(1..value.len() - 1)?);
            match value[0] {
                b'[' => values.nth(step.parse().ok()?),
                b'{' => std::iter::from_fn(|| values.next().zip(values.next()))
                    .find_map(|(key, value)| is_key(key, step).then_some(value)),
                _ => None,
            }
        })
    }

    /// The keys that stand where a path's last step would.
    pub fn keys_beside(&self, path: &str) -> Vec<String> {
        let parent = self.find(path.rsplit_once('.').map_or("", |(parent, _)| parent));
        let inner = parent.and_then(|parent| parent.strip_prefix(b"{")).unwrap_or_default();
        Values::new(inner).step_by(2).filter_map(|key| serde_json::from_slice(key).ok()).collect()
    }

    /// The rows at a path, and their number: the items of a list, or one object, or none for null.
    pub fn rows(&self, path: &str, name: &str, position: i64) -> Result<Option<(Chunk, usize)>> {
        let Some(value) = self.find(path) else { return Ok(None) };
        let rows = match value {
            [b'[', items @ .., b']'] => items,
            [b'{', ..] => value,
            b"null" => &value[..0],
            _ => return Err(Error::failed(format!("`{path}` is neither a list nor an object"))),
        };
        let line = 1 + count(b'\n', &self.0[..rows.as_ptr().addr() - self.0.as_ptr().addr()]);
        let origin = Origin::new(name, line, Layout::JsonValues);
        Ok(Some((origin.chunk(self.0.slice_ref(rows), position)?, Values::new(rows).count())))
    }
}

fn steps(path: &str) -> impl Iterator<Item = &str> {
    path.strip_prefix("$.").unwrap_or(path).split('.').filter(|step| !matches!(*step, "" | "$"))
}

fn is_key(key: &[u8], name: &str) -> bool {
    serde_json::from_slice::<String>(key).is_ok_and(|key| key == name)
}

/// The whole values in some text, whatever commas, colons and space are between them. It stops at
/// a closing bracket, and at a value that may go on past the end.
struct Values<'a> {
    text: &'a [u8],
    /// Just after the last value.
    at: usize,
    /// No more text follows.
    complete: bool,
}

impl<'a> Values<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, complete: true }
    }

    /// What follows the last value and the separators after it.
    fn rest(&self) -> &'a [u8] {
        let rest = &self.text[self.at..];
        &rest[rest.iter().take_while(|byte| b" \t\r\n,:\x1a".contains(byte)).count()..]
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let rest = self.rest();
        let length = match rest.first()? {
            b'}' | b']' => return None,
            b'"' => string_end(rest, 1)?,
            b'{' | b'[' => nested_end(rest)?,
            _ => {
                let end = rest.iter().position(|byte| b" \t\r\n,:]}".contains(byte));
                end.or(self.complete.then_some(rest.len()))?
            }
        };
        self.at = self.text.len() - rest.len() + length;
        Some(&rest[..length])
    }
}

/// Just past the quote that ends the string whose contents start at `at`.
fn string_end(text: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match text.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

fn nested_end(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        let byte = *text.get(at)?;
        at += 1;
        match byte {
            b'"' => at = string_end(text, at)?,
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Some(at),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
}
