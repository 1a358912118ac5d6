//! Prints a plan as a tree for each step, with results above what they are made from.

mod describe;

use std::collections::{BTreeMap, HashMap, HashSet};

use noetl_pb::{Column, Input, Node, Route, Step, StepKind, node::Op};

use self::describe::{describe, names};

/// `around` are steps that these may read, and `places` says where each sink writes, by its name.
pub fn explain(steps: &[Step], around: &[Step], places: &BTreeMap<String, String>) -> String {
    let nodes: Vec<_> = steps.iter().flat_map(|step| &step.nodes).collect();
    let sinks = steps.iter().filter(|step| step.kind() == StepKind::Sink).filter_map(|step| {
        let feed = step.sink.as_ref()?;
        let is_log = step.nodes.iter().any(|node| matches!(node.op, Some(Op::Log(_))));
        let verb = match (&feed.snapshot, is_log) {
            (Some(_), _) => "Write all rows",
            (None, true) => "Send the changes",
            (None, false) => return None,
        };
        let place = places.get(&step.name).map(|place| format!(": {place}")).unwrap_or_default();
        Some((feed.node, format!("{verb} to the target{place}")))
    });
    let known = around.iter().flat_map(|step| &step.nodes).chain(nodes.iter().copied());
    print(&nodes, known.map(|node| (node.id, node)).collect(), sinks.collect())
}

fn print<'a>(
    nodes: &[&'a Node],
    by_id: HashMap<u64, &'a Node>,
    sinks: HashMap<u64, String>,
) -> String {
    let mut readers: HashMap<u64, Vec<&str>> = HashMap::new();
    for node in nodes {
        node.inputs
            .iter()
            .for_each(|input| readers.entry(input.node).or_default().push(&node.step));
    }
    let mut printer =
        Printer { by_id, readers, sinks, labels: HashMap::new(), text: String::new() };
    let mut steps = HashSet::new();
    for step in nodes.iter().map(|node| &node.step).filter(|step| steps.insert(*step)) {
        if !step.is_empty() {
            let gap = if printer.text.is_empty() { "" } else { "\n" };
            printer.text += &format!("{gap}{step}:\n");
        }
        for node in nodes.iter().filter(|node| node.step == *step) {
            if printer.readers_within(node) == 0 {
                printer.tree(node, if step.is_empty() { "" } else { "  " });
            }
        }
    }
    printer.text
}

struct Printer<'a> {
    by_id: HashMap<u64, &'a Node>,
    /// The step of each node that reads this one.
    readers: HashMap<u64, Vec<&'a str>>,
    /// What to say of the last node of each sink.
    sinks: HashMap<u64, String>,
    /// A node with several readers is printed once, and referred to by a number afterwards.
    labels: HashMap<u64, usize>,
    text: String,
}

impl<'a> Printer<'a> {
    fn readers_within(&self, node: &Node) -> usize {
        self.readers.get(&node.id).into_iter().flatten().filter(|step| **step == node.step).count()
    }

    fn columns(&self, input: &Input) -> &'a [Column] {
        self.by_id.get(&input.node).map_or(&[], |node| &node.columns)
    }

    fn tree(&mut self, root: &'a Node, margin: &str) {
        self.text += margin;
        let mut pending = self.node(root, margin);
        while let Some((input, margin, is_last)) = pending.pop() {
            let route = match input.route() {
                Route::Local => String::new(),
                Route::Hash => format!("[by {}] ", names(self.columns(input), &input.hash_columns)),
                Route::Gather => "[gather] ".to_owned(),
                Route::Broadcast => "[broadcast] ".to_owned(),
                Route::Spread => "[spread] ".to_owned(),
            };
            self.text += &format!("{margin}{} {route}", if is_last { "└─" } else { "├─" });
            match (self.by_id.get(&input.node), self.labels.get(&input.node)) {
                (None, _) => self.text += "from a stored relation\n",
                (Some(node), _) if node.step != root.step => {
                    self.text += &format!("from {}\n", node.step);
                }
                (_, Some(label)) => self.text += &format!("same as #{label}\n"),
                (Some(&node), None) => {
                    let margin = format!("{margin}{}", if is_last { "   " } else { "│  " });
                    pending.extend(self.node(node, &margin));
                }
            }
        }
    }

    /// Ends the line with the node, and gives its inputs last first.
    fn node(&mut self, node: &'a Node, margin: &str) -> Vec<(&'a Input, String, bool)> {
        if self.readers_within(node) > 1 {
            let label = self.labels.len() + 1;
            self.labels.insert(node.id, label);
            self.text += &format!("#{label} ");
        }
        let inputs: Vec<_> = node.inputs.iter().map(|input| self.columns(input)).collect();
        self.text += &self.sinks.get(&node.id).cloned().unwrap_or_else(|| describe(node, &inputs));
        self.text.push('\n');
        let branch = |(from_last, input)| (input, margin.to_owned(), from_last == 0);
        node.inputs.iter().rev().enumerate().map(branch).collect()
    }
}
