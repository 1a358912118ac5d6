//! Imports joins, and INTERSECT and EXCEPT, which DataFusion spells as joins.

use std::sync::Arc;

use datafusion::{
    common::{JoinConstraint, JoinType, NullEquality},
    logical_expr::{self as df, Distinct, LogicalPlan, utils::split_conjunction},
};
use noetl_core::Result;
use noetl_pb::Expr;

use super::{
    FieldIds, Imported, Importer, expression::needs_join, order::keeps_order, temporal::marker_of,
};
use crate::{
    decorrelate,
    functions::AS_OF_JOIN,
    predicate::conjuncts,
    rel::{Kind, Op, Rel, aggregate_call},
    scalar::{self, BIGINT, INTEGER},
    unmaintainable,
};

pub(super) fn is_lateral(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Subquery(_) => true,
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Join(_) => {
            plan.inputs().into_iter().any(is_lateral)
        }
        _ => false,
    }
}

impl Importer {
    pub(super) fn join(&mut self, join: &df::Join) -> Result<Imported> {
        let mut left = self.plan(&join.left)?;
        // DataFusion leaves a LATERAL unmarked if only its own subqueries refer to the left side.
        // So the left side is always in scope, but unmarked it comes last.
        let place = if is_lateral(&join.right) { self.outer.len() } else { 0 };
        self.outer.insert(place, left.fields.clone());
        let right = self.plan(&join.right);
        self.outer.remove(place);
        let right = right?;
        if let Some(marker) =
            marker_of(join).filter(|own| *own == AS_OF_JOIN || self.opaque.is_none())
        {
            return self.temporal_join(join, marker, left, right);
        }
        let mut order = std::mem::take(&mut left.order);
        if is_lateral(&join.right) {
            order.extend(&right.order);
        }
        let mut joined = self.join_inputs(join, left, right)?;
        if keeps_order(join) {
            joined.order = order;
        }
        Ok(joined)
    }

    fn join_inputs(
        &mut self,
        join: &df::Join,
        mut left: Imported,
        mut right: Imported,
    ) -> Result<Imported> {
        let mut keys = Vec::new();
        for (a, b) in &join.on {
            let (a, b) = (self.scalar(a, &mut left)?, self.scalar(b, &mut right)?);
            keys.push(self.unify(a, b));
        }
        let is_set_operation = join.null_equality == NullEquality::NullEqualsNull;
        if is_set_operation && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_))) {
            return Ok(self.bag_operation(join, left.rel, right.rel, keys));
        }
        let equals = if is_set_operation { "is_not_distinct" } else { "=" };
        let mut on: Vec<_> =
            keys.iter().cloned().map(|(a, b)| scalar::compare(equals, a, b)).collect();

        let (kind, swapped) = match join.join_type {
            JoinType::Inner => (Kind::Inner, false),
            JoinType::Left => (Kind::Left, false),
            JoinType::Right => (Kind::Left, true),
            JoinType::Full => (Kind::Full, false),
            JoinType::LeftSemi => (Kind::Semi, false),
            JoinType::RightSemi => (Kind::Semi, true),
            JoinType::LeftAnti => (Kind::Anti, false),
            JoinType::RightAnti => (Kind::Anti, true),
            other => return Err(unmaintainable(format!("a {other} join"))),
        };
        let ids = [left.fields.ids.as_slice(), &right.fields.ids].concat();
        let (first, second) = if swapped { (right, left) } else { (left, right) };
        let schema = match kind.emits_right() {
            true => Arc::clone(&join.schema),
            false => {
                Arc::new(join.left.schema().join(join.right.schema()).map_err(noetl_expr::error)?)
            }
        };
        let mut at = Imported::new(second.rel, &schema, ids);
        let mut first_rel = first.rel;

        if kind == Kind::Inner {
            at.rel = decorrelate::join(first_rel, kind, at.rel, on, &mut self.columns)?;
            join.filter.iter().try_for_each(|filter| self.filter(filter, &mut at))?;
            return Ok(at);
        }
        for term in join.filter.iter().flat_map(split_conjunction) {
            // What a term joins in goes to the second input, unless the term is not about it.
            let about_first = needs_join(term) && is_only_about(term, &first.fields, &at.fields);
            if about_first {
                std::mem::swap(&mut at.rel, &mut first_rel);
            }
            on.extend(conjuncts(self.condition(term, &mut at)?));
            if about_first {
                std::mem::swap(&mut at.rel, &mut first_rel);
            }
        }
        if kind == Kind::Full && !at.rel.references(&first_rel.outputs()).is_empty() {
            return Err(unmaintainable("a subquery about both sides of a FULL JOIN"));
        }
        at.rel = decorrelate::join(first_rel, kind, at.rel, on, &mut self.columns)?;
        if !kind.emits_right() {
            return Ok(at.with_ids(first.fields.ids));
        }
        if join.join_constraint == JoinConstraint::Using {
            self.merge_using(join, keys, &mut at);
        }
        Ok(at)
    }

    /// Makes both columns of a USING pair hold the merged value, since DataFusion takes the bare
    /// name for either of them.
    fn merge_using(&mut self, join: &df::Join, keys: Vec<(Expr, Expr)>, at: &mut Imported) {
        let left_width = join.left.schema().fields().len();
        for ((column, _), (left, right)) in join.on.iter().zip(keys) {
            let Some(name) = column.column_refs().into_iter().next().map(|c| &c.name) else {
                continue;
            };
            let merged = match join.join_type {
                JoinType::Left => left,
                JoinType::Right => right,
                _ => scalar::coalesce(left, right),
            };
            for (index, field) in join.schema.fields().iter().enumerate() {
                let is_kept = index < left_width && join.join_type == JoinType::Left
                    || index >= left_width && join.join_type == JoinType::Right;
                if field.name() != name || is_kept {
                    continue;
                }
                let id = self.columns.add(name, &merged.r#type);
                let own = std::mem::replace(&mut at.fields.ids[index], id);
                self.unmerged.insert(id, *self.unmerged.get(&own).unwrap_or(&own));
                at.rel.update(|rel| rel.map(vec![(id, merged.clone())]));
            }
        }
    }

    /// INTERSECT ALL and EXCEPT ALL count each row on both sides, and repeat it accordingly.
    fn bag_operation(
        &mut self,
        join: &df::Join,
        left: Rel,
        right: Rel,
        keys: Vec<(Expr, Expr)>,
    ) -> Imported {
        let (mut left_row, mut right_row): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
        let names = join.schema.fields().iter().map(|field| field.name());
        let group = names.zip(&left_row).map(|(name, value)| self.columns.add(name, &value.r#type));
        let group: Vec<_> = group.collect();
        let sides = ["in_left", "in_right"].map(|name| self.columns.add(name, INTEGER));
        let (present, absent) = (scalar::literal(1, INTEGER), scalar::null(INTEGER));
        left_row.extend([present.clone(), absent.clone()]);
        right_row.extend([absent, present]);
        let ids = [group.as_slice(), &sides].concat();
        let both = self.concatenate(vec![(left, left_row), (right, right_row)], &ids);

        let calls = sides.map(|side| aggregate_call("count", side, BIGINT, &mut self.columns));
        let [a, b] = [calls[0].0, calls[1].0].map(|id| self.columns.expr(id));
        let mut rel = both.then(Op::Aggregate { group: group.clone(), calls: calls.into() });
        let count = match join.join_type {
            JoinType::LeftSemi => scalar::choose(scalar::compare("<", a.clone(), b.clone()), a, b),
            _ => scalar::call("-", vec![a, b], BIGINT),
        };
        let count = rel.bind(count, "copies", &mut self.columns);
        let any = scalar::compare(">", self.columns.expr(count), scalar::literal(0, BIGINT));
        Imported::new(rel.filter(vec![any]).then(Op::Repeat(count)), &join.schema, group)
    }
}

/// Whether `term` and its subqueries use columns of `side`, and no others of `both`.
fn is_only_about(term: &df::Expr, side: &FieldIds, both: &FieldIds) -> bool {
    let mut used = crate::adhoc::outer_references(term);
    used.extend(term.column_refs().into_iter().cloned());
    used.retain(|column| both.schema.has_column(column));
    !used.is_empty() && used.iter().all(|column| side.schema.has_column(column))
}
