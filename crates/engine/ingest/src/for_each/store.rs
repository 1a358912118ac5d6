//! A ForEach's state: its parents, the chunks last emitted for each, and the parents that failed.
//! Only what has changed since the last barrier is in memory.

use std::collections::HashMap;

use arrow::array::ArrayRef;
use bytes::Bytes;
use noetl_codec::{RowCodec, Rows};
use noetl_connect::Chunk;
use noetl_core::{Epoch, Result, Vnode, table_id};
use noetl_pb::{Column, Node};
use noetl_state::{Snapshot, StateTable, WriteBatch};
use noetl_stream::{OperatorContext, set_aside};
use noetl_types::types;
use prost::Message;

use super::parent::Parent;
use crate::chunks::{self, PARENT};

const PARENTS_SLOT: u8 = 0;
/// `vnode | key` to chunks. A later segment has its number, as a `u32`, after the key.
const CHUNKS_SLOT: u8 = 1;
/// `vnode | key` to `read | is a retry | row`, for each parent whose last attempt failed.
const FAILED_SLOT: u8 = 3;
const SCAN_ENTRIES: usize = 4096;
const PARENT_OVERHEAD_BYTES: usize = 256;

pub(super) struct Store {
    parents: StateTable,
    chunks: StateTable,
    failed: StateTable,
    dirty_parents: HashMap<Bytes, Parent>,
    dirty_chunks: HashMap<Bytes, Vec<Chunk>>,
    dirty_failed: WriteBatch,
    dirty_bytes: usize,
}

impl Store {
    pub(super) fn new(context: &OperatorContext) -> Self {
        Self {
            parents: context.table(PARENTS_SLOT),
            chunks: context.table(CHUNKS_SLOT),
            failed: context.table(FAILED_SLOT),
            dirty_parents: HashMap::new(),
            dirty_chunks: HashMap::new(),
            dirty_failed: WriteBatch::default(),
            dirty_bytes: 0,
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.dirty_bytes
    }

    /// Brings parents into memory, to be changed through [`Self::parent`].
    pub(super) async fn load<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let mut missing = Rows::default();
        keys.filter(|key| !self.dirty_parents.contains_key(*key)).for_each(|key| missing.push(key));
        let found = self.parents.get_many(&missing).await?;
        for (key, stored) in missing.iter().zip(found) {
            self.dirty_bytes += PARENT_OVERHEAD_BYTES + stored.as_ref().map_or(0, Bytes::len);
            let parent = chunks::stored(stored.unwrap_or_default())?;
            self.dirty_parents.insert(Bytes::copy_from_slice(key), parent);
        }
        Ok(())
    }

    pub(super) fn parent(&mut self, key: &[u8]) -> &mut Parent {
        self.dirty_parents.get_mut(key).expect("the parent was loaded")
    }

    /// The loaded parents that have no row left.
    pub(super) fn deleted(&self) -> Vec<Bytes> {
        let gone = self.dirty_parents.iter().filter(|(_, parent)| parent.current().is_none());
        gone.map(|(key, _)| key.clone()).collect()
    }

    pub(super) async fn chunks(&self, key: &[u8], segment: u32) -> Result<Vec<Chunk>> {
        let key = &segment_key(key, segment);
        match self.dirty_chunks.get(key) {
            Some(chunks) => Ok(chunks.clone()),
            None => chunks::decode(self.chunks.get(key).await?.unwrap_or_default()),
        }
    }

    pub(super) fn set_chunks(&mut self, key: &[u8], segment: u32, chunks: Vec<Chunk>) {
        self.dirty_bytes += chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>();
        self.dirty_chunks.insert(segment_key(key, segment), chunks);
    }

    pub(super) fn set_failed(&mut self, key: &[u8], read: u64, is_retry: bool, row: &[u8]) {
        self.dirty_failed.put(key, &[&read.to_be_bytes()[..], &[is_retry.into()], row].concat());
    }

    pub(super) fn may_have_failed(&self) -> bool {
        !self.dirty_failed.is_empty() || !self.failed.is_empty()
    }

    pub(super) fn clear_failed(&mut self, key: &[u8]) {
        self.dirty_failed.delete(key);
    }

    pub(super) fn save(&mut self, epoch: Epoch) {
        let mut parents = WriteBatch::default();
        for (key, parent) in std::mem::take(&mut self.dirty_parents) {
            match parent.current() {
                Some(_) => parents.put(&key, &parent.encode_to_vec()),
                None => parents.delete(&key),
            }
        }
        let mut stored = WriteBatch::default();
        for (key, chunks) in std::mem::take(&mut self.dirty_chunks) {
            match chunks.is_empty() {
                false => stored.put(&key, &chunks::encode(&chunks)),
                true => stored.delete(&key),
            }
        }
        self.parents.write(epoch, parents);
        self.chunks.write(epoch, stored);
        self.failed.write(epoch, std::mem::take(&mut self.dirty_failed));
        self.dirty_bytes = 0;
    }

    /// Looks through saved parents from a key on, until about `wanted` of them are `due`. It
    /// returns those, and where to go on if it did not reach the end.
    pub(super) async fn find_due(
        &self,
        vnodes: &[Vnode],
        from: &[u8],
        wanted: usize,
        due: impl Fn(&Parent) -> bool,
    ) -> Result<(Vec<Bytes>, Option<Vec<u8>>)> {
        let mut found = Vec::new();
        for vnode in vnodes.iter().filter(|_| !self.parents.is_empty()) {
            let (start, end) = (vnode.to_be_bytes(), (vnode + 1).to_be_bytes());
            if from >= &end[..] {
                continue;
            }
            let mut cursor = self.parents.scan(from.max(&start[..]), Some(&end));
            while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
                for (key, value) in entries.keys.iter().zip(entries.values.iter()) {
                    if found.len() == wanted {
                        return Ok((found, Some(key.to_vec())));
                    }
                    if due(&chunks::stored(Bytes::copy_from_slice(value))?) {
                        found.push(Bytes::copy_from_slice(key));
                    }
                }
            }
        }
        Ok((found, None))
    }
}

fn segment_key(parent: &[u8], segment: u32) -> Bytes {
    let number = segment.to_be_bytes();
    [parent, if segment == 0 { &[] } else { &number }].concat().into()
}

/// The parent rows that a ForEach could not fetch for during a read.
pub struct FailedParents {
    pub columns: Vec<Column>,
    pub arrays: Vec<ArrayRef>,
    /// For each row, whether it was tried only because it had failed before.
    pub retries: Vec<bool>,
}

pub async fn failed_parents(snapshot: &Snapshot, node: &Node, read: u64) -> Result<FailedParents> {
    let (mut rows, mut retries) = (Rows::default(), Vec::new());
    let mut cursor =
        snapshot.table(table_id(node.id, FAILED_SLOT)).scan(&[], Some(&set_aside::PREFIX));
    while let Some(entries) = cursor.next(SCAN_ENTRIES).await? {
        for value in entries.values.iter() {
            if let Some([is_retry, row @ ..]) = value.strip_prefix(&read.to_be_bytes()) {
                retries.push(*is_retry != 0);
                rows.push(row);
            }
        }
    }
    let columns = node.columns[PARENT + 1..].to_vec();
    let arrays = RowCodec::new(&types(&columns)?).decode(&mut rows.iter().collect::<Vec<_>>())?;
    Ok(FailedParents { columns, arrays, retries })
}
