//! Respells syntax that DataFusion lacks, in terms of syntax that it has.

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName,
    Statement, TableAlias, TableFactor,
};
use noetl_core::{Error, Result};

use super::{
    grouping::expand_groups,
    implicit::ImplicitNames,
    names::{last_part, name_columns, plain_argument},
    order::{array_of_rows, fetch_as_limit, resolve_order},
    row_functions::{self, name_values, unnest},
    template::{alias, call, derived, expr_like, parser, query_like, unsupported},
    using::mark_unmerged,
    walk::{Part, walk},
};
use crate::{
    functions::HOP_STARTS,
    session::{SESSION_END, SESSION_START},
    too_complex,
};

/// A comparison of rows copies its subquery, so nesting them doubles the query at each level.
const MAX_COPIED_PARTS: usize = 10_000;

pub(super) fn rewrite(statement: &mut Statement) -> Result<()> {
    walk(statement, &mut |part| match part {
        Part::QueryStart(query) => {
            fetch_as_limit(query)?;
            name_values(query)?;
            mark_unmerged(query)
        }
        Part::Select(select) => {
            name_columns(select);
            ImplicitNames::of(select)?.expand(select)?;
            expand_groups(select)
        }
        Part::Table(table) => rewrite_table(table),
        Part::Expr(expr @ Expr::Function(_)) => rewrite_call(expr),
        Part::Expr(expr) => compare_rows(expr),
        Part::Query(query) => resolve_order(query),
    })
}

fn rewrite_call(expr: &mut Expr) -> Result<()> {
    let Expr::Function(function) = expr else { return Ok(()) };
    let is_row = |a: &_| matches!(a, FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(_)));
    *expr = match (last_part(&function.name).as_str(), &function.args) {
        ("generate_series", _) => expr_like("unnest($0)", std::slice::from_ref(expr), None)?,
        ("array", FunctionArguments::Subquery(query)) => array_of_rows(query.clone())?,
        // DataFusion would count the rows that an outer join pads, too.
        ("count", FunctionArguments::List(list)) if list.args.iter().any(is_row) => {
            return Err(unsupported("count(table.*) (count one of its columns instead)"));
        }
        _ => return Ok(()),
    };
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
    if let Some(rows) = row_functions::of_json(&function, &values, given, numbered)? {
        *table = rows;
        return Ok(());
    }
    *table = match function.as_str() {
        "unnest" => unnest(&function, &values, given.take(), numbered)?,
        "generate_series" => {
            unnest(&function, &[call(&function, &values)?], given.take(), numbered)?
        }
        _ if numbered => return Err(unsupported(&format!("{function} WITH ORDINALITY"))),
        "tumble" | "hop" | "session" => time_windows(&function, &values, given.take())?,
        _ => return Ok(()),
    };
    Ok(())
}

fn time_windows(function: &str, values: &[Expr], given: Option<TableAlias>) -> Result<TableFactor> {
    let usage = || match function {
        "tumble" => Error::invalid("write TUMBLE(table, column, INTERVAL '…')"),
        "session" => Error::invalid("write SESSION(table, column, INTERVAL '…' [, key…])"),
        _ => Error::invalid("write HOP(table, column, slide interval, size interval)"),
    };
    let fixed = |start: &str, size: usize| {
        format!(
            "SELECT *, window_start + CAST(${size} AS interval) AS window_end \
             FROM (SELECT *, {start} AS window_start FROM source) AS windows"
        )
    };
    let template = match (function, values.len()) {
        ("tumble", 3) => fixed("tumble($1, $2)", 2),
        ("hop", 4) => fixed(&format!("unnest({HOP_STARTS}($1, $2, CAST($3 AS interval)))"), 3),
        ("session", count @ 3..) => {
            let keys: Vec<_> = (3..count).map(|at| format!("${at}")).collect();
            let partition = if keys.is_empty() {
                String::new()
            } else {
                format!("PARTITION BY {}", keys.join(", "))
            };
            let rest = format!("($1, CAST($2 AS interval)) OVER ({partition} ORDER BY $1)");
            format!(
                "SELECT *, {SESSION_START}{rest} AS window_start, {SESSION_END}{rest} AS window_end FROM source"
            )
        }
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
