//! Meta's directory: a lock, a file that names the format and the node, the RocksDB that holds the
//! Raft log, and the count of writes to it.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Write},
    path::Path,
    sync::Arc,
};

use noetl_core::{Context, Error, Result};
use parking_lot::Mutex;
use rocksdb::{DB, DBCompressionType, LogLevel, Options, WriteBatch, WriteOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    integrity::{self, Condition},
    member_of,
    membership::new_node,
    network::{decode, encode},
    write_count::WriteCount,
};

/// The version of the directory and of its log's entries. Snapshots carry a version of their own.
/// Version 2 only adds to version 1, so a directory is upgraded by changing its number.
const DIRECTORY_VERSION: u32 = 2;
const FOLDER: &str = "meta";
const IDENTITY_FILE: &str = "format.json";
const DATABASE: &str = "raft";
/// The key of the number of the last synced write.
pub(super) const WRITE_COUNT: &[u8] = b"write-count";

#[derive(Clone)]
pub(crate) struct Disk(Arc<OpenDisk>);

struct OpenDisk {
    db: DB,
    node: u64,
    writes: Mutex<WriteCount>,
    /// Declared last, so that it is released after the database has closed.
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    format_version: u32,
    #[serde(default)]
    node: u64,
}

pub(super) fn storage_error(error: rocksdb::Error) -> Error {
    match error.kind() {
        rocksdb::ErrorKind::Corruption => Error::corrupt(error),
        _ => Error::failed(error),
    }
}

impl Disk {
    /// Whether a member has ever used this data directory.
    pub(crate) fn exists(data_dir: &Path) -> bool {
        [IDENTITY_FILE, DATABASE].iter().any(|name| data_dir.join(FOLDER).join(name).exists())
    }

    /// Opens the directory of a member that has no peers to recover from.
    pub(crate) fn open(data_dir: &Path, member: u16) -> Result<Self> {
        Self::open_member(data_dir, member, false)
    }

    /// Refuses a directory that has lost an acknowledged write, and leaves it as it is.
    pub(crate) fn open_member(data_dir: &Path, member: u16, has_peers: bool) -> Result<Self> {
        let dir = data_dir.join(FOLDER);
        let place = || format!("data directory {}", data_dir.display());
        fs::create_dir_all(&dir).with_context(place)?;
        let lock = File::options().create(true).append(true).open(dir.join("lock"));
        let lock = lock.with_context(place)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error).with_context(place),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::failed(format!(
                    "{} is in use by another NoETL process: wait for it, reach it with --server, \
                     or choose another --data-dir",
                    place()
                )));
            }
        }
        let node = match read_identity(&dir, member).with_context(place)? {
            Some(Identity { format_version, node }) if is_usable(&dir, has_peers)? => {
                if format_version != DIRECTORY_VERSION {
                    write_identity(&dir, node).with_context(place)?;
                }
                node
            }
            _ => create_identity(&dir, member).with_context(place)?,
        };

        let mut options = db_options();
        options.create_if_missing(true);
        let db = DB::open(&options, dir.join(DATABASE));
        let db = db.map_err(storage_error).with_context(place)?;
        // A count of 0 in the file means that the database may not exist yet.
        let count = match get(&db, WRITE_COUNT)? {
            Some(count) => count,
            None => write_synced(&db, WriteBatch::default(), 1).map(|()| 1).with_context(place)?,
        };
        let writes = Mutex::new(WriteCount::open(&dir, count).with_context(place)?);
        Ok(Self(Arc::new(OpenDisk { db, node, writes, _lock: lock })))
    }

    pub(crate) fn node(&self) -> u64 {
        self.0.node
    }

    /// Whether nothing else holds the directory open.
    pub(crate) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Whether it holds no log, vote or snapshot.
    pub(crate) fn is_empty(&self) -> bool {
        let mut records = self.db().iterator(rocksdb::IteratorMode::Start);
        records.all(|record| record.is_ok_and(|(key, _)| *key == *WRITE_COUNT))
    }

    pub(super) fn db(&self) -> &DB {
        &self.0.db
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        get(self.db(), key)
    }

    /// Durable on return.
    pub(super) async fn write(&self, batch: WriteBatch) -> Result<()> {
        let disk = self.clone();
        tokio::task::spawn_blocking(move || {
            let mut writes = disk.0.writes.lock();
            let count = writes.get() + 1;
            write_synced(disk.db(), batch, count)?;
            writes.set(count)
        })
        .await?
    }
}

pub(super) fn db_options() -> Options {
    let mut options = Options::default();
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_write_buffer_size(4 << 20);
    options.set_max_file_opening_threads(1);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.set_stats_dump_period_sec(0);
    options
}

pub(super) fn get<T: DeserializeOwned>(db: &DB, key: &[u8]) -> Result<Option<T>> {
    db.get_pinned(key).map_err(storage_error)?.map(|json| decode(&json)).transpose()
}

fn write_synced(db: &DB, mut batch: WriteBatch, count: u64) -> Result<()> {
    batch.put(WRITE_COUNT, encode(&count));
    let mut options = WriteOptions::default();
    options.set_sync(true);
    db.write_opt(batch, &options).map_err(storage_error)
}

/// Checks the log. Returns false if it had to be set aside, and the member must join as a new node.
fn is_usable(dir: &Path, has_peers: bool) -> Result<bool> {
    let database = dir.join(DATABASE);
    let checked = WriteCount::read(dir).and_then(|count| match count {
        Some(0) => Ok(Condition::Whole),
        count => integrity::check(&database, count),
    });
    let cause = match checked {
        Ok(Condition::Whole) => return Ok(true),
        // It has lost entries that it acknowledged, so it must not vote again under its node id.
        Ok(Condition::InterruptedInstall) if has_peers => {
            let aside = dir.join(format!("{DATABASE}.interrupted-{}", noetl_core::now_micros()));
            fs::rename(&database, &aside).context(database.display())?;
            tracing::warn!(
                "a crash interrupted the install of a snapshot, so this member joins again as an \
                 empty one; its old log is in {}, which may be deleted",
                aside.display()
            );
            return Ok(false);
        }
        Ok(Condition::InterruptedInstall) => Error::corrupt(format!(
            "{} lacks the snapshot that its log starts from",
            database.display()
        )),
        Err(error) => error,
    };
    let remedy = if has_peers {
        "If the other members are sound, move that folder away and start this one again: they \
         will rebuild it"
    } else {
        "Put back an undamaged copy of that folder, or move it away and run `noetl-meta restore`"
    };
    let message =
        format!("{cause}. Meta will not start, and {} is unchanged. {remedy}", dir.display());
    Err(Error::new(cause.kind(), message))
}

/// This directory's version and node id, or `None` if it has never been used.
fn read_identity(dir: &Path, member: u16) -> Result<Option<Identity>> {
    let path = dir.join(IDENTITY_FILE);
    let identity: Identity = match fs::read(&path) {
        Ok(json) => decode(&json).context(path.display())?,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        Err(_) if dir.join(DATABASE).exists() || WriteCount::read(dir)? > Some(0) => {
            return Err(Error::corrupt(format!("{} is missing", path.display())));
        }
        Err(_) => return Ok(None),
    };
    if !(1..=DIRECTORY_VERSION).contains(&identity.format_version) {
        return Err(Error::corrupt(format!(
            "its catalog has format version {}, and this NoETL reads up to {DIRECTORY_VERSION}",
            identity.format_version
        )));
    }
    match member_of(identity.node) {
        owner if owner == member => Ok(Some(identity)),
        owner => Err(Error::invalid(format!("it belongs to meta member {owner}, not {member}"))),
    }
}

/// Draws a node id for a directory that has no log.
fn create_identity(dir: &Path, member: u16) -> Result<u64> {
    let path = dir.join(IDENTITY_FILE);
    // An earlier id goes first, so that no crash can leave it beside a count of 0.
    if path.exists() {
        fs::remove_file(&path)?;
    }
    WriteCount::open(dir, 0)?;
    let node = new_node(member);
    write_identity(dir, node)?;
    File::open(dir.join(".."))?.sync_all()?;
    Ok(node)
}

fn write_identity(dir: &Path, node: u64) -> Result<()> {
    let identity = Identity { format_version: DIRECTORY_VERSION, node };
    write_atomically(&dir.join(IDENTITY_FILE), &encode(&identity))
}

/// The file appears whole or not at all, and is durable on return.
pub(super) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = path.with_extension("new");
    let mut file = File::create(&temporary)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    Ok(File::open(path.with_file_name("."))?.sync_all()?)
}
