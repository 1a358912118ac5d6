//! Decides which steps keep their state from one execution to the next.
//!
//! A step is *rebuilt* if it was edited or reads a rebuilt step. A view that reads a source with no
//! table between is *refreshed* by every execution: it computes from nothing, but keeps its stored
//! rows and passes on only the difference, so what reads it is not disturbed.

use std::collections::HashSet;

use noetl_connect::SourceConfig;
use noetl_core::{Error, Result};
use noetl_pb as proto;
use noetl_playbook::{Playbook, SourceStep, Step, StepKind};

use super::{Inputs, fingerprint::is_edited};

/// Whether a view has rows of its own. One with `materialize: false` does where a reader needs them.
pub(super) fn stores_rows(playbook: &Playbook, step: &Step) -> bool {
    let StepKind::View(view) = &step.kind else { return true };
    let needs_rows = |reader: &Step| match &reader.kind {
        StepKind::View(_) => false,
        StepKind::Sink(sink) if sink.tool.capabilities().discards => false,
        StepKind::Sink(sink) => sink.rewrites() || reads_once(&direct_sources(playbook, step)),
        StepKind::Table(_) | StepKind::Source(_) => true,
    };
    view.materialize || playbook.consumers(&step.name).any(needs_rows)
}

/// Whether a table passes on rows that a drain brings again, for a `for_each` to see.
pub(super) fn is_touched(playbook: &Playbook, table: &Step) -> bool {
    let drained = direct_sources(playbook, table).iter().any(|(_, source)| source.drain);
    let mut below = HashSet::from([table.name.as_str()]);
    drained
        && playbook.steps.iter().any(|step| {
            let reads_it = step.upstream().iter().any(|upstream| below.contains(upstream.as_str()));
            below.extend(reads_it.then_some(step.name.as_str()));
            reads_it && step.source().is_some()
        })
}

/// The sources that a step reads with nothing stored between.
pub(super) fn direct_sources<'a>(
    playbook: &'a Playbook,
    step: &'a Step,
) -> Vec<(&'a str, &'a SourceStep)> {
    let mut sources = Vec::new();
    let mut reached: HashSet<&str> = step.upstream().iter().map(String::as_str).collect();
    for earlier in playbook.steps.iter().rev() {
        match &earlier.kind {
            _ if !reached.contains(earlier.name.as_str()) => {}
            StepKind::Source(source) => sources.push((earlier.name.as_str(), &**source)),
            StepKind::View(view) if !view.materialize && !stores_rows(playbook, earlier) => {
                reached.extend(view.upstream.iter().map(String::as_str));
            }
            _ => {}
        }
    }
    sources
}

/// Whether each of these sources is read just once, and whole, by each execution.
pub(super) fn reads_once(sources: &[(&str, &SourceStep)]) -> bool {
    let once = |source: &SourceStep| !remembers(source) && !source.drain && source.poll.is_none();
    !sources.is_empty() && sources.iter().all(|(_, source)| once(source))
}

/// Whether a source sends only what its readers do not have yet.
fn remembers(source: &SourceStep) -> bool {
    source.tool.capabilities().endless || source.incremental.is_some() || source.for_each.is_some()
}

pub(super) fn is_refreshed(playbook: &Playbook, step: &Step) -> bool {
    matches!(step.kind, StepKind::View(_) | StepKind::Sink(_))
        && reads_once(&direct_sources(playbook, step))
}

pub(super) fn steps_to_rebuild(inputs: &Inputs<'_>) -> HashSet<String> {
    let Inputs { playbook, previous, .. } = *inputs;
    let has_other_columns = |step: &Step| {
        let before = previous.and_then(|pipeline| pipeline.step(&step.name)).and_then(config_of);
        let now = inputs.discovered.get(&step.name);
        before
            .and_then(|config| config.discovered)
            .is_some_and(|before| now.is_some_and(|now| *now != before))
    };
    let mut rebuilt: HashSet<String> = (playbook.steps.iter())
        .filter(|step| is_edited(playbook, step, previous) || has_other_columns(step))
        .map(|step| step.name.clone())
        .collect();
    loop {
        let before = rebuilt.len();
        for step in &playbook.steps {
            if step.upstream().iter().any(|upstream| rebuilt.contains(upstream)) {
                rebuilt.insert(step.name.clone());
            }
            if rebuilt.contains(&step.name) {
                let sources = direct_sources(playbook, step).into_iter();
                rebuilt.extend(
                    sources
                        // A capture copies its table again for each new reader.
                        .filter(|(_, source)| remembers(source) && !source.has_changes())
                        .map(|(name, _)| name.to_owned()),
                );
            }
        }
        if rebuilt.len() == before {
            return rebuilt;
        }
    }
}

/// The driver has refused a stored source that cannot be read before it plans.
pub(super) fn config_of(step: &proto::Step) -> Option<SourceConfig> {
    SourceConfig::of_step(step).ok().flatten()
}

fn node_ids(steps: &[proto::Step]) -> HashSet<u64> {
    steps.iter().flat_map(|step| &step.nodes).map(|node| node.id).collect()
}

/// The taps whose relations are still there. The catalog refuses to lose one that a view reads.
pub(super) fn surviving_taps(inputs: &Inputs<'_>, steps: &[proto::Step]) -> Vec<proto::Step> {
    let kept = node_ids(steps);
    let previous = inputs.previous.iter().flat_map(|pipeline| &pipeline.steps);
    let taps = previous.filter(|step| step.kind() == proto::StepKind::Tap);
    taps.filter(|tap| tap.nodes[0].inputs.iter().all(|input| kept.contains(&input.node)))
        .cloned()
        .collect()
}

/// Refuses steps that lack one of the `occupied` nodes of an irreplaceable step.
pub fn refuse_loss(
    previous: Option<&proto::Pipeline>,
    occupied: &HashSet<u64>,
    steps: &[proto::Step],
) -> Result<()> {
    let kept = node_ids(steps);
    let loses_rows = |node: &proto::Node| occupied.contains(&node.id) && !kept.contains(&node.id);
    let mut previous = previous.iter().flat_map(|pipeline| &pipeline.steps);
    match previous.find(|step| step.irreplaceable && step.nodes.iter().any(loses_rows)) {
        Some(step) => Err(Error::failed(format!(
            "step `{}` would be rebuilt or removed, and it holds rows that no source returns \
             again; undo the edit, or run with --fresh to drop the playbook's state",
            step.name
        ))),
        None => Ok(()),
    }
}
