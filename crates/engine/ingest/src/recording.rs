//! Recorded reads. An actor packs the chunks of one epoch into one `disk` result, and indexes them
//! in a state table under `vnode | execution | name of the read`.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use noetl_connect::Chunk;
use noetl_core::{Context, Epoch, Error, MB, Result, Vnode, table_id};
use noetl_pb::Recording;
use noetl_state::{StateTable, WriteBatch};
use noetl_store::{PutOptions, ResultStore, Scope, Tier};
use noetl_stream::{OperatorContext, Signals};
use prost::Message;
use quick_cache::{Weighter, sync::Cache};

use crate::{Ingest, chunks};

const INDEX_SLOT: u8 = 2;
const PACK_HEADER: &[u8] = b"NOETLREC\x01";
/// Past this, the actor asks for a barrier.
const PACK_BYTES: usize = 16 * MB as usize;
const CACHED_PACK_BYTES: u64 = 64 * MB;
const SCAN_ENTRIES: usize = 1024;

/// Where in a pack one read's chunks are.
#[derive(Message)]
struct Place {
    #[prost(string, tag = "1")]
    uri: String,
    #[prost(uint64, tag = "2")]
    offset: u64,
    #[prost(uint64, tag = "3")]
    length: u64,
}

#[derive(Clone)]
struct PackSize;

impl Weighter<String, Bytes> for PackSize {
    /// Capped, so that even an oversized pack is fetched only once while it is being read.
    fn weight(&self, _uri: &String, pack: &Bytes) -> u64 {
        (pack.len() as u64).min(CACHED_PACK_BYTES / 4)
    }
}

/// What one execution of one node has recorded.
pub(crate) struct Recordings {
    pub(crate) index: StateTable,
    execution: u64,
    results: ResultStore,
    packs: Cache<String, Bytes, PackSize>,
}

impl Recordings {
    fn new(index: StateTable, execution: u64, results: ResultStore) -> Self {
        Self {
            index,
            execution,
            results,
            packs: Cache::with_weighter(4, CACHED_PACK_BYTES, PackSize),
        }
    }

    /// Those of the live pipeline, for a replay.
    pub(crate) fn committed(ingest: &Ingest, of: &Recording) -> Result<Self> {
        let index = (ingest.snapshots)(of.pipeline)?.table(table_id(of.node, INDEX_SLOT));
        Ok(Self::new(index, of.execution, ingest.results.clone()))
    }

    pub(crate) fn key(&self, vnode: Vnode, name: &[u8]) -> Vec<u8> {
        [&vnode.to_be_bytes()[..], &self.execution.to_be_bytes(), name].concat()
    }

    pub(crate) async fn get(&self, key: &[u8]) -> Result<Option<Vec<Chunk>>> {
        match self.index.get(key).await? {
            Some(place) => self.load(place).await.map(Some),
            None => Ok(None),
        }
    }

    /// The chunks that a value of the index points to.
    pub(crate) async fn load(&self, place: Bytes) -> Result<Vec<Chunk>> {
        let Place { uri, offset, length } = chunks::stored(place)?;
        let pack = self.packs.get_or_insert_async(&uri, self.results.get(&uri)).await;
        let pack = pack.context("a recorded read")?;
        let range = offset as usize..offset.saturating_add(length) as usize;
        if !pack.starts_with(PACK_HEADER) || range.end > pack.len() {
            return Err(Error::corrupt(format!(
                "{uri} is no recording that this version can read"
            )));
        }
        chunks::decode(pack.slice(range))
    }
}

pub(crate) struct Recorder {
    pub(crate) recordings: Recordings,
    step: String,
    signals: Signals,
    pending: BTreeMap<Vec<u8>, Bytes>,
    pending_bytes: usize,
    removed: WriteBatch,
    /// The packs that it has uploaded and not deleted.
    packs: HashSet<String>,
}

impl Recorder {
    pub(crate) fn new(ingest: &Ingest, context: &OperatorContext, execution: u64) -> Self {
        Self {
            recordings: Recordings::new(
                context.table(INDEX_SLOT),
                execution,
                ingest.results.clone(),
            ),
            step: context.node.step.clone(),
            signals: context.signals.clone(),
            pending: BTreeMap::new(),
            pending_bytes: 0,
            removed: WriteBatch::default(),
            packs: HashSet::new(),
        }
    }

    pub(crate) fn record(&mut self, key: Vec<u8>, chunks: &[Chunk]) {
        let encoded = chunks::encode(chunks);
        self.pending_bytes += encoded.len();
        self.pending.insert(key, encoded);
        if self.is_full() {
            self.signals.request_barrier();
        }
    }

    pub(crate) fn remove(&mut self, key: &[u8]) {
        self.pending_bytes -= self.pending.remove(key).map_or(0, |encoded| encoded.len());
        self.removed.delete(key);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.pending_bytes > PACK_BYTES
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.pending_bytes
    }

    /// Also finds what is not sealed yet.
    pub(crate) async fn get(&self, key: &[u8]) -> Result<Option<Vec<Chunk>>> {
        match self.pending.get(key) {
            Some(encoded) => chunks::decode(encoded.clone()).map(Some),
            None => self.recordings.get(key).await,
        }
    }

    /// Uploads the epoch's pack before indexing it, so that a checkpoint never points at nothing.
    pub(crate) async fn seal(&mut self, epoch: Epoch) -> Result<()> {
        self.recordings.index.write(epoch, std::mem::take(&mut self.removed));
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut pack = Vec::with_capacity(PACK_HEADER.len() + self.pending_bytes);
        pack.extend_from_slice(PACK_HEADER);
        self.pending.values().for_each(|encoded| pack.extend_from_slice(encoded));
        let options = PutOptions {
            execution: self.recordings.execution.to_string(),
            name: self.step.clone(),
            scope: Some(Scope::Workflow),
            tier: Some(Tier::Disk),
            durable: true,
            ..PutOptions::default()
        };
        let uri = self.recordings.results.put(options, pack.into()).await?.uri;

        self.packs.insert(uri.clone());
        let mut index = WriteBatch::default();
        let mut place = Place { uri, offset: PACK_HEADER.len() as u64, length: 0 };
        for (key, encoded) in std::mem::take(&mut self.pending) {
            place.offset += place.length;
            place.length = encoded.len() as u64;
            index.put(&key, &place.encode_to_vec());
        }
        self.recordings.index.write(epoch, index);
        self.pending_bytes = 0;
        Ok(())
    }

    /// Takes earlier executions out of the index. Their packs go when an execution succeeds.
    pub(crate) async fn forget_earlier(&self, vnodes: &[Vnode], epoch: Epoch) -> Result<()> {
        if !self.recordings.index.is_empty() {
            for vnode in vnodes {
                self.forget(&vnode.to_be_bytes(), &self.recordings.key(*vnode, &[]), epoch).await?;
            }
        }
        Ok(())
    }

    /// Takes a range out of the index, and returns the packs that it pointed to.
    pub(crate) async fn forget(
        &self,
        from: &[u8],
        below: &[u8],
        epoch: Epoch,
    ) -> Result<Vec<String>> {
        let mut cursor = self.recordings.index.scan(from, Some(below));
        let mut deletes = WriteBatch::default();
        let mut packs = Vec::new();
        while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
            for (key, place) in entries.keys.iter().zip(entries.values.iter()) {
                deletes.delete(key);
                packs.push(chunks::stored::<Place>(Bytes::copy_from_slice(place))?.uri);
            }
            packs.dedup();
        }
        if !deletes.is_empty() {
            self.recordings.index.write(epoch, deletes);
        }
        Ok(packs)
    }

    /// Deletes the packs that the index no longer points to. All that the index has must be
    /// committed, as it is before a barrier's `seal`.
    pub(crate) async fn delete_replaced_packs(&mut self, vnodes: &[Vnode]) -> Result<()> {
        let mut replaced = self.packs.clone();
        for vnode in vnodes {
            let mut cursor = self.recordings.index.scan_prefix(&self.recordings.key(*vnode, &[]));
            while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
                for place in entries.values.iter() {
                    replaced.remove(&chunks::stored::<Place>(Bytes::copy_from_slice(place))?.uri);
                }
            }
        }
        self.delete_packs(replaced).await;
        Ok(())
    }

    /// A pack that cannot be deleted now goes with its execution's other results.
    pub(crate) async fn delete_packs(&mut self, packs: impl IntoIterator<Item = String>) {
        for uri in packs {
            self.packs.remove(&uri);
            if let Err(error) = self.recordings.results.delete(&uri).await {
                tracing::debug!(%error, uri, "a recording was left for later");
            }
        }
    }
}
