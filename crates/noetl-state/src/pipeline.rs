//! One deployment's state on one worker: a committed snapshot, and the writes made since.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Epoch, MB, Result, TableId};
use noetl_proto::{Run, Tree};
use object_store::memory::InMemory;
use parking_lot::RwLock;

use crate::{
    Snapshot, StateStore, StateTable, WriteBatch,
    cursor::Merger,
    run::{BuiltRun, RunBuilder},
    segment::Segment,
    table::View,
};

const CONCURRENT_UPLOADS: usize = 4;

#[derive(Clone)]
pub struct PipelineState(Arc<Deployment>);

struct Deployment {
    generation: u64,
    uncached_tables: HashSet<TableId>,
    current: RwLock<Current>,
}

struct Current {
    snapshot: Snapshot,
    /// Newest first.
    segments: BTreeMap<TableId, Vec<Arc<Segment>>>,
    buffered_bytes: usize,
}

impl PipelineState {
    /// The blocks of `uncached_tables` stay out of the disk cache.
    pub fn new(snapshot: Snapshot, generation: u64, uncached_tables: HashSet<TableId>) -> Self {
        let current = Current { snapshot, segments: BTreeMap::new(), buffered_bytes: 0 };
        Self(Arc::new(Deployment { generation, uncached_tables, current: RwLock::new(current) }))
    }

    /// Empty, on an object store in memory.
    pub fn in_memory() -> Self {
        let store = StateStore::new(Arc::new(InMemory::new()), None, 16 * MB);
        Self::new(store.snapshot(0, Tree::default(), Arc::new(())), 1, HashSet::new())
    }

    pub fn table(&self, table: TableId) -> StateTable {
        StateTable::live(table, self.clone())
    }

    /// Uploads everything written for an epoch. The runs are durable, and count once committed.
    pub async fn upload(&self, epoch: Epoch) -> Result<Vec<Run>> {
        let (store, tables) = {
            let current = self.0.current.read();
            let written = current.segments.iter().filter_map(|(table, segments)| {
                let of_epoch: Vec<_> =
                    segments.iter().filter(|s| s.epoch == epoch).cloned().collect();
                (!of_epoch.is_empty()).then_some((*table, of_epoch))
            });
            (current.snapshot.store().clone(), written.collect::<Vec<_>>())
        };
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let deployment = self.0.clone();
        let built = tokio::task::spawn_blocking(move || deployment.build(epoch, tables)).await?;
        let uploads: Vec<_> = built.into_iter().map(|run| run.upload(&store.0)).collect();
        stream::iter(uploads).buffered(CONCURRENT_UPLOADS).try_collect().await
    }

    /// Moves to a snapshot that holds every epoch up to `committed`, and frees their buffers.
    pub fn advance(&self, snapshot: Snapshot, committed: Epoch) {
        let mut freed = Vec::new();
        let mut current = self.0.current.write();
        let previous = std::mem::replace(&mut current.snapshot, snapshot.clone());
        current.segments.retain(|_, segments| {
            freed.extend(segments.extract_if(.., |segment| segment.epoch <= committed));
            !segments.is_empty()
        });
        current.buffered_bytes -= freed.iter().map(|s| s.memory_bytes()).sum::<usize>();
        // Freeing memory and releasing a pin need not hold readers up.
        drop(current);
        previous.forget_replaced(&snapshot);
    }

    /// The memory taken by writes that are not committed yet.
    pub fn buffered_bytes(&self) -> usize {
        self.0.current.read().buffered_bytes
    }

    pub(crate) fn write(&self, table: TableId, epoch: Epoch, batch: WriteBatch) {
        let segment = Arc::new(Segment::new(epoch, batch));
        let mut current = self.0.current.write();
        current.buffered_bytes += segment.memory_bytes();
        current.segments.entry(table).or_default().insert(0, segment);
    }

    pub(crate) fn view(&self, table: TableId) -> View {
        let current = self.0.current.read();
        let segments = current.segments.get(&table).cloned().unwrap_or_default();
        View { table, segments, snapshot: current.snapshot.clone() }
    }
}

impl Deployment {
    fn build(&self, epoch: Epoch, tables: Vec<(TableId, Vec<Arc<Segment>>)>) -> Vec<BuiltRun> {
        let mut builder = RunBuilder::new(self.generation, 0, epoch);
        for (table, segments) in tables {
            builder.start_table(table, self.uncached_tables.contains(&table));
            Merger::of_segments(&segments, &[], None).drain(|entry| {
                builder.add(entry);
                true
            });
        }
        builder.finish()
    }
}
