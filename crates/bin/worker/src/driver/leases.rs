//! Runs a driver for each lease that this worker holds, and starts it again after a transient error.

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_core::{Error, ErrorKind, Result};
use noetl_pb::{
    DriveRequest, DriverLease, Execution, ExecutionRequest, ExecutionStatus, Failure,
    drive_request::End,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Driver, Link};
use crate::{catalog::preparation::free_sources, deployment::failure, state::WorkerState};

const RESTART: Duration = Duration::from_millis(200);

/// Starts and stops drivers as leases come and go.
pub(crate) async fn supervise(role: Arc<WorkerState>) {
    let mut drivers: HashMap<(u64, u64), AbortOnDropHandle<()>> = HashMap::new();
    let (mut executions, mut ids) = (role.executions.subscribe(), role.id.subscribe());
    loop {
        let worker = *ids.borrow_and_update();
        let is_ours = |execution: &&Execution| worker != 0 && execution.driver_worker == worker;
        let leases: Vec<_> = (executions.borrow_and_update().iter().filter(is_ours))
            .map(|execution| (execution.id, execution.driver_lease))
            .collect();
        for ((execution, _), driver) in drivers.extract_if(|lease, _| !leases.contains(lease)) {
            if !driver.is_finished() {
                tokio::spawn(clean_up_if_stopped(role.clone(), execution));
            }
        }
        for (execution, lease) in leases {
            let start = || tokio::spawn(drive(role.clone(), DriverLease { execution, lease }));
            drivers.entry((execution, lease)).or_insert_with(|| AbortOnDropHandle::new(start()));
        }
        tokio::select! {
            _ = executions.changed() => {}
            _ = ids.changed() => {}
        }
    }
}

/// For an execution that meta ended: it was cancelled, or its pipeline failed.
async fn clean_up_if_stopped(role: Arc<WorkerState>, id: u64) {
    let Ok(ended) = role.client.get(ExecutionRequest { id }).await else { return };
    if !matches!(ended.status(), ExecutionStatus::Cancelled | ExecutionStatus::Failed) {
        return;
    }
    if let Err(error) = role.results.end_execution(id).await {
        tracing::warn!(%error, execution = id, "an execution's results were left behind");
    }
    if let Err(error) = free_sources(&role, &ended.playbook).await {
        tracing::warn!(%error, execution = id, "a source of a withdrawn change was left behind");
    }
}

async fn drive(role: Arc<WorkerState>, lease: DriverLease) {
    let link = Link { role, lease };
    let mut last_error = None;
    while let Err(error) = Box::pin(attempt(&link)).await {
        // A connector's transient errors have been retried already, so these are the cluster's.
        let is_transient = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict);
        if !is_transient && fail(&link, &error).await.is_ok() {
            return;
        }
        // An outage gives the same error five times a second.
        if last_error.as_ref() != Some(&error) {
            tracing::info!(%error, execution = lease.execution, "a driver starts again");
        }
        last_error = Some(error);
        tokio::time::sleep(RESTART).await;
    }
}

async fn fail(link: &Link, error: &Error) -> Result<()> {
    // A driver that has been replaced must leave the results to its successor.
    link.confirm().await?;
    _ = link.role.results.end_execution(link.lease.execution).await;
    if Execution::is_for_connector(link.lease.execution) {
        tracing::warn!(%error, "a connector has stopped, and will be tried again");
    }
    let invalid = error.kind() == ErrorKind::Invalid && error.step().is_none();
    let end = Some(End::Failed(Failure { invalid, ..failure(error) }));
    link.send(DriveRequest { end, ..DriveRequest::default() }).await.map(drop)
}

async fn attempt(link: &Link) -> Result<()> {
    let Link { role, lease } = link;
    let execution = role.client.get(ExecutionRequest { id: lease.execution }).await?;
    if execution.status().is_final() {
        return Ok(());
    }
    if execution.driver_lease != lease.lease {
        return Err(Error::conflict("the execution has a new driver"));
    }
    if Execution::is_for_connector(execution.id) {
        let span = tracing::info_span!("drive", object = execution.playbook);
        return super::connector::drive(link, &execution).instrument(span).await;
    }
    let span =
        tracing::info_span!("drive", execution = execution.id, playbook = execution.playbook);
    noetl_net::set_parent(&span, &execution.traceparent);
    let driver = Driver::new(link.clone(), execution)?;
    driver.run_to_end().instrument(span).await
}
