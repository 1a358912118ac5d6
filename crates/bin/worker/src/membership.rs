//! Keeps the worker registered with meta, and its view current.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use noetl_core::{Error, ErrorKind, Result};
use noetl_proto::{HeartbeatRequest, RegisterRequest, WatchViewRequest, WorkerInfo};
use tokio::time::{MissedTickBehavior, sleep};

use crate::shared::Shared;

const HEARTBEAT: Duration = Duration::from_millis(250);
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(200);

/// A worker has nothing else to do, so it waits for a service that is down.
pub(crate) async fn until_reached<T, F>(service: &str, mut call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        match call().await {
            Err(error) if error.is_transient() => tracing::warn!(%error, "waiting for {service}"),
            outcome => return outcome,
        }
        sleep(RETRY).await;
    }
}

/// Returns the worker's new id.
pub(crate) async fn join(shared: &Shared, info: &WorkerInfo) -> Result<u64> {
    let request = || shared.client.register(RegisterRequest { worker: Some(info.clone()) });
    let joined = until_reached("meta", request).await?;
    if joined.cluster_id != shared.host.cluster_id {
        return Err(Error::failed("meta now belongs to another cluster; restart this worker"));
    }
    shared.id.send_replace(joined.worker);
    Ok(joined.worker)
}

pub(crate) async fn stay_joined(shared: Arc<Shared>, info: WorkerInfo) {
    let client = shared.client.with_patience(HEARTBEAT_PATIENCE);
    let mut ticks = tokio::time::interval(HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let worker = *shared.id.borrow();
        let heartbeat = HeartbeatRequest {
            worker,
            pinned_revision: shared.pinned_revision(),
            pools: shared.cache.stats(),
            reads: shared.state.read_stats(),
            state_memory_bytes: shared.memory.used_bytes() as u64 + shared.state.memory_bytes(),
        };
        match client.heartbeat(heartbeat).await {
            Err(error) if error.kind() == ErrorKind::NotFound && !shared.is_leaving() => {
                tracing::warn!("meta gave this worker up; joining again");
                shared.id.send_replace(0);
                shared.deployments.retain(|_| false);
                if let Err(error) = join(&shared, &info).await {
                    tracing::error!(%error, "the worker could not join");
                    return;
                }
            }
            Err(error) if !shared.is_leaving() => tracing::warn!(%error, "a heartbeat failed"),
            _ => {}
        }
    }
}

pub(crate) async fn follow_view(shared: Arc<Shared>) {
    loop {
        let follow = async {
            let mut views = shared.client.watch_view(WatchViewRequest {}).await?;
            while let Some(view) = views.next().await {
                shared.accept_view(view?);
            }
            Ok::<(), Error>(())
        };
        if let Err(error) = follow.await {
            tracing::warn!(%error, "meta's view was interrupted");
        }
        sleep(RETRY).await;
    }
}
