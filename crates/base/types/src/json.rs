//! `jsonb`, stored as the text that PostgreSQL prints for it: keys in order of length and then of
//! bytes, the last of equal keys, and numbers with every digit and no exponent.

use std::borrow::Cow;

use noetl_core::{Error, Result};

use crate::{Type, errors, numeric};

/// How deep arrays and objects may nest.
pub const MAX_DEPTH: usize = 200;

/// Appends the stored form of any JSON text. On an error it appends nothing.
pub(crate) fn canonical(text: &str, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    let mut parser = Parser { text, at: 0 };
    let parsed = parser.value(0, out).and_then(|()| match parser.peek() {
        None => Ok(()),
        Some(_) => Err(parser.syntax_error()),
    });
    parsed.inspect_err(|_| out.truncate(start))
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Parser<'a> {
    fn syntax_error(&self) -> Error {
        errors::syntax(&Type::Jsonb, self.text)
    }

    fn peek(&mut self) -> Option<u8> {
        let bytes = self.text.as_bytes();
        while matches!(bytes.get(self.at), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.at += 1;
        }
        bytes.get(self.at).copied()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, byte: u8) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.syntax_error()) }
    }

    fn value(&mut self, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        match self.peek() {
            Some(b'{' | b'[') if depth == MAX_DEPTH => {
                Err(Error::failed(format!("JSON is nested more than {MAX_DEPTH} deep"))
                    .with_sqlstate("54001"))
            }
            Some(b'{') => self.object(depth, out),
            Some(b'[') => self.array(depth, out),
            Some(b'"') => self.string().map(|text| write_string(&text, out)),
            _ => self.number_or_keyword(out),
        }
    }

    fn array(&mut self, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        self.at += 1;
        out.push(b'[');
        if !self.eat(b']') {
            self.value(depth + 1, out)?;
            while self.eat(b',') {
                out.extend_from_slice(b", ");
                self.value(depth + 1, out)?;
            }
            self.expect(b']')?;
        }
        out.push(b']');
        Ok(())
    }

    fn object(&mut self, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        self.at += 1;
        let start = out.len();
        let mut members = Vec::new();
        while !self.eat(b'}') {
            if !members.is_empty() {
                self.expect(b',')?;
            }
            let key = self.string()?;
            self.expect(b':')?;
            let from = out.len() - start;
            self.value(depth + 1, out)?;
            members.push((key, from..out.len() - start));
        }
        let values = out.split_off(start);
        write_object(members.into_iter().map(|(key, range)| (key, &values[range])).collect(), out);
        Ok(())
    }

    fn string(&mut self) -> Result<Cow<'a, str>> {
        if self.peek() != Some(b'"') {
            return Err(self.syntax_error());
        }
        let rest = &self.text[self.at..];
        let quoted = &rest[..string_length(rest.as_bytes()).ok_or_else(|| self.syntax_error())?];
        self.at += quoted.len();
        if !quoted.bytes().any(|byte| byte == b'\\' || byte < b' ') {
            return Ok(Cow::Borrowed(&quoted[1..quoted.len() - 1]));
        }
        let text: String = serde_json::from_str(quoted).map_err(|_| self.syntax_error())?;
        if text.contains('\0') {
            return Err(Error::failed("unsupported Unicode escape sequence: \\u0000 in jsonb")
                .with_sqlstate("22P05"));
        }
        Ok(Cow::Owned(text))
    }

    fn number_or_keyword(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let rest = &self.text[self.at..];
        let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let word = &rest[..rest.bytes().take_while(in_word).count()];
        self.at += word.len();
        if matches!(word, "true" | "false" | "null") {
            out.extend_from_slice(word.as_bytes());
            return Ok(());
        }
        let digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        let unsigned = word.strip_prefix('-').unwrap_or(word);
        let mantissa = unsigned.split(['e', 'E']).next().unwrap_or_default();
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
        if !digits(whole) || !digits(fraction) || whole.len() > 1 && whole.starts_with('0') {
            return Err(self.syntax_error());
        }
        if mantissa.len() == unsigned.len() && !word.starts_with("-0") {
            out.extend_from_slice(word.as_bytes());
        } else {
            let number = numeric::parse_big(word).map_err(|_| self.syntax_error())?;
            let number = number.with_scale(number.fractional_digit_count().max(0));
            out.extend_from_slice(number.to_plain_string().as_bytes());
        }
        Ok(())
    }
}

/// The length of the string that `bytes` starts with, quotes included.
fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

pub fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}

/// Appends an object, given its keys and its values in their stored form.
pub fn write_object(mut members: Vec<(Cow<'_, str>, &[u8])>, out: &mut Vec<u8>) {
    members.reverse();
    members.sort_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
    members.dedup_by(|a, b| a.0 == b.0);
    out.push(b'{');
    for (index, (key, value)) in members.iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(b", ");
        }
        write_string(key, out);
        out.extend_from_slice(b": ");
        out.extend_from_slice(value);
    }
    out.push(b'}');
}

/// Appends an array, given its elements in their stored form.
pub fn write_array<'a>(elements: impl IntoIterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    out.push(b'[');
    for (index, element) in elements.into_iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(b", ");
        }
        out.extend_from_slice(element);
    }
    out.push(b']');
}

/// Appends a stored value without the spaces between its tokens.
pub(crate) fn write_compact(stored: &str, out: &mut Vec<u8>) {
    let mut rest = stored.as_bytes();
    while let Some(at) = memchr::memchr2(b' ', b'"', rest) {
        let quoted = if rest[at] == b'"' { string_length(&rest[at..]).unwrap_or(1) } else { 0 };
        out.extend_from_slice(&rest[..at + quoted]);
        rest = &rest[at + quoted.max(1)..];
    }
    out.extend_from_slice(rest);
}

/// The values directly inside a stored array or object; an object's keys come between them.
fn children(stored: &str) -> impl Iterator<Item = &str> {
    let mut rest = stored.get(1..stored.len().saturating_sub(1)).unwrap_or_default();
    std::iter::from_fn(move || {
        let bytes = rest.as_bytes();
        let (mut at, mut depth) = (0, 0);
        while let Some(byte) = bytes.get(at) {
            match byte {
                b'"' => at += string_length(&bytes[at..])? - 1,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b',' | b':' if depth == 0 => break,
                _ => {}
            }
            at += 1;
        }
        let child = &rest[..at];
        rest = rest.get(at + 2..).unwrap_or_default();
        (at > 0).then_some(child)
    })
}

/// The elements of a stored array. Any other value has none.
pub fn elements(stored: &str) -> impl Iterator<Item = &str> {
    children(if stored.starts_with('[') { stored } else { "" })
}

/// The keys and values of a stored object. Any other value has none.
pub fn members(stored: &str) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    let mut children = children(if stored.starts_with('{') { stored } else { "" });
    std::iter::from_fn(move || Some((as_text(children.next()?)?, children.next()?)))
}

/// What `->>` gives: a string without its quotes, nothing for null, and anything else as it is.
pub fn as_text(stored: &str) -> Option<Cow<'_, str>> {
    match stored.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')) {
        Some(inner) if inner.contains('\\') => serde_json::from_str(stored).ok().map(Cow::Owned),
        Some(inner) => Some(Cow::Borrowed(inner)),
        None => (stored != "null").then_some(Cow::Borrowed(stored)),
    }
}
