//! Window functions. Only the input rows are stored, as `partition | entry` → count, where
//! [`SortedRows`] makes the entry. A partition loads whole.
//!
//! At a barrier each cluster of changes is widened to a stretch of the rows that it can affect and
//! the rows that those can see. The calls are computed over that stretch as it was and as it is,
//! and the difference is emitted. Rows at a stretch's edge come out wrong, but alike, and cancel.
//!
//! A call that runs from the partition's start resumes from a checkpoint, so that adding a row at
//! the end costs the same however many come before it.

mod call;
mod frames;
mod reach;

use std::ops::Range;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use noetl_codec::{RowCodec, Rows};
use noetl_core::Result;
use noetl_proto::Barrier;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use self::{
    call::Call,
    frames::{Checkpoint, Sheet},
    reach::Reach,
};
use crate::{
    accumulator::Failures,
    expression::OnError,
    input_types,
    state::{
        Bags, CONCURRENT_SCANS, Groups, Outbox, Position, Run, SortedRows, retain, row_of,
        vec_bytes,
    },
};

/// Once a barrier has loaded this much, it drops further partitions as soon as it has used them.
const KEPT_BYTES_PER_BARRIER: usize = if cfg!(test) { 200 } else { 32 << 20 };

pub(crate) struct Window {
    partition: Vec<u32>,
    codec: SortedRows,
    calls: Vec<Call>,
    result_codec: RowCodec,
    reach: Reach,
    groups: Groups,
    rows: Bags,
    /// For each partition, in order. They are only in memory.
    checkpoints: Vec<Vec<Checkpoint>>,
    on_error: OnError,
    ids: Vec<u32>,
}

/// Consecutive entries of a partition, and the deltas among them.
struct Stretch<'a> {
    group: u32,
    entries: Range<Position>,
    deltas: Run<'a>,
    /// What came before it, if that matters and is not nothing.
    from: Option<Checkpoint>,
}

impl Window {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_proto::Window) -> Result<Self> {
        let (types, table) = (input_types(context, 0)?, context.table(0));
        let calls = plan
            .calls
            .iter()
            .enumerate()
            .map(|(index, call)| Call::new(index, call, &plan.order, &types));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            partition: plan.partition.clone(),
            codec: SortedRows::new(&types, &plan.order),
            result_codec: RowCodec::new(
                &calls.iter().map(|call| call.result.clone()).collect::<Vec<_>>(),
            ),
            reach: Reach::new(&calls),
            calls,
            groups: Groups::partitions(context, &types, &plan.partition, None, &table),
            rows: Bags::new(table, &[]),
            checkpoints: Vec::new(),
            on_error: OnError::new(context),
            ids: Vec::new(),
        })
    }

    fn compute(&self, sheet: &Sheet<'_>, failures: &mut Failures) -> Result<(Vec<ArrayRef>, Rows)> {
        let mut rows: Vec<&[u8]> = sheet.entries.iter().map(|entry| row_of(entry)).collect();
        let columns = self.codec.row_codec.decode(&mut rows)?;
        let results =
            self.calls.iter().map(|call| call.compute(sheet, &columns, &self.codec, failures));
        let mut encoded = Rows::default();
        self.result_codec.encode(
            &results.collect::<Result<Vec<_>>>()?,
            rows.len(),
            &mut encoded,
        )?;
        Ok((columns, encoded))
    }

    /// Adds what the stretches' deltas change, and returns the checkpoints among their new rows.
    fn compare(
        &self,
        stretches: &[Stretch<'_>],
        changes: &mut Outbox,
    ) -> Result<Vec<(u32, Checkpoint)>> {
        let (mut old, mut new, mut counts) = (Sheet::default(), Sheet::default(), Vec::new());
        for Stretch { group, entries, deltas, from } in stretches {
            let mut stored = self.rows.get(*group).range(entries.clone()).peekable();
            let mut add = |entry, before: i64, delta: i64| {
                old.push(entry, before);
                new.push(entry, before + delta);
                counts.push([before, before + delta].map(|count| count.max(0) as usize));
            };
            for (changed, delta) in deltas.iter() {
                while let Some((entry, count)) = stored.next_if(|(entry, _)| *entry < changed) {
                    add(entry, count, 0);
                }
                add(
                    changed,
                    stored.next_if(|(entry, _)| *entry == changed).map_or(0, |e| e.1),
                    delta,
                );
            }
            stored.for_each(|(entry, count)| add(entry, count, 0));
            old.end_stretch(from.as_ref());
            new.end_stretch(from.as_ref());
        }

        let mut failures = Vec::new();
        let (_, old_results) = self.compute(&old, &mut Vec::new())?;
        let (columns, new_results) = self.compute(&new, &mut failures)?;
        let (mut old_row, mut new_row, mut bytes) = (0, 0, Vec::new());
        let mut inserted = vec![false; new.entries.len()];
        let mut emit = |entry: &[u8], results: &[u8], weight| {
            bytes.clear();
            bytes.extend_from_slice(self.reach.without_position(row_of(entry)));
            bytes.extend_from_slice(results);
            changes.push(&bytes, None, weight);
        };
        for [before, after] in counts {
            for copy in 0..before.max(after) {
                let was = (copy < before).then(|| old_results.get(old_row + copy));
                let is = (copy < after).then(|| new_results.get(new_row + copy));
                if was != is {
                    was.inspect(|results| emit(old.entries[old_row], results, -1));
                    is.inspect(|results| emit(new.entries[new_row], results, 1));
                    is.inspect(|_| inserted[new_row + copy] = true);
                }
            }
            (old_row, new_row) = (old_row + before, new_row + after);
        }
        for (row, error) in failures.into_iter().filter(|(row, _)| inserted[*row]) {
            self.on_error.row_failed(error, &columns, row)?;
        }

        if !self.reach.resumes() {
            return Ok(Vec::new());
        }
        let mut marks = new.marks(self.reach.has_peers());
        for call in &self.calls {
            call.carry(&new, &columns, &mut marks)?;
        }
        Ok(marks.into_iter().map(|mark| (stretches[mark.stretch].group, mark.checkpoint)).collect())
    }

    /// Adds the stretches around a partition's deltas, and returns how many rows they have.
    fn widen<'a>(&mut self, group: u32, run: Run<'a>, stretches: &mut Vec<Stretch<'a>>) -> usize {
        let (bag, before) = (self.rows.get(group), stretches.len());
        self.reach.stretches(group, bag, run, &mut self.checkpoints[group as usize], stretches);
        let size = |stretch: &Stretch<'_>| {
            stretch.deltas.len() + bag.range(stretch.entries.clone()).count()
        };
        stretches[before..].iter().map(size).sum()
    }

    async fn emit(&mut self, stretches: &[Stretch<'_>], out: &mut dyn Output) -> Result<()> {
        if stretches.is_empty() {
            return Ok(());
        }
        let mut changes = Outbox::default();
        for (group, checkpoint) in self.compare(stretches, &mut changes)? {
            self.checkpoints[group as usize].push(checkpoint);
        }
        let decode = |rows: &mut [&[u8]]| {
            Ok([self.codec.row_codec.decode(rows)?, self.result_codec.decode(rows)?].concat())
        };
        changes.flush(&decode, out).await
    }
}

#[async_trait]
impl Operator for Window {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.groups.assign(&change.pick(&self.partition), change.rows, &mut self.ids)?;
        self.rows.resize(self.groups.len(), self.groups.is_complete());
        self.checkpoints.resize_with(self.groups.len(), Vec::new);
        let positions = self.reach.positions(&change.columns);
        let mut rows = self.codec.encode(&change.columns, change.rows)?;
        for (row, group) in self.ids.iter().enumerate() {
            let position = positions.get(row).map_or(&[][..], |position| &position[..]);
            self.rows.add(*group, rows.entry(row, position), change.weight(row));
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        _: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        let deltas = self.rows.take_deltas();
        let runs: Vec<_> = deltas.runs().collect();
        let (mut stretches, mut rows) = (Vec::new(), 0);
        let keep_below = self.rows.memory_bytes() + KEPT_BYTES_PER_BARRIER;
        for runs in runs.chunks(CONCURRENT_SCANS) {
            let groups = runs.iter().map(|(group, _)| *group);
            let cold: Vec<u32> =
                groups.filter(|group| self.rows.get(*group).horizon().is_some()).collect();
            let is_passing = !cold.is_empty() && self.rows.memory_bytes() > keep_below;
            self.rows.load(&self.groups, &cold, usize::MAX).await?;
            for &(group, run) in runs {
                rows += self.widen(group, run, &mut stretches);
                if rows >= BATCH_ROWS {
                    self.emit(&std::mem::take(&mut stretches), out).await?;
                    rows = 0;
                }
            }
            if is_passing {
                self.emit(&std::mem::take(&mut stretches), out).await?;
                rows = 0;
                for group in cold {
                    self.rows.unload(group);
                    self.checkpoints[group as usize] = Vec::new();
                }
            }
        }
        self.emit(&stretches, out).await?;
        self.rows.apply(&deltas, &self.groups, at.epoch).await?;
        if let Some(kept) = self.rows.free(&deltas, &mut self.groups, at.epoch).await? {
            retain(&mut self.checkpoints, &kept);
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.rows.memory_bytes() + vec_bytes(&self.checkpoints)
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.rows.retain(&[]);
        self.checkpoints = Vec::new();
    }
}
