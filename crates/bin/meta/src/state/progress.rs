//! Committing an epoch, and how far each change log has been written and read.

use noetl_core::{Error, MB, Result};
use noetl_pb::{
    Execution, ExecutionStatus, LogProgress, LogReference, ReadProgress, RowError, StepKind,
};

use super::{Commit, PipelineRecord, STATE_VERSION, State};

/// Sources pause while a log's reader is further behind than this.
const BACKLOG_LIMIT_BYTES: u64 = 256 * MB;
/// A sink that is failing cannot catch up, so pausing for it would only hold up the other steps. Its
/// log is in the object store, and may grow to this.
const FAILING_BACKLOG_LIMIT_BYTES: u64 = 64 * 1024 * MB;
/// Older epochs of a backlog are counted together.
const BACKLOG_EPOCHS: usize = 64;

impl PipelineRecord {
    /// Why writes should wait for compaction, if they should.
    pub(crate) fn stall(&self) -> Option<String> {
        self.progress.tree.as_ref().and_then(noetl_state::policy::stall)
    }

    pub(super) fn extend_log(&mut self, node: u64, epoch: u64, bytes: u64) {
        let Some(log) = self.progress.logs.get_mut(&node) else { return };
        log.written_epoch = epoch;
        log.backlog_bytes += bytes;
        let backlog = &mut self.backlogs.entry(node).or_default().bytes;
        backlog.insert(epoch, bytes);
        if backlog.len() > BACKLOG_EPOCHS
            && let Some((_, oldest)) = backlog.pop_first()
            && let Some(mut next) = backlog.first_entry()
        {
            *next.get_mut() += oldest;
        }
    }

    /// Moves a log's reader on. False if it was there already.
    pub(super) fn read_log(&mut self, node: u64, epoch: u64) -> bool {
        // What is not committed cannot have been read, and must not be trimmed.
        let epoch = epoch.min(self.progress.epoch);
        let Some(log) = self.progress.logs.get_mut(&node).filter(|log| log.read_epoch < epoch)
        else {
            return false;
        };
        log.read_epoch = epoch;
        self.progress.log_references.retain(|own| own.log != node || own.epoch > epoch);
        if let Some(backlog) = self.backlogs.get_mut(&node) {
            backlog.bytes.retain(|written, _| *written > epoch);
            log.backlog_bytes = backlog.bytes.values().sum();
        }
        true
    }
}

impl Commit {
    fn read_progress(&self) -> Option<ReadProgress> {
        (!self.reads.is_empty()).then(|| ReadProgress {
            reads: self.reads.clone(),
            unfinished_nodes: self.report.unfinished_nodes.clone(),
            abandoned_nodes: self.report.abandoned_nodes.clone(),
        })
    }
}

impl State {
    /// Adds the rows that a sink has set aside to the history.
    pub(super) fn add_sink_errors(&mut self, errors: &[RowError], now: i64) {
        for error in errors {
            let pipeline = self.pipeline_named(&error.pipeline).map(|record| record.definition.id);
            let execution = pipeline.and_then(|id| self.execution_of(id));
            let execution = execution.map_or(0, |record| record.execution.id);
            self.history.add_error(RowError { execution, at_micros: now, ..error.clone() });
        }
    }

    pub(crate) fn log(&self, node: u64) -> Option<&LogProgress> {
        self.pipelines.values().find_map(|record| record.progress.logs.get(&node))
    }

    pub(super) fn read_log(&mut self, node: u64, epoch: u64) -> bool {
        self.pipelines.values_mut().any(|record| record.read_log(node, epoch))
    }

    pub(super) fn commit(&mut self, commit: Commit, now: i64) -> Result<()> {
        let settled_epoch = self.settled_epoch_after(&commit);
        let read_progress = commit.read_progress();
        let Commit { pipeline: id, generation, epoch, time_micros, report, .. } = commit;
        let execution = self.execution_of(id).map(|record| record.execution.id);
        let record = self
            .pipelines
            .get_mut(&id)
            .filter(|record| record.generation() == Some(generation))
            .filter(|record| record.progress.epoch < epoch)
            .ok_or_else(|| Error::conflict(format!("generation {generation} is over")))?;

        record.time_micros = time_micros;
        let progress = &mut record.progress;
        progress.epoch = epoch;
        progress.pipeline_revision = record.deployed_revision;
        progress.settled_epoch = settled_epoch;
        progress.read_progress = read_progress;
        progress.busy_nodes = report.busy_nodes;
        progress.ahead_nodes = report.ahead_nodes;
        progress.tree.get_or_insert_default().runs.splice(0..0, report.runs);
        for (node, rows) in report.rows {
            *progress.rows.entry(node).or_default() += rows;
        }
        progress.enforced_watermarks.clone_from(&progress.watermarks);
        for (node, reached) in report.watermarks {
            let watermark = progress.watermarks.entry(node).or_insert(reached);
            *watermark = reached.max(*watermark);
        }
        let referred = &report.referred_relations;
        progress.log_references.retain(|own| referred.get(&own.log) != Some(&own.relation));
        let references =
            referred.iter().map(|(&log, &relation)| LogReference { log, relation, epoch });
        progress.log_references.extend(references);
        record.preparing = report.preparing;
        record.commit_switches(epoch);
        for (node, bytes) in report.log_bytes {
            record.extend_log(node, epoch, bytes);
        }
        if record.deployed_revision != record.definition.revision {
            record.prune();
        }
        for error in report.errors {
            self.history.add_error(RowError {
                pipeline: record.definition.name.clone(),
                execution: execution.filter(|id| !Execution::is_for_connector(*id)).unwrap_or(0),
                epoch,
                at_micros: now,
                ..error
            });
        }
        for (node, followed) in report.followed {
            self.read_log(node, followed);
        }
        if let Some(record) = execution.and_then(|id| self.executions.get_mut(&id)) {
            record.execution.cache_hits += report.cache_hits;
            record.execution.cache_misses += report.cache_misses;
        }
        if self.version == STATE_VERSION {
            self.publish_filled(id);
        }
        self.review_connector(id, now)
    }

    fn settled_epoch_after(&self, commit: &Commit) -> u64 {
        let Some(record) = self.pipelines.get(&commit.pipeline) else { return 0 };
        // The backfills of taps and candidates serve others, and must not hold up an execution.
        let is_apart = |node: &u64| {
            let taps = record.definition.steps.iter().filter(|step| step.kind() == StepKind::Tap);
            let steps = taps.chain(record.definition.candidates());
            steps.flat_map(|step| &step.nodes).any(|own| own.id == *node)
        };
        let settles = commit.report.complete
            && commit.report.busy_nodes.iter().all(is_apart)
            && commit.reads == record.progress.reads
            && record.deployed_revision == record.definition.revision;
        match record.progress.settled_epoch {
            0 if settles => commit.epoch,
            earlier => earlier,
        }
    }

    /// Whether committing this would do more than move the epoch on.
    pub(crate) fn changes_state(&self, commit: &Commit) -> bool {
        let Some(PipelineRecord { progress, preparing, .. }) = self.pipelines.get(&commit.pipeline)
        else {
            return true;
        };
        let report = &commit.report;
        let reads_on = |(node, epoch): (&u64, &u64)| {
            self.log(*node).is_some_and(|log| log.read_epoch < log.written_epoch.min(*epoch))
        };
        !report.runs.is_empty()
            || !report.errors.is_empty()
            || !report.log_bytes.is_empty()
            || report.rows.values().any(|rows| *rows > 0)
            || report.preparing != *preparing
            || report.busy_nodes != progress.busy_nodes
            || report.ahead_nodes != progress.ahead_nodes
            || !commit.reads.is_empty() && commit.read_progress() != progress.read_progress
            || report.watermarks.iter().any(|(node, at)| progress.watermarks.get(node) < Some(at))
            || progress.enforced_watermarks != progress.watermarks
            || report.followed.iter().any(reads_on)
            || self.settled_epoch_after(commit) != progress.settled_epoch
            || report.cache_hits + report.cache_misses > 0
                && self.execution_of(commit.pipeline).is_some()
    }

    /// Whether a log that the pipeline follows holds changes that it has not committed.
    pub(crate) fn is_behind(&self, record: &PipelineRecord) -> bool {
        let mut logs = record.follows().filter_map(|follow| self.log(follow.log_node));
        logs.any(|log| log.read_epoch < log.written_epoch)
    }

    /// Why the pipeline's sources must stand still, if they must. `is_failing` is asked about logs.
    pub(crate) fn hold_reason(
        &self,
        record: &PipelineRecord,
        is_failing: impl Fn(u64) -> bool,
    ) -> Option<String> {
        let id = record.definition.id;
        let execution = self.execution_of(id).or(self.preparer_of(id)).map(|e| &e.execution);
        if let Some(paused) = execution.filter(|e| e.status() == ExecutionStatus::Paused) {
            return Some(format!("execution {} is paused", paused.id));
        }
        let logs = record.progress.logs.iter();
        let feeds = || record.definition.steps.iter().filter_map(|step| step.sink.as_ref());
        let waiting =
            |node| feeds().find(|feed| feed.node == node).map_or(0, |own| own.waiting_bytes);
        logs.filter(|(node, log)| {
            log.backlog_bytes
                .checked_sub(BACKLOG_LIMIT_BYTES)
                .is_some_and(|over| over > waiting(**node))
        })
        .filter(|(node, log)| {
            log.backlog_bytes > FAILING_BACKLOG_LIMIT_BYTES || !is_failing(**node)
        })
        .find_map(|(node, log)| {
            let reader = self.active_reader(record, *node)?;
            Some(format!("{reader} is {} MB behind", log.backlog_bytes / MB))
        })
        .or_else(|| record.stall())
    }

    /// Names the log's reader, if that is running, so that pausing the sources lets it catch up.
    fn active_reader(&self, record: &PipelineRecord, log: u64) -> Option<String> {
        let mut sinks = record.definition.steps.iter().filter(|s| s.kind() == StepKind::Sink);
        if let Some(sink) = sinks.find(|step| step.sink.as_ref().is_some_and(|f| f.node == log)) {
            // A sink waits for a first copy to be whole, so it cannot catch up before.
            return self
                .execution_of(record.definition.id)
                .filter(|_| !noetl_catalog::is_copying(&record.definition, self.objects.values()))
                .map(|_| format!("sink `{}`", sink.name));
        }
        self.pipelines
            .values()
            // A connector that is in trouble must not hold up what it reads.
            .filter(|other| other.definition.connector.is_none())
            .filter(|other| self.should_run(other.definition.id))
            .find(|other| other.follows().any(|follow| follow.log_node == log))
            .map(|follower| format!("a view in `{}`", follower.definition.name))
    }
}
