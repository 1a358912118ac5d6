//! Carries a subquery's ORDER BY up to the operators that depend on the order of their input.
//!
//! PostgreSQL passes rows from one operator to the next in order. Here they have none, so each
//! `Imported` lists the columns that its rows are sorted by, and an operator that cares sorts by them.

use datafusion::{
    common::{JoinType, tree_node::TreeNode},
    logical_expr::{
        self as df, Distinct, LogicalPlan, WindowFrame, WindowFrameUnits, expr::WindowFunction,
    },
};
use noetl_core::Result;
use noetl_pb::{Expr, SortKey};
use noetl_types::Type;

use super::{Imported, Importer, join::is_lateral};
use crate::{
    rel::{Id, Ids, Rel},
    scalar::{self, INTEGER},
};

/// Whether an ORDER BY gives the plan's rows their order.
pub(crate) fn is_sorted(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(_) => true,
        LogicalPlan::Distinct(Distinct::On(on)) => on.sort_expr.is_some() || is_sorted(&on.input),
        LogicalPlan::Subquery(subquery) => is_sorted(&subquery.subquery),
        LogicalPlan::Join(join) => {
            keeps_order(join)
                && (is_sorted(&join.left) || is_lateral(&join.right) && is_sorted(&join.right))
        }
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Union(_) => plan.inputs().into_iter().any(is_sorted),
        _ => false,
    }
}

pub(super) fn keeps_order(join: &df::Join) -> bool {
    matches!(join.join_type, JoinType::Inner | JoinType::Left)
}

/// Whether that ORDER BY is a subquery's, which DataFusion does not honour.
pub(crate) fn is_sorted_by_subquery(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(_) => false,
        LogicalPlan::Projection(projection) => is_sorted_by_subquery(&projection.input),
        LogicalPlan::Limit(limit) => is_sorted_by_subquery(&limit.input),
        _ => is_sorted(plan),
    }
}

/// Whether this operator's result depends on the order of a subquery.
pub(crate) fn depends_on_subquery_order(node: &LogicalPlan) -> bool {
    let inherits = |expr: &df::Expr| {
        Ok(match expr {
            df::Expr::AggregateFunction(call) => aggregate_inherits_order(call),
            df::Expr::WindowFunction(call) => with_inherited_order(call).is_some(),
            _ => false,
        })
    };
    match node {
        LogicalPlan::Limit(limit) => is_sorted_by_subquery(&limit.input),
        LogicalPlan::Aggregate(df::Aggregate { input, aggr_expr: calls, .. })
        | LogicalPlan::Window(df::Window { input, window_expr: calls, .. }) => {
            is_sorted(input) && calls.iter().any(|call| call.exists(inherits).unwrap_or(true))
        }
        _ => false,
    }
}

fn is_order_sensitive(function: &str) -> bool {
    noetl_expr::AggregateKind::named(function).is_some_and(|kind| kind.is_ordered())
        || matches!(function, "first_value" | "last_value" | "nth_value")
}

pub(super) fn aggregate_inherits_order(call: &df::expr::AggregateFunction) -> bool {
    is_order_sensitive(call.func.name()) && call.params.order_by.is_empty() && !call.params.distinct
}

/// If a call with no ORDER BY of its own depends on the order of its input: the call that gives the
/// same results once it is sorted by that order.
pub(super) fn with_inherited_order(call: &WindowFunction) -> Option<WindowFunction> {
    let (name, frame) = (call.fun.name(), &call.params.window_frame);
    // DataFusion gives a RANGE frame a constant to sort by.
    if call.params.order_by.iter().any(|key| key.expr.as_literal().is_none())
        || matches!(name, "rank" | "dense_rank" | "percent_rank" | "cume_dist")
    {
        return None;
    }
    let counts_rows = frame.units == WindowFrameUnits::Rows;
    let slides =
        counts_rows && !(frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded());
    let is_positional = matches!(name, "row_number" | "lag" | "lead" | "ntile");
    (slides || is_positional || is_order_sensitive(name)).then(|| {
        let mut call = call.clone();
        if !counts_rows {
            // With no ORDER BY all rows are peers, so the frame was the whole partition.
            call.params.window_frame = WindowFrame::new(None);
        }
        call
    })
}

/// The keys without those that repeat a column.
pub(super) fn distinct_keys(keys: impl IntoIterator<Item = SortKey>) -> Vec<SortKey> {
    let mut seen = Ids::new();
    keys.into_iter().filter(|key| seen.insert(key.column)).collect()
}

pub(super) fn ascending(column: Id) -> SortKey {
    SortKey { column, ..SortKey::default() }
}

impl Importer {
    pub(super) fn sort_keys(
        &mut self,
        sorts: &[df::SortExpr],
        at: &mut Imported,
    ) -> Result<Vec<SortKey>> {
        let key = |sort: &df::SortExpr| {
            let value = self.scalar(&sort.expr, at)?;
            let key = self.sortable(value);
            let name = scalar::label(&key);
            let column = at.rel.bind(key, &name, &mut self.columns);
            Ok(SortKey { column, descending: !sort.asc, nulls_first: sort.nulls_first })
        };
        Ok(distinct_keys(sorts.iter().map(key).collect::<Result<Vec<_>>>()?))
    }

    /// What a view orders a value by. Its operators would order `jsonb` by its text.
    pub(super) fn sortable(&self, value: Expr) -> Expr {
        if self.opaque.is_some() || value.r#type != Type::Jsonb.to_string() {
            return value;
        }
        scalar::call(noetl_expr::JSONB_SORT_KEY, vec![value], &Type::Bytea.to_string())
    }

    /// Adds each element's position to an unnest of sorted rows, as their last sort key. Without it
    /// the elements of one row would tie.
    pub(super) fn order_elements(&mut self, pairs: &mut Vec<(Id, Id)>, at: &mut Imported) {
        for (_, array) in pairs.clone() {
            let length = scalar::call("cardinality", vec![self.columns.expr(array)], INTEGER);
            let bounds = vec![scalar::literal(1, INTEGER), length];
            let positions = scalar::call("generate_series", bounds, "integer[]");
            let positions = at.rel.bind(positions, "positions", &mut self.columns);
            let position = self.columns.add("position", INTEGER);
            pairs.push((position, positions));
            at.order.push(ascending(position));
        }
    }

    /// Orders a UNION ALL by branch, and then by that branch's own keys, which are NULL in the rows
    /// of the others. It adds those columns to each branch's row, and returns their keys.
    pub(super) fn order_branches(
        &mut self,
        branches: &mut [(Rel, Vec<Expr>)],
        orders: &[Vec<SortKey>],
    ) -> Vec<SortKey> {
        if orders.iter().all(Vec::is_empty) {
            return Vec::new();
        }
        let mut keys = vec![ascending(self.columns.add("branch", INTEGER))];
        for (number, (_, row)) in branches.iter_mut().enumerate() {
            row.push(scalar::literal(number, INTEGER));
        }
        for (owner, order) in orders.iter().enumerate() {
            for key in order {
                let value = self.columns.expr(key.column);
                for (number, (_, row)) in branches.iter_mut().enumerate() {
                    row.push(if number == owner {
                        value.clone()
                    } else {
                        scalar::null(&value.r#type)
                    });
                }
                keys.push(SortKey { column: self.columns.duplicate(key.column), ..*key });
            }
        }
        keys
    }
}
