//! How each step is doing: from the committed state, the workers' heartbeats and the barriers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use noetl_core::table_node;
use noetl_pb::{
    Execution, ExecutionStatus, Failure, Step, StepHealth, StepKind, StepState, StepStatus,
    node::Op,
};

use super::{Leader, figures::Figures};
use crate::{
    metrics,
    state::{PipelineRecord, State},
};

const REFRESH: Duration = Duration::from_millis(500);

/// What is the same for all the steps of a pipeline.
struct Context<'a> {
    record: &'a PipelineRecord,
    /// The running one, or else the last.
    execution: Option<Execution>,
    /// The playbook's newest, if none runs. It may have failed before it had a pipeline.
    ended: Option<&'a Execution>,
    is_running: bool,
    is_held: bool,
}

impl Context<'_> {
    /// Why the pipeline has stopped, if it has.
    fn failure(&self) -> Option<&Failure> {
        // A connector's record outlasts a failure, and has it until the connector recovers.
        let failed = self.ended.or(self.execution.as_ref()).filter(|execution| {
            execution.status() == ExecutionStatus::Failed
                || Execution::is_for_connector(execution.id)
        });
        failed.and_then(|e| e.failure.as_ref()).or(self.record.progress.failure.as_ref())
    }
}

impl Leader {
    /// Why the pipeline's sources must stand still, if they must.
    pub(crate) fn hold_reason(&self, state: &State, record: &PipelineRecord) -> Option<String> {
        let is_failing = |log| self.liveness.health(log).is_some_and(|h| h.state().is_failing());
        state.hold_reason(record, is_failing)
    }

    pub(crate) fn describe_steps(self: &Arc<Self>) -> Vec<StepStatus> {
        let mut steps = Vec::new();
        self.visit_pipelines(|context, figures| steps.extend(self.steps_of(context, figures)));
        steps
    }

    /// Measures the sinks' lag, and keeps the steps' metrics current.
    pub(super) async fn watch_steps(self: Arc<Self>) {
        let mut shown = metrics::steps::Shown::default();
        loop {
            tokio::time::sleep(REFRESH).await;
            self.visit_pipelines(|context, figures| {
                let name = &context.record.definition.name;
                shown.pipeline(name, context.failure().is_some(), figures.checkpoint_age());
                self.steps_of(context, figures).iter().for_each(|step| shown.step(step));
            });
            shown.remove_the_rest();
        }
    }

    fn visit_pipelines(self: &Arc<Self>, mut visit: impl FnMut(&Context, &Figures)) {
        let ids: Vec<u64> = self.state().pipelines.keys().copied().collect();
        for id in ids {
            let Some(handle) = self.coordinator(id) else { continue };
            let state = self.state();
            let Some(record) = state.pipelines.get(&id) else { continue };
            let last = || state.executions.values().rfind(|e| e.execution.pipeline == id);
            let context = Context {
                record,
                execution: state.execution_of(id).or_else(last).map(|e| state.describe(e, false)),
                ended: (state.executions.values().map(|record| &record.execution))
                    .rfind(|execution| execution.playbook == record.definition.name)
                    .filter(|newest| {
                        newest.status().is_final() && state.execution_of(id).is_none()
                    }),
                is_running: state.should_run(id),
                is_held: self.hold_reason(&state, record).is_some(),
            };
            let mut figures = handle.figures.lock();
            figures.observe(&record.progress, context.is_running);
            visit(&context, &figures);
        }
    }

    fn steps_of(&self, context: &Context, figures: &Figures) -> Vec<StepStatus> {
        let PipelineRecord { definition, progress, .. } = context.record;
        let mut stored: HashMap<u64, u64> = HashMap::new();
        for table in progress.tree.iter().flat_map(|tree| &tree.runs).flat_map(|run| &run.tables) {
            *stored.entry(table_node(table.table)).or_default() += table.bytes + table.column_bytes;
        }
        let rows = |nodes: &[u64]| nodes.iter().filter_map(|node| progress.rows.get(node)).sum();
        let describe = |step: &Step| {
            let counted = context.execution.iter().flat_map(|execution| &execution.steps);
            let delivered =
                counted.filter(|_| step.kind() == StepKind::Sink).find(|c| c.name == step.name);
            StepStatus {
                pipeline: definition.name.clone(),
                name: step.name.clone(),
                kind: step.kind,
                health: Some(self.health_of(step, context, figures)),
                rows_in: rows(&step.rows_in_nodes),
                rows_out: delivered.map_or_else(|| rows(&step.rows_out_nodes), |c| c.rows_out),
                state_bytes: step.nodes.iter().filter_map(|node| stored.get(&node.id)).sum(),
                cpu_micros: figures.cpu_micros.get(&step.name).copied().unwrap_or(0),
            }
        };
        definition.steps.iter().filter(|step| step.kind() != StepKind::Tap).map(describe).collect()
    }

    fn health_of(&self, step: &Step, context: &Context, figures: &Figures) -> StepHealth {
        let progress = &context.record.progress;
        let (mut health, mut is_active) = (StepHealth::default(), true);
        match (step.kind(), &step.stream, &step.sink) {
            (StepKind::Source, Some(stream), _) => {
                health = self.liveness.health(stream.node).unwrap_or_default();
                is_active = progress.reads.contains_key(&stream.node);
                if context.is_held && !health.state().is_failing() {
                    health.set_state(StepState::Paused);
                }
            }
            (StepKind::Sink, _, Some(feed)) => {
                let is_log = |node: &noetl_pb::Node| matches!(node.op, Some(Op::Log(_)));
                // A sink that wants no rows has nothing to deliver, and so no lag.
                if feed.snapshot.is_some() || step.nodes.iter().any(is_log) {
                    let reported = self.liveness.health(feed.node);
                    let log = progress.logs.get(&feed.node).copied().unwrap_or_default();
                    is_active = reported.is_some();
                    health = StepHealth {
                        lag_micros: figures.lag(feed.node).as_micros() as u64,
                        lag_bytes: Some(log.backlog_bytes),
                        position: log.read_epoch.to_string(),
                        ..reported.unwrap_or_default()
                    };
                }
            }
            _ => {}
        }
        if !is_active || !context.is_running {
            health.set_state(StepState::Idle);
        }
        if let Some(failure) = context.failure().filter(|failure| failure.step == step.name) {
            health.set_state(StepState::Failed);
            health.last_error = failure.message.clone();
            health.last_error_micros =
                context.ended.or(context.execution.as_ref()).and_then(|e| e.ended_micros);
        }
        health
    }
}
