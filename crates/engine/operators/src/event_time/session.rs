//! Session windows. Rows of a key are in one session while each is at most the gap after the last.

use std::{collections::BTreeMap, ops::RangeInclusive};

use arrow::array::{ArrayRef, Int64Array, new_null_array};
use async_trait::async_trait;
use noetl_core::{Epoch, Result};
use noetl_pb::Barrier;
use noetl_state::WriteBatch;
use noetl_stream::{BATCH_ROWS, Change, Frontier, Operator, OperatorContext, Output};
use noetl_types::Type;

use super::{
    timeline::{Entries, Timeline, add_weight, merged, split_nulls},
    timers::Timers,
};
use crate::{
    input_types,
    ordinal::{from_ordinals, ordinals},
    state::OutputBuffer,
};

pub(crate) struct Session {
    rows: Timeline,
    time_column: u32,
    time_type: Type,
    gap: i64,
    timers: Option<Timers>,
    open_epoch: Epoch,
}

/// Each session's start and end, in order.
fn sessions(entries: &Entries, gap: i64) -> Vec<RangeInclusive<i64>> {
    let mut found: Vec<RangeInclusive<i64>> = Vec::new();
    for (time, _) in entries.keys() {
        let open = found.pop_if(|last| last.contains(time));
        found.push(open.map_or(*time, |open| *open.start())..=time.saturating_add(gap));
    }
    found
}

impl Session {
    pub(crate) fn new(context: &OperatorContext, plan: &noetl_pb::Session) -> Result<Self> {
        Ok(Self {
            rows: Timeline::new(context, 0, &plan.partition)?,
            time_column: plan.time_column,
            time_type: input_types(context, 0)?.swap_remove(plan.time_column as usize),
            gap: plan.gap_micros,
            timers: plan.expire.as_ref().map(|bound| Timers::new(context, bound)),
            open_epoch: context.state.open_epoch(),
        })
    }

    /// A row is followed by its session's start and end.
    fn decode(&self, rows: &mut [&[u8]]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.rows.codec.decode(rows)?;
        for edge in 0..2 {
            let times = rows.iter().map(|rest| i64::from_le_bytes(rest.as_chunks().0[edge]));
            columns.push(from_ordinals(Int64Array::from_iter_values(times), &self.time_type)?);
        }
        Ok(columns)
    }

    async fn apply(&mut self, out: &mut dyn Output) -> Result<()> {
        let (changes, gap, mut buffer) =
            (self.rows.take_pending(), self.gap, OutputBuffer::default());
        for (group, changed) in &changes {
            // Sessions that end before every change stay as they are.
            let mut earliest = changed.keys().next().map_or(i64::MAX, |(time, _)| *time);
            let is_reached = |time: i64| {
                let is_reached = time.saturating_add(gap) >= earliest;
                earliest = earliest.min(time);
                is_reached
            };
            let before = self.rows.load(group, i64::MAX, is_reached).await?;
            let (after, mut difference) = (merged(&before, changed), BTreeMap::new());
            for (entries, sign) in [(&before, -1), (&after, 1)] {
                let sessions = sessions(entries, gap);
                for ((time, row), weight) in entries {
                    let own = &sessions[sessions.partition_point(|session| session.end() < time)];
                    add_weight(&mut difference, (row, *own.start(), *own.end()), sign * weight);
                }
                if let Some(timers) = self.timers.as_mut().filter(|_| sign > 0) {
                    sessions.iter().for_each(|session| timers.set(group, *session.end()));
                }
            }
            for ((row, start, end), weight) in difference {
                buffer.push(
                    &[row, &start.to_le_bytes()[..], &end.to_le_bytes()].concat(),
                    None,
                    weight,
                );
            }
            if buffer.len() >= BATCH_ROWS {
                buffer.flush(&|rows| self.decode(rows), out).await?;
            }
        }
        buffer.flush(&|rows| self.decode(rows), out).await?;
        self.timers.iter_mut().for_each(|timers| timers.save(self.open_epoch));
        self.rows.store(self.open_epoch, &changes).await
    }
}

#[async_trait]
impl Operator for Session {
    async fn change(&mut self, _: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let (change, mut timeless) = split_nulls(change, &[self.time_column])?;
        let times = ordinals(&change.columns[self.time_column as usize]);
        self.rows.add(&change, |row| times[row])?;
        timeless
            .columns
            .extend([(); 2].map(|()| new_null_array(&self.time_type.arrow(), timeless.rows)));
        out.emit(timeless).await
    }

    async fn barrier(
        &mut self,
        barrier: &Barrier,
        frontier: &mut Frontier,
        out: &mut dyn Output,
    ) -> Result<()> {
        self.open_epoch = barrier.epoch;
        self.apply(out).await?;
        self.open_epoch += 1;
        let Some(mut due) = self.timers.as_mut().and_then(|own| own.advance(barrier, frontier))
        else {
            return Ok(());
        };
        while let Some(groups) = due.next().await? {
            let mut batch = WriteBatch::default();
            for group in groups {
                let mut rows = self.rows.load(&group, due.closed, |_| true).await?;
                if let Some(open) =
                    sessions(&rows, self.gap).iter().find(|own| *own.end() >= due.closed)
                {
                    rows.split_off(&(*open.start(), Vec::new()));
                }
                Timeline::delete(&group, &rows, &mut batch);
            }
            self.rows.table.write_and_spill(barrier.epoch, batch).await?;
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.rows.memory_bytes()
    }

    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        self.apply(out).await
    }
}
