//! Computes again all that a live node has emitted, from the stored relations above it.

use std::collections::HashMap;

use noetl_pb::{Backfill, Input, Node, Pipeline, Stream, node::Op};
use noetl_plan::Builder;

/// A stream of the node's rows, and then of its changes. `None` if they come from a source or a
/// lookup join with nothing stored between. The builder must go on past errors, as the live nodes may have.
pub(super) fn rows_of(live: &Pipeline, node: u64, builder: &mut Builder) -> Option<Stream> {
    let nodes: HashMap<u64, &Node> = live.nodes().map(|node| (node.id, node)).collect();
    let Node { columns, single, .. } = *nodes.get(&node)?;

    let (mut needed, mut pending) = (HashMap::new(), vec![node]);
    while let Some(id) = pending.pop() {
        let node = *nodes.get(&id)?;
        let is_lookup = matches!(&node.op, Some(Op::TemporalJoin(join)) if join.as_of.is_none());
        if is_lookup || matches!(node.op, Some(Op::Decode(_) | Op::Follow(_))) {
            return None;
        }
        if needed.insert(id, 0).is_none() && !node.stores_relation() {
            pending.extend(node.inputs.iter().map(|input| input.node));
        }
    }
    let mut copies = needed;
    for original in live.nodes() {
        if !copies.contains_key(&original.id) {
            continue;
        }
        let copied = |input: &Input| Input { node: copies[&input.node], ..input.clone() };
        let backfill = |layout: &Option<_>| {
            let op = Op::Backfill(Backfill { layout: layout.clone(), relation_node: original.id });
            (op, vec![Input::local(original.id)])
        };
        let (op, inputs) = match original.op.as_ref()? {
            Op::Table(table) => backfill(&table.layout),
            Op::Materialize(stored) => backfill(&stored.layout),
            // These pass on just what the relation above them stores.
            Op::Backfill(_) | Op::Watermark(_) => {
                let above = copied(original.inputs.first()?).node;
                copies.insert(original.id, above);
                continue;
            }
            op => (op.clone(), original.inputs.iter().map(copied).collect()),
        };
        let copy = builder.add(op, inputs, original.columns.clone(), original.single);
        copies.insert(original.id, copy);
    }
    let (columns, single) = (columns.clone(), *single);
    Some(Stream { node: copies[&node], columns, single, ..Stream::default() })
}
