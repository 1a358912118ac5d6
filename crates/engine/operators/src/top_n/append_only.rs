//! Top-N with a small limit over an append-only input, such as the latest row of each key.
//!
//! A partition keeps at most offset + limit rows. It is stored as `partition` → each entry of
//! [`SortedRows`] in order, after its length. A row that sorts after all of those is not even
//! encoded.

use async_trait::async_trait;
use noetl_core::Result;
use noetl_pb::Barrier;
use noetl_state::{StateTable, WriteBatch, prefetch};
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};

use super::ranks::RankRange;
use crate::{
    input_types,
    state::{
        Arena, Dirty, Groups, LOOK_AHEAD, OutputBuffer, SortedRows, Span, ValueReader, order_of,
        put_bytes, row_of, vec_bytes, worth_compacting,
    },
};

/// The largest offset + limit that this operator handles. It decides which layout a view is stored
/// in, so it is part of the plan format.
pub(super) const MAX_ROWS: i64 = 16;

pub(super) struct AppendOnlyTopN {
    partition: Vec<u32>,
    ranks: RankRange,
    codec: SortedRows,
    groups: Groups,
    table: StateTable,
    top_rows: TopRows,
    dirty: Dirty,
    /// The top rows of each dirty partition as of the last barrier, in the order of `dirty`.
    previous: Vec<Span>,
    ids: Vec<u32>,
}

/// The top rows of every partition. Each has `per_group` spans: its entries in order, then empty
/// ones.
#[derive(Default)]
struct TopRows {
    per_group: usize,
    spans: Vec<Span>,
    entries: Arena,
    garbage_bytes: usize,
}

impl TopRows {
    #[inline]
    fn of(&self, group: u32) -> &[Span] {
        &self.spans[group as usize * self.per_group..][..self.per_group]
    }

    fn entries<'a>(&'a self, spans: &'a [Span]) -> impl Iterator<Item = &'a [u8]> {
        spans.iter().take_while(|span| span.len() > 0).map(|span| self.entries.get(*span))
    }

    /// The entry that a new row must sort before, if the partition is full.
    #[inline]
    fn last(&self, group: u32) -> Option<&[u8]> {
        self.of(group).last().filter(|span| span.len() > 0).map(|span| self.entries.get(*span))
    }

    /// Prefetches in two steps for a loop over groups: the spans of the group `far` ahead, and the
    /// last `entries` entries of the `near` one.
    #[inline]
    fn prefetch(&self, far: Option<&u32>, near: Option<&u32>, entries: usize) {
        if let Some(far) = far {
            prefetch(&self.of(*far)[0]);
        }
        let spans = near.map_or(&[][..], |near| self.of(*near));
        spans.iter().rev().take(entries).for_each(|span| self.entries.prefetch(*span));
    }

    /// Inserts an entry in order. If the partition is full, it must sort before `last`, which it
    /// pushes out.
    #[inline]
    fn insert(&mut self, group: u32, entry: &[u8]) {
        let spans = &mut self.spans[group as usize * self.per_group..][..self.per_group];
        let (others, last) = spans.split_at(spans.len() - 1);
        let index =
            others.partition_point(|span| span.len() > 0 && self.entries.get(*span) <= entry);
        self.garbage_bytes += last[0].len();
        spans.copy_within(index..spans.len() - 1, index + 1);
        spans[index] = self.entries.push(entry);
    }

    fn retain(&mut self, kept: impl Iterator<Item = u32>) {
        let mut new = Self { per_group: self.per_group, ..Self::default() };
        for span in kept.flat_map(|group| self.of(group)) {
            let taken = span.len() > 0;
            new.spans.push(if taken { new.entries.push(self.entries.get(*span)) } else { *span });
        }
        *self = new;
    }
}

impl AppendOnlyTopN {
    pub(super) fn new(
        context: &OperatorContext,
        plan: &noetl_pb::TopN,
        ranks: RankRange,
    ) -> Result<Self> {
        let (types, table) = (input_types(context, 0)?, context.table(0));
        Ok(Self {
            partition: plan.partition.clone(),
            ranks,
            codec: SortedRows::new(&types, &plan.order),
            groups: Groups::partitions(
                context,
                &types,
                &plan.partition,
                plan.expire.as_ref(),
                &table,
            ),
            table,
            top_rows: TopRows { per_group: ranks.end as usize, ..TopRows::default() },
            dirty: Dirty::default(),
            previous: Vec::new(),
            ids: Vec::new(),
        })
    }

    fn compare(&self, old: &[Span], new: &[Span], changes: &mut OutputBuffer) {
        let offset = self.ranks.offset;
        let (old, new) = (&old[offset as usize..], &new[offset as usize..]);
        for (these, others, weight) in [(old, new, -1), (new, old, 1)] {
            for (index, entry) in self.top_rows.entries(these).enumerate() {
                let stays = match self.ranks.emit_rank {
                    true => others[index] == these[index],
                    false => others.contains(&these[index]),
                };
                if !stays {
                    let rank = self.ranks.emit_rank.then_some(offset + index as i64 + 1);
                    changes.push(row_of(entry), rank, weight);
                }
            }
        }
    }
}

#[async_trait]
impl Operator for AppendOnlyTopN {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        let top_rows = &mut self.top_rows;
        let new = self.groups.assign(&change.pick(&self.partition), change.rows, &mut self.ids)?;
        top_rows.spans.resize(self.groups.len() * top_rows.per_group, Span::default());
        for (group, stored) in self.groups.load(&self.table, new).await? {
            let mut stored = ValueReader::new(&stored);
            while !stored.is_empty() {
                top_rows.insert(group, stored.bytes()?);
            }
        }
        let mut rows = self.codec.encode(&change.columns, change.rows)?;
        // If the batch's best rows seem to come last, as the latest rows of a log do, go through it
        // backwards, so that fewer rows are inserted only to be pushed out.
        let backwards = change.rows > 1 && rows.order(change.rows - 1) < rows.order(0);
        if backwards {
            self.ids.reverse();
        }
        for (step, &group) in self.ids.iter().enumerate() {
            let row = if backwards { change.rows - 1 - step } else { step };
            let ahead = |steps| self.ids.get(step + steps);
            top_rows.prefetch(ahead(2 * LOOK_AHEAD), ahead(LOOK_AHEAD), 1);
            if top_rows.last(group).is_some_and(|last| rows.order(row) > order_of(last)) {
                continue;
            }
            let entry = rows.entry(row, &[]);
            for _ in 0..change.weight(row) {
                if top_rows.last(group).is_some_and(|last| entry >= last) {
                    break;
                }
                if self.dirty.mark(group) {
                    self.previous.extend_from_slice(top_rows.of(group));
                }
                top_rows.insert(group, entry);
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
        let (dirty, previous) = (self.dirty.take(), std::mem::take(&mut self.previous));
        let (mut changes, mut writes, mut key) =
            (OutputBuffer::default(), WriteBatch::default(), Vec::new());
        let decode = |rows: &mut [&[u8]]| self.codec.row_codec.decode(rows);
        for (step, old) in previous.chunks(self.top_rows.per_group).enumerate() {
            let (group, ahead) = (dirty[step], |steps| dirty.get(step + steps));
            self.top_rows.prefetch(ahead(LOOK_AHEAD), ahead(LOOK_AHEAD / 2), old.len());
            let new = self.top_rows.of(group);
            self.compare(old, new, &mut changes);
            if self.groups.is_closed(group) {
                self.groups.add_garbage(1);
            } else {
                self.groups.storage_key(group, &mut key);
                writes.put_with(&key, |out| {
                    self.top_rows.entries(new).for_each(|entry| put_bytes(out, entry))
                });
            }
            if changes.len() + 2 * new.len() > BATCH_ROWS {
                changes.flush(&decode, out).await?;
            }
        }
        changes.flush(&decode, out).await?;
        self.table.write(at.epoch, writes);
        self.groups.sweep(&self.table, at.epoch).await?;

        if self.groups.wants_compaction() {
            self.top_rows.retain(self.groups.compact(|_| true).into_iter());
        } else if worth_compacting(
            self.top_rows.garbage_bytes,
            self.top_rows.entries.memory_bytes(),
        ) {
            self.top_rows.retain(0..self.groups.len() as u32);
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        let top_rows = vec_bytes(&self.top_rows.spans) + self.top_rows.entries.memory_bytes();
        self.groups.memory_bytes() + top_rows + vec_bytes(&self.previous)
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.top_rows.retain(0..0);
        self.dirty = Dirty::default();
    }
}
