//! Moves predicates towards the scans. On the way they turn outer joins into inner ones, marks into
//! semi and anti joins, and ranking windows into top-N.

use noetl_pb::{Expr, TopN};

use super::join_order;
use crate::{
    predicate::{self, conjuncts, rejects_nulls},
    rel::{Id, Ids, Kind, Op, Rel},
    scalar::{self, BOOLEAN, is_within},
};

/// A predicate grows when it takes in the definitions of its columns. It stops at this many terms,
/// and well short of the depth that a stored plan allows.
const MAX_PREDICATE_SIZE: usize = 200;
const MAX_PREDICATE_DEPTH: usize = 20;

/// `rel`, filtered by `predicates`.
pub(super) fn push(mut rel: Rel, mut predicates: Vec<Expr>) -> Rel {
    narrow_join(&mut rel, &predicates);
    let below = match &mut rel.op {
        Op::Scan { .. } | Op::Values { .. } | Op::Now(_) => return rel.filter(predicates),
        Op::Filter(own) => {
            own.append(&mut predicates);
            return push(rel.inputs.remove(0), std::mem::take(own));
        }
        Op::Join(Kind::Inner, _) => return join_order::arrange(rel, predicates),
        Op::Join(kind, on) => {
            let (right, left) = (rel.inputs.remove(1), rel.inputs.remove(0));
            return push_join(left, *kind, right, std::mem::take(on), predicates);
        }
        Op::Union { columns, sources } => {
            for (input, source) in rel.inputs.iter_mut().zip(sources) {
                let mut renamed = predicates.clone();
                for predicate in &mut renamed {
                    scalar::edit_ids(predicate, &mut |id| {
                        *id = columns.iter().position(|c| c == id).map_or(*id, |at| source[at]);
                    });
                }
                input.update(|input| push(input, renamed));
            }
            return rel;
        }
        Op::Temporal(_) => {
            // A filter on the right side would change which row is nearest.
            rel.inputs[1].update(|right| push(right, Vec::new()));
            take_within(&mut predicates, &rel.inputs[0].outputs())
        }
        Op::Map(definitions) => past_map(definitions, &rel.inputs[0], &mut predicates),
        op => match op.partition_mut() {
            Some(partition) if partition.is_empty() => Vec::new(),
            Some(partition) => take_within(&mut predicates, &partition.iter().copied().collect()),
            None => take_within(&mut predicates, &rel.inputs[0].outputs()),
        },
    };
    if let Some(top) = as_top_n(&rel.op, &mut predicates) {
        rel.op = top;
    }
    rel.inputs[0].update(|input| push(input, below));
    rel.filter(predicates)
}

pub(super) fn take_within(predicates: &mut Vec<Expr>, ids: &Ids) -> Vec<Expr> {
    predicates.extract_if(.., |predicate| is_within(predicate, ids)).collect()
}

/// An outer join need not pad the rows that a predicate above it would reject.
pub(super) fn narrow_join(rel: &mut Rel, predicates: &[Expr]) {
    let Op::Join(kind @ (Kind::Left | Kind::Full), _) = &mut rel.op else { return };
    let is_required = |side: &Rel| {
        let ids = side.outputs();
        predicates.iter().any(|predicate| rejects_nulls(predicate, &ids))
    };
    match (*kind == Kind::Left || is_required(&rel.inputs[0]), is_required(&rel.inputs[1])) {
        (true, true) => *kind = Kind::Inner,
        (true, false) => *kind = Kind::Left,
        (false, true) => {
            *kind = Kind::Left;
            rel.inputs.swap(0, 1);
        }
        (false, false) => {}
    }
}

/// Takes the predicates that should go below a Map. One that needs a computed column would compute
/// it again, which pays only if there is state to keep rows out of.
fn past_map(definitions: &[(Id, Expr)], input: &Rel, predicates: &mut Vec<Expr>) -> Vec<Expr> {
    let mut has_state = false;
    input.walk(&mut |op| has_state |= !op.is_row_wise() && !matches!(op, Op::Scan { .. }));
    let mut below = Vec::new();
    predicates.retain(|predicate| {
        let inlined = scalar::substitute(predicate.clone(), definitions);
        let size = scalar::size(&inlined);
        let is_small = size <= MAX_PREDICATE_SIZE && scalar::depth(&inlined) <= MAX_PREDICATE_DEPTH;
        let moves = size == scalar::size(predicate) || has_state && is_small;
        if moves {
            below.extend(conjuncts(inlined));
        }
        !moves
    });
    below
}

fn push_join(
    left: Rel,
    kind: Kind,
    right: Rel,
    mut on: Vec<Expr>,
    mut predicates: Vec<Expr>,
) -> Rel {
    if let Kind::Mark(mark) = kind {
        let marked = scalar::column(mark, BOOLEAN);
        let tests = [(marked.clone(), Kind::Semi), (scalar::not(marked), Kind::Anti)];
        if let Some((_, kind)) = tests.into_iter().find(|(test, _)| predicates.contains(test)) {
            let known = vec![(mark, scalar::literal(kind == Kind::Semi, BOOLEAN))];
            let rest =
                predicates.into_iter().flat_map(|p| conjuncts(scalar::substitute(p, &known)));
            return push_join(left, kind, right, on, rest.collect()).map(known);
        }
    }
    // With at most one match it equals an inner join, which can go before the others.
    if kind == Kind::Semi && is_inner_join(&left) && meets_one_group(&left, &right, &on) {
        return push(left.join(Kind::Inner, right, on), predicates);
    }
    let (mut for_left, mut for_right) = (Vec::new(), Vec::new());
    if kind != Kind::Full {
        let left_ids = left.outputs();
        for_left = take_within(&mut predicates, &left_ids);
        for_right = take_within(&mut on, &right.outputs());
        if kind == Kind::Semi {
            for_left.extend(take_within(&mut on, &left_ids));
        }
    }
    push(left, for_left).join(kind, push(right, for_right), on).filter(predicates)
}

fn is_inner_join(rel: &Rel) -> bool {
    match rel.op {
        Op::Filter(_) => is_inner_join(&rel.inputs[0]),
        _ => matches!(rel.op, Op::Join(Kind::Inner, _)),
    }
}

/// Whether `right` is an aggregate, and `on` sets all its group columns equal to values of `left`.
fn meets_one_group(left: &Rel, right: &Rel, on: &[Expr]) -> bool {
    let (left_ids, right_ids, mut below) = (left.outputs(), right.outputs(), right);
    while matches!(below.op, Op::Filter(_) | Op::Map(_)) {
        below = &below.inputs[0];
    }
    matches!(&below.op, Op::Aggregate { group, .. } if !group.is_empty())
        && on.iter().all(|term| predicate::join_key(term, &left_ids, &right_ids).is_some())
        && below.is_unique_on(&predicate::pinned(on, &right_ids))
}

/// A lone ranking function whose result is bounded from above needs only the first rows.
fn as_top_n(op: &Op, predicates: &mut Vec<Expr>) -> Option<Op> {
    let Op::Window { partition, order, calls } = op else { return None };
    let [(rank, call)] = calls.as_slice() else { return None };
    let with_ties = match call.call.as_ref()?.function.as_str() {
        "row_number" => false,
        "rank" => true,
        _ => return None,
    };
    let limit = predicates.iter().filter_map(|p| highest_rank(p, *rank)).map(|b| b.0).min()?;
    predicates.retain(|predicate| !highest_rank(predicate, *rank).is_some_and(|bound| bound.1));
    let (partition, order) = (partition.clone(), order.clone());
    let top = TopN { partition, order, limit: Some(limit), with_ties, ..TopN::default() };
    Some(Op::TopN { top, rank: Some(*rank) })
}

/// The highest rank that passes, and whether every lower one does too.
fn highest_rank(predicate: &Expr, rank: Id) -> Option<(u64, bool)> {
    let comparison = predicate::comparison(predicate, &Ids::from([rank]))?;
    scalar::as_column(comparison.inner)?;
    let value = u64::try_from(scalar::as_integer(comparison.outer)?).ok()?;
    let bound = match comparison.operator {
        "<=" => (value, true),
        "<" => (value.checked_sub(1)?, true),
        "=" => (value, value == 1),
        _ => return None,
    };
    (bound.0 > 0).then_some(bound)
}
