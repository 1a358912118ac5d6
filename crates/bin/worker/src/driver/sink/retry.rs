//! What a sink does when its target is down, or refuses a row.

use std::time::Duration;

use noetl_core::{Error, Result};
use noetl_proto::DriveRequest;
use noetl_serve::Committed;
use tokio::time::Instant;

use super::{SinkRunner, Work};
use crate::driver::step_failure;

/// How long a target may be down before an execution that does not follow fails. The log is kept
/// for the next one.
const RETRY_LIMIT: Duration = Duration::from_secs(30);

impl SinkRunner {
    /// Returns the rows sent. Under `--follow` it tries until that works, whatever the error, so
    /// that the other sinks go on and mending the target is enough.
    pub(super) async fn attempt(&mut self, work: Work<'_>) -> Result<u64> {
        let (mut first_failure, mut has_looked_ahead) = (None, false);
        loop {
            let error = match Box::pin(self.try_once(&work)).await {
                Ok(rows) => {
                    self.health.succeeded();
                    return Ok(rows);
                }
                Err(error) => error,
            };
            let is_first = first_failure.is_none();
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            if !self.follows && self.sink.was_refused() && !has_looked_ahead {
                has_looked_ahead = true;
                if self.may_be_mended(&error).await? {
                    continue;
                }
            }
            if !self.follows && (!error.is_transient() || failing_for > RETRY_LIMIT) {
                return Err(step_failure(error, &self.name));
            }
            let pause = self.health.failed(&error);
            if is_first {
                let notices =
                    vec![format!("sink `{}` is waiting for its target: {error}", self.name)];
                self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await?;
            }
            tokio::time::sleep(pause).await;
            if self.sink.was_refused() {
                self.sink.look_ahead(self.pipeline).await?;
            }
        }
    }

    /// Lets the sources finish, since they may bring the change that mends a refused row.
    async fn may_be_mended(&mut self, refusal: &Error) -> Result<bool> {
        // Meta does not pause the sources for a sink that it knows to be failing.
        self.health.stopped(refusal);
        let pipeline = self.pipeline;
        let has_settled = |view: &Committed| {
            view.progress.get(&pipeline).is_none_or(|progress| progress.settled_epoch != 0)
        };
        self.link.role.until(has_settled).await;
        self.sink.look_ahead(pipeline).await
    }

    pub(super) async fn retry_set_aside(&mut self) -> Result<()> {
        if self.sink.is_retry_requested().await? {
            self.attempt(Work::Retry).await?;
        }
        Ok(())
    }
}
