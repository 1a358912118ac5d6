//! Builds syntax trees from SQL text with holes in it.

use datafusion::sql::sqlparser::{
    ast::{Expr, Ident, Query, TableAlias, TableAliasColumnDef, TableFactor, Value},
    dialect::PostgreSqlDialect,
    parser::Parser,
};
use noetl_core::{Error, Result};

use super::walk::{Part, walk};

pub(super) fn unsupported(construct: &str) -> Error {
    Error::invalid(format!("{construct} is not supported")).with_sqlstate("0A000")
}

pub(super) fn parser(template: &str) -> Result<Parser<'static>> {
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

pub fn expr_like(template: &str, values: &[Expr], rows: Option<&TableFactor>) -> Result<Expr> {
    let mut expr = parser(template)?.parse_expr().map_err(Error::internal)?;
    walk(&mut expr, &mut |part| fill(part, values, rows))?;
    Ok(expr)
}

/// `function` is one of ours, and never the user's text.
pub fn call(function: &str, arguments: &[Expr]) -> Result<Expr> {
    let places: Vec<_> = (0..arguments.len()).map(|at| format!("${at}")).collect();
    expr_like(&format!("{function}({})", places.join(", ")), arguments, None)
}

pub fn query_like(
    template: &str,
    values: &[Expr],
    rows: Option<&TableFactor>,
) -> Result<Box<Query>> {
    let mut query = parser(template)?.parse_query().map_err(Error::internal)?;
    walk(&mut *query, &mut |part| fill(part, values, rows))?;
    Ok(query)
}

pub fn alias(name: Ident, columns: impl IntoIterator<Item = Ident>) -> TableAlias {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef { name, data_type: None });
    TableAlias { explicit: true, name, columns: columns.collect(), at: None }
}

pub fn derived(subquery: Box<Query>, alias: TableAlias, lateral: bool) -> TableFactor {
    TableFactor::Derived { lateral, subquery, alias: Some(alias), sample: None }
}
