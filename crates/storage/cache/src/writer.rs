//! A pool's one writing thread. It appends to segments, and reclaims them before the files on disk
//! pass the capacity. After any failure it throws the database away and starts an empty one.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    sync::{
        Arc,
        atomic::Ordering::SeqCst,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use noetl_core::{Error, RecoverMode, Result};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::{
    database::PoolDatabase,
    index::{CleaningPlan, Key, PoolIndex, SegmentId, charge},
    pool::PoolState,
};

const SEGMENTS_PER_POOL: u64 = 16;
/// A segment is flushed this long after its first write, so that a crash loses few cached entries.
const SEAL_AFTER: Duration = Duration::from_secs(2);
/// How many more segments than a full pool needs may exist before the small ones are merged.
const SPARE_SEGMENTS: u64 = 256;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// `compact` rewrites the segments that are emptier than this.
const COMPACT_BELOW_PERCENT: u64 = 90;

pub(crate) enum WriterCommand {
    /// Writes the key's queued value.
    Insert {
        key: Key,
        not_before: Instant,
        permit: OwnedSemaphorePermit,
    },
    Delete {
        segment: SegmentId,
        key: Key,
    },
    /// Evicts entries until the pool fits its capacity, after the spill has grown.
    MakeRoom,
    /// Deletes every entry, because the disk is full.
    Clear(oneshot::Sender<()>),
    Persist(oneshot::Sender<()>),
    Compact(oneshot::Sender<()>),
    Close,
}

pub(crate) struct PoolWriter {
    pool: Arc<PoolState>,
    segment_limit_bytes: u64,
    open_segment: SegmentId,
    open_bytes: u64,
    /// When to flush, if anything is unflushed.
    seal_at: Option<Instant>,
    paused_until: Instant,
}

impl PoolWriter {
    pub(crate) fn new(pool: Arc<PoolState>) -> Self {
        Self {
            segment_limit_bytes: (pool.settings.capacity_bytes / SEGMENTS_PER_POOL)
                .min(pool.memory.segment_bytes),
            pool,
            open_segment: 0,
            open_bytes: 0,
            seal_at: None,
            paused_until: Instant::now(),
        }
    }

    pub(crate) fn run(mut self, inbox: Receiver<WriterCommand>) {
        if let Err(error) = self.load() {
            self.fail(&error);
        }
        self.pool.loaded.send_replace(true);
        self.try_or_wipe(|writer| writer.make_room(0).map(drop));
        loop {
            let wait = self.seal_at.map(|at| at.saturating_duration_since(Instant::now()));
            match inbox.recv_timeout(wait.unwrap_or(Duration::MAX)) {
                Ok(WriterCommand::Insert { key, not_before, permit }) => {
                    thread::sleep(not_before.saturating_duration_since(Instant::now()));
                    self.try_or_wipe(|writer| writer.insert(&key));
                    self.pool.contents.lock().queued.remove(&key);
                    drop(permit);
                }
                Ok(WriterCommand::Delete { segment, key }) => {
                    self.try_or_wipe(|writer| writer.delete(segment, &key));
                }
                Ok(WriterCommand::MakeRoom) => {
                    self.try_or_wipe(|writer| writer.make_room(0).map(drop))
                }
                Ok(WriterCommand::Clear(_done)) => self.wipe(),
                Ok(WriterCommand::Persist(_done)) => self.try_or_wipe(Self::seal),
                Ok(WriterCommand::Compact(_done)) => self.try_or_wipe(Self::compact),
                Err(RecvTimeoutError::Timeout) => self.try_or_wipe(Self::seal),
                Ok(WriterCommand::Close) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.try_or_wipe(Self::seal);
        self.forget_all();
    }

    fn try_or_wipe(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = work(self) {
            self.fail(&error);
            self.paused_until = Instant::now() + PAUSE_AFTER_FAILURE;
        }
    }

    fn fail(&mut self, error: &Error) {
        tracing::warn!("disk cache {}: starting empty, after: {error}", self.pool.dir.display());
        self.pool.metrics.count_damage();
        self.wipe();
    }

    fn forget_all(&mut self) {
        self.pool.contents.lock().index = PoolIndex::new(self.pool.settings.capacity_bytes);
        *self.pool.database.write() = None;
        (self.open_bytes, self.seal_at) = (0, None);
    }

    fn wipe(&mut self) {
        self.forget_all();
        if let Err(error) = fs::remove_dir_all(&self.pool.dir)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("disk cache {}: {error}", self.pool.dir.display());
        }
        self.measure_disk_usage();
    }

    fn load(&mut self) -> Result<()> {
        if self.pool.settings.recover_mode == RecoverMode::None || !self.pool.dir.exists() {
            self.wipe();
            return Ok(());
        }
        let entries = self.with_database(PoolDatabase::entries)?;
        for (segment, key, value_bytes) in entries {
            let bytes = charge(&key, value_bytes);
            self.pool.contents.lock().index.insert(key, segment, bytes);
            self.open_segment = segment + 1;
        }
        self.measure_disk_usage();
        Ok(())
    }

    fn with_database<T>(&self, work: impl FnOnce(&PoolDatabase) -> Result<T>) -> Result<T> {
        if let Some(database) = self.pool.database.read().as_ref() {
            return work(database);
        }
        let PoolState { dir, settings, memory, .. } = &*self.pool;
        let database = PoolDatabase::open(dir, settings.capacity_bytes, memory.block_cache_bytes)?;
        let outcome = work(&database);
        *self.pool.database.write() = Some(database);
        outcome
    }

    fn insert(&mut self, key: &Key) -> Result<()> {
        let queued = self.pool.contents.lock().queued.get(key).map(|queued| queued.value.clone());
        let Some(value) = queued else { return Ok(()) };
        if Instant::now() < self.paused_until {
            return Ok(());
        }
        let bytes = charge(key, value.len() as u64);
        if self.open_bytes + bytes > self.segment_limit_bytes {
            self.seal()?;
        }
        if !self.make_room(bytes)? {
            return Ok(());
        }
        self.append(key, &value)?;
        let mut contents = self.pool.contents.lock();
        contents.index.insert(key.clone(), self.open_segment, bytes);
        match contents.queued.remove(key) {
            Some(queued) if queued.was_read => contents.index.touch(key),
            Some(_) => {}
            None => drop(contents.index.remove(key)),
        }
        Ok(())
    }

    fn append(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let bytes = charge(key, value.len() as u64);
        self.open_bytes += bytes;
        self.pool.database_bytes.fetch_add(bytes, SeqCst);
        self.seal_at.get_or_insert_with(|| Instant::now() + SEAL_AFTER);
        self.with_database(|database| database.put(self.open_segment, key, value))
    }

    fn delete(&mut self, segment: SegmentId, key: &[u8]) -> Result<()> {
        self.seal_at.get_or_insert_with(|| Instant::now() + SEAL_AFTER);
        self.with_database(|database| database.delete(segment, key))
    }

    fn seal(&mut self) -> Result<()> {
        if self.seal_at.take().is_some() {
            self.with_database(PoolDatabase::flush)?;
            self.open_segment += 1;
            self.open_bytes = 0;
            self.measure_disk_usage();
        }
        Ok(())
    }

    /// Reclaims segments to make room for `incoming_bytes`, and returns whether they now fit.
    fn make_room(&mut self, incoming_bytes: u64) -> Result<bool> {
        let capacity_bytes = self.pool.settings.capacity_bytes;
        let most_segments = 2 * capacity_bytes / self.segment_limit_bytes + SPARE_SEGMENTS;
        if self.pool.contents.lock().index.segment_count() as u64 > most_segments {
            self.seal()?;
            let cleaning = self.pool.contents.lock().index.choose_smallest();
            self.clean(&cleaning)?;
        }
        while self.pool.disk_bytes() + incoming_bytes > capacity_bytes
            || self.pool.contents.lock().index.entry_count() >= self.pool.memory.entries
        {
            self.seal()?;
            let cleaning = self.pool.contents.lock().index.choose_for_space();
            let Some(cleaning) = cleaning else {
                // No entry is left, so the space is taken by RocksDB's own bookkeeping.
                self.wipe();
                return Ok(self.pool.disk_bytes() + incoming_bytes <= capacity_bytes);
            };
            self.clean(&cleaning)?;
        }
        Ok(true)
    }

    fn clean(&mut self, cleaning: &CleaningPlan) -> Result<()> {
        for (segment, key) in &cleaning.survivors {
            let Some(value) = self.pool.read(*segment, key) else { continue };
            self.append(key, &value)?;
            let index = &mut self.pool.contents.lock().index;
            let removed_meanwhile = index.segment_of(key).is_none();
            index.insert(key.clone(), self.open_segment, charge(key, value.len() as u64));
            if removed_meanwhile {
                index.remove(key);
            }
        }
        self.seal()?;
        for &segment in &cleaning.segments {
            let evicted = self.pool.contents.lock().index.drop_segment(segment);
            self.pool.metrics.count_evictions(evicted);
            self.with_database(|database| database.drop_segment(segment))?;
        }
        self.measure_disk_usage();
        Ok(())
    }

    fn compact(&mut self) -> Result<()> {
        if self.pool.database.read().is_none() {
            return Ok(());
        }
        self.seal()?;
        let segments = self.pool.contents.lock().index.segment_count();
        for _ in 0..segments {
            let cleaning =
                self.pool.contents.lock().index.choose_emptier_than(COMPACT_BELOW_PERCENT);
            let Some(cleaning) = cleaning else { break };
            self.clean(&cleaning)?;
        }
        self.with_database(|database| {
            database.compact();
            Ok(())
        })?;
        self.measure_disk_usage();
        Ok(())
    }

    /// Sets `database_bytes` from the real sizes of the files, since the running estimate drifts.
    fn measure_disk_usage(&self) {
        let files = fs::read_dir(&self.pool.dir).into_iter().flatten().flatten();
        let bytes: u64 = (files.filter_map(|file| file.metadata().ok()))
            .map(|file| file.len().max(file.blocks() * 512))
            .sum();
        self.pool.database_bytes.store(bytes + self.open_bytes, SeqCst);
        self.pool.space_freed.notify_waiters();
    }
}
