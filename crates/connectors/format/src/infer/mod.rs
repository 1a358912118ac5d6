//! Infers columns and their types from a sample.

mod tally;
mod values;

use std::collections::HashMap;

use noetl_core::{Error, Result, warn_once};
use noetl_pb::Column;

use self::tally::{Spelling, Tally};
pub(crate) use self::values::{fits, may_mean_null};
use crate::{
    Chunk,
    cells::Rows,
    chunk::{Layout, Origin},
    csv, folders, json, parquet,
};

const MAX_COLUMNS: usize = 10_000;

/// The columns of these chunks, in the order first seen.
pub fn infer(chunks: &[Chunk]) -> Result<Vec<Column>> {
    let (mut seen, mut first) = (Seen::default(), None);
    for chunk in chunks {
        let origin = Origin::of(chunk)?;
        let spelling = Spelling::of(origin.notation())?;
        first.get_or_insert_with(|| origin.name.clone());
        match &origin.layout {
            Layout::Csv(header) => seen.csv(&chunk.data, header, &spelling, &origin.name)?,
            Layout::JsonLines | Layout::JsonValues => {
                json::each_member(&chunk.data, &origin, |key, value| {
                    seen.column(key).add_json(value, &spelling)
                })?;
            }
            Layout::RowGroup { .. } | Layout::Batch => {
                for (name, ty) in parquet::columns(chunk, &origin)? {
                    seen.column(&name).add_type(ty);
                }
            }
        }
    }
    seen.warn(&first.unwrap_or_default());
    seen.into_columns()
}

/// The same for JSON records. Those that cannot be read are passed over.
pub fn infer_records<'a>(records: impl Iterator<Item = &'a [u8]>) -> Result<Vec<Column>> {
    let (mut seen, spelling) = (Seen::default(), Spelling::default());
    for record in records {
        _ = json::read(record, &mut |key, value| seen.column(key).add_json(value, &spelling));
    }
    seen.warn("the first messages");
    seen.into_columns()
}

/// The same for the `key=value` folders of these files.
pub fn infer_folders<'a>(files: impl Iterator<Item = &'a str>) -> Result<Vec<Column>> {
    let mut seen = Seen::default();
    for (key, value) in files.flat_map(folders::of) {
        seen.column(&key).add_type(values::text_type(value.unwrap_or_default().as_bytes()));
    }
    seen.into_columns()
}

#[derive(Default)]
struct Seen {
    columns: Vec<(String, Tally)>,
    places: HashMap<String, usize>,
}

impl Seen {
    fn into_columns(self) -> Result<Vec<Column>> {
        if self.columns.len() > MAX_COLUMNS {
            return Err(Error::exhausted(format!("the rows have more than {MAX_COLUMNS} keys")));
        }
        Ok(self.columns.into_iter().map(|(name, tally)| Column::new(name, tally.ty())).collect())
    }

    fn warn(&self, input: &str) {
        for (name, tally) in self.columns.iter().take(MAX_COLUMNS) {
            tally
                .surprise()
                .inspect(|words| warn_once(&format!("{input}: column `{name}` {words}")));
        }
    }

    fn column(&mut self, name: &str) -> &mut Tally {
        let place = self.places.get(name).copied().unwrap_or_else(|| {
            self.places.insert(name.to_owned(), self.columns.len());
            self.columns.push((name.to_owned(), Tally::default()));
            self.columns.len() - 1
        });
        &mut self.columns[place].1
    }

    fn csv(
        &mut self,
        text: &[u8],
        header: &csv::Header,
        spelling: &Spelling<'_>,
        file: &str,
    ) -> Result<()> {
        let mut index = csv::Index::default();
        let records = index.split(text, header, &mut Rows::default());
        for (column, name) in header.names.iter().enumerate() {
            if header.names[..column].contains(name) {
                return Err(Error::failed(format!("{file}: the header has `{name}` twice")));
            }
            let (cells, tally) = (records.cells(column, false), self.column(name));
            let values = cells.spans.iter().filter_map(|span| cells.get(*span));
            values.for_each(|value| tally.add_field(value, spelling));
        }
        Ok(())
    }
}
