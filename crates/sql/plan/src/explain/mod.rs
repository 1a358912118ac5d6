//! Prints a plan as a tree for each step, with results above what they are made from.

mod describe;

use std::collections::{HashMap, HashSet};

use noetl_proto::{Column, Input, Node, Route, Step};

use self::describe::{describe, names};

pub fn explain(nodes: &[Node]) -> String {
    print(nodes, HashSet::new())
}

/// As [`explain`], and it also knows which sinks write their whole target.
pub fn explain_steps(steps: &[Step]) -> String {
    let nodes: Vec<_> = steps.iter().flat_map(|step| step.nodes.clone()).collect();
    let feeds = steps.iter().filter_map(|step| step.sink.as_ref());
    print(&nodes, feeds.filter(|feed| feed.snapshot.is_some()).map(|feed| feed.node).collect())
}

fn print(nodes: &[Node], rewrites: HashSet<u64>) -> String {
    let mut readers: HashMap<u64, Vec<&str>> = HashMap::new();
    for node in nodes {
        node.inputs
            .iter()
            .for_each(|input| readers.entry(input.node).or_default().push(&node.step));
    }
    let by_id = nodes.iter().map(|node| (node.id, node)).collect();
    let mut printer =
        Printer { by_id, readers, rewrites, labels: HashMap::new(), text: String::new() };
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
    /// The Discard nodes that only tell a sink when to write its target again.
    rewrites: HashSet<u64>,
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
        match self.rewrites.contains(&node.id) {
            true => self.text += "Write all rows to the target",
            false => self.text += &describe(node, &inputs),
        }
        self.text.push('\n');
        let branch = |(from_last, input)| (input, margin.to_owned(), from_last == 0);
        node.inputs.iter().rev().enumerate().map(branch).collect()
    }
}
