//! Waiting for barriers on behalf of callers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::try_join_all;
use noetl_core::{Error, Result};
use tokio::time::timeout;

use super::Leader;
use crate::state::State;

/// A wait ends with an error if, this long into it, the pipeline is not running.
const STUCK_LIMIT: Duration = Duration::from_secs(30);

impl Leader {
    /// Returns once a barrier injected after this call has committed, if the pipeline runs.
    pub(crate) async fn checkpoint(self: &Arc<Self>, pipeline: u64) -> Result<()> {
        let Some(handle) = self.coordinator(pipeline) else { return Ok(()) };
        self.wait_on(pipeline, handle.until_served(handle.request())).await
    }

    pub(crate) async fn flush(self: &Arc<Self>) -> Result<u64> {
        let mut changed: BTreeSet<_> = self.state().pipelines.keys().copied().collect();
        try_join_all(changed.iter().map(|pipeline| self.checkpoint(*pipeline))).await?;
        // Each round carries the changes one pipeline further downstream.
        for _ in 0..changed.len() {
            let targets = unread_logs(&self.state(), &changed);
            changed = targets.iter().map(|(follower, ..)| *follower).collect();
            for (follower, log, epoch) in targets {
                let caught_up = self.node.replica.until(|state| {
                    let record =
                        state.pipelines.get(&follower).filter(|_| state.should_run(follower));
                    let follows = record.is_some_and(|r| r.follows().any(|f| f.log_node == log));
                    let behind = state.log(log).is_some_and(|log| log.read_epoch < epoch);
                    (!follows || !behind).then_some(())
                });
                self.wait_on(follower, caught_up).await?;
            }
        }
        // With nothing running, no commit has shown that this member still leads.
        self.confirm().await?;
        Ok(self.state().revision)
    }

    async fn wait_on(
        self: &Arc<Self>,
        pipeline: u64,
        wait: impl Future<Output = ()>,
    ) -> Result<()> {
        self.during(async {
            tokio::pin!(wait);
            while timeout(STUCK_LIMIT, &mut wait).await.is_err() {
                if let Some(problem) =
                    self.coordinator(pipeline).and_then(|handle| handle.problem())
                {
                    let state = self.state();
                    let name = state.pipelines.get(&pipeline).map_or("", |p| &p.definition.name);
                    return Err(Error::failed(format!("pipeline `{name}` is stuck, {problem}")));
                }
            }
            Ok(())
        })
        .await
    }
}

/// For each log of these pipelines that another follows: the follower, the log, and its last epoch.
fn unread_logs(state: &State, upstream: &BTreeSet<u64>) -> Vec<(u64, u64, u64)> {
    let follows = state.pipelines.iter().flat_map(|(id, p)| p.follows().map(move |f| (*id, f)));
    follows
        .filter(|(_, follow)| upstream.contains(&follow.pipeline))
        .filter_map(|(id, follow)| {
            Some((id, follow.log_node, state.log(follow.log_node)?.written_epoch))
        })
        .collect()
}
