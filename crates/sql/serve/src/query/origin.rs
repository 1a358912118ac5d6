//! Follows a result's column back to the table's column that it comes from.

use datafusion::{
    datasource::source_as_provider,
    logical_expr::{Distinct, Expr, LogicalPlan, TableScan},
};
use noetl_types::Type;

use super::StoredTable;
use crate::{catalog::Stored, system};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Origin {
    /// The table's oid and the column's number, if it is a stored column as it is. Drivers ask the
    /// catalog about these.
    pub table: i32,
    pub column: i16,
    /// The type to tell the client, if it comes from a catalog's column of a type that we lack.
    pub wire_type: Option<u32>,
}

/// A scan and one of its columns, with whether the values are that column's own.
type Found<'a> = (&'a TableScan, usize, bool);

impl Origin {
    pub(crate) fn stored(stored: &Stored, column: usize) -> Self {
        let number = stored.visible.iter().position(|own| *own == column);
        number.map_or_else(Self::default, |at| Self {
            table: system::oid_of(stored.id) as i32,
            column: at as i16 + 1,
            wire_type: None,
        })
    }

    pub(super) fn of(plan: &LogicalPlan, position: usize, sql_type: &Type) -> Self {
        let Some((scan, column, is_plain)) = of_output(plan, position) else {
            return Self::default();
        };
        let provider = source_as_provider(&scan.source).ok();
        match provider.as_ref().and_then(|provider| provider.downcast_ref::<StoredTable>()) {
            Some(table) if is_plain => table.origin(column),
            Some(_) => Self::default(),
            None => {
                let wire_type = system::wire_type(
                    scan.table_name.table(),
                    scan.projected_schema.field(column).name(),
                    sql_type,
                );
                Self { wire_type, ..Self::default() }
            }
        }
    }
}

fn of_output(plan: &LogicalPlan, position: usize) -> Option<Found<'_>> {
    let mixed = |(scan, column, _)| (scan, column, false);
    match plan {
        LogicalPlan::TableScan(scan) => Some((scan, position, true)),
        LogicalPlan::Projection(projection) => {
            of_expr(projection.expr.get(position)?, &projection.input)
        }
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => of_output(plan.inputs().first()?, position),
        LogicalPlan::Join(join) => match position.checked_sub(join.left.schema().fields().len()) {
            Some(position) => of_output(&join.right, position),
            None => of_output(&join.left, position),
        },
        LogicalPlan::Aggregate(aggregate)
            if aggregate.group_expr.len() + aggregate.aggr_expr.len()
                == aggregate.schema.fields().len() =>
        {
            of_expr(
                aggregate.group_expr.iter().chain(&aggregate.aggr_expr).nth(position)?,
                &aggregate.input,
            )
        }
        LogicalPlan::RecursiveQuery(query) => of_output(&query.static_term, position).map(mixed),
        _ => None,
    }
}

fn of_expr<'a>(expr: &'a Expr, input: &'a LogicalPlan) -> Option<Found<'a>> {
    let found = match expr {
        Expr::Column(column) => {
            return of_output(input, input.schema().maybe_index_of_column(column)?);
        }
        Expr::Alias(alias) => return of_expr(&alias.expr, input),
        Expr::ScalarSubquery(query) => of_output(&query.subquery, 0),
        Expr::AggregateFunction(call) if call.func.name() == "array_agg" => {
            of_expr(call.params.args.first()?, input)
        }
        Expr::ScalarFunction(call) if call.name() == "case" => of_expr(call.args.get(1)?, input),
        Expr::ScalarFunction(call) if call.name() == "unconstrained" => {
            of_expr(call.args.first()?, input)
        }
        _ => None,
    };
    found.map(|(scan, column, _)| (scan, column, false))
}
