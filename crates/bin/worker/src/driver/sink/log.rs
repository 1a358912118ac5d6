//! A sink's change log, which it goes through a range of epochs at a time.
//!
//! A range that may have reached the target must be sent again just as it was. So one of several
//! epochs is first recorded in meta, and a runner that finds none begins with a single epoch.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures::{StreamExt, TryStreamExt};
use noetl_connect::{Committable, Mode, Sink, SinkBatches, SinkSetup};
use noetl_core::{Epoch, Error, Result};
use noetl_pb::Switch;
use noetl_serve::Committed;

use super::{
    SinkRunner,
    range::{Range, earlier_setup},
};
use crate::{changelog::ChangeLog, driver::net_changes::HELD_BYTES};

/// What a sink's next range may be.
#[derive(Clone, Copy)]
pub(super) enum Next {
    /// It may have been sent, so it must end here.
    Recorded(Epoch),
    /// It has changes from `first` on, and may end anywhere up to `limit`.
    Open { first: Epoch, limit: Epoch },
    /// The same, but it is to be recorded even if it is one epoch, since `limit` moves on.
    Whole { first: Epoch, limit: Epoch },
}

impl Next {
    pub(super) fn limit(self) -> Epoch {
        match self {
            Self::Recorded(limit) | Self::Open { limit, .. } | Self::Whole { limit, .. } => limit,
        }
    }

    pub(super) fn can_end_at(self, end: Epoch) -> bool {
        match self {
            Self::Recorded(own) => own == end,
            Self::Open { first, .. } | Self::Whole { first, .. } => first <= end,
        }
    }

    pub(super) fn must_be_recorded(self, end: Epoch) -> bool {
        match self {
            Self::Recorded(_) => false,
            Self::Open { first, .. } => end > first,
            Self::Whole { .. } => true,
        }
    }
}

impl SinkRunner {
    /// Refuses a change to the pipeline if the target could not take it. The feed is the new one.
    pub(in crate::driver) async fn check(&mut self, has_log: bool) -> Result<()> {
        let shapes = self.feed.switches.iter().filter_map(|switch| switch.before.as_ref());
        let mut earlier = shapes.map(|shape| earlier_setup(&self.setup, shape));
        let oldest = earlier.next().unwrap_or_else(|| self.setup.clone());
        let checked = self.sink.check(Some(&oldest).filter(|_| has_log)).await;
        // The target may have taken an earlier edit whose delivery is not recorded yet.
        for shape in earlier.filter(|_| has_log && checked.is_err()) {
            if self.sink.check(Some(&shape)).await.is_ok() {
                return Ok(());
            }
        }
        checked
    }

    /// Whether the target may still have an older shape than the sink's.
    pub(super) fn has_unread_switch(&self) -> bool {
        let log = self.change_log(&self.link.role.committed());
        log.is_ok_and(|log| log.next_switch(self.delivered).is_some())
    }

    fn change_log(&self, view: &Committed) -> Result<ChangeLog> {
        let log = ChangeLog::open(view, self.pipeline, self.feed.node)?;
        let latest = log.switches.last().map(|(_, switch)| switch.id());
        if latest != self.feed.switches.last().map(Switch::id) {
            return Err(Error::conflict("the sink has been changed"));
        }
        Ok(log)
    }

    /// The next range, if there are changes to deliver through `last`. With `is_captured`, the first
    /// rows that the sink gets, and those after a switch, go with all that has come since: only then
    /// are they of one state of the source.
    pub(super) async fn next_range(
        &mut self,
        last: Epoch,
        is_captured: bool,
    ) -> Result<Option<Next>> {
        let view = self.link.role.committed();
        let progress = self.log(&view);
        if progress.written_epoch.min(last) <= self.delivered {
            return Ok(None);
        }
        if progress.range_end > self.delivered {
            return Ok(Some(Next::Recorded(progress.range_end)));
        }
        let log = self.change_log(&view)?;
        let first = log.next_epoch(self.delivered).await?.filter(|first| *first <= last);
        let Some(first) = first else { return Ok(None) };
        let switch = log.next_switch(self.delivered);
        if is_captured && (self.delivered == 0 || switch == Some(first)) {
            return Ok(Some(Next::Whole { first, limit: last }));
        }
        let before_switch = switch.map_or(last, |epoch| epoch - 1);
        let limit = last.min(before_switch);
        // It records every range, but before an edit it may have been a sink that did not.
        if self.rolling.is_some() && limit >= first && (self.may_merge || switch.is_none()) {
            return Ok(Some(Next::Whole { first, limit }));
        }
        if !self.may_merge || limit <= first {
            return Ok(Some(Next::Open { first, limit: first }));
        }
        // An append target is a history, which netting would shorten.
        let keeps_history = self.setup.mode == Mode::Append;
        let (mut entries, mut bytes) = (log.entries(first..=limit), 0);
        let (mut whole, mut reached) = (first, first);
        let end = loop {
            let Some((epoch, change)) = entries.try_next().await? else { break limit };
            if epoch > reached {
                (whole, reached) = (reached, epoch);
            }
            bytes += change.memory_bytes();
            if bytes > HELD_BYTES || keeps_history && change.weights.is_some() {
                break whole;
            }
        };
        Ok(Some(Next::Open { first, limit: end }))
    }

    /// The epoch of the first switch after this one, once that is known.
    pub(super) async fn switch_after(&mut self, epoch: Epoch) -> Result<Option<Epoch>> {
        let mut views = self.link.role.view.subscribe();
        loop {
            let view = views.borrow_and_update().clone();
            match self.change_log(&view)?.next_switch(epoch) {
                Some(Epoch::MAX) => _ = views.changed().await,
                found => return Ok(found),
            }
        }
    }

    /// `None` if there is nothing to send. The log is let go before the rows are sent, so a target
    /// that is down pins no old state.
    pub(super) async fn load(&mut self, last: Epoch, has_pop: bool) -> Result<Option<Range>> {
        let log = self.change_log(&self.link.role.committed())?;
        let (epochs, folder) = ((self.delivered, last), self.link.role.host.settings.cache_dir());
        let has_switch = log.next_switch(self.delivered).is_some_and(|epoch| epoch <= last);
        // The first rows, and those of a switch, are one state and have no history.
        if self.rolling.is_some() && self.delivered > 0 && !has_switch {
            return Range::of_each_epoch(log, epochs, &self.setup, folder).await.map(Some);
        }
        let range = Range::load(&log, epochs, &self.setup, &folder).await?;
        drop(log);
        if range.rows.is_empty() && !has_switch && !has_pop {
            return Ok(None);
        }
        self.report_rows_left(&range).await.map(|()| Some(range))
    }

    async fn report_rows_left(&mut self, range: &Range) -> Result<()> {
        let left = range.rows_left().await?;
        if left > 0 {
            self.notify(format!(
                "sink `{}` left {left} rows in its target that NoETL no longer has, since no \
                 source returns them again",
                self.name
            ))
            .await?;
        }
        Ok(())
    }

    /// The first phase of one attempt at a range. It also returns the rows sent.
    pub(super) async fn write(&mut self, range: &Range) -> Result<(Committable, u64)> {
        let (epochs, count) = (self.range_through(range.last), Arc::new(AtomicU64::new(0)));
        self.reopen(&range.rows.setup)?;
        if let Some(removed) = &range.removed {
            let refused = self.sink.refused_as(&removed.setup).await?;
            let rows = || Ok::<_, Error>(counted(refused.adjust(removed.batches())?, &count));
            let batches = rows()?;
            if self.sink.migrate(&epochs, &removed.setup, batches).await? {
                self.prepared = true;
            } else {
                // Meta leaves the number before a switch's epoch unused.
                let own = self.range_through(range.last - 1);
                let mut old = self.sink.open_as(&removed.setup)?;
                old.prepare().await?;
                let written = old.write(&own, rows()?).await?;
                old.commit(&own, vec![written], None).await?;
            }
        }
        self.prepare().await?;
        let written = self.sink.write(&epochs, counted(range.batches(), &count)).await?;
        Ok((written, count.load(Relaxed)))
    }

    /// Rows from before a switch are written as they were then.
    fn reopen(&mut self, setup: &SinkSetup) -> Result<()> {
        if self.sink.setup() != setup {
            (self.sink, self.prepared) = (self.sink.reopened_as(setup)?, false);
        }
        Ok(())
    }
}

fn counted(batches: SinkBatches, count: &Arc<AtomicU64>) -> SinkBatches {
    let count = count.clone();
    batches
        .inspect_ok(move |batch| _ = count.fetch_add(batch.weights.len() as u64, Relaxed))
        .boxed()
}
