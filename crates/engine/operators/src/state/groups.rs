//! Numbers the groups, partitions or join keys that an operator has in memory.
//!
//! A group's storage key is its vnode and its columns. A group is *closed* once the watermark has
//! passed its time column, so that it can never change again. That column comes first in the key,
//! so that the closed groups of a vnode are one range.

use std::ops::Range;

use arrow::array::{ArrayRef, Int64Array, UInt32Array};
use bytes::Bytes;
use noetl_codec::{KeyCodec, Rows, VNODE_BYTES};
use noetl_core::{Epoch, Result, Vnode};
use noetl_pb::{Barrier, TimeBound};
use noetl_state::{StateTable, prefetch};
use noetl_stream::{Frontier, OperatorContext};
use noetl_types::Type;

use super::{Expiry, KeyTable, retain, vec_bytes, worth_compacting};
use crate::{
    ordinal::{from_ordinals, is_timestamp, times},
    pick, take_all,
};

pub(crate) struct Groups {
    codec: KeyCodec,
    /// The group columns, in their order in the key.
    key_order: Vec<u32>,
    distribution: Vec<u32>,
    vnode_count: u16,
    expiry: Option<(Expiry, Type)>,
    keys: KeyTable,
    vnodes: Vec<Vnode>,
    /// Each group's value in the time column. Empty if nothing expires.
    times: Vec<i64>,
    /// Every stored group is in memory.
    complete: bool,
    /// About how many groups in memory are empty or closed.
    garbage: usize,
    scratch: Rows,
}

impl Groups {
    /// The column numbers in `distribution` and `expire` index `types`.
    pub(crate) fn new(
        context: &OperatorContext,
        types: &[Type],
        distribution: &[u32],
        expire: Option<&TimeBound>,
        stored_in: &StateTable,
    ) -> Self {
        let expire = expire.filter(|bound| is_timestamp(&types[bound.column as usize]));
        let mut key_order: Vec<u32> = (0..types.len() as u32).collect();
        key_order.sort_by_key(|column| expire.is_none_or(|bound| bound.column != *column));
        let types = pick(types, &key_order);
        Self {
            codec: KeyCodec::new(&types),
            key_order,
            distribution: if context.node.single { Vec::new() } else { distribution.to_vec() },
            vnode_count: context.vnode_count,
            expiry: expire.map(|bound| (Expiry::new(context, bound), types[0].clone())),
            keys: KeyTable::default(),
            vnodes: Vec::new(),
            times: Vec::new(),
            complete: stored_in.is_empty(),
            garbage: 0,
            scratch: Rows::default(),
        }
    }

    /// For an input that is hashed by all of `columns`. Those and `expire`'s column index `input`.
    pub(crate) fn partitions(
        context: &OperatorContext,
        input: &[Type],
        columns: &[u32],
        expire: Option<&TimeBound>,
        stored_in: &StateTable,
    ) -> Self {
        let expire = expire.and_then(|bound| {
            let column = columns.iter().position(|column| *column == bound.column)? as u32;
            Some(TimeBound { column, ..bound.clone() })
        });
        let all: Vec<u32> = (0..columns.len() as u32).collect();
        Self::new(context, &pick(input, columns), &all, expire.as_ref(), stored_in)
    }

    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether every stored group is in memory, so that a new group needs no lookup.
    pub(crate) fn is_complete(&self) -> bool {
        self.complete
    }

    /// Replaces `ids` by each row's group, and returns the groups that are new in memory.
    pub(crate) fn assign(
        &mut self,
        columns: &[ArrayRef],
        rows: usize,
        ids: &mut Vec<u32>,
    ) -> Result<Range<u32>> {
        let before = self.len() as u32;
        if columns.is_empty() {
            *ids = vec![self.keys.intern(&[], 0); rows];
            self.vnodes.resize(1, 0);
            return Ok(before..1);
        }
        self.codec.encode(&pick(columns, &self.key_order), rows, &mut self.scratch)?;
        self.keys.intern_all(&self.scratch, None, ids);
        let new = before..self.len() as u32;
        if new.is_empty() {
            return Ok(new);
        }
        let mut firsts = Vec::with_capacity(new.len());
        for (row, id) in ids.iter().enumerate() {
            if *id == before + firsts.len() as u32 {
                firsts.push(row as u32);
            }
        }
        if self.expiry.is_some() {
            let times = times(&columns[self.key_order[0] as usize]);
            self.times.extend(firsts.iter().map(|row| times[*row as usize]));
        }
        let hashed = take_all(&pick(columns, &self.distribution), &UInt32Array::from(firsts))?;
        let mut vnodes = Vec::new();
        noetl_codec::vnodes(&hashed, new.len(), self.vnode_count, &mut vnodes)?;
        self.vnodes.extend(vnodes);
        Ok(new)
    }

    /// Numbers the rows' groups from 0, with no regard to those in memory.
    pub(crate) fn number(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let (mut keys, mut numbers) = (Rows::default(), Vec::new());
        self.codec.encode(&pick(columns, &self.key_order), rows, &mut keys)?;
        KeyTable::default().intern_all(&keys, None, &mut numbers);
        Ok(numbers)
    }

    /// Returns the id of the group with this storage key, adding the group to memory if it is not
    /// there.
    pub(crate) fn assign_stored(&mut self, storage_key: &[u8]) -> u32 {
        debug_assert!(self.expiry.is_none());
        let id = self.keys.intern(&storage_key[VNODE_BYTES..], 0);
        self.vnodes.resize(self.len(), Vnode::from_be_bytes([storage_key[0], storage_key[1]]));
        id
    }

    /// Adds a group with no columns, which stands for a whole vnode.
    pub(crate) fn assign_vnode(&mut self, vnode: Vnode) {
        self.keys.intern(&[], vnode.into());
        self.vnodes.push(vnode);
    }

    /// Starts to bring a group's storage key into the processor's cache.
    #[inline]
    pub(crate) fn prefetch(&self, id: u32) {
        self.keys.prefetch(id);
        prefetch(&self.vnodes[id as usize]);
    }

    /// Replaces `out` by the group's storage key.
    #[inline]
    pub(crate) fn storage_key(&self, id: u32, out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(&self.vnodes[id as usize].to_be_bytes());
        out.extend_from_slice(self.keys.key(id));
    }

    /// Reads the stored values of groups that are new in memory, leaving out those that have none.
    pub(crate) async fn load(
        &self,
        table: &StateTable,
        new: Range<u32>,
    ) -> Result<Vec<(u32, Bytes)>> {
        if self.complete || new.is_empty() {
            return Ok(Vec::new());
        }
        let (mut keys, mut key) = (Rows::default(), Vec::new());
        for id in new.clone() {
            self.storage_key(id, &mut key);
            keys.push(&key);
        }
        let values = table.get_many(&keys).await?;
        Ok(new.zip(values).filter_map(|(id, value)| Some((id, value?))).collect())
    }

    pub(crate) fn columns(&self, ids: &[u32]) -> Result<Vec<ArrayRef>> {
        let mut keys: Vec<&[u8]> = ids.iter().map(|id| self.keys.key(*id)).collect();
        let mut columns: Vec<_> =
            self.key_order.iter().zip(self.codec.decode(&mut keys)?).collect();
        columns.sort_by_key(|(column, _)| **column);
        Ok(columns.into_iter().map(|(_, values)| values).collect())
    }

    pub(crate) fn advance(&mut self, barrier: &Barrier, frontier: &Frontier) {
        if let Some((expiry, _)) = &mut self.expiry {
            expiry.advance(barrier, frontier);
        }
    }

    /// Whether the group will never change again, so that nothing about it need be stored.
    #[inline]
    pub(crate) fn is_closed(&self, id: u32) -> bool {
        self.expiry.as_ref().is_some_and(|(expiry, _)| expiry.is_closed(self.times[id as usize]))
    }

    /// Deletes what a table holds for the groups that this barrier closed.
    pub(crate) async fn sweep(&mut self, table: &StateTable, epoch: Epoch) -> Result<()> {
        let Some((expiry, time_type)) = &self.expiry else { return Ok(()) };
        let Some(closing) = expiry.closing() else { return Ok(()) };
        let closing = from_ordinals(Int64Array::from(closing.to_vec()), time_type)?;
        let mut range = Rows::default();
        KeyCodec::new(std::slice::from_ref(time_type)).encode(&[closing], 2, &mut range)?;
        let mut sweep = expiry.sweep(table, [range.get(0), range.get(1)], epoch);
        while let Some(deleted) = sweep.next().await? {
            self.garbage += deleted.keys.len();
        }
        Ok(())
    }

    pub(crate) fn add_garbage(&mut self, groups: usize) {
        self.garbage += groups;
    }

    pub(crate) fn wants_compaction(&self) -> bool {
        worth_compacting(self.garbage, self.len())
    }

    /// Forgets the groups that are closed or not `live`, and returns the old ids of the others.
    pub(crate) fn compact(&mut self, live: impl Fn(usize) -> bool) -> Vec<u32> {
        let ids = 0..self.len() as u32;
        let kept: Vec<u32> = ids.filter(|id| live(*id as usize) && !self.is_closed(*id)).collect();
        self.keys = self.keys.retained(&kept, |scope| scope);
        retain(&mut self.vnodes, &kept);
        if self.expiry.is_some() {
            retain(&mut self.times, &kept);
        }
        self.garbage = 0;
        kept
    }

    /// Forgets every group, for an operator that stores none.
    pub(crate) fn clear(&mut self) {
        self.keys.clear();
        self.vnodes.clear();
    }

    pub(crate) fn evict(&mut self) {
        self.complete &= self.len() == 0;
        self.compact(|_| false);
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.keys.memory_bytes() + vec_bytes(&self.vnodes) + vec_bytes(&self.times)
    }
}
