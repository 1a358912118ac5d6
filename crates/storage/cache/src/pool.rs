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
use noetl_core::{Context, PoolSettings, Result};
use noetl_proto::PoolStats;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, OnceCell, Semaphore, oneshot, watch};

use crate::{
    Pool,
    allowance::Allowance,
    database::Database,
    index::{Index, Key, SegmentId, charge, keys_with_prefix},
    metrics::Meters,
    throttle::Throttle,
    writer::{Command, Writer},
};

/// An offer that the insert rate would hold back for longer is dropped.
const OFFER_PATIENCE: Duration = Duration::from_millis(500);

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
        memory: Allowance,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let contents =
            Contents { index: Index::new(settings.capacity_bytes), queued: BTreeMap::new() };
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
            meters: Meters::new(pool),
            commands,
            queue_room: Arc::new(Semaphore::new(memory.queue_bytes as usize)),
            readers: Semaphore::new(memory.concurrent_reads),
            flights: Mutex::default(),
        });
        let writer = Writer::new(state.clone());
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
        self.state.send(Command::Close);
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

pub(crate) struct Contents {
    pub(crate) index: Index,
    /// Readable already, though not yet written.
    pub(crate) queued: BTreeMap<Key, Queued>,
}

impl Contents {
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

pub(crate) struct Queued {
    pub(crate) value: Bytes,
    pub(crate) was_read: bool,
}

pub(crate) struct PoolState {
    pub(crate) dir: PathBuf,
    pub(crate) settings: PoolSettings,
    pub(crate) memory: Allowance,
    pub(crate) throttle: Throttle,
    pub(crate) contents: Mutex<Contents>,
    /// Made at the first write, and again after damage.
    pub(crate) database: RwLock<Option<Database>>,
    pub(crate) loaded: watch::Sender<bool>,
    /// RocksDB's files, and the segment that it is about to flush.
    pub(crate) database_bytes: AtomicU64,
    /// The spill's share of the capacity.
    pub(crate) pinned_bytes: AtomicU64,
    pub(crate) space_freed: Notify,
    pub(crate) meters: Meters,
    commands: mpsc::Sender<Command>,
    queue_room: Arc<Semaphore>,
    readers: Semaphore,
    flights: Mutex<HashMap<Key, Weak<OnceCell<Bytes>>>>,
}

impl PoolState {
    pub(crate) async fn get(self: &Arc<Self>, key: &[u8]) -> Option<Bytes> {
        let value = self.look_up(key).await;
        self.meters.count_read(value.is_some());
        value
    }

    pub(crate) async fn get_many(self: &Arc<Self>, keys: Vec<Vec<u8>>) -> Vec<Option<Bytes>> {
        let values = self.look_up_many(keys).await;
        values.iter().for_each(|value| self.meters.count_read(value.is_some()));
        values
    }

    pub(crate) async fn get_or_fetch(
        self: &Arc<Self>,
        key: &[u8],
        fetch: impl Future<Output = Result<Bytes>>,
    ) -> Result<Bytes> {
        let flight = Flight::join(self, key);
        let mut hit = true;
        let load = async {
            if let Some(value) = self.look_up(key).await {
                return Ok(value);
            }
            hit = false;
            fetch.await.inspect(|value| self.offer(key, value.clone()))
        };
        let value = flight.value.get_or_try_init(|| load).await.cloned();
        self.meters.count_read(hit);
        value
    }

    async fn look_up(self: &Arc<Self>, key: &[u8]) -> Option<Bytes> {
        self.look_up_many(vec![key.to_vec()]).await.pop().flatten()
    }

    async fn look_up_many(self: &Arc<Self>, keys: Vec<Vec<u8>>) -> Vec<Option<Bytes>> {
        self.until_loaded().await;
        let (mut values, mut on_disk) = (Vec::with_capacity(keys.len()), Vec::new());
        for (place, key) in keys.into_iter().enumerate() {
            let mut contents = self.contents.lock();
            let queued = contents.read_queued(&key);
            if queued.is_none() && contents.index.segment_of(&key).is_some() {
                on_disk.push((place, key));
            }
            values.push(queued);
        }
        if on_disk.is_empty() {
            return values;
        }
        let (pool, count) = (self.clone(), values.len());
        let _turn = self.readers.acquire().await;
        let read = move || {
            for (place, key) in on_disk {
                values[place] = pool.find(&key);
            }
            values
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_else(|_| vec![None; count])
    }

    /// Blocks.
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
            // Either it was moved under us, and the next round finds it, or it is gone.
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

    /// Blocks. A damaged value reads as none.
    pub(crate) fn read(&self, segment: SegmentId, key: &[u8]) -> Option<Bytes> {
        self.database.read().as_ref()?.get(segment, key).unwrap_or_else(|error| {
            self.meters.count_damage();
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
            && let Ok(room) =
                self.queue_room.clone().try_acquire_many_owned(self.room_for(key, bytes))
            && let Some(not_before) = self.throttle.book(bytes, Instant::now(), OFFER_PATIENCE)
        {
            self.enqueue(key, value, |key| Command::Insert { key, not_before, room });
        }
    }

    /// Waits for room in the queue. The caller has passed the throttle.
    pub(crate) async fn insert(&self, key: &[u8], value: Bytes) {
        let room =
            self.queue_room.clone().acquire_many_owned(self.room_for(key, value.len() as u64));
        if let Ok(room) = room.await {
            let not_before = Instant::now();
            self.enqueue(key, value, |key| Command::Insert { key, not_before, room });
        }
    }

    fn room_for(&self, key: &[u8], value_bytes: u64) -> u32 {
        charge(key, value_bytes).min(self.memory.queue_bytes) as u32
    }

    fn enqueue(&self, key: &[u8], value: Bytes, command: impl FnOnce(Key) -> Command) {
        let key = Key::from(key);
        self.contents.lock().queued.insert(key.clone(), Queued { value, was_read: false });
        if !self.send(command(key.clone())) {
            self.contents.lock().queued.remove(&key);
        }
    }

    pub(crate) fn remove(&self, key: &[u8]) {
        let mut contents = self.contents.lock();
        contents.queued.remove(key);
        if let Some(segment) = contents.index.remove(key) {
            self.send(Command::Delete { segment, key: key.into() });
        }
    }

    /// False once the pool has closed.
    pub(crate) fn send(&self, command: Command) -> bool {
        self.commands.send(command).is_ok()
    }

    pub(crate) async fn ask(&self, command: fn(oneshot::Sender<()>) -> Command) {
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
        self.meters.report(PoolStats {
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
struct Flight<'a> {
    pool: &'a PoolState,
    key: &'a [u8],
    value: Arc<OnceCell<Bytes>>,
}

impl<'a> Flight<'a> {
    fn join(pool: &'a PoolState, key: &'a [u8]) -> Self {
        let mut flights = pool.flights.lock();
        let value = flights.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let value = Arc::default();
            flights.insert(key.into(), Arc::downgrade(&value));
            value
        });
        Self { pool, key, value }
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        let mut flights = self.pool.flights.lock();
        // Let go under the lock, so that exactly one caller sees itself as the last.
        if Arc::into_inner(std::mem::take(&mut self.value)).is_some() {
            flights.remove(self.key);
        }
    }
}
