//! A pool's RocksDB, laid out so that deleting a segment gives its disk space back at once.
//!
//! `segment | 0 | key` holds a value's length and CRC, so that a restart reads no value.
//! `segment | 1 | key | n` holds its nth chunk, which goes to a blob file. A segment is one flush,
//! and so one blob file, and RocksDB deletes a blob file when no key points into it.

use std::path::Path;

use bytes::Bytes;
use crc32fast::Hasher;
use noetl_core::{Error, KB, MB, Result};
use noetl_pb::PoolStats;
use rocksdb::{
    BlockBasedOptions, BottommostLevelCompaction, Cache, CompactOptions, DB, DBCompressionType,
    InfoLogger, LogLevel, Options, ReadOptions, WriteBatch, WriteOptions,
};

use crate::index::{Key, SegmentId};

const LENGTH: u8 = 0;
const VALUE: u8 = 1;
const PREFIX_BYTES: usize = 9;
const LEVELS: usize = 7;
const MIN_BLOB_BYTES: u64 = 256;
/// Values are stored in chunks of this size. RocksDB copies each through its own buffers, and small
/// buffers are reused and stay in the CPU's cache.
const CHUNK_BYTES: usize = 64 * KB as usize;

pub(crate) struct PoolDatabase(DB);

impl PoolDatabase {
    pub(crate) fn open(dir: &Path, capacity_bytes: u64, block_cache_bytes: u64) -> Result<Self> {
        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_enable_blob_files(true);
        options.set_min_blob_size(MIN_BLOB_BYTES);
        options.set_compression_type(DBCompressionType::None);
        // Larger than any segment: the writer decides when to flush.
        options.set_write_buffer_size(256 * MB as usize);
        options.set_max_open_files(128);
        options.set_skip_stats_update_on_db_open(true);
        // Everything below keeps the files that are not data in proportion to the capacity.
        options.set_target_file_size_base((capacity_bytes / 64).clamp(16 * KB, 4 * MB));
        options.set_max_manifest_file_size((capacity_bytes / 64).min(MB) as usize);
        options.set_manifest_preallocation_size(4 * KB as usize);
        options.set_info_logger(InfoLogger::new_callback_logger(LogLevel::Error, |_, line| {
            tracing::trace!("RocksDB: {line}");
        }));
        let mut table = BlockBasedOptions::default();
        table.set_block_cache(&Cache::new_lru_cache(block_cache_bytes as usize));
        options.set_block_based_table_factory(&table);
        std::fs::create_dir_all(dir)?;
        DB::open(&options, dir).map(Self).map_err(failure)
    }

    /// Every entry with its value's length, oldest segment first.
    pub(crate) fn entries(&self) -> Result<Vec<(SegmentId, Key, u64)>> {
        let mut entries = Vec::new();
        let mut segments = self.0.raw_iterator();
        segments.seek_to_first();
        while let Some(first) = segments.key() {
            let segment = SegmentId::from_be_bytes(*first.first_chunk().ok_or_else(damaged)?);
            let mut lengths_only = ReadOptions::default();
            lengths_only.set_iterate_upper_bound(record_key(segment, VALUE, &[]));
            let mut lengths = self.0.raw_iterator_opt(lengths_only);
            lengths.seek(first);
            while let Some((key, header)) = lengths.item() {
                let (length, _) = parse_header(header)?;
                entries.push((
                    segment,
                    key.get(PREFIX_BYTES..).ok_or_else(damaged)?.into(),
                    length,
                ));
                lengths.next();
            }
            lengths.status().map_err(failure)?;
            segments.seek(segment.checked_add(1).ok_or_else(damaged)?.to_be_bytes());
        }
        segments.status().map_err(failure)?;
        Ok(entries)
    }

    /// Checks the value against our own CRC: a portable build of RocksDB computes its CRC without
    /// the CPU's help, which takes longer than all the rest of a read.
    pub(crate) fn get(&self, segment: SegmentId, key: &[u8]) -> Result<Option<Bytes>> {
        let Some((length, crc)) = self.header(segment, key)? else { return Ok(None) };
        let (checked, mut unchecked) = (ReadOptions::default(), ReadOptions::default());
        unchecked.set_verify_checksums(false);
        let (mut value, mut hasher) = (Vec::with_capacity(length as usize), Hasher::new());
        for chunk_key in chunk_keys(segment, key, length) {
            // RocksDB's checksums are off for the read below, and our CRC covers only the value. So
            // first look up an absent key next to it with checksums on, which verifies and caches
            // the SST block.
            self.0.get_pinned_opt([&chunk_key[..], &[0]].concat(), &checked).map_err(failure)?;
            let chunk = self.0.get_pinned_opt(chunk_key, &unchecked).map_err(failure)?;
            let Some(chunk) = chunk else { return Ok(None) };
            hasher.update(&chunk);
            value.extend_from_slice(&chunk);
        }
        if hasher.finalize() != crc || value.len() as u64 != length {
            return Err(Error::corrupt("its checksum is wrong"));
        }
        Ok(Some(value.into()))
    }

    fn header(&self, segment: SegmentId, key: &[u8]) -> Result<Option<(u64, u32)>> {
        let header = self.0.get_pinned(record_key(segment, LENGTH, key)).map_err(failure)?;
        header.map(|header| parse_header(&header)).transpose()
    }

    pub(crate) fn put(&self, segment: SegmentId, key: &[u8], value: &[u8]) -> Result<()> {
        let (length, options) = (value.len() as u64, without_log());
        let header = [&length.to_be_bytes()[..], &crc32fast::hash(value).to_be_bytes()].concat();
        self.0.put_opt(record_key(segment, LENGTH, key), header, &options).map_err(failure)?;
        let mut chunks = chunk_keys(segment, key, length).zip(value.chunks(CHUNK_BYTES));
        chunks.try_for_each(|(key, chunk)| self.0.put_opt(key, chunk, &options)).map_err(failure)
    }

    pub(crate) fn delete(&self, segment: SegmentId, key: &[u8]) -> Result<()> {
        let Some((length, _)) = self.header(segment, key)? else { return Ok(()) };
        let mut batch = WriteBatch::default();
        batch.delete(record_key(segment, LENGTH, key));
        chunk_keys(segment, key, length).for_each(|key| batch.delete(key));
        self.write(batch)
    }

    /// Deletes a segment's records, and with them its blob file.
    pub(crate) fn drop_segment(&self, segment: SegmentId) -> Result<()> {
        let (from, below) = (segment.to_be_bytes(), (segment + 1).to_be_bytes());
        let mut batch = WriteBatch::default();
        batch.delete_range(from, below);
        self.write(batch)?;
        self.flush()?;
        self.0.compact_range(Some(from), Some(below));
        Ok(())
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.0.flush().map_err(failure)
    }

    pub(crate) fn compact(&self) {
        let mut options = CompactOptions::default();
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.0.compact_range_opt::<&[u8], &[u8]>(None, None, &options);
    }

    /// RocksDB's own figures. The other fields are left at zero.
    pub(crate) fn stats(&self) -> PoolStats {
        let property = |name| self.0.property_int_value(name).ok().flatten().unwrap_or(0);
        let mut stats = PoolStats {
            files_at_level: vec![0; LEVELS],
            tombstones: property("rocksdb.num-deletes-active-mem-table"),
            pending_compaction_bytes: property("rocksdb.estimate-pending-compaction-bytes"),
            ..PoolStats::default()
        };
        for file in self.0.live_files().unwrap_or_default() {
            stats.files_at_level[(file.level as usize).min(LEVELS - 1)] += 1;
            stats.tombstones += file.num_deletions;
        }
        stats
    }

    fn write(&self, batch: WriteBatch) -> Result<()> {
        self.0.write_opt(batch, &without_log()).map_err(failure)
    }
}

fn without_log() -> WriteOptions {
    let mut options = WriteOptions::default();
    options.disable_wal(true);
    options
}

/// A value's length and CRC.
fn parse_header(header: &[u8]) -> Result<(u64, u32)> {
    let (length, crc) = header.split_first_chunk().ok_or_else(damaged)?;
    Ok((u64::from_be_bytes(*length), u32::from_be_bytes(crc.try_into().map_err(|_| damaged())?)))
}

fn damaged() -> Error {
    Error::corrupt("a record has an unknown shape")
}

fn chunk_keys(segment: SegmentId, key: &[u8], length: u64) -> impl Iterator<Item = Vec<u8>> {
    let prefix = record_key(segment, VALUE, key);
    let chunks = 0..length.div_ceil(CHUNK_BYTES as u64) as u32;
    chunks.map(move |number| [&prefix[..], &number.to_be_bytes()].concat())
}

fn record_key(segment: SegmentId, kind: u8, key: &[u8]) -> Vec<u8> {
    [&segment.to_be_bytes()[..], &[kind], key].concat()
}

fn failure(error: rocksdb::Error) -> Error {
    Error::failed(error)
}
