//! The object store as a worker uses it: each change is checked against the cluster's claim, and is
//! followed by a renewal. See `fence`.

use std::{
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryFutureExt, stream::BoxStream};
use noetl_core::{Error, ErrorKind};
use noetl_meta_client::Client;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, path::Path,
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::fence::{self, Fence};

/// Renewals are no closer together than this.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// How often a worker that writes nothing checks the claim.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Changes this close together share one check.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A change does not wait longer than this for its check.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct FencedStore {
    store: Arc<dyn ObjectStore>,
    fence: Arc<Fence>,
    next_check: Arc<Mutex<Instant>>,
    /// Whether the store has been changed since the last renewal began.
    changed: watch::Sender<bool>,
}

impl FencedStore {
    /// Renews the claim, and fails if the store is another's. A store that is full or read-only can
    /// still be read, so after any other failure the renewal is left to `maintain_claim`.
    pub async fn open(store: Arc<dyn ObjectStore>, meta: &Client) -> noetl_core::Result<Self> {
        let fence = Arc::new(Fence::new(store.clone(), meta));
        let next_check = Arc::new(Mutex::new(Instant::now()));
        let opened = Self { store, fence, next_check, changed: watch::Sender::new(false) };
        match opened.renew().await {
            Err(error) if error.kind() == ErrorKind::Corrupt => Err(error),
            _ => opened.fence.refuse_if_fenced().map(|()| opened),
        }
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Renews the claim after changes, and checks it between them, until the store is fenced.
    pub async fn maintain_claim(self) {
        let mut changes = self.changed.subscribe();
        while self.fence.refuse_if_fenced().is_ok() {
            let changed = changes.wait_for(|changed| *changed).map_ok(drop);
            let outcome = match timeout(IDLE_CHECK_INTERVAL, changed).await {
                Ok(_) => self.renew().await,
                Err(_) => self.fence.check().await,
            };
            if let Err(error) = outcome {
                tracing::warn!(%error, "cannot confirm the claim on the object store");
            }
            sleep(RENEWAL_INTERVAL).await;
        }
    }

    /// Has a renewal follow. Call it for a write that is committed with no object.
    pub fn note_write(&self) {
        self.changed.send_if_modified(|changed| !std::mem::replace(changed, true));
    }

    /// Renews the claim if that is due, for a worker that is stopping.
    pub async fn close(&self) {
        if *self.changed.borrow() {
            _ = timeout(CHECK_TIMEOUT, self.renew()).await;
        }
    }

    async fn renew(&self) -> noetl_core::Result<()> {
        self.changed.send_replace(false);
        self.fence.renew().await.inspect_err(|_| _ = self.changed.send_replace(true))
    }

    /// Fails only if the store is known to be another's. An outage is the change's own to report.
    async fn check(&self) -> Result<()> {
        let is_due = {
            let (mut next_check, now) = (self.next_check.lock(), Instant::now());
            let is_due = now >= *next_check;
            if is_due {
                *next_check = now + CHECK_INTERVAL;
            }
            is_due
        };
        if is_due {
            _ = timeout(CHECK_TIMEOUT, self.fence.check_next_claim()).await;
        }
        self.fence.refuse_if_fenced().map_err(refusal)
    }

    /// A new object harms no other cluster, so the check runs beside the write and adds no latency.
    async fn write<T>(&self, write: impl Future<Output = Result<T>>) -> Result<T> {
        let ((), written) = tokio::try_join!(self.check(), write)?;
        self.note_write();
        Ok(written)
    }
}

fn refusal(error: Error) -> object_store::Error {
    object_store::Error::Precondition { path: fence::FOLDER.to_owned(), source: error.into() }
}

impl fmt::Display for FencedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.store, f)
    }
}

impl fmt::Debug for FencedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.store, f)
    }
}

#[async_trait]
impl ObjectStore for FencedStore {
    async fn put_opts(&self, to: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.write(self.store.put_opts(to, data, opts)).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.write(self.store.put_multipart_opts(to, options)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.write(self.store.copy_opts(from, to, options)).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let checked = async move {
            this.write(async { Ok(()) }).await?;
            Ok(this.store.delete_stream(locations))
        };
        checked.try_flatten_stream().boxed()
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.store.get_opts(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.store.get_ranges(location, ranges).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }
}
