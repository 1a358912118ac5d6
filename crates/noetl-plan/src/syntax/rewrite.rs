//! Respells syntax that DataFusion lacks, in terms of syntax that it has.

use datafusion::sql::sqlparser::{
    ast::{
        BinaryOperator, Expr, FunctionArg, Ident, JoinConstraint, JoinOperator, LimitClause,
        ObjectName, Query, SetExpr, Statement, TableAlias, TableAliasColumnDef, TableFactor,
        TableWithJoins, Value,
    },
    dialect::PostgreSqlDialect,
    parser::Parser,
};
use noetl_core::{Error, Result};

use super::{
    names::{folded, last_part, name_columns, plain_argument},
    walk::{Part, walk},
};
use crate::{
    functions::{HOP_STARTS, UNMERGED},
    too_complex,
};

/// A comparison of rows copies its subquery, so nesting them doubles the query at each level.
const MAX_COPIED_PARTS: usize = 10_000;

fn unsupported(construct: &str) -> Error {
    Error::invalid(format!("{construct} is not supported")).with_sqlstate("0A000")
}

pub(super) fn rewrite(statement: &mut Statement) -> Result<()> {
    walk(statement, &mut |part| match part {
        Part::QueryStart(query) => {
            fetch_as_limit(query)?;
            mark_unmerged(query)
        }
        Part::Select(select) => {
            name_columns(select);
            Ok(())
        }
        Part::Table(table) => rewrite_table(table),
        Part::Expr(expr) => compare_rows(expr),
        Part::Query(_) => Ok(()),
    })
}

fn parser(template: &str) -> Result<Parser<'static>> {
    Parser::new(&PostgreSqlDialect {}).try_with_sql(template).map_err(Error::internal)
}

/// Puts `values` in place of `$0`, `$1` and so on, and `rows` in place of the table `source`. The
/// user's SQL is never printed and parsed again.
fn fill(part: Part<'_>, values: &[Expr], rows: Option<&TableFactor>) -> Result<()> {
    match (part, rows) {
        (Part::Expr(expr), _) => {
            if let Expr::Value(value) = &expr
                && let Value::Placeholder(name) = &value.value
            {
                *expr = values[name[1..].parse::<usize>().map_err(Error::internal)?].clone();
            }
        }
        (Part::Table(table @ TableFactor::Table { .. }), Some(rows)) => *table = rows.clone(),
        _ => {}
    }
    Ok(())
}

fn expr_like(template: &str, values: &[Expr], rows: Option<&TableFactor>) -> Result<Expr> {
    let mut expr = parser(template)?.parse_expr().map_err(Error::internal)?;
    walk(&mut expr, &mut |part| fill(part, values, rows))?;
    Ok(expr)
}

fn query_like(template: &str, values: &[Expr], rows: Option<&TableFactor>) -> Result<Box<Query>> {
    let mut query = parser(template)?.parse_query().map_err(Error::internal)?;
    walk(&mut *query, &mut |part| fill(part, values, rows))?;
    Ok(query)
}

fn alias(name: Ident, columns: impl IntoIterator<Item = Ident>) -> TableAlias {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef { name, data_type: None });
    TableAlias { explicit: true, name, columns: columns.collect(), at: None }
}

fn derived(subquery: Box<Query>, alias: TableAlias, lateral: bool) -> TableFactor {
    TableFactor::Derived { lateral, subquery, alias: Some(alias), sample: None }
}

fn fetch_as_limit(query: &mut Query) -> Result<()> {
    let Some(fetch) = query.fetch.take() else { return Ok(()) };
    if fetch.with_ties || fetch.percent {
        return Err(unsupported("FETCH with TIES or PERCENT (filter on rank() instead)"));
    }
    let offset = match query.limit_clause.take() {
        Some(LimitClause::LimitOffset { limit: None, offset, .. }) => offset,
        Some(_) => return Err(Error::invalid("a query takes LIMIT or FETCH, not both")),
        None => None,
    };
    let limit = Some(fetch.quantity.map_or_else(|| expr_like("1", &[], None), Ok)?);
    query.limit_clause = Some(LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
    Ok(())
}

fn arguments(function: &str, arguments: &[FunctionArg]) -> Result<Vec<Expr>> {
    let plain = arguments.iter().map(|argument| plain_argument(argument).cloned());
    plain
        .collect::<Option<_>>()
        .ok_or_else(|| unsupported(&format!("a named argument of {function}")))
}

fn rewrite_table(table: &mut TableFactor) -> Result<()> {
    let (function, values, given, numbered) = match table {
        TableFactor::Table { sample: Some(_), .. }
        | TableFactor::Derived { sample: Some(_), .. } => {
            return Err(unsupported("TABLESAMPLE"));
        }
        TableFactor::Table { name, args: Some(args), alias, with_ordinality, .. } => {
            (last_part(name), arguments(&last_part(name), &args.args)?, alias, *with_ordinality)
        }
        TableFactor::Function { name, args, alias, with_ordinality, .. } => {
            (last_part(name), arguments(&last_part(name), args)?, alias, *with_ordinality)
        }
        TableFactor::UNNEST { array_exprs, alias, with_ordinality, .. } => {
            ("unnest".to_owned(), array_exprs.clone(), alias, *with_ordinality)
        }
        _ => return Ok(()),
    };
    *table = match function.as_str() {
        "unnest" => unnest(&function, &values, given.take(), numbered)?,
        "generate_series" => {
            let places: Vec<_> = (0..values.len()).map(|at| format!("${at}")).collect();
            let series =
                expr_like(&format!("generate_series({})", places.join(", ")), &values, None)?;
            unnest(&function, &[series], given.take(), numbered)?
        }
        _ if numbered => return Err(unsupported(&format!("{function} WITH ORDINALITY"))),
        "tumble" | "hop" => time_windows(&function, &values, given.take())?,
        _ => return Ok(()),
    };
    Ok(())
}

/// `unnest` in FROM is a lateral query, whose one column is named after its alias.
fn unnest(
    function: &str,
    arrays: &[Expr],
    given: Option<TableAlias>,
    numbered: bool,
) -> Result<TableFactor> {
    let mut alias = given.unwrap_or_else(|| alias(Ident::new(function), []));
    let mut items: Vec<_> = (0..arrays.len()).map(|at| format!("unnest(${at}) AS c{at}")).collect();
    let mut names = match arrays {
        [_] => vec![alias.name.clone()],
        _ => (1..=arrays.len()).map(|n| Ident::new(format!("unnest_{n}"))).collect(),
    };
    if numbered {
        let lengths: Vec<_> = (0..arrays.len()).map(|at| format!("cardinality(${at})")).collect();
        let last = format!("CAST(greatest({}) AS bigint)", lengths.join(", "));
        items.push(format!("unnest(generate_series(CAST(1 AS bigint), {last})) AS ordinality"));
        names.push(Ident::new("ordinality"));
    }
    let unnamed = names.into_iter().skip(alias.columns.len());
    alias.columns.extend(unnamed.map(|name| TableAliasColumnDef { name, data_type: None }));
    Ok(derived(query_like(&format!("SELECT {}", items.join(", ")), arrays, None)?, alias, true))
}

fn time_windows(function: &str, values: &[Expr], given: Option<TableAlias>) -> Result<TableFactor> {
    let usage = || match function {
        "tumble" => Error::invalid("write TUMBLE(table, column, INTERVAL '…')"),
        _ => Error::invalid("write HOP(table, column, slide interval, size interval)"),
    };
    let start = match (function, values.len()) {
        ("tumble", 3) => "tumble($1, $2)".to_owned(),
        ("hop", 4) => format!("unnest({HOP_STARTS}($1, $2, CAST($3 AS interval)))"),
        _ => return Err(usage()),
    };
    let mut rows = parser("source")?.parse_table_factor().map_err(Error::internal)?;
    let path = match &values[0] {
        Expr::Identifier(name) => vec![name.clone()],
        Expr::CompoundIdentifier(path) => path.clone(),
        _ => return Err(usage()),
    };
    let given = given.or_else(|| Some(alias(path.last()?.clone(), []))).ok_or_else(usage)?;
    if let TableFactor::Table { name, .. } = &mut rows {
        *name = ObjectName::from(path);
    }
    let size = values.len() - 1;
    let template = format!(
        "SELECT *, window_start + CAST(${size} AS interval) AS window_end \
         FROM (SELECT *, {start} AS window_start FROM source) AS windows"
    );
    Ok(derived(query_like(&template, values, Some(&rows))?, given, false))
}

/// `(a, b) IN (subquery)` is true if a row is equal, and otherwise NULL if one might be.
fn compare_rows(expr: &mut Expr) -> Result<()> {
    let Expr::InSubquery { expr: row, subquery, negated } = expr else { return Ok(()) };
    let Expr::Tuple(values) = row.as_ref() else { return Ok(()) };
    let mut parts = 0;
    walk(subquery.as_mut(), &mut |_| {
        parts += 1;
        if parts > MAX_COPIED_PARTS { Err(too_complex("its row comparisons nest")) } else { Ok(()) }
    })?;
    let names: Vec<_> = (0..values.len()).map(|at| Ident::new(format!("candidate_{at}"))).collect();
    let pairs = values.iter().zip(&names).map(|(value, name)| Expr::BinaryOp {
        left: Box::new(Expr::Nested(Box::new(value.clone()))),
        op: BinaryOperator::Eq,
        right: Box::new(Expr::Identifier(name.clone())),
    });
    let pairs: Vec<_> = pairs.collect();
    let equal: Vec<_> = (0..pairs.len()).map(|at| format!("${at}")).collect();
    let equal = equal.join(" AND ");
    let template = format!(
        "{}(EXISTS (SELECT 1 FROM source WHERE {equal}) \
         OR CAST(NULL AS boolean) AND EXISTS (SELECT 1 FROM source WHERE ({equal}) IS NULL))",
        if *negated { "NOT " } else { "" }
    );
    let rows = derived(subquery.clone(), alias(Ident::new("candidates"), names), false);
    *expr = expr_like(&template, &pairs, Some(&rows))?;
    Ok(())
}

/// A column of an outer join's USING list, as far as the syntax tells.
struct Merged {
    /// Absent for NATURAL, which may merge any column.
    column: Option<String>,
    /// The name of the join's right side.
    right: Option<String>,
    pads_left: bool,
    pads_right: bool,
}

impl Merged {
    fn hides(&self, table: &str, column: &str) -> bool {
        self.column.as_ref().is_none_or(|merged| merged == column)
            && match &self.right {
                Some(right) if right == table => self.pads_right,
                Some(_) => self.pads_left,
                None => true,
            }
    }
}

/// After `a LEFT JOIN b USING (k)`, `k` and `b.k` differ, but DataFusion cannot tell them apart.
fn mark_unmerged(query: &mut Query) -> Result<()> {
    let mut merged = Vec::new();
    merged_in_body(&query.body, &mut merged);
    if merged.is_empty() {
        return Ok(());
    }
    walk(query, &mut |part| {
        if let Part::Expr(expr) = part
            && let Expr::CompoundIdentifier(path) = &expr
            && let [.., table, column] = path.as_slice()
            && merged.iter().any(|merged| merged.hides(&folded(table), &folded(column)))
        {
            *expr = expr_like(&format!("{UNMERGED}($0)"), std::slice::from_ref(expr), None)?;
        }
        Ok(())
    })
}

fn merged_in_body(body: &SetExpr, merged: &mut Vec<Merged>) {
    match body {
        SetExpr::Select(select) => select.from.iter().for_each(|from| merged_in_from(from, merged)),
        SetExpr::SetOperation { left, right, .. } => {
            merged_in_body(left, merged);
            merged_in_body(right, merged);
        }
        _ => {}
    }
}

fn merged_in_from(from: &TableWithJoins, merged: &mut Vec<Merged>) {
    for table in from.joins.iter().map(|join| &join.relation).chain([&from.relation]) {
        if let TableFactor::NestedJoin { table_with_joins, .. } = table {
            merged_in_from(table_with_joins, merged);
        }
    }
    for join in &from.joins {
        let (constraint, pads_left, pads_right) = match &join.join_operator {
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (on, false, true),
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (on, true, false),
            JoinOperator::FullOuter(on) => (on, true, true),
            _ => continue,
        };
        let right = match &join.relation {
            TableFactor::Table { alias: Some(alias), .. }
            | TableFactor::Derived { alias: Some(alias), .. } => Some(folded(&alias.name)),
            TableFactor::Table { name, .. } => Some(last_part(name)),
            _ => None,
        };
        let columns = match constraint {
            JoinConstraint::Using(columns) => columns.iter().map(last_part).map(Some).collect(),
            JoinConstraint::Natural => vec![None],
            _ => Vec::new(),
        };
        let merge = |column| Merged { column, right: right.clone(), pads_left, pads_right };
        merged.extend(columns.into_iter().map(merge));
    }
}
