//! Cuts a plan into fragments: groups of nodes that one actor runs with no channel between them.
//!
//! A node's depth is the most exchanges on any path to it. Only nodes of equal depth are fused, so
//! channels always lead deeper, fragments form no cycle, and aligning barriers cannot deadlock.

use std::sync::Arc;

use foldhash::HashMap;
use noetl_core::{Error, Result};
use noetl_pb::{Input, Node, Route};

#[derive(Default)]
pub(crate) struct Fragments {
    /// Each fragment's nodes, in plan order.
    pub(crate) members: Vec<Vec<Arc<Node>>>,
    /// By node: its fragment, and its position there.
    placed: HashMap<u64, (usize, usize)>,
}

impl Fragments {
    pub(crate) fn of(nodes: &[Arc<Node>]) -> Result<Self> {
        let mut index_of: HashMap<u64, usize> = HashMap::default();
        let mut depths: Vec<usize> = Vec::new();
        let mut parents: Vec<usize> = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let mut inputs = Vec::new();
            for input in &node.inputs {
                let from = *index_of.get(&input.node).ok_or_else(|| {
                    Error::internal(format!("node {} reads unknown node {}", node.id, input.node))
                })?;
                inputs.push((from, stays_in_slot(input, &nodes[from], node)?));
            }
            let depth =
                inputs.iter().map(|(from, local)| depths[*from] + usize::from(!local)).max();
            depths.push(depth.unwrap_or(0));
            parents.push(index);
            for (from, local) in inputs {
                if local && depths[from] == depths[index] {
                    // The earlier root stays one, which keeps the paths to it short.
                    let (theirs, own) = (root_of(&parents, from), root_of(&parents, index));
                    parents[theirs.max(own)] = theirs.min(own);
                }
            }
            index_of.insert(node.id, index);
        }

        let mut fragments = Self { members: Vec::new(), placed: HashMap::default() };
        let mut numbers: HashMap<usize, usize> = HashMap::default();
        for (index, node) in nodes.iter().enumerate() {
            let number = *numbers.entry(root_of(&parents, index)).or_insert_with(|| {
                fragments.members.push(Vec::new());
                fragments.members.len() - 1
            });
            fragments.placed.insert(node.id, (number, fragments.members[number].len()));
            fragments.members[number].push(node.clone());
        }
        Ok(fragments)
    }

    pub(crate) fn node(&self, id: u64) -> &Arc<Node> {
        self.find(id).expect("every input is in the plan")
    }

    pub(crate) fn find(&self, id: u64) -> Option<&Arc<Node>> {
        self.placed.get(&id).map(|(fragment, position)| &self.members[*fragment][*position])
    }

    /// A node's position in its fragment.
    pub(crate) fn position(&self, id: u64) -> usize {
        self.placed[&id].1
    }

    /// Whether an edge lies inside one fragment.
    pub(crate) fn fused(&self, from: u64, to: u64) -> bool {
        self.placed[&from].0 == self.placed[&to].0
    }
}

fn stays_in_slot(input: &Input, from: &Node, to: &Node) -> Result<bool> {
    match input.route() {
        Route::Local if from.single != to.single => Err(Error::internal(format!(
            "the local edge from node {} to node {} joins a single node and a parallel one",
            from.id, to.id
        ))),
        Route::Local => Ok(true),
        _ => Ok(from.single && to.single),
    }
}

fn root_of(parents: &[usize], mut index: usize) -> usize {
    while parents[index] != index {
        index = parents[index];
    }
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(id: u64, inputs: Vec<Input>) -> Arc<Node> {
        Arc::new(Node { id, inputs, ..Node::default() })
    }

    #[test]
    fn a_local_edge_that_skips_an_exchange_is_not_fused() {
        let nodes = [
            node(1, vec![]),
            node(2, vec![Input::local(1)]),
            node(3, vec![Input::hashed(2, vec![0])]),
            node(4, vec![Input::local(1), Input::local(3)]),
        ];
        let members = Fragments::of(&nodes).unwrap().members;
        let ids: Vec<Vec<u64>> = members.iter().map(|f| f.iter().map(|n| n.id).collect()).collect();
        assert_eq!(ids, [[1, 2], [3, 4]]);
    }
}
