//! The decoder of every format: picks the wanted columns, and sets bad records aside.

use arrow::{
    array::{ArrayRef, AsArray, BooleanArray, Int64Array},
    compute::{
        FilterBuilder, is_null,
        kernels::{filter::FilterPredicate, zip::zip},
    },
};
use noetl_core::{Context, Error, Result, warn_once};
use noetl_pb::Column;
use noetl_types::Type;

use crate::{
    Chunk, DecodeOptions, Decoded, Decoder, Sampled,
    cells::{Cells, Rows, Span},
    chunk::{Layout, Origin},
    convert::Converter,
    csv, json, parquet,
    wanted::{Found, Wanted},
    window::count,
};

const ROWS_TO_JUDGE_KEYS: usize = 10;

/// A decoder of any chunk that this crate makes. It parses only these columns.
pub fn decoder(columns: &[Column], options: DecodeOptions) -> Result<Box<dyn Decoder>> {
    Ok(Box::new(AnyFormat {
        wanted: Wanted::all(columns, &options)?,
        inferred: options.inferred,
        index: csv::Index::default(),
        absent_keys: AbsentKeys::default(),
        sampled: options.sampled,
        has_skipped_rows: false,
    }))
}

struct AnyFormat {
    wanted: Vec<Wanted>,
    inferred: bool,
    index: csv::Index,
    absent_keys: AbsentKeys,
    sampled: Option<Sampled>,
    has_skipped_rows: bool,
}

impl Decoder for AnyFormat {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded> {
        let origin = Origin::of(chunk)?;
        let text = &chunk.data[..];
        let mut rows = Rows::default();
        let mut parsed = Parsed::new(self.inferred);
        let mut newline = b'\n';
        let add = |parsed: &mut Parsed, column: &Wanted, mut cells: Cells<'_>, is_json| {
            if let Some(notation) = origin.notation() {
                notation.respell(&mut cells, &column.ty, is_json)?;
            }
            parsed.add(column, cells)
        };
        match &origin.layout {
            Layout::RowGroup { .. } | Layout::Batch => {
                let sampled = self.sampled.as_mut();
                return parquet::decode(chunk, &origin, &self.wanted, self.inferred, sampled)
                    .context(&origin.name);
            }
            Layout::Csv(header) => {
                newline = header.dialect.newline;
                self.sampled
                    .iter_mut()
                    .for_each(|own| header.names.iter().for_each(|name| own.meet(name)));
                let records = self.index.split(text, header, &mut rows);
                if records.skips_doubtful_rows
                    && !std::mem::replace(&mut self.has_skipped_rows, true)
                {
                    warn_once(&format!(
                        "{}: rows with no value in them are passed over; `empty_rows: keep` reads \
                         them as NULLs, and `empty_rows: skip` ends this warning",
                        origin.name
                    ));
                }
                for column in &self.wanted {
                    match column.find(&header.names, &origin).context(&origin.name)? {
                        Found::At(at) => add(
                            &mut parsed,
                            column,
                            records.cells(at, column.ty == Type::Text),
                            false,
                        )?,
                        Found::Constant(value) => {
                            let repeated = column.repeated(value.as_deref(), rows.spans.len());
                            parsed.columns.push(repeated.context(&origin.name)?);
                        }
                    }
                }
            }
            Layout::JsonLines | Layout::JsonValues => {
                let sampled = self.sampled.as_mut();
                let columns = json::cells(text, &origin, &self.wanted, sampled, &mut rows)?;
                for (column, cells) in self.wanted.iter().zip(columns) {
                    add(&mut parsed, column, cells, true)?;
                }
                for (column, values) in self.wanted.iter().zip(&mut parsed.columns) {
                    if let Some(value) = column.in_folder(&origin) {
                        let repeated = column
                            .repeated(value.as_deref(), values.len())
                            .context(&origin.name)?;
                        *values = zip(&is_null(values)?, &repeated, &*values)?;
                    }
                }
                self.absent_keys.warn(&origin.name, text, &self.wanted, &parsed.columns);
            }
        }
        parsed.finish(chunk, &origin, newline, rows)
    }
}

#[derive(Default)]
pub(crate) struct AbsentKeys {
    is_judged: bool,
}

impl AbsentKeys {
    /// A JSON key may be left out, so a misspelt one cannot be an error. Only the first chunk with
    /// enough rows to tell is looked at.
    pub(crate) fn warn(
        &mut self,
        input: &str,
        text: &[u8],
        wanted: &[Wanted],
        columns: &[ArrayRef],
    ) {
        let enough = columns.first().is_some_and(|column| column.len() >= ROWS_TO_JUDGE_KEYS);
        if !enough || std::mem::replace(&mut self.is_judged, true) {
            return;
        }
        for (Wanted { name, optional, .. }, values) in wanted.iter().zip(columns) {
            let absent = || memchr::memmem::find(text, name.as_bytes()).is_none();
            if !optional && values.null_count() == values.len() && absent() {
                tracing::warn!("{input}: none of {} rows has `{name}`", values.len());
            }
        }
    }
}

pub(crate) struct Parsed {
    inferred: bool,
    pub columns: Vec<ArrayRef>,
    /// Each row that has a bad value, with the column and the reason.
    faults: Vec<(usize, String)>,
}

impl Parsed {
    pub(crate) fn new(inferred: bool) -> Self {
        Self { inferred, columns: Vec::new(), faults: Vec::new() }
    }

    pub(crate) fn add(&mut self, column: &Wanted, mut cells: Cells<'_>) -> Result<()> {
        let faults = std::mem::take(&mut cells.faults);
        let mut converter =
            Converter { cells: &cells, ty: &column.ty, inferred: self.inferred, faults };
        self.columns.push(converter.convert()?);
        let named = |(row, why)| (row, format!(", column `{}`: {why}", column.name));
        self.faults.extend(converter.faults.into_iter().map(named));
        Ok(())
    }

    /// The rows that have a bad value; and their records and the malformed ones, in order, with why.
    pub(crate) fn take_faults(&mut self, rows: &mut Rows) -> (Vec<usize>, Vec<(Span, String)>) {
        self.faults.sort_by_key(|fault| fault.0);
        self.faults.dedup_by_key(|fault| fault.0);
        let bad_rows = self.faults.iter().map(|fault| fault.0).collect();

        let malformed = rows.malformed.drain(..).map(|(span, why)| (span, format!(": {why}")));
        let unfit = self.faults.drain(..).map(|(row, why)| (rows.spans[row], why));
        let mut bad: Vec<(Span, String)> = malformed.chain(unfit).collect();
        bad.sort_by_key(|(span, _)| span.start);
        (bad_rows, bad)
    }

    fn finish(
        mut self,
        chunk: &Chunk,
        origin: &Origin,
        newline: u8,
        mut rows: Rows,
    ) -> Result<Decoded> {
        let (bad_rows, bad) = self.take_faults(&mut rows);
        let mut numbers = rows.numbers;
        numbers.iter_mut().for_each(|number| *number += chunk.position);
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
