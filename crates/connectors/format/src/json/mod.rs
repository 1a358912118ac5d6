//! JSON and NDJSON. Values are found by their brackets and quotes alone, and then read by
//! `serde_json` as raw text, so that a number keeps every digit.

mod document;
mod framing;
mod members;
mod records;
mod template;

pub use document::Document;
pub(crate) use framing::Framing;
pub(crate) use members::{cells, each_member, read};
pub use records::{RecordParser, RecordRows};

fn is_key(key: &[u8], name: &str) -> bool {
    match key {
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => inner == name.as_bytes(),
        _ => serde_json::from_slice::<String>(key).is_ok_and(|key| key == name),
    }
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
