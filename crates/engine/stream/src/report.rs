//! Adds actors' reports of one barrier together.

use std::collections::BTreeMap;

use noetl_pb::BarrierReport;

pub(crate) fn merge(into: &mut BarrierReport, other: BarrierReport) {
    into.complete &= other.complete;
    into.preparing |= other.preparing;
    into.busy_nodes.extend(other.busy_nodes);
    into.errors.extend(other.errors);
    into.unfinished_nodes.extend(other.unfinished_nodes);
    into.referred_relations.extend(other.referred_relations);
    into.abandoned_nodes.extend(other.abandoned_nodes);
    into.ahead_nodes.extend(other.ahead_nodes);
    combine(&mut into.cpu_micros, other.cpu_micros, u64::saturating_add);
    combine(&mut into.rows, other.rows, u64::saturating_add);
    combine(&mut into.log_bytes, other.log_bytes, u64::saturating_add);
    combine(&mut into.blocked_micros, other.blocked_micros, u64::max);
    combine(&mut into.busy_micros, other.busy_micros, u64::max);
    combine(&mut into.followed, other.followed, u64::max);
    combine(&mut into.watermarks, other.watermarks, i64::max);
}

fn combine<V: Copy>(into: &mut BTreeMap<u64, V>, other: BTreeMap<u64, V>, with: fn(V, V) -> V) {
    for (node, value) in other {
        into.entry(node).and_modify(|held| *held = with(*held, value)).or_insert(value);
    }
}
