//! The chunks that both sources cut, and their decoder.
//!
//! A row is an operation byte followed by the body of the protocol's `DataRow`: a count, then each
//! value's length and text. A length of -1 is NULL, and -2 a value that an update left unchanged.

use std::{mem, sync::Arc};

use arrow::{
    array::{ArrayRef, BinaryBuilder, BooleanArray, Int16Array, Int64Array},
    compute::filter,
};
use bytes::{BufMut, Bytes};
use noetl_connect::{Chunk, DecodeOptions, Decoded, Decoder};
use noetl_core::{Error, Result};
use noetl_proto::Column;
use noetl_types::{ColumnBuilder, Type};
use serde::{Deserialize, Serialize};

use crate::{
    capture::cannot_follow,
    wire::{Field, Reader, write_field},
};

/// Chunks are recorded for replay, so they are a stored format.
const CHUNK_VERSION: u32 = 1;
const CHUNK_BYTES: usize = 1 << 20;
const UNCHANGED: i32 = -2;
const QUOTED_BYTES: usize = 200;

/// The operations of a table's CDC feed.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Upsert = 0,
    Delete = 1,
    Truncate = 2,
    /// Deletes a row that the next one replaces, perhaps under another key.
    Move = 3,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    columns: Vec<String>,
    /// Columns that were added or given another type after a capture began.
    altered: Vec<String>,
    rows: usize,
}

/// Gathers rows into chunks.
#[derive(Default)]
pub(crate) struct Cutter {
    pub(crate) fields: Vec<Field>,
    pub(crate) altered: Vec<String>,
    data: Vec<u8>,
    rows: usize,
    position: i64,
}

impl Cutter {
    pub(crate) fn push_data_row(&mut self, body: &[u8]) {
        self.data.push(Operation::Upsert as u8);
        self.data.extend_from_slice(body);
        self.rows += 1;
    }

    pub(crate) fn push(&mut self, operation: Operation, cells: &[Cell]) {
        self.data.push(operation as u8);
        self.data.put_u16(cells.len() as u16);
        for cell in cells {
            match cell {
                Cell::Null => write_field(None, &mut self.data),
                Cell::Unchanged => self.data.put_i32(UNCHANGED),
                Cell::Text(text) => write_field(Some(text), &mut self.data),
            }
        }
        self.rows += 1;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub(crate) fn is_full(&self) -> bool {
        self.data.len() >= CHUNK_BYTES
    }

    pub(crate) fn cut(&mut self) -> Result<Chunk> {
        let header = Header {
            version: CHUNK_VERSION,
            columns: self.fields.iter().map(|field| field.name.clone()).collect(),
            altered: self.altered.clone(),
            rows: mem::take(&mut self.rows),
        };
        let context = Bytes::from(serde_json::to_vec(&header).map_err(Error::internal)?);
        let position = self.position;
        self.position += header.rows as i64;
        Ok(Chunk { data: mem::take(&mut self.data).into(), context, position })
    }
}

pub(crate) struct RowDecoder {
    wanted: Vec<(String, Type)>,
    optional: Vec<String>,
    captured: bool,
}

impl RowDecoder {
    pub(crate) fn new(columns: &[Column], options: DecodeOptions, captured: bool) -> Result<Self> {
        let names = columns.iter().map(|column| column.name.clone());
        let wanted = names.zip(noetl_types::types(columns)?).collect();
        Ok(Self { wanted, optional: options.optional, captured })
    }

    /// Where a wanted column lies in the rows: by its exact name, or else in any case.
    fn place(&self, name: &str, header: &Header) -> Result<Option<usize>> {
        let matching = |same: fn(&str, &str) -> bool| -> Vec<usize> {
            (0..header.columns.len()).filter(|at| same(&header.columns[*at], name)).collect()
        };
        let exact = matching(|a, b| a == b);
        let found = if exact.is_empty() { matching(str::eq_ignore_ascii_case) } else { exact };
        let stop = |change| cannot_follow(format!("column `{name}` {change}"));
        match found[..] {
            [at] if header.altered.contains(&header.columns[at]) => {
                Err(stop("was added to the captured table, or given another type"))
            }
            [at] => Ok(Some(at)),
            [] if self.captured => {
                Err(stop("is not in the captured table, or was dropped or renamed"))
            }
            [] if self.optional.iter().any(|optional| optional == name) => Ok(None),
            [] => Err(Error::failed(format!(
                "the query returns no column `{name}`; it returns `{}`",
                header.columns.join("`, `")
            ))),
            _ => Err(Error::failed(format!("the query returns more than one column `{name}`"))),
        }
    }
}

fn read_cells<'a>(data: &mut Reader<'a>, cells: &mut Vec<Cell<'a>>) -> Result<()> {
    cells.clear();
    for _ in 0..data.u16()? {
        cells.push(match data.i32()? {
            UNCHANGED => Cell::Unchanged,
            ..0 => Cell::Null,
            length => Cell::Text(data.bytes(length as usize)?),
        });
    }
    Ok(())
}

/// With each value cut to `most_bytes`.
fn row_text(cells: &[Cell], most_bytes: usize) -> String {
    let text = |cell: &Cell| match cell {
        Cell::Null => "NULL".to_owned(),
        Cell::Unchanged => "…".to_owned(),
        Cell::Text(text) => {
            String::from_utf8_lossy(&text[..text.len().min(most_bytes)]).into_owned()
        }
    };
    format!("({})", crate::names::list(cells.iter().map(text)))
}

impl Decoder for RowDecoder {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded> {
        let header = serde_json::from_slice::<Header>(&chunk.context).ok();
        let header = header.filter(|header| header.version == CHUNK_VERSION).ok_or_else(|| {
            Error::corrupt("a recorded read is damaged, or of an unknown version")
        })?;
        let places = self.wanted.iter().map(|wanted| self.place(&wanted.0, &header));
        let places = places.collect::<Result<Vec<_>>>()?;
        let mut builders: Vec<_> =
            self.wanted.iter().map(|w| ColumnBuilder::new(&w.1, header.rows)).collect();
        let (mut operations, mut all_unchanged) = (Vec::new(), BinaryBuilder::new());
        let (mut kept, mut rejected) = (vec![true; header.rows], Vec::new());
        let (mut data, mut cells) = (Reader(&chunk.data), Vec::new());
        let mut unchanged = vec![0_u8; places.len().div_ceil(8)];
        for (row, kept) in kept.iter_mut().enumerate() {
            operations.push(i16::from(data.u8()?));
            read_cells(&mut data, &mut cells)?;
            for (column, (builder, place)) in builders.iter_mut().zip(&places).enumerate() {
                let cell = place.and_then(|place| cells.get(place)).unwrap_or(&Cell::Null);
                let Cell::Text(text) = cell else {
                    unchanged[column / 8] |= u8::from(*cell == Cell::Unchanged) << (column % 8);
                    builder.push_null();
                    continue;
                };
                let text = str::from_utf8(text).map_err(|_| Error::failed("the text is not UTF-8"));
                if let Err(error) = text.and_then(|text| builder.push_text(text)) {
                    builder.push_null();
                    if mem::take(kept) {
                        let (name, whole) = (&self.wanted[column].0, row_text(&cells, usize::MAX));
                        let which = match self.captured {
                            true => row_text(&cells, QUOTED_BYTES),
                            false => (chunk.position + row as i64 + 1).to_string(),
                        };
                        rejected
                            .push((error.context(format!("row {which}, column `{name}`")), whole));
                    }
                }
            }
            // The row after a refused one must not take the values that were kept for that one.
            if let [.., before, _] = &mut operations[..]
                && !*kept
                && *before == Operation::Move as i16
            {
                *before = Operation::Delete as i16;
            }
            if self.captured {
                all_unchanged
                    .append_option(unchanged.iter().any(|bits| *bits != 0).then_some(&unchanged));
                unchanged.fill(0);
            }
        }
        let mut columns: Vec<ArrayRef> = builders.iter_mut().map(ColumnBuilder::finish).collect();
        if self.captured {
            columns.push(Arc::new(all_unchanged.finish()));
            columns.push(Arc::new(Int16Array::from(operations)));
        }
        let positions = (chunk.position..).zip(&kept).filter(|(_, kept)| **kept).map(|(at, _)| at);
        let positions = Int64Array::from_iter_values(positions);
        if !rejected.is_empty() {
            let kept = BooleanArray::from(kept);
            columns =
                columns.iter().map(|column| filter(column, &kept)).collect::<Result<_, _>>()?;
        }
        Ok(Decoded { columns, rows: positions.len(), positions, rejected })
    }
}
