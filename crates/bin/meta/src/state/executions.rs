//! Executions: a bounded history, and the unfinished ones. A playbook has at most one of those, and
//! a second while that prepares to take over from a first that follows its sources.

use std::collections::BTreeMap;

use noetl_core::{Error, Result};
use noetl_pb::{
    Delivery, DriveRequest, DriverLease, Event, Execution, ExecutionStatus, Failure, StepKind,
    StepProgress, SubmitRequest, drive_request::End,
};
use serde_json::json;

use super::{ExecutionRecord, Outcome, State, Submit};

const KEPT_EXECUTIONS: usize = 200;
const KEPT_NOTICES: usize = 100;

impl ExecutionRecord {
    pub(crate) fn is_unfinished(&self) -> bool {
        !self.execution.status().is_final()
    }
}

fn asks_the_same(a: &SubmitRequest, b: &SubmitRequest) -> bool {
    (&a.playbook, &a.base_dir, &a.set, a.follow) == (&b.playbook, &b.base_dir, &b.set, b.follow)
}

impl State {
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &ExecutionRecord> {
        self.executions.values().filter(|record| record.is_unfinished())
    }

    /// Their ids, oldest first.
    fn unfinished_of(&self, playbook: &str) -> Vec<u64> {
        let own = self.unfinished().filter(|record| record.execution.playbook == playbook);
        own.map(|record| record.execution.id).collect()
    }

    /// Ends the execution that this one takes over from, if any.
    pub(super) fn end_predecessors(&mut self, id: u64, now: i64) {
        let Some(record) = self.executions.get(&id) else { return };
        for earlier in
            self.unfinished_of(&record.execution.playbook).into_iter().filter(|e| *e < id)
        {
            let notice = format!("execution {id} took over from it");
            self.executions.entry(earlier).and_modify(|old| old.execution.notices.push(notice));
            self.end(earlier, ExecutionStatus::Cancelled, None, now);
        }
    }

    /// The request that made the playbook's live plan.
    pub(crate) fn live_request(
        &self,
        playbook: &str,
    ) -> Option<(&ExecutionRecord, &SubmitRequest)> {
        let id = self.pipeline_named(playbook)?.definition.id;
        let record = self.executions.values().rfind(|record| record.execution.pipeline == id)?;
        Some((record, record.execution.request.as_ref()?))
    }

    /// The unfinished execution that has planned this pipeline.
    pub(crate) fn execution_of(&self, pipeline: u64) -> Option<&ExecutionRecord> {
        self.unfinished().find(|record| record.execution.pipeline == pipeline)
    }

    pub(crate) fn execution(&self, id: u64) -> Result<&ExecutionRecord> {
        self.executions.get(&id).ok_or_else(|| Error::not_found(format!("no execution {id}")))
    }

    /// The execution as callers see it, with its figures.
    pub(crate) fn describe(&self, record: &ExecutionRecord, with_request: bool) -> Execution {
        let mut execution = record.execution.clone();
        if !with_request {
            execution.request = None;
        }
        let own = self.pipelines.get(&execution.pipeline).map(|own| (own, &own.definition.steps));
        let planned = own.or_else(|| self.prepared_by(execution.id));
        let Some((pipeline, steps)) = planned.filter(|_| record.is_unfinished()) else {
            return execution;
        };
        let rows = |nodes: &[u64]| nodes.iter().filter_map(|n| pipeline.progress.rows.get(n)).sum();
        let steps = steps.iter().filter(|step| step.kind() != StepKind::Tap);
        execution.epoch = pipeline.progress.epoch;
        execution.steps = steps
            .map(|step| {
                let delivered = step.sink.as_ref().and_then(|f| record.delivered.get(&f.node));
                StepProgress {
                    name: step.name.clone(),
                    kind: step.kind,
                    rows_in: rows(&step.rows_in_nodes),
                    rows_out: delivered.copied().unwrap_or_else(|| rows(&step.rows_out_nodes)),
                }
            })
            .collect();
        execution
    }

    pub(super) fn submit(&mut self, submit: Submit, now: i64, outcome: &mut Outcome) {
        let Submit { playbook, request, traceparent, beside, refresh, .. } = submit;
        let starts_anew = request.fresh || !refresh.is_empty();
        let mut resumed = None;
        for id in self.unfinished_of(&playbook).into_iter().rev() {
            let ExecutionRecord { execution, dormant, .. } = &self.executions[&id];
            let Some(earlier) = &execution.request else { continue };
            let same = asks_the_same(earlier, &request);
            let runs_on = beside
                && earlier.follow
                && !dormant
                && execution.pipeline != 0
                && execution.status() == ExecutionStatus::Running;
            // One that follows its sources would never end and make way. Nor does one that has
            // changed nothing yet need to.
            let makes_way = earlier.follow || self.prepared_by(id).is_some();
            if resumed.is_none() && !starts_anew && (same || !makes_way) {
                resumed = Some((id, same));
            } else if !runs_on {
                self.end(id, ExecutionStatus::Cancelled, None, now);
            }
        }
        if let Some((id, same)) = resumed {
            self.resume(id, now);
            *outcome = Outcome { id, resumed: true, submit_again: !same, ..*outcome };
            return;
        }

        self.last_execution += 1;
        outcome.id = self.last_execution;
        self.history.record(
            outcome.id,
            "execution.started",
            "",
            json!({"playbook": playbook}),
            now,
        );
        let driver_state = (!refresh.is_empty()).then(|| json!({"version": 1, "refresh": refresh}));
        let execution = Execution {
            driver_state: driver_state.map(|state| state.to_string().into()).unwrap_or_default(),
            id: outcome.id,
            playbook,
            request: Some(request),
            started_micros: now,
            traceparent,
            ..Execution::default()
        };
        self.executions.insert(outcome.id, ExecutionRecord { execution, ..Default::default() });
        self.trim_executions();
        self.grant_drivers();
    }

    /// Keeps the last finished execution of each pipeline, which a replay starts from, and few
    /// others, without their playbook's text.
    fn trim_executions(&mut self) {
        let mut latest = BTreeMap::new();
        let finished = self.executions.values().filter(|record| !record.is_unfinished());
        for ExecutionRecord { execution, .. } in finished {
            if self.pipelines.contains_key(&execution.pipeline) {
                latest.insert(execution.pipeline, execution.id);
            }
        }
        let kept = self.executions.keys().filter(|id| !Execution::is_for_connector(**id));
        let mut excess = kept.count().saturating_sub(KEPT_EXECUTIONS);
        self.executions.retain(|id, record| {
            if record.is_unfinished() || latest.get(&record.execution.pipeline) == Some(id) {
                return true;
            }
            if let Some(request) = &mut record.execution.request {
                request.playbook = String::new();
            }
            let dropped = excess > 0;
            excess -= usize::from(dropped);
            !dropped
        });
    }

    fn resume(&mut self, id: u64, now: i64) {
        let Some(record) = self.executions.get_mut(&id) else { return };
        if record.dormant || record.execution.status() == ExecutionStatus::Paused {
            record.dormant = false;
            record.execution.set_status(ExecutionStatus::Running);
            // The two executions of a playbook share a pipeline, which runs only if both may.
            let playbook = record.execution.playbook.clone();
            for other in self.unfinished_of(&playbook) {
                self.executions.entry(other).and_modify(|other| other.dormant = false);
            }
            self.history.record(id, "execution.resumed", "", json!({}), now);
            self.grant_drivers();
        }
    }

    pub(super) fn set_status(&mut self, id: u64, wanted: ExecutionStatus, now: i64) -> Result<()> {
        if Execution::is_for_connector(id) {
            return Err(Error::not_found(format!("no execution {id}")));
        }
        let status = self.execution(id)?.execution.status();
        match wanted {
            _ if status.is_final() && status != wanted => {
                let word = status.word();
                return Err(Error::failed(format!("execution {id} has already ended: {word}")));
            }
            ExecutionStatus::Running => self.resume(id, now),
            _ if status == wanted => {}
            ExecutionStatus::Paused => {
                self.executions.entry(id).and_modify(|record| record.execution.set_status(wanted));
                self.history.record(id, "execution.paused", "", json!({}), now);
            }
            _ => self.end(id, wanted, None, now),
        }
        Ok(())
    }

    pub(super) fn end(
        &mut self,
        id: u64,
        status: ExecutionStatus,
        failure: Option<Failure>,
        now: i64,
    ) {
        if Execution::is_for_connector(id) {
            return self.end_connector(id, failure, now);
        }
        let Some(record) = self.executions.get(&id) else { return };
        let mut execution = Execution {
            ended_micros: Some(now),
            failure,
            driver_worker: 0,
            driver_lease: 0,
            ..self.describe(record, true)
        };
        execution.set_status(status);
        self.confirm_schedule(&execution);
        if let Some(pipeline) = self.pipelines.get_mut(&execution.pipeline) {
            pipeline.clear_reads();
        }
        self.history.end_commands(id, status.word(), now);
        let (step, payload) = match &execution.failure {
            Some(failure) => (failure.step.as_str(), json!({"error": failure.message})),
            None => ("", json!({})),
        };
        self.history.record(id, &format!("execution.{}", status.word()), step, payload, now);
        self.executions.insert(id, ExecutionRecord { execution, ..Default::default() });
    }

    /// The execution, if this is still its lease.
    pub(super) fn leased(&self, lease: &DriverLease) -> Result<u64> {
        let held = self.executions.get(&lease.execution).map(|r| r.execution.driver_lease);
        if lease.lease == 0 || held != Some(lease.lease) {
            let id = lease.execution;
            return Err(Error::conflict(format!("execution {id} has ended or has a new driver")));
        }
        Ok(lease.execution)
    }

    pub(super) fn drive(&mut self, request: DriveRequest, now: i64) -> Result<()> {
        let Some(lease) = &request.lease else {
            for delivery in request.delivered {
                self.read_log(delivery.node, delivery.epoch);
            }
            return Ok(());
        };
        let id = self.leased(lease)?;
        self.start_reads(self.execution(id)?.execution.pipeline, &request.start_reads)?;
        for Delivery { node, epoch, .. } in &request.ranges {
            let mut logs =
                self.pipelines.values_mut().filter_map(|p| p.progress.logs.get_mut(node));
            logs.next().into_iter().for_each(|log| log.range_end = *epoch);
        }
        let advances: Vec<_> =
            request.delivered.iter().filter(|sent| self.read_log(sent.node, sent.epoch)).collect();

        if !advances.is_empty() {
            self.note_delivery(id);
        }
        let record = self.executions.entry(id).or_default();
        for delivery in advances {
            *record.delivered.entry(delivery.node).or_default() += delivery.rows;
        }
        if let Some(driver_state) = request.driver_state {
            record.execution.driver_state = driver_state;
        }
        let notices = &mut record.execution.notices;
        for notice in request.notices {
            if notices.len() < KEPT_NOTICES && !notices.contains(&notice) {
                notices.push(notice);
            }
        }
        for event in request.events {
            self.history.add_event(Event { execution: id, at_micros: now, ..event });
        }
        match request.end {
            Some(End::Completed(_)) => self.end(id, ExecutionStatus::Completed, None, now),
            Some(End::Failed(failure)) => self.end(id, ExecutionStatus::Failed, Some(failure), now),
            None => {}
        }
        Ok(())
    }

    fn start_reads(&mut self, pipeline: u64, nodes: &[u64]) -> Result<()> {
        let known = |node: &u64| {
            let record = self.pipelines.get(&pipeline);
            record.is_some_and(|record| record.definition.nodes().any(|known| known.id == *node))
        };
        if let Some(node) = nodes.iter().find(|node| !known(node)) {
            return Err(Error::invalid(format!("the execution's pipeline has no node {node}")));
        }
        for node in nodes {
            let read = self.allocate(1);
            self.pipelines.entry(pipeline).and_modify(|record| {
                record.progress.reads.insert(*node, read);
                record.progress.settled_epoch = 0;
            });
        }
        Ok(())
    }
}
