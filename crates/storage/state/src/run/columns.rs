//! Copies the rows of each section of a relation by column, while a run is built.

use std::sync::Arc;

use arrow::array::ArrayRef;
use noetl_core::Result;

use super::{chunk, frame::Compressor, index::ChunkHandle, sketch::Sketch};
use crate::Entries;

/// Fewer rows than this are read about as quickly from their blocks.
const LEAST_ROWS: usize = 256;
/// A column whose values are larger on average gains little from a copy, which would double it.
const LARGEST_MEAN_BYTES: usize = 256;

/// Turns a table's entries into its columns.
pub type RowDecoder = Arc<dyn Fn(&Entries) -> Result<Vec<ArrayRef>> + Send + Sync>;

pub(super) struct ColumnCopier {
    decoder: RowDecoder,
    /// Of the open section.
    rows: Entries,
    /// By column, for the table's sections in the open run.
    pub(super) sketches: Vec<Sketch>,
}

impl ColumnCopier {
    pub(super) fn new(decoder: RowDecoder) -> Self {
        Self { decoder, rows: Entries::default(), sketches: Vec::new() }
    }

    pub(super) fn add(&mut self, key: &[u8], value: &[u8]) {
        self.rows.keys.push(key);
        self.rows.values.push(value);
    }

    /// Appends the chunks of the rows added so far to `section`, which starts at `offset` in its
    /// run.
    pub(super) fn end_section(
        &mut self,
        compressor: &mut Compressor,
        section: &mut Vec<u8>,
        offset: u64,
    ) -> Result<Vec<ChunkHandle>> {
        let rows = self.rows.keys.len();
        let columns = (self.decoder)(&self.rows);
        self.rows.keys.clear();
        self.rows.values.clear();
        let columns = columns?;
        self.sketches.resize_with(columns.len(), Sketch::default);
        let mut handles = Vec::with_capacity(columns.len());
        for (column, sketch) in columns.iter().zip(&mut self.sketches) {
            let is_narrow = column.to_data().get_slice_memory_size()? <= rows * LARGEST_MEAN_BYTES;
            let mut handle = ChunkHandle::default();
            if is_narrow {
                sketch.add(&noetl_codec::hashes(std::slice::from_ref(column), rows)?);
            }
            if is_narrow && rows >= LEAST_ROWS {
                let ((bytes, range), start) = (chunk::encode(column)?, section.len());
                section.extend_from_slice(&bytes);
                compressor.reset();
                compressor.close(section, start);
                (handle.offset, handle.bytes) =
                    (offset + start as u64, (section.len() - start) as u64);
                (handle.least, handle.greatest) = range.map(|range| range.into_inner()).unzip();
            }
            handles.push(handle);
        }
        compressor.reset();
        Ok(handles)
    }
}
