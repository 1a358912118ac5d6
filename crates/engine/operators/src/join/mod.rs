//! A symmetric hash join. A change to one side is matched with the other side's rows of the same
//! keys. It never loads its own side's rows. A row's *degree* is how many rows of the other side it
//! matches.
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
use noetl_proto::Barrier;
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use self::{
    output::{JoinLayout, UnpairedRows},
    side::JoinSide,
};
use crate::{
    batching::{rows_per_batch, widest_row},
    input_types,
    state::{Dirty, Groups, ValueReader, put_int},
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
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Join) -> Result<Self> {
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

    /// Pairs each row with the other side's rows of its key, and emits the matches in batches.
    async fn probe_other_side(
        &mut self,
        probe: &mut ProbeBatch,
        out: &mut dyn Output,
    ) -> Result<()> {
        let other = 1 - probe.side;
        self.sides[other].load(&self.keys, &probe.keys).await?;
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

    /// Emits the other side's rows that have gained their first match or lost their last.
    async fn emit_flipped(&mut self, probe: &ProbeBatch, out: &mut dyn Output) -> Result<()> {
        let other = 1 - probe.side;
        let mut flipped = Vec::new();
        if self.layout.has_condition() {
            let mut touched = probe.touched.clone();
            touched.sort_by_key(|(entry, _)| *entry);
            touched.dedup_by_key(|(entry, _)| *entry);
            let matched = touched
                .into_iter()
                .map(|(entry, was)| (entry, was != 0, self.sides[other].degree(entry) != 0));
            flipped
                .extend(matched.filter(|(_, was, is)| was != is).map(|(entry, _, is)| (entry, is)));
        } else {
            let keys = self.sides[probe.side].flipped_keys(&probe.keys, &probe.change);
            self.sides[other].load(&self.keys, &keys).await?;
            for key in keys {
                let matched = self.sides[probe.side].total(key) != 0;
                let mut next = self.sides[other].first(key);
                while let Some(entry) = next {
                    flipped.push((entry, matched));
                    next = self.sides[other].next(entry);
                }
            }
        }
        let mut unpaired = UnpairedRows::new(&self.layout, other);
        for (entry, matched) in flipped {
            unpaired.push(entry, !matched, -self.sides[other].count(entry));
            unpaired.push(entry, matched, self.sides[other].count(entry));
        }
        let other = &self.sides[other];
        unpaired
            .emit(&|entries| Ok(other.rows(entries)?.columns), rows_per_batch(other.widest), out)
            .await
    }

    async fn expire(&mut self, side: usize, epoch: Epoch) -> Result<()> {
        let before = self.keys.len() as u32;
        let expired = self.sides[side].sweep(&mut self.keys, epoch).await?;
        self.add_keys(before..self.keys.len() as u32).await?;
        for (key, count, row) in expired {
            self.sides[side].remove_expired(key, count, &row);
            self.dirty_keys.mark(key);
        }
        Ok(())
    }

    fn store_totals(&mut self, epoch: Epoch) {
        let (mut writes, mut storage_key) = (WriteBatch::default(), Vec::new());
        for key in self.dirty_keys.take() {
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
        if self.layout.is_outer(other) {
            self.emit_flipped(&probe, out).await?;
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        frontier: &mut Frontier,
        _: &mut dyn Output,
    ) -> Result<()> {
        for side in [LEFT, RIGHT] {
            self.sides[side].store(&self.keys, at, frontier).await?;
            self.expire(side, at.epoch).await?;
        }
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
            None => {
                self.keys.evict();
                self.sides.iter_mut().for_each(|side| side.compact(&[]));
                self.dirty_keys = Dirty::default();
            }
        }
    }
}
