//! How much of the process's memory one pool may use.

use noetl_core::MB;

/// The memory that the index takes for each entry.
const ENTRY_BYTES: u64 = 160;

#[derive(Clone, Copy)]
pub(crate) struct MemoryBudget {
    /// For values that wait to be written.
    pub(crate) queue_bytes: u64,
    /// The size limit of a segment, which RocksDB holds in memory until it is flushed.
    pub(crate) segment_bytes: u64,
    pub(crate) block_cache_bytes: u64,
    pub(crate) entries: usize,
    /// Limited because each read takes a thread, and each thread keeps memory of its own.
    pub(crate) concurrent_reads: usize,
}

impl MemoryBudget {
    pub(crate) fn for_limit(limit_bytes: u64) -> Self {
        Self {
            queue_bytes: (limit_bytes / 64).clamp(2 * MB, 32 * MB),
            segment_bytes: (limit_bytes / 32).clamp(4 * MB, 32 * MB),
            block_cache_bytes: (limit_bytes / 128).clamp(MB, 8 * MB),
            entries: (limit_bytes / 16 / ENTRY_BYTES).clamp(1 << 16, 1 << 20) as usize,
            concurrent_reads: (limit_bytes / (128 * MB)).clamp(2, 64) as usize,
        }
    }
}
