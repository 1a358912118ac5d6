//! Payload streams: hashing, verifying, and copying to and from object stores in bounded memory.

use std::{io::Write, ops::Range, sync::Arc};

use async_stream::try_stream;
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use noetl_core::{Error, MB, Result};
use object_store::{ObjectStore, ObjectStoreExt, WriteMultipart, path::Path};
use ring::digest::{self, SHA256};
use tokio_util::io::ReaderStream;

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// A payload up to this size is handled in one piece, and a larger one in pieces of this size.
pub(crate) const PIECE_BYTES: u64 = 16 * MB;
/// Up to this size, hashing in place is quicker than handing the bytes to another thread.
const INLINE_HASH_BYTES: usize = 256 * 1024;
const PARTS_IN_FLIGHT: usize = 2;

pub(crate) enum Payload {
    Whole(Bytes),
    /// Longer than one piece.
    Long(ByteStream),
}

/// What identifies a payload.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fingerprint {
    pub(crate) sha256: String,
    pub(crate) bytes: u64,
}

impl Fingerprint {
    pub(crate) async fn of(bytes: &Bytes) -> Result<Self> {
        Ok(Hasher::new().update(bytes).await?.finish())
    }
}

pub(crate) struct Hasher {
    context: digest::Context,
    pub(crate) bytes: u64,
}

impl Hasher {
    pub(crate) fn new() -> Self {
        Self { context: digest::Context::new(&SHA256), bytes: 0 }
    }

    pub(crate) async fn update(mut self, bytes: &Bytes) -> Result<Self> {
        self.bytes += bytes.len() as u64;
        let (inline, bytes) = (bytes.len() <= INLINE_HASH_BYTES, bytes.clone());
        let update = move || {
            self.context.update(&bytes);
            self
        };
        Ok(if inline { update() } else { tokio::task::spawn_blocking(update).await? })
    }

    pub(crate) fn finish(self) -> Fingerprint {
        Fingerprint { sha256: hex::encode(self.context.finish()), bytes: self.bytes }
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&SHA256, bytes))
}

pub(crate) fn once(bytes: Bytes) -> ByteStream {
    stream::iter([Ok(bytes)]).boxed()
}

pub(crate) fn read_file(file: tokio::fs::File) -> ByteStream {
    ReaderStream::with_capacity(file, 2 * MB as usize).err_into().boxed()
}

/// Reads until the stream ends, or has given more than `most_bytes`.
pub(crate) async fn read_up_to(stream: &mut ByteStream, most_bytes: u64) -> Result<Bytes> {
    let (mut chunks, mut bytes) = (Vec::new(), 0);
    while bytes <= most_bytes
        && let Some(chunk) = stream.try_next().await?
    {
        bytes += chunk.len() as u64;
        if !chunk.is_empty() {
            chunks.push(chunk);
        }
    }
    Ok(if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() })
}

/// The whole of a stream that must be shorter than `limit_bytes`.
pub(crate) async fn collect(mut stream: ByteStream, limit_bytes: u64) -> Result<Bytes> {
    let bytes = read_up_to(&mut stream, limit_bytes).await?;
    if bytes.len() as u64 >= limit_bytes {
        let limit = limit_bytes / MB;
        return Err(Error::exhausted(format!("it must be under {limit} MB to be held in memory")));
    }
    Ok(bytes)
}

/// Checks the bytes as they pass. The last chunk is held back until all are known to be right.
pub(crate) fn verified(mut stream: ByteStream, sha256: String) -> ByteStream {
    Box::pin(try_stream! {
        let (mut hasher, mut held) = (Hasher::new(), None);
        while let Some(chunk) = stream.try_next().await? {
            hasher = hasher.update(&chunk).await?;
            if let Some(earlier) = held.replace(chunk) {
                yield earlier;
            }
        }
        let found = hasher.finish().sha256;
        if !found.eq_ignore_ascii_case(&sha256) {
            Err(Error::corrupt(format!(
                "the stored bytes are damaged: their SHA-256 is {found}, not {sha256}"
            )))?;
        }
        if let Some(last) = held {
            yield last;
        }
    })
}

pub(crate) fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b, 0x08])
}

pub(crate) fn gunzip(mut stream: ByteStream) -> ByteStream {
    /// The input inflated at a time. It gives at most about 16 MB of output.
    const STEP_BYTES: usize = 16 * 1024;
    let damaged = |error| Error::corrupt(format!("the stored bytes are not valid gzip: {error}"));
    Box::pin(try_stream! {
        let mut decoder = MultiGzDecoder::new(Vec::new());
        while let Some(chunk) = stream.try_next().await? {
            for step in chunk.chunks(STEP_BYTES) {
                decoder.write_all(step).map_err(damaged)?;
                yield Bytes::from(std::mem::take(decoder.get_mut()));
            }
        }
        yield Bytes::from(decoder.finish().map_err(damaged)?);
    })
}

pub(crate) fn pieces(bytes: u64) -> impl Iterator<Item = Range<u64>> + Send {
    let starts = (0..bytes.max(1)).step_by(PIECE_BYTES as usize);
    starts.map(move |start| start..bytes.min(start + PIECE_BYTES))
}

/// Reads an object a piece at a time, so that no request outlasts its timeout.
pub(crate) async fn download(store: Arc<dyn ObjectStore>, path: Path) -> Result<ByteStream> {
    let found = store.get(&path).await?;
    if found.meta.size <= PIECE_BYTES {
        return Ok(once(found.bytes().await?));
    }
    let fetch = move |range| {
        let (store, path) = (store.clone(), path.clone());
        async move { Ok(store.get_range(&path, range).await?) }
    };
    Ok(stream::iter(pieces(found.meta.size)).then(fetch).boxed())
}

/// Writes an object, which appears only if the stream ends well.
pub(crate) async fn upload(store: &dyn ObjectStore, path: &Path, stream: ByteStream) -> Result<()> {
    let mut stream = stream.fuse().boxed();
    let start = read_up_to(&mut stream, PIECE_BYTES).await?;
    if start.len() as u64 <= PIECE_BYTES {
        store.put(path, start.into()).await?;
        return Ok(());
    }
    let parts = store.put_multipart(path).await?;
    let mut parts = WriteMultipart::new_with_chunk_size(parts, PIECE_BYTES as usize);
    let mut stream = once(start).chain(stream);
    let sent = async {
        while let Some(chunk) = stream.try_next().await? {
            parts.wait_for_capacity(PARTS_IN_FLIGHT).await?;
            parts.put(chunk);
        }
        Ok(())
    };
    match sent.await {
        Ok(()) => Ok(parts.finish().await.map(drop)?),
        Err(error) => {
            let _ = parts.abort().await;
            Err(error)
        }
    }
}

/// Like `upload`, for a stream whose fingerprint is not yet known.
pub(crate) async fn upload_and_hash(
    store: &dyn ObjectStore,
    path: &Path,
    mut stream: ByteStream,
) -> Result<Fingerprint> {
    let (done, fingerprint) = tokio::sync::oneshot::channel();
    let hashed = Box::pin(try_stream! {
        let mut hasher = Hasher::new();
        while let Some(chunk) = stream.try_next().await? {
            hasher = hasher.update(&chunk).await?;
            yield chunk;
        }
        let _ = done.send(hasher.finish());
    });
    upload(store, path, hashed).await?;
    fingerprint.await.map_err(|_| Error::internal("an upload ended before its stream did"))
}
