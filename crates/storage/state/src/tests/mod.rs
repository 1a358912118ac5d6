//! What the suites share: a pipeline's state with a stand-in for meta's commits.

mod columns;
mod model;
mod policy;
mod runs;
mod spills;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use noetl_cache::DiskCache;
use noetl_core::{Epoch, MB, MemoryLimit, Result, TableId};
use noetl_pb::{Merge, Run, Tree};
use object_store::memory::InMemory;

use crate::{Cursor, PipelineState, RowDecoder, Snapshot, StateStore, WriteBatch};

type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

struct TestPipeline {
    objects: Arc<InMemory>,
    store: StateStore,
    state: PipelineState,
    runs: Vec<Run>,
    epoch: Epoch,
    decoders: HashMap<TableId, RowDecoder>,
}

impl TestPipeline {
    fn new(disk: Option<DiskCache>, uncached: &[TableId]) -> Self {
        Self::within(disk, uncached, MemoryLimit::AMPLE)
    }

    fn within(disk: Option<DiskCache>, uncached: &[TableId], limit: MemoryLimit) -> Self {
        let objects = Arc::new(InMemory::new());
        let store = StateStore::within(objects.clone(), disk, MB, limit);
        let empty = store.snapshot(1, Tree::default(), Arc::new(()));
        let state = PipelineState::new(empty, 1, HashSet::from_iter(uncached.iter().copied()));
        Self { objects, store, state, runs: Vec::new(), epoch: 1, decoders: HashMap::new() }
    }

    fn snapshot_in(&self, store: &StateStore) -> Snapshot {
        store.snapshot(1, Tree { runs: self.runs.clone() }, Arc::new(()))
    }

    /// The committed state, as a process with nothing in memory sees it.
    fn cold(&self, disk: Option<DiskCache>) -> Snapshot {
        self.snapshot_in(&StateStore::new(self.objects.clone(), disk, MB))
    }

    fn put(&self, table: TableId, pairs: &Pairs) {
        let mut batch = WriteBatch::default();
        pairs.iter().for_each(|(key, value)| batch.put(key, value));
        self.state.table(table).write(self.epoch, batch);
    }

    async fn commit(&mut self) {
        self.commit_runs(self.state.upload(self.epoch).await.unwrap());
    }

    fn commit_runs(&mut self, runs: Vec<Run>) {
        self.runs.splice(..0, runs);
        self.state.advance(self.snapshot_in(&self.store), self.epoch);
        self.epoch += 1;
    }

    async fn merge(&mut self, slice: std::ops::Range<usize>, merge: Merge) {
        let inputs = self.runs[slice.clone()].to_vec();
        let merge =
            Merge { inputs, bottom: slice.end == self.runs.len(), target_level: 1, ..merge };
        let compactor = StateStore::new(self.objects.clone(), None, MB);
        self.runs.splice(slice, compactor.merge(2, &merge, &self.decoders, 2).await.unwrap());
        self.state.advance(self.snapshot_in(&self.store), self.epoch - 1);
    }
}

fn keeping(nodes: &[u64]) -> Merge {
    Merge { live_nodes: nodes.to_vec(), ..Merge::default() }
}

async fn read_all(mut cursor: Cursor, step: usize) -> Result<Pairs> {
    let mut pairs = Vec::new();
    while let Some(entries) = cursor.next(step).await? {
        assert!((1..=step).contains(&entries.keys.len()));
        pairs.extend(
            entries.keys.iter().zip(entries.values.iter()).map(|(k, v)| (k.into(), v.into())),
        );
    }
    Ok(pairs)
}
