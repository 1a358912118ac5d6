//! Keeps what a query reads, and tells its client when that may be out of date.

use std::time::Duration;

use noetl_core::{Error, Result, TableId};
use noetl_state::Snapshot;

use crate::{Committed, server::ServerState, variables::MAX_STALENESS};

/// A worker that is in touch with meta stays well under this.
const STALE_AFTER: Duration = Duration::from_secs(3);

/// What queries need from the worker's copy of the committed state.
pub trait Reads: Send + Sync {
    /// A snapshot of one table. It keeps that table's runs from garbage collection and nothing else,
    /// whereas `committed` keeps all that the cluster has written since.
    fn pin(&self, committed: &Committed, pipeline: u64, table: TableId) -> Option<Snapshot>;

    /// The same version, which keeps only its own runs.
    fn pin_version(&self, committed: &Committed) -> Committed;

    /// Says that any pipeline may be read for a while. True if the view must catch up first.
    fn expect_reads(&self) -> bool;

    /// The time since the worker last knew that it showed every commit.
    fn staleness(&self) -> Duration;
}

impl ServerState {
    pub(crate) fn is_stale(&self) -> bool {
        self.reads.staleness() >= STALE_AFTER
    }

    pub(crate) fn staleness_warning(&self) -> String {
        let seconds = self.reads.staleness().as_secs();
        format!("this worker has been cut off from meta for {seconds} s, so rows may be that old")
    }

    /// The warning for a query that starts now, or an error if the rows may be older than `limit`.
    pub(crate) async fn check_staleness(&self, limit: Option<Duration>) -> Result<Option<String>> {
        let Some(limit) = limit.filter(|limit| self.reads.staleness() > *limit) else {
            return Ok(Some(self.staleness_warning()));
        };
        // The process may only have been paused.
        if self.catch_up().await {
            return Ok(None);
        }
        let message = format!(
            "{}; {MAX_STALENESS} is {}: use another worker, or SET it to 0 to read them anyway",
            self.staleness_warning(),
            humantime::format_duration(limit)
        );
        Err(Error::unavailable(message).with_sqlstate("57P03"))
    }
}
