//! Taps: change logs that a pipeline keeps of a relation, for a reader outside it.

use noetl_core::Result;
use noetl_plan::Builder;
use noetl_proto::{Input, Log, Node, SinkFeed, Step, StepKind, node::Op};

use crate::relation::{backfill_node, stored};

const SUBSCRIBER: &str = "subscriber:";

/// A tap for a subscriber. `block` is reserved from meta, and names the subscription.
pub fn for_subscriber(block: u64, of: &Step) -> Result<Step> {
    new(&mut crate::builder(block), format!("{SUBSCRIBER}{block}"), of)
}

/// The subscription that a step is the tap of, if any.
pub fn subscription(step: &Step) -> Option<u64> {
    step.name.strip_prefix(SUBSCRIBER).filter(|_| step.kind() == StepKind::Tap)?.parse().ok()
}

/// A tap for a view made over SQL.
pub(crate) fn for_view(builder: &mut Builder, view: &str, of: &Step) -> Result<Step> {
    let name = format!("view:{view}:{}:{}", of.name, builder.fresh_id());
    new(builder, name, of)
}

fn new(builder: &mut Builder, name: String, of: &Step) -> Result<Step> {
    let (relation, stream) = stored(of)?;
    let backfill = backfill_node(builder.fresh_id(), &name, relation, stream);
    let log = Node {
        id: builder.fresh_id(),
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
