//! Makes `lag`, `lead` and `nth_value` NULL where their offset is, which DataFusion reads as 0.
//!
//! It is the optimiser's last rule, so that an offset that is computed has become a literal.

use datafusion::{
    common::{
        DFSchema, Result, ScalarValue,
        tree_node::{Transformed, TreeNode},
    },
    logical_expr::{Expr, ExprSchemable, LogicalPlan, expr_rewriter::NamePreserver, lit},
    optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule},
};

#[derive(Debug)]
pub(super) struct NullOffsets;

impl OptimizerRule for NullOffsets {
    fn name(&self) -> &str {
        "null_offsets"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Window(window) = &plan else { return Ok(Transformed::no(plan)) };
        let (schema, names) = (window.input.schema().clone(), NamePreserver::new(&plan));
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr
                .transform_up(|expr| over_nulls(expr, &schema))?
                .update_data(|expr| name.restore(expr)))
        })
    }
}

fn over_nulls(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let has_null_offset = matches!(&expr, Expr::WindowFunction(call)
        if matches!(call.fun.name(), "lag" | "lead" | "nth_value")
            && call.params.args.get(1).and_then(Expr::as_literal).is_some_and(ScalarValue::is_null));
    if !has_null_offset {
        return Ok(Transformed::no(expr));
    }
    let null = ScalarValue::try_from(expr.get_type(schema)?)?;
    if let Expr::WindowFunction(call) = &mut expr {
        call.params.args = vec![lit(null), lit(1_i64)];
    }
    Ok(Transformed::yes(expr))
}
