//! Rewrites that make a plan cheaper to maintain.

mod join_order;
mod prune;
mod pushdown;
mod reuse;

pub(crate) use prune::prune;

use crate::{import::Query, rel::Ids};

pub(crate) fn optimize(query: &mut Query) {
    let sorted_by = query.order.iter().map(|key| key.column);
    let needed: Ids = query.outputs.iter().copied().chain(sorted_by).collect();
    query.rel.update(|rel| prune(pushdown::push(prune(rel, &needed), Vec::new()), &needed));
    if query.opaque.is_none() {
        reuse::reuse(&mut query.rel, &mut query.columns);
    }
}
