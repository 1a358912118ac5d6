//! Reads the parts of a run: from memory, else the disk cache, else the object store.
//!
//! Every part is checked wherever it came from. A bad cached copy is dropped and fetched again.

use std::{
    ops::Range,
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use noetl_cache::{DiskCache, Pool};
use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::Run;
use prost::Message;

use super::{Block, Directory, RunIndex, Section, chunk::Chunk, frame, path_of};
use crate::store::{ReadCounters, StoreInner};

/// A run of at most this size is fetched in one request.
pub(super) const SMALL_RUN_BYTES: u64 = 64 << 10;
/// The offset in a [`PartId`] under which a small run is cached whole.
pub(super) const WHOLE: u64 = u64::MAX;
const DISK_KEY_PREFIX: &[u8] = b"run/";

/// The memory cache's key for an index, directory or block: the run's lease and sequence, and the
/// offset in the run.
pub(crate) type PartId = [u64; 3];

/// What the memory cache holds.
#[derive(Clone)]
pub(crate) enum CachedPart {
    Index(Arc<RunIndex>),
    Directory(Arc<Directory>),
    Block(Arc<Block>),
    Chunk(Chunk),
    Whole(Bytes),
}

impl CachedPart {
    pub(crate) fn memory_bytes(&self) -> usize {
        match self {
            Self::Index(index) => index.encoded_len() + size_of_val(&index.sections[..]),
            Self::Directory(d) => {
                d.encoded_len() + size_of_val(&d.blocks[..]) + size_of_val(&d.chunks[..])
            }
            Self::Block(block) => block.memory_bytes(),
            Self::Chunk(chunk) => chunk.memory_bytes,
            Self::Whole(bytes) => bytes.len(),
        }
    }
}

/// How to parse one kind of part, and which caches keep it.
#[derive(Clone, Copy)]
struct PartKind {
    parse: fn(&[u8]) -> Result<CachedPart>,
    pool: Option<Pool>,
    keep_in_memory: bool,
    /// Whether reading it shows that new runs are worth caching. They have no chunks.
    is_read_back: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct RunReader<'a> {
    pub(crate) store: &'a StoreInner,
    pub(crate) counters: &'a ReadCounters,
    pub(crate) run: &'a Run,
}

impl RunReader<'_> {
    pub(crate) async fn index(self) -> Result<Arc<RunIndex>> {
        let parse = |bytes: &[u8]| Ok(CachedPart::Index(Arc::new(RunIndex::parse(bytes)?)));
        match self.metadata(self.run.index_offset..self.run.bytes, parse).await? {
            CachedPart::Index(index) => Ok(index),
            _ => Err(self.overlapping_parts()),
        }
    }

    pub(crate) fn index_in_memory(self) -> Option<Arc<RunIndex>> {
        match self.store.memory.get(&part_id(self.run, self.run.index_offset))? {
            CachedPart::Index(index) => Some(index),
            _ => None,
        }
    }

    pub(crate) async fn directory(self, section: &Section) -> Result<Arc<Directory>> {
        let parse = |bytes: &[u8]| Ok(CachedPart::Directory(Arc::new(Directory::parse(bytes)?)));
        match self.metadata(section.directory(), parse).await? {
            CachedPart::Directory(directory) => Ok(directory),
            _ => Err(self.overlapping_parts()),
        }
    }

    /// Reads blocks, named in ascending order. A long scan passes `keep_in_memory: false`, so as
    /// not to push out what lookups use.
    pub(crate) async fn blocks(
        self,
        section: &Section,
        directory: &Directory,
        blocks: &[usize],
        keep_in_memory: bool,
    ) -> Result<Vec<Arc<Block>>> {
        let parse =
            |bytes: &[u8]| Ok(CachedPart::Block(Arc::new(Block::parse(frame::open(bytes)?)?)));
        let pool = (!section.uncached).then_some(Pool::Data);
        let kind = PartKind { parse, pool, keep_in_memory, is_read_back: true };
        let extents: Vec<_> =
            blocks.iter().map(|block| directory.blocks[*block].extent()).collect();
        let block = |part| match part {
            CachedPart::Block(block) => Ok(block),
            _ => Err(self.overlapping_parts()),
        };
        self.parts(&extents, kind).await?.into_iter().map(block).collect()
    }

    pub(crate) async fn chunks(
        self,
        section: &Section,
        extents: &[Range<u64>],
        keep_in_memory: bool,
    ) -> Result<Vec<Chunk>> {
        let parse = |bytes: &[u8]| Ok(CachedPart::Chunk(Chunk::parse(frame::open(bytes)?)?));
        let pool = (!section.uncached).then_some(Pool::Data);
        let kind = PartKind { parse, pool, keep_in_memory, is_read_back: false };
        let chunk = |part| match part {
            CachedPart::Chunk(chunk) => Ok(chunk),
            _ => Err(self.overlapping_parts()),
        };
        self.parts(extents, kind).await?.into_iter().map(chunk).collect()
    }

    /// Loads the run into those pools of the disk cache that are set to refill its level.
    pub(crate) async fn refill(self, disk: &DiskCache) -> Result<()> {
        let [meta, data] = [Pool::Meta, Pool::Data].map(|pool| disk.refills(pool, self.run.level));
        if !meta && !data {
            return Ok(());
        }
        // Straight from the object store: asking the cache for a new run would only count misses.
        let load = |extent: Range<u64>| async move {
            let bytes = self.fetch(slice::from_ref(&extent)).await?.remove(0);
            if meta {
                disk.insert(Pool::Meta, &disk_key(self.run, extent.start), bytes.clone()).await;
            }
            Ok::<_, Error>(bytes)
        };
        let index = RunIndex::parse(&load(self.run.index_offset..self.run.bytes).await?);
        for section in &index.map_err(|error| self.in_run(error))?.sections {
            let directory = Directory::parse(&load(section.directory()).await?);
            let directory = directory.map_err(|error| self.in_run(error))?;
            if data && !section.uncached {
                let extents: Vec<_> = directory.data_extents().collect();
                for (extent, bytes) in extents.iter().zip(self.fetch(&extents).await?) {
                    disk.insert(Pool::Data, &disk_key(self.run, extent.start), bytes).await;
                }
            }
        }
        Ok(())
    }

    async fn metadata(
        self,
        at: Range<u64>,
        parse: fn(&[u8]) -> Result<CachedPart>,
    ) -> Result<CachedPart> {
        if let Some(part) = self.store.memory.get(&part_id(self.run, at.start)) {
            return Ok(part);
        }
        let kind =
            PartKind { parse, pool: Some(Pool::Meta), keep_in_memory: true, is_read_back: true };
        Ok(self.parts(slice::from_ref(&at), kind).await?.remove(0))
    }

    async fn parts(self, extents: &[Range<u64>], kind: PartKind) -> Result<Vec<CachedPart>> {
        let memory = &self.store.memory;
        let mut parts: Vec<_> =
            extents.iter().map(|extent| memory.get(&part_id(self.run, extent.start))).collect();
        let mut missing: Vec<_> = (0..parts.len()).filter(|i| parts[*i].is_none()).collect();
        if !missing.is_empty() {
            // Boxed, so that the callers' futures stay small where everything is in memory.
            Box::pin(self.load(extents, kind, &mut missing, &mut parts)).await?;
        }
        Ok(parts.into_iter().flatten().collect())
    }

    async fn load(
        self,
        extents: &[Range<u64>],
        kind: PartKind,
        missing: &mut Vec<usize>,
        parts: &mut [Option<CachedPart>],
    ) -> Result<()> {
        let mut found = |index: usize, part: CachedPart| {
            if kind.keep_in_memory {
                self.store.memory.insert(part_id(self.run, extents[index].start), part.clone());
            }
            parts[index] = Some(part);
        };
        if kind.is_read_back {
            let bytes = missing.iter().map(|index| extents[*index].end - extents[*index].start);
            self.counters.bytes_loaded.fetch_add(bytes.sum(), Relaxed);
        }
        let key = |index: usize| disk_key(self.run, extents[index].start);
        let in_memory = self.whole_in_memory().is_some();
        let disk = self.store.disk.as_ref().zip(kind.pool).filter(|_| !in_memory);
        if let Some((disk, pool)) = disk {
            let copies =
                disk.get_many(pool, missing.iter().map(|index| key(*index)).collect()).await;
            for (index, copy) in std::mem::take(missing).into_iter().zip(copies) {
                match copy.map(|bytes| (kind.parse)(&bytes)) {
                    Some(Ok(part)) => found(index, part),
                    Some(Err(_)) => {
                        disk.remove(pool, &key(index));
                        missing.push(index);
                    }
                    None => missing.push(index),
                }
            }
        }
        if !in_memory {
            self.counters.cache_misses.fetch_add(missing.len() as u64, Relaxed);
        }
        let wanted: Vec<_> = missing.iter().map(|index| extents[*index].clone()).collect();
        for (index, bytes) in missing.iter().zip(self.fetch(&wanted).await?) {
            let part = (kind.parse)(&bytes).map_err(|error| {
                self.store.memory.remove(&part_id(self.run, WHOLE));
                self.in_run(error.context(format!("at byte {}", extents[*index].start)))
            })?;
            found(*index, part);
            if let Some((disk, pool)) = disk {
                // Copied, since a slice would keep the whole response in memory.
                disk.offer(pool, &key(*index), Bytes::copy_from_slice(&bytes));
            }
        }
        Ok(())
    }

    /// Gets extents from the object store, which joins those that are close into one request.
    async fn fetch(self, extents: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if extents.is_empty() {
            return Ok(Vec::new());
        }
        let whole = match self.whole_in_memory() {
            Some(bytes) => bytes,
            None if self.run.bytes > SMALL_RUN_BYTES => return self.get(extents).await,
            None => {
                let bytes = self.get(slice::from_ref(&(0..self.run.bytes))).await?.remove(0);
                self.store
                    .memory
                    .insert(part_id(self.run, WHOLE), CachedPart::Whole(bytes.clone()));
                bytes
            }
        };
        let cut = |extent: &Range<u64>| {
            let part = whole.get(extent.start as usize..extent.end as usize);
            part.map(|part| whole.slice_ref(part)).ok_or_else(|| self.cut_short())
        };
        extents.iter().map(cut).collect()
    }

    fn whole_in_memory(self) -> Option<Bytes> {
        if !self.run.inline.is_empty() {
            return Some(self.run.inline.clone());
        }
        match self.store.memory.get(&part_id(self.run, WHOLE))? {
            CachedPart::Whole(bytes) => Some(bytes),
            _ => None,
        }
    }

    async fn get(self, extents: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = self.store.objects.get_ranges(&path_of(self.run), extents).await;
        let parts = read.map_err(|error| self.in_run(error.into()))?;
        let lengths = extents.iter().map(|extent| (extent.end - extent.start) as usize);
        if lengths.eq(parts.iter().map(Bytes::len)) { Ok(parts) } else { Err(self.cut_short()) }
    }

    fn cut_short(self) -> Error {
        self.in_run(Error::corrupt("it is cut short"))
    }

    fn overlapping_parts(self) -> Error {
        self.in_run(Error::corrupt("two of its parts are at one offset"))
    }

    fn in_run(self, error: Error) -> Error {
        let kind =
            if error.kind() == ErrorKind::NotFound { ErrorKind::Corrupt } else { error.kind() };
        error.with_kind(kind).context(format!("cannot read {}", path_of(self.run)))
    }
}

pub(super) fn part_id(run: &Run, offset: u64) -> PartId {
    [run.lease, run.sequence, offset]
}

pub(crate) fn disk_key(run: &Run, offset: u64) -> Vec<u8> {
    let mut key = disk_prefix([run.lease, run.sequence]);
    key.extend(offset.to_be_bytes());
    key
}

/// The prefix of a run's keys in the disk cache, from the run's lease and sequence.
pub(crate) fn disk_prefix(run: [u64; 2]) -> Vec<u8> {
    [DISK_KEY_PREFIX, run.map(u64::to_be_bytes).as_flattened()].concat()
}
