//! Plans a change to a live pipeline as a *preparation*.
//!
//! Each step that starts from nothing first runs as a *candidate*, beside the live steps. A
//! candidate has the node ids that the step will have, so the *switch* only renames it. A sink or a
//! tap keeps its log through the switch. Its candidate logs nothing, and keeps the difference
//! between the old rows and the new, which the log's reader takes at the switch's epoch.

mod readers;
mod recompute;
mod sources;

use std::collections::HashSet;

use noetl_core::Result;
use noetl_pb::{CANDIDATE_SUFFIX, Node, Pipeline, Preparation, Progress, Relation, Step, StepKind};
use noetl_plan::Builder;

use crate::ddl::AlteredTable;

/// The plan that a pipeline is to get.
pub struct Version {
    /// All the steps of a playbook; for `public`, only those that change.
    pub steps: Vec<Step>,
    /// Those that start from nothing.
    pub rebuilt: HashSet<String>,
}

pub struct Planner<'a> {
    live: &'a Pipeline,
    progress: &'a Progress,
    block: u64,
    builder: Builder,
    pub preparation: Preparation,
    pub notices: Vec<String>,
}

impl<'a> Planner<'a> {
    /// Adds to `preparation`, with node ids from a reserved block.
    pub fn new(
        live: &'a Pipeline,
        progress: &'a Progress,
        preparation: Preparation,
        block: u64,
    ) -> Self {
        let builder = crate::builder(block);
        Self { live, progress, block, builder, preparation, notices: Vec::new() }
    }

    /// Adds a candidate for each step that is rebuilt. Returns the source nodes whose rows those
    /// give to every reader, and that need no other read after the switch.
    pub fn add_steps(&mut self, version: Version) -> Result<Vec<u64>> {
        let Version { mut steps, mut rebuilt } = version;
        steps.retain(|step| step.kind() != StepKind::Tap);
        let copies = sources::Copies::make(&mut steps, &mut rebuilt, &mut self.builder);
        let mut read = Vec::new();
        for step in &steps {
            let mut step = step.clone();
            if rebuilt.contains(&step.name) {
                self.note_replaced_history(&mut step, &steps);
                let mut nodes = self.stand_in_for_log(&mut step, &steps)?;
                copies.attach(&step, &mut nodes);
                let source = step.stream.as_ref().filter(|_| step.kind() == StepKind::Source);
                // A capture's Read is shared, and may be live already.
                let is_live =
                    |id: u64| self.live.steps.iter().flat_map(|own| &own.nodes).any(|n| n.id == id);
                read.extend(source.map(|own| own.node).filter(|id| !is_live(*id)));
                nodes.retain(|node| source.is_none() || !is_live(node.id));
                self.add_candidate(&step, nodes);
            } else if let Some(copy) = copies.of(&step) {
                self.add_candidate(&step, copy);
            }
            self.preparation.steps.push(step);
        }
        crate::check_size(&mut self.builder, self.block).map(|()| read)
    }

    /// Adds a table that other nodes fill than will write it, and the steps that go on reading it.
    pub fn add_altered(&mut self, AlteredTable { steps, filling }: AlteredTable) {
        steps.first().into_iter().for_each(|table| self.add_candidate(table, filling.clone()));
        self.preparation.steps.extend(steps);
    }

    /// Adds a candidate that keeps how a step's new rows differ from its live ones. Returns the
    /// relations that will hold that: one, or the old rows and the new if their columns differ.
    pub fn compare(&mut self, name: &str) -> Vec<Relation> {
        let stream_of = |step: &Step| Some((step.relation.as_ref()?.node, step.stream.clone()?));
        let new = self.preparation.steps.iter().find(|step| step.name == name).and_then(stream_of);
        let old = self.live.steps.iter().find(|step| step.name == name).and_then(stream_of);
        let label = format!("{name} (compared)");
        self.builder.set_step(&label, true);
        let old = old.and_then(|(node, _)| recompute::rows_of(self.live, node, &mut self.builder));
        let [old, new] = [old, new.map(|(_, stream)| stream)].map(|rows| {
            let rows = rows?;
            Some(self.builder.project(&rows, &crate::relation::visible(&rows.columns)))
        });
        let relations = match (&old, &new) {
            (Some(old), Some(new)) if old.columns == new.columns => {
                vec![readers::difference(Some(old), Some(new), &mut self.builder)]
            }
            _ => {
                let old = old.map(|old| readers::difference(Some(&old), None, &mut self.builder));
                let new = new.map(|new| readers::difference(None, Some(&new), &mut self.builder));
                old.into_iter().chain(new).collect()
            }
        };
        let nodes = self.builder.take_nodes();
        self.add_candidate(&Step { name: label, ..Step::default() }, nodes);
        relations
    }

    fn add_candidate(&mut self, step: &Step, mut nodes: Vec<Node>) {
        if nodes.is_empty() {
            return;
        }
        nodes.iter_mut().for_each(|node| node.step.push_str(CANDIDATE_SUFFIX));
        let name = format!("{}{CANDIDATE_SUFFIX}", step.name);
        let candidate = Step { name, kind: step.kind, nodes, ..Step::default() };
        self.preparation.candidates.push(candidate);
    }
}
