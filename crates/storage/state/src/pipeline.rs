//! One pipeline's state on one worker: a committed snapshot, and the writes made since.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures::{StreamExt, TryStreamExt, stream};
use noetl_core::{Epoch, MB, Result, TableId};
use noetl_proto::{Run, Tree};
use object_store::memory::InMemory;
use parking_lot::RwLock;
use tokio::sync::mpsc;

use crate::{
    Snapshot, StateStore, StateTable, WriteBatch,
    cursor::{MergeStop, Merger},
    run::{BuiltRun, RunBuilder},
    segment::Segment,
    table::TableView,
};

const CONCURRENT_UPLOADS: usize = 2;
/// An upload copies this many bytes of blocks to the disk cache, and more only in proportion to
/// what the pipeline has read back. Most of a bulk load is merged away before anything reads it.
const ALWAYS_CACHED_BYTES: u64 = 8 * MB;
const CACHED_PER_BYTE_LOADED: u64 = 2;

/// A pipeline's state tables as its operators on this worker see them, uncommitted writes included.
#[derive(Clone)]
pub struct PipelineState(Arc<PipelineStateInner>);

struct PipelineStateInner {
    /// The memory taken by uncommitted writes. The store's other pipelines add to the same total.
    buffered_bytes: Arc<AtomicUsize>,
    current: RwLock<Current>,
}

/// The generation that writes the runs, and the tables that it keeps out of the disk cache.
struct Writer {
    generation: u64,
    uncached_tables: HashSet<TableId>,
}

struct Current {
    writer: Arc<Writer>,
    snapshot: Snapshot,
    /// Each table's uncommitted writes, newest first.
    segments: BTreeMap<TableId, Vec<Arc<Segment>>>,
}

impl PipelineState {
    /// The blocks of `uncached_tables` stay out of the disk cache.
    pub fn new(snapshot: Snapshot, generation: u64, uncached_tables: HashSet<TableId>) -> Self {
        let buffered_bytes = snapshot.store().0.buffered_bytes.clone();
        let writer = Arc::new(Writer { generation, uncached_tables });
        let current = RwLock::new(Current { writer, snapshot, segments: BTreeMap::new() });
        Self(Arc::new(PipelineStateInner { buffered_bytes, current }))
    }

    /// Goes on under the next generation, so that operators can keep their handles to its tables.
    pub fn pass_to(&self, generation: u64, uncached_tables: HashSet<TableId>) {
        self.0.current.write().writer = Arc::new(Writer { generation, uncached_tables });
    }

    /// Empty, on an object store in memory.
    pub fn in_memory() -> Self {
        let store = StateStore::new(Arc::new(InMemory::new()), None, 16 * MB);
        Self::new(store.snapshot(0, Tree::default(), Arc::new(())), 1, HashSet::new())
    }

    pub fn table(&self, table: TableId) -> StateTable {
        StateTable::live(table, self.clone())
    }

    /// Uploads everything written for an epoch. The runs are durable, but are part of the state
    /// only once meta commits them.
    pub async fn upload(&self, epoch: Epoch) -> Result<Vec<Run>> {
        let (store, loaded_bytes, tables) = {
            let current = self.0.current.read();
            let written = current.segments.iter().filter_map(|(table, segments)| {
                let of_epoch: Vec<_> =
                    segments.iter().filter(|s| s.epoch == epoch).cloned().collect();
                (!of_epoch.is_empty()).then_some((*table, of_epoch))
            });
            let loaded_bytes = current.snapshot.counters().bytes_loaded.swap(0, Relaxed);
            (current.snapshot.store().clone(), loaded_bytes, written.collect::<Vec<_>>())
        };
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let (writer, run_bytes) = (self.0.current.read().writer.clone(), store.0.run_bytes);
        let (sender, mut built) = mpsc::channel(1);
        let building = tokio::task::spawn_blocking(move || {
            let builder = RunBuilder::new(writer.generation, 0, epoch, run_bytes);
            writer.build(builder, tables, &sender)
        });
        let mut cached_bytes = ALWAYS_CACHED_BYTES + CACHED_PER_BYTE_LOADED * loaded_bytes;
        let uploads = stream::poll_fn(move |context| built.poll_recv(context)).map(
            move |mut run: BuiltRun| {
                run.limit_cached_blocks(&mut cached_bytes);
                let store = store.clone();
                async move { run.upload(&store.0).await }
            },
        );
        let runs = uploads.buffered(CONCURRENT_UPLOADS).try_collect().await?;
        building.await?;
        Ok(runs)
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
        // Unlock first, so that readers do not wait while memory is freed and the old pin is
        // released.
        drop(current);
        previous.forget_replaced(&snapshot);
    }

    /// The memory taken by writes that are not committed yet, or that a cursor still holds, in every
    /// pipeline of the store.
    pub fn buffered_bytes(&self) -> usize {
        self.0.buffered_bytes.load(Relaxed)
    }

    pub(crate) fn write(&self, table: TableId, epoch: Epoch, batch: WriteBatch) {
        let segment = Arc::new(Segment::new(epoch, batch, self.0.buffered_bytes.clone()));
        self.0.current.write().segments.entry(table).or_default().insert(0, segment);
    }

    pub(crate) fn view(&self, table: TableId) -> TableView {
        let current = self.0.current.read();
        let segments = current.segments.get(&table).cloned().unwrap_or_default();
        TableView { table, segments, snapshot: current.snapshot.clone() }
    }
}

impl Writer {
    /// Builds the runs, and sends each to `uploads` as it is finished, so that few are in memory.
    /// Returns `None` if the receiver has gone.
    fn build(
        &self,
        mut builder: RunBuilder,
        tables: Vec<(TableId, Vec<Arc<Segment>>)>,
        uploads: &mpsc::Sender<BuiltRun>,
    ) -> Option<()> {
        let send = |runs: Vec<BuiltRun>| {
            runs.into_iter().try_for_each(|run| uploads.blocking_send(run).ok())
        };
        for (table, segments) in tables {
            builder.start_table(table, self.uncached_tables.contains(&table));
            let mut merger = Merger::of_segments(&segments, &[], None);
            while let MergeStop::Paused = merger.visit_loaded(|entry| {
                builder.add(entry);
                !builder.has_finished()
            }) {
                send(builder.take_finished())?;
            }
        }
        send(builder.finish())
    }
}
