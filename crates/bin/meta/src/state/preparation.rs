//! Meta's part in a change that is prepared beside the live plan: it starts the candidates' reads,
//! says when they are filled, withdraws them if they fail, and dates the switch.

use std::collections::HashSet;

use noetl_core::Result;
use noetl_pb::{
    CANDIDATE_SUFFIX, ObjectFailure, Preparation, PreparationFailure, Step, StepKind, node::Op,
};

use super::{ExecutionRecord, PipelineRecord, State};

impl PipelineRecord {
    pub(super) fn candidate_ids(&self) -> HashSet<u64> {
        self.definition.candidate_nodes().map(|node| node.id).collect()
    }

    /// At a deployment: the old plan has committed its last epoch, so the next is a switch's.
    pub(super) fn begin_switches(&mut self) {
        for (_, switch) in self.definition.switches() {
            self.progress.switch_epochs.entry(switch.id()).or_default();
        }
    }

    pub(super) fn commit_switches(&mut self, epoch: u64) {
        let is_due = |id: &u64| self.progress.switch_epochs.get(id) == Some(&0);
        let switches = self.definition.switches().map(|(log, switch)| (log, switch.id()));
        for (log, switch) in switches.filter(|(_, id)| is_due(id)).collect::<Vec<_>>() {
            self.progress.switch_epochs.insert(switch, epoch);
            self.extend_log(log, epoch, 0);
        }
    }
}

impl State {
    /// The unfinished execution that is preparing a change to this pipeline.
    pub(crate) fn preparer_of(&self, pipeline: u64) -> Option<&ExecutionRecord> {
        let preparation = self.pipelines.get(&pipeline)?.definition.preparation.as_ref()?;
        self.executions.get(&preparation.execution).filter(|record| record.is_unfinished())
    }

    /// The pipeline that an execution is preparing to change, and the steps that it will have.
    pub(super) fn prepared_by(&self, execution: u64) -> Option<(&PipelineRecord, &Vec<Step>)> {
        self.pipelines.values().find_map(|record| {
            let preparation = record.definition.preparation.as_ref()?;
            (preparation.execution == execution).then_some((record, &preparation.steps))
        })
    }

    pub(super) fn start_candidate_reads(&mut self, pipeline: u64) {
        let Some(record) = self.pipelines.get(&pipeline) else { return };
        let sources = record.definition.candidate_nodes().filter(|node| {
            matches!(node.op, Some(Op::Read(_) | Op::ForEach(_)))
                && !record.progress.reads.contains_key(&node.id)
        });
        for node in sources.map(|node| node.id).collect::<Vec<_>>() {
            let read = self.allocate(1);
            self.pipelines
                .entry(pipeline)
                .and_modify(|own| _ = own.progress.reads.insert(node, read));
        }
    }

    /// After a commit, which may be that of a pipeline that candidates follow.
    pub(super) fn note_prepared(&mut self) {
        let filled = self.pipelines.values().filter(|record| self.is_prepared(record));
        for id in filled.map(|record| record.definition.id).collect::<Vec<_>>() {
            self.pipelines.entry(id).and_modify(|record| record.progress.prepared = true);
        }
    }

    fn is_prepared(&self, record: &PipelineRecord) -> bool {
        let Some(preparation) = &record.definition.preparation else { return false };
        // A difference is from all the live rows, so their reader must have had them all.
        let is_replaced_reader = |step: &&Step| {
            matches!(step.kind(), StepKind::Sink | StepKind::Tap)
                && record.definition.step(&format!("{}{CANDIDATE_SUFFIX}", step.name)).is_some()
        };
        let mut readers = record.definition.steps.iter().filter(is_replaced_reader);
        preparation.failure.is_none()
            && record.has_run_definition()
            && !record.preparing
            && !readers.any(|reader| record.is_backfilling(reader))
            && record.definition.candidate_nodes().all(|node| match &node.op {
                Some(Op::Follow(follow)) => self.has_read_stored_rows(follow),
                _ => true,
            })
    }

    pub(super) fn fail_preparation(
        &mut self,
        pipeline: u64,
        step: &str,
        cause: ObjectFailure,
        now: i64,
    ) -> Result<()> {
        let step = step.strip_suffix(CANDIDATE_SUFFIX).unwrap_or(step).to_owned();
        let failure = PreparationFailure { message: cause.message, step, sqlstate: cause.sqlstate };
        self.edit(now, |edit| edit.withdraw(pipeline, Some(failure)))
    }

    /// Withdraws the preparations that nobody is left to finish.
    pub(super) fn withdraw_abandoned(&mut self, now: i64) -> Result<()> {
        let is_abandoned = |Preparation { execution, worker, .. }: &Preparation| {
            !self.workers.contains_key(worker)
                && !self.executions.get(execution).is_some_and(ExecutionRecord::is_unfinished)
        };
        let definitions = self.pipelines.values().map(|record| &record.definition);
        let abandoned =
            definitions.filter(|own| own.preparation.as_ref().is_some_and(is_abandoned));
        for id in abandoned.map(|definition| definition.id).collect::<Vec<_>>() {
            self.edit(now, |edit| edit.withdraw(id, None))?;
        }
        Ok(())
    }
}
