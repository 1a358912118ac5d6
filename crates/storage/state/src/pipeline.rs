//! One pipeline's state on one worker: a committed snapshot, and the writes made since.
//!
//! A write belongs to the first barrier whose epoch is at least its own. So an operator that writes
//! between barriers, when the next epoch has no number yet, uses the last one's plus 1.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use noetl_core::{Epoch, MB, Result, TableId};
use noetl_pb::{Run, Tree};
use object_store::memory::InMemory;
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use crate::{
    Snapshot, StateStore, StateTable, WriteBatch,
    segment::Segment,
    table::TableView,
    writer::{Segments, Writer},
};

/// A pipeline spills only if it has at least this fraction of the memory for buffered writes.
const LEAST_SPILLED_FRACTION: usize = 8;

/// A pipeline's state tables as its operators on this worker see them, uncommitted writes included.
#[derive(Clone)]
pub struct PipelineState(Arc<PipelineStateInner>);

struct PipelineStateInner {
    /// The memory taken by uncommitted writes. The store's other pipelines add to the same total.
    buffered_bytes: Arc<AtomicUsize>,
    current: RwLock<Current>,
    /// Held while segments are being spilled.
    spilling: Mutex<()>,
    /// Notified after an upload, and after a commit.
    progressed: Notify,
}

struct Current {
    writer: Arc<Writer>,
    committed: Snapshot,
    /// The runs that were uploaded early, newest first.
    spilled: Vec<Run>,
    /// The committed runs under the spilled ones.
    snapshot: Snapshot,
    /// The uncommitted writes that are newer than any run.
    segments: Segments,
    /// The last epoch whose barrier has reached an actor, and the last that has been uploaded.
    closed: Epoch,
    uploaded: Epoch,
}

impl Current {
    /// The segments that are not uploaded yet, up to an epoch.
    fn unsent(&self, through: Epoch) -> Segments {
        let unsent = self.segments.iter().filter_map(|(table, segments)| {
            let own = segments.iter().filter(|s| self.uploaded < s.epoch && s.epoch <= through);
            let own: Vec<_> = own.cloned().collect();
            (!own.is_empty()).then_some((*table, own))
        });
        unsent.collect()
    }

    /// The segments of a writer's epoch. `None` while earlier ones are in memory or still to come,
    /// since no run may be newer than a segment.
    fn spillable(&self, epoch: Epoch) -> Option<Segments> {
        let is_closing = self.closed > self.uploaded;
        let has_earlier = self.segments.values().flatten().any(|s| s.epoch <= self.uploaded);
        let must_wait = has_earlier || is_closing && epoch > self.closed;
        (!must_wait).then(|| self.unsent(if is_closing { self.closed } else { Epoch::MAX }))
    }

    /// Returns them, so that they can be freed once the lock is released.
    fn remove_segments(&mut self, goes: impl Fn(&Arc<Segment>) -> bool) -> Vec<Arc<Segment>> {
        let mut removed = Vec::new();
        self.segments.retain(|_, segments| {
            removed.extend(segments.extract_if(.., |segment| goes(segment)));
            !segments.is_empty()
        });
        removed
    }

    /// Follows a change of the committed or the spilled runs. Returns the snapshot that it replaces.
    fn renew_snapshot(&mut self) -> Snapshot {
        let snapshot = match self.spilled.is_empty() {
            true => self.committed.clone(),
            false => self.committed.under(self.spilled.iter()),
        };
        std::mem::replace(&mut self.snapshot, snapshot)
    }
}

impl PipelineState {
    /// The blocks of `uncached_tables` stay out of the disk cache.
    pub fn new(snapshot: Snapshot, generation: u64, uncached_tables: HashSet<TableId>) -> Self {
        let buffered_bytes = snapshot.store().0.buffered_bytes.clone();
        let writer = Arc::new(Writer { generation, uncached_tables });
        let current = RwLock::new(Current {
            writer,
            committed: snapshot.clone(),
            spilled: Vec::new(),
            snapshot,
            segments: Segments::new(),
            closed: 0,
            uploaded: 0,
        });
        let (spilling, progressed) = (Mutex::new(()), Notify::new());
        Self(Arc::new(PipelineStateInner { buffered_bytes, current, spilling, progressed }))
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

    /// The epoch for writes that come before the next barrier.
    pub fn open_epoch(&self) -> Epoch {
        self.0.current.read().closed + 1
    }

    /// An actor calls this before it passes a barrier, so that no spill mixes two epochs.
    pub fn close(&self, epoch: Epoch) {
        let mut current = self.0.current.write();
        current.closed = current.closed.max(epoch);
    }

    /// Uploads everything written for an epoch. The runs are durable, but are part of the state
    /// only once meta commits them. They are newest first.
    pub async fn upload(&self, epoch: Epoch) -> Result<Vec<Run>> {
        let unsent = self.0.current.read().unsent(epoch);
        Ok(self.end_upload(self.write_runs(unsent, epoch).await?, epoch))
    }

    /// Like [`Self::upload`], but a small epoch gives an *inline* run, which carries its bytes to
    /// meta in place of naming an object.
    pub async fn upload_or_inline(&self, epoch: Epoch) -> Result<Vec<Run>> {
        let (writer, unsent) = {
            let current = self.0.current.read();
            (current.writer.clone(), current.unsent(epoch))
        };
        match writer.inline(&unsent, epoch) {
            Some(runs) => Ok(self.end_upload(runs, epoch)),
            None => self.upload(epoch).await,
        }
    }

    /// Adds the runs that the epoch has spilled to its last ones.
    fn end_upload(&self, mut runs: Vec<Run>, epoch: Epoch) -> Vec<Run> {
        let mut current = self.0.current.write();
        let uploaded = current.uploaded;
        let own = |run: &&mut Run| uploaded < run.max_epoch && run.max_epoch <= epoch;
        for run in current.spilled.iter_mut().filter(own) {
            run.max_epoch = epoch;
            runs.push(run.clone());
        }
        (current.closed, current.uploaded) = (current.closed.max(epoch), uploaded.max(epoch));
        self.0.progressed.notify_waiters();
        runs
    }

    /// If uncommitted writes take more than their share of memory, uploads those of this epoch now.
    /// That waits for the commit of the epoch before.
    pub async fn spill(&self, epoch: Epoch) -> Result<()> {
        let (_turn, segments, open) = loop {
            let progressed = self.0.progressed.notified();
            if !self.should_spill() {
                return Ok(());
            }
            let turn = self.0.spilling.lock().await;
            let (segments, open) = {
                let current = self.0.current.read();
                (current.spillable(epoch), current.uploaded + 1)
            };
            match segments.filter(|_| self.should_spill()) {
                Some(segments) => break (turn, segments, open),
                None if self.should_spill() => {
                    drop(turn);
                    progressed.await;
                }
                None => return Ok(()),
            }
        };
        let runs = self.write_runs(segments.clone(), open).await?;
        let sent: HashSet<_> = segments.values().flatten().map(Arc::as_ptr).collect();
        let mut current = self.0.current.write();
        current.remove_segments(|segment| sent.contains(&Arc::as_ptr(segment)));
        current.spilled.splice(..0, runs);
        current.renew_snapshot();
        self.0.progressed.notify_waiters();
        Ok(())
    }

    fn should_spill(&self) -> bool {
        let current = self.0.current.read();
        let share = current.snapshot.store().0.limit.buffered_writes() as usize;
        let own = current.segments.values().flatten().map(|segment| segment.memory_bytes());
        self.buffered_bytes() > share && own.sum::<usize>() > share / LEAST_SPILLED_FRACTION
    }

    async fn write_runs(&self, tables: Segments, epoch: Epoch) -> Result<Vec<Run>> {
        let (store, loaded_bytes) = {
            let snapshot = &self.0.current.read().snapshot;
            (snapshot.store().clone(), snapshot.counters().bytes_loaded.swap(0, Relaxed))
        };
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let writer = self.0.current.read().writer.clone();
        writer.write(&store, tables, epoch, loaded_bytes).await
    }

    /// Moves to a snapshot that holds every epoch up to `committed`, and frees their buffers.
    pub fn advance(&self, snapshot: Snapshot, committed: Epoch) {
        let mut current = self.0.current.write();
        let _pin = std::mem::replace(&mut current.committed, snapshot);
        let _freed = current.remove_segments(|segment| segment.epoch <= committed);
        current.spilled.retain(|run| run.max_epoch > committed);
        current.closed = current.closed.max(committed);
        current.uploaded = current.uploaded.max(committed);
        let (previous, snapshot) = (current.renew_snapshot(), current.snapshot.clone());
        // Unlock first, so that readers do not wait while memory is freed and the old pin is
        // released.
        drop(current);
        self.0.progressed.notify_waiters();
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
