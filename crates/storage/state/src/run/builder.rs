//! Turns entries, given in order of table and key, into the bytes of runs.

use std::{mem::take, ops::Range};

use bytes::Bytes;
use noetl_cache::Pool;
use noetl_core::{Epoch, TableId};
use noetl_pb::{Run, RunTable};
use prost::Message;

use super::{
    BuiltRun, MAGIC, ROWS_VERSION, RowDecoder, VERSION, block,
    columns::ColumnCopier,
    filter,
    frame::{self, Compressor},
    index::{BOUND_BYTES, BlockHandle, Directory, RunIndex, Section, TableSketches},
};
use crate::Entry;

pub(crate) const BLOCK_BYTES: usize = 16 << 10;
const SECTION_BLOCKS: usize = 64;

pub(crate) struct RunBuilder {
    compressor: Compressor,
    run_bytes: u64,
    run: Run,
    index: RunIndex,
    pieces: Vec<Bytes>,
    frames: Vec<(Pool, u64, Bytes)>,
    table: RunTable,
    uncached: bool,
    copier: Option<ColumnCopier>,
    row_ends: Vec<u32>,
    section: Vec<u8>,
    handles: Vec<BlockHandle>,
    hashes: Vec<u64>,
    /// Where the open block starts in `section`.
    block_offset: usize,
    block_start: Bytes,
    last_key: Range<usize>,
    /// The last key of the table's previous block in this run.
    previous_key: Vec<u8>,
    finished: Vec<BuiltRun>,
}

impl RunBuilder {
    pub(crate) fn new(lease: u64, level: u32, max_epoch: Epoch, run_bytes: u64) -> Self {
        Self {
            run_bytes,
            compressor: Compressor::for_level(level),
            run: Run { lease, level, max_epoch, ..Run::default() },
            index: RunIndex::default(),
            pieces: Vec::new(),
            frames: Vec::new(),
            table: RunTable::default(),
            uncached: false,
            copier: None,
            row_ends: Vec::new(),
            section: Vec::new(),
            handles: Vec::new(),
            hashes: Vec::new(),
            block_offset: 0,
            block_start: Bytes::new(),
            last_key: 0..0,
            previous_key: Vec::new(),
            finished: Vec::new(),
        }
    }

    pub(crate) fn start_table(&mut self, table: TableId, uncached: bool) {
        self.end_table();
        self.table.table = table;
        self.uncached = uncached;
        self.copier = None;
        self.compressor.reset();
    }

    /// Copies the rows of the table that was just started by column too. It must get no tombstone.
    pub(crate) fn copy_columns(&mut self, decoder: RowDecoder) {
        self.copier = Some(ColumnCopier::new(decoder));
    }

    #[inline]
    pub(crate) fn add(&mut self, (key, value): Entry<'_>) {
        if self.section.len() == self.block_offset {
            self.block_start = self.separator(key);
        }
        block::put_entry((key, value), &mut self.section);
        if let Some(copier) = &mut self.copier {
            copier.add(key, value.unwrap_or_default());
        }
        self.hashes.push(filter::key_hash(key));
        self.table.tombstones += u64::from(value.is_none());
        let key_end = self.section.len() - value.map_or(0, <[u8]>::len);
        self.last_key = key_end - key.len()..key_end;
        if self.section.len() - self.block_offset >= BLOCK_BYTES {
            self.end_full_block();
        }
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// The runs that are complete so far.
    pub(crate) fn take_finished(&mut self) -> Vec<BuiltRun> {
        take(&mut self.finished)
    }

    pub(crate) fn finish(mut self) -> Vec<BuiltRun> {
        self.end_run();
        self.finished
    }

    /// A short prefix of a block's first key that is above all keys before it.
    #[cold]
    fn separator(&self, key: &[u8]) -> Bytes {
        let shared = key.iter().zip(&self.previous_key).take_while(|(a, b)| a == b).count();
        Bytes::copy_from_slice(&key[..key.len().min(BOUND_BYTES.max(shared + 1))])
    }

    #[cold]
    fn end_full_block(&mut self) {
        if self.handles.is_empty() {
            self.section.reserve(SECTION_BLOCKS * (BLOCK_BYTES + BLOCK_BYTES / 8));
        }
        self.end_block();
        if self.handles.len() == SECTION_BLOCKS
            || self.section.len() > 2 * SECTION_BLOCKS * BLOCK_BYTES
        {
            self.end_section();
            if self.run.bytes >= self.run_bytes {
                self.end_run();
            }
        }
    }

    fn end_block(&mut self) {
        let start = self.block_offset;
        if self.section.len() == start {
            return;
        }
        self.section[self.last_key.clone()].clone_into(&mut self.previous_key);
        self.compressor.close(&mut self.section, start);
        self.block_offset = self.section.len();
        self.row_ends.push(self.hashes.len() as u32);
        self.handles.push(BlockHandle {
            start: take(&mut self.block_start),
            offset: self.run.bytes + start as u64,
            bytes: (self.section.len() - start) as u64,
        });
    }

    fn end_section(&mut self) {
        self.end_block();
        let Some(first) = self.handles.first() else { return };
        let start = first.start.clone();
        let filter = filter::build(&self.hashes).into();
        let rows_bytes = take(&mut self.block_offset);
        // Rows that cannot be decoded are kept as they are, and whoever reads them is told.
        let chunks = self.copier.as_mut().and_then(|copier| {
            copier.end_section(&mut self.compressor, &mut self.section, self.run.bytes).ok()
        });
        let row_ends = Some(take(&mut self.row_ends)).filter(|_| chunks.is_some());
        let directory = Directory {
            blocks: take(&mut self.handles),
            filter,
            chunks: chunks.unwrap_or_default(),
            row_ends: row_ends.unwrap_or_default(),
        };
        let data_bytes = self.section.len();
        frame::put_raw(&directory.encode_to_vec(), &mut self.section);
        self.section.shrink_to_fit();

        let (piece, offset) = (Bytes::from(take(&mut self.section)), self.run.bytes);
        let directory_offset = offset + data_bytes as u64;
        self.frames.push((Pool::Meta, directory_offset, piece.slice(data_bytes..)));
        for extent in directory.data_extents().filter(|_| !self.uncached) {
            let frame = (extent.start - offset) as usize..(extent.end - offset) as usize;
            self.frames.push((Pool::Data, extent.start, piece.slice(frame)));
        }
        let last = &self.previous_key[..self.previous_key.len().min(BOUND_BYTES)];
        self.index.sections.push(Section {
            table: self.table.table,
            start,
            last: Bytes::copy_from_slice(last),
            directory_offset,
            directory_bytes: (piece.len() - data_bytes) as u64,
            uncached: self.uncached,
        });
        self.table.entries += self.hashes.len() as u64;
        self.table.bytes += (piece.len() - (data_bytes - rows_bytes)) as u64;
        self.table.column_bytes += (data_bytes - rows_bytes) as u64;
        self.run.bytes += piece.len() as u64;
        self.hashes.clear();
        self.pieces.push(piece);
    }

    fn end_table(&mut self) {
        self.end_section();
        self.previous_key.clear();
        if self.table.entries > 0 {
            if let Some(copier) = &mut self.copier {
                let (table, columns) = (self.table.table, take(&mut copier.sketches));
                self.index.sketches.push(TableSketches { table, columns });
                self.table.by_column = true;
            }
            self.run.tables.push(self.table);
        }
        self.table = RunTable { table: self.table.table, ..RunTable::default() };
    }

    fn end_run(&mut self) {
        self.end_table();
        if self.pieces.is_empty() {
            return;
        }
        let version = if self.index.sketches.is_empty() { ROWS_VERSION } else { VERSION };
        let mut tail = Vec::new();
        frame::put_raw(&take(&mut self.index).encode_to_vec(), &mut tail);
        tail.extend(version.to_le_bytes().into_iter().chain(MAGIC));
        let (tail, index_offset) = (Bytes::from(tail), take(&mut self.run.bytes));
        let run = Run {
            // Random, since a counter would not be unique: workers share a lease, and a disk cache
            // may outlive its cluster.
            sequence: rand::random::<u64>() >> 1,
            bytes: index_offset + tail.len() as u64,
            index_offset,
            tables: take(&mut self.run.tables),
            inline: Bytes::new(),
            ..self.run
        };
        self.frames.push((Pool::Meta, index_offset, tail.clone()));
        self.pieces.push(tail);
        let (pieces, frames) = (take(&mut self.pieces), take(&mut self.frames));
        self.finished.push(BuiltRun { run, pieces, frames });
    }
}
