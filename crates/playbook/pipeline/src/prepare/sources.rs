//! Gives candidates their own copy of a source that they read directly, so that the live steps get
//! none of the rows that are read for them.
//!
//! If all the source's readers are filled that way, the copy takes its place at the switch. If not,
//! the original stays and is read after the switch. Tables then move to it, as they can take a second
//! read. A view with no table before it would count those rows twice, so it stays on the copy.

use std::collections::HashSet;

use noetl_pb::{Node, Step, StepKind, decode::Control, node::Op};
use noetl_plan::Builder;

/// The copy of a source that stays.
struct SourceCopy {
    source: String,
    /// The ids of its Read, and of any FetchInputs after that.
    originals: Vec<u64>,
    nodes: Vec<Node>,
    /// The steps that it fills.
    readers: HashSet<String>,
}

#[derive(Default)]
pub(super) struct Copies(Vec<SourceCopy>);

impl Copies {
    /// A source that sends only what is new has been rebuilt already, with all its readers, unless
    /// it is a capture, whose Read fills each reader by itself.
    pub(super) fn make(
        steps: &mut [Step],
        rebuilt: &mut HashSet<String>,
        builder: &mut Builder,
    ) -> Self {
        let mut copies = Vec::new();
        for index in 0..steps.len() {
            let source = &steps[index];
            let is_kept = source.kind() == StepKind::Source
                && !rebuilt.contains(&source.name)
                && source.capture_json.is_empty();
            let reads =
                |node: &&Node| is_kept && matches!(node.op, Some(Op::Read(_) | Op::FetchInputs(_)));
            let own: Vec<&Node> = source.nodes.iter().filter(reads).collect();
            let Some(last) = own.last() else { continue };
            let drains = source.sink.is_some();
            let reads_it = |step: &&Step| {
                step.nodes.iter().flat_map(|node| &node.inputs).any(|input| input.node == last.id)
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
            let mut copy = SourceCopy {
                source: source.name.clone(),
                originals: own.iter().map(|node| node.id).collect(),
                nodes: own
                    .into_iter()
                    .map(|node| Node { id: builder.fresh_id(), ..node.clone() })
                    .collect(),
                readers: filled.iter().map(|reader| reader.name.clone()).collect(),
            };
            let mut nodes = copy.nodes.clone();
            nodes.iter_mut().for_each(|node| copy.attach(node));
            copy.nodes = nodes;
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
    pub(super) fn of(&self, source: &Step) -> Option<Vec<Node>> {
        self.0.iter().find(|copy| copy.source == source.name).map(|copy| copy.nodes.clone())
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
                step.stream.get_or_insert_default().node = self.nodes[0].id;
                step.nodes = self.nodes.clone();
            }
            step.nodes.iter_mut().for_each(|node| self.attach(node));
        }
    }

    fn keep_for_views(&self, steps: &mut [Step]) {
        let has_no_table = |node: &&mut Node| {
            matches!(&node.op, Some(Op::Decode(decode))
                if decode.source_node == self.originals[0] && decode.control() == Control::None)
        };
        let readers = steps.iter_mut().filter(|step| self.readers.contains(&step.name));
        let parsers: Vec<_> =
            readers.flat_map(|step| &mut step.nodes).filter(has_no_table).collect();
        if parsers.is_empty() {
            return;
        }
        parsers.into_iter().for_each(|node| self.attach(node));
        let source = steps.iter_mut().find(|step| step.name == self.source);
        source.into_iter().for_each(|source| _ = source.nodes.splice(..0, self.nodes.clone()));
    }

    fn attach(&self, node: &mut Node) {
        let source = match &mut node.op {
            Some(Op::Decode(decode)) => Some(&mut decode.source_node),
            Some(Op::Table(table)) => Some(&mut table.source_node),
            Some(Op::FetchInputs(fetch)) => Some(&mut fetch.source_node),
            _ => None,
        };
        let inputs = node.inputs.iter_mut().map(|input| &mut input.node);
        for id in inputs.chain(source) {
            let copied = self.originals.iter().position(|original| original == id);
            *id = copied.map_or(*id, |at| self.nodes[at].id);
        }
    }
}
