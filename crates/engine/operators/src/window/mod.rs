//! Window functions. Only the input rows are stored, as `partition | entry` → count, where
//! [`SortedRows`] makes the entry. A small partition loads whole, and [`large`] does the others.
//!
//! At a barrier each cluster of changed rows is widened to a [`PartitionRange`]: the rows whose
//! results it can affect, and the rows in their frames. The functions are computed over the range
//! before and after the change, and the difference is emitted. Rows near a range's edge get wrong
//! results, since their frames are cut off, but the same ones both times, so nothing is emitted for
//! them.
//!
//! A function whose frame starts with the partition resumes from a [`PrefixSummary`], so that
//! adding a row at the end costs the same however many come before it.

mod call;
mod extent;
mod frames;
mod large;

use std::{collections::HashMap, ops::Range};

use arrow::array::ArrayRef;
use async_trait::async_trait;
use noetl_codec::{RowCodec, Rows};
use noetl_core::{Error, MB, Result};
use noetl_pb::Barrier;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use self::{
    call::WindowFunction,
    extent::FrameExtent,
    frames::{PrefixSummary, RangeBatch},
    large::Checkpoint,
};
use crate::{
    accumulator::Failures,
    deferred::Deferred,
    expression::OnError,
    input_types,
    state::{
        Bags, CONCURRENT_SCANS, DeltaSlice, Groups, OutputBuffer, Position, SortedRows, retain,
        row_of, vec_bytes,
    },
};

/// The lists of a partition's rows are held together, and may take this many of the largest frames.
const LISTS_PER_FRAME: usize = 8;

pub(crate) struct Window {
    partition: Vec<u32>,
    codec: SortedRows,
    calls: Vec<WindowFunction>,
    result_codec: RowCodec,
    extent: FrameExtent,
    block_extent: FrameExtent,
    groups: Groups,
    rows: Bags,
    /// Each partition's summaries, in key order. They are never stored.
    summaries: Vec<Vec<PrefixSummary>>,
    /// The large partitions, by the prefix of their keys. They take so little that they are never
    /// evicted.
    checkpoints: HashMap<Vec<u8>, Vec<Checkpoint>>,
    working_bytes: usize,
    on_error: OnError,
    ids: Vec<u32>,
}

/// Consecutive entries of a partition, and the deltas among them.
struct PartitionRange<'a> {
    group: u32,
    entries: Range<Position>,
    deltas: DeltaSlice<'a>,
    /// The summary of the rows before the range, if there are any and a function needs them.
    from: Option<PrefixSummary>,
}

impl Window {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Window) -> Result<Self> {
        let (types, table) = (input_types(context, 0)?, context.table(0));
        let calls = plan
            .calls
            .iter()
            .enumerate()
            .map(|(index, call)| WindowFunction::new(index, call, &plan.order, &types));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            partition: plan.partition.clone(),
            codec: SortedRows::new(&types, &plan.order),
            result_codec: RowCodec::new(
                &calls.iter().map(|call| call.result.clone()).collect::<Vec<_>>(),
            ),
            extent: FrameExtent::new(&calls),
            block_extent: FrameExtent::new(&calls).in_blocks(),
            calls,
            groups: Groups::partitions(context, &types, &plan.partition, None, &table),
            rows: Bags::new(table, &[]),
            summaries: Vec::new(),
            checkpoints: HashMap::new(),
            working_bytes: context.memory.working_bytes(),
            on_error: OnError::new(context),
            ids: Vec::new(),
        })
    }

    /// The most bytes of rows that one result may need at once.
    fn largest_frame(&self) -> usize {
        self.working_bytes.max(MB as usize)
    }

    fn frame_too_large(&self) -> Error {
        let message = format!(
            "one window frame is larger than {} MB, or a partition's lists are together \
             {LISTS_PER_FRAME} times that: raise NOETL_MEMORY_LIMIT_MB, or make smaller frames",
            self.largest_frame() / MB as usize
        );
        Error::exhausted(message).with_sqlstate("54000")
    }

    fn compute(
        &self,
        batch: &RangeBatch<'_>,
        failures: &mut Failures,
    ) -> Result<(Vec<ArrayRef>, Rows)> {
        let mut rows: Vec<&[u8]> = batch.entries.iter().map(|entry| row_of(entry)).collect();
        let columns = self.codec.row_codec.decode(&mut rows)?;
        let list_bytes: usize =
            self.calls.iter().map(|call| call.list_bytes(batch, &columns)).sum();
        if list_bytes > self.largest_frame() * LISTS_PER_FRAME {
            return Err(self.frame_too_large());
        }
        let results =
            self.calls.iter().map(|call| call.compute(batch, &columns, &self.codec, failures));
        let mut encoded = Rows::default();
        self.result_codec.encode(
            &results.collect::<Result<Vec<_>>>()?,
            rows.len(),
            &mut encoded,
        )?;
        Ok((columns, encoded))
    }

    /// Adds to `changes` what the ranges' deltas change in the output. Returns the new summaries
    /// within the ranges, each with its partition.
    fn compare(
        &self,
        ranges: &[PartitionRange<'_>],
        changes: &mut OutputBuffer,
    ) -> Result<Vec<(u32, PrefixSummary)>> {
        let (mut old, mut new, mut counts) =
            (RangeBatch::default(), RangeBatch::default(), Vec::new());
        for PartitionRange { group, entries, deltas, from } in ranges {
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
            old.end_range(from.as_ref());
            new.end_range(from.as_ref());
        }

        let mut failures = Vec::new();
        let (_, old_results) = self.compute(&old, &mut Vec::new())?;
        let (columns, new_results) = self.compute(&new, &mut failures)?;
        let (mut old_row, mut new_row, mut bytes) = (0, 0, Vec::new());
        let mut inserted = vec![false; new.entries.len()];
        let mut emit = |entry: &[u8], results: &[u8], weight| {
            changes.push(self.output_row(entry, results, &mut bytes), None, weight);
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
            self.on_error.result_failed(error, &columns, row)?;
        }

        if !self.extent.resumes() {
            return Ok(Vec::new());
        }
        let mut summary_points = new.summary_points(self.extent.has_peers());
        for call in &self.calls {
            call.carry(&new, &columns, &mut summary_points)?;
        }
        Ok(summary_points
            .into_iter()
            .map(|point| (ranges[point.range].group, point.summary))
            .collect())
    }

    /// Adds the ranges around a partition's deltas, and returns about how many rows they have.
    fn widen<'a>(
        &mut self,
        group: u32,
        slice: DeltaSlice<'a>,
        ranges: &mut Vec<PartitionRange<'a>>,
    ) -> usize {
        let (bag, before) = (self.rows.get(group), ranges.len());
        self.extent.ranges(group, bag, slice, &mut self.summaries[group as usize], ranges);
        let size = |range: &PartitionRange<'_>| {
            range.deltas.len() + bag.range(range.entries.clone()).count()
        };
        ranges[before..].iter().map(size).sum()
    }

    async fn emit(&mut self, ranges: &[PartitionRange<'_>], out: &mut dyn Output) -> Result<()> {
        if ranges.is_empty() {
            return Ok(());
        }
        let mut changes = OutputBuffer::default();
        for (group, summary) in self.compare(ranges, &mut changes)? {
            self.summaries[group as usize].push(summary);
        }
        self.flush(&mut changes, out).await
    }

    fn output_row<'a>(&self, entry: &[u8], results: &[u8], row: &'a mut Vec<u8>) -> &'a [u8] {
        row.clear();
        row.extend_from_slice(self.extent.without_position(row_of(entry)));
        row.extend_from_slice(results);
        row
    }

    async fn flush(&self, changes: &mut OutputBuffer, out: &mut dyn Output) -> Result<()> {
        let decode = |rows: &mut [&[u8]]| {
            Ok([self.codec.row_codec.decode(rows)?, self.result_codec.decode(rows)?].concat())
        };
        changes.flush(&decode, out).await
    }

    fn prefix(&self, group: u32) -> Vec<u8> {
        let mut prefix = Vec::new();
        self.rows.prefix(&self.groups, group, &mut prefix);
        prefix
    }

    fn unload(&mut self, group: u32) {
        self.rows.unload(group, &[]);
        self.summaries[group as usize] = Vec::new();
    }

    /// Emits the changes in small partitions, and returns the deltas of the others.
    async fn change_small<'a>(
        &mut self,
        slices: Vec<(u32, DeltaSlice<'a>)>,
        out: &mut dyn Output,
    ) -> Result<Vec<(u32, DeltaSlice<'a>)>> {
        // Computing over rows takes several times the memory that holding them does.
        let max_bytes =
            if self.extent.streams() { self.working_bytes / 8 } else { self.largest_frame() };
        let keep_below = self.rows.memory_bytes() + self.working_bytes;
        let (mut ranges, mut rows, mut large) = (Vec::new(), 0, Vec::new());
        for slices in slices.chunks(CONCURRENT_SCANS) {
            let mut cold: Vec<u32> = slices.iter().map(|(group, _)| *group).collect();
            cold.retain(|group| {
                self.rows.get(*group).horizon().is_some()
                    && !self.checkpoints.contains_key(&self.prefix(*group))
            });
            let unload_after = !cold.is_empty() && self.rows.memory_bytes() > keep_below;
            self.rows.load_small(&self.groups, &cold, max_bytes).await?;
            for &(group, slice) in slices {
                let bag = self.rows.get(group);
                if bag.horizon().is_some() || bag.memory_bytes() + slice.key_bytes() > max_bytes {
                    if !self.extent.streams() {
                        return Err(self.frame_too_large());
                    }
                    self.unload(group);
                    large.push((group, slice));
                    continue;
                }
                rows += self.widen(group, slice, &mut ranges);
                if rows >= BATCH_ROWS {
                    self.emit(&std::mem::take(&mut ranges), out).await?;
                    rows = 0;
                }
            }
            if unload_after {
                self.emit(&std::mem::take(&mut ranges), out).await?;
                rows = 0;
                cold.into_iter().for_each(|group| self.unload(group));
            }
        }
        self.emit(&ranges, out).await?;
        Ok(large)
    }
}

impl Deferred for Window {}

#[async_trait]
impl Operator for Window {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.groups.assign(&change.pick(&self.partition), change.rows, &mut self.ids)?;
        self.rows.resize(self.groups.len(), self.groups.is_complete());
        self.summaries.resize_with(self.groups.len(), Vec::new);
        let positions = self.extent.positions(&change.columns);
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
        let large = self.change_small(deltas.by_group().collect(), out).await?;
        let before = (!large.is_empty()).then(|| self.rows.table().frozen());
        self.rows.apply(&deltas, &self.groups, at.epoch).await?;
        for ((group, slice), before) in large.into_iter().zip(before.iter().cycle()) {
            let prefix = self.prefix(group);
            let known = self.checkpoints.remove(&prefix).unwrap_or_default();
            let checkpoints = self.change_large(&prefix, before, slice, known, out).await?;
            self.checkpoints.extend((!checkpoints.is_empty()).then_some((prefix, checkpoints)));
        }
        if let Some(kept) = self.rows.free(&deltas, &mut self.groups, at.epoch).await? {
            retain(&mut self.summaries, &kept);
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.rows.memory_bytes() + vec_bytes(&self.summaries)
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.rows.retain(&[]);
        self.summaries = Vec::new();
    }
}
