//! Taps: steps that log a relation's changes, for a reader outside its pipeline.

use noetl_core::{Error, Result};
use noetl_pb::{
    Backfill, Follow, Input, Log, Node, Relation, SinkFeed, Step, StepKind, Stream, node::Op,
};

/// A step's relation and stream, if it stores rows.
pub fn stored(step: &Step) -> Result<(&Relation, &Stream)> {
    step.relation.as_ref().zip(step.stream.as_ref()).ok_or_else(|| {
        Error::invalid(format!("`{}` stores no rows, so it cannot be read from here", step.name))
    })
}

/// The Backfill that gives a late reader a relation's rows and then its changes.
pub fn backfill_node(id: u64, label: &str, relation: &Relation, stream: &Stream) -> Node {
    Node {
        id,
        step: label.to_owned(),
        inputs: vec![Input::local(relation.node)],
        columns: stream.columns.clone(),
        single: stream.single,
        continue_on_error: false,
        locale: String::new(),
        op: Some(Op::Backfill(Backfill {
            layout: relation.layout.clone(),
            relation_node: relation.node,
        })),
    }
}

/// A tap on a step. Its nodes have the ids `log_node - 1` and `log_node`.
pub fn new(name: String, of: &Step, log_node: u64) -> Result<Step> {
    let (relation, stream) = stored(of)?;
    let backfill = backfill_node(log_node - 1, &name, relation, stream);
    let log = Node {
        id: log_node,
        step: name.clone(),
        inputs: vec![Input::local(backfill.id)],
        single: stream.single,
        op: Some(Op::Log(Log {})),
        ..Node::default()
    };
    Ok(Step {
        name,
        kind: StepKind::Tap.into(),
        upstream: vec![of.name.clone()],
        sink: Some(SinkFeed {
            node: log.id,
            columns: stream.columns.clone(),
            ..SinkFeed::default()
        }),
        nodes: vec![backfill, log],
        ..Step::default()
    })
}

/// The change logs of other pipelines that a step reads.
pub fn follows(step: &Step) -> impl Iterator<Item = &Follow> {
    step.nodes.iter().filter_map(|node| match &node.op {
        Some(Op::Follow(follow)) => Some(follow),
        _ => None,
    })
}

/// Whether a step is the tap whose log a Follow node reads.
pub fn feeds(tap: &Step, follow: &Follow) -> bool {
    tap.sink.as_ref().is_some_and(|feed| feed.node == follow.log_node)
}

/// Whether a tap logs nothing more, since its relation has changed shape. The sink that reads it
/// keeps the old rows until it has been planned again.
pub fn is_frozen(tap: &Step) -> bool {
    tap.nodes.iter().all(|node| node.inputs.is_empty())
}
