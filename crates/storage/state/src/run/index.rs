//! The two levels of a run's index, stored as protobuf messages.

use std::ops::Range;

use bytes::Bytes;
use noetl_core::{Error, Result, TableId};
use prost::Message;

use super::{MAGIC, ROWS_VERSION, Sketch, VERSION, filter, frame};

/// The keys that bound a section are cut to this length, so that large keys leave the index small.
pub(super) const BOUND_BYTES: usize = 64;

#[derive(Message)]
pub(crate) struct RunIndex {
    /// By table, then by key.
    #[prost(message, repeated, tag = "1")]
    pub(crate) sections: Vec<Section>,
    /// For the tables that are copied by column.
    #[prost(message, repeated, tag = "2")]
    pub(crate) sketches: Vec<TableSketches>,
}

#[derive(Message)]
pub(crate) struct TableSketches {
    #[prost(uint64, tag = "1")]
    pub(crate) table: TableId,
    #[prost(message, repeated, tag = "2")]
    pub(crate) columns: Vec<Sketch>,
}

#[derive(Message)]
pub(crate) struct Section {
    #[prost(uint64, tag = "1")]
    pub(crate) table: TableId,
    /// A lower bound of this section's keys, above every key of the table's earlier sections.
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) start: Bytes,
    /// The first [`BOUND_BYTES`] of the last key.
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) last: Bytes,
    #[prost(uint64, tag = "4")]
    pub(crate) directory_offset: u64,
    #[prost(uint64, tag = "5")]
    pub(crate) directory_bytes: u64,
    /// Whether the section's blocks stay out of the disk cache.
    #[prost(bool, tag = "6")]
    pub(crate) uncached: bool,
}

/// A section's own index: where its blocks are, and a Bloom filter of its keys.
#[derive(Message)]
pub(crate) struct Directory {
    /// In key order. They are adjacent in the run.
    #[prost(message, repeated, tag = "1")]
    pub(crate) blocks: Vec<BlockHandle>,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) filter: Bytes,
    /// By column. Empty unless the table is copied by column, and then there is no tombstone.
    #[prost(message, repeated, tag = "3")]
    pub(crate) chunks: Vec<ChunkHandle>,
    /// If there are chunks: how many rows the section has up to the end of each block.
    #[prost(uint32, repeated, tag = "4")]
    pub(crate) row_ends: Vec<u32>,
}

#[derive(Message)]
pub(crate) struct ChunkHandle {
    #[prost(uint64, tag = "1")]
    pub(crate) offset: u64,
    /// 0 for a column that was not copied.
    #[prost(uint64, tag = "2")]
    pub(crate) bytes: u64,
    /// The range of its values other than NULL, where they are stored as integers.
    #[prost(sint64, optional, tag = "3")]
    pub(crate) least: Option<i64>,
    #[prost(sint64, optional, tag = "4")]
    pub(crate) greatest: Option<i64>,
}

#[derive(Message)]
pub(crate) struct BlockHandle {
    /// A lower bound of this block's keys, above every key of earlier blocks.
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) start: Bytes,
    #[prost(uint64, tag = "2")]
    pub(crate) offset: u64,
    #[prost(uint64, tag = "3")]
    pub(crate) bytes: u64,
}

impl RunIndex {
    /// Parses a run's tail: the index frame, the format version and the magic bytes.
    pub(super) fn parse(tail: &[u8]) -> Result<Self> {
        let (frame, version) = tail
            .strip_suffix(&MAGIC)
            .and_then(|rest| rest.split_last_chunk())
            .ok_or_else(|| Error::corrupt("it does not end as a run does"))?;
        match u32::from_le_bytes(*version) {
            ROWS_VERSION..=VERSION => Self::decode(frame::open(frame)?).map_err(Error::corrupt),
            other => Err(Error::corrupt(format!(
                "it has format version {other}, and this NoETL reads up to version {VERSION}"
            ))),
        }
    }

    /// The sections that may have keys in a range.
    pub(crate) fn overlapping(
        &self,
        table: TableId,
        from: &[u8],
        below: Option<&[u8]>,
    ) -> Range<usize> {
        let sections = &self.sections;
        let first = sections.partition_point(|s| (s.table, &s.start[..]) <= (table, from));
        let reaches = |index: &usize| sections[*index].reaches(table, from);
        let first = first.checked_sub(1).filter(reaches).unwrap_or(first);
        let starts_below = |s: &Section| below.is_none_or(|below| &s.start[..] < below);
        first..first + sections[first..].partition_point(|s| s.table == table && starts_below(s))
    }

    /// The one section that may have a key.
    #[inline]
    pub(crate) fn section_of(&self, table: TableId, key: &[u8]) -> Option<usize> {
        let after = self.sections.partition_point(|s| (s.table, &s.start[..]) <= (table, key));
        after.checked_sub(1).filter(|index| self.sections[*index].reaches(table, key))
    }
}

impl Section {
    pub(super) fn directory(&self) -> Range<u64> {
        self.directory_offset..self.directory_offset + self.directory_bytes
    }

    fn reaches(&self, table: TableId, key: &[u8]) -> bool {
        self.table == table && key[..key.len().min(BOUND_BYTES)] <= self.last[..]
    }
}

impl Directory {
    pub(super) fn parse(frame: &[u8]) -> Result<Self> {
        Self::decode(frame::open(frame)?).map_err(Error::corrupt)
    }

    #[inline]
    pub(crate) fn may_contain(&self, key_hash: u64) -> bool {
        filter::may_contain(&self.filter, key_hash)
    }

    /// Where the blocks and the chunks are, in ascending order.
    pub(super) fn data_extents(&self) -> impl Iterator<Item = Range<u64>> {
        let chunks = self.chunks.iter().filter_map(ChunkHandle::extent);
        self.blocks.iter().map(BlockHandle::extent).chain(chunks)
    }

    /// How many rows precede a block, in a section that has chunks.
    pub(crate) fn rows_before(&self, block: usize) -> usize {
        block.checked_sub(1).and_then(|last| self.row_ends.get(last)).map_or(0, |end| *end as usize)
    }

    /// The one block that may have a key.
    pub(crate) fn block_of(&self, key: &[u8]) -> usize {
        self.blocks.partition_point(|block| &block.start[..] <= key).saturating_sub(1)
    }

    /// The blocks that may have keys in a range.
    pub(crate) fn overlapping(&self, from: &[u8], below: Option<&[u8]>) -> Range<usize> {
        let starts_below = |block: &BlockHandle| below.is_none_or(|below| &block.start[..] < below);
        self.block_of(from)..self.blocks.partition_point(starts_below)
    }
}

impl BlockHandle {
    pub(super) fn extent(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes
    }
}

impl ChunkHandle {
    /// `None` for a column that was not copied.
    pub(crate) fn extent(&self) -> Option<Range<u64>> {
        (self.bytes > 0).then_some(self.offset..self.offset + self.bytes)
    }
}
