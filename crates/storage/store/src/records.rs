//! The store's records in the registry. Each is a format version byte, then JSON.
//!
//! - `result/ref/<path of the ref>`: an [`Entry`].
//! - `result/blob/<sha256>`: a [`Blob`], shared by the entries with those bytes.
//! - `result/expiry/<microseconds>/<path of the ref>`: the ref, so that the due ones list first.
//!
//! Results' records are copied to the disk cache's meta pool. Another worker's delete does not
//! reach that copy, so it is used only when meta does not answer.

use std::{pin::pin, sync::Arc, time::Duration};

use async_stream::try_stream;
use bytes::Bytes;
use futures::stream::BoxStream;
use noetl_cache::{DiskCache, Pool};
use noetl_core::{Error, Result};
use noetl_pb::{LookupRequest, Record, TransactRequest};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Envelope, Registry, payload::Fingerprint, uri::Uri};

const FORMAT_VERSION: u8 = 1;
pub(crate) const ENTRIES: &str = "result/ref/";
pub(crate) const BLOBS: &str = "result/blob/";
pub(crate) const EXPIRIES: &str = "result/expiry/";
/// How often a change is tried again after losing a race for a record.
const ATTEMPTS: u32 = 50;
/// How long a read waits for meta before it tries the meta pool.
const META_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The envelope without its preview, which would put payload bytes in meta.
    pub(crate) envelope: Envelope,
    pub(crate) step: String,
    pub(crate) created_micros: i64,
    pub(crate) place: Location,
}

/// Where a result's bytes are.
#[derive(Clone, Serialize, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Location {
    /// Under its hash, in the disk cache and the cloud tier.
    Blob,
    /// In the named worker's memory or DuckDB file.
    Worker(String),
    /// Under this key in NATS or a bucket.
    Key(String),
    /// In Postgres, under its ref.
    Row,
    /// In the record itself, as Base64.
    Inline(String),
}

/// The record that maps a payload's hash to its object, and counts the results that share it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blob {
    /// The object's name. It is never reused, so deleting an unmapped object can harm no later put.
    pub(crate) object: String,
    /// The worker that has the only copy, until it is uploaded.
    pub(crate) holder: Option<String>,
    pub(crate) refs: u64,
}

/// A record, with the registry revision at which it was last written.
#[derive(Clone)]
pub(crate) struct Versioned<T> {
    pub(crate) value: T,
    pub(crate) revision: u64,
}

impl Entry {
    pub(crate) fn uri(&self) -> Result<Uri> {
        Uri::parse(&self.envelope.uri)
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let meta = &self.envelope.meta;
        Fingerprint { sha256: meta.sha256.clone().unwrap_or_default(), bytes: meta.bytes }
    }

    pub(crate) fn set_fingerprint(&mut self, fingerprint: Fingerprint) {
        self.envelope.meta.sha256 = Some(fingerprint.sha256);
        self.envelope.meta.bytes = fingerprint.bytes;
    }

    fn expiry_key(&self, uri: &Uri) -> Option<String> {
        Some(format!("{EXPIRIES}{:020}/{}", self.envelope.expires_micros()?, uri.path()))
    }
}

/// Changes that take effect together, if no record that they were based on has changed.
#[derive(Default)]
pub(crate) struct RecordTransaction(TransactRequest);

impl RecordTransaction {
    pub(crate) fn add_entry(&mut self, entry: &Entry) -> Result<()> {
        let uri = entry.uri()?;
        if let Some(key) = entry.expiry_key(&uri) {
            self.0.put.insert(key, encode(&entry.envelope.uri)?);
        }
        self.0.expect.insert(entry_key(&uri), 0);
        self.0.put.insert(entry_key(&uri), encode(entry)?);
        Ok(())
    }

    pub(crate) fn remove_entry(&mut self, entry: &Versioned<Entry>) -> Result<()> {
        let uri = entry.value.uri()?;
        self.0.expect.insert(entry_key(&uri), entry.revision);
        self.0.delete.extend(entry.value.expiry_key(&uri).into_iter().chain([entry_key(&uri)]));
        Ok(())
    }

    /// Writes a blob's record, or deletes it if it has no refs. `revision` is 0 for a new blob.
    pub(crate) fn set_blob(&mut self, sha256: &str, revision: u64, blob: &Blob) -> Result<()> {
        let key = format!("{BLOBS}{sha256}");
        self.0.expect.insert(key.clone(), revision);
        if blob.refs == 0 {
            self.0.delete.push(key);
        } else {
            self.0.put.insert(key, encode(blob)?);
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct Records {
    pub(crate) registry: Arc<dyn Registry>,
    pub(crate) cache: DiskCache,
}

impl Records {
    pub(crate) async fn entry(&self, uri: &Uri) -> Result<Option<Versioned<Entry>>> {
        self.get(entry_key(uri)).await
    }

    /// Looks a result up for reading: in meta, or in the disk cache while meta does not answer.
    pub(crate) async fn resolve(&self, uri: &Uri) -> Result<Option<Entry>> {
        let key = entry_key(uri);
        let mut lookup = pin!(self.lookup(key.clone()));
        let prompt = tokio::time::timeout(META_TIMEOUT, &mut lookup).await.ok();
        let is_silent =
            prompt.as_ref().is_none_or(|answer| answer.as_ref().is_err_and(Error::is_transient));
        // A cached value must never change, and only our own refs, unlike Python's, are never
        // reused.
        if is_silent
            && uri.is_native()
            && let Some(value) = self.cache.get(Pool::Meta, key.as_bytes()).await
        {
            return Ok(Some(decode(&Record { key, value, revision: 0 })?.value));
        }
        let answer = match prompt {
            Some(answer) => answer,
            None => lookup.await,
        };
        let Some(record) = answer? else {
            self.cache.remove(Pool::Meta, key.as_bytes());
            return Ok(None);
        };
        let entry = decode(&record)?.value;
        self.cache.offer(Pool::Meta, key.as_bytes(), record.value);
        Ok(Some(entry))
    }

    pub(crate) async fn blob(&self, sha256: &str) -> Result<Option<Versioned<Blob>>> {
        self.get(format!("{BLOBS}{sha256}")).await
    }

    async fn get<T: DeserializeOwned>(&self, key: String) -> Result<Option<Versioned<T>>> {
        self.lookup(key).await?.as_ref().map(decode).transpose()
    }

    async fn lookup(&self, key: String) -> Result<Option<Record>> {
        Ok(self.registry.lookup(LookupRequest { key, ..Default::default() }).await?.records.pop())
    }

    pub(crate) fn scan<T>(&self, prefix: String) -> BoxStream<'static, Result<Versioned<T>>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let registry = self.registry.clone();
        Box::pin(try_stream! {
            let mut request = LookupRequest { key: prefix, prefix: true, after: String::new() };
            loop {
                let page = registry.lookup(request.clone()).await?;
                for record in &page.records {
                    yield decode(record)?;
                }
                match page.records.last() {
                    Some(last) if page.more => request.after.clone_from(&last.key),
                    _ => break,
                }
            }
        })
    }

    /// Commits a transaction. Returns false if a record that it was based on has changed.
    pub(crate) async fn apply(&self, change: RecordTransaction) -> Result<bool> {
        // Drop cached copies first, since a delete that gets no answer may still have been applied.
        for key in change.0.delete.iter().filter(|key| key.starts_with(ENTRIES)) {
            self.cache.remove(Pool::Meta, key.as_bytes());
        }
        let mut added = change.0.put.clone();
        added.retain(|key, _| key.starts_with(ENTRIES));
        let applied = self.registry.transact(change.0).await?.applied;
        if applied {
            for (key, value) in added {
                self.cache.offer(Pool::Meta, key.as_bytes(), value);
            }
        }
        Ok(applied)
    }
}

/// Backs off between attempts at a contended transaction, and fails after [`ATTEMPTS`] of them.
#[derive(Default)]
pub(crate) struct ConflictRetries(u32);

impl ConflictRetries {
    pub(crate) async fn back_off(&mut self) -> Result<()> {
        self.0 += 1;
        if self.0 == ATTEMPTS {
            return Err(Error::unavailable("too many workers are changing one result at once"));
        }
        let millis = rand::random_range(0..=2 * u64::from(self.0));
        tokio::time::sleep(Duration::from_millis(millis)).await;
        Ok(())
    }
}

fn entry_key(uri: &Uri) -> String {
    format!("{ENTRIES}{}", uri.path())
}

fn encode(value: &impl Serialize) -> Result<Bytes> {
    let mut bytes = vec![FORMAT_VERSION];
    serde_json::to_writer(&mut bytes, value).map_err(Error::internal)?;
    Ok(bytes.into())
}

fn decode<T: DeserializeOwned>(record: &Record) -> Result<Versioned<T>> {
    let json = record.value.strip_prefix(&[FORMAT_VERSION]);
    let value = json.and_then(|json| serde_json::from_slice(json).ok()).ok_or_else(|| {
        Error::corrupt(format!(
            "record `{}` has a format that this version cannot read",
            record.key
        ))
    })?;
    Ok(Versioned { value, revision: record.revision })
}
