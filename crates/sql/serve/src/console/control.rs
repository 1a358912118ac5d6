//! The console's buttons. Each does what the command of its name does.

use noetl_core::Result;
use noetl_meta_client::Client;
use noetl_pb::{ExecutionRequest, RefreshRequest, RetryRequest};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Action {
    Pause { execution: u64 },
    Resume { execution: u64 },
    Refresh { pipeline: String, step: String },
    Retry { pipeline: String, step: String },
}

pub(super) async fn perform(meta: &Client, action: Action) -> Result<()> {
    match action {
        Action::Pause { execution: id } => meta.pause(ExecutionRequest { id }).await.map(drop),
        Action::Resume { execution: id } => meta.resume(ExecutionRequest { id }).await.map(drop),
        Action::Refresh { pipeline: playbook, step } => {
            meta.refresh(RefreshRequest { playbook, step }).await.map(drop)
        }
        Action::Retry { pipeline, step } => {
            meta.request_retry(RetryRequest { pipeline, step }).await.map(drop)
        }
    }
}
