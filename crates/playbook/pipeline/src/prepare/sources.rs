//! Gives candidates their own copy of a source that they read directly, so that the live steps get
//! none of the rows that are read for them. The copy takes the original's place at the switch.

use std::collections::{HashMap, HashSet};

use noetl_plan::Builder;
use noetl_proto::{Node, Step, StepKind, node::Op};

#[derive(Default)]
pub(super) struct Copies {
    /// The original node, by its copy.
    originals: HashMap<u64, u64>,
    /// The copies that have readers which get no rows until the switch.
    shared: HashSet<u64>,
}

impl Copies {
    pub(super) fn is_shared(&self, copy: u64) -> bool {
        self.shared.contains(&copy)
    }

    /// For a step whose reads add up, and that would hold a second read's rows twice.
    pub(super) fn attach_to_originals(&self, nodes: &mut [Node]) {
        for (copy, original) in &self.originals {
            nodes.iter_mut().for_each(|node| renumber(node, *copy, *original));
        }
    }
}

/// A source that sends only what is new has been rebuilt already, with all its readers.
pub(super) fn copy(
    steps: &mut [Step],
    rebuilt: &mut HashSet<String>,
    builder: &mut Builder,
) -> Copies {
    let mut copies = Copies::default();
    for index in 0..steps.len() {
        let source = &steps[index];
        let is_kept = source.kind() == StepKind::Source && !rebuilt.contains(&source.name);
        let Some(original) = source.stream.as_ref().filter(|_| is_kept).map(|own| own.node) else {
            continue;
        };
        let reads_it = |step: &&Step| {
            step.nodes.iter().flat_map(|node| &node.inputs).any(|input| input.node == original)
        };
        let (filled, waiting): (Vec<_>, Vec<_>) = (steps.iter().filter(reads_it))
            .partition(|reader| rebuilt.contains(&reader.name) && !reader.irreplaceable);
        if filled.is_empty() {
            continue;
        }
        let copy = builder.fresh_id();
        copies.originals.insert(copy, original);
        copies.shared.extend((!waiting.is_empty()).then_some(copy));
        rebuilt.insert(source.name.clone());
        steps[index].stream.get_or_insert_default().node = copy;
        let nodes = steps.iter_mut().flat_map(|step| &mut step.nodes);
        nodes.for_each(|node| renumber(node, original, copy));
    }
    copies
}

fn renumber(node: &mut Node, from: u64, to: u64) {
    let source = match &mut node.op {
        Some(Op::Decode(decode)) => Some(&mut decode.source_node),
        Some(Op::Table(table)) => Some(&mut table.source_node),
        _ => None,
    };
    let inputs = node.inputs.iter_mut().map(|input| &mut input.node);
    inputs.chain(source).chain([&mut node.id]).filter(|id| **id == from).for_each(|id| *id = to);
}
