//! Taps: change logs that a pipeline keeps of a relation, for a reader outside it.

use noetl_core::Result;
use noetl_pb::{Column, Follow, Pipeline, Step, StepKind, Stream, TimeBound, node::Op};
use noetl_plan::Builder;

use crate::relation::stored;

const SUBSCRIBER: &str = "subscriber:";

/// A tap for a subscriber. `block` is reserved from meta, and names the subscription.
pub fn for_subscriber(block: u64, of: &Step) -> Result<Step> {
    let log_node = reserve_ids(&mut crate::builder(block));
    noetl_catalog::tap::new(format!("{SUBSCRIBER}{block}"), of, log_node)
}

/// The subscription that a step is the tap of, if any.
pub fn subscription(step: &Step) -> Option<u64> {
    step.name.strip_prefix(SUBSCRIBER).filter(|_| step.kind() == StepKind::Tap)?.parse().ok()
}

/// Every row of a step of another pipeline, and then its changes. The catalog adds the tap when the
/// plan is stored.
pub(crate) fn follow(builder: &mut Builder, pipeline: &Pipeline, step: &Step) -> Result<Stream> {
    let (relation, stream) = stored(step)?;
    // A playbook's step may be edited, which would send rows from behind its watermark.
    let bound = stream.bounds.first().filter(|_| pipeline.connector.is_some());
    let follow = Follow {
        pipeline: pipeline.id,
        log_node: reserve_ids(builder),
        relation_node: relation.node,
        watermark_node: bound.and_then(|bound| bound.watermark_nodes.first()).map_or(0, |id| *id),
    };
    let Stream { columns, key, append_only, .. } = stream.clone();
    let node = builder.add(Op::Follow(follow), Vec::new(), columns.clone(), true);
    let bounds = bound.map(|bound| TimeBound { watermark_nodes: vec![node], ..bound.clone() });
    let bounds = bounds.into_iter().collect();
    Ok(Stream { node, columns, key, append_only, single: true, bounds, ..Stream::default() })
}

/// Takes the two ids of a tap's nodes, and returns its log's.
fn reserve_ids(builder: &mut Builder) -> u64 {
    builder.fresh_id();
    builder.fresh_id()
}

/// The visible columns, and the key if it has only those: all that a sink's target can tell.
pub fn shown_shape(stream: &Stream) -> (Vec<&Column>, Option<Vec<&Column>>) {
    let key = stream.key.as_ref().and_then(|key| {
        let column = |at: &u32| stream.columns.get(*at as usize).filter(|column| !column.hidden);
        key.columns.iter().map(column).collect()
    });
    (stream.columns.iter().filter(|column| !column.hidden).collect(), key)
}
