//! `SELECT columns FROM relation WHERE a few keys`, answered without planning. Whatever is not
//! plainly of that shape is left to DataFusion, errors included.

use arrow::compute::{SortColumn, SortOptions, lexsort_to_indices, take_arrays};
use datafusion::sql::sqlparser::ast::{
    Expr, GroupByExpr, LimitClause, OrderBy, OrderByExpr, OrderByKind, Query, Select, SelectItem,
    SetExpr, TableFactor, WildcardAdditionalOptions,
};
use noetl_core::Result;
use noetl_types::Type;

use super::{Batch, ByKey, Output, RowScope, Rows, Scope};
use crate::{
    catalog::Stored,
    sql::{Name, Parameter, constant, folded},
    system,
};

pub(crate) async fn lookup(
    scope: &Scope<'_>,
    query: &Query,
    parameters: &[Parameter],
) -> Result<Option<Rows>> {
    let Some(lookup) = Lookup::of(scope, query, parameters) else { return Ok(None) };
    let Lookup { stored, rows, projection, order, limit, columns } = lookup;
    let Some(reader) = stored.reader(scope.version_of(stored))? else {
        return Ok(Some(Rows::ready(columns, Vec::new())));
    };
    let found = if rows.has_condition() {
        let all: Vec<_> = (0..stored.columns.len()).collect();
        let whole = rows.keep(scope.limit.run(reader.get(&rows.keys, &all)).await?.into())?;
        sorted(whole, &order)?.pick(&projection)
    } else {
        scope.limit.run(reader.get(&rows.keys, &projection)).await?.into()
    };
    let found = if found.rows > limit { found.slice(0, limit) } else { found };
    Ok(Some(Rows::ready(columns, vec![found])))
}

fn sorted(rows: Batch, order: &[(usize, SortOptions)]) -> Result<Batch> {
    if order.is_empty() {
        return Ok(rows);
    }
    let key = |&(column, options): &(usize, SortOptions)| SortColumn {
        values: rows.columns[column].clone(),
        options: Some(options),
    };
    let positions = lexsort_to_indices(&order.iter().map(key).collect::<Vec<_>>(), None)?;
    Ok(Batch { columns: take_arrays(&rows.columns, &positions, None)?, ..rows })
}

pub(super) struct Lookup<'a> {
    pub stored: &'a Stored,
    rows: ByKey,
    projection: Vec<usize>,
    order: Vec<(usize, SortOptions)>,
    limit: usize,
    columns: Vec<Output>,
}

impl<'a> Lookup<'a> {
    pub(super) fn of(scope: &'a Scope, query: &Query, parameters: &[Parameter]) -> Option<Self> {
        let select = plain_select(query)?;
        let [from] = &select.from[..] else { return None };
        let TableFactor::Table {
            name,
            alias,
            args: None,
            version: None,
            sample: None,
            with_ordinality: false,
            ..
        } = &from.relation
        else {
            return None;
        };
        let name = Name::of(name).ok().filter(|name| !system::claims(name))?;
        let stored = scope.catalog.get(&name, &scope.variables.search_path).ok()?;
        scope.check_privilege(stored.id, "SELECT").ok()?;
        let may_be_written = scope.transaction.is_some_and(|own| {
            own.writes.has(stored.id) || stored.is_view() && !own.writes.is_empty()
        });
        if may_be_written
            || !from.joins.is_empty()
            || alias.as_ref().is_some_and(|a| !a.columns.is_empty())
        {
            return None;
        }
        let qualifier = alias.as_ref().map_or(name.relation, |alias| folded(&alias.name));
        let row = RowScope::new(scope, stored, &qualifier, parameters);

        let (projection, columns) = outputs(stored, &row, &select.projection)?;
        let sort_key = |key: &OrderByExpr| {
            let column = row.column(&key.expr)?;
            // A bare name means an output first.
            let is_other = |(output, shown): (&Output, &usize)| {
                output.name == stored.columns[column].name && *shown != column
            };
            let ty = &stored.types[column];
            let sorts_natively = super::is_searchable(ty) && *ty != Type::Jsonb;
            let descending = key.options.asc == Some(false);
            let nulls_first = key.options.nulls_first.unwrap_or(descending);
            (sorts_natively
                && key.with_fill.is_none()
                && !columns.iter().zip(&projection).any(is_other))
            .then_some((column, SortOptions { descending, nulls_first }))
        };
        let order = match &query.order_by {
            None => Vec::new(),
            Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None }) => {
                keys.iter().map(sort_key).collect::<Option<_>>()?
            }
            Some(_) => return None,
        };
        let limit = match &query.limit_clause {
            None => usize::MAX,
            Some(LimitClause::LimitOffset { limit: Some(limit), offset: None, limit_by })
                if limit_by.is_empty() =>
            {
                row_count(limit, parameters)?
            }
            Some(_) => return None,
        };
        let rows = row.by_key(select.selection.as_ref()?)?;
        Some(Self { stored, rows, projection, order, limit, columns })
    }
}

fn row_count(expr: &Expr, parameters: &[Parameter]) -> Option<usize> {
    constant(expr, &Type::Int8, parameters)??.parse::<i64>().ok()?.try_into().ok()
}

/// The query's one `SELECT`, if each row that passes its `WHERE` gives one.
fn plain_select(query: &Query) -> Option<&Select> {
    let SetExpr::Select(select) = &*query.body else { return None };
    let plain = query.with.is_none()
        && query.fetch.is_none()
        && query.locks.is_empty()
        && select.distinct.is_none()
        && select.top.is_none()
        && select.into.is_none()
        && select.having.is_none()
        && select.qualify.is_none()
        && select.prewhere.is_none()
        && select.lateral_views.is_empty()
        && matches!(&select.group_by, GroupByExpr::Expressions(by, _) if by.is_empty());
    plain.then_some(select)
}

/// The stored column behind each item of a list that has only columns, and what it is shown as.
pub(crate) fn outputs(
    stored: &Stored,
    row: &RowScope,
    items: &[SelectItem],
) -> Option<(Vec<usize>, Vec<Output>)> {
    let mut picked = Vec::with_capacity(stored.visible.len());
    for item in items {
        match item {
            SelectItem::UnnamedExpr(expr) => picked.push((row.column(expr)?, None)),
            SelectItem::ExprWithAlias { expr, alias } => {
                picked.push((row.column(expr)?, Some(folded(alias))));
            }
            SelectItem::Wildcard(options) if *options == WildcardAdditionalOptions::default() => {
                picked.extend(stored.visible.iter().map(|&column| (column, None)));
            }
            _ => return None,
        }
    }
    let output = |(column, alias): (usize, Option<String>)| {
        let name = alias.unwrap_or_else(|| stored.columns[column].name.clone());
        (
            column,
            Output {
                name,
                sql_type: stored.types[column].clone(),
                origin: super::Origin::stored(stored, column),
            },
        )
    };
    Some(picked.into_iter().map(output).unzip())
}
