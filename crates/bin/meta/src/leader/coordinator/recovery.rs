//! What follows a generation's failure: the smallest thing is stopped, and the rest deployed again.

use noetl_pb::{ObjectFailure, Pipeline, Step, StepKind};
use tokio::time::{Instant, sleep};

use super::{Coordinator, DeploymentSpec, Fault, Generation};
use crate::{
    metrics,
    state::{Halt, Isolate, Op, State},
};

/// The object store refused this worker's credentials, which is no one step's fault.
const ACCESS_DENIED: &str = "42501";

/// The step that failed, if its pipeline can go on without it: a view made over SQL, or a tap. A
/// playbook's own steps stand or fall with its execution.
fn separable<'a>(pipeline: &'a Pipeline, fault: &Fault) -> Option<&'a Step> {
    let is_own_fault = !fault.failure.transient && fault.sqlstate != ACCESS_DENIED;
    pipeline.step(&fault.failure.step).filter(|step| {
        let is_sql_view = step.kind() == StepKind::View && !pipeline.is_playbook;
        is_own_fault && (is_sql_view || step.kind() == StepKind::Tap)
    })
}

impl Coordinator {
    /// Ends a generation that failed, and waits before the next.
    pub(super) async fn recover(
        &mut self,
        spec: &DeploymentSpec,
        generation: &mut Option<Generation>,
        fault: Fault,
    ) {
        let failure = &fault.failure;
        let Pipeline { name: pipeline, revision, is_playbook, .. } = &spec.definition;
        let cause = match failure.step.as_str() {
            "" => failure.message.clone(),
            step => format!("step `{step}`: {}", failure.message),
        };
        metrics::FAILURES.get_or_create(&metrics::of_pipeline(pipeline)).inc();
        let candidate = spec.definition.candidate_nodes().find(|node| node.step == failure.step);
        let follows = (self.leader.state().execution_of(self.id))
            .is_some_and(|record| record.execution.request.as_ref().is_some_and(|r| r.follow));
        let decision =
            self.failures.decide(failure, follows && candidate.is_none(), Instant::now());
        let separable = separable(&spec.definition, &fault).and_then(|step| step.nodes.first());
        if let Some(node) = candidate.filter(|_| decision.fatal.is_some()).or(separable) {
            tracing::warn!(pipeline, "going on without a step that failed: {cause}");
            let failure =
                ObjectFailure { message: fault.failure.message, sqlstate: fault.sqlstate };
            let isolate = Isolate { pipeline: self.id, node: node.id, failure };
            let _ = self.leader.propose(Op::Isolate(isolate)).await;
            return;
        }

        if decision.fatal.is_some() && *is_playbook {
            tracing::info!(pipeline, "stopped at its last checkpoint: {cause}");
        } else {
            tracing::warn!(pipeline, "restarting from its last checkpoint: {cause}");
        }
        self.handle.set_problem(Some(format!("restarting: {cause}")));
        let halt = Halt {
            pipeline: self.id,
            pipeline_revision: *revision,
            failure: decision.fatal,
            give_up: decision.repeated && *is_playbook,
        };
        let _ = self.leader.propose(Op::Halt(halt)).await;
        generation.take().inspect(|generation| generation.undeploy(&[]));
        let changed =
            |state: &State| (!spec.holds(state) || !state.should_run(self.id)).then_some(());
        tokio::select! {
            () = self.leader.node.replica.until(changed) => {}
            () = sleep(decision.pause) => {}
        }
    }
}
