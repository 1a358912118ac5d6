//! The background task that deletes expired results, and bytes that no record leads to.

use std::{collections::HashSet, future::ready, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use noetl_core::{Result, now_micros};
use noetl_pb::CollectResultsResponse;
use object_store::ObjectStore;

use crate::{
    ResultStore, blobs,
    lifecycle::delete_object,
    records::{BLOBS, Blob, ENTRIES, EXPIRIES, Entry, Location},
    store::Tiers,
    tiers::bucket,
    uri::{Uri, ends_in_native_id},
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// How often each sweep happens, in multiples of `EXPIRY_INTERVAL`.
const HELD_SWEEP_ROUNDS: u64 = 12;
const OBJECT_SWEEP_ROUNDS: u64 = 720;
/// Unregistered bytes that are younger than this may belong to a put that is still going.
const HELD_GRACE: Duration = Duration::from_secs(120);
const OBJECT_GRACE: Duration = Duration::from_secs(24 * 3600);

impl ResultStore {
    /// Does now what the background task does from time to time.
    pub(crate) async fn collect(&self) -> Result<CollectResultsResponse> {
        Ok(CollectResultsResponse {
            expired_results: self.tiers.expire().await?,
            orphaned_objects: self.tiers.sweep_held(HELD_GRACE).await?
                + self.tiers.sweep_objects(OBJECT_GRACE).await?,
        })
    }
}

impl Tiers {
    pub(crate) async fn sweep_periodically(self: Arc<Self>) {
        for round in 1.. {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            let mut outcome = self.expire().await;
            if round % HELD_SWEEP_ROUNDS == 0 {
                outcome = outcome.and(self.sweep_held(HELD_GRACE).await);
            }
            if round % OBJECT_SWEEP_ROUNDS == HELD_SWEEP_ROUNDS {
                outcome = outcome.and(self.sweep_objects(OBJECT_GRACE).await);
            }
            if let Err(error) = outcome
                && round % HELD_SWEEP_ROUNDS == 0
            {
                tracing::warn!("clearing out results failed, and will be tried again: {error}");
            }
        }
    }

    async fn expire(&self) -> Result<u64> {
        let records = self.records.clone();
        let entries = self.records.scan::<String>(EXPIRIES.to_owned()).try_filter_map(move |uri| {
            let records = records.clone();
            async move { records.entry(&Uri::parse(&uri.value)?).await }
        });
        let due = entries.try_take_while(|entry| ready(Ok(entry.value.envelope.has_expired())));
        self.remove_all(due.boxed()).await
    }

    /// Deletes what this worker holds for refs that another worker has deleted.
    pub(crate) async fn sweep_held(&self, grace: Duration) -> Result<u64> {
        let before = now_micros() - grace.as_micros() as i64;
        let in_memory = self.unregistered(self.memory.refs_before(before)).await?;
        in_memory.iter().for_each(|uri| self.memory.delete(uri));
        let in_duckdb = self.unregistered(self.duckdb.refs_before(before).await?).await?;
        self.duckdb.delete(&in_duckdb).await?;
        Ok((in_memory.len() + in_duckdb.len()) as u64)
    }

    async fn unregistered(&self, uris: Vec<String>) -> Result<Vec<String>> {
        let mut unregistered = Vec::new();
        for uri in uris {
            if self.records.entry(&Uri::parse(&uri)?).await?.is_none() {
                unregistered.push(uri);
            }
        }
        Ok(unregistered)
    }

    /// Deletes the objects that a crash left with no record. The Python NoETL's objects are never
    /// touched.
    pub(crate) async fn sweep_objects(&self, grace: Duration) -> Result<u64> {
        let (cloud, before) = (&self.buckets.cloud, now_micros() - grace.as_micros() as i64);
        let mut old = HashSet::new();
        for folder in [blobs::FOLDER, bucket::FOLDER] {
            let mut objects = cloud.list(Some(&folder.into()));
            while let Some(object) = objects.try_next().await? {
                let ours = folder == blobs::FOLDER || ends_in_native_id(object.location.as_ref());
                if ours && object.last_modified.timestamp_micros() < before {
                    old.insert(object.location);
                }
            }
        }
        // Read after the listing, so that whatever was registered by then is seen.
        let mut mapped = self.records.scan::<Blob>(BLOBS.to_owned());
        while let Some(blob) = mapped.try_next().await? {
            old.remove(&blobs::object_path(&blob.value.object));
        }
        let mut entries = self.records.scan::<Entry>(ENTRIES.to_owned());
        while let Some(entry) = entries.try_next().await? {
            if let Location::Key(key) = entry.value.place {
                old.remove(&bucket::path(&key)?);
            }
        }
        for path in &old {
            delete_object(cloud, path).await?;
        }
        Ok(old.len() as u64)
    }
}
