//! A scan of an actor's vnodes in key order, which does one slice of the work at each barrier.
//!
//! Its position is stored for each vnode, so it goes on after a crash, whoever owns the vnode then.
//! The stored value is the number of the pass, which tells one scan from the next. Then comes the
//! first key that is not scanned yet, or nothing once the vnode is done.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use arrow::array::BooleanArray;
use noetl_codec::{Rows, integer};
use noetl_core::{Epoch, Result, Vnode};
use noetl_state::{Cursor, StateTable, WriteBatch};

use crate::layout::{take_integer, vnode_of};

/// How much time and how many rows one slice may take.
pub(crate) struct SliceBudget {
    deadline: Instant,
    rows: usize,
}

impl SliceBudget {
    pub(crate) fn new(time: Duration, rows: usize) -> Self {
        Self { deadline: Instant::now() + time, rows }
    }

    /// Counts rows emitted, and says whether more may follow.
    pub(crate) fn spend(&mut self, rows: usize) -> bool {
        self.rows = self.rows.saturating_sub(rows);
        self.rows > 0 && Instant::now() < self.deadline
    }
}

pub(crate) struct ResumableScan {
    table: StateTable,
    vnodes: Vec<Vnode>,
    /// `None` until loaded.
    pass: Option<u64>,
    /// For each unfinished vnode, the first key that is not scanned yet.
    next_keys: BTreeMap<Vnode, Vec<u8>>,
    begun: bool,
    unsaved: WriteBatch,
}

impl ResumableScan {
    pub(crate) fn new(table: StateTable, vnodes: Vec<Vnode>) -> Self {
        let (next_keys, unsaved) = Default::default();
        Self { table, vnodes, pass: None, next_keys, begun: false, unsaved }
    }

    /// Loads the stored position of this pass. A new pass starts at each vnode's first key.
    pub(crate) async fn load(&mut self, pass: u64) -> Result<()> {
        if self.pass == Some(pass) {
            return Ok(());
        }
        let keys: Rows = self.vnodes.iter().map(|vnode| vnode.to_be_bytes()).collect();
        self.next_keys.clear();
        self.begun = false;
        for (key, stored) in keys.iter().zip(self.table.get_many(&keys).await?) {
            let mut next = stored.as_deref().unwrap_or_default();
            if stored.is_some() && take_integer(&mut next)? as u64 == pass {
                self.begun = true;
            } else {
                next = key;
            }
            if !next.is_empty() {
                self.next_keys.insert(vnode_of(key), next.to_vec());
            }
        }
        self.pass = Some(pass);
        Ok(())
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.begun
    }

    pub(crate) fn is_done(&self) -> bool {
        self.pass.is_some() && self.next_keys.is_empty()
    }

    /// Which of these keys have been scanned.
    pub(crate) fn reached(&self, keys: &Rows) -> BooleanArray {
        let reached =
            |key: &[u8]| self.next_keys.get(&vnode_of(key)).is_none_or(|next| key < &next[..]);
        keys.iter().map(reached).collect::<Vec<_>>().into()
    }

    /// The first unfinished vnode.
    pub(crate) fn next_vnode(&self) -> Option<Vnode> {
        self.next_keys.keys().next().copied()
    }

    /// Reads what is left of an unfinished vnode.
    pub(crate) fn cursor(&self, vnode: Vnode, rows: &StateTable) -> Cursor {
        let rest = self.rest(vnode);
        rows.scan(&rest.start, Some(&rest.end))
    }

    /// The keys that are left of an unfinished vnode.
    pub(crate) fn rest(&self, vnode: Vnode) -> Range<Vec<u8>> {
        self.next_keys[&vnode].clone()..(vnode + 1).to_be_bytes().to_vec()
    }

    /// Marks every key of a vnode up to this one as scanned.
    pub(crate) fn advance_past(&mut self, key: &[u8]) {
        let next = [key, &[0]].concat();
        self.record(vnode_of(key), &next);
        self.next_keys.insert(vnode_of(key), next);
    }

    pub(crate) fn finish_vnode(&mut self, vnode: Vnode) {
        self.record(vnode, &[]);
        self.next_keys.remove(&vnode);
    }

    pub(crate) fn finish(&mut self) {
        while let Some(vnode) = self.next_vnode() {
            self.finish_vnode(vnode);
        }
    }

    pub(crate) fn save(&mut self, epoch: Epoch) {
        self.table.write(epoch, std::mem::take(&mut self.unsaved));
    }

    fn record(&mut self, vnode: Vnode, next: &[u8]) {
        self.begun = true;
        self.unsaved.put_with(&vnode.to_be_bytes(), |value| {
            integer::put(self.pass.unwrap_or(0) as i64, value);
            value.extend_from_slice(next);
        });
    }
}
