//! Sees a preparation through: stores it, waits until it is filled, and switches to it or withdraws.

use std::sync::Arc;

use noetl_catalog::Edit;
use noetl_core::{Error, Result};
use noetl_pb::{DriverLease, Pipeline, Preparation};
use noetl_pipeline::prepare::Planner;
use noetl_serve::Committed;

use super::{cleanup, reserve_block, store};
use crate::state::WorkerState;

/// A preparation that has been stored.
#[derive(Clone, Copy)]
pub(crate) struct Pending {
    pub(crate) pipeline: u64,
    pub(crate) id: u64,
    pub(crate) driver: Option<DriverLease>,
}

impl Pending {
    /// Stores the preparation that `plan` makes, with its id as the block for any other new nodes.
    pub(crate) async fn begin<T>(
        self,
        role: &WorkerState,
        plan: impl Fn(&mut Edit<'_>) -> Result<(Preparation, T)>,
    ) -> Result<T> {
        let execution = self.driver.map_or(0, |lease| lease.execution);
        let worker = if execution == 0 { *role.id.borrow() } else { 0 };
        let change = |edit: &mut Edit<'_>| {
            let (preparation, outcome) = plan(edit)?;
            let preparation = Preparation { id: self.id, execution, worker, ..preparation };
            edit.prepare(self.pipeline, preparation).map(|()| outcome)
        };
        Ok(store(role, self.id, self.driver, change).await?.0)
    }

    /// The live pipeline and the preparation, unless that has failed or is gone.
    pub(crate) fn find(self, view: &Committed) -> Result<(&Pipeline, &Preparation)> {
        let live = view.pipelines.iter().find(|pipeline| pipeline.id == self.pipeline);
        let own = live.and_then(|live| live.preparation.as_ref()).filter(|own| own.id == self.id);
        let gone = || Error::failed("another change to the pipeline took the place of this one");
        let (live, own) = live.zip(own).ok_or_else(gone)?;
        let stopped = view.progress.get(&live.id).and_then(|progress| progress.failure.as_ref());
        let (error, step) = match (&own.failure, stopped) {
            (Some(own), _) => (Error::failed(&own.message).with_sqlstate(&own.sqlstate), &own.step),
            (None, Some(stopped)) => (Error::failed(&stopped.message), &stopped.step),
            (None, None) => return Ok((live, own)),
        };
        Err(if step.is_empty() { error } else { error.in_step(step) })
    }

    /// The first view in which the candidates have all their rows.
    pub(crate) async fn until_filled(self, role: &WorkerState) -> Result<Arc<Committed>> {
        let is_filled =
            |view: &Committed| view.progress.get(&self.pipeline).is_some_and(|p| p.prepared);
        let view = role.until(|view| self.find(view).is_err() || is_filled(view)).await;
        self.find(&view)?;
        Ok(view)
    }

    /// Switches to the version that was filled in this view. False if it must be waited for again:
    /// the plan has changed since, or a new tap needs a candidate.
    pub(crate) async fn try_switch(self, role: &WorkerState, view: &Committed) -> Result<bool> {
        let ((live, stored), block) = (self.find(view)?, reserve_block(role).await?);
        let progress = view.progress.get(&live.id).cloned().unwrap_or_default();
        let mut planner = Planner::new(live, &progress, stored.clone(), block);
        planner.add_taps(&view.pipelines)?;
        let wanted = planner.preparation;
        let change = |edit: &mut Edit<'_>| match edit.pipeline(live.id)?.revision == live.revision {
            false => Ok(false),
            true if wanted == *stored => edit.switch(live.id).map(|()| true),
            true => edit.prepare(live.id, wanted.clone()).map(|()| false),
        };
        Ok(store(role, block, self.driver, change).await?.0)
    }

    pub(crate) async fn switch_once_filled(self, role: &WorkerState) -> Result<()> {
        while !self.try_switch(role, &*self.until_filled(role).await?).await? {}
        Ok(())
    }

    /// Withdraws it, if it is still there, and frees what servers keep for its sources.
    pub(crate) async fn withdraw(self, role: &WorkerState) -> Result<()> {
        let change = |edit: &mut Edit<'_>| {
            let Ok(live) = edit.pipeline(self.pipeline) else { return Ok(None) };
            let name = live.name.clone();
            if live.preparation.as_ref().is_some_and(|own| own.id == self.id) {
                edit.withdraw(self.pipeline, None);
            }
            Ok(Some(name))
        };
        match store(role, self.id, None, change).await?.0 {
            Some(name) => free_sources(role, &name).await,
            None => Ok(()),
        }
    }

    /// Runs a request's work on the preparation, and then withdraws whatever is left of that, also
    /// if the request is cancelled.
    pub(crate) async fn scope<T>(
        self,
        role: &Arc<WorkerState>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (done, ended) = tokio::sync::oneshot::channel::<()>();
        let role = role.clone();
        let withdrawn = tokio::spawn(async move {
            _ = ended.await;
            loop {
                match self.withdraw(&role).await {
                    Err(error) if self.find(&role.committed()).is_ok() => {
                        tracing::warn!(%error, "a change could not be withdrawn yet");
                        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                    }
                    outcome => return outcome,
                }
            }
        });
        let outcome = work.await;
        drop(done);
        let withdrawn = withdrawn.await?;
        outcome.and_then(|outcome| withdrawn.map(|()| outcome))
    }
}

/// Frees what servers keep for the sources that have left a pipeline.
pub(crate) async fn free_sources(role: &WorkerState, pipeline: &str) -> Result<()> {
    let left = cleanup::release(role, pipeline, false).await?.left_behind;
    if left.is_empty() { Ok(()) } else { Err(Error::failed(left.join("; "))) }
}
