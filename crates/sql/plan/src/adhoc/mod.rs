//! Gives ad-hoc queries the meaning that views have, where DataFusion's own differs.
//!
//! Only the operators from a subquery up to the root are imported. Everything else stays a
//! DataFusion plan or expression, so a query may use what no view can.

mod export;
mod single_value;

use datafusion::{
    common::{
        Column, DFSchema, Dependency, JoinConstraint, JoinType, NullEquality,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    execution::SessionState,
    logical_expr::{
        self as df, Distinct, ExprSchemable, LogicalPlan, Operator, expr::WindowFunction,
    },
};
use noetl_core::Result;
use noetl_pb::Expr;
use noetl_types::Type;

use crate::{
    analyze,
    functions::AS_OF_JOIN,
    import::{self, order, temporal::marker_of},
    optimize::optimize,
    scalar::{self, BOOLEAN},
    with_deep_stack,
};

/// Names a call of the opaque expression whose number follows.
const OPAQUE: char = '#';

/// Flattens every subquery of a plan whose parameters are bound, and mends EXCEPT ALL, INTERSECT
/// ALL, DISTINCT ON, outer joins with USING and a subquery's ORDER BY. A plan with none of these
/// comes back as it was.
pub fn correct_plan(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    with_deep_stack(|| {
        if !needs_import(&plan) && !order::is_sorted_by_subquery(&plan) {
            return Ok(plan);
        }
        if matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) | LogicalPlan::Dml(_)) {
            let correct = |input| correct_plan(input, state).map_err(analyze::external);
            let plan = plan.map_children(|input| correct(input).map(Transformed::yes));
            return plan.map(|plan| plan.data).map_err(noetl_expr::error);
        }
        // A recursion stays DataFusion's, so each of its two parts is corrected by itself.
        let part =
            |part| correct_plan(part, state).map(Transformed::yes).map_err(analyze::external);
        let plan = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::RecursiveQuery(_) if needs_import(&node) => node.map_children(part),
            _ => Ok(Transformed::no(node)),
        });
        let plan = analyze::coerce(plan.map_err(noetl_expr::error)?.data, state)?;
        let mut query = import::query(&plan, Some(Opaque::default()))?;
        // Moving or copying a volatile expression would change how often it runs.
        if !has_expr(&plan, &is_volatile) {
            optimize(&mut query);
        }
        export::export(query, plan.schema(), state).map_err(noetl_expr::error)
    })
}

/// `generate_series` only claims to be, so that DataFusion does not compute it while planning.
fn is_volatile(expr: &df::Expr) -> bool {
    let is_series = matches!(expr, df::Expr::ScalarFunction(f) if f.name() == "generate_series");
    expr.is_volatile_node() && !is_series
}

pub(crate) fn is_subquery(expr: &df::Expr) -> bool {
    use df::Expr::{Exists, InSubquery, ScalarSubquery, SetComparison};
    matches!(expr, Exists(_) | InSubquery(_) | ScalarSubquery(_) | SetComparison(_))
}

fn has_node(plan: &LogicalPlan, test: &dyn Fn(&LogicalPlan) -> bool) -> bool {
    let stop_at = |node: &LogicalPlan| match test(node) {
        true => Ok(TreeNodeRecursion::Stop),
        false => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply_with_subqueries(stop_at).is_ok_and(|end| end == TreeNodeRecursion::Stop)
}

fn has_expr(plan: &LogicalPlan, test: &dyn Fn(&df::Expr) -> bool) -> bool {
    let holds = |expr: &df::Expr| expr.exists(|expr| Ok(test(expr))).unwrap_or(true);
    has_node(plan, &|node| node.expressions().iter().any(holds))
}

pub(crate) fn needs_import(plan: &LogicalPlan) -> bool {
    let differs_from_postgres = |node: &LogicalPlan| {
        let LogicalPlan::Join(join) = node else {
            return matches!(node, LogicalPlan::Distinct(Distinct::On(_)))
                || order::depends_on_subquery_order(node);
        };
        let is_bag_operation = join.null_equality == NullEquality::NullEqualsNull
            && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_)));
        let is_outer = matches!(join.join_type, JoinType::Left | JoinType::Right | JoinType::Full);
        is_bag_operation
            || marker_of(join) == Some(AS_OF_JOIN)
            || is_outer && join.join_constraint == JoinConstraint::Using
    };
    has_node(plan, &differs_from_postgres)
        || has_expr(plan, &|e| is_subquery(e) || matches!(e, df::Expr::OuterReferenceColumn(..)))
}

/// The columns of enclosing queries that the subqueries in `expr` refer to.
pub(crate) fn outer_references(expr: &df::Expr) -> Vec<Column> {
    let mut found = Vec::new();
    let mut pending = vec![expr];
    while let Some(expr) = pending.pop() {
        let subquery = match expr {
            df::Expr::Exists(test) => Some(&test.subquery),
            df::Expr::InSubquery(test) => Some(&test.subquery),
            df::Expr::SetComparison(test) => Some(&test.subquery),
            df::Expr::ScalarSubquery(subquery) => Some(subquery),
            _ => None,
        };
        for reference in subquery.iter().flat_map(|subquery| &subquery.outer_ref_columns) {
            if let df::Expr::OuterReferenceColumn(_, column) = reference {
                found.push(column.clone());
            }
        }
        let _ = expr.apply_children(|child| {
            pending.push(child);
            Ok(TreeNodeRecursion::Continue)
        });
    }
    found
}

/// The parts of a query that the algebra refers to by number.
#[derive(Default)]
pub(crate) struct Opaque {
    plans: Vec<LogicalPlan>,
    /// Their columns are named by the position of the argument that replaces them.
    exprs: Vec<df::Expr>,
    windows: Vec<WindowFunction>,
}

impl Opaque {
    /// The number of a plan that is read as a table, and its primary key.
    pub(crate) fn leaf(&mut self, plan: &LogicalPlan) -> (usize, Option<Vec<u32>>) {
        let is_table = !has_node(plan, &|node| {
            !matches!(node, LogicalPlan::SubqueryAlias(_) | LogicalPlan::TableScan(_))
        });
        let mut dependencies = plan.schema().functional_dependencies().iter();
        let key = dependencies.find(|d| is_table && d.mode == Dependency::Single && !d.nullable);
        self.plans.push(plan.clone());
        (
            self.plans.len() - 1,
            key.map(|key| key.source_indices.iter().map(|&i| i as u32).collect()),
        )
    }

    pub(crate) fn window(&mut self, function: &WindowFunction) -> i64 {
        self.windows.push(function.clone());
        self.windows.len() as i64 - 1
    }

    /// Shows the logic and equalities of `expr`, which decorrelation needs, and hides the rest.
    pub(crate) fn wrap(
        &mut self,
        expr: &df::Expr,
        schema: &DFSchema,
        values: &[Expr],
    ) -> Result<Expr> {
        let mut logic = |function, operands: &[&df::Expr]| {
            let operands = operands.iter().map(|operand| self.wrap(operand, schema, values));
            Ok(scalar::call(function, operands.collect::<Result<_>>()?, BOOLEAN))
        };
        match expr {
            df::Expr::Column(column) => {
                return Ok(
                    values[schema.index_of_column(column).map_err(noetl_expr::error)?].clone()
                );
            }
            df::Expr::Not(operand) => return logic("not", &[operand]),
            df::Expr::BinaryExpr(binary) => {
                if let Some((name, _)) = OPERATORS.iter().find(|(_, op)| *op == binary.op) {
                    return logic(name, &[&binary.left, &binary.right]);
                }
            }
            _ => {}
        }
        let data_type = expr.get_type(schema).map_err(noetl_expr::error)?;
        let type_name =
            Type::from_arrow(&data_type).map_or(data_type.to_string(), |t| t.to_string());
        let mut arguments = Vec::new();
        let template = expr.clone().transform_up(|expr| {
            let df::Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
            arguments.push(values[schema.index_of_column(column)?].clone());
            Ok(Transformed::yes(df::ident((arguments.len() - 1).to_string())))
        });
        let template = template.map_err(noetl_expr::error)?.data;
        let known = self.exprs.iter().position(|known| *known == template && !known.is_volatile());
        let number = known.unwrap_or(self.exprs.len());
        self.exprs.extend(known.is_none().then_some(template));
        Ok(scalar::call(&format!("{OPAQUE}{number}"), arguments, &type_name))
    }
}

/// The operators that both forms of expression know.
const OPERATORS: [(&str, Operator); 9] = [
    ("and", Operator::And),
    ("or", Operator::Or),
    ("=", Operator::Eq),
    ("<>", Operator::NotEq),
    ("<", Operator::Lt),
    ("<=", Operator::LtEq),
    (">", Operator::Gt),
    (">=", Operator::GtEq),
    ("is_not_distinct", Operator::IsNotDistinctFrom),
];
