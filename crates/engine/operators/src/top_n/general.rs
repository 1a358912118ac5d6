//! Top-N for any limit, with ties or retractions. Every row is stored, in order, and only a
//! partition's first rows are loaded. With no retractions, rows past the last rank can never
//! return, and are dropped.
//!
//! It is stored as `partition | entry` → count, where [`SortedRows`] makes the entry.

use async_trait::async_trait;
use noetl_core::Result;
use noetl_pb::Barrier;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use super::ranks::{Difference, RankRange};
use crate::{
    input_types,
    state::{Bags, DeltaSlice, Deltas, Groups, OutputBuffer, SortedRows, order_of, row_of},
};

/// How many rows are loaded beyond the last rank, so that most deletions find the row that moves
/// up.
const SPARE_ROWS: usize = if cfg!(test) { 1 } else { 32 };
const MAX_FIRST_LOAD: usize = 1024;
/// About how many rows are loaded before any is used.
const LOADED_AT_ONCE: usize = 4 * BATCH_ROWS;

pub(super) struct GeneralTopN {
    partition: Vec<u32>,
    ranks: RankRange,
    append_only: bool,
    codec: SortedRows,
    groups: Groups,
    rows: Bags,
    working_bytes: usize,
    ids: Vec<u32>,
}

impl GeneralTopN {
    pub(super) fn new(
        context: &OperatorContext,
        plan: &noetl_pb::TopN,
        ranks: RankRange,
    ) -> Result<Self> {
        let (types, table) = (input_types(context, 0)?, context.table(0));
        Ok(Self {
            partition: plan.partition.clone(),
            ranks,
            append_only: plan.append_only,
            codec: SortedRows::new(&types, &plan.order),
            groups: Groups::partitions(
                context,
                &types,
                &plan.partition,
                plan.expire.as_ref(),
                &table,
            ),
            rows: Bags::new(table, &[]),
            working_bytes: context.memory.working_bytes(),
            ids: Vec::new(),
        })
    }

    /// Adds what a partition's deltas change in the output. Returns false, having added nothing, if
    /// more of the partition must be loaded first.
    fn compare(
        &self,
        group: u32,
        deltas: DeltaSlice<'_>,
        changes: &mut OutputBuffer,
        trimmed: &mut Deltas,
    ) -> bool {
        let mut difference = Difference::default();
        let bag = self.rows.get(group);
        if self.ranks.difference(bag, deltas, self.append_only, &mut difference).is_none() {
            return false;
        }
        for (entry, rank, weight) in difference.output {
            changes.push(row_of(entry), rank, weight);
        }
        difference
            .trimmed
            .into_iter()
            .for_each(|(entry, weight)| trimmed.push(group, entry, weight));
        true
    }
}

#[async_trait]
impl Operator for GeneralTopN {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.groups.assign(&change.pick(&self.partition), change.rows, &mut self.ids)?;
        self.rows.resize(self.groups.len(), self.groups.is_complete());
        let mut rows = self.codec.encode(&change.columns, change.rows)?;
        for (row, group) in self.ids.iter().enumerate() {
            let bag = self.rows.get(*group);
            let full = self.append_only && bag.total() >= self.ranks.end;
            if !full || bag.last().is_some_and(|last| rows.order(row) <= order_of(last)) {
                self.rows.add(*group, rows.entry(row, &[]), change.weight(row));
            }
        }
        Ok(())
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.groups.advance(at, frontier);
        let deltas = self.rows.take_deltas();
        let (mut changes, mut trimmed) = (OutputBuffer::default(), Deltas::default());
        let decode = |rows: &mut [&[u8]]| self.codec.row_codec.decode(rows);
        let first_load = (self.ranks.end as usize).min(MAX_FIRST_LOAD) + SPARE_ROWS;
        let keep_below = self.rows.memory_bytes() + self.working_bytes;
        let slices: Vec<_> = deltas.by_group().collect();
        for slices in slices.chunks(LOADED_AT_ONCE / first_load) {
            let (mut incomplete, mut more, mut loaded) = (slices.to_vec(), first_load, Vec::new());
            while !incomplete.is_empty() {
                for (group, slice) in std::mem::take(&mut incomplete) {
                    if !self.compare(group, slice, &mut changes, &mut trimmed) {
                        incomplete.push((group, slice));
                    }
                    if changes.len() >= BATCH_ROWS {
                        changes.flush(&decode, out).await?;
                    }
                }
                let to_load: Vec<u32> = incomplete.iter().map(|(group, _)| *group).collect();
                self.rows.load(&self.groups, &to_load, more).await?;
                loaded.extend(to_load);
                more *= 2;
            }
            if self.rows.memory_bytes() > keep_below {
                loaded.into_iter().for_each(|group| self.rows.unload(group, &[]));
            }
        }
        changes.flush(&decode, out).await?;
        self.rows
            .apply(if self.append_only { &trimmed } else { &deltas }, &self.groups, at.epoch)
            .await?;
        self.rows.free(&deltas, &mut self.groups, at.epoch).await.map(drop)
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.rows.memory_bytes()
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.rows.retain(&[]);
    }
}
