//! Meta's directory: a lock, a small file that names the format and the node, and a RocksDB.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Write},
    path::Path,
    sync::Arc,
};

use noetl_core::{Context, Error, Result};
use rocksdb::{DB, DBCompressionType, LogLevel, Options, WriteBatch, WriteOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    member_of,
    membership::new_node,
    network::{decode, encode},
};
use crate::state::FORMAT_VERSION;

#[derive(Clone)]
pub(crate) struct Disk(Arc<Open>);

struct Open {
    db: DB,
    node: u64,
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
    pub(crate) fn open(data_dir: &Path, member: u16) -> Result<Self> {
        let dir = data_dir.join("meta");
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
        let node = identify(&dir, member).with_context(place)?;

        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_compression_type(DBCompressionType::Lz4);
        options.set_write_buffer_size(4 << 20);
        options.set_max_file_opening_threads(1);
        options.set_log_level(LogLevel::Warn);
        options.set_keep_log_file_num(2);
        options.set_stats_dump_period_sec(0);
        let db = DB::open(&options, dir.join("raft")).map_err(storage_error).with_context(place)?;
        Ok(Self(Arc::new(Open { db, node, _lock: lock })))
    }

    pub(crate) fn node(&self) -> u64 {
        self.0.node
    }

    /// Whether nothing else holds the directory open.
    pub(crate) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.db().iterator(rocksdb::IteratorMode::Start).next().is_none()
    }

    pub(super) fn db(&self) -> &DB {
        &self.0.db
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        self.db().get_pinned(key).map_err(storage_error)?.map(|json| decode(&json)).transpose()
    }

    /// Durable on return.
    pub(super) async fn write(&self, batch: WriteBatch) -> Result<()> {
        let disk = self.clone();
        tokio::task::spawn_blocking(move || {
            let mut options = WriteOptions::default();
            options.set_sync(true);
            disk.db().write_opt(batch, &options).map_err(storage_error)
        })
        .await?
    }
}

/// This disk's node id, which is drawn when the disk is first used.
fn identify(dir: &Path, member: u16) -> Result<u64> {
    let path = dir.join("format.json");
    let identity: Identity = match fs::read(&path) {
        Ok(json) => decode(&json).context(path.display())?,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        Err(_) if dir.join("raft").exists() => {
            return Err(Error::corrupt(format!("{} is missing", path.display())));
        }
        Err(_) => {
            let identity = Identity { format_version: FORMAT_VERSION, node: new_node(member) };
            let draft = path.with_extension("new");
            let mut file = File::create(&draft)?;
            file.write_all(&encode(&identity))?;
            file.sync_all()?;
            fs::rename(draft, &path)?;
            File::open(dir)?.sync_all()?;
            File::open(dir.join(".."))?.sync_all()?;
            identity
        }
    };
    if identity.format_version != FORMAT_VERSION {
        return Err(Error::corrupt(format!(
            "its catalog has format version {}, and this NoETL reads version {FORMAT_VERSION}",
            identity.format_version
        )));
    }
    match member_of(identity.node) {
        owner if owner == member => Ok(identity.node),
        owner => Err(Error::invalid(format!("it belongs to meta member {owner}, not {member}"))),
    }
}
