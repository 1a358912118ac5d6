//! The store's handle, and the tiers behind it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use noetl_cache::DiskCache;
use noetl_core::{Context, Error, MB, Result, Settings};
use noetl_meta_client::Client;
use object_store::ObjectStore;
use serde_json::Value;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    ByteStream, Envelope, Registry, Scope, Tier,
    blobs::Blobs,
    payload::{self, once},
    records::Records,
    router::MAX_WHOLE_BYTES,
    tiers::{bucket::Buckets, duckdb::DuckDb, kv::Kv, memory::Memory, postgres::Postgres},
    uploader::{self, UploadBacklog},
    uri::{RefKind, Uri},
};

/// The most that `get` holds in memory. `open_result` has no limit.
const MAX_GET_BYTES: u64 = 2048 * MB;

/// What a [`ResultStore`] is opened with.
pub struct StoreOptions<R = Client> {
    pub settings: Arc<Settings>,
    pub cache: DiskCache,
    /// The cloud tier.
    pub objects: Arc<dyn ObjectStore>,
    /// Meta, or an `Arc` of another [`Registry`].
    pub client: R,
    /// The name that this worker registers with.
    pub worker_name: String,
}

/// How to name a result, where to keep it, and for how long.
#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    pub execution: String,
    pub name: String,
    /// The step whose end deletes a result of scope `step`, if that is not `name`.
    pub step: Option<String>,
    pub scope: Option<Scope>,
    pub tier: Option<Tier>,
    /// Keep the result in Postgres, where SQL can read it. Users ask for it with
    /// `access_pattern=query`.
    pub queryable: bool,
    pub ttl: Option<Duration>,
    /// Return only once the bytes would survive the loss of this worker's disk.
    pub durable: bool,
    /// By default JSON if the bytes are JSON, and else plain bytes.
    pub content_type: Option<String>,
    /// A stream's size, if known. A stream too large for its tier is then refused before it is
    /// read, and one too large for the spill goes straight to the cloud tier.
    pub size_hint: Option<u64>,
}

/// A result being read. Its bytes are right only if the stream ends without an error.
pub struct OpenedResult {
    pub content_type: String,
    pub bytes: ByteStream,
}

/// Stores and fetches results by `noetl://` ref, for one worker. Clones share it.
#[derive(Clone)]
pub struct ResultStore {
    pub(crate) tiers: Arc<Tiers>,
    /// The background tasks end with the last handle.
    _running: Arc<DropGuard>,
    stop: CancellationToken,
}

pub(crate) struct Tiers {
    pub(crate) records: Records,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) buckets: Buckets,
    pub(crate) memory: Memory,
    pub(crate) kv: Kv,
    pub(crate) postgres: Postgres,
    pub(crate) duckdb: DuckDb,
}

impl ResultStore {
    /// Starts the uploads, expiry and collection. Tiers are connected to when they are first used.
    pub async fn open(options: StoreOptions) -> Result<Self> {
        let StoreOptions { settings, cache, objects, client, worker_name } = options;
        let client: Arc<dyn Registry> = Arc::new(client);
        Ok(Self::on_registry(StoreOptions { settings, cache, objects, client, worker_name }))
    }

    pub fn on_registry(options: StoreOptions<Arc<dyn Registry>>) -> Self {
        let StoreOptions { settings, cache, objects, client, worker_name: worker } = options;
        let records = Records { registry: client, cache: cache.clone() };
        let (backlog, inbox) = UploadBacklog::new(cache.spill().names());
        let duckdb_file = Arc::new(cache.dir().join("results.duckdb").into());
        let tiers = Arc::new(Tiers {
            records: records.clone(),
            buckets: Buckets {
                settings: settings.clone(),
                cloud: objects.clone(),
                other: Default::default(),
            },
            blobs: Arc::new(Blobs {
                cache,
                objects,
                records,
                worker,
                backlog,
                hash_locks: Default::default(),
            }),
            memory: Memory::default(),
            kv: Kv { settings: settings.clone(), connected: Default::default() },
            postgres: Postgres { settings: settings.clone(), pool: Default::default() },
            duckdb: DuckDb { settings, file: duckdb_file },
        });
        let stop = CancellationToken::new();
        tokio::spawn(
            stop.clone().run_until_cancelled_owned(uploader::run(tiers.blobs.clone(), inbox)),
        );
        tokio::spawn(stop.clone().run_until_cancelled_owned(tiers.clone().sweep_periodically()));
        Self { tiers, _running: Arc::new(stop.clone().drop_guard()), stop }
    }

    pub async fn put(&self, options: PutOptions, bytes: Bytes) -> Result<Envelope> {
        self.put_stream(options, once(bytes)).await
    }

    /// Stores nothing if the stream fails.
    pub async fn put_stream(&self, options: PutOptions, stream: ByteStream) -> Result<Envelope> {
        let uri = Uri::new(&options.execution, RefKind::Result, &options.name, rand::random())?;
        self.tiers.put(&uri, &options, stream).await
    }

    /// Takes a `noetl://` URI, or the JSON of an envelope or a manifest.
    pub async fn get(&self, reference: &str) -> Result<Bytes> {
        payload::collect(self.open_result(reference).await?.bytes, MAX_GET_BYTES).await
    }

    /// Like `get`, as a stream.
    pub async fn open_result(&self, reference: &str) -> Result<OpenedResult> {
        let (uri, envelope) = match Reference::parse(reference)? {
            Reference::Manifest(manifest) => return self.tiers.combine(manifest),
            Reference::Result(uri, envelope) => (uri, envelope),
        };
        let opened = self.tiers.open(&uri, envelope.as_deref()).await?;
        if !uri.is_manifest() {
            return Ok(opened);
        }
        let manifest = payload::collect(opened.bytes, MAX_WHOLE_BYTES).await?;
        self.tiers.combine(serde_json::from_slice(&manifest).map_err(Error::corrupt).context(&uri)?)
    }

    /// Returns once everything that this worker has accepted is in the cloud tier.
    pub async fn flush(&self) -> Result<()> {
        self.tiers.blobs.backlog.flush().await
    }

    /// Ends the background tasks and closes the cache. What is not yet uploaded stays pinned.
    pub async fn close(&self) {
        self.stop.cancel();
        self.tiers.blobs.cache.close().await;
    }
}

pub(crate) enum Reference {
    Result(Uri, Option<Box<Envelope>>),
    Manifest(Value),
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.starts_with('{') {
            return Ok(Self::Result(Uri::parse(text)?, None));
        }
        let invalid = |error| Error::invalid(format!("the envelope is not JSON: {error}"));
        Self::from_json(serde_json::from_str(text).map_err(invalid)?)
    }

    pub(crate) fn from_json(json: Value) -> Result<Self> {
        if json["kind"] == "manifest" {
            return Ok(Self::Manifest(json));
        }
        let envelope = Envelope::from_json(json)?;
        Ok(Self::Result(Uri::parse(&envelope.uri)?, Some(Box::new(envelope))))
    }
}
