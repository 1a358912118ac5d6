//! Works out a file's dialect and finds its header, from its first lines.

use noetl_core::{Error, Result, warn_once};
use serde::{Deserialize, Serialize};

use super::{
    quoting::{NULL, unquote},
    sample::{Sample, is_empty},
    scan::Dialect,
};
use crate::{
    EmptyRows, Quoting, Reading,
    convert::WRONG_ENCODING,
    window::{Window, count},
};

const SAMPLE_BYTES: usize = 64 << 10;
const MAX_COLUMNS: usize = 10_000;
/// Later ones win a tie.
const DELIMITERS: [u8; 4] = *b"|\t;,";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    pub null_values: Vec<String>,
    /// Every field has quotes.
    pub always_quoted: bool,
    /// `""` is a value wherever it stands. That is not so in a context of version 1.
    #[serde(default)]
    pub quotes_count: bool,
    /// `None` if it is not known.
    #[serde(default)]
    pub empty_rows: Option<EmptyRows>,
}

impl Header {
    /// Moves the window past the header, and counts the lines passed. An empty file has none.
    pub(crate) fn read(
        window: &mut Window,
        how: &Reading,
        name: &str,
    ) -> Result<Option<(Self, u64)>> {
        let sample = window.search(SAMPLE_BYTES, |text, last| {
            let line_end = memchr::memchr2(b'\r', b'\n', &text[..text.len().saturating_sub(1)]);
            let lines = count(b'\n', text).max(count(b'\r', text));
            let enough = line_end.is_some() && lines > u64::from(how.skip_lines.unwrap_or(0));
            Ok((enough || last).then(|| (text.to_vec(), last)))
        })?;
        let (sample, last) =
            sample.ok_or_else(|| Error::exhausted("its first 16 MB are one line"))?;
        let lone_cr = memchr::memchr2(b'\r', b'\n', &sample)
            .is_some_and(|at| sample[at..].iter().find(|byte| **byte != b'\r') != Some(&b'\n'));
        let newline = if lone_cr { b'\r' } else { b'\n' };

        let lines = || sample.split_inclusive(|byte| *byte == newline);
        let mut start = lines().take(how.skip_lines.unwrap_or(0) as usize).map(<[u8]>::len).sum();
        let mut delimiter = how.delimiter.map(|c| c as u8);
        // Excel's own way to name the delimiter.
        if let [b's', b'e', b'p', b'=', named, b'\r' | b'\n', ..] = sample[start..]
            && !b"\"\r\n\0".contains(&named)
        {
            delimiter.get_or_insert(named);
            start += 6;
        }
        let text = &sample[start..];
        let first_line = text.split(|byte| *byte == newline).next().unwrap_or_default();
        // A name's word counts unless the header has only other delimiters.
        let named = delimiter_of(name).filter(|own| {
            first_line.contains(own) || !first_line.iter().any(|byte| DELIMITERS.contains(byte))
        });
        let delimiter = delimiter.or(named);
        let candidates = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let quoting = how.quoting.unwrap_or_default();
        let read = |&delimiter| {
            Sample::new(text, last, Dialect { delimiter, newline, padded: false, quoting })
        };
        let Some(mut best) = candidates.iter().map(read).max_by_key(Sample::score) else {
            return Ok(None);
        };
        let has_tabs = best.dialect.delimiter == b'\t';
        if has_tabs && how.quoting.is_none() {
            let plain = Sample::new(text, last, Dialect { quoting: Quoting::None, ..best.dialect });
            let quoting = best.quoting_of_tabs(&plain, name);
            best = Sample::new(text, last, Dialect { quoting, ..best.dialect });
        }
        if best.is_padded() {
            best = Sample::new(text, last, Dialect { padded: true, ..best.dialect });
        }
        let titles = if how.skip_lines.is_some() { 0 } else { best.title_lines() };
        let Some((header, rows)) = best.records[titles..].split_first() else {
            if text.iter().all(|byte| b" \t\r\n,;".contains(byte)) && last {
                return Ok(None);
            }
            return Err(Error::failed("it has no header line that ends; is a quote left open?"));
        };
        if titles > 0 {
            warn_once(&format!("{name}: took {titles} line(s) above the header for a title"));
        }
        let end = start + header.end;
        let lines = count(newline, &sample[..end]);
        let names =
            names(&header.fields).map_err(|e| e.context(format!("line {}", lines.max(1))))?;
        window.pass(end);
        let mut fields = rows.iter().chain([header]).flat_map(|record| &record.fields);
        let always_quoted = fields.all(|field| field.starts_with(b"\"")) && names.len() > 1;
        let (dialect, mut null_values) = (best.dialect, how.null_values.clone());
        null_values.extend(
            (has_tabs && how.quoting.is_none() || dialect.quoting == Quoting::Backslash)
                .then(|| NULL.to_owned()),
        );
        let keeps = dialect.quoting == Quoting::Backslash || best.has_rows_of_nulls();
        let empty_rows = how.empty_rows.or(keeps.then_some(EmptyRows::Keep));
        Ok(Some((
            Self { dialect, names, null_values, always_quoted, quotes_count: true, empty_rows },
            lines,
        )))
    }
}

/// The one that a name's extension stands for, if that is not `.csv`.
pub fn delimiter_of(name: &str) -> Option<u8> {
    match name.to_ascii_lowercase().trim_end_matches(".gz").rsplit_once('.')?.1 {
        "tsv" => Some(b'\t'),
        "psv" => Some(b'|'),
        _ => None,
    }
}

fn names(fields: &[&[u8]]) -> Result<Vec<String>> {
    let width = fields.iter().rposition(|field| !is_empty(field)).map_or(0, |last| last + 1);
    if width > MAX_COLUMNS {
        return Err(Error::exhausted(format!("the header has more than {MAX_COLUMNS} columns")));
    }
    let name = |(index, field): (usize, &&[u8])| {
        let mut name = Vec::new();
        if !field.starts_with(b"\"") || !unquote(field, &mut name) {
            name = field.to_vec();
        }
        let name = String::from_utf8(name).ok().filter(|name| !name.contains('\0')).ok_or_else(|| {
            Error::failed(format!(
                "the header {WRONG_ENCODING}; save a workbook as CSV, and unpack any archive but gzip"
            ))
        })?;
        Ok(match name.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}') {
            "" => format!("column_{}", index + 1),
            name => name.to_owned(),
        })
    };
    fields[..width].iter().enumerate().map(name).collect()
}
