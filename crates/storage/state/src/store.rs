//! A process's access to runs, and the committed snapshots that read through it.

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use noetl_cache::DiskCache;
use noetl_core::{MemoryLimit, Result, TableId};
use noetl_pb::{ReadStats, Run, RunTable, Tree};
use object_store::ObjectStore;
use parking_lot::Mutex;
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter, sync::Cache};

use crate::{
    StateTable,
    run::{CachedPart, PartId, RunReader, disk_prefix},
};

const TYPICAL_PART_BYTES: u64 = 16 << 10;
const PART_OVERHEAD_BYTES: u64 = 160;
/// Few, so that each shard of a small cache still has room for a large index or block.
const CACHE_SHARDS: usize = 4;

/// Reads and writes runs in the object store, through a memory cache and the disk cache. A process
/// has one, for all its pipelines.
#[derive(Clone)]
pub struct StateStore(pub(crate) Arc<StoreInner>);

pub(crate) struct StoreInner {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) disk: Option<DiskCache>,
    pub(crate) memory: Cache<PartId, CachedPart, ByMemory>,
    /// The target size of a run. A run ends with the section that takes it past this.
    pub(crate) run_bytes: u64,
    pub(crate) limit: MemoryLimit,
    /// The memory taken by every pipeline's uncommitted writes.
    pub(crate) buffered_bytes: Arc<AtomicUsize>,
    /// Each pipeline's read counters, which last for as long as it has a snapshot.
    counters: Mutex<HashMap<u64, Weak<ReadCounters>>>,
}

#[derive(Clone)]
pub(crate) struct ByMemory;

impl Weighter<PartId, CachedPart> for ByMemory {
    fn weight(&self, _: &PartId, part: &CachedPart) -> u64 {
        part.memory_bytes() as u64 + PART_OVERHEAD_BYTES
    }
}

#[derive(Default)]
pub(crate) struct ReadCounters {
    pub(crate) lookups: AtomicU64,
    pub(crate) runs_probed: AtomicU64,
    pub(crate) cache_misses: AtomicU64,
    /// Bytes read from the disk cache or the object store since the last upload.
    pub(crate) bytes_loaded: AtomicU64,
}

impl StateStore {
    /// Keeps up to `memory_bytes` of decoded indexes, filters and blocks, above the disk cache.
    pub fn new(objects: Arc<dyn ObjectStore>, cache: Option<DiskCache>, memory_bytes: u64) -> Self {
        Self::within(objects, cache, memory_bytes, MemoryLimit::AMPLE)
    }

    /// Like `new`, with buffers and runs that suit a process of this size.
    pub fn within(
        objects: Arc<dyn ObjectStore>,
        cache: Option<DiskCache>,
        memory_bytes: u64,
        limit: MemoryLimit,
    ) -> Self {
        let options = OptionsBuilder::new()
            .estimated_items_capacity((memory_bytes / TYPICAL_PART_BYTES).max(64) as usize)
            .weight_capacity(memory_bytes)
            .shards(CACHE_SHARDS)
            .build()
            .expect("both capacities are given");
        let memory = Cache::with_options(
            options,
            ByMemory,
            DefaultHashBuilder::default(),
            Default::default(),
        );
        Self(Arc::new(StoreInner {
            objects,
            disk: cache,
            memory,
            run_bytes: limit.run(),
            limit,
            buffered_bytes: Arc::default(),
            counters: Mutex::default(),
        }))
    }

    /// `pin` is held for as long as the snapshot, or any cursor made from it, may read the tree.
    pub fn snapshot(&self, pipeline: u64, tree: Tree, pin: Arc<dyn Any + Send + Sync>) -> Snapshot {
        let mut all = self.0.counters.lock();
        let entry = all.entry(pipeline).or_default();
        let counters = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&counters);
        Snapshot(Arc::new(SnapshotInner {
            store: self.clone(),
            runs: tree.runs,
            counters,
            _pin: pin,
        }))
    }

    pub fn read_stats(&self) -> Vec<ReadStats> {
        let mut stats = Vec::new();
        self.0.counters.lock().retain(|pipeline, counters| {
            let Some(counters) = counters.upgrade() else { return false };
            stats.push(ReadStats {
                pipeline: *pipeline,
                lookups: counters.lookups.load(Relaxed),
                runs_probed: counters.runs_probed.load(Relaxed),
                cache_misses: counters.cache_misses.load(Relaxed),
            });
            true
        });
        stats
    }

    /// What the memory cache holds now.
    pub fn memory_bytes(&self) -> u64 {
        self.0.memory.weight()
    }

    /// Loads runs into the disk cache, for the levels that each pool refills. A pipeline that has
    /// no snapshot here is not read here, and is left alone.
    pub async fn refill(&self, pipeline: u64, runs: &[Run]) -> Result<()> {
        let read_here = self.0.counters.lock().get(&pipeline).is_some_and(|c| c.strong_count() > 0);
        let Some(disk) = self.0.disk.as_ref().filter(|_| read_here) else { return Ok(()) };
        // These reads are not the pipeline's, so they stay out of its figures.
        let counters = ReadCounters::default();
        for run in runs {
            RunReader { store: &self.0, counters: &counters, run }.refill(disk).await?;
        }
        Ok(())
    }
}

/// One pipeline's committed state.
#[derive(Clone)]
pub struct Snapshot(Arc<SnapshotInner>);

struct SnapshotInner {
    store: StateStore,
    runs: Vec<Run>,
    counters: Arc<ReadCounters>,
    _pin: Arc<dyn Any + Send + Sync>,
}

impl Snapshot {
    /// A table that can only be read.
    pub fn table(&self, table: TableId) -> StateTable {
        StateTable::committed(table, self.clone())
    }

    /// The bytes that a table's rows take in the object store, with those that were since replaced.
    pub fn stored_bytes(&self, table: TableId) -> u64 {
        self.parts_of(table).map(|stored| stored.bytes).sum()
    }

    /// About how many rows a table has. One that was replaced counts twice until it is merged.
    pub fn estimated_rows(&self, table: TableId) -> u64 {
        let entries: u64 = self.parts_of(table).map(|stored| stored.entries).sum();
        entries.saturating_sub(self.parts_of(table).map(|stored| 2 * stored.tombstones).sum())
    }

    fn parts_of(&self, table: TableId) -> impl Iterator<Item = &RunTable> {
        let tables = self.0.runs.iter().flat_map(|run| &run.tables);
        tables.filter(move |stored| stored.table == table)
    }

    /// This one under newer runs, which are given newest first.
    pub(crate) fn under<'a>(&'a self, newer: impl Iterator<Item = &'a Run>) -> Self {
        self.with_runs(newer.chain(&self.0.runs).cloned().collect())
    }

    /// A snapshot of other runs, which this one's pin keeps too.
    pub(crate) fn with_runs(&self, runs: Vec<Run>) -> Self {
        let SnapshotInner { store, counters, .. } = &*self.0;
        let (store, counters) = (store.clone(), counters.clone());
        Self(Arc::new(SnapshotInner { store, runs, counters, _pin: self.0.clone() }))
    }

    /// Frees the caches' copies of the runs that a later snapshot no longer has.
    pub(crate) fn forget_replaced(&self, later: &Self) {
        let id = |run: &Run| [run.lease, run.sequence];
        let kept: HashSet<_> = later.0.runs.iter().map(id).collect();
        let gone: HashSet<_> = self.0.runs.iter().map(id).filter(|id| !kept.contains(id)).collect();
        if gone.is_empty() {
            return;
        }
        let StoreInner { memory, disk, .. } = &*self.0.store.0;
        memory.retain(|part, _| !gone.contains(&[part[0], part[1]]));
        if let Some(disk) = disk {
            gone.iter().for_each(|run| disk.forget_prefix(&disk_prefix(*run)));
        }
    }

    pub(crate) fn store(&self) -> &StateStore {
        &self.0.store
    }

    pub(crate) fn counters(&self) -> &ReadCounters {
        &self.0.counters
    }

    /// The positions in the tree of the runs that have entries of a table, newest first.
    pub(crate) fn runs_of(&self, table: TableId) -> Vec<usize> {
        let holds = |run: &Run| run.tables.iter().any(|stored| stored.table == table);
        (0..self.0.runs.len()).filter(|run_number| holds(&self.0.runs[*run_number])).collect()
    }

    pub(crate) fn reader(&self, run_number: usize) -> RunReader<'_> {
        RunReader {
            store: &self.0.store.0,
            counters: &self.0.counters,
            run: &self.0.runs[run_number],
        }
    }
}
