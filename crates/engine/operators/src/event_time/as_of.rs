//! `ASOF JOIN`. With `<` and `<=` times are turned round, so a left row always looks back.

use std::collections::BTreeSet;

use async_trait::async_trait;
use noetl_core::{Epoch, Result};
use noetl_pb::{Barrier, TemporalJoin, temporal_join::AsOf};
use noetl_state::WriteBatch;
use noetl_stream::{Change, Frontier, Operator, OperatorContext, Output};

use super::{
    pairs::Pairs,
    timeline::{Entries, Timeline, merged, split_nulls},
    timers::Timers,
};
use crate::ordinal::ordinals;

pub(crate) struct AsOfJoin {
    sides: [Timeline; 2],
    /// For each side, its keys and then its time.
    compared: [Vec<u32>; 2],
    looks_forward: bool,
    is_strict: bool,
    pairs: Pairs,
    timers: Option<Timers>,
    open_epoch: Epoch,
}

fn first_time(entries: &Entries) -> Option<i64> {
    entries.keys().next().map(|(time, _)| *time)
}

impl AsOfJoin {
    pub(crate) fn new(
        context: &OperatorContext,
        plan: &TemporalJoin,
        as_of: &AsOf,
    ) -> Result<Self> {
        Ok(Self {
            sides: [
                Timeline::new(context, 0, &plan.left_keys)?,
                Timeline::new(context, 1, &plan.right_keys)?,
            ],
            compared: [
                [&plan.left_keys[..], &[as_of.left_time]].concat(),
                [&plan.right_keys[..], &[as_of.right_time]].concat(),
            ],
            looks_forward: as_of.comparison.starts_with('<'),
            is_strict: !as_of.comparison.ends_with('='),
            pairs: Pairs::new(context, plan.is_outer)?,
            timers: as_of.expire.as_ref().map(|bound| Timers::new(context, bound)),
            open_epoch: context.state.open_epoch(),
        })
    }

    /// Of rows with one time, the last by its bytes.
    fn partner<'a>(&self, right: &'a Entries, time: i64) -> Option<&'a [u8]> {
        let found = match time.checked_add((!self.is_strict).into()) {
            Some(end) => right.range(..(end, Vec::new())).next_back(),
            None => right.last_key_value(),
        };
        found.map(|((_, row), _)| &row[..])
    }

    async fn apply_group(
        &mut self,
        group: &[u8],
        [left, right]: [&Entries; 2],
        out: &mut dyn Output,
    ) -> Result<()> {
        let moved_from = first_time(right);
        let earliest = first_time(left).into_iter().chain(moved_from).min().unwrap_or(i64::MAX);
        // The rows of the last time before every change are as far as any left row looks.
        let mut last_earlier = None;
        let is_reached = |time: i64| time >= earliest || *last_earlier.get_or_insert(time) == time;
        let before = self.sides[1].load(group, i64::MAX, is_reached).await?;
        let after = merged(&before, right);
        if let Some(moved_from) = moved_from {
            for ((time, row), weight) in
                self.sides[0].load(group, i64::MAX, |time| time >= moved_from).await?
            {
                let (old, new) = (self.partner(&before, time), self.partner(&after, time));
                if old != new {
                    self.pairs.push(&row, old, -weight, out).await?;
                    self.pairs.push(&row, new, weight, out).await?;
                }
            }
        }
        for ((time, row), weight) in left {
            let partner = self.partner(&after, *time);
            self.pairs.push(row, partner, *weight, out).await?;
        }
        let latest =
            [left, right].into_iter().filter_map(|own| Some(own.last_key_value()?.0.0)).max();
        if let Some((timers, latest)) = self.timers.as_mut().zip(latest) {
            timers.set(group, latest);
        }
        Ok(())
    }

    async fn apply(&mut self, out: &mut dyn Output) -> Result<()> {
        let (changes, none) = (self.sides.each_mut().map(Timeline::take_pending), Entries::new());
        for group in changes.iter().flat_map(|groups| groups.keys()).collect::<BTreeSet<_>>() {
            self.apply_group(
                group,
                changes.each_ref().map(|own| own.get(group).unwrap_or(&none)),
                out,
            )
            .await?;
        }
        self.pairs.flush(out).await?;
        self.timers.iter_mut().for_each(|timers| timers.save(self.open_epoch));
        for (side, changes) in self.sides.iter().zip(&changes) {
            side.store(self.open_epoch, changes).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for AsOfJoin {
    async fn change(&mut self, input: usize, change: Change, out: &mut dyn Output) -> Result<()> {
        let compared = &self.compared[input];
        let (change, unmatched) = split_nulls(change, compared)?;
        let times = ordinals(&change.columns[compared[compared.len() - 1] as usize]);
        self.sides[input]
            .add(&change, |row| if self.looks_forward { !times[row] } else { times[row] })?;
        if input == 0 { self.pairs.emit_unmatched(unmatched, out).await } else { Ok(()) }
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
            for (input, side) in self.sides.iter().enumerate() {
                let mut batch = WriteBatch::default();
                for group in &groups {
                    let mut closed = side.load(group, due.closed - 1, |_| true).await?;
                    // Later left rows may still look back to the last right one.
                    if input == 1 {
                        closed.pop_last();
                    }
                    Timeline::delete(group, &closed, &mut batch);
                }
                side.table.write_and_spill(barrier.epoch, batch).await?;
            }
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.sides.iter().map(Timeline::memory_bytes).sum()
    }

    async fn spill(&mut self, out: &mut dyn Output) -> Result<()> {
        self.apply(out).await
    }
}
