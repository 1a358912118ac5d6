//! Takes a sink through its change log, a range of epochs at a time.
//!
//! A range that may have reached the target must be sent again just as it was. So one of several
//! epochs is first recorded in meta, and a runner that finds none begins with a single epoch.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt};
use noetl_connect::{Mode, Sink, SinkBatches, SinkSetup};
use noetl_core::{Epoch, Error, Result};
use noetl_proto::{Delivery, DriveRequest, Switch};
use noetl_serve::Committed;

use super::{
    SinkRunner, Work,
    range::{Range, earlier_setup},
};
use crate::{changelog::ChangeLog, driver::net_changes::HELD_BYTES};

impl SinkRunner {
    pub(in crate::driver) async fn deliver_through(&mut self, last: Epoch) -> Result<()> {
        while let Some(mut end) = self.next_range(last).await? {
            let rows = loop {
                if let Some(rows) = self.deliver(end, None).await? {
                    break rows;
                }
                end = self.extend_through_switch(end).await?;
            };
            self.record(end, rows).await?;
            self.may_merge = true;
        }
        self.retry_set_aside().await
    }

    /// Delivers a pass's last epoch with its `pop`, and leaves recording that to the caller.
    pub(in crate::driver) async fn deliver_last(
        &mut self,
        settled: Epoch,
        pop: Option<RecordBatch>,
    ) -> Result<Option<Delivery>> {
        if self.next_range(settled).await?.is_none() && pop.is_none() {
            return self.attempt(Work::Prepare).await.map(|_| None);
        }
        let rows = self.deliver(settled, pop.as_ref()).await?.unwrap_or_default();
        self.delivered = settled;
        Ok(Some(Delivery { node: self.feed.node, epoch: settled, rows }))
    }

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

    /// The last epoch of the next range, if there are changes to deliver through `last`.
    async fn next_range(&mut self, last: Epoch) -> Result<Option<Epoch>> {
        let view = self.link.role.committed();
        let progress = self.log(&view);
        if progress.written_epoch.min(last) <= self.delivered {
            return Ok(None);
        }
        if progress.range_end > self.delivered {
            return Ok(Some(progress.range_end));
        }
        let log = self.change_log(&view)?;
        let first = log.next_epoch(self.delivered).await?.filter(|first| *first <= last);
        let Some(first) = first else { return Ok(None) };
        let before_switch = log.next_switch(self.delivered).map_or(last, |epoch| epoch - 1);
        let limit = last.min(before_switch).min(progress.written_epoch);
        if !self.may_merge || limit <= first {
            return Ok(Some(first));
        }
        // An append target is a history, which netting would shorten.
        let keeps_history = self.setup.mode == Mode::Append;
        let (mut entries, mut bytes) = (log.entries(first..=limit), 0);
        let (mut whole, mut reached) = (first, first);
        let end = loop {
            let Some((epoch, change)) = entries.try_next().await? else { break reached };
            if epoch > reached {
                (whole, reached) = (reached, epoch);
            }
            bytes += change.memory_bytes();
            if bytes > HELD_BYTES || keeps_history && change.weights.is_some() {
                break whole;
            }
        };
        if end > first {
            self.begin_range(end).await?;
        }
        Ok(Some(end))
    }

    async fn begin_range(&mut self, epoch: Epoch) -> Result<()> {
        let ranges = vec![Delivery { node: self.feed.node, epoch, rows: 0 }];
        self.link.send(DriveRequest { ranges, ..DriveRequest::default() }).await.map(drop)
    }

    /// The edit behind a switch may have been made to get rid of the very rows that were refused.
    async fn extend_through_switch(&mut self, end: Epoch) -> Result<Epoch> {
        let mut views = self.link.role.view.subscribe();
        loop {
            let view = views.borrow_and_update().clone();
            match self.change_log(&view)?.next_switch(end).unwrap_or(end) {
                Epoch::MAX => _ = views.changed().await,
                end => return self.begin_range(end).await.map(|()| end),
            }
        }
    }

    /// Returns the rows sent, or `None` if the target refuses them and a switch follows.
    async fn deliver(&mut self, last: Epoch, pop: Option<&RecordBatch>) -> Result<Option<u64>> {
        // The log is let go before the rows are sent, so a target that is down pins no old state.
        let log = self.change_log(&self.link.role.committed())?;
        let (epochs, folder) = ((self.delivered, last), self.link.role.host.settings.cache_dir());
        let range = Range::load(&log, epochs, &self.setup, &folder).await?;
        let has_switch = log.next_switch(self.delivered).is_some_and(|epoch| epoch <= last);
        let switch_follows = log.next_switch(last).is_some();
        drop(log);
        if range.rows.is_empty() && !has_switch && pop.is_none() {
            return Ok(Some(0));
        }
        self.report_rows_left(&range).await?;
        let work = Work::Changes(&range, pop);
        if switch_follows {
            match Box::pin(self.try_once(&work)).await {
                Err(error) if error.is_transient() => {}
                outcome => return Ok(outcome.ok()),
            }
        }
        self.attempt(work).await.map(Some)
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

    /// One attempt at a range. Returns the rows sent.
    pub(super) async fn send(&mut self, range: &Range, pop: Option<&RecordBatch>) -> Result<u64> {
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
        let written = self.sink.write(&epochs, counted(range.rows.batches(), &count)).await?;
        self.sink.commit(&epochs, vec![written], pop).await?;
        Ok(count.load(Relaxed))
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
