//! One pool as its readers see it. All writes go through a queue to the pool's own thread.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use bytes::Bytes;
use noetl_core::{Context, PoolMemory, PoolSettings, Result};
use noetl_pb::PoolStats;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, OnceCell, Semaphore, oneshot, watch};

use crate::{
    Pool,
    database::PoolDatabase,
    index::{Key, PoolIndex, SegmentId, charge, keys_with_prefix},
    metrics::PoolMetrics,
    throttle::Throttle,
    writer::{PoolWriter, WriterCommand},
};

/// An offer that the insert rate would hold back for longer is dropped.
const MAX_OFFER_DELAY: Duration = Duration::from_millis(500);

/// Owns the pool's thread.
pub(crate) struct PoolHandle {
    state: Arc<PoolState>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl PoolHandle {
    pub(crate) fn open(
        pool: Pool,
        cache_dir: &Path,
        settings: PoolSettings,
        memory: PoolMemory,
    ) -> Result<Self> {
        #[expect(
            clippy::disallowed_methods,
            reason = "an insert holds one of `queue_permits`, and a delete is of a stored entry"
        )]
        let (commands, inbox) = mpsc::channel();
        let contents = PoolContents {
            index: PoolIndex::new(settings.capacity_bytes),
            queued: BTreeMap::new(),
        };
        let state = Arc::new(PoolState {
            dir: cache_dir.join(pool.name()),
            settings,
            memory,
            throttle: Throttle::new(settings.insert_bytes_per_second),
            contents: Mutex::new(contents),
            database: RwLock::default(),
            loaded: watch::Sender::new(false),
            database_bytes: AtomicU64::default(),
            pinned_bytes: AtomicU64::default(),
            space_freed: Notify::new(),
            metrics: PoolMetrics::new(pool),
            commands,
            queue_permits: Arc::new(Semaphore::new(memory.queue_bytes as usize)),
            readers: Semaphore::new(memory.concurrent_reads),
            shared_loads: Mutex::default(),
        });
        let writer = PoolWriter::new(state.clone());
        let thread = thread::Builder::new()
            .name(format!("cache-{}", pool.name()))
            .spawn(move || writer.run(inbox))
            .context("starting the disk cache")?;
        Ok(Self { state, thread: Mutex::new(Some(thread)) })
    }

    pub(crate) fn state(&self) -> &Arc<PoolState> {
        &self.state
    }

    pub(crate) fn begin_close(&self) {
        self.state.send(WriterCommand::Close);
    }

    pub(crate) fn close(&self) {
        self.begin_close();
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            let _ = thread.join();
        }
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        self.close();
    }
}

pub(crate) struct PoolContents {
    pub(crate) index: PoolIndex,
    /// Values that wait for the writer thread. They can be read already.
    pub(crate) queued: BTreeMap<Key, QueuedValue>,
}

impl PoolContents {
    fn read_queued(&mut self, key: &[u8]) -> Option<Bytes> {
        let queued = self.queued.get_mut(key)?;
        queued.was_read = true;
        Some(queued.value.clone())
    }

    pub(crate) fn forget_prefix(&mut self, prefix: &[u8]) {
        for key in keys_with_prefix(&self.queued, prefix) {
            self.queued.remove(&key);
        }
        self.index.remove_prefix(prefix);
    }
}

pub(crate) struct QueuedValue {
    pub(crate) value: Bytes,
    pub(crate) was_read: bool,
}

pub(crate) struct PoolState {
    pub(crate) dir: PathBuf,
    pub(crate) settings: PoolSettings,
    pub(crate) memory: PoolMemory,
    pub(crate) throttle: Throttle,
    pub(crate) contents: Mutex<PoolContents>,
    /// Created at the first write, and again after damage.
    pub(crate) database: RwLock<Option<PoolDatabase>>,
    pub(crate) loaded: watch::Sender<bool>,
    /// The size of RocksDB's files, plus that of the segment that is not flushed yet.
    pub(crate) database_bytes: AtomicU64,
    /// The spill's share of the capacity.
    pub(crate) pinned_bytes: AtomicU64,
    pub(crate) space_freed: Notify,
    pub(crate) metrics: PoolMetrics,
    commands: mpsc::Sender<WriterCommand>,
    queue_permits: Arc<Semaphore>,
    readers: Semaphore,
    shared_loads: Mutex<HashMap<Key, Weak<OnceCell<Bytes>>>>,
}

impl PoolState {
    pub(crate) async fn get(self: &Arc<Self>, key: &[u8]) -> Option<Bytes> {
        let value = self.look_up(key).await;
        self.metrics.count_read(value.is_some());
        value
    }

    pub(crate) async fn get_many(self: &Arc<Self>, keys: Vec<Vec<u8>>) -> Vec<Option<Bytes>> {
        let values = self.look_up_many(keys).await;
        values.iter().for_each(|value| self.metrics.count_read(value.is_some()));
        values
    }

    pub(crate) async fn get_or_fetch(
        self: &Arc<Self>,
        key: &[u8],
        fetch: impl Future<Output = Result<Bytes>>,
    ) -> Result<Bytes> {
        let shared = SharedLoad::join(self, key);
        let mut hit = true;
        let load = async {
            if let Some(value) = self.look_up(key).await {
                return Ok(value);
            }
            hit = false;
            fetch.await.inspect(|value| self.offer(key, value.clone()))
        };
        let value = shared.value.get_or_try_init(|| load).await.cloned();
        self.metrics.count_read(hit);
        value
    }

    async fn look_up(self: &Arc<Self>, key: &[u8]) -> Option<Bytes> {
        self.look_up_many(vec![key.to_vec()]).await.pop().flatten()
    }

    async fn look_up_many(self: &Arc<Self>, keys: Vec<Vec<u8>>) -> Vec<Option<Bytes>> {
        self.until_loaded().await;
        let (mut values, mut on_disk) = (Vec::with_capacity(keys.len()), Vec::new());
        for (position, key) in keys.into_iter().enumerate() {
            let mut contents = self.contents.lock();
            let queued = contents.read_queued(&key);
            if queued.is_none() && contents.index.segment_of(&key).is_some() {
                on_disk.push((position, key));
            }
            values.push(queued);
        }
        if on_disk.is_empty() {
            return values;
        }
        let (pool, count) = (self.clone(), values.len());
        let _permit = self.readers.acquire().await;
        let read = move || {
            for (position, key) in on_disk {
                values[position] = pool.find(&key);
            }
            values
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_else(|_| vec![None; count])
    }

    /// Reads a key from the queue or the disk. It blocks the thread.
    fn find(&self, key: &[u8]) -> Option<Bytes> {
        loop {
            let segment = {
                let mut contents = self.contents.lock();
                if let Some(value) = contents.read_queued(key) {
                    return Some(value);
                }
                let segment = contents.index.segment_of(key)?;
                contents.index.touch(key);
                segment
            };
            if let Some(value) = self.read(segment, key) {
                return Some(value);
            }
            // Either the writer moved the entry to another segment, and the next round finds it, or
            // it is lost.
            let index = &mut self.contents.lock().index;
            if index.segment_of(key) == Some(segment) {
                index.remove(key);
            }
        }
    }

    pub(crate) async fn until_loaded(&self) {
        if !*self.loaded.borrow() {
            let _ = self.loaded.subscribe().wait_for(|loaded| *loaded).await;
        }
    }

    /// Reads a key from one segment. It blocks the thread. A damaged value reads as `None`.
    pub(crate) fn read(&self, segment: SegmentId, key: &[u8]) -> Option<Bytes> {
        self.database.read().as_ref()?.get(segment, key).unwrap_or_else(|error| {
            self.metrics.count_damage();
            tracing::warn!("disk cache {}: dropped a damaged entry: {error}", self.dir.display());
            None
        })
    }

    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        let contents = self.contents.lock();
        contents.queued.contains_key(key) || contents.index.segment_of(key).is_some()
    }

    /// One value may take half of the pool at most.
    pub(crate) fn admits(&self, bytes: u64) -> bool {
        bytes <= self.settings.capacity_bytes / 2
    }

    pub(crate) fn offer(&self, key: &[u8], value: Bytes) {
        let bytes = value.len() as u64;
        if self.admits(bytes)
            && !self.contains(key)
            && let Ok(permit) =
                self.queue_permits.clone().try_acquire_many_owned(self.permits_for(key, bytes))
            && let Some(not_before) = self.throttle.reserve(bytes, Instant::now(), MAX_OFFER_DELAY)
        {
            self.enqueue(key, value, |key| WriterCommand::Insert { key, not_before, permit });
        }
    }

    /// Waits for room in the queue. The caller has passed the throttle.
    pub(crate) async fn insert(&self, key: &[u8], value: Bytes) {
        let permit = self
            .queue_permits
            .clone()
            .acquire_many_owned(self.permits_for(key, value.len() as u64));
        if let Ok(permit) = permit.await {
            let not_before = Instant::now();
            self.enqueue(key, value, |key| WriterCommand::Insert { key, not_before, permit });
        }
    }

    fn permits_for(&self, key: &[u8], value_bytes: u64) -> u32 {
        charge(key, value_bytes).min(self.memory.queue_bytes) as u32
    }

    fn enqueue(&self, key: &[u8], value: Bytes, command: impl FnOnce(Key) -> WriterCommand) {
        let key = Key::from(key);
        self.contents.lock().queued.insert(key.clone(), QueuedValue { value, was_read: false });
        if !self.send(command(key.clone())) {
            self.contents.lock().queued.remove(&key);
        }
    }

    pub(crate) fn remove(&self, key: &[u8]) {
        let mut contents = self.contents.lock();
        contents.queued.remove(key);
        if let Some(segment) = contents.index.remove(key) {
            self.send(WriterCommand::Delete { segment, key: key.into() });
        }
    }

    /// False once the pool has closed.
    pub(crate) fn send(&self, command: WriterCommand) -> bool {
        self.commands.send(command).is_ok()
    }

    pub(crate) async fn send_and_wait(&self, command: fn(oneshot::Sender<()>) -> WriterCommand) {
        let (done, wait) = oneshot::channel();
        self.send(command(done));
        let _ = wait.await;
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.database_bytes.load(SeqCst) + self.pinned_bytes.load(SeqCst)
    }

    pub(crate) fn stats(&self) -> PoolStats {
        // Never wait behind a database that is being closed.
        let database = self.database.try_read().and_then(|open| Some(open.as_ref()?.stats()));
        let pinned_bytes = self.pinned_bytes.load(SeqCst);
        let index = &self.contents.lock().index;
        self.metrics.report(PoolStats {
            capacity_bytes: self.settings.capacity_bytes,
            live_bytes: index.live_bytes() + pinned_bytes,
            disk_bytes: self.disk_bytes(),
            spill_backlog_bytes: pinned_bytes,
            entries: index.entry_count() as u64,
            ..database.unwrap_or_default()
        })
    }
}

/// One load of a key, shared by all who want it meanwhile. If it fails, the next of them tries.
struct SharedLoad<'a> {
    pool: &'a PoolState,
    key: &'a [u8],
    value: Arc<OnceCell<Bytes>>,
}

impl<'a> SharedLoad<'a> {
    fn join(pool: &'a PoolState, key: &'a [u8]) -> Self {
        let mut shared_loads = pool.shared_loads.lock();
        let value = shared_loads.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = Arc::default();
            shared_loads.insert(key.into(), Arc::downgrade(&value));
            value
        });
        Self { pool, key, value }
    }
}

impl Drop for SharedLoad<'_> {
    fn drop(&mut self) {
        let mut shared_loads = self.pool.shared_loads.lock();
        // Drop the `Arc` under the lock, so that exactly one caller sees itself as the last.
        if Arc::into_inner(std::mem::take(&mut self.value)).is_some() {
            shared_loads.remove(self.key);
        }
    }
}
