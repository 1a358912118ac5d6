//! Drops the columns, calls and joins whose results nothing uses.

use crate::rel::{Ids, Kind, Op, Rel};

pub(crate) fn prune(rel: Rel, needed: &Ids) -> Rel {
    visit(rel, &mut needed.clone())
}

/// Every user of a column is visited before its definition, so one growing set is enough.
fn visit(mut rel: Rel, needed: &mut Ids) -> Rel {
    let is_unused = match &mut rel.op {
        Op::Scan { columns, .. } => {
            columns.retain(|(id, _)| needed.contains(id));
            false
        }
        Op::Values { columns, rows } => {
            retain_columns(columns, rows, needed);
            false
        }
        Op::Union { columns, sources } => {
            retain_columns(columns, sources, needed);
            false
        }
        Op::Aggregate { group, calls } => {
            calls.retain(|(id, _)| needed.contains(id));
            if group.is_empty() && calls.is_empty() {
                return Rel::default();
            }
            false
        }
        Op::TopN { rank, .. } => {
            rank.take_if(|id| !needed.contains(id));
            false
        }
        Op::Map(definitions) => {
            definitions.retain(|(id, _)| needed.contains(id));
            definitions.is_empty()
        }
        Op::Window { calls, .. } => {
            calls.retain(|(id, _)| needed.contains(id));
            calls.is_empty()
        }
        Op::Filter(predicates) => predicates.is_empty(),
        Op::Join(Kind::Mark(mark), _) => !needed.contains(mark),
        Op::Join(kind @ (Kind::Inner | Kind::Left), on) => {
            let right = &rel.inputs[1];
            right.outputs().is_disjoint(needed)
                && match kind {
                    Kind::Left => right.is_unique_given(&Ids::new(), on),
                    _ => on.is_empty() && right.is_one_row(),
                }
        }
        _ => false,
    };
    if is_unused {
        return visit(rel.inputs.swap_remove(0), needed);
    }
    needed.extend(rel.op.uses());
    rel.inputs.iter_mut().for_each(|input| input.update(|input| visit(input, needed)));
    rel
}

fn retain_columns<T>(columns: &mut Vec<u32>, rows: &mut [Vec<T>], needed: &Ids) {
    for row in rows {
        let mut ids = columns.iter();
        row.retain(|_| ids.next().is_some_and(|id| needed.contains(id)));
    }
    columns.retain(|id| needed.contains(id));
}
