//! The chunks that queries and captures cut, and their decoder.
//!
//! A row is an operation byte followed by the body of PostgreSQL's `DataRow`: a count, then each
//! value's length and text. A length of -1 is NULL, and -2 a value that an update left unchanged.

use std::{mem, sync::Arc};

use arrow::{
    array::{ArrayRef, BinaryBuilder, BooleanArray, Int16Array, Int64Array},
    compute::filter,
};
use bytes::{Buf, BufMut, Bytes};
use noetl_connect::{Chunk, DecodeOptions, Decoded, Decoder, Operation};
use noetl_core::{Error, Result};
use noetl_pb::Column;
use noetl_types::{ColumnBuilder, Type};
use serde::{Deserialize, Serialize};

use crate::cannot_follow;

/// Chunks are recorded for replay, so they are a stored format.
const CHUNK_VERSION: u32 = 1;
pub(crate) const CHUNK_BYTES: usize = 1 << 20;
const NULL: i32 = -1;
const UNCHANGED: i32 = -2;
const QUOTED_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    columns: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    padded: Vec<String>,
    rows: usize,
}

/// Gathers rows into chunks.
#[derive(Default)]
pub struct Cutter {
    pub columns: Vec<String>,
    /// Those of them whose values are filled up with spaces.
    pub padded: Vec<String>,
    data: Vec<u8>,
    rows: usize,
    position: i64,
}

impl Cutter {
    pub fn new(columns: Vec<String>) -> Self {
        Self { columns, ..Self::default() }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.data.len()
    }

    pub fn push_data_row(&mut self, body: &[u8]) {
        self.data.push(Operation::Upsert as u8);
        self.data.extend_from_slice(body);
        self.rows += 1;
    }

    pub fn push(&mut self, operation: Operation, cells: &[Cell]) {
        self.data.push(operation as u8);
        self.data.put_u16(cells.len() as u16);
        for cell in cells {
            match cell {
                Cell::Null => self.data.put_i32(NULL),
                Cell::Unchanged => self.data.put_i32(UNCHANGED),
                Cell::Text(text) => {
                    self.data.put_i32(text.len() as i32);
                    self.data.put_slice(text);
                }
            }
        }
        self.rows += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn is_full(&self) -> bool {
        self.data.len() >= CHUNK_BYTES
    }

    pub fn cut(&mut self) -> Result<Chunk> {
        let header = Header {
            version: CHUNK_VERSION,
            columns: self.columns.clone(),
            padded: self.padded.clone(),
            rows: mem::take(&mut self.rows),
        };
        let context = Bytes::from(serde_json::to_vec(&header).map_err(Error::internal)?);
        let position = self.position;
        self.position += header.rows as i64;
        Ok(Chunk { data: mem::take(&mut self.data).into(), context, position })
    }
}

pub struct RowDecoder {
    wanted: Vec<(String, Type)>,
    options: DecodeOptions,
    captured: bool,
}

impl RowDecoder {
    pub fn new(columns: &[Column], options: DecodeOptions, captured: bool) -> Result<Self> {
        let names = columns.iter().map(|column| column.name.clone());
        let wanted = names.zip(noetl_types::types(columns)?).collect();
        Ok(Self { wanted, options, captured })
    }

    /// Where a wanted column lies in the rows: by its exact name, or else in any case.
    fn place(&self, name: &str, header: &Header) -> Result<Option<usize>> {
        let matching = |same: fn(&str, &str) -> bool| -> Vec<usize> {
            (0..header.columns.len()).filter(|at| same(&header.columns[*at], name)).collect()
        };
        let exact = matching(|a, b| a == b);
        let found = if exact.is_empty() { matching(str::eq_ignore_ascii_case) } else { exact };
        match found[..] {
            [at] => Ok(Some(at)),
            [] if self.captured => {
                Err(cannot_follow(format!("column `{name}` is not in the captured table")))
            }
            [] if self.options.optional.iter().any(|optional| optional == name) => Ok(None),
            [] => Err(Error::failed(format!(
                "the query returns no column `{name}`; it returns `{}`",
                header.columns.join("`, `")
            ))),
            _ => Err(Error::failed(format!("the query returns more than one column `{name}`"))),
        }
    }
}

/// Reads one row, and returns its operation. `None` if the data ends first.
fn read_row<'a>(data: &mut &'a [u8], cells: &mut Vec<Cell<'a>>) -> Option<u8> {
    let operation = data.try_get_u8().ok()?;
    cells.clear();
    for _ in 0..data.try_get_u16().ok()? {
        cells.push(match data.try_get_i32().ok()? {
            UNCHANGED => Cell::Unchanged,
            ..0 => Cell::Null,
            length => Cell::Text(data.split_off(..length as usize)?),
        });
    }
    Some(operation)
}

fn damaged() -> Error {
    Error::corrupt("a recorded read is damaged, or of an unknown version")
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
    format!("({})", cells.iter().map(text).collect::<Vec<_>>().join(", "))
}

impl Decoder for RowDecoder {
    fn decode(&mut self, chunk: &Chunk) -> Result<Decoded> {
        let header = serde_json::from_slice::<Header>(&chunk.context).ok();
        let header = header.filter(|header| header.version == CHUNK_VERSION).ok_or_else(damaged)?;
        let places = self.wanted.iter().map(|wanted| self.place(&wanted.0, &header));
        let places = places.collect::<Result<Vec<_>>>()?;
        let is_padded = |place: &Option<usize>| {
            self.options.trims_padding
                && place.is_some_and(|at| header.padded.contains(&header.columns[at]))
        };
        let trims: Vec<_> = places.iter().map(is_padded).collect();
        let mut builders: Vec<_> =
            self.wanted.iter().map(|w| ColumnBuilder::new(&w.1, header.rows)).collect();
        let (mut operations, mut all_unchanged) = (Vec::new(), BinaryBuilder::new());
        let (mut kept, mut rejected) = (vec![true; header.rows], Vec::new());
        let (mut data, mut cells) = (&chunk.data[..], Vec::new());
        let mut unchanged = vec![0_u8; places.len().div_ceil(8)];
        for (row, kept) in kept.iter_mut().enumerate() {
            operations.push(i16::from(read_row(&mut data, &mut cells).ok_or_else(damaged)?));
            for (column, (builder, place)) in builders.iter_mut().zip(&places).enumerate() {
                let cell = place.and_then(|place| cells.get(place)).unwrap_or(&Cell::Null);
                let Cell::Text(text) = cell else {
                    unchanged[column / 8] |= u8::from(*cell == Cell::Unchanged) << (column % 8);
                    builder.push_null();
                    continue;
                };
                let text = str::from_utf8(text).map_err(|_| Error::failed("the text is not UTF-8"));
                let text =
                    text.map(|text| if trims[column] { text.trim_end_matches(' ') } else { text });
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
