//! Works out a file's dialect and finds its header, from its first lines.

use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{records::unquote, scan::Dialect};
use crate::{
    Reading,
    window::{Window, count},
};

const SAMPLE_BYTES: usize = 64 << 10;
const SAMPLE_RECORDS: usize = 200;
const MAX_TITLE_LINES: usize = 20;
const MAX_COLUMNS: usize = 10_000;
/// Later ones win a tie.
const DELIMITERS: [u8; 4] = *b"|\t;,";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    pub null_values: Vec<String>,
    /// Every field has quotes, so they do not tell text from NULL.
    pub always_quoted: bool,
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
        let candidates = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let read =
            |&delimiter| Sample::new(text, last, Dialect { delimiter, newline, padded: false });
        let Some(mut best) = candidates.iter().map(read).max_by_key(Sample::score) else {
            return Ok(None);
        };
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
            tracing::warn!("{name}: took {titles} line(s) above the header for a title");
        }
        let end = start + header.end;
        let lines = count(newline, &sample[..end]);
        let names =
            names(&header.fields).map_err(|e| e.context(format!("line {}", lines.max(1))))?;
        window.pass(end);
        let mut fields = rows.iter().chain([header]).flat_map(|record| &record.fields);
        let always_quoted = fields.all(|field| field.starts_with(b"\"")) && names.len() > 1;
        let null_values = how.null_values.clone();
        Ok(Some((Self { dialect: best.dialect, names, null_values, always_quoted }, lines)))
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
        let name = String::from_utf8(name).map_err(|_| {
            Error::failed("the header is not UTF-8; set `encoding`, such as `windows-1252`")
        })?;
        Ok(match name.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}') {
            "" => format!("column_{}", index + 1),
            name => name.to_owned(),
        })
    };
    fields[..width].iter().enumerate().map(name).collect()
}

fn is_empty(field: &[u8]) -> bool {
    matches!(field, b"" | b"\"\"")
}

struct Record<'a> {
    /// Without the space around them.
    fields: Vec<&'a [u8]>,
    /// Each field but the first starts with a space.
    spaced: bool,
    end: usize,
    after_blank: bool,
}

/// The first records that are not blank, as one dialect reads them.
struct Sample<'a> {
    dialect: Dialect,
    records: Vec<Record<'a>>,
    /// The commonest number of fields, and how many records have it.
    width: usize,
    regular: usize,
}

impl<'a> Sample<'a> {
    fn new(text: &'a [u8], last: bool, dialect: Dialect) -> Self {
        let mut ends = Vec::new();
        let open = dialect.scan(text, |offset, mut fields, newlines| {
            while fields != 0 {
                let bit = fields.trailing_zeros();
                ends.push((offset + bit as usize, newlines >> bit & 1 == 1));
                fields &= fields - 1;
            }
        });
        if last && !open {
            ends.push((text.len(), true));
        }
        let (mut records, mut fields, mut start) = (Vec::new(), Vec::new(), 0);
        let mut after_blank = false;
        for (end, ends_record) in ends {
            fields.push(&text[start..end]);
            start = end + 1;
            if ends_record && records.len() < SAMPLE_RECORDS {
                let spaced = fields.len() > 1 && fields[1..].iter().all(|f| f.starts_with(b" "));
                let fields: Vec<_> = fields.drain(..).map(<[u8]>::trim_ascii).collect();
                let blank = fields.iter().all(|field| is_empty(field));
                if !blank {
                    records.push(Record {
                        fields,
                        spaced,
                        end: start.min(text.len()),
                        after_blank,
                    });
                }
                after_blank = blank;
            }
        }
        let widths = || records.iter().map(|record| record.fields.len());
        let tally = |width| (widths().filter(|other| *other == width).count(), width);
        let (regular, width) = widths().map(tally).max().unwrap_or_default();
        Self { dialect, records, width, regular }
    }

    fn score(&self) -> (bool, usize, usize) {
        let header = self.records.get(self.title_lines());
        (header.is_some_and(|header| header.fields.len() > 1), self.regular, self.width)
    }

    fn is_padded(&self) -> bool {
        self.records.get(self.title_lines()).is_some_and(|header| header.spaced)
    }

    /// The number of records above the header: short ones, and then one that has no number in it.
    fn title_lines(&self) -> usize {
        let is_title = |pair: &&[Record<'_>]| {
            let fields = &pair[0].fields;
            let used = fields.iter().rposition(|field| !is_empty(field)).map_or(0, |at| at + 1);
            let set_apart = pair[1].after_blank || fields[0].starts_with(b"#");
            used * 2 <= self.width || (set_apart && fields.len() != self.width)
        };
        let titles = self.records.windows(2).take(MAX_TITLE_LINES).take_while(is_title).count();
        let is_number = |field: &&[u8]| {
            field.iter().any(u8::is_ascii_digit) && !field.iter().any(u8::is_ascii_alphabetic)
        };
        match self.records.get(titles) {
            Some(header) if !header.fields.iter().any(is_number) => titles,
            _ => 0,
        }
    }
}
