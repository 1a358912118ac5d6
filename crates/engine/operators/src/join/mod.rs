//! A symmetric hash join. A change to one side is matched with the other side's rows of the same
//! keys. It never loads its own side's rows. A row's *degree* is how many rows of the other side it
//! matches.
//!
//! If the other side's rows of those keys are too many to load, it goes through them in *pages*.
//!
//! Tables 0 and 1 hold the two sides, table 2 how many rows each side has of each key, and table 3
//! the stored rows that will expire, by time.

mod output;
mod side;
mod storage;

use arrow::{
    array::{Array, BooleanArray},
    buffer::NullBuffer,
};
use async_trait::async_trait;
use noetl_core::{Epoch, Result};
use noetl_pb::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use self::{
    output::{JoinLayout, UnpairedRows},
    side::JoinSide,
    storage::StoredRows,
};
use crate::{
    batching::{rows_per_batch, widest_row},
    input_types,
    state::{Dirty, Groups, LOOK_AHEAD, ValueReader, put_int},
};

const LEFT: usize = 0;
const RIGHT: usize = 1;

pub(crate) struct Join {
    key_columns: [Vec<u32>; 2],
    nulls_equal: Vec<bool>,
    layout: JoinLayout,
    keys: Groups,
    sides: [JoinSide; 2],
    totals: StateTable,
    dirty_keys: Dirty,
    working_bytes: usize,
    /// The epoch of writes that come before the next barrier, and how many spills it has had.
    open_epoch: Epoch,
    spills: i64,
}

/// Pairs with equal keys: a row of the change, and at the same index an entry of the other side.
#[derive(Default)]
struct CandidatePairs {
    rows: Vec<u32>,
    entries: Vec<u32>,
}

/// One input change, with what the join has learned about its rows so far.
struct ProbeBatch {
    side: usize,
    /// Only the columns that this side stores.
    change: Change,
    keys: Vec<u32>,
    /// How many rows of the other side each row matches.
    degrees: Vec<i64>,
    /// The other side's rows whose degree has changed, with the degree that they had.
    touched: Vec<(u32, i64)>,
}

impl Join {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Join) -> Result<Self> {
        let types = [input_types(context, LEFT)?, input_types(context, RIGHT)?];
        let layout = JoinLayout::new(context, plan, &types)?;
        let totals = context.table(2);
        Ok(Self {
            key_columns: [plan.left_keys.clone(), plan.right_keys.clone()],
            nulls_equal: plan.nulls_equal.clone(),
            keys: Groups::partitions(context, &types[LEFT], &plan.left_keys, None, &totals),
            sides: [LEFT, RIGHT].map(|side| JoinSide::new(context, plan, &layout, side)),
            layout,
            totals,
            dirty_keys: Dirty::default(),
            working_bytes: context.memory.working_bytes(),
            open_epoch: context.state.open_epoch(),
            spills: 0,
        })
    }

    /// Returns the rows that can match. Those with a NULL key cannot, and are emitted now if the
    /// join keeps unmatched rows.
    async fn matchable(&self, side: usize, change: Change, out: &mut dyn Output) -> Result<Change> {
        let keys = change.pick(&self.key_columns[side]);
        let strict =
            keys.iter().enumerate().filter(|(key, _)| self.nulls_equal.get(*key) != Some(&true));
        let valid = strict.fold(None, |all, (_, key)| NullBuffer::union(all.as_ref(), key.nulls()));
        let Some(valid) = valid.filter(|valid| valid.null_count() > 0) else { return Ok(change) };
        if self.layout.emits_unpaired(side, false) {
            let stored = change.with_columns(change.pick(&self.layout.stored[side]));
            let unmatched = stored.filter(&BooleanArray::from(!valid.inner()))?;
            out.emit(self.layout.unpaired(side, &unmatched, false)).await?;
        }
        change.filter(&BooleanArray::from(valid.into_inner()))
    }

    /// Makes room for the keys that are new in memory, and reads their totals.
    async fn add_keys(&mut self, new: std::ops::Range<u32>) -> Result<()> {
        self.sides.iter_mut().for_each(|side| side.resize(self.keys.len()));
        for (key, totals) in self.keys.load(&self.totals, new).await? {
            let mut totals = ValueReader::new(&totals);
            for side in &mut self.sides {
                side.set_stored(key, totals.int()?);
            }
        }
        Ok(())
    }

    /// Loads a side's rows of these keys, or the first page of them. Returns the other pages.
    async fn first_page(&mut self, side: usize, keys: &[u32]) -> Result<Option<StoredRows>> {
        if self.sides[side].load(&self.keys, keys, self.working_bytes).await? {
            return Ok(None);
        }
        let stored = keys.iter().copied().filter(|key| self.sides[side].total(*key) != 0);
        let mut pages = Some(StoredRows::of(stored.collect()));
        self.next_page(side, &mut pages).await?;
        Ok(pages)
    }

    /// Replaces a side's rows by the next page. False if there is none.
    async fn next_page(&mut self, side: usize, pages: &mut Option<StoredRows>) -> Result<bool> {
        let Some(rest) = pages else { return Ok(false) };
        self.store_early().await?;
        self.sides[side].evict_rows();
        let has_more =
            rest.read_page(&mut self.sides[side], &self.keys, self.working_bytes).await?;
        // The last page too must go, since its keys are not wholly in memory.
        Ok(has_more || !self.sides[side].rows.entries.is_empty())
    }

    /// Matches a change with the other side's rows of its keys.
    async fn probe_other_side(
        &mut self,
        probe: &mut ProbeBatch,
        out: &mut dyn Output,
    ) -> Result<()> {
        let other = 1 - probe.side;
        let mut pages = self.first_page(other, &probe.keys).await?;
        loop {
            self.emit_pairs(probe, out).await?;
            let mut touched = std::mem::take(&mut probe.touched);
            touched.sort_by_key(|(entry, _)| *entry);
            touched.dedup_by_key(|(entry, _)| *entry);
            let flipped = touched.into_iter().filter_map(|(entry, was)| {
                let matched = self.sides[other].degree(entry) != 0;
                (matched != (was != 0)).then_some((entry, matched))
            });
            self.emit_flipped(other, flipped.collect(), out).await?;
            if !self.next_page(other, &mut pages).await? {
                return Ok(());
            }
        }
    }

    /// Pairs each row with the other side's loaded rows of its key, and emits the matches in batches.
    async fn emit_pairs(&mut self, probe: &mut ProbeBatch, out: &mut dyn Output) -> Result<()> {
        let other = 1 - probe.side;
        let batch_rows =
            rows_per_batch(widest_row(&probe.change.columns) + self.sides[other].widest);
        let mut pairs = CandidatePairs::default();
        for row in 0..probe.change.rows {
            let mut next = self.sides[other].first(probe.keys[row]);
            while let Some(entry) = next {
                pairs.rows.push(row as u32);
                pairs.entries.push(entry);
                next = self.sides[other].next(entry);
                if pairs.rows.len() == batch_rows {
                    out.emit(self.matches(probe, std::mem::take(&mut pairs))?).await?;
                }
            }
        }
        out.emit(self.matches(probe, pairs)?).await
    }

    /// Returns the output for the pairs that meet the condition, and updates their rows' degrees.
    fn matches(&mut self, probe: &mut ProbeBatch, pairs: CandidatePairs) -> Result<Change> {
        if pairs.rows.is_empty() {
            return Ok(Change::inserts(Vec::new(), 0));
        }
        let other = &mut self.sides[1 - probe.side];
        let stored = other.rows(&pairs.entries)?;
        let (output, passed) = self.layout.pairs(probe.side, &probe.change, &pairs.rows, stored)?;
        if let Some(passed) = passed.filter(|_| self.layout.counts_matches()) {
            for pair in passed.set_indices() {
                let (row, entry) = (pairs.rows[pair] as usize, pairs.entries[pair]);
                probe.degrees[row] += other.count(entry);
                probe.touched.extend(other.add_degree(entry, probe.change.weight(row)));
            }
        }
        Ok(output)
    }

    /// Emits the change's own rows that appear without a partner, as in an outer, semi or anti
    /// join.
    async fn emit_unpaired(&self, probe: &ProbeBatch, out: &mut dyn Output) -> Result<()> {
        let mut unpaired = UnpairedRows::new(&self.layout, probe.side);
        for (row, degree) in probe.degrees.iter().enumerate() {
            unpaired.push(row as u32, *degree != 0, probe.change.weight(row));
        }
        let rows = |rows: &[u32]| Ok(probe.change.take(&rows.to_vec().into())?.columns);
        unpaired.emit(&rows, BATCH_ROWS, out).await
    }

    /// For a join with no condition, emits the other side's rows whose key has gained its first row
    /// on this side, or lost its last.
    async fn flip_keys(&mut self, probe: &ProbeBatch, out: &mut dyn Output) -> Result<()> {
        let other = 1 - probe.side;
        let keys = self.sides[probe.side].flipped_keys(&probe.keys, &probe.change);
        let matched: Vec<_> =
            keys.iter().map(|key| self.sides[probe.side].total(*key) != 0).collect();
        let mut pages = self.first_page(other, &keys).await?;
        loop {
            let mut flipped = Vec::new();
            for (&key, &matched) in keys.iter().zip(&matched) {
                let mut next = self.sides[other].first(key);
                while let Some(entry) = next {
                    flipped.push((entry, matched));
                    next = self.sides[other].next(entry);
                }
            }
            self.emit_flipped(other, flipped, out).await?;
            if !self.next_page(other, &mut pages).await? {
                return Ok(());
            }
        }
    }

    /// Emits a side's entries that have gained their first match or lost their last.
    async fn emit_flipped(
        &self,
        side: usize,
        flipped: Vec<(u32, bool)>,
        out: &mut dyn Output,
    ) -> Result<()> {
        let (mut unpaired, side) = (UnpairedRows::new(&self.layout, side), &self.sides[side]);
        for (entry, matched) in flipped {
            unpaired.push(entry, !matched, -side.count(entry));
            unpaired.push(entry, matched, side.count(entry));
        }
        let rows = |entries: &[u32]| Ok(side.rows(entries)?.columns);
        unpaired.emit(&rows, rows_per_batch(side.widest), out).await
    }

    async fn expire(&mut self, side: usize, epoch: Epoch) -> Result<()> {
        let Some(mut sweep) = self.sides[side].sweep(epoch) else { return Ok(()) };
        let keep_below = self.memory_bytes() + self.working_bytes;
        while let Some(index) = sweep.next().await? {
            let before = self.keys.len() as u32;
            let expired = self.sides[side].delete_expired(&index, &mut self.keys, epoch)?;
            self.add_keys(before..self.keys.len() as u32).await?;
            for (key, count, row) in expired {
                self.sides[side].remove_expired(key, count, &row);
                self.dirty_keys.mark(key);
            }
            if self.memory_bytes() > keep_below {
                self.store_totals(epoch);
                self.evict_all();
            }
        }
        Ok(())
    }

    /// Stores what is dirty, between barriers.
    async fn store_early(&mut self) -> Result<()> {
        self.spills += 1;
        for side in &mut self.sides {
            side.store(&self.keys, self.open_epoch, Some(self.spills)).await?;
        }
        self.store_totals(self.open_epoch);
        self.totals.spill(self.open_epoch).await
    }

    fn evict_all(&mut self) {
        self.keys.evict();
        self.sides.iter_mut().for_each(|side| side.compact(&[]));
        self.dirty_keys = Dirty::default();
    }

    fn store_totals(&mut self, epoch: Epoch) {
        let (mut writes, mut storage_key) = (WriteBatch::default(), Vec::new());
        let dirty = self.dirty_keys.take();
        for (step, &key) in dirty.iter().enumerate() {
            if let Some(ahead) = dirty.get(step + LOOK_AHEAD) {
                self.keys.prefetch(*ahead);
                self.sides.iter().for_each(|side| side.prefetch_lists(Some(ahead), None));
            }
            let totals = self.sides.each_ref().map(|side| side.total(key));
            let was_stored = self.sides.each_mut().map(|side| side.note_stored(key)) != [false; 2];
            if totals != [0; 2] {
                self.keys.storage_key(key, &mut storage_key);
                writes.put_with(&storage_key, |out| totals.iter().for_each(|n| put_int(out, *n)));
                continue;
            }
            self.keys.add_garbage(1);
            if was_stored {
                self.keys.storage_key(key, &mut storage_key);
                writes.delete(&storage_key);
            }
        }
        self.totals.write(epoch, writes);
    }
}

#[async_trait]
impl Operator for Join {
    async fn change(&mut self, side: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let change = self.matchable(side, change, out).await?;
        let (other, mut keys) = (1 - side, Vec::new());
        let new =
            self.keys.assign(&change.pick(&self.key_columns[side]), change.rows, &mut keys)?;
        self.add_keys(new).await?;
        let change = change.with_columns(change.pick(&self.layout.stored[side]));
        let degrees = match self.layout.counts_matches() {
            false => Vec::new(),
            true if self.layout.has_condition() => vec![0; change.rows],
            true => keys.iter().map(|key| self.sides[other].total(*key)).collect(),
        };
        let mut probe = ProbeBatch { side, change, keys, degrees, touched: Vec::new() };

        if self.layout.emits_pairs() || self.layout.has_condition() {
            self.probe_other_side(&mut probe, out).await?;
        }
        self.sides[side].insert(&probe.change, &probe.keys, &probe.degrees)?;
        for key in &probe.keys {
            self.dirty_keys.mark(*key);
        }
        if self.layout.is_outer(side) {
            self.emit_unpaired(&probe, out).await?;
        }
        if self.layout.is_outer(other) && !self.layout.has_condition() {
            self.flip_keys(&probe, out).await?;
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        frontier: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        for side in &mut self.sides {
            side.expiry.iter_mut().for_each(|(expiry, _)| expiry.advance(at, frontier));
            side.store(&self.keys, at.epoch, None).await?;
        }
        for side in [LEFT, RIGHT] {
            self.expire(side, at.epoch).await?;
        }
        (self.open_epoch, self.spills) = (at.epoch + 1, 0);
        self.store_totals(at.epoch);

        let sides = &mut self.sides;
        if self.keys.wants_compaction() {
            let kept =
                self.keys.compact(|key| sides.iter().any(|side| side.total(key as u32) != 0));
            sides.iter_mut().for_each(|side| side.compact(&kept));
        }
        for side in sides.iter_mut().filter(|side| side.wants_compaction()) {
            side.compact(&(0..self.keys.len() as u32).collect::<Vec<_>>());
        }
        sides.iter_mut().filter(|side| side.is_rarely_read()).for_each(JoinSide::evict_rows);
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.keys.memory_bytes() + self.sides.iter().map(JoinSide::memory_bytes).sum::<usize>()
    }

    /// If one side's rows take most of the memory, only those are evicted. That side is the one
    /// that is rarely probed, and the keys that stay still tell which lookups would find nothing.
    fn evict(&mut self) {
        let most = self.memory_bytes() / 3 * 2;
        match self.sides.iter_mut().find(|side| side.row_bytes() > most) {
            Some(side) => side.evict_rows(),
            None => self.evict_all(),
        }
    }

    async fn spill(&mut self, _: &mut dyn Output) -> Result<()> {
        self.store_early().await?;
        self.evict();
        Ok(())
    }
}
