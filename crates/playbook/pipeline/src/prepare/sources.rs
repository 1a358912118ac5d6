//! Gives candidates their own copy of a source that they read directly, so that the live steps get
//! none of the rows that are read for them.
//!
//! If all the source's readers are filled that way, the copy takes its place at the switch. If not,
//! the original stays and is read after the switch. Tables then move to it, as they can take a second
//! read. A view with no table before it would count those rows twice, so it stays on the copy.

use std::collections::HashSet;

use noetl_plan::Builder;
use noetl_proto::{Node, Step, StepKind, decode::Control, node::Op};

/// The copy of a source that stays.
struct SourceCopy {
    source: String,
    original: u64,
    node: Node,
    /// The steps that it fills.
    readers: HashSet<String>,
}

#[derive(Default)]
pub(super) struct Copies(Vec<SourceCopy>);

impl Copies {
    /// A source that sends only what is new has been rebuilt already, with all its readers.
    pub(super) fn make(
        steps: &mut [Step],
        rebuilt: &mut HashSet<String>,
        builder: &mut Builder,
    ) -> Self {
        let mut copies = Vec::new();
        for index in 0..steps.len() {
            let source = &steps[index];
            let is_kept = source.kind() == StepKind::Source && !rebuilt.contains(&source.name);
            let is_read = |node: &&Node| is_kept && matches!(node.op, Some(Op::Read(_)));
            let Some(read) = source.nodes.iter().find(is_read) else { continue };
            let (original, drains) = (read.id, source.sink.is_some());
            let reads_it = |step: &&Step| {
                step.nodes.iter().flat_map(|node| &node.inputs).any(|input| input.node == original)
            };
            let (filled, waiting): (Vec<_>, Vec<_>) =
                steps.iter().filter(reads_it).partition(|reader| {
                    rebuilt.contains(&reader.name)
                        && !drains
                        && !reader.nodes.iter().any(Node::keeps_every_read)
                });
            if filled.is_empty() {
                continue;
            }
            let copy = SourceCopy {
                source: source.name.clone(),
                original,
                node: Node { id: builder.fresh_id(), ..read.clone() },
                readers: filled.iter().map(|reader| reader.name.clone()).collect(),
            };
            if waiting.is_empty() {
                copy.replace_original(steps);
                rebuilt.insert(copy.source);
            } else {
                copy.keep_for_views(steps);
                copies.push(copy);
            }
        }
        Self(copies)
    }

    /// The copy that runs beside a source which stays.
    pub(super) fn of(&self, source: &Step) -> Option<Node> {
        self.0.iter().find(|copy| copy.source == source.name).map(|copy| copy.node.clone())
    }

    /// Makes a step's candidate read the copies that fill it.
    pub(super) fn attach(&self, step: &Step, candidate: &mut [Node]) {
        for copy in self.0.iter().filter(|copy| copy.readers.contains(&step.name)) {
            candidate.iter_mut().for_each(|node| copy.attach(node));
        }
    }
}

impl SourceCopy {
    fn replace_original(&self, steps: &mut [Step]) {
        for step in steps {
            if step.name == self.source {
                step.stream.get_or_insert_default().node = self.node.id;
                step.nodes = vec![self.node.clone()];
            }
            step.nodes.iter_mut().for_each(|node| self.attach(node));
        }
    }

    fn keep_for_views(&self, steps: &mut [Step]) {
        let has_no_table = |node: &&mut Node| {
            matches!(&node.op, Some(Op::Decode(decode))
                if decode.source_node == self.original && decode.control() == Control::None)
        };
        let readers = steps.iter_mut().filter(|step| self.readers.contains(&step.name));
        let parsers: Vec<_> =
            readers.flat_map(|step| &mut step.nodes).filter(has_no_table).collect();
        if parsers.is_empty() {
            return;
        }
        parsers.into_iter().for_each(|node| self.attach(node));
        let source = steps.iter_mut().find(|step| step.name == self.source);
        source.into_iter().for_each(|source| source.nodes.insert(0, self.node.clone()));
    }

    fn attach(&self, node: &mut Node) {
        let source = match &mut node.op {
            Some(Op::Decode(decode)) => Some(&mut decode.source_node),
            Some(Op::Table(table)) => Some(&mut table.source_node),
            _ => None,
        };
        let inputs = node.inputs.iter_mut().map(|input| &mut input.node);
        inputs.chain(source).filter(|id| **id == self.original).for_each(|id| *id = self.node.id);
    }
}
