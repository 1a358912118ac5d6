//! The memory that all statements share, and the disk that sorts and groups spill to.

use std::{fmt, fs, io, path::Path, sync::Arc, time::Duration};

use arrow::array::RecordBatch;
use datafusion::{
    common::{Result as DfResult, resources_err},
    execution::{
        disk_manager::{DiskManagerBuilder, DiskManagerMode},
        memory_pool::{
            GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
        },
        runtime_env::{RuntimeEnv, RuntimeEnvBuilder},
    },
};
use noetl_core::{Context, Result};
use parking_lot::Mutex;

use super::Batch;

/// Spilled rows may take this many times the statements' memory.
pub(super) const DISK_PER_MEMORY: u64 = 40;
/// A sort merges one more file at once for each of these in its core's share of the memory. It would
/// otherwise take all there is, and leave none to the other cores.
const BYTES_PER_MERGED_FILE: usize = 16 << 20;
/// A merge join's batches get one more row for each of these in a core's share, since its sorts
/// hold several.
const BYTES_PER_BATCH_ROW: usize = 32 << 10;
/// What one part of a scan holds: the blocks that it has read ahead, and a batch or two.
const BYTES_PER_SCAN_PART: usize = 3 << 20;
/// A scan waits for memory this many times, before its statement fails.
const SCAN_WAITS: u32 = 100;
const SCAN_WAIT: Duration = Duration::from_millis(50);

/// Whatever is in `spill_folder` was left by a crash, and is removed.
pub(crate) fn runtime_env(
    memory_bytes: usize,
    cores: usize,
    spill_folder: &Path,
) -> Result<Arc<RuntimeEnv>> {
    let emptied = match fs::remove_dir_all(spill_folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir_all(spill_folder),
    };
    emptied.context(spill_folder.display())?;
    let disk = DiskManagerBuilder::default()
        .with_mode(DiskManagerMode::Directories(vec![spill_folder.to_owned()]))
        .with_max_temp_directory_size(memory_bytes as u64 * DISK_PER_MEMORY)
        .with_max_spill_merge_fan_in((memory_bytes / cores / BYTES_PER_MERGED_FILE).clamp(2, 32));
    let pool = Pool { all: GreedyMemoryPool::new(memory_bytes), bytes: memory_bytes };
    let builder = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool));
    builder.with_disk_manager_builder(disk).build_arc().map_err(noetl_expr::error)
}

pub(crate) fn capacity(pool: &dyn MemoryPool) -> usize {
    if let MemoryLimit::Finite(bytes) = pool.memory_limit() { bytes } else { usize::MAX }
}

pub(super) fn batch_rows(pool: &dyn MemoryPool, cores: usize) -> usize {
    (capacity(pool) / cores / BYTES_PER_BATCH_ROW).clamp(512, 8192)
}

/// Reserves memory for a scan in up to `parts` parts, and says how many it may have. When memory is
/// short that is one, so that more statements can run.
pub(super) async fn reserve_scan(
    pool: &Arc<dyn MemoryPool>,
    parts: usize,
) -> DfResult<(usize, MemoryReservation)> {
    let spare = (capacity(&**pool) / 4).saturating_sub(pool.reserved());
    let parts = parts.min(spare / BYTES_PER_SCAN_PART).max(1);
    let memory = MemoryConsumer::new("scan").register(pool);
    for _ in 0..SCAN_WAITS {
        if memory.try_grow(parts * BYTES_PER_SCAN_PART).is_ok() {
            return Ok((parts, memory));
        }
        tokio::time::sleep(SCAN_WAIT).await;
    }
    resources_err!("no memory for a scan")
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Passage {
    In,
    Out,
}

/// The rows that have entered a window operator and not yet left it.
#[derive(Debug)]
pub(super) struct WindowMemory {
    rows: Mutex<usize>,
    memory: MemoryReservation,
}

impl WindowMemory {
    pub(super) fn new(pool: &Arc<dyn MemoryPool>) -> Self {
        Self { rows: Mutex::new(0), memory: MemoryConsumer::new("window").register(pool) }
    }

    pub(super) fn count(&self, passage: Passage, batch: RecordBatch) -> DfResult<RecordBatch> {
        let mut rows = self.rows.lock();
        match passage {
            Passage::In => {
                self.memory.try_grow(Batch::from(batch.clone()).bytes())?;
                *rows += batch.num_rows();
            }
            Passage::Out => {
                let row_bytes = self.memory.size() / (*rows).max(1);
                *rows = rows.saturating_sub(batch.num_rows());
                self.memory.resize(row_bytes * *rows);
            }
        }
        Ok(batch)
    }
}

/// Makes a large operator spill once half the memory is taken, which leaves the rest for what cannot.
///
/// DataFusion's fair pool would refuse a small sort its first batch when many queries are open.
#[derive(Debug)]
struct Pool {
    all: GreedyMemoryPool,
    bytes: usize,
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.all.fmt(f)
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "statements"
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.all.grow(reservation, more);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.all.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> DfResult<()> {
        let is_large = reservation.size() > self.bytes / 8;
        if reservation.consumer().can_spill() && is_large && self.reserved() + more > self.bytes / 2
        {
            return resources_err!("half of the statements' memory is taken");
        }
        self.all.try_grow(reservation, more)
    }

    fn reserved(&self) -> usize {
        self.all.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.all.memory_limit()
    }
}
