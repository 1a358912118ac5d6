//! Parquet. A chunk is one row group, as it is stored, with a footer of its own. A row group too
//! large to pass on whole is decoded by the reader, a batch at a time.

use std::{
    io::{self, BufReader, Read},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow::{
    array::{Array, ArrayRef, RecordBatch, RecordBatchReader, new_null_array},
    compute::{concat, concat_batches},
    util::display::array_value_to_string,
};
use bytes::Bytes;
use noetl_core::{Context, Error, Result};
use noetl_proto::Column;
use noetl_types::{Type, cast, ipc};
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{
            ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
            ParquetRecordBatchReaderBuilder as ReaderBuilder,
        },
    },
    errors::ParquetError,
    file::{
        metadata::{ParquetMetaData, ParquetMetaDataWriter},
        reader::{ChunkReader, Length},
    },
};

use crate::{
    Chunk, Decoded, Input, Place,
    chunk::{Layout, Origin},
    decode::{Wanted, without},
};

const MAX_GROUP_ROWS: u64 = 1 << 20;
/// What a row is taken to need at least, since a dictionary hides its size.
const LEAST_ROW_BYTES: u64 = 128;
const BATCH_ROWS: usize = 8192;

/// Arrow types that a writer noted are ignored, since here an Arrow type stands for a SQL type.
fn options() -> ArrowReaderOptions {
    ArrowReaderOptions::new().with_skip_arrow_metadata(true)
}

fn unreadable(error: ParquetError) -> Error {
    match error {
        ParquetError::External(inner) if inner.is::<Error>() => io::Error::other(inner).into(),
        other => Error::failed(format!("it is not readable Parquet: {other}")),
    }
}

/// The library panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(Error::failed("the Parquet is damaged")))
}

pub(crate) struct RowGroups {
    input: Arc<dyn Input>,
    metadata: ArrowReaderMetadata,
    /// The rest of a large row group.
    batches: Option<ParquetRecordBatchReader>,
    described: bool,
    /// The most that is decoded at once.
    max_bytes: u64,
}

impl RowGroups {
    pub(crate) fn open(input: Arc<dyn Input>, max_bytes: u64) -> Result<Self> {
        let load =
            || ArrowReaderMetadata::load(&Ranges(input.clone()), options()).map_err(unreadable);
        Ok(Self { metadata: guarded(load)?, input, batches: None, described: false, max_bytes })
    }

    pub(crate) fn next(&mut self, place: &mut Place) -> Result<Option<(Bytes, Layout)>> {
        let Some((data, layout, rows)) = guarded(|| self.read(place.offset))? else {
            return Ok(None);
        };
        place.offset += rows;
        place.lines += rows;
        place.position += rows as i64;
        Ok(Some((data, layout)))
    }

    fn read(&mut self, first_row: u64) -> Result<Option<(Bytes, Layout, u64)>> {
        let described = std::mem::replace(&mut self.described, true);
        if let Some(batch) = self.batches.as_mut().and_then(Iterator::next) {
            let batch = batch?;
            return Ok(Some((ipc::encode(&batch)?, Layout::Batch, batch.num_rows() as u64)));
        }
        let file = self.metadata.metadata().clone();
        let mut skipped = first_row;
        let found = file.row_groups().iter().enumerate().find(|(_, group)| {
            skipped.checked_sub(group.num_rows() as u64).map(|rest| skipped = rest).is_none()
        });
        let Some((index, group)) = found else {
            // A file with no rows still has columns to tell.
            let empty = RecordBatch::new_empty(self.metadata.schema().clone());
            return (first_row == 0 && !described)
                .then(|| Ok((ipc::encode(&empty)?, Layout::Batch, 0)))
                .transpose();
        };
        let ranges = || group.columns().iter().map(|column| column.byte_range());
        let offset = ranges().map(|range| range.0).min().unwrap_or(0);
        let length = ranges().map(|range| range.0 + range.1).max().unwrap_or(0) - offset;
        let rows = group.num_rows() as u64;
        let decoded = (group.total_byte_size() as u64).max(rows.saturating_mul(LEAST_ROW_BYTES));
        // A read that resumes under another memory limit may find itself inside a small group.
        if skipped > 0 || length > self.max_bytes / 4 || decoded > self.max_bytes {
            // Taking it frees the last group's pages before the next one's are read.
            if self.batches.take().is_some() && skipped > 0 {
                return Err(Error::failed("a row group has fewer rows than its footer says"));
            }
            let input = Ranges(self.input.clone());
            let reader = ReaderBuilder::new_with_metadata(input, self.metadata.clone());
            let reader = reader.with_row_groups(vec![index]).with_offset(skipped as usize);
            let batch_rows = (self.max_bytes / 4 / (decoded / rows)).clamp(1, BATCH_ROWS as u64);
            let mut batches =
                reader.with_batch_size(batch_rows as usize).build().map_err(unreadable)?;
            let batch =
                batches.next().ok_or_else(|| Error::failed("a row group has no data"))??;
            self.batches = Some(batches);
            return Ok(Some((ipc::encode(&batch)?, Layout::Batch, batch.num_rows() as u64)));
        }
        let mut data = Vec::from(
            Ranges(self.input.clone()).get_bytes(offset, length as usize).map_err(unreadable)?,
        );
        let footer = ParquetMetaData::new(file.file_metadata().clone(), vec![group.clone()]);
        ParquetMetaDataWriter::new(&mut data, &footer).finish().map_err(unreadable)?;
        Ok(Some((data.into(), Layout::RowGroup { offset }, rows)))
    }
}

pub(crate) fn columns(chunk: &Chunk, origin: &Origin) -> Result<Vec<Column>> {
    let schema = guarded(|| match origin.layout {
        Layout::RowGroup { offset } => Ok(row_group(chunk, offset)?.schema().clone()),
        _ => Ok(ipc::decode(chunk.data.clone())?.schema()),
    });
    noetl_types::columns(schema.context(&origin.name)?.as_ref())
}

fn row_group(chunk: &Chunk, offset: u64) -> Result<ReaderBuilder<Shifted>> {
    let file = Shifted { offset, data: chunk.data.clone() };
    ReaderBuilder::try_new_with_options(file, options()).map_err(unreadable)
}

/// A batch with at least the wanted columns.
fn batch(chunk: &Chunk, origin: &Origin, wanted: &[Wanted]) -> Result<RecordBatch> {
    let Layout::RowGroup { offset } = origin.layout else { return ipc::decode(chunk.data.clone()) };
    let builder = row_group(chunk, offset)?;
    let names: Vec<String> = builder.schema().fields().iter().map(|f| f.name().clone()).collect();
    let places = wanted.iter().filter_map(|column| column.find(&names).transpose());
    let mask = ProjectionMask::roots(builder.parquet_schema(), places.collect::<Result<Vec<_>>>()?);
    let builder = builder.with_projection(mask).with_batch_size(MAX_GROUP_ROWS as usize);
    let reader = builder.build().map_err(unreadable)?;
    let schema = reader.schema();
    let mut batches = reader.collect::<Result<Vec<_>, _>>()?;
    if batches.len() == 1 { Ok(batches.remove(0)) } else { Ok(concat_batches(&schema, &batches)?) }
}

pub(crate) fn decode(chunk: &Chunk, origin: &Origin, wanted: &[Wanted]) -> Result<Decoded> {
    let batch = guarded(|| batch(chunk, origin, wanted))?;
    let names: Vec<String> = batch.schema().fields().iter().map(|f| f.name().clone()).collect();
    let (mut columns, mut faults) = (Vec::new(), Vec::new());
    for column in wanted {
        let Some(place) = column.find(&names)? else {
            columns.push(new_null_array(&column.ty.arrow(), batch.num_rows()));
            continue;
        };
        let (stored, name) = (batch.column(place), &column.name);
        cast(&stored.slice(0, 0), &column.ty).with_context(|| format!("column `{name}`"))?;
        columns.push(cast_what_fits(stored, &column.ty, 0, &mut |row, error| {
            let line = origin.line + row as u64;
            let error = error.context(format!("{}: row {line}, column `{name}`", origin.name));
            faults.push((row, (error, array_value_to_string(stored, row).unwrap_or_default())));
        })?);
    }
    faults.sort_by_key(|fault| fault.0);
    faults.dedup_by_key(|fault| fault.0);
    let (bad_rows, rejected): (Vec<usize>, _) = faults.into_iter().unzip();
    let positions = (chunk.position..chunk.position + batch.num_rows() as i64).collect();
    without(columns, positions, &bad_rows, rejected)
}

/// Halves the array until it finds the values that do not fit, which become NULL.
fn cast_what_fits(
    array: &ArrayRef,
    ty: &Type,
    first_row: usize,
    fault: &mut dyn FnMut(usize, Error),
) -> Result<ArrayRef> {
    match cast(array, ty) {
        Ok(converted) => Ok(converted),
        Err(error) if array.len() <= 1 => {
            fault(first_row, error);
            Ok(new_null_array(&ty.arrow(), array.len()))
        }
        Err(_) => {
            let half = array.len() / 2;
            let low = cast_what_fits(&array.slice(0, half), ty, first_row, fault)?;
            let high = array.slice(half, array.len() - half);
            Ok(concat(&[&low, &cast_what_fits(&high, ty, first_row + half, fault)?])?)
        }
    }
}

/// The end of a file, from `offset` on.
struct Shifted {
    offset: u64,
    data: Bytes,
}

impl Shifted {
    fn place(&self, start: u64) -> Result<u64, ParquetError> {
        start
            .checked_sub(self.offset)
            .ok_or(ParquetError::EOF("a page is outside its row group".into()))
    }
}

impl Length for Shifted {
    fn len(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

impl ChunkReader for Shifted {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.data.get_read(self.place(start)?)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.data.get_bytes(self.place(start)?, length)
    }
}

/// An input, read a range at a time.
struct Ranges(Arc<dyn Input>);

impl Length for Ranges {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for Ranges {
    type T = BufReader<RangeReader>;

    fn get_read(&self, offset: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(RangeReader { input: self.0.clone(), offset }))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("the footer points past the end".into()));
        }
        self.0.read_range(start, length).map_err(|error| ParquetError::External(error.into()))
    }
}

struct RangeReader {
    input: Arc<dyn Input>,
    offset: u64,
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length =
            self.input.size().saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if length > 0 {
            let bytes = self.input.read_range(self.offset, length).map_err(io::Error::other)?;
            (&bytes[..]).read_exact(&mut buffer[..length])?;
            self.offset += length as u64;
        }
        Ok(length)
    }
}
