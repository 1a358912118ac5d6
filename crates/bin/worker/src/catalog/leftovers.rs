//! Frees what a dropped object with a connector left behind.
//!
//! A playbook's next run frees the slots that its last drop could not. An object made over SQL has
//! no next run, so the workers keep trying.

use std::{sync::Arc, time::Duration};

use noetl_catalog::connector_pipeline;
use noetl_core::{Error, Result};

use super::cleanup;
use crate::state::WorkerState;

const FIRST_TRY: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(30);

pub(crate) async fn release_leftovers(role: Arc<WorkerState>) {
    tokio::time::sleep(FIRST_TRY).await;
    loop {
        // One worker is enough.
        if role.committed().workers.first().is_some_and(|first| first.id == *role.id.borrow())
            && let Err(error) = release_all(&role).await
        {
            tracing::warn!(%error, "what a dropped object left behind is not freed yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn release_all(role: &WorkerState) -> Result<()> {
    let mut left = Vec::new();
    for pipeline in cleanup::pipelines_with_notes(role, &connector_pipeline("")).await? {
        left.extend(cleanup::release(role, &pipeline, false).await?.left_behind);
    }
    if left.is_empty() { Ok(()) } else { Err(Error::failed(left.join("; "))) }
}
