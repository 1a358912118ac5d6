//! Rewrites `count(DISTINCT x)` and its kin so that they spill.
//!
//! DataFusion keeps a group's distinct values in a set, which must fit in memory. A sort spills, so
//! the rows are numbered within each group and value, and the aggregate takes only the first of each.

use std::sync::Arc;

use datafusion::{
    common::{
        Result,
        tree_node::{Transformed, TreeNode},
    },
    functions_window::expr_fn::row_number,
    logical_expr::{
        Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, WindowFrame,
        expr::AggregateFunction, ident, lit,
    },
};

/// A list holds its values anyway, and gives them in order only if it is the one to tell them apart.
const LISTS: [&str; 2] = ["array_agg", "string_agg"];

fn keeps_set(call: &AggregateFunction) -> bool {
    call.params.distinct && !LISTS.contains(&call.func.name())
}

/// Leaves out grouping sets, where a row is in several groups, and volatile expressions, which
/// would run twice.
fn is_rewritable(aggregate: &Aggregate) -> bool {
    let is_set = |expr: &Expr| Ok(matches!(expr, Expr::AggregateFunction(f) if keeps_set(f)));
    let mut all = aggregate.group_expr.iter().chain(&aggregate.aggr_expr);
    aggregate.aggr_expr.iter().any(|call| call.exists(is_set).unwrap_or(false))
        && !all.any(|expr| matches!(expr, Expr::GroupingSet(_)) || expr.is_volatile())
}

pub(super) fn without_sets(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewrite = |node| match node {
        LogicalPlan::Aggregate(aggregate) if is_rewritable(&aggregate) => {
            by_sorting(aggregate).map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up(rewrite)?.data)
}

fn by_sorting(aggregate: Aggregate) -> Result<LogicalPlan> {
    let Aggregate { input, group_expr, aggr_expr, schema, .. } = aggregate;
    let (mut input, mut calls) = (LogicalPlanBuilder::from(input), Vec::new());
    let names = schema.fields().iter().skip(group_expr.len());
    for (number, (call, field)) in aggr_expr.into_iter().zip(names).enumerate() {
        let mut call = call.unalias_nested().data;
        if let Expr::AggregateFunction(function) = &mut call
            && keeps_set(function)
        {
            let (params, place) = (&mut function.params, format!("\0place {number}"));
            let filter = params.filter.take().map(|filter| *filter);
            let same = group_expr.iter().chain(&params.args).chain(&filter);
            let same = same.map(|expr| expr.clone().unalias_nested().data).collect();
            let numbered =
                row_number().partition_by(same).window_frame(WindowFrame::new(Some(true)));
            input = input.window([numbered.build()?.alias(&place)])?;
            let is_first = ident(place).eq(lit(1_u64));
            params.filter = Some(Box::new(filter.into_iter().fold(is_first, Expr::and)));
            params.distinct = false;
        }
        calls.push(call.alias(field.name()));
    }
    Aggregate::try_new(Arc::new(input.build()?), group_expr, calls).map(LogicalPlan::Aggregate)
}
