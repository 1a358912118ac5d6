//! The deployments that run here, one for each pipeline. Taking one out stops it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_core::{Error, Result};
use noetl_serve::Committed;
use tokio::sync::watch;

use super::Deployment;

/// How long a deployment that meta has committed may take to start here.
const START: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Deployments(watch::Sender<HashMap<u64, Arc<Deployment>>>);

fn superseded() -> Error {
    Error::unavailable("that generation of the pipeline does not run on this worker")
}

impl Deployments {
    /// `view` is asked under the lock, so that no view passes unseen between starting and joining.
    pub(super) fn insert(
        &self,
        new: Deployment,
        view: impl FnOnce() -> Arc<Committed>,
    ) -> Result<()> {
        let mut replaced = None;
        let inserted = self.0.send_if_modified(|running| {
            let view = view();
            let is_repeat =
                running.get(&new.pipeline).is_some_and(|old| old.generation >= new.generation);
            let is_current = !is_repeat && new.catch_up(&view);
            if is_current {
                replaced = running.insert(new.pipeline, Arc::new(new));
                replaced.iter().for_each(|old| _ = old.catch_up(&view));
            }
            is_current
        });
        replaced.inspect(stop);
        if inserted { Ok(()) } else { Err(superseded()) }
    }

    pub(crate) fn get(&self, pipeline: u64, generation: u64) -> Result<Arc<Deployment>> {
        let running = self.0.borrow().get(&pipeline).cloned();
        running.filter(|deployment| deployment.generation == generation).ok_or_else(superseded)
    }

    /// Waits for a generation that is about to start.
    pub(crate) async fn started(&self, pipeline: u64, generation: u64) -> Result<Arc<Deployment>> {
        let mut changes = self.0.subscribe();
        let reached = changes
            .wait_for(|running| running.get(&pipeline).is_some_and(|d| d.generation >= generation));
        _ = tokio::time::timeout(START, reached).await;
        self.get(pipeline, generation)
    }

    pub(crate) fn catch_up(&self, view: &Committed) {
        self.retain(|deployment| deployment.catch_up(view));
    }

    pub(crate) fn retain(&self, keep: impl Fn(&Deployment) -> bool) {
        let mut removed = Vec::new();
        self.0.send_if_modified(|running| {
            removed
                .extend(running.extract_if(|_, deployment| !keep(deployment)).map(|(_, old)| old));
            !removed.is_empty()
        });
        removed.iter().for_each(stop);
    }
}

/// Ends a barrier that is in flight, which would otherwise keep the deployment alive.
fn stop(deployment: &Arc<Deployment>) {
    deployment.failure_signal().raise(Error::unavailable("the pipeline was deployed again"));
}
