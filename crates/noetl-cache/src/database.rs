//! A pool's RocksDB, laid out so that deleting a segment gives its disk space back at once.
//!
//! An entry is two records: `segment | 0 | key` holds the value's length, so that a restart reads
//! no value, and `segment | 1 | key` holds the value, which goes to a blob file. A segment is one
//! flush, and so one blob file, and RocksDB deletes a blob file when no key points into it.
//! RocksDB checks the CRC of every block and blob that it reads.

use std::path::Path;

use bytes::Bytes;
use noetl_core::{Error, KB, MB, Result};
use noetl_proto::PoolStats;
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

pub(crate) struct Database(DB);

impl Database {
    pub(crate) fn open(dir: &Path, capacity_bytes: u64) -> Result<Self> {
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
        table.set_block_cache(&Cache::new_lru_cache(8 * MB as usize));
        options.set_block_based_table_factory(&table);
        std::fs::create_dir_all(dir)?;
        DB::open(&options, dir).map(Self).map_err(failure)
    }

    /// Every entry with its value's length, oldest segment first.
    pub(crate) fn entries(&self) -> Result<Vec<(SegmentId, Key, u64)>> {
        let damaged = || Error::corrupt("a record has an unknown shape");
        let mut entries = Vec::new();
        let mut segments = self.0.raw_iterator();
        segments.seek_to_first();
        while let Some(first) = segments.key() {
            let segment = SegmentId::from_be_bytes(*first.first_chunk().ok_or_else(damaged)?);
            let mut lengths_only = ReadOptions::default();
            lengths_only.set_iterate_upper_bound(record_key(segment, VALUE, &[]));
            let mut lengths = self.0.raw_iterator_opt(lengths_only);
            lengths.seek(first);
            while let Some((key, length)) = lengths.item() {
                let length = u64::from_be_bytes(length.try_into().map_err(|_| damaged())?);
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

    pub(crate) fn get(&self, segment: SegmentId, key: &[u8]) -> Result<Option<Bytes>> {
        let value = self.0.get_pinned(record_key(segment, VALUE, key)).map_err(failure)?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    pub(crate) fn put(&self, segment: SegmentId, key: &[u8], value: &[u8]) -> Result<()> {
        let mut batch = WriteBatch::with_capacity_bytes(value.len() + 2 * key.len() + 128);
        batch.put(record_key(segment, LENGTH, key), (value.len() as u64).to_be_bytes());
        batch.put(record_key(segment, VALUE, key), value);
        self.write(batch)
    }

    pub(crate) fn delete(&self, segment: SegmentId, key: &[u8]) -> Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete(record_key(segment, LENGTH, key));
        batch.delete(record_key(segment, VALUE, key));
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
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        self.0.write_opt(batch, &options).map_err(failure)
    }
}

fn record_key(segment: SegmentId, kind: u8, key: &[u8]) -> Vec<u8> {
    [&segment.to_be_bytes()[..], &[kind], key].concat()
}

fn failure(error: rocksdb::Error) -> Error {
    Error::failed(error)
}
