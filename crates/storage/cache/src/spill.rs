//! Writes that are safe on this disk and not yet in the cloud tier.
//!
//! Each is one synced file. It is pinned: it takes its space from the data pool, and neither
//! eviction, a cold start nor damage to RocksDB removes it. Only its uploader does.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{
        self,
        ErrorKind::{QuotaExceeded, StorageFull},
    },
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

use bytes::Bytes;
use noetl_core::{Context, Error, KB, MB, Result};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use crate::{pool::PoolState, writer::WriterCommand};

/// How long a writer waits for room while no upload frees any.
const FULL_TIMEOUT: Duration = Duration::from_secs(10);
const BLOCK_BYTES: u64 = 4 * KB;

/// The folder of files that await their upload. Clones share it.
#[derive(Clone)]
pub struct Spill(Arc<SpillInner>);

struct SpillInner {
    dir: PathBuf,
    pool: Arc<PoolState>,
    pinned: Mutex<HashMap<String, Reservation>>,
}

/// A share of the data pool's capacity, given back on drop.
struct Reservation {
    pool: Arc<PoolState>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.pinned_bytes.fetch_sub(self.bytes, SeqCst);
        self.pool.space_freed.notify_waiters();
    }
}

impl Spill {
    pub(crate) fn open(dir: PathBuf, pool: &Arc<PoolState>) -> io::Result<Self> {
        let mut pinned = HashMap::new();
        if dir.exists() {
            for entry in fs::read_dir(&dir)? {
                let entry = entry?;
                let bytes = entry.metadata()?.len().next_multiple_of(BLOCK_BYTES);
                pool.pinned_bytes.fetch_add(bytes, SeqCst);
                let name = entry.file_name().to_string_lossy().into_owned();
                pinned.insert(name, Reservation { pool: pool.clone(), bytes });
            }
        }
        Ok(Self(Arc::new(SpillInner { dir, pool: pool.clone(), pinned: Mutex::new(pinned) })))
    }

    /// Whether a payload of this size is cached at all. A larger one must stream through.
    pub fn admits(&self, bytes: u64) -> bool {
        self.0.pool.admits(bytes)
    }

    /// The names of all pinned files. After a crash, one may be a write that never finished.
    pub fn names(&self) -> Vec<String> {
        self.0.pinned.lock().keys().cloned().collect()
    }

    pub fn holds(&self, name: &str) -> bool {
        self.0.pinned.lock().contains_key(name)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.dir.join(name)
    }

    /// Counts a read that a pinned file served as a hit of the data pool.
    pub fn count_hit(&self) {
        self.0.pool.metrics.count_read(true);
    }

    /// Starts a file. `name` is a plain file name that nobody else is writing.
    pub fn create(&self, name: &str) -> SpillWriter {
        SpillWriter {
            spill: self.clone(),
            name: name.to_owned(),
            file: None,
            written_bytes: 0,
            reservation: Reservation { pool: self.0.pool.clone(), bytes: 0 },
        }
    }

    /// Caches a value that has been uploaded. It skips the insert rate, which the spill write paid.
    pub async fn keep_cached(&self, key: &[u8], value: Bytes) {
        if !self.0.pool.contains(key) {
            self.0.pool.insert(key, value).await;
        }
    }

    /// Deletes a file that is uploaded, or no longer wanted.
    pub async fn release(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        match tokio::fs::remove_file(&path).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error).context(path.display());
            }
            _ => self.0.pinned.lock().remove(name),
        };
        Ok(())
    }
}

/// A file being written. Dropping it unfinished deletes the file.
pub struct SpillWriter {
    spill: Spill,
    name: String,
    file: Option<File>,
    written_bytes: u64,
    reservation: Reservation,
}

impl SpillWriter {
    /// Appends, within the pool's insert rate and capacity.
    pub async fn write(mut self, bytes: Bytes) -> Result<Self> {
        self.reserve(bytes.len() as u64).await?;
        spawn_blocking(move || match self.append(&bytes) {
            Ok(()) => Ok(self),
            Err(error) => Err(self.failure(error)),
        })
        .await?
    }

    /// Appends the last bytes, and returns once the file would survive a power cut as `name`.
    pub async fn finish(mut self, last: Bytes, name: String) -> Result<()> {
        self.reserve(last.len() as u64).await?;
        spawn_blocking(move || self.commit(&last, name).map_err(|error| self.failure(error)))
            .await?
    }

    /// If the disk is full, empties the data pool, whose entries can be fetched again, and retries.
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.write_at_end(bytes) {
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => {
                let (done, cleared) = oneshot::channel();
                self.reservation.pool.send(WriterCommand::Clear(done));
                let _ = cleared.blocking_recv();
                self.write_at_end(bytes)
            }
            written => written,
        }
    }

    fn write_at_end(&mut self, bytes: &[u8]) -> io::Result<()> {
        let offset = self.written_bytes - bytes.len() as u64;
        self.file()?.write_all_at(bytes, offset)
    }

    fn file(&mut self) -> io::Result<&File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                create_folder(&self.spill.0.dir)?;
                File::create(self.spill.path(&self.name))?
            }
        };
        Ok(self.file.insert(file))
    }

    fn commit(&mut self, last: &[u8], name: String) -> io::Result<()> {
        self.append(last)?;
        let (spill, keeps_name) = (self.spill.clone(), name == self.name);
        let sync_folder = || File::open(&spill.0.dir)?.sync_all();
        let file = self.file()?;
        if keeps_name {
            // Sync the file and the folder concurrently, to wait for the disk only once.
            thread::scope(|scope| {
                let folder = thread::Builder::new().spawn_scoped(scope, sync_folder)?;
                file.sync_data()?;
                folder.join().map_err(|_| io::Error::other("syncing the folder failed"))?
            })?;
        } else {
            file.sync_data()?;
            fs::rename(spill.path(&self.name), spill.path(&name))?;
            self.name.clone_from(&name);
            sync_folder()?;
        }
        self.file = None;
        let reservation = Reservation {
            pool: self.reservation.pool.clone(),
            bytes: std::mem::take(&mut self.reservation.bytes),
        };
        self.spill.0.pinned.lock().insert(name, reservation);
        Ok(())
    }

    fn failure(&self, error: io::Error) -> Error {
        Error::from(error).context(format!("disk cache {}", self.spill.0.dir.display()))
    }

    async fn reserve(&mut self, bytes: u64) -> Result<()> {
        let pool = self.reservation.pool.clone();
        let capacity = pool.settings.capacity_bytes;
        pool.throttle.acquire(bytes).await;
        pool.until_loaded().await;
        self.written_bytes += bytes;
        let needed = self.written_bytes.next_multiple_of(BLOCK_BYTES) - self.reservation.bytes;
        let fits = |pinned: u64| Some(pinned + needed).filter(|pinned| *pinned <= capacity);
        wait_for(&pool, || pool.pinned_bytes.fetch_update(SeqCst, SeqCst, fits).is_ok()).await?;
        self.reservation.bytes += needed;
        if pool.disk_bytes() > capacity && pool.send(WriterCommand::MakeRoom) {
            // Eviction may lag by an eighth of the capacity, so that most writes never wait for it.
            wait_for(&pool, || pool.disk_bytes() <= capacity + capacity / 8).await?;
        }
        Ok(())
    }
}

impl Drop for SpillWriter {
    fn drop(&mut self) {
        if self.file.is_some() {
            let _ = fs::remove_file(self.spill.path(&self.name));
        }
    }
}

async fn wait_for(pool: &PoolState, has_room: impl Fn() -> bool) -> Result<()> {
    let mut deadline = Instant::now() + FULL_TIMEOUT;
    loop {
        let freed = pin!(pool.space_freed.notified());
        let pinned = pool.pinned_bytes.load(SeqCst);
        if has_room() {
            return Ok(());
        }
        if timeout_at(deadline, freed).await.is_err() {
            return Err(Error::unavailable(format!(
                "the disk cache is full: {} KB of its {} MB await upload to the cloud tier, and \
                 none has gone in {} s. Restore the cloud tier, or raise \
                 NOETL_STORAGE_LOCAL_DATA_CACHE_CAPACITY_MB",
                pinned / KB,
                pool.settings.capacity_bytes / MB,
                FULL_TIMEOUT.as_secs(),
            )));
        }
        if pool.pinned_bytes.load(SeqCst) < pinned {
            deadline = Instant::now() + FULL_TIMEOUT;
        }
    }
}

/// Makes the folder, and syncs the folders above it, any of which may be new.
fn create_folder(dir: &Path) -> io::Result<()> {
    if !dir.is_dir() {
        fs::create_dir_all(dir)?;
        // A folder that this process cannot open is not one that it created, and needs no sync.
        for above in dir.ancestors().skip(1).map_while(|above| File::open(above).ok()).take(4) {
            above.sync_all()?;
        }
    }
    Ok(())
}
