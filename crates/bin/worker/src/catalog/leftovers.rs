//! Frees what a dropped object with a connector left behind.
//!
//! A playbook's next run frees the slots that its last drop could not. An object made over SQL has
//! no next run, so the workers keep trying.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use noetl_catalog::connector_pipeline;
use noetl_core::Result;
use noetl_proto::LookupRequest;

use super::dropped_sources;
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
            tracing::warn!(%error, "a dropped source is not freed yet");
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn release_all(role: &WorkerState) -> Result<()> {
    let key = format!("{}{}", dropped_sources::NOTES, connector_pipeline(""));
    let lookup = LookupRequest { key, prefix: true, after: String::new() };
    let notes = role.client.lookup(lookup).await?.records;
    let names = notes.iter().filter_map(|note| note.key.strip_prefix(dropped_sources::NOTES));
    let pipelines: BTreeSet<_> = names.filter_map(|name| Some(name.rsplit_once('/')?.0)).collect();
    let mut outcome = Ok(());
    for pipeline in pipelines {
        outcome = outcome.and(dropped_sources::release(role, pipeline).await);
    }
    outcome
}
