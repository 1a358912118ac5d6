//! GROUP BY. It emits one net change for each changed group, at the barrier.
//!
//! Table 0 holds each group's row count and the state of its calls, table 1 the values of the calls
//! that need them all, and table 2 the values of DISTINCT calls.

mod calls;
mod distinct;
mod lists;
mod ordered;
mod partial;

use arrow::array::{ArrayRef, UInt32Array};
use async_trait::async_trait;
use noetl_codec::{RowCodec, Rows};
use noetl_core::{Epoch, Result};
use noetl_pb::{Barrier, aggregate::Phase};
use noetl_state::{StateTable, WriteBatch};
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};

pub(crate) use partial::Partial;

use self::{calls::Calls, partial::RawRows};
use crate::{
    deferred::Deferred,
    expression::OnError,
    input_types, pick,
    state::{Dirty, Groups, LOOK_AHEAD, ValueReader, retain},
    take_all,
};

pub(crate) struct Aggregate {
    group_columns: Vec<u32>,
    /// Present if the input comes from a [`Partial`] phase.
    raw_rows: Option<RawRows>,
    groups: Groups,
    calls: Calls,
    /// Whether each group had a row, downstream and in storage, at the last barrier.
    emitted: Vec<bool>,
    dirty: Dirty,
    /// The last emitted result of each dirty group that has one, in the order of `dirty`.
    previous: Rows,
    result_codec: RowCodec,
    table: StateTable,
    on_error: OnError,
    is_provisional: bool,
    /// The columns of groups whose result failed at a provisional barrier, and may yet be mended.
    doubtful: Vec<Change>,
    ids: Vec<u32>,
}

impl Aggregate {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Aggregate) -> Result<Self> {
        let input = input_types(context, 0)?;
        let table = context.table(0);
        let group_types = pick(&input, &plan.group);
        let (raw_rows, calls) = if plan.phase() == Phase::Final {
            let raw_rows = RawRows::new(plan)?;
            let calls = Calls::new(context, &raw_rows.calls, &raw_rows.types, plan.append_only)?;
            (Some(raw_rows), calls)
        } else {
            (None, Calls::new(context, &plan.calls, &input, plan.append_only)?)
        };
        let results = plan.calls.iter().map(|call| call.result_type.parse());
        Ok(Self {
            group_columns: plan.group.clone(),
            raw_rows,
            groups: Groups::new(
                context,
                &group_types,
                &plan.distribution,
                plan.expire.as_ref(),
                &table,
            ),
            calls,
            emitted: Vec::new(),
            dirty: Dirty::default(),
            previous: Rows::default(),
            result_codec: RowCodec::new(&results.collect::<Result<Vec<_>>>()?),
            table,
            on_error: OnError::new(context),
            is_provisional: false,
            doubtful: Vec::new(),
            ids: Vec::new(),
        })
    }

    /// Sets `self.ids` to the rows' groups, and brings those into memory.
    async fn find_groups(&mut self, columns: &[ArrayRef], rows: usize) -> Result<()> {
        let new = self.groups.assign(columns, rows, &mut self.ids)?;
        self.calls.resize(self.groups.len());
        self.emitted.resize(self.groups.len(), false);
        for (group, stored) in self.groups.load(&self.table, new).await? {
            self.calls.merge(group, &mut ValueReader::new(&stored))?;
            self.emitted[group as usize] = true;
        }
        Ok(())
    }

    /// Marks the groups of `self.ids` dirty, and notes their results before they change.
    fn touch_groups(&mut self) -> Result<()> {
        let first_touches = self.ids.iter().copied().filter(|group| self.dirty.mark(*group));
        let emitted: Vec<u32> =
            first_touches.filter(|group| self.emitted[*group as usize]).collect();
        let mut rest = &emitted[..];
        while let Some(emitted) = self.calls.next_batch(&mut rest) {
            // Failures are ignored here: each was reported when its result was emitted, as NULL.
            let results = self.calls.finish(emitted, &mut Vec::new())?;
            let encoder = self.result_codec.encoder(&results)?;
            (0..emitted.len())
                .for_each(|row| self.previous.push_with(|out| encoder.write(row, out)));
        }
        Ok(())
    }

    fn has_row(&self, group: u32) -> bool {
        self.group_columns.is_empty() || self.calls.rows(group) != 0
    }

    /// The retractions and inserts for some dirty groups.
    fn differences<'a>(
        &mut self,
        groups: &[u32],
        previous: &mut impl Iterator<Item = &'a [u8]>,
    ) -> Result<[Change; 2]> {
        let live: Vec<u32> = groups.iter().copied().filter(|group| self.has_row(*group)).collect();
        let mut failures = Vec::new();
        let results = self.calls.finish(&live, &mut failures)?;
        let mut inserted = self.groups.columns(&live)?;
        if self.is_provisional && !failures.is_empty() {
            let failed: Vec<_> = failures.drain(..).map(|(row, _)| live[row]).collect();
            self.doubtful.push(Change::inserts(self.groups.columns(&failed)?, failed.len()));
        }
        for (row, error) in failures {
            self.on_error.result_failed(error, &inserted, row)?;
        }

        let encoder = self.result_codec.encoder(&results)?;
        let (mut old_groups, mut old_results, mut new_rows) = (Vec::new(), Vec::new(), Vec::new());
        let (mut next_row, mut encoded) = (0, Vec::new());
        for group in groups {
            let old = if self.emitted[*group as usize] { previous.next() } else { None };
            let new = self.has_row(*group).then_some(next_row);
            next_row += u32::from(new.is_some());
            if let (Some(old), Some(new)) = (old, new) {
                encoded.clear();
                encoder.write(new as usize, &mut encoded);
                if encoded == old {
                    continue;
                }
            }
            old_groups.extend(old.map(|_| *group));
            old_results.extend(old);
            new_rows.extend(new);
        }

        let mut retracted = self.groups.columns(&old_groups)?;
        retracted.extend(self.result_codec.decode(&mut old_results)?);
        inserted.extend(results.iter().cloned());
        let inserts = new_rows.len();
        if inserts < live.len() {
            inserted = take_all(&inserted, &UInt32Array::from(new_rows))?;
        }
        let retractions = Change::weighted(retracted, vec![-1; old_groups.len()]);
        Ok([retractions, Change::inserts(inserted, inserts)])
    }

    fn store(&mut self, dirty: &[u32], epoch: Epoch) {
        let (mut writes, mut key) = (WriteBatch::default(), Vec::new());
        for (step, &group) in dirty.iter().enumerate() {
            dirty.get(step + LOOK_AHEAD).inspect(|ahead| self.groups.prefetch(**ahead));
            let has_row = self.has_row(group);
            let was_stored = std::mem::replace(&mut self.emitted[group as usize], has_row);
            let closed = self.groups.is_closed(group);
            self.groups.add_garbage(usize::from(closed || !has_row));
            if closed {
                continue;
            }
            self.groups.storage_key(group, &mut key);
            if has_row {
                writes.put_with(&key, |value| self.calls.save(group, value));
            } else if was_stored {
                writes.delete(&key);
            }
        }
        self.table.write(epoch, writes);
    }
}

impl Deferred for Aggregate {
    fn set_provisional(&mut self, provisional: bool) {
        self.is_provisional = provisional;
    }

    fn large_groups(&self, change: &Change) -> Result<Option<Vec<u32>>> {
        if self.group_columns.is_empty() || self.groups.is_complete() || !self.calls.has_lists() {
            return Ok(None);
        }
        self.groups.number(&change.pick(&self.group_columns), change.rows).map(Some)
    }
}

#[async_trait]
impl Operator for Aggregate {
    async fn change(&mut self, _: usize, change: Change, _: &mut dyn Output) -> Result<()> {
        self.find_groups(&change.pick(&self.group_columns), change.rows).await?;
        self.touch_groups()?;
        match &self.raw_rows {
            Some(raw_rows) => raw_rows.finish(&change, &self.ids, &mut self.calls),
            None => {
                self.calls.update(&change, &self.ids)?;
                self.calls.update_distinct(&change, &self.ids, &self.groups).await
            }
        }
    }

    async fn barrier(
        &mut self,
        at: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        if self.group_columns.is_empty() && self.groups.len() == 0 {
            self.find_groups(&[], 1).await?;
            if !self.emitted[0] {
                self.touch_groups()?;
            }
        }
        while let Some(doubtful) = self.doubtful.pop_if(|_| !self.is_provisional) {
            self.find_groups(&doubtful.columns, doubtful.rows).await?;
            self.touch_groups()?;
        }
        self.groups.advance(at, frontier);
        self.calls.apply_pending(&mut self.groups, at.epoch).await?;

        let (dirty, previous) = (self.dirty.take(), std::mem::take(&mut self.previous));
        let (mut old_results, mut rest) = (previous.iter(), &dirty[..]);
        while let Some(groups) = self.calls.next_batch(&mut rest) {
            for change in self.differences(groups, &mut old_results)? {
                out.emit(change).await?;
            }
        }
        drop(old_results);
        drop(previous);
        self.store(&dirty, at.epoch);
        self.groups.sweep(&self.table, at.epoch).await?;

        if self.groups.wants_compaction() {
            let kept = self.groups.compact(|group| self.emitted[group]);
            self.calls.retain(&kept);
            retain(&mut self.emitted, &kept);
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.groups.memory_bytes() + self.calls.memory_bytes() + self.previous.memory_bytes()
    }

    fn evict(&mut self) {
        self.groups.evict();
        self.calls.retain(&[]);
        self.emitted = Vec::new();
        self.dirty = Dirty::default();
    }
}
