//! The plan and the workers that a generation was deployed with, and the changes that end it.

use std::collections::HashSet;

use noetl_pb::{ExecutionStatus, Pipeline, StepKind, WorkerInfo};

use crate::state::State;

pub(super) struct DeploymentSpec {
    pub definition: Pipeline,
    pub workers: Vec<WorkerInfo>,
}

impl DeploymentSpec {
    /// Whether the pipeline still has this definition and these workers.
    pub(super) fn holds(&self, state: &State) -> bool {
        let stored = state.pipelines.get(&self.definition.id);
        stored.is_some_and(|record| record.definition.revision == self.definition.revision)
            && state.staying_workers().eq(&self.workers)
    }

    /// Whether the generation is over, or can commit nothing that the next would keep.
    pub(super) fn is_obsolete(&self, state: &State, generation: u64) -> bool {
        let stored = state.pipelines.get(&self.definition.id);
        stored.filter(|record| record.generation() == Some(generation)).is_none_or(|record| {
            record.definition.revision != self.definition.revision && {
                let running = node_ids(&self.definition);
                !record.definition.nodes().any(|node| running.contains(&node.id))
            }
        })
    }

    /// Why someone wants work of this generation stopped, if they do. `executions` are those whose
    /// rows may be in it.
    pub(super) fn stop_request(&self, state: &State, executions: &[u64]) -> Option<&'static str> {
        let is_cancelled = |id: &u64| {
            state.execution(*id).is_ok_and(|e| e.execution.status() == ExecutionStatus::Cancelled)
        };
        let is_leaving = |worker: &WorkerInfo| state.staying_workers().all(|w| w.id != worker.id);
        if executions.iter().any(is_cancelled) {
            return Some("its execution was cancelled");
        }
        if self.workers.iter().any(is_leaving) {
            return Some("a worker is stopping");
        }
        let stored = &state.pipelines.get(&self.definition.id)?.definition;
        let kept = (stored.revision != self.definition.revision).then(|| node_ids(stored))?;
        let views = self.definition.steps.iter().filter(|step| step.kind() == StepKind::View);
        let mut nodes = views.chain(self.definition.candidates()).flat_map(|view| &view.nodes);
        nodes
            .any(|node| !kept.contains(&node.id))
            .then_some("a view was dropped, or a change withdrawn")
    }

    /// Why this is deployed after `last`, for the log.
    pub(super) fn reason_after(&self, last: Option<&Self>) -> &'static str {
        match last {
            None => "it is new, or meta has a new leader",
            Some(last) if last.definition.revision != self.definition.revision => {
                "its definition changed"
            }
            Some(last) if last.workers != self.workers => "its workers changed",
            Some(_) => "it was stopped, and goes on from its last checkpoint",
        }
    }
}

fn node_ids(pipeline: &Pipeline) -> HashSet<u64> {
    pipeline.nodes().map(|node| node.id).collect()
}
