//! The one place where a process's memory limit is divided. `docs/reference/operations.md` lists the shares.

use crate::MB;

/// Set aside for the program's code and threads, and the batches in flight.
const FIXED_BYTES: u64 = 160 * MB;

/// A process's memory limit. Each share is in bytes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit(u64);

impl MemoryLimit {
    /// So large that every share has its greatest size.
    pub const AMPLE: Self = Self(1 << 40);

    pub fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    /// For operators' state and their uncommitted writes.
    pub fn operators(self) -> u64 {
        (self.0.saturating_sub(FIXED_BYTES) / 3).max(self.0 / 10)
    }

    /// The part of the operators' share past which uncommitted writes are uploaded early.
    pub fn buffered_writes(self) -> u64 {
        self.operators() / 2
    }

    /// For a worker's cache of runs' indexes, filters and blocks.
    pub fn run_cache(self) -> u64 {
        (self.0.saturating_sub(FIXED_BYTES) / 4).clamp(self.0 / 16, self.0 / 8)
    }

    /// The size of a run, which is built in memory.
    pub fn run(self) -> u64 {
        (self.0 / 64).clamp(2 * MB, 16 * MB)
    }

    /// What one scan of runs reads ahead.
    pub fn read_ahead(self) -> u64 {
        (self.0 / 512).clamp(MB, 4 * MB)
    }

    /// For all SQL statements together.
    pub fn statements(self) -> u64 {
        self.0 / 4
    }

    /// The largest value that an aggregate may build. It is copied several times on its way.
    pub fn aggregated_value(self) -> u64 {
        (self.0 / 24).max(MB)
    }

    /// The most of a file that is decoded at once, where its format leaves a choice.
    pub fn decoded_chunk(self) -> u64 {
        (self.0 / 64).min(128 * MB)
    }

    /// For a compactor's cache of the indexes and small runs that it merges.
    pub fn merge_cache(self) -> u64 {
        (self.0 / 128).min(8 * MB)
    }

    /// How many cores one merge may use, since each builds its own runs.
    pub fn merge_cores(self) -> u64 {
        self.0 / (512 * MB) + 1
    }

    /// For each of the disk cache's two pools.
    pub fn cache_pool(self) -> PoolMemory {
        PoolMemory {
            queue_bytes: (self.0 / 64).clamp(2 * MB, 32 * MB),
            segment_bytes: (self.0 / 32).clamp(4 * MB, 32 * MB),
            block_cache_bytes: (self.0 / 128).clamp(MB, 8 * MB),
            entries: (self.0 / 16 / POOL_ENTRY_BYTES).clamp(1 << 16, 1 << 20) as usize,
            concurrent_reads: (self.0 / (128 * MB)).clamp(2, 64) as usize,
        }
    }

    /// For a `duckdb` step. It is beyond the limit, since DuckDB cannot run in much less.
    pub fn duckdb(self) -> u64 {
        (self.0 / 4).max(512 * MB)
    }
}

/// The memory that a pool's index takes for each entry.
const POOL_ENTRY_BYTES: u64 = 160;

/// What one pool of the disk cache may use.
#[derive(Clone, Copy)]
pub struct PoolMemory {
    /// For values that wait to be written.
    pub queue_bytes: u64,
    /// The size limit of a segment, which RocksDB holds in memory until it is flushed.
    pub segment_bytes: u64,
    pub block_cache_bytes: u64,
    pub entries: usize,
    /// Limited because each read takes a thread, and each thread keeps memory of its own.
    pub concurrent_reads: usize,
}
