//! What a generation that ended with a committed last barrier leaves to the next one.

use noetl_core::Epoch;
use noetl_pb::{Pipeline, Progress};
use noetl_serve::Committed;
use noetl_state::PipelineState;
use noetl_stream::Handover;

use super::Deployment;
use crate::nodes::Factory;

/// What a deployment was built from.
pub(super) struct Origin {
    pub(super) pipeline: Pipeline,
    pub(super) factory: Factory,
}

pub(super) struct Predecessor {
    pub(super) origin: Origin,
    /// The operators hold handles to it.
    pub(super) state: PipelineState,
    pub(super) operators: Handover,
    /// That of its last barrier.
    pub(super) epoch: Epoch,
}

impl Deployment {
    /// Whether it has been replaced by a generation that is about to be deployed here, and that can
    /// take its operators. They match the stored state only while nothing later is committed.
    pub(super) fn awaits_successor(&self, progress: &Progress) -> bool {
        let mut slots = progress.placement.iter().flat_map(|placement| &placement.slots);
        self.last_epoch.get() == Some(&progress.epoch)
            && slots.any(|slot| slot.worker == self.worker)
    }

    pub(super) fn hand_over(&self, view: &Committed) -> Option<Predecessor> {
        let progress =
            view.progress.get(&self.pipeline).filter(|now| self.awaits_successor(now))?;
        Some(Predecessor {
            origin: self.origin.lock().take()?,
            state: self.state.clone(),
            operators: self.dataflow.hand_over(),
            epoch: progress.epoch,
        })
    }
}
