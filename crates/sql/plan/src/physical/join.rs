//! Emits joins, and the DynamicFilters that stand in for a comparison with a single row.

use noetl_core::Result;
use noetl_pb::{self as proto, Expr, Indices, Input, Route, Stream, TimeBound, node::Op as NodeOp};

use super::{Emitter, LazyProjection};
use crate::{
    bounds::{self, near},
    builder::{hashed_by, indices, is_unique_on, placed, route, spread_by},
    predicate,
    rel::{Id, Ids, Kind, Op, Rel},
    scalar,
};

/// `value operator limit`, where the value is the row's and the limit is the single row's.
struct Threshold {
    value: Expr,
    operator: &'static str,
    limit: Expr,
}

/// One input of a join, laid out.
struct Side {
    flow: LazyProjection,
    keys: Vec<u32>,
    /// Where its columns start among those of both inputs.
    offset: u32,
}

impl Emitter<'_> {
    pub(super) fn join(
        &mut self,
        kind: Kind,
        left: &Rel,
        right: &Rel,
        on: &[Expr],
        needed: &Ids,
    ) -> Result<LazyProjection> {
        if matches!(kind, Kind::Inner | Kind::Semi)
            && let Some(thresholds) = thresholds(left, right, on, needed)
        {
            return self.dynamic_filters(left, right, thresholds, needed);
        }
        let (left_ids, right_ids) = (left.outputs(), right.outputs());
        let (mut left_keys, mut right_keys) = (Vec::new(), Vec::new());
        let (mut nulls_equal, mut condition) = (Vec::new(), Vec::new());
        for predicate in on {
            match predicate::join_key(predicate, &left_ids, &right_ids) {
                Some(key) => {
                    left_keys.push(key.inner.clone());
                    right_keys.push(key.outer.clone());
                    nulls_equal.push(key.nulls_equal());
                }
                None => condition.push(predicate.clone()),
            }
        }
        let carried = needed | &condition.iter().flat_map(scalar::columns).collect();
        let mut left = self.side(left, left_keys, &carried, 0)?;
        let width = left.flow.stream.columns.len() as u32;
        let mut right = self.side(right, right_keys, &carried, width)?;
        if let Some(order) = hashed_order(&left).or_else(|| hashed_order(&right)) {
            left.keys = order.iter().map(|&at| left.keys[at]).collect();
            right.keys = order.iter().map(|&at| right.keys[at]).collect();
            nulls_equal = order.iter().map(|&at| nulls_equal[at]).collect();
        }

        let mut values = left.flow.values.clone();
        let shift = |(id, mut value): (Id, Expr)| {
            scalar::edit_ids(&mut value, &mut |at| *at += width);
            (id, value)
        };
        values.extend(right.flow.values.iter().cloned().map(shift));
        let condition: Vec<_> =
            condition.into_iter().map(|c| scalar::substitute(c, &values)).collect();
        let orderings = orderings(&left, &right, &condition);
        if !kind.emits_right() {
            values.truncate(left.flow.values.len());
        }
        if let Kind::Mark(mark) = kind {
            values.push((mark, scalar::column(width, scalar::BOOLEAN)));
        }
        values.retain(|(id, _)| needed.contains(id));
        let (ids, exprs): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        let output: Vec<_> = exprs.iter().filter_map(scalar::as_column).collect();

        let whole = joined(kind, &left, &right, &output, &orderings);
        let stream = self.builder.projected(&whole, &exprs, self.describe(&ids));
        let op = proto::Join {
            kind: node_kind(kind).into(),
            left_keys: left.keys.clone(),
            right_keys: right.keys.clone(),
            nulls_equal,
            condition: (!condition.is_empty()).then(|| scalar::and(condition)),
            output,
            left_append_only: left.flow.stream.append_only,
            right_append_only: right.flow.stream.append_only,
            left_expire: expiry(&left, &right, &orderings, kind == Kind::Full),
            right_expire: expiry(&right, &left, &orderings, kind != Kind::Inner),
        };
        let edges = [&left, &right].map(|side| route(&side.flow.stream, &side.keys));
        Ok(LazyProjection::new(self.builder.share(NodeOp::Join(op), edges.into(), stream), ids))
    }

    /// Emits `rel` with the columns `carried`, and one for each of `keys`.
    fn side(&mut self, rel: &Rel, keys: Vec<Expr>, carried: &Ids, offset: u32) -> Result<Side> {
        let below = carried | &keys.iter().flat_map(scalar::columns).collect();
        let flow = self.emit(rel, &below)?;
        let (flow, keys) = self.with_columns(flow, keys, &below, carried)?;
        Ok(Side { flow, keys, offset })
    }

    /// Lays out `kept` and `exprs`, which `available` suffices for, and says where the latter are.
    fn with_columns(
        &mut self,
        flow: LazyProjection,
        exprs: Vec<Expr>,
        available: &Ids,
        kept: &Ids,
    ) -> Result<(LazyProjection, Vec<u32>)> {
        let mut definitions = Vec::new();
        let bind = |expr: Expr| {
            scalar::as_column(&expr).unwrap_or_else(|| {
                let id = self.columns.add("compared", &expr.r#type);
                definitions.push((id, expr));
                id
            })
        };
        let ids: Vec<_> = exprs.into_iter().map(bind).collect();
        let flow = self.define(flow, &definitions, available);
        let flow = self.lay_out(flow, &(kept | &ids.iter().copied().collect()));
        let positions = flow.positions(&ids)?;
        Ok((flow, positions))
    }

    fn dynamic_filters(
        &mut self,
        left: &Rel,
        right: &Rel,
        thresholds: Vec<Threshold>,
        needed: &Ids,
    ) -> Result<LazyProjection> {
        let values = thresholds.iter().map(|threshold| threshold.value.clone()).collect();
        let Side { mut flow, keys, .. } = self.side(left, values, needed, 0)?;
        let used =
            thresholds.iter().flat_map(|threshold| scalar::columns(&threshold.limit)).collect();
        let row = self.single_row(right, &used)?;
        for (Threshold { operator, limit, .. }, column) in thresholds.into_iter().zip(keys) {
            let (limit, _) = self.with_columns(row.clone(), vec![limit], &used, &Ids::new())?;
            let input = &flow.stream;
            let distribution = spread_by(input);
            let output =
                Stream { key: input.key.clone(), ..placed(input.columns.clone(), &distribution) };
            let edges =
                vec![route(input, &distribution), Input::new(limit.stream.node, Route::Broadcast)];
            let op = proto::DynamicFilter {
                column,
                comparison: operator.to_owned(),
                distribution,
                follows_clock: is_clock(right),
            };
            flow.stream = self.builder.share(NodeOp::DynamicFilter(op), edges, output);
        }
        Ok(flow)
    }

    /// The one place where the clock may be read.
    fn single_row(&mut self, rel: &Rel, needed: &Ids) -> Result<LazyProjection> {
        match &rel.op {
            Op::Now(id) => {
                let output =
                    Stream { key: Some(indices(&[])), ..placed(self.describe(&[*id]), &[]) };
                Ok(LazyProjection::new(
                    self.builder.share(NodeOp::Now(proto::Now {}), vec![], output),
                    [*id],
                ))
            }
            Op::Map(definitions) => {
                let below = needed | &rel.op.uses();
                let input = self.single_row(&rel.inputs[0], &below)?;
                Ok(self.define(input, definitions, &below))
            }
            _ => self.emit(rel, needed),
        }
    }
}

/// Whether a single row is computed from the clock alone.
fn is_clock(rel: &Rel) -> bool {
    matches!(rel.op, Op::Now(_)) || matches!(rel.op, Op::Map(_)) && is_clock(&rel.inputs[0])
}

fn node_kind(kind: Kind) -> proto::join::Kind {
    match kind {
        Kind::Inner => proto::join::Kind::Inner,
        Kind::Left => proto::join::Kind::Left,
        Kind::Full => proto::join::Kind::Full,
        Kind::Semi => proto::join::Kind::Semi,
        Kind::Anti => proto::join::Kind::Anti,
        Kind::Mark(_) => proto::join::Kind::Mark,
    }
}

/// The join as comparisons with a single row, if it is nothing more. An equality is better served
/// by a keyed join, except with the clock, whose row is replaced at every barrier.
fn thresholds(left: &Rel, right: &Rel, on: &[Expr], needed: &Ids) -> Option<Vec<Threshold>> {
    if on.is_empty() || !right.is_unique_on(&Ids::new()) || !right.outputs().is_disjoint(needed) {
        return None;
    }
    let mut has_clock = false;
    right.walk(&mut |op| has_clock |= matches!(op, Op::Now(_)));
    let left_ids = left.outputs();
    let mut found = Vec::new();
    for predicate in on {
        let predicate =
            without_difference(predicate, &left_ids).unwrap_or_else(|| predicate.clone());
        let comparison = predicate::comparison(&predicate, &left_ids)?;
        let operators = match comparison.operator {
            "=" if has_clock => vec![">=", "<="],
            "=" | "is_not_distinct" => return None,
            operator => vec![operator],
        };
        found.extend(operators.into_iter().map(|operator| Threshold {
            value: comparison.inner.clone(),
            operator,
            limit: comparison.outer.clone(),
        }));
    }
    Some(found)
}

/// Turns `now() - ts < length` into `now() - length < ts`, and `ts - now() < length` likewise.
fn without_difference(predicate: &Expr, row: &Ids) -> Option<Expr> {
    let (operator, [difference, length]) = scalar::as_call(predicate)? else { return None };
    let ("-", [a, b]) = scalar::as_call(difference)? else { return None };
    scalar::as_micros(length).filter(|_| scalar::is_timestamp(a) && a.r#type == b.r#type)?;
    let moved =
        |sign, time: &Expr| scalar::call(sign, vec![time.clone(), length.clone()], &a.r#type);
    Some(match scalar::touches(a, row) {
        true => scalar::compare(operator, a.clone(), moved("+", b)),
        false => scalar::compare(operator, moved("-", a), b.clone()),
    })
}

/// The order of keys under which this side stays where it is.
fn hashed_order(side: &Side) -> Option<Vec<usize>> {
    let hashed = hashed_by(&side.flow.stream)?;
    let find = |column| side.keys.iter().position(|key| key == column);
    let order: Vec<_> = hashed.iter().map(find).collect::<Option<_>>()?;
    (0..side.keys.len()).all(|at| order.contains(&at)).then_some(order)
}

/// What is known of the join's rows, over the columns of both inputs.
fn joined(kind: Kind, left: &Side, right: &Side, output: &[u32], orderings: &[Ordering]) -> Stream {
    let (a, b) = (&left.flow.stream, &right.flow.stream);
    let pairs = || left.keys.iter().zip(&right.keys).map(|(&l, &r)| (l, r + right.offset));
    // In an inner join, either column of a key pair may stand for the other.
    let emitted = |column: u32| {
        let twin =
            pairs().find_map(|(l, r)| (l == column).then_some(r).or((r == column).then_some(l)));
        twin.filter(|_| kind == Kind::Inner && !output.contains(&column)).unwrap_or(column)
    };
    let key_of = |side: &Side| -> Option<Vec<u32>> {
        let key = side.flow.stream.key.as_ref()?;
        Some(key.columns.iter().map(|&column| emitted(column + side.offset)).collect())
    };
    let both = || Some(crate::rel::distinct([key_of(left)?, key_of(right)?].concat()));
    let key = match kind {
        Kind::Full => None,
        _ if !kind.emits_right() || is_unique_on(b, &right.keys) => key_of(left),
        Kind::Inner if is_unique_on(a, &left.keys) => key_of(right),
        _ => both(),
    };
    let distribution: Vec<_> = left.keys.iter().map(|&column| emitted(column)).collect();
    let mut whole = placed(Vec::new(), &distribution);
    whole.key = key.map(|columns| Indices { columns });
    whole.append_only = matches!(kind, Kind::Inner | Kind::Semi) && a.append_only && b.append_only;

    // A column is bounded if its own side's changes are, and so are the rows that others match.
    let bounded = |own: &Side, other: &Side| -> Vec<TimeBound> {
        let derive = |bound: &TimeBound| {
            let matched =
                match_bounds(own, other, orderings).find(|(m, _)| m.column == bound.column)?;
            Some(bounds::trailing(&bounds::weaker(bound, &matched.0), bound.column + own.offset, 0))
        };
        own.flow.stream.bounds.iter().filter_map(derive).collect()
    };
    match kind {
        Kind::Full => whole.distribution = None,
        Kind::Inner => whole.bounds = [bounded(left, right), bounded(right, left)].concat(),
        _ => whole.bounds = bounded(left, right),
    }
    whole
}

/// Matching rows have `later >= earlier - slack_micros`, by position among both inputs' columns.
struct Ordering {
    later: u32,
    earlier: u32,
    slack_micros: i64,
    is_key: bool,
}

fn orderings(left: &Side, right: &Side, condition: &[Expr]) -> Vec<Ordering> {
    let mut found = Vec::new();
    for (&l, &r) in left.keys.iter().zip(&right.keys) {
        let pairs = [(l, r + right.offset), (r + right.offset, l)];
        found.extend(pairs.map(|(later, earlier)| Ordering {
            later,
            earlier,
            slack_micros: 0,
            is_key: true,
        }));
    }
    let ordering = |predicate: &Expr| {
        let left_columns = (0..right.offset).collect();
        let rewritten = without_difference(predicate, &left_columns);
        let (later, earlier) = match scalar::as_call(rewritten.as_ref().unwrap_or(predicate))? {
            (">" | ">=", [a, b]) | ("<" | "<=", [b, a]) => (near(a)?, near(b)?),
            _ => return None,
        };
        let slack_micros = later.most.checked_sub(earlier.least)?;
        Some(Ordering { later: later.column, earlier: earlier.column, slack_micros, is_key: false })
    };
    found.extend(condition.iter().filter_map(ordering));
    found
}

/// Bounds on the columns of `own`, for the rows that later changes of `other` can match. With each:
/// whether it comes from a key.
fn match_bounds<'a>(
    own: &'a Side,
    other: &'a Side,
    orderings: &'a [Ordering],
) -> impl Iterator<Item = (TimeBound, bool)> + 'a {
    orderings.iter().filter_map(|ordering| {
        let column = ordering.later.checked_sub(own.offset)?;
        own.flow.stream.columns.get(column as usize)?;
        let earlier = ordering.earlier.checked_sub(other.offset)?;
        let bound = bounds::on(&other.flow.stream.bounds, earlier)?;
        Some((bounds::trailing(bound, column, ordering.slack_micros), ordering.is_key))
    })
}

/// Below this bound, the stored rows of `own` can be freed. If the other side's output depends on
/// whether it has any match, only whole keys may go.
fn expiry(own: &Side, other: &Side, orderings: &[Ordering], whole_keys: bool) -> Option<TimeBound> {
    let stream = &own.flow.stream;
    let usable = match_bounds(own, other, orderings).filter(|(_, is_key)| *is_key || !whole_keys);
    let settled = |(matched, _): (TimeBound, bool)| match stream.append_only && !whole_keys {
        true => Some(matched),
        false => Some(bounds::weaker(&matched, bounds::on(&stream.bounds, matched.column)?)),
    };
    usable.filter_map(settled).min_by_key(|bound| bound.lag_micros)
}
