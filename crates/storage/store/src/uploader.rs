//! Moves pinned payloads to the cloud tier in the background, through any outage and restart.
//!
//! A pinned file is named `<sha256>.<object>`. It is uploaded if the registry maps that hash to that
//! object, and deleted if not: its put never finished, or its refs are gone.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use noetl_core::{Context, Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    blobs::{Blobs, cache_key, object_path},
    payload::{self, PIECE_BYTES, once, pieces, verified},
    records::{Blob, ConflictRetries, RecordTransaction, Versioned},
};

const UPLOADS_AT_ONCE: usize = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How long `flush` waits while uploads fail.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

/// The files in the spill that await their upload.
pub(crate) struct UploadBacklog {
    files: watch::Sender<BTreeSet<String>>,
    queue: mpsc::UnboundedSender<String>,
    /// Since when uploads have failed, and the latest cause.
    failing: Mutex<Option<(Instant, Error)>>,
}

/// A file that a put is writing. It joins the backlog when this is dropped.
pub(crate) struct PinnedFile<'a>(&'a UploadBacklog, String);

impl PinnedFile<'_> {
    pub(crate) fn file(&self) -> &str {
        &self.1
    }
}

impl Drop for PinnedFile<'_> {
    fn drop(&mut self) {
        self.0.add(std::mem::take(&mut self.1));
    }
}

impl UploadBacklog {
    #[expect(clippy::disallowed_methods, reason = "the spill's capacity bounds the files")]
    pub(crate) fn new(recovered: Vec<String>) -> (Self, mpsc::UnboundedReceiver<String>) {
        let (queue, inbox) = mpsc::unbounded_channel();
        let backlog = Self { files: watch::Sender::default(), queue, failing: Mutex::default() };
        recovered.into_iter().for_each(|file| backlog.add(file));
        (backlog, inbox)
    }

    pub(crate) fn file_name(sha256: &str, object: &str) -> String {
        format!("{sha256}.{object}")
    }

    pub(crate) fn pin_file(&self, sha256: &str, object: &str) -> PinnedFile<'_> {
        PinnedFile(self, Self::file_name(sha256, object))
    }

    pub(crate) fn file_of(&self, sha256: &str) -> Option<String> {
        let files = self.files.borrow();
        files.range(sha256.to_owned()..).next().filter(|file| file.starts_with(sha256)).cloned()
    }

    fn add(&self, file: String) {
        self.files.send_modify(|files| _ = files.insert(file.clone()));
        let _ = self.queue.send(file);
    }

    /// Waits until the files that are in the backlog now have been uploaded.
    pub(crate) async fn flush(&self) -> Result<()> {
        let (started, mut files) = (Instant::now(), self.files.subscribe());
        let wanted = files.borrow().clone();
        let second = Duration::from_secs(1);
        while timeout(second, files.wait_for(|left| left.is_disjoint(&wanted))).await.is_err() {
            if let Some((since, cause)) = &*self.failing.lock()
                && started.max(*since).elapsed() > FLUSH_TIMEOUT
            {
                return Err(Error::unavailable(format!(
                    "{} results are safe on local disk, but not in the cloud tier. They are \
                     uploaded once it can be reached, even after a restart: {cause}",
                    files.borrow().len()
                )));
            }
        }
        Ok(())
    }
}

pub(crate) async fn run(blobs: Arc<Blobs>, mut inbox: mpsc::UnboundedReceiver<String>) {
    let files = stream::poll_fn(move |context| inbox.poll_recv(context));
    files.for_each_concurrent(UPLOADS_AT_ONCE, |file| blobs.upload_with_retries(file)).await;
}

impl Blobs {
    async fn upload_with_retries(&self, file: String) {
        let mut backoff = FIRST_BACKOFF;
        while let Err(error) = self.upload_and_release(&file).await {
            {
                let mut failing = self.backlog.failing.lock();
                let since = failing.take().map(|(since, _)| since).unwrap_or_else(|| {
                    tracing::warn!(
                        "uploads to the cloud tier are failing, and will go on: {error}"
                    );
                    Instant::now()
                });
                *failing = Some((since, error));
            }
            sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
        *self.backlog.failing.lock() = None;
        self.backlog.files.send_modify(|files| _ = files.remove(&file));
    }

    async fn upload_and_release(&self, file: &str) -> Result<()> {
        if let Some((sha256, object)) = file.split_once('.')
            && self.mapping(sha256, object).await?.is_some_and(|blob| blob.value.holder.is_some())
        {
            match self.upload(file, sha256, object).await {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    tracing::error!("the result with SHA-256 {sha256} is lost: {error}");
                }
                other => other?,
            }
        }
        self.cache.spill().release(file).await
    }

    async fn mapping(&self, sha256: &str, object: &str) -> Result<Option<Versioned<Blob>>> {
        Ok(self.records.blob(sha256).await?.filter(|blob| blob.value.object == object))
    }

    /// Uploads a file and records that. The error is `Corrupt` if the file is damaged or gone,
    /// which no retry can mend.
    async fn upload(&self, file: &str, sha256: &str, object: &str) -> Result<()> {
        let path = self.cache.spill().path(file);
        let lost = |error: Error| match error.kind() {
            ErrorKind::NotFound => error.with_kind(ErrorKind::Corrupt),
            _ => error,
        };
        let bytes = tokio::fs::metadata(&path).await.context(path.display()).map_err(lost)?.len();
        let whole = match bytes <= PIECE_BYTES {
            true => Some(bytes::Bytes::from(tokio::fs::read(&path).await?)),
            false => None,
        };
        let stream = match &whole {
            Some(whole) => once(whole.clone()),
            None => payload::read_file(tokio::fs::File::open(&path).await?),
        };
        let checked = verified(stream, sha256.to_owned());
        payload::upload(&self.objects, &object_path(object), checked).await?;

        let mut retries = ConflictRetries::default();
        loop {
            let Some(Versioned { value, revision }) = self.mapping(sha256, object).await? else {
                self.delete_object(object).await;
                return Ok(());
            };
            let mut change = RecordTransaction::default();
            change.set_blob(sha256, revision, &Blob { holder: None, ..value })?;
            if self.records.apply(change).await? {
                break;
            }
            retries.back_off().await?;
        }
        for range in pieces(bytes) {
            let key = cache_key(sha256, range.start);
            let piece = match &whole {
                Some(whole) => whole.clone(),
                None => read_range(path.clone(), range).await?,
            };
            self.cache.spill().keep_cached(&key, piece).await;
        }
        Ok(())
    }
}

async fn read_range(path: std::path::PathBuf, range: std::ops::Range<u64>) -> Result<bytes::Bytes> {
    use std::os::unix::fs::FileExt;
    tokio::task::spawn_blocking(move || {
        let mut piece = vec![0; (range.end - range.start) as usize];
        std::fs::File::open(path)?.read_exact_at(&mut piece, range.start)?;
        Ok(piece.into())
    })
    .await?
}
