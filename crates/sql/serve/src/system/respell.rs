//! Respells the queries that tools send to `pg_catalog`, so that DataFusion can plan them.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    AccessExpr, DataType, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, JoinOperator,
    Query, Select, SelectItem, SetExpr, Statement, TableFactor, Value, VisitMut, VisitorMut,
    visit_expressions, visit_expressions_mut,
};
use datafusion_pg_catalog::sql::rules::{self, SqlStatementRewriteRule};
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::pg_catalog::{self, Class};
use crate::{
    query::Scope,
    sql::{self, Name, constant, folded, last_part},
};

/// Catalogs of things that NoETL does not have. Tools ask about them with much that DataFusion lacks.
const EMPTY_CATALOGS: [&str; 7] = [
    "pg_inherits",
    "pg_policy",
    "pg_publication",
    "pg_publication_rel",
    "pg_rewrite",
    "pg_statistic_ext",
    "pg_trigger",
];

/// These give a row even for no input.
const AGGREGATES: [&str; 9] =
    ["array_agg", "avg", "bool_and", "bool_or", "count", "max", "min", "string_agg", "sum"];

/// PostgreSQL's oids for the catalogs that tools name in casts.
const CATALOG_OIDS: [(&str, i32); 6] = [
    ("pg_type", 1247),
    ("pg_attribute", 1249),
    ("pg_proc", 1255),
    ("pg_class", 1259),
    ("pg_constraint", 2606),
    ("pg_namespace", 2615),
];

/// `_pg_expandarray`: a row for each element `x`, with its number `n`.
const NUMBERED_ELEMENTS: &str = "named_struct('x', unnest($1), \
    'n', unnest(generate_series(1, CAST(cardinality($1) AS bigint))))";

pub(crate) fn rewrite(scope: &Scope, mut statement: Statement) -> Result<Statement> {
    let classes = pg_catalog::classes(&scope.catalog)?;
    if let ControlFlow::Break(error) = statement.visit(&mut Respell { scope, classes: &classes }) {
        return Err(error);
    }
    let library: [&dyn SqlStatementRewriteRule; 8] = [
        &rules::AliasDuplicatedProjectionRewrite,
        &rules::ResolveUnqualifiedIdentifier,
        &rules::RewriteArrayAnyAllOperation,
        &rules::StripCallableQualifier,
        &rules::FixArrayLiteral,
        &rules::StripCollate,
        &rules::RewritePgCatalogOperator,
        &rules::RewriteRegCastToSubquery::new(),
    ];
    Ok(library.iter().fold(statement, |statement, rule| rule.rewrite(statement)))
}

struct Respell<'a> {
    scope: &'a Scope<'a>,
    classes: &'a [Class],
}

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Respell<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if gives_nothing(query) {
            query.order_by = None;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        noetl_plan::name_columns(select);
        flow(if selects_nothing(select) { empty(select) } else { Ok(()) })
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.respell(expr).map(|new| new.into_iter().for_each(|new| *expr = new)))
    }
}

impl Respell<'_> {
    fn respell(&self, expr: &Expr) -> Result<Option<Expr>> {
        match expr {
            Expr::Cast { expr, data_type, .. } if is_regclass(data_type) => {
                let name = constant(expr, &Type::Text, &[]).flatten();
                let oid = name.map(|name| self.oid_of(&name)).transpose()?;
                Ok(oid.map(|oid| Expr::value(Value::Number(oid.to_string(), false))))
            }
            Expr::CompoundFieldAccess { root, access_chain } => match &access_chain[..] {
                [AccessExpr::Dot(Expr::Identifier(field))] => {
                    fill("get_field($1, $2)", &[root, &sql::string_literal(folded(field))])
                        .map(Some)
                }
                _ => Ok(None),
            },
            Expr::Function(function) => {
                match (last_part(&function.name).as_str(), &function.args) {
                    ("array", FunctionArguments::Subquery(query)) if gives_nothing(query) => {
                        sql::parse_expression("CAST(ARRAY[] AS text[])").map(Some)
                    }
                    ("_pg_expandarray", FunctionArguments::List(list)) => only_argument(&list.args)
                        .map(|array| fill(NUMBERED_ELEMENTS, &[array]))
                        .transpose(),
                    _ => Ok(None),
                }
            }
            _ => Ok(None),
        }
    }

    fn oid_of(&self, text: &str) -> Result<i32> {
        if let Ok(oid) = text.parse() {
            return Ok(oid);
        }
        let name = Name::of(&sql::parse_name(text)?)?;
        if let Some((_, oid)) = CATALOG_OIDS.iter().find(|known| known.0 == name.relation) {
            return Ok(*oid);
        }
        let stored = self.scope.relation(&name)?;
        let class =
            self.classes.iter().find(|c| c.schema == stored.schema && c.name == stored.name);
        Ok(class.map_or(0, |class| class.oid))
    }
}

fn is_regclass(data_type: &DataType) -> bool {
    match data_type {
        DataType::Custom(name, _) => last_part(name) == "regclass",
        other => *other == DataType::Regclass,
    }
}

fn only_argument(arguments: &[FunctionArg]) -> Option<&Expr> {
    match arguments {
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => Some(argument),
        _ => None,
    }
}

/// An expression with these parts in place of `$1` and so on.
fn fill(template: &str, parts: &[&Expr]) -> Result<Expr> {
    let mut filled = sql::parse_expression(template)?;
    let _: ControlFlow<()> = visit_expressions_mut(&mut filled, |expr| {
        if let Some(part) = sql::parameter_index(expr).and_then(|index| parts.get(index)) {
            *expr = (*part).clone();
        }
        ControlFlow::Continue(())
    });
    Ok(filled)
}

fn gives_nothing(query: &Query) -> bool {
    matches!(&*query.body, SetExpr::Select(select) if selects_nothing(select))
}

/// Whether a `SELECT` lists its columns and surely has no rows.
fn selects_nothing(select: &Select) -> bool {
    let reads_nothing = select.from.iter().any(|from| {
        let keeps_left = |join: &JoinOperator| {
            use JoinOperator::{CrossJoin, Inner, Join, Left, LeftOuter};
            matches!(join, Join(_) | Inner(_) | Left(_) | LeftOuter(_) | CrossJoin(_))
        };
        is_empty(&from.relation) && from.joins.iter().all(|join| keeps_left(&join.join_operator))
    });
    let is_plain = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => !aggregates(expr),
        _ => false,
    };
    reads_nothing && select.having.is_none() && select.projection.iter().all(is_plain)
}

/// Whether an expression calls an aggregate, other than in a subquery.
fn aggregates(expr: &Expr) -> bool {
    let mut expr = expr.clone();
    let _: ControlFlow<()> = visit_expressions_mut(&mut expr, |expr| {
        if let Expr::Subquery(_) = expr {
            *expr = Expr::value(Value::Null);
        }
        ControlFlow::Continue(())
    });
    let found = visit_expressions(&expr, |expr| match expr {
        Expr::Function(call) if AGGREGATES.contains(&last_part(&call.name).as_str()) => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

fn is_empty(table: &TableFactor) -> bool {
    let TableFactor::Table { name, args, .. } = table else { return false };
    match args.as_ref().map(|call| only_argument(&call.args)) {
        None => Name::of(name).is_ok_and(|name| {
            pg_catalog::claims(&name) && EMPTY_CATALOGS.contains(&name.relation.as_str())
        }),
        // No relation has storage options.
        Some(Some(Expr::CompoundIdentifier(column))) if last_part(name) == "unnest" => {
            column.last().is_some_and(|column| folded(column) == "reloptions")
        }
        Some(_) => false,
    }
}

/// Keeps only the names of a `SELECT` that has no rows.
fn empty(select: &mut Select) -> Result<()> {
    let null = sql::parse_expression("CAST(NULL AS text)")?;
    let names = select.projection.iter().filter_map(|item| match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(alias.clone()),
        SelectItem::UnnamedExpr(expr) => Some(sql::quoted_ident(noetl_plan::column_name(expr))),
        _ => None,
    });
    let items =
        names.map(|alias| SelectItem::ExprWithAlias { expr: null.clone(), alias }).collect();
    sql::select_from_template("SELECT 1 WHERE false", |nothing| {
        nothing.projection = items;
        std::mem::swap(select, nothing);
    })
    .map(drop)
}
