//! The disk tier. A payload is stored under its hash: first as a synced file in the spill, and
//! after its upload in the cloud tier and the disk cache.
//!
//! A put makes the bytes durable, and then *maps* them: it writes the [`Blob`] record that leads
//! from the hash to the object. Bytes that are mapped already are shared. A copy that ends up
//! unmapped is deleted by whoever made it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use async_stream::try_stream;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use noetl_cache::{DiskCache, Pool};
use noetl_core::{Context, Error, ErrorKind, Result};
use object_store::{ObjectStore, ObjectStoreExt, path::Path};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::{
    ByteStream, grpc,
    payload::{self, Fingerprint, Hasher, PIECE_BYTES, Payload, once, pieces, verified},
    records::{Blob, ConflictRetries, Entry, RecordTransaction, Records},
    uploader::{PinnedFile, UploadBacklog},
};

pub(crate) const FOLDER: &str = "blobs";

pub(crate) struct Blobs {
    pub(crate) cache: DiskCache,
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) records: Records,
    pub(crate) worker: String,
    pub(crate) backlog: UploadBacklog,
    /// A lock for each hash being put, so that equal payloads that arrive together are written
    /// once.
    pub(crate) hash_locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

/// A durable copy that a put has made, in the spill or the cloud tier.
struct WrittenCopy<'a> {
    object: String,
    /// Hands the copy to the uploader when the put ends, however it ends.
    pinned: Option<PinnedFile<'a>>,
}

impl Blobs {
    /// Stores the payload and registers the entry. With `upload_now`, it skips the spill.
    pub(crate) async fn put(
        &self,
        entry: &mut Entry,
        payload: Payload,
        upload_now: bool,
    ) -> Result<()> {
        let (fingerprint, whole, mut written) = match payload {
            Payload::Whole(bytes) => (Fingerprint::of(&bytes).await?, bytes, None),
            Payload::Long(stream) => {
                let (fingerprint, written) = self.write_long(stream, upload_now).await?;
                (fingerprint, Bytes::new(), Some(written))
            }
        };
        let sha256 = fingerprint.sha256.clone();
        entry.set_fingerprint(fingerprint);
        let _lock = self.lock_hash(&sha256).await;
        let mut retries = ConflictRetries::default();
        loop {
            let found = self.records.blob(&sha256).await?;
            let (revision, refs) = found.as_ref().map_or((0, 0), |b| (b.revision, b.value.refs));
            // Another worker's only copy may be lost with that worker, so this put makes its own.
            let shared = found.map(|blob| blob.value).filter(|blob| {
                let file = UploadBacklog::file_name(&sha256, &blob.object);
                blob.holder.is_none() || !upload_now && self.cache.spill().holds(&file)
            });
            if shared.is_none() && written.is_none() {
                written = Some(self.write_whole(&sha256, whole.clone(), upload_now).await?);
            }
            let own = written.as_ref().map(|written| Blob {
                object: written.object.clone(),
                holder: written.pinned.as_ref().map(|_| self.worker.clone()),
                refs,
            });
            let Some(mut blob) = shared.or(own) else { continue };
            blob.refs += 1;
            let mut change = RecordTransaction::default();
            change.add_entry(entry)?;
            change.set_blob(&sha256, revision, &blob)?;
            if self.records.apply(change).await? {
                if let Some(spare) =
                    written.filter(|w| w.pinned.is_none() && w.object != blob.object)
                {
                    self.delete_object(&spare.object).await;
                }
                return Ok(());
            }
            retries.back_off().await?;
        }
    }

    async fn lock_hash(&self, sha256: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut hash_locks = self.hash_locks.lock();
            hash_locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = hash_locks.get(sha256).and_then(Weak::upgrade).unwrap_or_default();
            hash_locks.insert(sha256.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    async fn write_whole(
        &self,
        sha256: &str,
        bytes: Bytes,
        upload_now: bool,
    ) -> Result<WrittenCopy<'_>> {
        let (object, spill) = (new_object_name(), self.cache.spill());
        if upload_now || !spill.admits(bytes.len() as u64) {
            let sent = self.objects.put(&object_path(&object), bytes.clone().into()).await;
            sent.context("uploading to the cloud tier")?;
            self.cache.offer(Pool::Data, &cache_key(sha256, 0), bytes);
            return Ok(WrittenCopy { object, pinned: None });
        }
        let pinned = self.backlog.pin_file(sha256, &object);
        spill.create(pinned.file()).finish(bytes, pinned.file().to_owned()).await?;
        Ok(WrittenCopy { object, pinned: Some(pinned) })
    }

    /// Writes a stream to the spill, or straight to the cloud tier if it turns out too large for
    /// that.
    async fn write_long(
        &self,
        mut stream: ByteStream,
        upload_now: bool,
    ) -> Result<(Fingerprint, WrittenCopy<'_>)> {
        let (object, spill) = (new_object_name(), self.cache.spill());
        if upload_now {
            return self.stream_through(object, stream).await;
        }
        let (mut draft, mut hasher) = (spill.create(&object), Hasher::new());
        while let Some(chunk) = stream.try_next().await? {
            if !spill.admits(hasher.bytes + chunk.len() as u64) {
                let mut whole = once(chunk).chain(stream).boxed();
                if hasher.bytes > 0 {
                    let spooled = tokio::fs::File::open(spill.path(&object)).await?;
                    let spooled = verified(payload::read_file(spooled), hasher.finish().sha256);
                    whole = spooled.chain(whole).boxed();
                }
                return self.stream_through(object, whole).await;
            }
            (hasher, draft) = tokio::try_join!(hasher.update(&chunk), draft.write(chunk.clone()))?;
        }
        let fingerprint = hasher.finish();
        let pinned = self.backlog.pin_file(&fingerprint.sha256, &object);
        draft.finish(Bytes::new(), pinned.file().to_owned()).await?;
        Ok((fingerprint, WrittenCopy { object, pinned: Some(pinned) }))
    }

    async fn stream_through(
        &self,
        object: String,
        stream: ByteStream,
    ) -> Result<(Fingerprint, WrittenCopy<'_>)> {
        let fingerprint =
            payload::upload_and_hash(&self.objects, &object_path(&object), stream).await?;
        Ok((fingerprint, WrittenCopy { object, pinned: None }))
    }

    /// Reads and verifies a payload: from this worker's disk, else from the worker that has yet to
    /// upload it, else from the cloud tier.
    pub(crate) async fn read(self: &Arc<Self>, entry: &Entry) -> Result<ByteStream> {
        let Fingerprint { sha256, bytes } = entry.fingerprint();
        if let Some(file) = self.backlog.file_of(&sha256)
            && let Some(pinned) = self.read_pinned(&file, &sha256).await
        {
            self.cache.spill().count_hit();
            return Ok(pinned);
        }
        if bytes > PIECE_BYTES {
            return self.read_remote(entry).await;
        }
        let fetch = async { payload::collect(self.read_remote(entry).await?, u64::MAX).await };
        Ok(once(self.cache.get_or_fetch(Pool::Data, &cache_key(&sha256, 0), fetch).await?))
    }

    /// Reads the file that the registry says this worker has yet to upload. Its put may still be
    /// running, so the backlog need not have it.
    pub(crate) async fn read_held(&self, sha256: &str) -> Result<Option<ByteStream>> {
        let file = UploadBacklog::file_name(sha256, &self.mapped(sha256).await?.object);
        Ok(self.read_pinned(&file, sha256).await)
    }

    async fn read_pinned(&self, file: &str, sha256: &str) -> Option<ByteStream> {
        let file = tokio::fs::File::open(self.cache.spill().path(file)).await.ok()?;
        Some(verified(payload::read_file(file), sha256.to_owned()))
    }

    async fn mapped(&self, sha256: &str) -> Result<Blob> {
        let blob = self.records.blob(sha256).await?;
        blob.map(|blob| blob.value).ok_or_else(|| Error::not_found("it has been deleted"))
    }

    /// A copy may be uploaded, or give way to another put's, while it is being opened.
    async fn read_remote(self: &Arc<Self>, entry: &Entry) -> Result<ByteStream> {
        let (sha256, mut retries) = (entry.fingerprint().sha256, ConflictRetries::default());
        let mut blob = self.mapped(&sha256).await?;
        loop {
            let failure = match self.read_copy(entry, &blob).await {
                Ok(stream) => return Ok(stream),
                Err(failure) => failure,
            };
            let tried = std::mem::replace(&mut blob, self.mapped(&sha256).await?);
            if (tried.object, tried.holder) == (blob.object.clone(), blob.holder.clone()) {
                return Err(failure);
            }
            retries.back_off().await?;
        }
    }

    async fn read_copy(self: &Arc<Self>, entry: &Entry, blob: &Blob) -> Result<ByteStream> {
        let fingerprint = entry.fingerprint();
        if let Some(holder) = &blob.holder {
            let failure = match grpc::read_held(&self.records, holder, entry).await {
                Ok(stream) => return Ok(verified(stream, fingerprint.sha256)),
                Err(failure) => failure,
            };
            // The holder may have uploaded it, even if the record does not say so yet.
            if self.objects.head(&object_path(&blob.object)).await.is_err() {
                let place = format!("it was not yet uploaded, and only worker `{holder}` had it");
                return Err(failure.context(place));
            }
        }
        let path = object_path(&blob.object);
        if fingerprint.bytes > PIECE_BYTES && self.cache.spill().admits(fingerprint.bytes) {
            return Ok(self.clone().read_pieces(path, fingerprint));
        }
        Ok(verified(payload::download(self.objects.clone(), path).await?, fingerprint.sha256))
    }

    /// Reads a large payload through the cache, in pieces. The hash covers only the whole payload,
    /// so a mismatch drops every piece from the cache.
    fn read_pieces(self: Arc<Self>, path: Path, fingerprint: Fingerprint) -> ByteStream {
        let (blobs, Fingerprint { sha256, bytes }) = (self.clone(), fingerprint.clone());
        let stream = Box::pin(try_stream! {
            for range in pieces(bytes) {
                let key = cache_key(&sha256, range.start);
                let fetch = async { Ok(blobs.objects.get_range(&path, range).await?) };
                yield blobs.cache.get_or_fetch(Pool::Data, &key, fetch).await?;
            }
        });
        let checked = verified(stream, fingerprint.sha256.clone()).inspect_err(move |error| {
            if error.kind() == ErrorKind::Corrupt {
                self.uncache(&fingerprint);
            }
        });
        checked.boxed()
    }

    pub(crate) fn uncache(&self, fingerprint: &Fingerprint) {
        for range in pieces(fingerprint.bytes) {
            self.cache.remove(Pool::Data, &cache_key(&fingerprint.sha256, range.start));
        }
    }

    /// If this fails, the periodic sweep deletes the object later.
    pub(crate) async fn delete_object(&self, object: &str) {
        if let Err(error) = self.objects.delete(&object_path(object)).await {
            tracing::debug!("left {object} for collection: {error}");
        }
    }
}

fn new_object_name() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub(crate) fn object_path(object: &str) -> Path {
    Path::from_iter([FOLDER, object])
}

pub(crate) fn cache_key(sha256: &str, offset: u64) -> Vec<u8> {
    format!("result/{sha256}/{offset}").into_bytes()
}
