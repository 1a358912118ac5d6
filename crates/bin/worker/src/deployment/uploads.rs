//! Decides whether a checkpoint's run may be inline, that is, stored in meta's commit.
//!
//! A new object costs far more than a commit, and SQL writers wait for both. So in a burst of small
//! commits only a few go to the object store. Those also check that the store is still this
//! cluster's, which is why a burst starts with one.

use std::time::{Duration, Instant};

use noetl_core::{Epoch, Result};
use noetl_pb::{Pipeline, Run, node::Op};
use noetl_state::PipelineState;
use parking_lot::Mutex;

/// How long after an upload runs may be inline.
const INLINE_TIME: Duration = Duration::from_millis(100);

pub(super) struct Uploads {
    has_writers: bool,
    last_upload: Mutex<Option<Instant>>,
}

impl Uploads {
    pub(super) fn new(pipeline: &Pipeline) -> Self {
        let has_writers = pipeline.nodes().any(|node| matches!(node.op, Some(Op::Writes(_))));
        Self { has_writers, last_upload: Mutex::default() }
    }

    /// The runs of an epoch, ready to be committed.
    pub(super) async fn runs(&self, state: &PipelineState, epoch: Epoch) -> Result<Vec<Run>> {
        let is_burst = self.last_upload.lock().is_some_and(|at| at.elapsed() < INLINE_TIME);
        let runs = match self.has_writers && is_burst {
            true => state.upload_or_inline(epoch).await?,
            false => state.upload(epoch).await?,
        };
        if runs.iter().any(|run| run.inline.is_empty()) {
            *self.last_upload.lock() = Some(Instant::now());
        }
        Ok(runs)
    }
}
