//! A worker's disk cache: two RocksDB pools, and the [`Spill`] of writes that await their upload.
//!
//! Whatever a pool holds can be fetched again, so the pools keep no write-ahead log and are thrown
//! away if damaged. Data that exists nowhere else goes in the spill, as plain synced files that
//! count against the data pool's capacity. A key's value never changes.

mod database;
mod index;
mod metrics;
mod pool;
mod spill;
#[cfg(test)]
mod tests;
mod throttle;
mod writer;

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use bytes::Bytes;
use noetl_core::{Context, Error, Result, Settings};
use noetl_pb::PoolStats;

use pool::PoolHandle;
pub use spill::{Spill, SpillWriter};

/// The stored format's version. Another version's folder is left alone.
const FORMAT_FOLDER: &str = "v1";

/// One of the cache's two parts. Each has its own capacity, so bulk data cannot evict metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    /// Indexes, filters and other small records.
    Meta,
    /// Blocks and payloads.
    Data,
}

impl Pool {
    fn name(self) -> &'static str {
        match self {
            Self::Meta => "meta",
            Self::Data => "data",
        }
    }
}

impl FromStr for Pool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = [Self::Meta, Self::Data].into_iter().find(|pool| pool.name() == name);
        found.ok_or_else(|| Error::invalid(format!("a pool is `meta` or `data`, not `{name}`")))
    }
}

/// A handle to a worker's disk cache. Clones share it.
#[derive(Clone)]
pub struct DiskCache(Arc<CacheInner>);

struct CacheInner {
    dir: PathBuf,
    meta: PoolHandle,
    data: PoolHandle,
    spill: Spill,
    /// The folder's lock. It is the last field, so that it is released after the pools have closed.
    lock: File,
}

impl DiskCache {
    /// Opens a worker's private folder. The pools load in the background, and reads wait for that.
    pub fn open(dir: &Path, settings: &Settings) -> Result<Self> {
        let dir = dir.join(FORMAT_FOLDER);
        let place = || format!("disk cache {}", dir.display());
        fs::create_dir_all(&dir).with_context(place)?;
        let lock = File::create(dir.join("lock")).with_context(place)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(Error::conflict(format!("{} is in use by another worker", place())));
            }
            Err(TryLockError::Error(error)) => return Err(error).with_context(place),
        }
        let memory = settings.memory_limit().cache_pool();
        let meta = PoolHandle::open(Pool::Meta, &dir, settings.meta_pool(), memory)?;
        let data = PoolHandle::open(Pool::Data, &dir, settings.data_pool(), memory)?;
        let spill = Spill::open(dir.join("spill"), data.state()).with_context(place)?;
        Ok(Self(Arc::new(CacheInner { dir, meta, data, spill, lock })))
    }

    /// The folder that is this worker's alone.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// A damaged entry is dropped, and reads as a miss.
    pub async fn get(&self, pool: Pool, key: &[u8]) -> Option<Bytes> {
        self.pool(pool).state().get(key).await
    }

    /// Like `get` for each key, on one thread.
    pub async fn get_many(&self, pool: Pool, keys: Vec<Vec<u8>>) -> Vec<Option<Bytes>> {
        self.pool(pool).state().get_many(keys).await
    }

    /// On a miss, awaits `fetch` and passes its value to `offer`. Concurrent callers share one
    /// fetch.
    pub async fn get_or_fetch(
        &self,
        pool: Pool,
        key: &[u8],
        fetch: impl Future<Output = Result<Bytes>> + Send,
    ) -> Result<Bytes> {
        self.pool(pool).state().get_or_fetch(key, fetch).await
    }

    /// Whether the key is cached. It counts as neither a hit nor a miss.
    pub fn contains(&self, pool: Pool, key: &[u8]) -> bool {
        self.pool(pool).state().contains(key)
    }

    /// Caches a value in the background, unless the pool is behind or over its insert rate.
    pub fn offer(&self, pool: Pool, key: &[u8], value: Bytes) {
        self.pool(pool).state().offer(key, value);
    }

    /// Like `offer`, but waits for the rate limit and the queue instead of dropping the value.
    pub async fn insert(&self, pool: Pool, key: &[u8], value: Bytes) {
        let pool = self.pool(pool).state();
        if pool.admits(value.len() as u64) && !pool.contains(key) {
            pool.throttle.acquire(value.len() as u64).await;
            pool.insert(key, value).await;
        }
    }

    pub fn remove(&self, pool: Pool, key: &[u8]) {
        self.pool(pool).state().remove(key);
    }

    /// Forgets the keys that start with `prefix`, in both pools, without scanning the others. Their
    /// space is the first to be reclaimed. They stay on disk until then, and a restart finds them
    /// there.
    pub fn forget_prefix(&self, prefix: &[u8]) {
        for pool in [&self.0.meta, &self.0.data] {
            pool.state().contents.lock().forget_prefix(prefix);
        }
    }

    /// Whether the pool wants new runs of this LSM level loaded ahead of use.
    pub fn refills(&self, pool: Pool, level: u32) -> bool {
        level < u8::BITS && self.pool(pool).state().settings.refill_levels >> level & 1 == 1
    }

    pub fn spill(&self) -> &Spill {
        &self.0.spill
    }

    /// The meta pool's figures, then the data pool's.
    pub fn stats(&self) -> Vec<PoolStats> {
        vec![self.0.meta.state().stats(), self.0.data.state().stats()]
    }

    /// Gives back the space of removed entries, and merges the pool's files.
    pub async fn compact(&self, pool: Pool) {
        self.pool(pool).state().send_and_wait(writer::WriterCommand::Compact).await;
    }

    /// Returns once everything offered so far would survive a crash.
    pub async fn persist(&self) {
        let [meta, data] = [&self.0.meta, &self.0.data].map(PoolHandle::state);
        tokio::join!(
            meta.send_and_wait(writer::WriterCommand::Persist),
            data.send_and_wait(writer::WriterCommand::Persist)
        );
    }

    /// Persists the pools and frees the folder, as dropping the last handle does. Call it before
    /// the process exits. Afterwards every read misses.
    pub async fn close(&self) {
        let cache = self.clone();
        let closing = tokio::task::spawn_blocking(move || {
            cache.0.meta.begin_close();
            cache.0.data.close();
            cache.0.meta.close();
            let _ = cache.0.lock.unlock();
        });
        let _ = closing.await;
    }

    fn pool(&self, pool: Pool) -> &PoolHandle {
        match pool {
            Pool::Meta => &self.0.meta,
            Pool::Data => &self.0.data,
        }
    }
}
