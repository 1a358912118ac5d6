//! Splits a chunk into rows, and gives the cells of any one column.

use super::{
    Header,
    quoting::{unescape, unquote},
    scan::{BLOCK, PLAIN_QUOTES},
};
use crate::{
    EmptyRows, Quoting,
    cells::{Cells, Rows, Span},
};

/// Where a chunk's fields and rows are. It is kept between chunks for its memory.
#[derive(Default)]
pub(crate) struct Index {
    /// Where each field starts, and then where one more would. Only a prefix is in use.
    starts: Vec<u32>,
    /// For each record, the index in `starts` of the next record's first field.
    record_ends: Vec<u32>,
    /// For each row, the index in `starts` of its first field.
    firsts: Vec<u32>,
}

pub(crate) struct Records<'a> {
    text: &'a [u8],
    header: &'a Header,
    index: &'a Index,
    has_quotes: bool,
    /// A record that was taken for a blank one might have been a row of NULLs.
    pub skips_doubtful_rows: bool,
}

impl Index {
    /// Fills `rows`. Blank records are passed over, and ragged ones are set aside.
    pub(crate) fn split<'a>(
        &'a mut self,
        text: &'a [u8],
        header: &'a Header,
        rows: &mut Rows,
    ) -> Records<'a> {
        self.find_fields(text, header);
        let width = header.names.len();
        self.firsts.clear();
        rows.reserve(self.record_ends.len());
        let (mut first, mut skips_doubtful_rows) = (0, false);
        for (number, &next) in self.record_ends.iter().enumerate() {
            let starts = &self.starts[first as usize..=next as usize];
            let fields = starts.len() - 1;
            let span = Span::between(starts[0], starts[fields] - 1);
            // A record that starts with a letter or digit is not blank.
            let usual = text.get(starts[0] as usize).is_some_and(u8::is_ascii_alphanumeric);
            let is_row = usual
                || !is_blank(span.of(text), header)
                || fields == width && {
                    let verdict = is_row_of_nothing(span.of(text), header);
                    let is_last_line = width == 1 && number + 1 == self.record_ends.len();
                    skips_doubtful_rows |= verdict.is_none() && !is_last_line;
                    verdict == Some(true)
                };
            if is_row {
                let surplus = || &text[starts[width] as usize..span.end()];
                if fields == width || (fields > width && is_blank(surplus(), header)) {
                    self.firsts.push(first);
                    rows.push(number, span);
                } else {
                    rows.set_aside(span, ragged(fields, header));
                }
            }
            first = next;
        }
        let has_quotes =
            header.dialect.quoting == Quoting::Csv && memchr::memchr(b'"', text).is_some();
        Records { text, header, index: self, has_quotes, skips_doubtful_rows }
    }

    fn find_fields(&mut self, text: &[u8], header: &Header) {
        let Self { starts, record_ends, .. } = self;
        record_ends.clear();
        // `starts[0]` stays 0.
        let mut used = 1;
        header.dialect.scan(
            text,
            #[inline(always)]
            |offset, ends, mut newlines| {
                if starts.len() < used + BLOCK + 1 {
                    starts.resize((used + BLOCK + 1) * 2, 0);
                }
                let found = ends.count_ones() as usize;
                // Writing four at a time, some of them junk, spares a branch for each field.
                let mut bits = ends;
                for slots in starts[used..used + BLOCK].as_chunks_mut::<4>().0 {
                    for slot in slots {
                        *slot = offset as u32 + bits.trailing_zeros() + 1;
                        bits &= bits.wrapping_sub(1);
                    }
                    if bits == 0 {
                        break;
                    }
                }
                while newlines != 0 {
                    let earlier = ends & (newlines - 1) & !newlines;
                    record_ends.push(used as u32 + earlier.count_ones());
                    newlines &= newlines - 1;
                }
                used += found;
            },
        );
        if text.last().is_some_and(|last| *last != header.dialect.newline) {
            starts[used] = text.len() as u32 + 1;
            record_ends.push(used as u32);
        }
    }
}

fn is_blank(text: &[u8], header: &Header) -> bool {
    let mut fields = text.split(|byte| *byte == header.dialect.delimiter);
    // Old DOS programs end a file with Ctrl-Z.
    fields.all(|field| matches!(field.trim_ascii(), b"" | b"\"\"" | b"\x1a"))
}

/// For a blank record with the right number of fields. `None` if it may be a spreadsheet's empty row,
/// or a database's row of NULLs.
#[cold]
fn is_row_of_nothing(record: &[u8], header: &Header) -> Option<bool> {
    match header.empty_rows {
        _ if !header.quotes_count || record.iter().any(|byte| b" \x1a".contains(byte)) => {
            Some(false)
        }
        Some(rule) => Some(rule == EmptyRows::Keep),
        None => record.contains(&b'"').then_some(true),
    }
}

#[cold]
fn ragged(fields: usize, header: &Header) -> String {
    let (width, delimiter) = (header.names.len(), header.dialect.delimiter.escape_ascii());
    let hint = if fields > width {
        format!("; a value with `{delimiter}` in it needs quotes")
    } else {
        String::new()
    };
    format!("the row has {fields} field(s), but the header has {width}{hint}")
}

impl<'a> Records<'a> {
    /// An empty field, or one of `null_values`, is NULL. In a text column, quotes make it text.
    pub(crate) fn cells(&self, column: usize, is_text: bool) -> Cells<'a> {
        let Self { text, header, index, has_quotes, .. } = *self;
        let mut cells = Cells::new(text);
        let field = |first: &u32| {
            let at = *first as usize + column;
            Span::between(index.starts[at], index.starts[at + 1] - 1)
        };
        cells.spans.extend(index.firsts.iter().map(field));
        if column + 1 == header.names.len() {
            for span in &mut cells.spans {
                while span.of(text).last() == Some(&b'\r') {
                    span.length -= 1;
                }
            }
        }
        if header.dialect.padded {
            cells
                .spans
                .iter_mut()
                .for_each(|span| *span = Span::within(text, span.of(text).trim_ascii()));
        }
        let is_listed = |field: &[u8]| {
            header.null_values.iter().any(|null| null.bytes().eq(field.iter().copied()))
        };
        let has_escapes = header.dialect.quoting == Quoting::Backslash;
        if !has_quotes && !has_escapes && header.null_values.is_empty() {
            for span in &mut cells.spans {
                *span = if span.length == 0 { Span::NULL } else { *span };
            }
            return cells;
        }
        // Where every field has quotes, they cannot tell a listed value from text.
        let is_quoted_null = |inner: &[u8]| match is_text {
            false => inner.is_empty() || is_listed(inner),
            true => {
                header.always_quoted
                    && (is_listed(inner) || inner.is_empty() && !header.quotes_count)
            }
        };
        for row in 0..cells.spans.len() {
            let field = cells.spans[row].of(text);
            cells.spans[row] = match field {
                [b'"', inner @ .., b'"'] if has_quotes && !inner.contains(&b'"') => {
                    if is_quoted_null(inner) {
                        Span::NULL
                    } else {
                        Span::within(text, inner)
                    }
                }
                [b'"', ..] if has_quotes => {
                    cells.build(|out| unquote(field, out)).unwrap_or_else(|| {
                        let why =
                            "text follows its closing quote; a quote inside quotes is written \"\"";
                        cells.faults.push((row, format!("{why}{PLAIN_QUOTES}")));
                        Span::NULL
                    })
                }
                _ if is_listed(field) || field.is_empty() && !(has_escapes && is_text) => {
                    Span::NULL
                }
                _ if has_escapes && field.contains(&b'\\') => {
                    let write = |out: &mut Vec<u8>| {
                        unescape(field, out);
                        true
                    };
                    cells.build(write).unwrap_or(Span::NULL)
                }
                _ => continue,
            };
        }
        cells
    }
}
