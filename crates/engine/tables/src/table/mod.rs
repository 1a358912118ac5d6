//! A keyed table: turns upserts and deletes into changes, and stores the rows.
//!
//! A row with a new key is emitted at once, in the arrays that it came in. Any other change is
//! [pending] until the barrier, or until many are, and is emitted only if the row ends up different.

mod feed;
mod hot;
mod late;
mod pending;
mod remove;

use std::sync::Arc;

use arrow::array::{BooleanArray, BooleanBufferBuilder};
use async_trait::async_trait;
use bytes::Bytes;
use noetl_codec::{Encoder, Rows};
use noetl_core::{Epoch, Error, Result};
use noetl_pb::{Barrier, Node};
use noetl_state::StateTable;
use noetl_stream::{
    Change, Frontier, Operator, OperatorContext, Output, Signals, set_aside::SetAside,
};

use self::{
    feed::{Action, Control, keep_unchanged},
    hot::{HotRows, Probe},
    pending::PendingChanges,
};
use crate::{
    layout::{RelationCodec, RowOrigin},
    refusal::Refused,
    scan::ResumableScan,
    watermark::Watermark,
};

/// How many rows ahead the index is prefetched.
const PREFETCH_ROWS: usize = 16;
/// A table that has grown by this much in one epoch asks for a barrier.
const EPOCH_BYTES: usize = 512 << 20;
const NOT_NULL_VIOLATION: &str = "23502";

pub(crate) struct Table {
    node: Arc<Node>,
    plan: noetl_pb::Table,
    signals: Signals,
    set_aside: SetAside,
    codec: RelationCodec,
    stored: StateTable,
    hot: HotRows,
    pending: PendingChanges,
    watermark: Option<Watermark>,
    /// Deletes what a read did not return. Its pass number is the read's id.
    sweep: ResumableScan,
    /// The read that arriving rows belong to.
    read: u64,
    /// The old row of an update that changes its key. The next row may keep some of its values.
    moved: Option<Vec<u8>>,
    bytes_at_barrier: usize,
    /// The epoch of writes that come before the next barrier.
    open_epoch: Epoch,
    working_bytes: usize,
    keys: Rows,
    old_row: Vec<u8>,
    new_row: Vec<u8>,
}

/// A key about to be written, with what storage has for it if it is not hot.
#[derive(Clone, Copy)]
struct KeyLookup<'a> {
    key: &'a [u8],
    probe: Probe,
    cold: Option<&'a [u8]>,
}

impl Table {
    pub(crate) fn new(
        context: &OperatorContext,
        plan: &noetl_pb::Table,
        watermark: Option<Watermark>,
    ) -> Result<Self> {
        let codec = RelationCodec::new(plan.layout.as_ref(), context.vnode_count)?;
        if codec.multiset {
            return Err(Error::internal("a table needs a key"));
        }
        let stored = context.table(0);
        Ok(Self {
            node: context.node.clone(),
            plan: plan.clone(),
            signals: context.signals.clone(),
            set_aside: SetAside::new(context),
            hot: HotRows::new(stored.is_empty()),
            pending: PendingChanges::default(),
            watermark,
            sweep: ResumableScan::new(context.table(1), codec.vnodes_of(context)),
            codec,
            stored,
            read: 0,
            moved: None,
            bytes_at_barrier: 0,
            open_epoch: context.state.open_epoch(),
            working_bytes: context.memory.working_bytes(),
            keys: Rows::default(),
            old_row: Vec::new(),
            new_row: Vec::new(),
        })
    }

    fn control<'a>(&self, change: &'a Change) -> Result<Control<'a>> {
        let columns = change.columns.get(self.codec.columns.len()..).unwrap_or_default();
        Control::new(self.plan.feed(), self.read, columns)
    }

    fn refuse(&self, error: Error, refused: Refused) -> Result<()> {
        refused.fail_or_set_aside(&self.node, &self.set_aside, error)
    }

    fn without_null_keys(&self, mut change: Change) -> Result<Change> {
        for &column in &self.codec.key {
            let nulls = change.columns[column].nulls().filter(|nulls| nulls.null_count() > 0);
            let Some(valid) = nulls.map(|nulls| nulls.inner().clone()) else { continue };
            for row in (!&valid).set_indices() {
                let refused = Refused::row(&self.codec.columns, &change, row);
                let (name, text) = (&self.codec.columns[column].name, &refused.text);
                let error =
                    Error::failed(format!("primary key column `{name}` is NULL in row {text}"));
                self.refuse(error.with_sqlstate(NOT_NULL_VIOLATION), refused)?;
            }
            change = change.filter(&BooleanArray::new(valid, None))?;
        }
        Ok(change)
    }

    /// What storage has for each key that is not hot. Empty if there can be nothing.
    async fn read_cold(&self, keys: &Rows, hashes: &[u32]) -> Result<Vec<Option<Bytes>>> {
        if self.hot.complete {
            return Ok(Vec::new());
        }
        let is_cold = |row: &usize| {
            hashes.get(row + PREFETCH_ROWS).into_iter().for_each(|hash| self.hot.prefetch(*hash));
            self.hot.find(keys.get(*row), hashes[*row]).version.is_none()
        };
        let rows: Vec<_> = (0..keys.len()).filter(is_cold).collect();
        let cold_keys: Rows = rows.iter().map(|row| keys.get(*row)).collect();
        let mut values = vec![None; keys.len()];
        for (row, value) in rows.into_iter().zip(self.stored.get_many(&cold_keys).await?) {
            values[row] = value;
        }
        Ok(values)
    }

    /// Applies each row, and gives those that are to be emitted as they are.
    fn apply(
        &mut self,
        change: &Change,
        keys: &Rows,
        hashes: &[u32],
        cold: &[Option<Bytes>],
    ) -> Result<Change> {
        let control = self.control(change)?;
        let rest = self.codec.rest_columns(&change.columns);
        let encoder = self.codec.rest_encoder(&rest)?;
        let late = self.watermark.as_ref().map_or(Ok(None), |mark| mark.late_rows(change))?;
        let mut inserted = BooleanBufferBuilder::new(change.rows);
        inserted.append_n(change.rows, true);
        for (row, key) in keys.iter().enumerate() {
            if let Some(hash) = hashes.get(row + PREFETCH_ROWS) {
                self.hot.prefetch(*hash);
            }
            let probe = self.hot.find(key, hashes[row]);
            let lookup = KeyLookup { key, probe, cold: cold.get(row).and_then(Option::as_deref) };
            let is_late = late.as_ref().is_some_and(|late| late.value(row));
            match control.action(row)? {
                Action::Upsert { origin, unchanged: None } if !is_late && self.is_new(lookup) => {
                    self.moved = None;
                    self.hot.put_with(probe, key, |value| {
                        origin.put(value);
                        encoder.write(row, value);
                    });
                    continue;
                }
                Action::Upsert { .. }
                    if control.is_patch(row) && self.load_old_row(lookup)?.is_none() => {}
                Action::Upsert { origin, unchanged } => {
                    if !(is_late && self.refuse_if_overwriting(lookup, change, &encoder, row)?) {
                        self.replace(lookup, origin, unchanged, change, &encoder, row)?;
                    }
                }
                Action::Delete { moves } => {
                    let deleted = self.delete(lookup)?;
                    self.moved = (moves && deleted).then(|| self.old_row.clone());
                }
            }
            inserted.set_bit(row, false);
        }
        let rows = change.with_columns(change.columns[..self.codec.columns.len()].to_vec());
        rows.filter(&BooleanArray::new(inserted.finish(), None))
    }

    /// Neither the table nor its readers have a row with this key.
    #[inline]
    fn is_new(&self, lookup: KeyLookup<'_>) -> bool {
        match lookup.probe.version {
            None => lookup.cold.is_none(),
            Some(version) => {
                self.hot.get(version).1.is_none() && !self.pending.contains(Some(version))
            }
        }
    }

    /// Copies a key's row to `old_row`, and gives its origin. `None` if it has no row.
    fn load_old_row(&mut self, lookup: KeyLookup<'_>) -> Result<Option<RowOrigin>> {
        let value = lookup.probe.version.map_or(lookup.cold, |version| self.hot.get(version).1);
        let Some((origin, rest)) = value.map(RowOrigin::split).transpose()? else {
            return Ok(None);
        };
        rest.clone_into(&mut self.old_row);
        Ok(Some(origin))
    }

    fn replace(
        &mut self,
        lookup: KeyLookup<'_>,
        origin: RowOrigin,
        unchanged: Option<&[u8]>,
        change: &Change,
        encoder: &Encoder<'_>,
        row: usize,
    ) -> Result<()> {
        let old_origin = self.load_old_row(lookup)?;
        if old_origin.is_some_and(|old| old.read == origin.read && old.position > origin.position) {
            return Ok(());
        }
        self.new_row.clear();
        encoder.write(row, &mut self.new_row);
        let moved = self.moved.take();
        if let Some(unchanged) = unchanged.filter(|bits| bits.iter().any(|byte| *byte != 0)) {
            let Some(base) = moved.as_ref().or(old_origin.map(|_| &self.old_row)) else {
                let key = self.codec.key_text(lookup.key)?;
                let cause = "keeps some of its values, but the table has no such row";
                let error = Error::failed(format!("an update of {key} {cause}"));
                return self.refuse(error, Refused::row(&self.codec.columns, change, row));
            };
            self.new_row = keep_unchanged(&self.codec, unchanged, base, &self.new_row)?;
        }
        let mut differs = old_origin.is_none() || self.old_row != self.new_row;
        if differs && old_origin.is_some() && self.plan.append_only {
            self.refuse_change(lookup.key, Some(Refused::row(&self.codec.columns, change, row)))?;
            self.new_row.clone_from(&self.old_row);
            differs = false;
        }
        if !differs && old_origin == Some(origin) && !self.plan.touch {
            return Ok(());
        }
        let version = self.hot.put_with(lookup.probe, lookup.key, |value| {
            origin.put(value);
            value.extend_from_slice(&self.new_row);
        });
        if !self.pending.replace_version(lookup.probe.version, version)
            && (differs || self.plan.touch)
        {
            self.pending.insert(version, old_origin.map(|_| &self.old_row[..]));
        }
        Ok(())
    }

    /// Whether it deleted a row, which is then in `old_row`.
    fn delete(&mut self, lookup: KeyLookup<'_>) -> Result<bool> {
        if self.load_old_row(lookup)?.is_none() {
            return Ok(false);
        }
        if self.plan.append_only {
            return self.refuse_change(lookup.key, None).map(|()| false);
        }
        let version = self.hot.delete(lookup.probe, lookup.key);
        if !self.pending.replace_version(lookup.probe.version, version) {
            self.pending.insert(version, Some(&self.old_row));
        }
        Ok(true)
    }

    /// With no `new_row`, the change is a delete.
    fn refuse_change(&self, key: &[u8], new_row: Option<Refused>) -> Result<()> {
        let key = self.codec.key_text(key)?;
        let how = if new_row.is_some() { "changed" } else { "deleted" };
        let message = format!("the table is `append_only`, but the row {key} would be {how}");
        let whole = new_row.map_or_else(|| key.clone(), |row| row.whole);
        self.refuse(Error::failed(message), Refused { text: key, whole })
    }

    async fn emit_pending(&mut self, out: &mut dyn Output) -> Result<()> {
        let pending = std::mem::take(&mut self.pending);
        for (change, keys) in pending.net_changes(&self.hot, &self.codec, self.plan.touch)? {
            out.emit(self.without_late_changes(change, &keys, &pending)?).await?;
        }
        Ok(())
    }

    async fn write(&mut self, barrier: &Barrier, out: &mut dyn Output) -> Result<()> {
        self.emit_pending(out).await?;
        self.stored.write(barrier.epoch, self.hot.take_batch());
        Ok(())
    }
}

#[async_trait]
impl Operator for Table {
    async fn change(&mut self, _: usize, mut change: Change, out: &mut dyn Output) -> Result<()> {
        if change.weights.take().is_some_and(|weights| weights.iter().any(|weight| *weight < 0)) {
            return Err(Error::internal("a table's input retracted a row"));
        }
        if let Some(row) = self.control(&change)?.last_truncate() {
            self.truncate(out).await?;
            change = change.slice(row + 1, change.rows - row - 1);
        }
        let change = self.without_null_keys(change)?;
        let mut keys = std::mem::take(&mut self.keys);
        self.codec.keys(&change.columns, change.rows, &mut keys)?;
        self.hot.reserve(change.rows);
        let hashes: Vec<_> = keys.iter().map(|key| self.hot.hash(key)).collect();
        let cold = self.read_cold(&keys, &hashes).await?;
        let inserted = self.apply(&change, &keys, &hashes, &cold)?;
        self.keys = keys;
        if let Some(watermark) = &mut self.watermark {
            watermark.observe(&inserted)?;
        }
        out.emit(inserted).await?;
        if self.pending.is_full() {
            self.emit_pending(out).await?;
        }
        if self.hot.memory_bytes() > self.bytes_at_barrier + EPOCH_BYTES {
            self.signals.request_barrier();
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.write(barrier, out).await?;
        if let Some(read) = frontier.read_of(self.plan.source_node, barrier) {
            self.read = read;
            if self.plan.mirror {
                self.set_aside.follow_read(self.read, frontier.complete);
                self.mirror(barrier, frontier, out).await?;
            }
        }
        frontier.continued_read = 0;
        if let Some(watermark) = &mut self.watermark {
            watermark.advance(barrier, frontier);
        }
        self.hot.compact();
        self.open_epoch = barrier.epoch + 1;
        self.bytes_at_barrier = self.hot.memory_bytes();
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.hot.memory_bytes()
    }

    fn evict(&mut self) {
        self.hot.evict();
        self.bytes_at_barrier = 0;
    }

    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        self.emit_pending(out).await?;
        let batch = self.hot.take_batch();
        self.evict();
        self.stored.write_and_spill(self.open_epoch, batch).await
    }
}
