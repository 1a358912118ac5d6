//! Parquet. A chunk is one row group, as it is stored, with a footer of its own. A row group too
//! large to pass on whole is decoded by the reader, a batch at a time.
//!
//! The library misreads some types. So `footer` has it read those as plain bytes, and notes what they
//! are, for `values` to convert.

mod decode;
mod footer;
mod input;
mod schema;
mod values;
mod write;

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow::array::RecordBatch;
use bytes::Bytes;
use noetl_core::{Error, Result};
use noetl_types::ipc;
use parquet::{
    arrow::arrow_reader::{
        ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
        ParquetRecordBatchReaderBuilder as ReaderBuilder,
    },
    errors::ParquetError,
    file::{
        metadata::{ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter},
        reader::ChunkReader,
    },
};

use self::input::Ranges;
pub(crate) use self::{
    decode::{columns, decode},
    footer::Annotations,
    write::ParquetWriter,
};
use crate::{Input, Place, chunk::Layout};

/// In a footer's metadata: by column, the SQL types that Parquet's own do not tell.
const SQL_TYPES_KEY: &str = "noetl.types";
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
    pub annotations: Annotations,
    /// The rest of a large row group.
    batches: Option<ParquetRecordBatchReader>,
    described: bool,
    /// The most that is decoded at once.
    max_bytes: u64,
}

impl RowGroups {
    pub(crate) fn open(input: Arc<dyn Input>, max_bytes: u64) -> Result<Self> {
        let load = || {
            let stored = ParquetMetaDataReader::new().parse_and_finish(&Ranges(input.clone()))?;
            let (footer, annotations) = footer::adapt(&stored)?;
            Ok((ArrowReaderMetadata::try_new(Arc::new(footer), options())?, annotations))
        };
        let (metadata, annotations) = guarded(|| load().map_err(unreadable))?;
        Ok(Self { metadata, annotations, input, batches: None, described: false, max_bytes })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.metadata.schema().fields().iter().map(|field| field.name().as_str())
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
