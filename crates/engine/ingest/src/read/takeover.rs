//! When a Read keeps its connection through a change of plan.
//!
//! Each execution writes its sources' settings afresh. A source that is read to its end is read
//! again by the next execution anyway. One that is followed only goes on, and opening it again would
//! start an unfinished snapshot over. So it stays open if nothing but the execution has changed.

use std::time::{Duration, Instant};

use noetl_proto::Node;

use super::Read;
use crate::SourceConfig;

/// An execution stores its plan and then starts its reads, unless it is cancelled in between.
const FIRST_READ_PATIENCE: Duration = Duration::from_secs(60);

impl Read {
    /// Whether it has just joined an execution, whose read is about to start.
    pub(super) fn expects_read(&self) -> bool {
        self.checkpoint.execution != self.config.execution
            && self.joined.is_some_and(|at| at.elapsed() < FIRST_READ_PATIENCE)
    }

    /// Whether a new read is just more of the last one.
    pub(super) fn follows_for_ever(&self) -> bool {
        self.config.follow && self.capabilities.endless && self.recorder.is_none()
    }

    /// Takes the node's settings, if they are its own with another execution.
    pub(super) fn join_execution(&mut self, node: &Node) -> bool {
        let Ok(Some(config)) = SourceConfig::of(node) else { return false };
        let own = SourceConfig { execution: config.execution, ..self.config.clone() };
        let json = |config| serde_json::to_value(config).ok();
        let joins =
            self.follows_for_ever() && json(&own).is_some_and(|own| Some(own) == json(&config));
        if joins {
            (self.config.execution, self.joined) = (config.execution, Some(Instant::now()));
        }
        joins
    }
}
