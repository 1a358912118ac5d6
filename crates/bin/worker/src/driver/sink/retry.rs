//! What a sink does when its target is down, or refuses a row.

use std::time::Duration;

use noetl_core::{Error, Result};
use noetl_pb::DriveRequest;
use noetl_serve::Committed;
use tokio::time::Instant;

use super::SinkRunner;
use crate::driver::step_failure;

/// How long a target may be down before an execution that does not follow fails. The log is kept
/// for the next one.
const RETRY_LIMIT: Duration = Duration::from_secs(30);

/// A sink's failures since it last worked.
pub(super) struct Outage {
    since: Instant,
    paused_until: Instant,
    has_looked_ahead: bool,
}

impl SinkRunner {
    pub(super) fn succeeded(&mut self) {
        self.outage = None;
        self.health.succeeded();
    }

    /// Returns when to try again. Under `--follow` that is so whatever the error, so that mending the
    /// target is enough.
    pub(super) async fn failed(&mut self, error: Error) -> Result<Instant> {
        let (now, is_first) = (Instant::now(), self.outage.is_none());
        let mut outage = self.outage.take().unwrap_or(Outage {
            since: now,
            paused_until: now,
            has_looked_ahead: false,
        });
        let looks_ahead = !self.follows && self.sink.was_refused() && !outage.has_looked_ahead;
        outage.has_looked_ahead |= looks_ahead;
        if !(looks_ahead && self.may_be_mended(&error).await?) {
            if !self.follows && (!error.is_transient() || outage.since.elapsed() > RETRY_LIMIT) {
                return Err(step_failure(error, &self.name));
            }
            outage.paused_until = Instant::now() + self.health.failed(&error);
            if is_first {
                let notices =
                    vec![format!("sink `{}` is waiting for its target: {error}", self.name)];
                self.link.send(DriveRequest { notices, ..DriveRequest::default() }).await?;
            }
        }
        Ok(self.outage.insert(outage).paused_until)
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        self.outage.as_ref().map(|outage| outage.paused_until)
    }

    /// Before a try: changes may have come that mend a row which was refused.
    pub(super) async fn resume(&mut self) -> Result<()> {
        if self.outage.is_some() && self.sink.was_refused() {
            self.sink.look_ahead(self.pipeline).await?;
        }
        Ok(())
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
            self.sink.retry(self.delivered).await?;
        }
        Ok(())
    }
}
