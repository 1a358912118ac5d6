//! Reading a result from where its entry says it is, or from where the Python NoETL left it.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use noetl_core::{Context, Error, ErrorKind, Result};

use crate::{
    ByteStream, Envelope, OpenedResult, Scope, Tier,
    envelope::JSON,
    grpc,
    payload::{self, once, verified},
    records::{Entry, Location},
    store::Tiers,
    tiers::bucket,
    uri::{Uri, is_plain_key},
};

impl Tiers {
    /// Opens one result, without expanding a manifest. `given` is the caller's envelope, if any.
    /// Errors name the ref.
    pub(crate) async fn open(&self, uri: &Uri, given: Option<&Envelope>) -> Result<OpenedResult> {
        let opened = match self.records.resolve(uri).await? {
            Some(entry) if entry.envelope.has_expired() => Err(expired(&entry.envelope)),
            Some(entry) => self.read(&entry).await,
            None if uri.is_native() => Err(gone()),
            None => self.open_python_result(uri, given).await,
        };
        let (OpenedResult { content_type, bytes }, uri) = (opened.context(uri)?, uri.clone());
        Ok(OpenedResult {
            content_type,
            bytes: bytes.map_err(move |error| error.context(&uri)).boxed(),
        })
    }

    async fn read(&self, entry: &Entry) -> Result<OpenedResult> {
        let (tier, meta) = (entry.envelope.store, &entry.envelope.meta);
        let found = |bytes: Option<Bytes>| {
            bytes
                .map(once)
                .ok_or_else(|| Error::not_found(format!("the `{tier}` tier has lost it")))
        };
        let mut bytes = match &entry.place {
            Location::Blob => self.blobs.read(entry).await?,
            Location::Worker(name) if *name == self.blobs.worker => self.read_held(entry).await?,
            Location::Worker(name) => (grpc::read_held(&self.records, name, entry).await)
                .with_context(|| format!("it is in the `{tier}` tier of worker `{name}`"))?,
            Location::Key(key) if tier == Tier::Kv => found(self.kv.get_known(key).await?)?,
            Location::Key(key) => {
                payload::download(self.buckets.of(tier).await?, bucket::path(key)?).await?
            }
            Location::Row => found(self.postgres.get(&entry.envelope.uri).await?)?,
            Location::Inline(text) => {
                once(BASE64_STANDARD.decode(text).map_err(Error::corrupt)?.into())
            }
        };
        if entry.place != Location::Blob {
            bytes = verified(bytes, entry.fingerprint().sha256);
        }
        Ok(OpenedResult {
            content_type: meta.content_type.clone(),
            bytes: inflate(bytes, &meta.compression)?,
        })
    }

    /// Reads a result from this worker's memory, DuckDB file or spill.
    pub(crate) async fn read_held(&self, entry: &Entry) -> Result<ByteStream> {
        let found = match entry.envelope.store {
            Tier::Memory => self.memory.get(&entry.envelope.uri).map(once),
            Tier::DuckDb => self.duckdb.get(&entry.envelope.uri).await?.map(once),
            _ => self.blobs.read_held(&entry.fingerprint().sha256).await?,
        };
        found.ok_or_else(|| Error::not_found("its worker has restarted or lost its disk since"))
    }

    /// Looks where the Python NoETL keeps a result: NATS KV, then each bucket.
    async fn open_python_result(
        &self,
        uri: &Uri,
        given: Option<&Envelope>,
    ) -> Result<OpenedResult> {
        if let Some(envelope) = given.filter(|e| e.scope != Scope::Forever && e.has_expired()) {
            return Err(expired(envelope));
        }
        let mut bytes = self.find_python_result(uri).await?.fuse().boxed();
        if let Some(sha256) = given.and_then(|envelope| envelope.meta.sha256.clone()) {
            bytes = verified(bytes, sha256).fuse().boxed();
        }
        let start = payload::read_up_to(&mut bytes, 2).await?;
        let compression = match given.map(|envelope| envelope.meta.compression.as_str()) {
            // Python's default is `none`, and it stores JSON, which never starts as gzip does.
            None | Some("none") if payload::is_gzip(&start) => "gzip",
            given => given.unwrap_or("none"),
        };
        let content_type = given.map_or(JSON, |envelope| &envelope.meta.content_type).to_owned();
        Ok(OpenedResult {
            content_type,
            bytes: inflate(once(start).chain(bytes).boxed(), compression)?,
        })
    }

    async fn find_python_result(&self, uri: &Uri) -> Result<ByteStream> {
        let key = uri.python_key();
        // One tier that is down should not hide a result that another has.
        let mut failure = None;
        if self.kv.is_set_up() && is_plain_key(&key) {
            match self.kv.get(&key).await {
                Ok(Some(bytes)) => return Ok(once(bytes)),
                other => failure = other.err(),
            }
        }
        for store in self.buckets.all().await? {
            match payload::download(store, bucket::path(&key)?).await {
                Ok(bytes) => return Ok(bytes),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| {
            Error::not_found(
                "no such result. If it is in a NATS Object Store, run `noetl store migrate`",
            )
        }))
    }
}

fn inflate(bytes: ByteStream, compression: &str) -> Result<ByteStream> {
    match compression {
        "none" => Ok(bytes),
        "gzip" => Ok(payload::gunzip(bytes)),
        other => Err(Error::failed(format!("its compression is `{other}`, and only gzip is read"))),
    }
}

pub(crate) fn gone() -> Error {
    Error::not_found("no such result: it was deleted, or it expired, or its scope has ended")
}

fn expired(envelope: &Envelope) -> Error {
    Error::not_found(format!(
        "it expired at {}",
        envelope.expires_at.as_deref().unwrap_or_default()
    ))
}
