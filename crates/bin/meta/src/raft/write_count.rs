//! The number of synced writes to the Raft log, kept in a file outside RocksDB.
//!
//! RocksDB cannot tell a write that a crash cut short from an acknowledged one that was damaged or
//! lost later. Each write therefore stores its number in the database and, once that is synced and
//! before it is acknowledged, in this file. A database with a lower number has lost a write.
//!
//! The file is not synced, which would double the cost of a commit. It is exact after `kill -9`,
//! and after a power cut it may be behind the database but never ahead.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::Path,
};

use noetl_core::{Context, Error, Result};

use super::disk::write_atomically;

const FILE_NAME: &str = "write-count";
const VERSION: u32 = 1;

pub(super) struct WriteCount {
    file: File,
    count: u64,
}

impl WriteCount {
    /// `None` for a directory from a release that kept no count.
    pub(super) fn read(dir: &Path) -> Result<Option<u64>> {
        let path = dir.join(FILE_NAME);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.context(path.display())?,
        };
        let count = bytes.get(4..).and_then(<[u8]>::first_chunk).map(|n| u64::from_le_bytes(*n));
        match count {
            Some(count) if bytes == record(count) => Ok(Some(count)),
            _ => Err(Error::corrupt(format!(
                "{} is damaged, or is from a newer NoETL",
                path.display()
            ))),
        }
    }

    /// Opens the file, which is created with `count` if it is missing.
    pub(super) fn open(dir: &Path, count: u64) -> Result<Self> {
        let path = dir.join(FILE_NAME);
        if !path.exists() {
            write_atomically(&path, &record(count))?;
        }
        let mut opened = Self { file: File::options().write(true).open(path)?, count };
        opened.set(count)?;
        Ok(opened)
    }

    pub(super) fn get(&self) -> u64 {
        self.count
    }

    pub(super) fn set(&mut self, count: u64) -> Result<()> {
        self.count = count;
        Ok(self.file.write_all_at(&record(count), 0)?)
    }
}

/// The version, the count and a CRC-32 of both. It fits one sector, so it is never torn.
fn record(count: u64) -> Vec<u8> {
    let mut bytes = [&VERSION.to_le_bytes()[..], &count.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}
