//! What a Read does when its source fails. Under `--follow` it tries again by itself, so that the
//! rest of its pipeline goes on.

use noetl_core::{Error, Result};

use super::Read;
use crate::{final_unless_followed, may_pass, unless_candidate_gives_up};

impl Read {
    /// An error that it returns restarts the pipeline if it is transient, and else ends the execution.
    pub(super) fn retry(&mut self, error: Error) -> Result<()> {
        // What is wrong in an execution's first read is most likely the playbook.
        let has_worked = self.checkpoint.pass > 0 || self.checkpoint.fetched;
        if !self.config.follow || !(has_worked || may_pass(&error)) {
            return Err(final_unless_followed(error, self.config.follow, self.capabilities));
        }
        let error = unless_candidate_gives_up(&self.context, &self.health, error)?;
        let pause = self.health.failed(&error);
        self.fetch = None;
        // The offset may be what is wrong, as when a file was replaced or a cursor has expired.
        let has_emitted = !self.checkpoint.offsets().is_empty();
        let is_polled = self.config.step.poll.is_some() && !self.config.step.drain;
        self.abandoned = is_polled && has_emitted && !may_pass(&error);
        self.pause = pause;
        // A spool starts again, which writes state and so has to wait for a barrier.
        if !self.abandoned && (!self.restarts() || self.checkpoint.recorded == 0) {
            self.start_fetch()?;
        }
        Ok(())
    }
}
