//! Keeps the worker registered with meta, and its view current.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use noetl_core::{Error, ErrorKind, Result, version::OLDEST_FEATURE_LEVEL};
use noetl_meta_client::Client;
use noetl_pb::{
    ClusterStatus, HeartbeatRequest, ListVersionsRequest, RegisterRequest, StatusRequest,
    WatchViewDeltasRequest, WorkerInfo,
};
use tokio::time::{MissedTickBehavior, sleep, timeout};

use crate::state::WorkerState;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
const META_TIMEOUT: Duration = Duration::from_secs(3);
const CONFIRM_EVERY: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Retries a call for as long as the service is down, since a worker can do nothing without it.
pub(crate) async fn until_reached<T, F>(service: &str, mut call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut last_error = None;
    loop {
        match call().await {
            Err(error) if error.is_transient() => {
                if last_error.replace(error.clone()).as_ref() != Some(&error) {
                    tracing::warn!(%error, "waiting for {service}");
                }
            }
            outcome => return outcome,
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Meta's status, once its leader is new enough to work with.
pub(crate) async fn usable_meta(client: &Client) -> Result<ClusterStatus> {
    match client.list_versions(ListVersionsRequest {}).await {
        Ok(versions) if versions.feature_level >= OLDEST_FEATURE_LEVEL => {
            client.status(StatusRequest {}).await
        }
        // Release 0.1.0 fails the call, which it does not have.
        Err(error) if error.kind() != ErrorKind::Failed => Err(error),
        _ => Err(Error::unavailable("its leader is an older NoETL: upgrade meta's members")),
    }
}

/// Returns the worker's new id.
pub(crate) async fn join(role: &WorkerState, info: &WorkerInfo) -> Result<u64> {
    let request = || role.client.register(RegisterRequest { worker: Some(info.clone()) });
    let joined = until_reached("meta", request).await?;
    if joined.cluster_id != role.host.cluster_id {
        return Err(Error::failed("meta now belongs to another cluster"));
    }
    role.id.send_replace(joined.worker);
    Ok(joined.worker)
}

/// Returns only if meta gives the worker up and refuses to take it back.
pub(crate) async fn stay_joined(role: Arc<WorkerState>, info: WorkerInfo) -> Error {
    let client = role.client.with_patience(META_TIMEOUT);
    let mut ticks = tokio::time::interval(HEARTBEAT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let worker = *role.id.borrow();
        let heartbeat = HeartbeatRequest {
            worker,
            pinned_revision: role.pinned_revision(),
            pinned_runs: role.pinned_runs(),
            health: role.monitor.report(),
            pools: role.cache.stats(),
            reads: role.state.read_stats(),
            state_memory_bytes: role.memory.used_bytes() as u64 + role.state.memory_bytes(),
        };
        match client.heartbeat(heartbeat).await {
            Err(error) if error.kind() == ErrorKind::NotFound && !role.is_leaving() => {
                tracing::warn!("meta gave this worker up; joining again");
                role.id.send_replace(0);
                role.deployments.retain(|_| false);
                if let Err(error) = join(&role, &info).await {
                    return error.context("the worker could not join again");
                }
            }
            Err(error) if !role.is_leaving() => tracing::warn!(%error, "a heartbeat failed"),
            _ => {}
        }
    }
}

pub(crate) async fn follow_view(role: Arc<WorkerState>) {
    tokio::join!(receive_views(&role), confirm_view(&role));
}

/// Keeps asking meta whether the view is current. A silent stream of views could mean an idle
/// cluster, a broken connection or a leader that has lost its quorum.
async fn confirm_view(role: &WorkerState) {
    loop {
        let is_current = role.committed().partial && role.currency.may_rest()
            || matches!(timeout(META_TIMEOUT, role.latest()).await, Ok(Ok(_)));
        match (role.currency.set_cut_off(!is_current), is_current) {
            (true, false) => tracing::warn!("cut off from meta; queries here may show old rows"),
            (true, true) => tracing::info!("in touch with meta again; queries here are current"),
            (false, _) => {}
        }
        sleep(if is_current { CONFIRM_EVERY } else { RETRY_PAUSE }).await;
    }
}

async fn receive_views(role: &WorkerState) {
    loop {
        let follow = async {
            let request = WatchViewDeltasRequest { worker: role.name.clone() };
            let mut views = role.client.watch_view_deltas(request).await?;
            while let Some(view) = views.next().await {
                role.accept_view(view?)?;
            }
            Ok::<(), Error>(())
        };
        if let Err(error) = follow.await {
            tracing::warn!(%error, "meta's view was interrupted");
        }
        sleep(RETRY_PAUSE).await;
    }
}
