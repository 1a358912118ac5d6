//! Listing results, and ending them: by request, or with their scope.
//!
//! Bytes that belong to one result are deleted before its record, so a failed delete can be
//! repeated. Shared blobs are deleted after their record, so no put can come to rely on an object
//! that is being deleted.

use std::{collections::BTreeMap, fmt::Display, future::ready};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::{Error, Result};
use noetl_pb::ResultStats;
use object_store::{ObjectStore, ObjectStoreExt, path::Path};

use crate::{
    Envelope, ResultStore, Scope, Tier,
    records::{ConflictRetries, ENTRIES, Entry, Location, RecordTransaction, Versioned},
    store::{Reference, Tiers},
    tiers::bucket,
    uri::{Uri, execution_path, is_plain_key},
};

const ENTRIES_PER_CHANGE: usize = 100;
const DELETES_AT_ONCE: usize = 8;

impl ResultStore {
    /// The live results of one execution, or of all, in the order of their refs.
    pub(crate) fn list(
        &self,
        execution: Option<&str>,
    ) -> Result<BoxStream<'static, Result<Envelope>>> {
        Ok(self.tiers.live_entries(execution)?.map_ok(|entry| entry.envelope).boxed())
    }

    /// The result that a step stored last.
    pub(crate) async fn latest(&self, execution: &str, step: &str) -> Result<Option<Envelope>> {
        let mut entries = self.tiers.live_entries(Some(execution))?;
        let mut latest: Option<Entry> = None;
        while let Some(entry) = entries.try_next().await? {
            if entry.step == step
                && latest.as_ref().is_none_or(|l| l.created_micros < entry.created_micros)
            {
                latest = Some(entry);
            }
        }
        Ok(latest.map(|entry| entry.envelope))
    }

    /// Deletes a result, and returns whether it existed.
    pub async fn delete(&self, reference: &str) -> Result<bool> {
        let uri = match Reference::parse(reference)? {
            Reference::Result(uri, _) => uri,
            Reference::Manifest(json) => Uri::parse(json["ref"].as_str().unwrap_or_default())?,
        };
        match self.tiers.records.entry(&uri).await? {
            Some(entry) => Ok(self.tiers.remove(vec![entry]).await? > 0),
            None if uri.is_native() => Ok(false),
            None => self.tiers.remove_python_result(&uri).await,
        }
    }

    /// Deletes the step's results of scope `step`, and counts them.
    pub async fn end_step(&self, execution: impl Display, step: &str) -> Result<u64> {
        self.end_scope(&execution.to_string(), Scope::Step, Some(step)).await
    }

    /// Deletes the execution's results of scope `step` and `execution`.
    pub async fn end_execution(&self, execution: impl Display) -> Result<u64> {
        self.end_scope(&execution.to_string(), Scope::Execution, None).await
    }

    /// Deletes all but the permanent results of these executions.
    pub async fn end_workflow(&self, executions: &[u64]) -> Result<u64> {
        let mut count = 0;
        for execution in executions {
            count += self.end_scope(&execution.to_string(), Scope::Workflow, None).await?;
        }
        Ok(count)
    }

    pub(crate) async fn end_scope(
        &self,
        execution: &str,
        scope: Scope,
        step: Option<&str>,
    ) -> Result<u64> {
        if scope == Scope::Forever {
            return Err(Error::invalid("scope `forever` never ends: delete its results by ref"));
        }
        let step = step.map(str::to_owned);
        let entries =
            self.tiers.records.scan::<Entry>(format!("{ENTRIES}{}", execution_path(execution)?));
        let ended = entries.try_filter(move |Versioned { value: entry, .. }| {
            ready(
                entry.envelope.scope <= scope
                    && step.as_ref().is_none_or(|step| *step == entry.step),
            )
        });
        self.tiers.remove_all(ended.boxed()).await
    }

    pub async fn stats(&self) -> Result<ResultStats> {
        let mut stats = ResultStats { pools: self.tiers.blobs.cache.stats(), ..Default::default() };
        let mut results = self.list(None)?;
        while let Some(envelope) = results.try_next().await? {
            let usage = stats.tiers.entry(envelope.store.name().to_owned()).or_default();
            usage.results += 1;
            usage.bytes += envelope.meta.bytes;
        }
        Ok(stats)
    }
}

impl Tiers {
    fn live_entries(&self, execution: Option<&str>) -> Result<BoxStream<'static, Result<Entry>>> {
        let folder = execution.map(execution_path).transpose()?.unwrap_or_default();
        let entries = self.records.scan::<Entry>(format!("{ENTRIES}{folder}")).map_ok(|e| e.value);
        Ok(entries.try_filter(|entry| ready(!entry.envelope.has_expired())).boxed())
    }

    /// Goes on past a batch that fails, so that a tier that is down holds up no other.
    pub(crate) async fn remove_all(
        &self,
        entries: BoxStream<'static, Result<Versioned<Entry>>>,
    ) -> Result<u64> {
        let (mut batches, mut count, mut failure) = (entries.chunks(ENTRIES_PER_CHANGE), 0, None);
        while let Some(batch) = batches.next().await {
            let mut by_tier = BTreeMap::<_, Vec<_>>::new();
            for entry in batch {
                let entry = entry?;
                by_tier.entry(entry.value.envelope.store).or_default().push(entry);
            }
            for entries in by_tier.into_values() {
                match self.remove(entries).await {
                    Ok(removed) => count += removed,
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.map_or(Ok(count), Err)
    }

    async fn remove(&self, mut entries: Vec<Versioned<Entry>>) -> Result<u64> {
        let here = Location::Worker(self.blobs.worker.clone());
        let in_duckdb: Vec<_> = (entries.iter().map(|entry| &entry.value))
            .filter(|entry| entry.envelope.store == Tier::DuckDb && entry.place == here)
            .map(|entry| entry.envelope.uri.clone())
            .collect();
        self.duckdb.delete(&in_duckdb).await?;
        let deletes: Vec<_> =
            entries.iter().map(|entry| Ok(self.delete_own_bytes(&entry.value))).collect();
        stream::iter(deletes).try_buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;

        let mut retries = ConflictRetries::default();
        while !entries.is_empty() && !self.unregister(&entries).await? {
            retries.back_off().await?;
            for entry in std::mem::take(&mut entries) {
                entries.extend(self.records.entry(&entry.value.uri()?).await?);
            }
        }
        Ok(entries.len() as u64)
    }

    /// Deletes the bytes that no other result shares. Those on another worker are left to that
    /// worker's sweep.
    async fn delete_own_bytes(&self, entry: &Entry) -> Result<()> {
        match (&entry.place, entry.envelope.store) {
            (Location::Key(key), Tier::Kv) => self.kv.delete(key).await?,
            (Location::Key(key), tier) => {
                delete_object(&self.buckets.of(tier).await?, &bucket::path(key)?).await?
            }
            (Location::Row, _) => self.postgres.delete(&entry.envelope.uri).await?,
            (Location::Worker(_), Tier::Memory) => self.memory.delete(&entry.envelope.uri),
            _ => {}
        }
        Ok(())
    }

    /// Removes the results' records, and the blobs that only they used. Returns false if a record
    /// changed meanwhile.
    async fn unregister(&self, entries: &[Versioned<Entry>]) -> Result<bool> {
        let (mut change, mut released, mut unmapped) =
            (RecordTransaction::default(), BTreeMap::new(), Vec::new());
        for entry in entries {
            change.remove_entry(entry)?;
            if entry.value.place == Location::Blob {
                let fingerprint = entry.value.fingerprint();
                released.entry(fingerprint.sha256.clone()).or_insert((fingerprint, 0)).1 += 1;
            }
        }
        for (sha256, (fingerprint, refs)) in released {
            let Some(Versioned { value: mut blob, revision }) = self.records.blob(&sha256).await?
            else {
                continue;
            };
            blob.refs = blob.refs.saturating_sub(refs);
            change.set_blob(&sha256, revision, &blob)?;
            if blob.refs == 0 {
                unmapped.push((fingerprint, blob));
            }
        }
        if !self.records.apply(change).await? {
            return Ok(false);
        }
        let deletes = stream::iter(unmapped).for_each_concurrent(
            DELETES_AT_ONCE,
            |(fingerprint, blob)| async move {
                self.blobs.uncache(&fingerprint);
                // A blob that is not uploaded yet is deleted by the worker that holds it.
                if blob.holder.is_none() {
                    self.blobs.delete_object(&blob.object).await;
                }
            },
        );
        deletes.await;
        Ok(true)
    }

    async fn remove_python_result(&self, uri: &Uri) -> Result<bool> {
        let (key, mut found) = (uri.python_key(), false);
        if self.kv.is_set_up() && is_plain_key(&key) && self.kv.get(&key).await?.is_some() {
            self.kv.delete(&key).await?;
            found = true;
        }
        let path = bucket::path(&key)?;
        for store in self.buckets.all().await? {
            match store.head(&path).await {
                Err(object_store::Error::NotFound { .. }) => continue,
                other => other?,
            };
            delete_object(&store, &path).await?;
            found = true;
        }
        Ok(found)
    }
}

pub(crate) async fn delete_object(store: &dyn ObjectStore, path: &Path) -> Result<()> {
    match store.delete(path).await {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        deleted => Ok(deleted?),
    }
}
