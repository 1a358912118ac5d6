//! Finds the records of a JSON file without holding the file in memory.

use noetl_core::{Error, Result};

use noetl_options::Path;

use super::{Values, is_key};
use crate::{
    Format,
    chunk::Layout,
    chunker::Cut,
    window::{Window, count},
};

const FIRST_LOOK_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Lines,
    /// Values one after another, up to the end of the file.
    Sequence,
    /// The items of a list. Unless it is `nested` in a document, nothing may follow it.
    List {
        nested: bool,
    },
}

impl Framing {
    /// Moves the window to the first record, and counts the lines passed.
    pub(crate) fn read(window: &mut Window, format: Format, path: &Path) -> Result<(Self, u64)> {
        let mut walk = Walk { window, lines: 0 };
        let mut steps = path.steps().unwrap_or_default();
        let nested = !steps.is_empty();
        while let Some(step) = steps.first() {
            let count = walk.enter(&path.first_keys(&steps))?;
            let count = count.ok_or_else(|| {
                Error::failed(format!("there is no `{step}`, which `rows` names"))
            })?;
            steps.drain(..count);
        }
        let framing = match walk.peek()? {
            Some(b'[') => {
                walk.window.pass(1);
                Self::List { nested }
            }
            _ if nested => return Err(Error::failed(format!("`{path}` is not a list of rows"))),
            Some(b'{') if format == Format::Ndjson && !walk.is_spread()? => Self::Lines,
            Some(b'{') | None => Self::Sequence,
            Some(_) if format == Format::Ndjson => Self::Lines,
            Some(other) => {
                return Err(Error::failed(format!(
                    "line {}: JSON rows start with `[` or `{{`, not `{}`",
                    walk.lines + 1,
                    other.escape_ascii()
                )));
            }
        };
        Ok((framing, walk.lines))
    }

    pub(crate) fn layout(self) -> Layout {
        if self == Self::Lines { Layout::JsonLines } else { Layout::JsonValues }
    }

    /// The whole records in text that starts on `line`, or nothing if more text is needed.
    pub(crate) fn cut(self, text: &[u8], last: bool, line: u64) -> Result<Option<Cut>> {
        if self == Self::Lines {
            let end =
                if last { Some(text.len()) } else { memchr::memrchr(b'\n', text).map(|at| at + 1) };
            return Ok(end.map(|bytes| {
                let lines = count(b'\n', &text[..bytes]);
                Cut { bytes, lines, records: lines + u64::from(!text[..bytes].ends_with(b"\n")) }
            }));
        }
        let mut values = Values { text, at: 0, complete: last && self == Self::Sequence };
        let records = values.by_ref().count() as u64;
        if records > 0 {
            return Ok(Some(Cut {
                bytes: values.at,
                records,
                lines: count(b'\n', &text[..values.at]),
            }));
        }
        let why = match (self, values.rest()) {
            (Self::Sequence, []) if last => return Ok(Some(Cut::default())),
            (Self::List { nested }, [b']', after @ ..]) => {
                if nested || Values::new(after).rest().is_empty() {
                    return Ok(Some(Cut::default()));
                }
                "more text follows the list of rows"
            }
            (_, [b']' | b'}', ..]) => "a bracket closes nothing",
            _ if last => "the JSON is cut short, or a bracket or quote is left open",
            _ => return Ok(None),
        };
        let line = line + count(b'\n', &text[..text.len() - values.rest().len()]);
        Err(Error::failed(format!("line {line}: {why}")))
    }
}

/// Steps through the part of a document that comes before its rows.
struct Walk<'a> {
    window: &'a mut Window,
    lines: u64,
}

impl Walk<'_> {
    /// The first byte of the next value.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let (text, last) = self.window.view(FIRST_LOOK_BYTES)?;
            let rest = Values::new(text).rest();
            let (first, passed) = (rest.first().copied(), text.len() - rest.len());
            self.lines += count(b'\n', &text[..passed]);
            self.window.pass(passed);
            if first.is_some() || last {
                return Ok(first);
            }
        }
    }

    /// Whether the first object is printed over several lines, or lines end with a lone CR.
    fn is_spread(&mut self) -> Result<bool> {
        let text = self.window.view(FIRST_LOOK_BYTES)?.0;
        Ok(matches!(text, [b'{', b'\r' | b'\n', ..]) || text.windows(3).any(|w| w == b"}\r{"))
    }

    /// Passes one value, and gives the number beside the key that it is, if any. Nothing at the end of
    /// a list or object.
    fn pass(&mut self, keys: &[(String, usize)]) -> Result<Option<Option<usize>>> {
        if matches!(self.peek()?, None | Some(b'}' | b']')) {
            return Ok(None);
        }
        let value = self.window.search(FIRST_LOOK_BYTES, |text, complete| {
            let value = Values { text, at: 0, complete }.next();
            Ok(value.map(|value| {
                (
                    value.len(),
                    count(b'\n', value),
                    keys.iter().find(|key| is_key(value, &key.0)).map(|key| key.1),
                )
            }))
        })?;
        let (length, lines, matches) = value.ok_or_else(|| {
            let line = self.lines + 1;
            Error::failed(format!("line {line}: a value before the rows does not end within 16 MB"))
        })?;
        self.lines += lines;
        self.window.pass(length);
        Ok(Some(matches))
    }

    /// Moves to the value of one of these keys, in the object that comes next.
    fn enter(&mut self, keys: &[(String, usize)]) -> Result<Option<usize>> {
        if self.peek()? != Some(b'{') {
            return Ok(None);
        }
        self.window.pass(1);
        while let Some(found) = self.pass(keys)? {
            if found.is_some() {
                return Ok(found);
            }
            self.pass(&[])?;
        }
        Ok(None)
    }
}
