//! Binds every expression of a plan, and gives one type to the columns that meet in a union, a join
//! or a subquery comparison.

use std::{collections::BTreeMap, sync::Arc};

use datafusion::{
    common::{
        DFSchema, Result as DfResult,
        config::ConfigOptions,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    execution::SessionState,
    logical_expr::{
        Expr, Join, Limit, LogicalPlan, Projection, Subquery, Union, expr::Placeholder,
        expr_rewriter::NamePreserver, utils::merge_schema,
    },
    optimizer::AnalyzerRule,
    sql::sqlparser::ast,
};
use noetl_core::Result;
use noetl_types::Type;

use super::{
    bind::{Binder, Operand},
    error::{error, external},
    syntax::respell,
};
use crate::{
    coerce::{self, Argument},
    registry,
};

#[derive(Debug)]
pub(super) struct PostgresTypes;

impl AnalyzerRule for PostgresTypes {
    fn name(&self) -> &str {
        "postgres_types"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> DfResult<LogicalPlan> {
        analyze(plan)
    }
}

fn analyze(plan: LogicalPlan) -> DfResult<LogicalPlan> {
    Ok(plan.transform_up_with_subqueries(|node| analyze_node(node).map(Transformed::yes))?.data)
}

/// Types one expression over the columns of a row as a query would, with no plan around it.
pub fn bind_expression(state: &SessionState, mut expr: ast::Expr, row: &DFSchema) -> Result<Expr> {
    respell(&mut expr)?;
    let expr = ast::ExprWithAlias { expr, alias: None };
    let bind = |expr| Binder(row).bind(expr).map(Transformed::yes).map_err(external);
    let planned = state.create_logical_expr_from_sql_expr(expr, row);
    Ok(planned.and_then(|expr| expr.transform_up(bind)).map_err(error)?.data)
}

/// The type that each parameter is used as, by its number from 1. One that nothing types is text.
pub fn parameter_types(plan: &LogicalPlan) -> Result<BTreeMap<usize, Type>> {
    let mut found = BTreeMap::<usize, Option<Type>>::new();
    let mut note = |expr: &Expr| {
        if let Expr::Placeholder(Placeholder { id, field }) = expr
            && let Ok(number) = id.trim_start_matches('$').parse()
        {
            let known = field.as_ref().map(|field| field.data_type()).filter(|ty| !ty.is_null());
            let known = known.and_then(|known| Type::from_arrow(known).ok());
            let entry = found.entry(number).or_default();
            *entry = entry.take().or(known);
        }
        Ok(TreeNodeRecursion::Continue)
    };
    analyze(plan.clone())
        .and_then(|plan| {
            plan.apply_with_subqueries(|node| node.apply_expressions(|e| e.apply(&mut note)))
        })
        .map_err(error)?;
    let settle = |ty: Option<Type>| match ty {
        Some(Type::Decimal { .. }) => Type::Numeric,
        other => other.unwrap_or(Type::Text),
    };
    Ok(found.into_iter().map(|(number, ty)| (number, settle(ty))).collect())
}

fn analyze_node(plan: LogicalPlan) -> DfResult<LogicalPlan> {
    let schema = match &plan {
        LogicalPlan::TableScan(scan) => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?
        }
        other => merge_schema(&other.inputs()),
    };
    let binder = Binder(&schema);
    let names = (!matches!(plan, LogicalPlan::Values(_))).then(|| NamePreserver::new(&plan));
    let bind_named = |expr: Expr| {
        let name = names.as_ref().map(|names| names.save(&expr));
        let bound =
            expr.transform_up(|e| bind(binder, e).map(Transformed::yes).map_err(external))?;
        Ok(bound
            .update_data(|bound| name.into_iter().fold(bound, |bound, name| name.restore(bound))))
    };
    let plan = plan.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(bind_named),
        _ => bind_named(expr),
    })?;
    match plan.data {
        LogicalPlan::Union(union) => unify_union(union),
        LogicalPlan::Join(join) => unify_keys(join),
        LogicalPlan::Limit(Limit { skip, fetch, input }) => {
            let count = |count: Option<Box<Expr>>| {
                count.map(|count| binder.cast(*count, &Type::Int8).map(Box::new)).transpose()
            };
            count(skip).and_then(|skip| {
                Ok(LogicalPlan::Limit(Limit { skip, fetch: count(fetch)?, input }))
            })
        }
        other => Ok(other),
    }
    .map_err(external)?
    .recompute_schema()
}

fn bind(binder: Binder, mut expr: Expr) -> Result<Expr> {
    let compared = match &mut expr {
        Expr::InSubquery(test) => Some((&mut test.expr, &mut test.subquery)),
        Expr::SetComparison(test) => Some((&mut test.expr, &mut test.subquery)),
        _ => None,
    };
    match compared {
        Some((value, Subquery { subquery, .. })) if subquery.schema().fields().len() == 1 => {
            let ty = compared_as([binder.known(value)?.argument, output(subquery, 0)?])?;
            **value = binder.cast(std::mem::take(value), &ty)?;
            *subquery = cast_output(subquery.clone(), &[ty])?;
            Ok(expr)
        }
        _ => binder.bind(expr),
    }
}

fn compared_as(sides: [Argument; 2]) -> Result<Type> {
    coerce::common(&sides).ok_or_else(|| registry::no_such_function("=", &sides))
}

/// An output column, which is still untyped if it is a bare literal.
fn output(plan: &LogicalPlan, index: usize) -> Result<Argument> {
    let literal = match plan {
        LogicalPlan::Projection(projection) => match &projection.expr[index] {
            Expr::Alias(alias) => alias.expr.as_literal(),
            other => other.as_literal(),
        },
        _ => None,
    };
    Ok(Operand::new(plan.schema().field(index).data_type(), literal)?.argument)
}

fn cast_output(plan: Arc<LogicalPlan>, types: &[Type]) -> Result<Arc<LogicalPlan>> {
    let schema = plan.schema().clone();
    if schema.fields().iter().zip(types).all(|(field, ty)| *field.data_type() == ty.arrow()) {
        return Ok(plan);
    }
    let (exprs, input) = match plan.as_ref() {
        LogicalPlan::Projection(projection) => (projection.expr.clone(), projection.input.clone()),
        _ => (schema.columns().into_iter().map(Expr::Column).collect(), plan),
    };
    let cast = |((expr, ty), column): ((Expr, &Type), datafusion::common::Column)| {
        Ok(Binder(input.schema())
            .cast(expr.unalias(), ty)?
            .alias_qualified(column.relation, column.name))
    };
    let exprs =
        exprs.into_iter().zip(types).zip(schema.columns()).map(cast).collect::<Result<_>>()?;
    Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(exprs, input).map_err(error)?)))
}

fn unify_union(Union { inputs, schema }: Union) -> Result<LogicalPlan> {
    let column_type = |index| {
        let columns =
            inputs.iter().map(|input| output(input, index)).collect::<Result<Vec<_>>>()?;
        coerce::unify("UNION", &columns)
    };
    let types = (0..schema.fields().len()).map(column_type).collect::<Result<Vec<_>>>()?;
    let fields = schema.iter().zip(&types).map(|((table, field), ty)| {
        (
            table.cloned(),
            Arc::new(field.as_ref().clone().with_data_type(ty.arrow()).with_nullable(true)),
        )
    });
    let schema = DFSchema::new_with_metadata(fields.collect(), schema.metadata().clone());
    let inputs =
        inputs.into_iter().map(|input| cast_output(input, &types)).collect::<Result<_>>()?;
    Ok(LogicalPlan::Union(Union { inputs, schema: Arc::new(schema.map_err(error)?) }))
}

/// The keys of `USING`, `INTERSECT` and `EXCEPT`, whose two sides may have the same names.
fn unify_keys(mut join: Join) -> Result<LogicalPlan> {
    let binders = [Binder(join.left.schema()), Binder(join.right.schema())];
    for (left, right) in &mut join.on {
        let sides = [binders[0].known(left)?.argument, binders[1].known(right)?.argument];
        let ty = compared_as(sides)?;
        *left = binders[0].cast(std::mem::take(left), &ty)?;
        *right = binders[1].cast(std::mem::take(right), &ty)?;
    }
    Ok(LogicalPlan::Join(join))
}
