//! Delivers sinks' committed changes. Progress is recorded in meta after the target has
//! committed them, and that trims the log.

mod group;
mod log;
mod open;
mod range;
mod retry;
mod rewrite;
mod roll;

use noetl_connect::{EpochRange, Sink, SinkSetup};
use noetl_core::{Epoch, Result};
use noetl_ingest::Health;
use noetl_pb::{DriveRequest, LogProgress, SinkFeed};
use noetl_serve::Committed;

pub(super) use self::{group::Group, open::check_target};
use super::Link;
use crate::set_aside::SettingAside;

pub(super) struct SinkRunner {
    link: Link,
    pipeline: u64,
    name: String,
    feed: SinkFeed,
    setup: SinkSetup,
    sink: SettingAside,
    /// Whether the target is known to have nothing past `delivered`.
    may_merge: bool,
    pops: bool,
    follows: bool,
    health: Health,
    prepared: bool,
    delivered: Epoch,
    outage: Option<retry::Outage>,
    rolling: Option<roll::Rolling>,
}

impl SinkRunner {
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn committed_epoch(&self, view: &Committed) -> Epoch {
        view.progress.get(&self.pipeline).map_or(0, |progress| progress.epoch)
    }

    fn log(&self, view: &Committed) -> LogProgress {
        let progress = view.progress.get(&self.pipeline);
        progress
            .and_then(|progress| progress.logs.get(&self.feed.node))
            .copied()
            .unwrap_or_default()
    }

    fn is_settled(&self, view: &Committed) -> bool {
        view.progress.get(&self.pipeline).is_some_and(|progress| progress.settled_epoch != 0)
    }

    async fn prepare(&mut self) -> Result<()> {
        if !self.prepared {
            self.sink.prepare().await?;
            self.prepared = true;
        }
        Ok(())
    }

    fn range_through(&self, last: Epoch) -> EpochRange {
        EpochRange::new(&self.setup.incarnation, last.min(self.delivered + 1)..=last)
    }

    /// Tells whoever runs the execution, and the log.
    async fn notify(&mut self, notice: String) -> Result<()> {
        tracing::info!("{notice}");
        self.link
            .send(DriveRequest { notices: vec![notice], ..DriveRequest::default() })
            .await
            .map(drop)
    }
}
