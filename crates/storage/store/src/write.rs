//! Putting a result: route it, store its bytes, then register its ref.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use chrono::Utc;
use futures::StreamExt;
use noetl_core::{Error, Result};

use crate::{
    ByteStream, Envelope, PutOptions, Scope, Tier,
    envelope::{JSON, OCTETS, timestamp},
    payload::{self, Fingerprint, PIECE_BYTES, Payload, once},
    preview::preview,
    records::{Entry, Location, RecordTransaction},
    router::route,
    store::Tiers,
    tiers::bucket,
    uri::Uri,
};

const MAX_TTL: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
const MAX_LABEL_BYTES: usize = 512;

impl Tiers {
    pub(crate) async fn put(
        &self,
        uri: &Uri,
        options: &PutOptions,
        stream: ByteStream,
    ) -> Result<Envelope> {
        check_labels(options)?;
        let size_hint = options.size_hint.unwrap_or(0);
        route(options, size_hint, self.buckets.cloud_tier())?;
        let mut stream = stream.fuse().boxed();
        let start = payload::read_up_to(&mut stream, PIECE_BYTES).await?;
        let (tier, scope) = route(options, start.len() as u64, self.buckets.cloud_tier())?;
        let preview = preview(&start);
        let mut entry = new_entry(uri, options, tier, scope, preview.is_some());
        let payload = match start.len() as u64 <= PIECE_BYTES {
            true => Payload::Whole(start),
            false => Payload::Long(once(start).chain(stream).boxed()),
        };
        if tier == Tier::Disk || tier == Tier::Kv && !self.kv.is_set_up() {
            let upload_now = options.durable || !self.blobs.cache.spill().admits(size_hint);
            self.blobs.put(&mut entry, payload, upload_now).await?;
        } else {
            entry.place = self.write(&mut entry, uri, options, payload).await?;
            self.register(&entry).await?;
        }
        Ok(Envelope { preview, ..entry.envelope })
    }

    pub(crate) async fn register(&self, entry: &Entry) -> Result<()> {
        let mut change = RecordTransaction::default();
        change.add_entry(entry)?;
        match self.records.apply(change).await? {
            true => Ok(()),
            false => Err(Error::conflict(format!("{} exists already", entry.envelope.uri))),
        }
    }

    async fn write(
        &self,
        entry: &mut Entry,
        uri: &Uri,
        options: &PutOptions,
        payload: Payload,
    ) -> Result<Location> {
        let (tier, key) = (entry.envelope.store, uri.storage_key());
        let mut stream = match payload {
            Payload::Whole(bytes) => once(bytes),
            Payload::Long(stream) => stream,
        };
        if matches!(tier, Tier::S3 | Tier::Gcs) {
            let (store, path) = (self.buckets.of(tier).await?, bucket::path(&key)?);
            entry.set_fingerprint(payload::upload_and_hash(&store, &path, stream).await?);
            return Ok(Location::Key(key));
        }
        let bytes = payload::read_up_to(&mut stream, tier.limit_bytes()).await?;
        if bytes.len() as u64 >= tier.limit_bytes() {
            return Err(tier.too_large());
        }
        entry.set_fingerprint(Fingerprint::of(&bytes).await?);
        let here = Location::Worker(self.blobs.worker.clone());
        match tier {
            Tier::Memory => {
                self.memory.put(&entry.envelope.uri, &bytes, entry.created_micros).map(|()| here)
            }
            Tier::DuckDb => self.duckdb.put(entry, options, bytes).await.map(|()| here),
            Tier::Kv => self.kv.put(&key, bytes).await.map(|()| Location::Key(key)),
            Tier::Db => self.postgres.put(entry, options, &bytes).await.map(|()| Location::Row),
            _ => Ok(Location::Inline(BASE64_STANDARD.encode(bytes))),
        }
    }
}

fn check_labels(options: &PutOptions) -> Result<()> {
    let printable = |text: &String| text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if options.ttl.is_some_and(|ttl| ttl > MAX_TTL) {
        Err(Error::invalid("a TTL is at most 100 years: give none, to keep a result for its scope"))
    } else if [&options.step, &options.content_type]
        .into_iter()
        .flatten()
        .any(|l| l.len() > MAX_LABEL_BYTES)
    {
        Err(Error::invalid(format!("a step or content type is at most {MAX_LABEL_BYTES} bytes")))
    } else if !options.content_type.as_ref().is_none_or(printable) {
        Err(Error::invalid("a content type is printable ASCII"))
    } else {
        Ok(())
    }
}

pub(crate) fn new_entry(
    uri: &Uri,
    options: &PutOptions,
    store: Tier,
    scope: Scope,
    is_json: bool,
) -> Entry {
    let now = Utc::now();
    let expires_at = options.ttl.map(|ttl| timestamp(now + ttl));
    let mut envelope =
        Envelope { uri: uri.to_string(), store, scope, expires_at, ..Envelope::default() };
    let sniffed = if is_json { JSON } else { OCTETS };
    envelope.meta.content_type = options.content_type.as_deref().unwrap_or(sniffed).to_owned();
    envelope.meta.other.insert("created_at".to_owned(), timestamp(now).into());
    let step = options.step.as_ref().unwrap_or(&options.name).clone();
    Entry { envelope, step, created_micros: now.timestamp_micros(), place: Location::Blob }
}
