//! The handle through which one state table is read and written.

use std::sync::Arc;

use bytes::Bytes;
use noetl_codec::Rows;
use noetl_core::{Epoch, Result, TableId};

use crate::{Cursor, PipelineState, Snapshot, WriteBatch, lookup, segment::Segment};

/// A sorted key-value map that holds part of one plan node's state. Every key starts with its
/// vnode.
#[derive(Clone)]
pub struct StateTable {
    id: TableId,
    backing: Backing,
}

#[derive(Clone)]
enum Backing {
    Live(PipelineState),
    Committed(Snapshot),
    Frozen(TableView),
}

/// A table as of one moment.
#[derive(Clone)]
pub(crate) struct TableView {
    pub(crate) table: TableId,
    /// Newest first, and all newer than the snapshot.
    pub(crate) segments: Vec<Arc<Segment>>,
    pub(crate) snapshot: Snapshot,
}

impl StateTable {
    pub(crate) fn live(id: TableId, state: PipelineState) -> Self {
        Self { id, backing: Backing::Live(state) }
    }

    pub(crate) fn committed(id: TableId, snapshot: Snapshot) -> Self {
        Self { id, backing: Backing::Committed(snapshot) }
    }

    /// Buffers a batch of writes, which every handle to the table sees at once. Later writes win.
    ///
    /// # Panics
    /// If the table is a [`Snapshot`]'s.
    pub fn write(&self, epoch: Epoch, batch: WriteBatch) {
        let Backing::Live(state) = &self.backing else { panic!("a snapshot cannot be written") };
        if !batch.is_empty() {
            state.write(self.id, epoch, batch);
        }
    }

    /// The same, for one of many batches in an epoch.
    pub async fn write_and_spill(&self, epoch: Epoch, batch: WriteBatch) -> Result<()> {
        self.write(epoch, batch);
        self.spill(epoch).await
    }

    /// Calls [`PipelineState::spill`] on the pipeline that it is part of.
    pub async fn spill(&self, epoch: Epoch) -> Result<()> {
        let Backing::Live(state) = &self.backing else { return Ok(()) };
        state.spill(epoch).await
    }

    /// A table that can only be read, and that stays as this one is now.
    pub fn frozen(&self) -> Self {
        Self { id: self.id, backing: Backing::Frozen(self.view()) }
    }

    /// True only if nothing is stored in any vnode. It may be false for a table that has only
    /// tombstones.
    pub fn is_empty(&self) -> bool {
        let view = self.view();
        view.segments.is_empty() && view.snapshot.runs_of(self.id).is_empty()
    }

    /// Each key's value. Keys may repeat, and come in any order.
    pub async fn get_many(&self, keys: &Rows) -> Result<Vec<Option<Bytes>>> {
        let found = lookup::find(&self.view(), keys).await?;
        let values = Bytes::from(found.values);
        Ok(found.ranges.into_iter().map(|range| Some(values.slice(range?))).collect())
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.get_many(&Rows::from_iter([key])).await?.pop().flatten())
    }

    pub fn scan(&self, from: &[u8], below: Option<&[u8]>) -> Cursor {
        Cursor::new(self.view(), from, below)
    }

    pub fn scan_prefix(&self, prefix: &[u8]) -> Cursor {
        self.scan(prefix, prefix_end(prefix).as_deref())
    }

    pub(crate) fn view(&self) -> TableView {
        match &self.backing {
            Backing::Live(state) => state.view(self.id),
            Backing::Frozen(view) => view.clone(),
            Backing::Committed(snapshot) => {
                TableView { table: self.id, segments: Vec::new(), snapshot: snapshot.clone() }
            }
        }
    }
}

/// The least key above all those with a prefix, if there is one.
pub fn prefix_end(prefix: &[u8]) -> Option<Vec<u8>> {
    let last = prefix.iter().rposition(|byte| *byte < u8::MAX)?;
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    Some(end)
}
