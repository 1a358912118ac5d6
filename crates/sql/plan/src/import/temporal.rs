//! Imports `ASOF JOIN` and lookup joins, which reach here as joins with a marker in their condition.

use datafusion::{
    common::JoinType,
    logical_expr::{self as df, utils::split_conjunction},
};
use noetl_core::{Error, Result};
use noetl_pb::{Expr, SortKey, TopN};
use noetl_types::Type;

use super::{Imported, Importer, expression::needs_join};
use crate::{
    decorrelate,
    functions::{AS_OF_JOIN, LOOKUP_JOIN},
    predicate::{self, conjuncts},
    rel::{Ids, Kind, Op, Rel, Temporal},
    scalar,
};

fn as_marker(expr: &df::Expr) -> Option<&'static str> {
    let df::Expr::ScalarFunction(function) = expr else { return None };
    [AS_OF_JOIN, LOOKUP_JOIN].into_iter().find(|marker| function.name() == *marker)
}

pub(crate) fn marker_of(join: &df::Join) -> Option<&'static str> {
    join.filter.iter().flat_map(split_conjunction).find_map(as_marker)
}

/// The terms of a condition, by what they are about.
#[derive(Default)]
struct Terms {
    keys: Vec<[Expr; 2]>,
    /// Those that compare a left value with a right one, by order.
    times: Vec<([Expr; 2], &'static str)>,
    right: Vec<Expr>,
    others: Vec<Expr>,
}

impl Terms {
    fn of(on: &[Expr], left: &Ids, right: &Ids, is_as_of: bool) -> Self {
        let mut terms = Self::default();
        for term in on {
            let across = predicate::comparison(term, left).filter(|own| {
                scalar::touches(own.outer, right) && scalar::is_within(own.outer, right)
            });
            match across.map(|own| ([own.inner.clone(), own.outer.clone()], own.operator)) {
                Some((pair, "=")) => terms.keys.push(pair),
                Some(time @ (_, "<" | "<=" | ">" | ">=")) if is_as_of => terms.times.push(time),
                _ if scalar::is_within(term, right) => terms.right.push(term.clone()),
                _ => terms.others.push(term.clone()),
            }
        }
        terms
    }
}

impl Importer {
    pub(super) fn temporal_join(
        &mut self,
        join: &df::Join,
        marker: &str,
        left: Imported,
        right: Imported,
    ) -> Result<Imported> {
        let is_as_of = marker == AS_OF_JOIN;
        let name = if is_as_of { "an ASOF JOIN" } else { "a lookup join" };
        let refuse = |why: &str| Error::invalid(format!("{name} {why}")).with_sqlstate("0A000");
        let is_outer = match join.join_type {
            JoinType::Inner => false,
            JoinType::Left => true,
            _ => return Err(refuse("is an inner or a left join")),
        };
        let (left_ids, right_ids) = (left.rel.outputs(), right.rel.outputs());
        let ids = [left.fields.ids, right.fields.ids].concat();
        let (mut at, mut on) = (Imported::new(right.rel, &join.schema, ids), Vec::new());
        for term in
            join.filter.iter().flat_map(split_conjunction).filter(|own| as_marker(own).is_none())
        {
            if needs_join(term) {
                return Err(refuse("takes no subquery and no now() in its condition"));
            }
            on.extend(conjuncts(self.condition(term, &mut at)?));
        }
        if !at.rel.references(&left_ids).is_empty() {
            return Err(refuse("cannot be LATERAL"));
        }
        let Terms { keys, mut times, right: filters, others } =
            Terms::of(&on, &left_ids, &right_ids, is_as_of);
        let time = times.pop();
        if is_as_of && (time.is_none() || !times.is_empty()) {
            return Err(refuse(
                "compares exactly one left value with a right one by <, <=, > or >=",
            ));
        }
        // A term that passed over the nearest row would have to find the next one.
        let is_later_filter =
            |term: &Expr| !is_outer && (!is_as_of || scalar::is_within(term, &left_ids));
        if !others.iter().all(is_later_filter) {
            return Err(refuse(
                "takes equalities and terms about its right side; put the others in WHERE",
            ));
        }
        let is_ordered = |own: Type| {
            own.is_integer()
                || matches!(own, Type::Date | Type::Time | Type::Timestamp | Type::TimestampTz)
        };
        if time.iter().any(|([value, _], _)| !value.r#type.parse().is_ok_and(is_ordered)) {
            return Err(refuse("goes by timestamps, dates, times or integers"));
        }

        if let Some(([_, right_time], comparison)) = time.clone().filter(|_| self.opaque.is_some())
        {
            let mut candidates = at.rel;
            let column = candidates.bind(right_time, "time", &mut self.columns);
            let order = vec![SortKey {
                column,
                descending: comparison.starts_with('>'),
                nulls_first: false,
            }];
            let top = TopN { order, limit: Some(1), ..TopN::default() };
            let nearest = candidates.filter(on).then(Op::TopN { top, rank: None });
            let kind = if is_outer { Kind::Left } else { Kind::Inner };
            at.rel = decorrelate::join(left.rel, kind, nearest, Vec::new(), &mut self.columns)?;
            return Ok(at);
        }
        let mut inputs = [left.rel, at.rel.filter(filters)];
        let mut bind = |[left, right]: [Expr; 2]| {
            [
                inputs[0].bind(left, "compared", &mut self.columns),
                inputs[1].bind(right, "compared", &mut self.columns),
            ]
        };
        let keys = keys.into_iter().map(&mut bind).collect();
        let time = time.map(|(pair, comparison)| (bind(pair), comparison));
        at.rel = Rel { op: Op::Temporal(Temporal { keys, time, is_outer }), inputs: inputs.into() }
            .filter(others);
        Ok(at)
    }
}
