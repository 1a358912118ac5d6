//! A pass over an actor's vnodes in key order, spread over barriers.
//!
//! Its place is stored for each vnode, so it goes on after a crash, whoever owns the vnode then.
//! The stored value is the pass's number, then the first key not reached, or nothing at the end.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use arrow::array::BooleanArray;
use noetl_codec::{Rows, integer};
use noetl_core::{Epoch, Result, Vnode};
use noetl_state::{Cursor, StateTable, WriteBatch, prefix_end};

use crate::layout::{take_integer, vnode_of};

/// The work that one barrier may be held up for.
pub(crate) struct Allowance {
    deadline: Instant,
    rows: usize,
}

impl Allowance {
    pub(crate) fn new(time: Duration, rows: usize) -> Self {
        Self { deadline: Instant::now() + time, rows }
    }

    /// Counts rows emitted, and says whether more may follow.
    pub(crate) fn spend(&mut self, rows: usize) -> bool {
        self.rows = self.rows.saturating_sub(rows);
        self.rows > 0 && Instant::now() < self.deadline
    }
}

pub(crate) struct Walk {
    table: StateTable,
    vnodes: Vec<Vnode>,
    /// `None` until loaded.
    pass: Option<u64>,
    /// For each unfinished vnode, the first key not reached.
    ahead: BTreeMap<Vnode, Vec<u8>>,
    begun: bool,
    unsaved: WriteBatch,
}

impl Walk {
    pub(crate) fn new(table: StateTable, vnodes: Vec<Vnode>) -> Self {
        let (ahead, unsaved) = Default::default();
        Self { table, vnodes, pass: None, ahead, begun: false, unsaved }
    }

    /// Takes up a pass where it was left, or from the start if it is new.
    pub(crate) async fn load(&mut self, pass: u64) -> Result<()> {
        if self.pass == Some(pass) {
            return Ok(());
        }
        let keys: Rows = self.vnodes.iter().map(|vnode| vnode.to_be_bytes()).collect();
        self.ahead.clear();
        self.begun = false;
        for (key, stored) in keys.iter().zip(self.table.get_many(&keys).await?) {
            let mut place = stored.as_deref().unwrap_or_default();
            if stored.is_some() && take_integer(&mut place)? as u64 == pass {
                self.begun = true;
            } else {
                place = key;
            }
            if !place.is_empty() {
                self.ahead.insert(vnode_of(key), place.to_vec());
            }
        }
        self.pass = Some(pass);
        Ok(())
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.begun
    }

    pub(crate) fn is_done(&self) -> bool {
        self.pass.is_some() && self.ahead.is_empty()
    }

    /// Which of these keys the pass has left behind.
    pub(crate) fn reached(&self, keys: &Rows) -> BooleanArray {
        let reached =
            |key: &[u8]| self.ahead.get(&vnode_of(key)).is_none_or(|next| key < &next[..]);
        keys.iter().map(reached).collect::<Vec<_>>().into()
    }

    /// The first unfinished vnode.
    pub(crate) fn vnode(&self) -> Option<Vnode> {
        self.ahead.keys().next().copied()
    }

    /// Reads what is left of an unfinished vnode.
    pub(crate) fn scan(&self, vnode: Vnode, rows: &StateTable) -> Cursor {
        rows.scan(&self.ahead[&vnode], prefix_end(&vnode.to_be_bytes()).as_deref())
    }

    /// Leaves a key behind.
    pub(crate) fn pass_key(&mut self, key: &[u8]) {
        let next = [key, &[0]].concat();
        self.record(vnode_of(key), &next);
        self.ahead.insert(vnode_of(key), next);
    }

    pub(crate) fn finish_vnode(&mut self, vnode: Vnode) {
        self.record(vnode, &[]);
        self.ahead.remove(&vnode);
    }

    pub(crate) fn finish(&mut self) {
        while let Some(vnode) = self.vnode() {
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
