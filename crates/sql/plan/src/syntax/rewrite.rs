//! Respells syntax that DataFusion lacks, in terms of syntax that it has.

use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, CastKind, DataType, Expr, FunctionArg, FunctionArgExpr,
    FunctionArguments, Ident, ObjectName, Query, Select, SelectItem, SetExpr, Statement,
    TableAlias, TableFactor, TableSampleKind, TableSampleMethod, TableWithJoins, Value,
};
use noetl_core::{Error, Result};
use noetl_types::{Locale, Zone};

use super::{
    aggregates,
    grouping::expand_groups,
    implicit::ImplicitNames,
    names::{column_name, folded, last_part, name_columns, plain_argument},
    order::{array_of_rows, fetch_as_limit, resolve_order},
    recursive,
    row_functions::{self, name_values, unnest},
    template::{alias, call, derived, expr_like, parser, query_like, unsupported},
    using::{lead_with_merged, mark_unmerged, qualify_stars},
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
            if !query.locks.is_empty() {
                return Err(unsupported(
                    "FOR UPDATE or FOR SHARE (a write conflict is reported at COMMIT)",
                ));
            }
            if matches!(
                *query.body,
                SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_) | SetExpr::Merge(_)
            ) {
                return Err(unsupported("a write inside a query"));
            }
            recursive::uncorrelate(query)?;
            type_values(query);
            name_values(query)?;
            mark_unmerged(query)
        }
        Part::SelectStart(select) => {
            lead_with_merged(select);
            qualify_stars(select);
            name_respelled(select);
            sample_rows(select)
        }
        Part::Select(select) => {
            name_columns(select);
            ImplicitNames::of(select)?.expand(select)?;
            super::whole_row::mark_whole_rows(select)?;
            aggregates::respell_windows(select)?;
            expand_groups(select)
        }
        Part::Table(table) => rewrite_table(table),
        Part::Expr(expr @ Expr::Function(_)) => rewrite_call(expr),
        Part::Expr(expr) => compare_rows(expr),
        Part::Query(query) => {
            recursive::widen_first_rows(query)?;
            resolve_order(query)
        }
    })
}

/// Names the columns that are calls, since a call may become another.
pub(super) fn name_respelled(select: &mut Select) {
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(expr) = item
            && is_call(expr)
        {
            *item = SelectItem::ExprWithAlias {
                alias: Ident::with_quote('"', column_name(expr)),
                expr: expr.clone(),
            };
        }
    }
}

fn is_call(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => is_call(inner),
        Expr::CompoundFieldAccess { .. } => true,
        other => matches!(other, Expr::Function(_)),
    }
}

/// A bare string in VALUES takes the type that another row gives its column.
fn type_values(query: &mut Query) {
    let SetExpr::Values(values) = query.body.as_mut() else { return };
    for column in 0..values.rows.first().map_or(0, |row| row.content.len()) {
        let given = values.rows.iter().find_map(|row| match row.content.get(column)? {
            Expr::Cast { data_type, .. } => Some(data_type.clone()),
            Expr::TypedString(typed) => Some(typed.data_type.clone()),
            Expr::Interval(_) => Some(DataType::Interval { fields: None, precision: None }),
            _ => None,
        });
        // A length or a scale is not passed on.
        let Some(data_type) = given.filter(|given| !given.to_string().contains('(')) else {
            continue;
        };
        for cell in values.rows.iter_mut().filter_map(|row| row.content.get_mut(column)) {
            if matches!(cell, Expr::Value(value) if matches!(value.value, Value::SingleQuotedString(_)))
            {
                let (expr, data_type) = (Box::new(cell.clone()), data_type.clone());
                *cell = Expr::Cast {
                    kind: CastKind::Cast,
                    expr,
                    data_type,
                    array: false,
                    format: None,
                };
            }
        }
    }
}

/// `TABLESAMPLE BERNOULLI (p)` on a query's only table keeps each row with that chance.
fn sample_rows(select: &mut Select) -> Result<()> {
    let [TableWithJoins { relation: TableFactor::Table { sample: given, .. }, joins }] =
        &mut select.from[..]
    else {
        return Ok(());
    };
    let Some(TableSampleKind::AfterTableAlias(sample)) =
        given.as_ref().filter(|_| joins.is_empty())
    else {
        return Ok(());
    };
    let is_by_row =
        matches!(sample.name, Some(TableSampleMethod::Bernoulli | TableSampleMethod::System));
    if let Some(percent) = sample
        .quantity
        .clone()
        .filter(|size| is_by_row && size.unit.is_none() && sample.seed.is_none())
    {
        let condition = select.selection.take().unwrap_or(Expr::value(Value::Boolean(true)));
        select.selection =
            Some(expr_like("random() * 100 < ($0) AND ($1)", &[percent.value, condition], None)?);
        *given = None;
    }
    Ok(())
}

fn rewrite_call(expr: &mut Expr) -> Result<()> {
    let Expr::Function(function) = expr else { return Ok(()) };
    if let Some(respelled) = super::exclusion::respell(function)?
        .map_or_else(|| aggregates::respell(function), |own| Ok(Some(own)))?
    {
        *expr = respelled;
        return Ok(());
    }
    let is_row = |a: &_| matches!(a, FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(_)));
    *expr = match (last_part(&function.name).as_str(), &function.args) {
        ("generate_series", _) => expr_like("unnest($0)", std::slice::from_ref(expr), None)?,
        (name, FunctionArguments::List(list)) if is_row_function(name) => {
            row_values(name, &arguments(name, &list.args)?)?
        }
        ("array", FunctionArguments::Subquery(query)) => array_of_rows(query.clone())?,
        // DataFusion would count the rows that an outer join pads, too.
        ("count", FunctionArguments::List(list)) if list.args.iter().any(is_row) => {
            return Err(unsupported("count(table.*) (count one of its columns instead)"));
        }
        _ => return Ok(()),
    };
    Ok(())
}

fn is_row_function(name: &str) -> bool {
    matches!(name, "regexp_matches" | "generate_subscripts" | "_pg_expandarray")
}

fn row_values(function: &str, values: &[Expr]) -> Result<Expr> {
    let template = match (function, values.len()) {
        ("regexp_matches", 2) => "jsonb_elements_text(unnest(regexp_match_list($0, $1, '')))",
        ("regexp_matches", 3) => "jsonb_elements_text(unnest(regexp_match_list($0, $1, $2)))",
        ("generate_subscripts", 2) => "unnest(generate_series(1, array_length($0, $1)))",
        // A row for each element `x`, with its number `n`.
        ("_pg_expandarray", 1) => {
            "named_struct('x', unnest($0), 'n', unnest(generate_series(1, cardinality($0))))"
        }
        (_, count) => {
            return Err(Error::invalid(format!("{function} does not take {count} arguments"))
                .with_sqlstate("42883"));
        }
    };
    expr_like(template, values, None)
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
        "regexp_matches" | "generate_subscripts" => {
            one_column(&function, row_values(&function, &values)?, given.take())?
        }
        "tumble" | "hop" | "session" => time_windows(&function, &values, given.take())?,
        name if noetl_expr::is_function(name) => {
            one_column(name, call(name, &values)?, given.take())?
        }
        _ => return Ok(()),
    };
    Ok(())
}

/// A call in FROM, whose column has the table's name unless it is given another.
fn one_column(function: &str, value: Expr, given: Option<TableAlias>) -> Result<TableFactor> {
    let mut named = given.unwrap_or_else(|| alias(Ident::new(function), []));
    if named.columns.is_empty() {
        named = alias(named.name.clone(), [named.name]);
    }
    Ok(derived(query_like("SELECT $0 AS c0", &[value], None)?, named, true))
}

fn time_windows(function: &str, values: &[Expr], given: Option<TableAlias>) -> Result<TableFactor> {
    let usage = || match function {
        "tumble" => Error::invalid("write TUMBLE(table, column, INTERVAL '…')"),
        "session" => Error::invalid("write SESSION(table, column, INTERVAL '…' [, key…])"),
        _ => Error::invalid("write HOP(table, column, slide interval, size interval)"),
    };
    let fixed = |start: &str, size: usize| {
        let mut size = format!("CAST(${size} AS interval)");
        if Locale::current().zone != Zone::UTC {
            size = format!("fixed_length({size})");
        }
        format!(
            "SELECT *, window_start + {size} AS window_end \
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
    if let Expr::CompoundFieldAccess { root, access_chain } = expr
        && let (Expr::Nested(row), [AccessExpr::Dot(Expr::Identifier(field))]) =
            (root.as_ref(), &access_chain[..])
    {
        let field = Expr::value(Value::SingleQuotedString(folded(field)));
        *expr = call("get_field", &[(**row).clone(), field])?;
    }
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
