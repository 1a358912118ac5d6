//! The middle of an execution. A *pass* starts some reads, and ends when the pipeline has settled
//! and every sink has delivered that epoch. A drain then starts the next one.
//!
//! An execution that follows and has no drain needs no passes: its sources go at their own pace.

use std::sync::Arc;

use noetl_core::{Epoch, Error, Result};
use noetl_pb::{DriveRequest, FlushRequest};
use noetl_playbook::Step;
use noetl_serve::Committed;
use tokio::{sync::watch, task::JoinSet};
use tracing::Instrument;

use super::{Driver, polls::Polls, sink::Group};

/// The sinks of one execution.
struct Sinks {
    /// Those that deliver at their own pace, each saying which epoch it has got through.
    tasks: JoinSet<Result<()>>,
    through: Vec<watch::Receiver<Epoch>>,
    /// Those with a `pop`, which must hold a pass's last batch back.
    popping: Vec<Group>,
}

impl Driver {
    pub(super) async fn run_passes(&mut self) -> Result<()> {
        let Sinks { mut tasks, mut through, mut popping } = self.start_sinks()?;
        let is_endless = self.run.follow && self.has_endless_input();
        let passes = async {
            let mut polls = Polls::of(self);
            if !self.has_passes() {
                loop {
                    self.save(self.next_poll(&mut polls, &mut popping).await?).await?;
                }
            }
            loop {
                let settled = self.finish_pass(&mut through, &mut popping, &mut polls).await?;
                let mut request = self.end_drain_pass(settled, &mut popping).await?;
                if request.start_reads.is_empty() {
                    if !is_endless {
                        return self.finish(request).await;
                    }
                    self.save(request).await?;
                    request = self.next_poll(&mut polls, &mut popping).await?;
                }
                self.save(request).await?;
            }
        };
        tokio::select! {
            outcome = passes => outcome,
            Some(stopped) = tasks.join_next() => stopped?,
        }
    }

    pub(super) fn has_passes(&self) -> bool {
        let drains = self.playbook.steps.iter().filter_map(Step::source).any(|source| source.drain);
        drains || !(self.run.follow && self.has_endless_input())
    }

    fn start_sinks(&self) -> Result<Sinks> {
        let mut sinks = Sinks { tasks: JoinSet::new(), through: Vec::new(), popping: Vec::new() };
        for runner in Group::all_of(self)? {
            if runner.pops() {
                sinks.popping.push(runner);
            } else {
                let (sender, receiver) = watch::channel(0);
                sinks.through.push(receiver);
                sinks.tasks.spawn(runner.run(sender).in_current_span());
            }
        }
        Ok(sinks)
    }

    /// The first view in which the current reads have reached every step, with that epoch.
    pub(super) async fn settled(&self) -> Result<(Arc<Committed>, Epoch)> {
        let view = self.link.role.until(|view| self.settled_epoch(view) != Ok(0)).await;
        self.settled_epoch(&view).map(|epoch| (view, epoch))
    }

    /// 0 while a pass is under way.
    fn settled_epoch(&self, view: &Committed) -> Result<Epoch> {
        let progress = self.pipeline(view).and_then(|pipeline| view.progress.get(&pipeline.id));
        Ok(progress.ok_or_else(|| Error::not_found("the pipeline has been dropped"))?.settled_epoch)
    }

    /// Returns the settled epoch once all but the popping sinks' last batches are delivered.
    async fn finish_pass(
        &self,
        through: &mut [watch::Receiver<Epoch>],
        popping: &mut [Group],
        polls: &mut Polls,
    ) -> Result<Epoch> {
        let mut views = self.link.role.view.subscribe();
        let settled = loop {
            let view = views.borrow_and_update().clone();
            let settled = self.settled_epoch(&view)?;
            let committed = popping.first().map_or(0, |sink| sink.committed_epoch(&view));
            drop(view);
            for sink in &mut *popping {
                sink.deliver_through(if settled == 0 { committed } else { settled - 1 }).await?;
            }
            if settled != 0 {
                break settled;
            }
            polls.observe(self).await?;
            tokio::select! {
                request = polls.next(self, true) => self.save(request?).await?,
                _ = views.changed() => {}
            }
        };
        for sink in through {
            if sink.wait_for(|epoch| *epoch >= settled).await.is_err() {
                // It has failed, and its task is about to say why.
                std::future::pending::<()>().await;
            }
        }
        Ok(settled)
    }

    async fn finish(&mut self, request: DriveRequest) -> Result<()> {
        if self
            .playbook
            .steps
            .iter()
            .filter_map(Step::source)
            .any(|source| source.tool.capabilities().endless)
        {
            // A source acknowledges a checkpoint at the next barrier.
            self.link.role.client.flush(FlushRequest {}).await?;
        }
        self.state.pipeline_done = true;
        self.save(request).await
    }

    pub(super) fn has_endless_input(&self) -> bool {
        self.playbook.steps.iter().any(|step| match step.source() {
            _ if step.external_upstream().next().is_some() => true,
            Some(source) => source.tool.capabilities().endless || source.poll.is_some(),
            None => step.upstream().is_empty(),
        })
    }

    /// Waits until a source is due, which may be never.
    async fn next_poll(&self, polls: &mut Polls, popping: &mut [Group]) -> Result<DriveRequest> {
        let mut views = self.link.role.view.subscribe();
        loop {
            for sink in &mut *popping {
                sink.deliver_through(sink.committed_epoch(&self.link.role.committed())).await?;
            }
            polls.observe(self).await?;
            tokio::select! {
                request = polls.next(self, false) => return request,
                _ = views.changed() => {}
            }
        }
    }

    /// The nodes that read again with these sources: their own, and each `for_each` under a drain.
    pub(super) fn reads_for(&self, sources: &[String]) -> Result<Vec<u64>> {
        let is_drained_again = |above: &&Step| {
            sources.contains(&above.name) && above.source().is_some_and(|s| s.drain)
        };
        self.read_nodes(|step| {
            sources.contains(&step.name)
                || self.playbook.sources_of(&step.name).iter().any(is_drained_again)
        })
    }
}
