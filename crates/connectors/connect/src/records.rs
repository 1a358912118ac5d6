//! Small records that a connector shares with every worker, and that outlive them all.

use std::{collections::HashMap, fmt::Debug};

use async_trait::async_trait;
use bytes::Bytes;
use noetl_core::Result;
use tokio::sync::Mutex;

/// A value, with a revision that changes when it does. A key with no value has revision 0.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub value: Bytes,
    pub revision: u64,
}

/// They are in meta's log and backups, so seal any secret, and give each value a version.
#[async_trait]
pub trait Records: Debug + Send + Sync {
    async fn get(&self, key: &str) -> Result<Record>;

    /// Sets or deletes a value that still has this revision, and returns the next. `None` if it has
    /// another.
    async fn swap(&self, key: &str, revision: u64, value: Option<Bytes>) -> Result<Option<u64>>;
}

/// For a command that works with no cluster. They are gone when it ends.
#[derive(Debug, Default)]
pub struct LocalRecords(Mutex<(HashMap<String, Record>, u64)>);

#[async_trait]
impl Records for LocalRecords {
    async fn get(&self, key: &str) -> Result<Record> {
        Ok(self.0.lock().await.0.get(key).cloned().unwrap_or_default())
    }

    async fn swap(&self, key: &str, revision: u64, value: Option<Bytes>) -> Result<Option<u64>> {
        let (records, latest) = &mut *self.0.lock().await;
        if records.get(key).map_or(0, |record| record.revision) != revision {
            return Ok(None);
        }
        *latest += 1;
        match value {
            Some(value) => records.insert(key.to_owned(), Record { value, revision: *latest }),
            None => records.remove(key),
        };
        Ok(Some(*latest))
    }
}
