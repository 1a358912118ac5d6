//! A file's first records under one dialect, and what they say of how well it fits.

use noetl_core::warn_once;

use super::{
    quoting::{NULL, is_special, unescape, unquote},
    scan::Dialect,
};
use crate::Quoting;

const SAMPLE_RECORDS: usize = 200;
const MAX_TITLE_LINES: usize = 20;

pub(super) fn is_empty(field: &[u8]) -> bool {
    matches!(field, b"" | b"\"\"")
}

pub(super) struct Record<'a> {
    /// Without the space around them.
    pub fields: Vec<&'a [u8]>,
    /// Each field but the first starts with a space.
    spaced: bool,
    pub end: usize,
    after_blank: bool,
}

/// The first records that are not blank, as one dialect reads them.
pub(super) struct Sample<'a> {
    pub dialect: Dialect,
    pub records: Vec<Record<'a>>,
    /// The commonest number of fields, and how many records have it.
    width: usize,
    regular: usize,
    /// The text ends inside quotes.
    is_unclosed: bool,
    /// A blank record has quotes, as a spreadsheet's empty row does not.
    has_quoted_blank: bool,
}

impl<'a> Sample<'a> {
    pub(super) fn new(text: &'a [u8], last: bool, dialect: Dialect) -> Self {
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
        let (mut after_blank, mut has_quoted_blank) = (false, false);
        for (end, ends_record) in ends {
            fields.push(&text[start..end]);
            start = end + 1;
            if ends_record && records.len() < SAMPLE_RECORDS {
                let spaced = fields.len() > 1 && fields[1..].iter().all(|f| f.starts_with(b" "));
                let fields: Vec<_> = fields.drain(..).map(<[u8]>::trim_ascii).collect();
                let blank = fields.iter().all(|field| is_empty(field));
                has_quoted_blank |= blank && fields.iter().any(|field| !field.is_empty());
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
        Self { dialect, records, width, regular, is_unclosed: last && open, has_quoted_blank }
    }

    pub(super) fn score(&self) -> (bool, bool, usize, usize) {
        let header = self.records.get(self.title_lines());
        (
            header.is_some_and(|header| header.fields.len() > 1),
            self.is_regular(),
            self.regular,
            self.width,
        )
    }

    fn is_regular(&self) -> bool {
        self.regular == self.records.len()
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &'a [u8]> {
        self.records.iter().flat_map(|record| record.fields.iter().copied())
    }

    /// Whether the writer shows that its empty records are rows. NoETL's sink does so with quotes
    /// around the first name, and around nothing else that needs none.
    pub(super) fn has_rows_of_nulls(&self) -> bool {
        let mut needless = self
            .fields()
            .map(|field| matches!(field, [b'"', inner @ .., b'"'] if !is_special(inner)));
        self.has_quoted_blank || needless.next() == Some(true) && !needless.any(|is_so| is_so)
    }

    /// Tabs come from spreadsheets, which quote as in CSV, from databases, which use backslashes, and
    /// from tools that do neither. `self` reads quotes, and `plain` does not.
    pub(super) fn quoting_of_tabs(&self, plain: &Self, name: &str) -> Quoting {
        let is_quoted = |field: &&[u8]| field.starts_with(b"\"");
        let quoted = || self.fields().filter(is_quoted);
        let header = plain.records.get(plain.title_lines());
        if header.is_some_and(|header| header.fields.iter().any(is_quoted)) {
            return Quoting::Csv;
        }
        let is_malformed =
            self.is_unclosed || quoted().any(|field| !unquote(field, &mut Vec::new()));
        let joins_rows =
            plain.width > 1 && quoted().any(|field| field.contains(&self.dialect.newline));
        let is_plain = (is_malformed || joins_rows)
            && plain.regular + plain.title_lines() >= plain.records.len();
        let needs_quotes = |field: &[u8]| field.len() < 3 || is_special(&field[1..field.len() - 1]);
        let mut escaped = plain.fields().filter(|field| field.contains(&b'\\')).peekable();
        let may_escape = escaped.peek().is_some()
            && escaped.all(|field| field == NULL.as_bytes() || unescape(field, &mut Vec::new()))
            && (is_plain || !quoted().any(needs_quotes));
        if may_escape && plain.fields().any(|field| field == NULL.as_bytes()) {
            return Quoting::Backslash;
        }
        if may_escape {
            warn_once(&format!(
                "{name}: backslashes are read as they are; if `\\t` and `\\n` stand for a tab and a \
                 line break, set `quoting: backslash`"
            ));
        }
        if is_plain { Quoting::None } else { Quoting::Csv }
    }

    pub(super) fn is_padded(&self) -> bool {
        self.records.get(self.title_lines()).is_some_and(|header| header.spaced)
    }

    /// The number of records above the header: short ones, and then one that has no number in it.
    pub(super) fn title_lines(&self) -> usize {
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
