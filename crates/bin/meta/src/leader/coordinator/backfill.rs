//! Paces backfills, so that a costly new view does not hold up the writes that share its barriers.
//!
//! A backfill emits one *slice* of stored rows at each barrier. What a slice costs depends on the
//! operators that it reaches: in a cross join, one row meets a million. So slices start small, and
//! each is sized from the time that the last one took.

use std::collections::{BTreeMap, HashSet};

use noetl_pb::{BarrierReport, Node, Pipeline, Step, StepKind, node::Op};

use crate::state::{PipelineRecord, State};

const FIRST_ROWS: u64 = 256;
const MOST_ROWS: u64 = 1 << 18;
/// A slice may always grow this much from one barrier to the next, if its cost allows.
const GROWTH: u64 = 4;
/// Actors report no shorter time for an operator.
const LEAST_COST_MICROS: u64 = 1000;
/// The time that a slice should take.
const TARGET_MICROS: u64 = 300_000;

/// The slices of one pipeline's unfinished backfills, by Backfill node.
#[derive(Default)]
pub(in crate::leader) struct Pacer(BTreeMap<u64, Slice>);

struct Slice {
    rows: u64,
    target_micros: u64,
    /// What the last slice cost, if this one was made smaller because of that.
    shrunk_after_micros: Option<u64>,
    /// The epoch of the last slice, until its cost is known.
    epoch: Option<u64>,
}

impl Default for Slice {
    fn default() -> Self {
        Self {
            rows: FIRST_ROWS,
            target_micros: TARGET_MICROS,
            shrunk_after_micros: None,
            epoch: None,
        }
    }
}

impl Slice {
    fn resize(&mut self, cost_micros: u64) {
        // Some operators cost as much for any slice, and smaller ones would only take for ever.
        if self.shrunk_after_micros.take().is_some_and(|before| cost_micros > before / 4 * 3) {
            self.target_micros = 2 * cost_micros;
        }
        let fitting = self.rows * self.target_micros / cost_micros.max(1);
        // Both sides of a join may grow at once, and its cost then grows with the square.
        let growth = (self.target_micros / cost_micros.max(LEAST_COST_MICROS)).isqrt().max(GROWTH);
        let rows = fitting.clamp(1, MOST_ROWS.min(self.rows * growth));
        self.shrunk_after_micros = (rows <= self.rows / 2).then_some(cost_micros);
        (self.rows, self.epoch) = (rows, None);
    }
}

fn backfills(pipeline: &Pipeline) -> impl Iterator<Item = (&Step, &Node)> {
    let steps = pipeline.steps.iter().chain(pipeline.candidates());
    let nodes = steps.flat_map(|step| step.nodes.iter().map(move |node| (step, node)));
    nodes.filter(|(_, node)| matches!(node.op, Some(Op::Backfill(_))))
}

/// The time spent in all the operators that a node's rows reach.
fn cost_below(pipeline: &Pipeline, first: u64, busy_micros: &BTreeMap<u64, u64>) -> u64 {
    let mut reached = HashSet::from([first]);
    for node in pipeline.nodes() {
        if node.inputs.iter().any(|input| reached.contains(&input.node)) {
            reached.insert(node.id);
        }
    }
    reached.iter().filter_map(|node| busy_micros.get(node)).sum()
}

/// The log of a tap that a view in another, running pipeline reads.
fn followed_log(state: &State, step: &Step) -> Option<u64> {
    let log = step.sink.as_ref().filter(|_| step.kind() == StepKind::Tap)?.node;
    let reads_it = |other: &&PipelineRecord| other.follows().any(|follow| follow.log_node == log);
    let reader = state.pipelines.values().find(reads_it)?;
    state.should_run(reader.definition.id).then_some(log)
}

impl Pacer {
    /// The rows that each backfill may emit at a barrier. `unfinished` has the nodes that were busy
    /// at the last barrier; before a generation's first, any may be.
    pub(super) fn grant(
        &mut self,
        state: &State,
        pipeline: &Pipeline,
        unfinished: Option<&[u64]>,
        epoch: u64,
    ) -> BTreeMap<u64, u32> {
        let mut granted = BTreeMap::new();
        for (step, node) in backfills(pipeline) {
            if unfinished.is_none_or(|busy| busy.contains(&node.id)) {
                let must_wait = self.must_wait(state, pipeline, step, node.id);
                let slice = self.0.entry(node.id).or_default();
                if !must_wait {
                    slice.epoch = Some(epoch);
                }
                granted.insert(node.id, if must_wait { 0 } else { slice.rows as u32 });
            }
        }
        self.0.retain(|node, _| granted.contains_key(node));
        granted
    }

    /// Whether any of these busy nodes could do more at a barrier that was sent now.
    pub(super) fn any_can_work(&self, state: &State, pipeline: &Pipeline, busy: &[u64]) -> bool {
        let waiting = backfills(pipeline).filter(|(step, node)| {
            busy.contains(&node.id) && self.must_wait(state, pipeline, step, node.id)
        });
        waiting.count() < busy.len()
    }

    fn must_wait(&self, state: &State, pipeline: &Pipeline, step: &Step, node: u64) -> bool {
        if step.kind() != StepKind::Tap {
            // A playbook's own backfills stop with its execution, and go on with the next.
            let is_awaited = pipeline.candidate_nodes().any(|candidate| candidate.id == node)
                || step.kind() == StepKind::Sink && pipeline.preparation.is_some();
            return pipeline.is_playbook
                && !is_awaited
                && state.execution_of(pipeline.id).is_none();
        }
        // A view takes all that a tap has logged at once, so it gets one slice at a time.
        let last_slice = self.0.get(&node).and_then(|slice| slice.epoch).unwrap_or(0);
        let log = followed_log(state, step).and_then(|log| state.log(log));
        log.is_some_and(|log| log.read_epoch < log.written_epoch.min(last_slice))
    }

    /// Sizes the next slices from the time that operators took over those of this epoch.
    pub(super) fn observe(&mut self, state: &State, pipeline: &Pipeline, report: &BarrierReport) {
        for (step, node) in backfills(pipeline).filter(|(_, n)| report.busy_nodes.contains(&n.id)) {
            let slice = self.0.get_mut(&node.id).filter(|slice| slice.epoch.is_some());
            if let Some(slice) = slice.filter(|_| followed_log(state, step).is_none()) {
                slice.resize(cost_below(pipeline, node.id, &report.busy_micros));
            }
        }
    }

    /// Sizes the next slice of a tap in `upstream` from the time that its reader took over the last.
    /// `follow` is that reader's node in `reader`, and `report` is from the reader's barrier.
    pub(super) fn observe_reader(
        &mut self,
        upstream: &Pipeline,
        reader: &Pipeline,
        follow: &Node,
        report: &BarrierReport,
    ) {
        let Some(Op::Follow(spec)) = &follow.op else { return };
        let log = upstream.nodes().find(|node| node.id == spec.log_node);
        let slice = log.and_then(|log| self.0.get_mut(&log.inputs.first()?.node));
        let read = report.followed.get(&spec.log_node);
        if let Some(slice) = slice.filter(|s| s.epoch.zip(read).is_some_and(|(e, read)| e <= *read))
        {
            slice.resize(cost_below(reader, follow.id, &report.busy_micros));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size that slices settle at, if one of `rows` rows takes `cost(rows)` microseconds.
    fn settled_rows(cost: impl Fn(u64) -> u64) -> u64 {
        let mut slice = Slice::default();
        (0..20).for_each(|_| slice.resize(cost(slice.rows)));
        slice.rows
    }

    #[test]
    fn slices_follow_the_cost_of_a_row_and_ignore_a_fixed_cost() {
        assert_eq!(settled_rows(|rows| rows), MOST_ROWS);
        assert_eq!(settled_rows(|rows| rows * 30_000), 10);
        assert_eq!(settled_rows(|rows| 2_500_000 + rows), MOST_ROWS);
        assert_eq!(settled_rows(|rows| rows * 5_000_000), 1);
    }
}
