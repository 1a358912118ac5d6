//! What the leader measures of one pipeline. None of it is stored.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use noetl_core::Lag;
use noetl_pb::{BarrierReport, Pipeline, Progress, node::Op};

pub(super) struct Figures {
    /// By step.
    pub cpu_micros: HashMap<String, u64>,
    /// Of the plan whose steps those are.
    revision: u64,
    /// When a barrier last passed, or the pipeline last had no reason to run.
    last_checkpoint: Instant,
    /// By log.
    lags: BTreeMap<u64, Lag>,
}

impl Default for Figures {
    fn default() -> Self {
        Self {
            cpu_micros: HashMap::new(),
            revision: 0,
            last_checkpoint: Instant::now(),
            lags: BTreeMap::new(),
        }
    }
}

impl Figures {
    /// Takes out of a barrier's report what need not go into the Raft log.
    pub(super) fn take_from(&mut self, report: &mut BarrierReport, pipeline: &Pipeline) {
        self.last_checkpoint = Instant::now();
        let spent = std::mem::take(&mut report.cpu_micros);
        let unfinished: HashSet<_> = report.unfinished_nodes.drain(..).collect();
        if std::mem::replace(&mut self.revision, pipeline.revision) != pipeline.revision {
            let steps: HashSet<_> = pipeline.nodes().map(|node| &node.step).collect();
            self.cpu_micros.retain(|step, _| steps.contains(step));
        }
        for nodes in pipeline.steps.iter().chain(pipeline.candidates()).map(|step| &step.nodes) {
            for same_step in nodes.chunk_by(|a, b| a.step == b.step) {
                let micros: u64 = same_step.iter().filter_map(|node| spent.get(&node.id)).sum();
                if micros > 0 {
                    *self.cpu_micros.entry(same_step[0].step.clone()).or_default() += micros;
                }
            }
        }
        for node in pipeline.nodes().filter(|_| !unfinished.is_empty()) {
            let is_watched = matches!(
                node.op,
                Some(Op::Read(_) | Op::ForEach(_) | Op::Table(_) | Op::Discard(_))
            );
            if (is_watched || node.as_captured().is_some()) && unfinished.contains(&node.id) {
                report.unfinished_nodes.push(node.id);
            }
        }
        report.abandoned_nodes.sort_unstable();
        report.ahead_nodes.sort_unstable();
    }

    pub(super) fn observe(&mut self, progress: &Progress, should_run: bool) {
        let now = Instant::now();
        if !should_run {
            self.last_checkpoint = now;
        }
        self.lags.retain(|node, _| progress.logs.contains_key(node));
        for (node, log) in &progress.logs {
            self.lags.entry(*node).or_default().observe(log.written_epoch, log.read_epoch, now);
        }
    }

    pub(super) fn checkpoint_age(&self) -> Duration {
        self.last_checkpoint.elapsed()
    }

    /// For how long the oldest unread change of a log has waited.
    pub(super) fn lag(&self, log: u64) -> Duration {
        self.lags.get(&log).and_then(Lag::behind_since).map_or(Duration::ZERO, |at| at.elapsed())
    }
}
