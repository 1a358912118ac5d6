//! SQL text and syntax trees: parsing, parameters, and small helpers over sqlparser's types.

mod bind;
mod connector;
mod cursor;
mod objects;
mod parse;
mod position;
mod respell;
mod roles;
mod script;
mod session_command;
mod tokens;
mod words;

use std::{fmt, ops::ControlFlow};

pub(crate) use bind::{Parameter, bind, constant, parameter_index};
pub(crate) use connector::CreateConnector;
pub(crate) use cursor::CursorCommand;
use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, ObjectName, Parens, Query, Select, SetExpr, Value, visit_expressions_mut,
};
use noetl_core::{Error, ErrorKind, Result};
pub(crate) use noetl_plan::{folded, last_part};
pub(crate) use objects::{Alteration, CreateFunction, Ddl};
pub(crate) use parse::{Kind, Statement, parse_expression, parse_name, parse_query};
pub(crate) use position::error_position;
pub(crate) use respell::SUBSCRIPT;
pub(crate) use roles::{GrantOn, Granting, RoleOption};
pub(crate) use script::parse;
pub(crate) use session_command::{Modes, SessionCommand};

/// The rows of a query that is a VALUES list and no more.
pub(crate) fn plain_values(source: &Query) -> Option<&[Parens<Vec<Expr>>]> {
    let plain = source.with.is_none() && source.order_by.is_none() && source.limit_clause.is_none();
    match &*source.body {
        SetExpr::Values(values) if plain && source.fetch.is_none() => Some(&values.rows),
        _ => None,
    }
}

/// A relation's name, as a statement gives it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name {
    pub schema: Option<String>,
    pub relation: String,
}

impl Name {
    /// A leading database name is ignored, since every name stands for the one database.
    pub(crate) fn of(name: &ObjectName) -> Result<Self> {
        let mut parts = name.0.iter().rev().filter_map(|part| part.as_ident()).map(folded);
        match parts.next() {
            Some(relation) if name.0.len() <= 3 => Ok(Self { relation, schema: parts.next() }),
            _ => Err(syntax_error(format!("`{name}` is not a relation's name"))),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.relation),
            None => f.write_str(&self.relation),
        }
    }
}

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn quoted_ident(name: impl Into<String>) -> Ident {
    Ident::with_quote('"', name)
}

pub(crate) fn string_literal(text: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

/// An expression as text that parses back to it. sqlparser's own printing takes two quotes in a
/// string for one that is escaped already.
pub(crate) fn expression_text(expr: &Expr) -> String {
    let mut expr = expr.clone();
    let _: ControlFlow<()> = visit_expressions_mut(&mut expr, |expr| {
        if let Expr::Value(literal) = expr
            && let Value::SingleQuotedString(text) = &literal.value
        {
            literal.value = Value::Placeholder(format!("'{}'", text.replace('\'', "''")));
        }
        ControlFlow::Continue(())
    });
    expr.to_string()
}

/// The `SELECT` that names a query's columns.
pub(crate) fn first_select(body: &mut SetExpr) -> Option<&mut Select> {
    match body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(query) => first_select(&mut query.body),
        SetExpr::SetOperation { left, .. } => first_select(left),
        _ => None,
    }
}

/// Parses a `SELECT` of our own, and lets `fill` put the user's expressions into it.
pub(crate) fn select_from_template(
    template: &str,
    fill: impl FnOnce(&mut Select),
) -> Result<Box<Query>> {
    let mut query = parse_query(template)?;
    fill(first_select(&mut query.body).ok_or_else(|| Error::internal("not a SELECT"))?);
    Ok(query)
}

pub(crate) fn select_item(expr: Expr, position: usize) -> ast::SelectItem {
    ast::SelectItem::ExprWithAlias { expr, alias: quoted_ident(format!("#{position}")) }
}

pub(crate) fn is_default_keyword(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(word)
        if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

/// Text as SQL allows it.
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str> {
    let text = std::str::from_utf8(bytes).ok().filter(|_| !bytes.contains(&0));
    text.ok_or_else(|| {
        Error::failed("invalid byte sequence for encoding \"UTF8\"").with_sqlstate("22021")
    })
}

/// An error's own SQLSTATE, or the one nearest to its kind.
pub fn sqlstate(error: &Error) -> &str {
    error.sqlstate().unwrap_or(match error.kind() {
        ErrorKind::Invalid => "42000",
        ErrorKind::Failed => "22000",
        ErrorKind::NotFound => "42704",
        ErrorKind::Conflict => "40001",
        ErrorKind::Unavailable => "58000",
        ErrorKind::Denied => "42501",
        ErrorKind::Exhausted => "53000",
        ErrorKind::Corrupt => "XX001",
        ErrorKind::Cancelled => "57014",
        ErrorKind::Internal => "XX000",
    })
}

pub(crate) fn syntax_error(message: impl fmt::Display) -> Error {
    Error::invalid(message).with_sqlstate("42601")
}

pub(crate) fn unsupported(what: impl fmt::Display) -> Error {
    Error::invalid(format!("{what} is not supported")).with_sqlstate("0A000")
}
