//! The decoder of every format: picks the wanted columns, and sets bad records aside.

use arrow::{
    array::{ArrayRef, AsArray, BooleanArray, Int64Array, new_null_array},
    compute::{FilterBuilder, kernels::filter::FilterPredicate},
};
use noetl_core::{Context, Error, Result};
use noetl_options::nearest;
use noetl_proto::Column;
use noetl_types::Type;

use crate::{
    Chunk, DecodeOptions, Decoded, Decoder,
    cells::{Cells, Rows, Span},
    chunk::{Layout, Origin},
    convert::{Converter, excerpt},
    csv, json, parquet,
    window::count,
};

const ROWS_TO_JUDGE_KEYS: usize = 10;

/// A decoder of any chunk that this crate makes. It parses only these columns.
pub fn decoder(columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
    let wanted = columns.iter().zip(noetl_types::types(columns)?).map(|(column, ty)| Wanted {
        name: column.name.clone(),
        loose_name: loosen(&column.name),
        optional: options.optional.contains(&column.name),
        ty,
    });
    let (wanted, inferred) = (wanted.collect(), options.inferred);
    Ok(Box::new(AnyFormat { wanted, inferred, index: csv::Index::default(), judged_keys: false }))
}

pub(crate) struct Wanted {
    pub name: String,
    pub loose_name: String,
    pub optional: bool,
    pub ty: Type,
}

/// A name without the case, spaces and punctuation that people vary.
pub(crate) fn loosen(name: &str) -> String {
    let kept = name.chars().filter(|c| !c.is_whitespace() && !"_-\u{feff}".contains(*c));
    kept.flat_map(char::to_lowercase).collect()
}

impl Wanted {
    /// Its place among an input's columns: by its exact name, or else loosely.
    pub(crate) fn find(&self, names: &[String]) -> Result<Option<usize>> {
        let matching = |is_it: &dyn Fn(&String) -> bool| -> Vec<usize> {
            (0..names.len()).filter(|at| is_it(&names[*at])).collect()
        };
        let mut found = matching(&|name| *name == self.name);
        if found.is_empty() {
            found = matching(&|name| loosen(name) == self.loose_name);
        }
        let name = &self.name;
        match found[..] {
            [only] => Ok(Some(only)),
            [] if self.optional => Ok(None),
            [] => {
                let near = nearest(name, names.iter().map(String::as_str));
                let hint = near.map_or(String::new(), |near| format!(" (did you mean `{near}`?)"));
                let names = excerpt(&names.join("`, `"));
                Err(Error::failed(format!("there is no column `{name}`{hint}; it has `{names}`")))
            }
            _ => Err(Error::failed(format!("more than one column is named `{name}`"))),
        }
    }
}

struct AnyFormat {
    wanted: Vec<Wanted>,
    inferred: bool,
    index: csv::Index,
    judged_keys: bool,
}

impl Decoder for AnyFormat {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded> {
        let origin = Origin::of(chunk)?;
        let text = &chunk.data[..];
        let mut rows = Rows::default();
        let mut parsed = Parsed { inferred: self.inferred, ..Parsed::default() };
        let mut newline = b'\n';
        match &origin.layout {
            Layout::RowGroup { .. } | Layout::Batch => {
                return parquet::decode(chunk, &origin, &self.wanted).context(&origin.name);
            }
            Layout::Csv(header) => {
                newline = header.dialect.newline;
                let records = self.index.split(text, header, &mut rows);
                for column in &self.wanted {
                    match column.find(&header.names).context(&origin.name)? {
                        Some(at) => {
                            parsed.add(column, records.cells(at, column.ty == Type::Text))?
                        }
                        None => parsed
                            .columns
                            .push(new_null_array(&column.ty.arrow(), rows.spans.len())),
                    }
                }
            }
            Layout::JsonLines | Layout::JsonValues => {
                let columns = json::cells(text, &origin, &self.wanted, &mut rows)?;
                for (column, cells) in self.wanted.iter().zip(columns) {
                    parsed.add(column, cells)?;
                }
                self.warn_of_absent_keys(text, &origin, &parsed.columns);
            }
        }
        parsed.finish(chunk, &origin, newline, rows)
    }
}

impl AnyFormat {
    /// A JSON key may be left out, so a misspelt one cannot be an error. Only the first chunk with
    /// enough rows to tell is looked at.
    fn warn_of_absent_keys(&mut self, text: &[u8], origin: &Origin, columns: &[ArrayRef]) {
        let enough = columns.first().is_some_and(|column| column.len() >= ROWS_TO_JUDGE_KEYS);
        if !enough || std::mem::replace(&mut self.judged_keys, true) {
            return;
        }
        for (Wanted { name, optional, .. }, values) in self.wanted.iter().zip(columns) {
            let absent = || memchr::memmem::find(text, name.as_bytes()).is_none();
            if !optional && values.null_count() == values.len() && absent() {
                tracing::warn!("{}: none of {} rows has `{name}`", origin.name, values.len());
            }
        }
    }
}

#[derive(Default)]
struct Parsed {
    inferred: bool,
    columns: Vec<ArrayRef>,
    /// Each row that has a bad value, with the column and the reason.
    faults: Vec<(usize, String)>,
}

impl Parsed {
    fn add(&mut self, column: &Wanted, mut cells: Cells<'_>) -> Result<()> {
        let faults = std::mem::take(&mut cells.faults);
        let mut converter =
            Converter { cells: &cells, ty: &column.ty, inferred: self.inferred, faults };
        self.columns.push(converter.convert()?);
        let named = |(row, why)| (row, format!(", column `{}`: {why}", column.name));
        self.faults.extend(converter.faults.into_iter().map(named));
        Ok(())
    }

    fn finish(
        mut self,
        chunk: &Chunk,
        origin: &Origin,
        newline: u8,
        rows: Rows,
    ) -> Result<Decoded> {
        let Rows { mut numbers, spans, malformed } = rows;
        numbers.iter_mut().for_each(|number| *number += chunk.position);
        self.faults.sort_by_key(|fault| fault.0);
        self.faults.dedup_by_key(|fault| fault.0);
        let bad_rows: Vec<usize> = self.faults.iter().map(|fault| fault.0).collect();

        let malformed = malformed.into_iter().map(|(span, why)| (span, format!(": {why}")));
        let unfit = self.faults.into_iter().map(|(row, why)| (spans[row], why));
        let mut bad: Vec<(Span, String)> = malformed.chain(unfit).collect();
        bad.sort_by_key(|(span, _)| span.start);
        let (mut line, mut counted) = (origin.line, 0);
        let rejected = bad.into_iter().map(|(span, why)| {
            line += count(newline, &chunk.data[counted..span.start as usize]);
            counted = span.start as usize;
            let record = String::from_utf8_lossy(span.of(&chunk.data).trim_ascii_end());
            (Error::failed(format!("{}: line {line}{why}", origin.name)), record.into_owned())
        });
        without(self.columns, numbers.into(), &bad_rows, rejected.collect())
    }
}

/// The rows that are left when the bad ones are taken out.
pub(crate) fn without(
    mut columns: Vec<ArrayRef>,
    mut positions: Int64Array,
    bad_rows: &[usize],
    rejected: Vec<(Error, String)>,
) -> Result<Decoded> {
    if !bad_rows.is_empty() {
        let mut keep = vec![true; positions.len()];
        bad_rows.iter().for_each(|row| keep[*row] = false);
        let keep: FilterPredicate = FilterBuilder::new(&BooleanArray::from(keep)).build();
        columns = columns.iter().map(|column| keep.filter(column)).collect::<Result<_, _>>()?;
        positions = keep.filter(&positions)?.as_primitive().clone();
    }
    Ok(Decoded { columns, rows: positions.len(), positions, rejected })
}
