//! Keeps each object with a connector running for as long as it exists.
//!
//! Its pipeline is leased to a worker as a playbook's is, through a record among the executions.
//! That record is made and removed with the pipeline, has no history, and is listed nowhere. A
//! failure does not end it: the object shows the error, and the worker gets a new lease.

use noetl_core::{MB, Result};
use noetl_pb::{CatalogObject, Execution, Failure, ObjectFailure, StepKind, node::Op};

use super::{ExecutionRecord, PipelineRecord, State};

/// A sink never makes writes wait, so this is what bounds its log while its target is down.
const SINK_BACKLOG_LIMIT_BYTES: u64 = 16 * 1024 * MB;

impl PipelineRecord {
    /// Whether a whole read is stored, or the rows that a sink started with are delivered.
    pub(super) fn has_caught_up(&self) -> bool {
        let settled = self.progress.settled_epoch;
        let sinks = self.definition.steps.iter().filter(|step| step.kind() == StepKind::Sink);
        let is_delivered = sinks.filter_map(|step| step.sink.as_ref()).all(|feed| {
            let log = self.progress.logs.get(&feed.node).copied().unwrap_or_default();
            let mut nodes = self.definition.nodes();
            let has_log = nodes.any(|n| n.id == feed.node && matches!(n.op, Some(Op::Log(_))));
            match feed.snapshot {
                // It writes its target even if there are no rows.
                Some(_) => log.read_epoch >= log.written_epoch.min(settled).max(1),
                None => !has_log || log.read_epoch >= log.written_epoch.min(settled),
            }
        });
        settled != 0 && is_delivered
    }
}

impl State {
    /// Gives a pipeline that was just stored a driver, if it is a connector's and has none.
    pub(super) fn start_connector(&mut self, pipeline: u64, now: i64) {
        let id = Execution::id_for_connector(pipeline);
        let Some(record) = self.pipelines.get(&pipeline) else { return };
        if record.definition.connector.is_none() || self.executions.contains_key(&id) {
            return;
        }
        let playbook = record.definition.name.clone();
        let execution =
            Execution { id, playbook, pipeline, started_micros: now, ..Execution::default() };
        self.executions.insert(id, ExecutionRecord { execution, ..Default::default() });
        self.grant_drivers();
    }

    /// What ending an execution means for a connector: after a failure it starts again.
    pub(super) fn end_connector(&mut self, id: u64, failure: Option<Failure>, now: i64) {
        let (Some(mut record), Some(failure)) = (self.executions.remove(&id), failure) else {
            return;
        };
        let execution = &mut record.execution;
        if let Some(pipeline) = self.pipelines.get_mut(&execution.pipeline) {
            pipeline.clear_reads();
            pipeline.progress.settled_epoch = 0;
        }
        self.set_last_error(execution.pipeline, &failure.message);
        // The next driver waits longer, the longer ago the first failure was.
        execution.ended_micros.get_or_insert(now);
        execution.driver_worker = 0;
        execution.failure = Some(failure);
        self.executions.insert(id, record);
        self.grant_drivers();
    }

    /// A command that opens a data directory for a moment must not call its sources.
    pub(super) fn stop_dormant_connectors(&mut self) {
        let dormant = self.executions.values().filter(|record| record.dormant);
        for record in dormant.filter(|record| Execution::is_for_connector(record.execution.id)) {
            self.pipelines.entry(record.execution.pipeline).and_modify(PipelineRecord::clear_reads);
        }
    }

    /// After a commit of any pipeline.
    pub(super) fn review_connector(&mut self, pipeline: u64, now: i64) -> Result<()> {
        let record = self.pipelines.get(&pipeline);
        let Some(record) = record.filter(|record| record.definition.connector.is_some()) else {
            return Ok(());
        };
        let Some(sink) = record.definition.steps.iter().find(|s| s.kind() == StepKind::Sink) else {
            if record.has_caught_up() {
                self.note_recovery(pipeline);
            }
            return Ok(());
        };
        if record.progress.logs.values().all(|log| log.backlog_bytes <= SINK_BACKLOG_LIMIT_BYTES) {
            return Ok(());
        }
        let message = format!("it fell over {} MB behind", SINK_BACKLOG_LIMIT_BYTES / MB);
        let failure = ObjectFailure { message, sqlstate: "53000".into() };
        let (definition, sink) = (record.definition.clone(), sink.clone());
        self.edit(now, |edit| edit.isolate(&definition, &sink, &failure))
    }

    /// After a driver has reported a delivery.
    pub(super) fn note_delivery(&mut self, id: u64) {
        let record = self.executions.get(&id).filter(|_| Execution::is_for_connector(id));
        if let Some(pipeline) = record.map(|record| record.execution.pipeline) {
            self.note_recovery(pipeline);
            self.publish_filled(pipeline);
        }
    }

    fn note_recovery(&mut self, pipeline: u64) {
        let record = self.executions.get_mut(&Execution::id_for_connector(pipeline));
        if let Some(record) = record.filter(|record| record.execution.ended_micros.is_some()) {
            (record.execution.ended_micros, record.execution.failure) = (None, None);
            self.set_last_error(pipeline, "");
        }
    }

    fn set_last_error(&mut self, pipeline: u64, message: &str) {
        let is_outdated = |object: &&mut CatalogObject| {
            object.pipeline == pipeline && object.last_error != message
        };
        if let Some(object) = self.objects.values_mut().find(is_outdated) {
            message.clone_into(&mut object.last_error);
            self.catalog_revision = self.revision;
        }
    }
}
