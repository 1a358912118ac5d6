//! Finds the readers that can share a relation's change log, and adds the nodes that write those logs.
//!
//! Such a node is in no stored plan. It exists for as long as the relation has such a reader.

use std::collections::{BTreeMap, HashMap};

use noetl_pb::{Input, Log, Node, Pipeline, Step, expr::Kind, node::Op};

use crate::changelog::Reference;

/// A writer's id is its relation's with this bit flipped, which meta never hands out.
const WRITER_BIT: u64 = 1 << 63;

pub(super) struct Reader {
    pub(super) reference: Reference,
    /// Until its backfill has ended, it gets other rows than the relation emits.
    pub(super) backfills: bool,
}

#[derive(Default)]
pub(crate) struct RelationLogs {
    /// By Log node.
    readers: HashMap<u64, Reader>,
    /// By relation.
    writers: BTreeMap<u64, Node>,
}

impl RelationLogs {
    pub(super) fn of(pipeline: &Pipeline) -> Self {
        let mut logs = Self::default();
        let mut nodes = None;
        for log in pipeline.nodes().filter(|node| matches!(node.op, Some(Op::Log(_)))) {
            let nodes = nodes.get_or_insert_with(|| pipeline.nodes().map(|n| (n.id, n)).collect());
            let Some((relation, reader)) = trace(log, nodes) else { continue };
            logs.readers.insert(log.id, reader);
            logs.writers.entry(relation.id).or_insert_with(|| Node {
                id: relation.id ^ WRITER_BIT,
                step: relation.step.clone(),
                inputs: vec![Input::local(relation.id)],
                single: relation.single,
                op: Some(Op::Log(Log {})),
                ..Node::default()
            });
        }
        logs
    }

    /// To be run after the plan's own steps.
    pub(crate) fn writers(&self) -> Step {
        Step { nodes: self.writers.values().cloned().collect(), ..Step::default() }
    }

    pub(super) fn reader(&self, log: u64) -> Option<&Reader> {
        self.readers.get(&log)
    }

    /// The relation whose log a node writes, if it is a writer.
    pub(super) fn written_by(&self, node: u64) -> Option<u64> {
        Some(node ^ WRITER_BIT).filter(|relation| self.writers.contains_key(relation))
    }
}

/// The relation above a log, if the log gets all its visible columns and runs in the same actors.
fn trace<'a>(log: &'a Node, nodes: &HashMap<u64, &'a Node>) -> Option<(&'a Node, Reader)> {
    let above = |node: &Node| match &node.inputs[..] {
        [input] if *input == Input::local(input.node) => nodes.get(&input.node).copied(),
        _ => None,
    };
    let (mut node, mut backfills) = (above(log)?, false);
    let mut columns: Vec<u32> = (0..node.columns.len() as u32).collect();
    while !node.stores_relation() {
        match node.op.as_ref()? {
            Op::Backfill(_) => backfills = true,
            Op::Project(project) => {
                for column in &mut columns {
                    let Some(Kind::Column(input)) = project.exprs.get(*column as usize)?.kind
                    else {
                        return None;
                    };
                    *column = input;
                }
            }
            _ => return None,
        }
        node = above(node)?;
    }
    let has_all = (0..).zip(&node.columns).all(|(at, own)| own.hidden || columns.contains(&at));
    let reference = Reference { relation: node.id, columns };
    (has_all && node.single == log.single).then_some((node, Reader { reference, backfills }))
}
