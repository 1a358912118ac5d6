//! Lets one side of `AND` or `OR` guard the other, as in `n <> 0 AND total / n > 1`.
//!
//! DataFusion evaluates both sides for every row, but the branches of a `CASE` only where they are
//! taken. The optimiser must not see that `CASE`, so it is written just before the physical plan.

use datafusion::{
    common::{
        Result, ScalarValue,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    logical_expr::{
        BinaryExpr, Expr, LogicalPlan, Operator, binary_expr, case, expr_rewriter::NamePreserver,
        lit,
    },
};

use super::udf::{BoundFunction, implementation};

/// The guarded side is written twice, so its size is bounded.
const LARGEST_GUARDED: usize = 200;

pub(super) fn with_guards(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::Join(_)) {
        return Ok(Transformed::no(node));
    }
    let names = NamePreserver::new(&node);
    node.map_expressions(|expr| {
        if !needs_guard(&expr)? {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        Ok(expr.transform_up(guard)?.update_data(|expr| name.restore(expr)))
    })
}

fn needs_guard(expr: &Expr) -> Result<bool> {
    expr.exists(|expr| Ok(matches!(expr, Expr::BinaryExpr(both) if both.op.is_logic_operator() && may_fail(&both.right))))
}

fn may_fail(expr: &Expr) -> bool {
    let (mut size, mut calls) = (0, false);
    _ = expr.apply(|expr| {
        size += 1;
        calls |= matches!(expr, Expr::ScalarFunction(call) if implementation::<BoundFunction>(&call.func).is_some());
        Ok(TreeNodeRecursion::Continue)
    });
    calls && size <= LARGEST_GUARDED
}

fn guard(expr: Expr) -> Result<Transformed<Expr>> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if op.is_logic_operator() && may_fail(&right) =>
        {
            let decisive = op == Operator::Or;
            let after_null = binary_expr(lit(ScalarValue::Boolean(None)), op, (*right).clone());
            let mut cases = case(*left);
            cases
                .when(lit(decisive), lit(decisive))
                .when(lit(!decisive), *right)
                .otherwise(after_null)
                .map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    }
}
