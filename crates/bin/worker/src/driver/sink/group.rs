//! Sinks that commit together. A sink that shares no transaction is a group of one.
//!
//! Where the pipeline captures several tables, a sink that fails holds up its group, so that the target
//! never has part of a source's transaction. Otherwise the others go on, and it joins them again once
//! it has caught up.

use arrow::array::RecordBatch;
use noetl_connect::Sink;
use noetl_core::{Epoch, Error, ErrorKind, Result};
use noetl_pb::{Delivery, DriveRequest, Node};
use noetl_serve::Committed;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{SinkRunner, range::Range};
use crate::driver::Link;

pub(in crate::driver) struct Group {
    link: Link,
    runners: Vec<SinkRunner>,
    /// The rows of a lone sink's range, kept between its attempts.
    loaded: Option<(usize, Range)>,
}

/// An error, with the place of the sink that it is about.
type Failure = (usize, Error);

impl Group {
    /// The runners are not empty.
    pub(super) fn new(runners: Vec<SinkRunner>) -> Self {
        Self { link: runners[0].link.clone(), runners, loaded: None }
    }

    pub(in crate::driver) fn name(&self) -> &str {
        &self.runners[0].name
    }

    pub(in crate::driver) fn pops(&self) -> bool {
        self.runners[0].pops
    }

    pub(in crate::driver) fn committed_epoch(&self, view: &Committed) -> Epoch {
        self.runners[0].committed_epoch(view)
    }

    /// The nodes that parse captured changes in the pipeline.
    fn captured<'a>(&self, view: &'a Committed) -> impl Iterator<Item = &'a Node> + use<'a> {
        let id = self.runners[0].pipeline;
        let steps =
            view.pipelines.iter().filter(move |own| own.id == id).flat_map(|own| &own.steps);
        steps.flat_map(|step| &step.nodes).filter(|node| node.as_captured().is_some())
    }

    /// Whether the captured tables show no one state of their database yet: during their first copy,
    /// or while those that an edit has kept catch up with those that it has copied.
    fn awaits_capture(&self, view: &Committed) -> bool {
        let id = self.runners[0].pipeline;
        let mut pipelines = view.pipelines.iter().filter(|own| own.id == id);
        pipelines.any(|own| noetl_catalog::is_copying(own, view.catalog.objects()))
            || view.is_catching_up(id)
    }

    /// Keeps up with the pipeline, and ends only by failing.
    pub(in crate::driver) async fn run(mut self, through: watch::Sender<Epoch>) -> Result<()> {
        if self.runners[0].feed.snapshot.is_some() {
            return self.runners.swap_remove(0).rewrite_as_needed(through).await;
        }
        let mut views = self.link.role.view.subscribe();
        loop {
            let view = views.borrow_and_update().clone();
            let (epoch, is_settled) =
                (self.committed_epoch(&view), self.runners[0].is_settled(&view));
            let awaits_capture = self.awaits_capture(&view);
            // A sink that rolls shares no transaction.
            let held = if awaits_capture { None } else { self.runners[0].held_until(&view) };
            drop(view);
            let last = if awaits_capture || held.is_some() { 0 } else { epoch };
            let due = self.deliver_due(last).await?.into_iter().chain(held).min();
            if is_settled && due.is_none() && !awaits_capture {
                through.send_replace(epoch);
            }
            tokio::select! {
                _ = views.changed() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    pub(in crate::driver) async fn deliver_through(&mut self, last: Epoch) -> Result<()> {
        while let Some(due) = self.deliver_due(last).await? {
            sleep_until(due).await;
        }
        Ok(())
    }

    /// For a sink that pops: delivers a pass's last epoch with its `pop`, and leaves recording that
    /// to the caller.
    pub(in crate::driver) async fn deliver_last(
        &mut self,
        settled: Epoch,
        pop: Option<RecordBatch>,
    ) -> Result<Option<Delivery>> {
        if self.runners[0].next_range(settled, false).await?.is_none() && pop.is_none() {
            return self.deliver_through(0).await.map(|()| None);
        }
        loop {
            self.runners[0].resume().await?;
            match self.send(&[0], settled, pop.as_ref()).await? {
                Ok(mut delivered) => return Ok(delivered.pop()),
                Err((_, error)) => sleep_until(self.runners[0].failed(error).await?).await,
            }
        }
    }

    /// Delivers for the sinks that are not pausing after a failure. Returns when the first of those
    /// is to be tried again.
    async fn deliver_due(&mut self, last: Epoch) -> Result<Option<Instant>> {
        let view = self.link.role.committed();
        let is_atomic = self.captured(&view).count() > 1;
        let is_captured =
            self.captured(&view).filter_map(Node::as_captured).any(|own| own.has_own_copy);
        drop(view);
        loop {
            let now = Instant::now();
            let pause = |runner: &SinkRunner| runner.paused_until().filter(|until| *until > now);
            let due = self.runners.iter().filter_map(pause).min();
            let ready =
                (0..self.runners.len()).filter(|index| pause(&self.runners[*index]).is_none());
            let ready: Vec<_> = ready.filter(|_| !is_atomic || due.is_none()).collect();
            match Box::pin(self.round(&ready, last, is_captured)).await? {
                Ok(true) => {}
                Ok(false) => return Ok(due),
                Err((index, error)) => _ = self.runners[index].failed(error).await?,
            }
        }
    }

    /// Delivers one range for those of these sinks that have it, and says whether any had.
    async fn round(
        &mut self,
        ready: &[usize],
        last: Epoch,
        is_captured: bool,
    ) -> Result<Result<bool, Failure>> {
        let mut nexts = Vec::new();
        for &index in ready {
            let runner = &mut self.runners[index];
            runner.resume().await?;
            if !runner.prepared
                && !runner.has_unread_switch()
                && let Err(error) = runner.prepare().await
            {
                return Ok(Err((index, error)));
            }
            nexts.extend(runner.next_range(last, is_captured).await?.map(|next| (index, next)));
        }
        let Some(end) = nexts.iter().map(|(_, next)| next.limit()).min() else {
            for &index in ready {
                if let Err(error) = self.runners[index].retry_set_aside().await {
                    return Ok(Err((index, error)));
                }
                self.runners[index].succeeded();
            }
            return Ok(Ok(false));
        };
        nexts.retain(|(_, next)| next.can_end_at(end));
        let unrecorded = nexts.iter().filter(|(_, next)| next.must_be_recorded(end));
        self.record_range(&unrecorded.map(|(index, _)| *index).collect::<Vec<_>>(), end).await?;
        let members: Vec<_> = nexts.into_iter().map(|(index, _)| index).collect();
        match self.send(&members, end, None).await? {
            Ok(delivered) => self
                .link
                .send(DriveRequest { delivered, ..DriveRequest::default() })
                .await
                .map(|_| Ok(true)),
            // The edit behind a switch may have been made to get rid of the very rows that were refused.
            Err((index, error)) => match self.runners[index].switch_after(end).await? {
                Some(switch) if !error.is_transient() => {
                    self.record_range(&members, switch).await.map(|()| Ok(true))
                }
                _ => Ok(Err((index, error))),
            },
        }
    }

    async fn record_range(&mut self, members: &[usize], epoch: Epoch) -> Result<()> {
        let range =
            |index: &usize| Delivery { node: self.runners[*index].feed.node, epoch, rows: 0 };
        let ranges: Vec<_> = members.iter().map(range).collect();
        if !ranges.is_empty() {
            let revision =
                self.link.send(DriveRequest { ranges, ..DriveRequest::default() }).await?;
            self.link.role.reach_own(revision).await?;
        }
        Ok(())
    }

    /// One attempt at a range, and at once another if a sink asks for that.
    async fn send(
        &mut self,
        members: &[usize],
        end: Epoch,
        pop: Option<&RecordBatch>,
    ) -> Result<Result<Vec<Delivery>, Failure>> {
        loop {
            let (index, error) = match self.write_and_commit(members, end, pop).await {
                Ok(delivered) => return Ok(Ok(delivered)),
                Err((_, error)) if error.kind() == ErrorKind::Conflict => return Err(error),
                Err(failure) => failure,
            };
            for index in members {
                _ = self.runners[*index].sink.abort(Vec::new()).await;
            }
            if !self.runners[index].sink.wants_another_try().await {
                return Ok(Err((index, error)));
            }
        }
    }

    async fn write_and_commit(
        &mut self,
        members: &[usize],
        end: Epoch,
        pop: Option<&RecordBatch>,
    ) -> Result<Vec<Delivery>, Failure> {
        let (mut written, mut delivered) = (Vec::new(), Vec::new());
        for &index in members {
            let (runner, mut rows) = (&mut self.runners[index], 0);
            // A range of one epoch is not recorded, so after a failure it must not grow.
            runner.may_merge = false;
            let range = match self
                .loaded
                .take()
                .filter(|(own, range)| (*own, range.last) == (index, end))
            {
                Some((_, range)) => Some(range),
                None => runner.load(end, pop.is_some()).await.map_err(|error| (index, error))?,
            };
            if let Some(range) = range {
                let outcome = runner.write(&range).await;
                self.loaded = (members.len() == 1 && !range.holds_log()).then_some((index, range));
                let committable;
                (committable, rows) = outcome.map_err(|error| (index, error))?;
                written.push((index, committable));
            }
            delivered.push(Delivery { node: runner.feed.node, epoch: end, rows });
        }
        for (index, committable) in written {
            let runner = &mut self.runners[index];
            let epochs = runner.range_through(end);
            runner
                .sink
                .commit(&epochs, vec![committable], pop)
                .await
                .map_err(|error| (index, error))?;
        }
        self.loaded = None;
        for &index in members {
            let runner = &mut self.runners[index];
            (runner.delivered, runner.may_merge) = (end, true);
            runner.succeeded();
            if let Some(rolling) = &mut runner.rolling {
                rolling.note_delivery(runner.sink.bytes_written());
            }
        }
        Ok(delivered)
    }
}
