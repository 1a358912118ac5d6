//! Picks the wanted members out of JSON records.

use std::{borrow::Cow, fmt};

use noetl_core::{Error, Result};
use noetl_types::Type;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{Values, template::Template};
use crate::{
    Sampled,
    cells::{Cells, Rows, Span},
    chunk::{Layout, Origin},
    convert::WRONG_ENCODING,
    wanted::{Wanted, loosen},
    window::count,
};

/// The column of a record that is not an object.
const BARE_VALUE: &str = "value";
/// How many of a record's keys are remembered, with the column of each.
const MAX_REMEMBERED_KEYS: usize = 1024;

fn records<'a>(text: &'a [u8], origin: &Origin) -> Box<dyn Iterator<Item = &'a [u8]> + 'a> {
    if !matches!(origin.layout, Layout::JsonLines) {
        return Box::new(Values::new(text));
    }
    let mut start = 0;
    Box::new(memchr::memchr_iter(b'\n', text).chain([text.len()]).map(move |end| {
        let line = text[std::mem::replace(&mut start, end + 1)..end].trim_ascii();
        if line == b"\x1a" {
            &line[..0]
        } else {
            line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line)
        }
    }))
}

/// Calls `visit` with each key and raw value of every record that can be read. If there are
/// records and none can be, that is an error.
pub(crate) fn each_member(
    text: &[u8],
    origin: &Origin,
    mut visit: impl FnMut(&str, &str),
) -> Result<()> {
    let (mut readable, mut first_error) = (false, None);
    for record in records(text, origin).filter(|record| !record.is_empty()) {
        match read(record, &mut visit) {
            Ok(()) => readable = true,
            Err(why) => drop(first_error.get_or_insert((Span::within(text, record), why))),
        }
    }
    first_error.filter(|_| !readable).map_or(Ok(()), |(span, why)| {
        let line = origin.line + count(b'\n', &text[..span.start as usize]);
        Err(Error::failed(format!("{}: line {line}: {why}", origin.name)))
    })
}

/// Fills `rows`, and returns the cells of each wanted column. A missing key is NULL.
pub(crate) fn cells<'a>(
    text: &'a [u8],
    origin: &Origin,
    wanted: &[Wanted],
    sampled: Option<&mut Sampled>,
    rows: &mut Rows,
) -> Result<Vec<Cells<'a>>> {
    let (columns, any_found) = cells_of(text, records(text, origin), wanted, sampled, rows);
    let required = wanted.iter().find(|column| !column.optional);
    if let ([only], false, Some(column)) = (&rows.spans[..], any_found, required) {
        refuse_wrapper(only.of(text), &column.name).map_err(|error| error.context(&origin.name))?;
    }
    Ok(columns)
}

/// The same for records that are slices of `text`. It also says whether any had a wanted key.
pub(super) fn cells_of<'a>(
    text: &'a [u8],
    records: impl Iterator<Item = &'a [u8]>,
    wanted: &[Wanted],
    sampled: Option<&mut Sampled>,
    rows: &mut Rows,
) -> (Vec<Cells<'a>>, bool) {
    let mut columns: Vec<Cells<'a>> = wanted.iter().map(|_| Cells::new(text)).collect();
    let required = || wanted.iter().filter(|column| !column.optional);
    let takes_bare = required().count() == 0 || required().any(|column| column.name == BARE_VALUE);
    let mut keys = Keys { wanted, sampled, remembered: Vec::new() };
    let mut values: Vec<Option<&str>> = vec![None; wanted.len()];
    let (mut template, mut any_found) = (Template::default(), false);
    for (number, record) in records.enumerate().filter(|(_, r)| !r.is_empty()) {
        let mut outcome = Ok(());
        // A record of the same form sets the same columns.
        if template.read(record, &mut values).is_none() {
            values.fill(None);
            template.begin(record);
            let mut place = 0;
            outcome = read(record, &mut |key, value| {
                let column = keys.column(place, key);
                let column = column.filter(|(at, exact)| *exact || values[*at].is_none());
                if let Some((column, _)) = column {
                    (values[column], any_found) = (Some(value), true);
                }
                template.add(value, column.map(|(at, _)| at));
                place += 1;
            });
            if outcome.is_err() || record[0] != b'{' {
                template.clear();
            }
        }
        match outcome {
            Err(why) => rows.set_aside(Span::within(text, record), why),
            Ok(()) if record[0] != b'{' && !takes_bare => {
                rows.set_aside(Span::within(text, record), "the row is not a JSON object".into());
            }
            Ok(()) => {
                rows.push(number, Span::within(text, record));
                let has_escapes = memchr::memchr(b'\\', record).is_some();
                for ((cells, value), column) in columns.iter_mut().zip(&values).zip(wanted) {
                    push(cells, *value, &column.ty, has_escapes);
                }
            }
        }
    }
    (columns, any_found)
}

/// A lone object with no wanted key, but with rows inside it, would load as one row of NULLs.
fn refuse_wrapper(record: &[u8], column: &str) -> Result<()> {
    let mut list = None;
    let _ = read(record, &mut |key, value| {
        let inner = value.strip_prefix('[').unwrap_or_default();
        if inner.trim_start().starts_with('{') && inner.contains(column) {
            list = Some(key.to_owned());
        }
    });
    list.map_or(Ok(()), |key| {
        Err(Error::failed(format!(
            "it has no `{column}`; if its rows are in `{key}`, set `rows: {key}`"
        )))
    })
}

/// `has_escapes` is of the whole record.
fn push(cells: &mut Cells<'_>, value: Option<&str>, ty: &Type, has_escapes: bool) {
    let raw = value.unwrap_or("null");
    let span = match (raw.as_bytes(), ty) {
        (b"null", _) => Some(Span::NULL),
        (whole, Type::Jsonb) => Some(Span::within(cells.text, whole)),
        ([b'"', inner @ .., b'"'], _) if !has_escapes || !inner.contains(&b'\\') => {
            Some(Span::within(cells.text, inner))
        }
        ([b'"', ..], _) => cells.build(|out| {
            serde_json::from_str::<String>(raw).map(|text| out.extend(text.as_bytes())).is_ok()
        }),
        ([b'[', ..], Type::Array(element)) => {
            cells.build(|out| array_literal(raw, element, out).is_ok())
        }
        (whole, _) => Some(Span::within(cells.text, whole)),
    };
    if span.is_none() {
        cells.faults.push((cells.spans.len(), "a string has half of a UTF-16 pair".to_owned()));
    }
    cells.spans.push(span.unwrap_or(Span::NULL));
}

/// A JSON list, in PostgreSQL's syntax for arrays.
fn array_literal(list: &str, element: &Type, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let items = serde_json::from_str::<Vec<&RawValue>>(list)?.into_iter().map(|item| {
        let text = match item.get() {
            "null" => return Ok("NULL".to_owned()),
            raw if raw.starts_with('"') && *element != Type::Jsonb => serde_json::from_str(raw)?,
            raw => raw.to_owned(),
        };
        Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")))
    });
    out.extend(format!("{{{}}}", items.collect::<serde_json::Result<Vec<_>>>()?.join(",")).bytes());
    Ok(())
}

/// Maps keys to columns. Records mostly repeat the keys of the one before, in the same order.
struct Keys<'a> {
    wanted: &'a [Wanted],
    sampled: Option<&'a mut Sampled>,
    remembered: Vec<(String, Option<(usize, bool)>)>,
}

impl Keys<'_> {
    /// The column of a record's nth key, and whether the names are exactly equal.
    fn column(&mut self, place: usize, key: &str) -> Option<(usize, bool)> {
        let (before, from) = self.remembered.split_at(place.min(self.remembered.len()));
        if let Some((_, column)) = from.iter().chain(before).find(|known| known.0 == key) {
            return *column;
        }
        let exact = self.wanted.iter().position(|column| column.name == key);
        // `_id` is not `id`.
        let loose = (!key.starts_with('_')).then(|| loosen(key));
        let near = self.wanted.iter().position(|column| Some(&column.loose_name) == loose.as_ref());
        let column = exact.map(|at| (at, true)).or(near.map(|at| (at, false)));
        if let Some(sampled) = self.sampled.as_mut().filter(|_| column.is_none()) {
            sampled.meet(key);
        }
        if self.remembered.len() < MAX_REMEMBERED_KEYS {
            self.remembered.push((key.to_owned(), column));
        }
        column
    }
}

pub(crate) fn read<'a>(
    record: &'a [u8],
    visit: &mut impl FnMut(&str, &'a str),
) -> Result<(), String> {
    let record =
        simdutf8::basic::from_utf8(record).map_err(|_| format!("the row {WRONG_ENCODING}"))?;
    let mut parser = serde_json::Deserializer::from_str(record);
    let outcome = if record.starts_with('{') {
        parser.deserialize_map(Members(visit)).and_then(|()| parser.end())
    } else {
        let value = <&RawValue>::deserialize(&mut parser);
        value.and_then(|value| parser.end().map(|()| visit(BARE_VALUE, value.get())))
    };
    outcome.map_err(|error| format!("the row is not JSON: {error} of the row"))
}

struct Members<'v, F>(&'v mut F);

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for Members<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut members: M) -> Result<(), M::Error> {
        while let Some((key, value)) = members.next_entry::<Key<'a>, &'a RawValue>()? {
            (self.0)(&key.0, value.get());
        }
        Ok(())
    }
}
