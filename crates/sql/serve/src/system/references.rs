//! The types that only the catalogs have, in terms of ours.
//!
//! A `regclass` or one of its kin is an oid, which becomes a name wherever it is shown or used as
//! text. An `int2vector` is an array whose subscripts start at 0, and which is shown with spaces.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Query,
    SelectItem, SetExpr, Subscript, TableFactor,
};
use noetl_core::Result;
use noetl_plan::{
    Part, call, column_name, derived, expr_like, plain_argument, query_like, table_alias, walk,
};
use noetl_types::Type;

use super::{
    functions::is_function,
    tables::{self, Table},
};
use crate::sql::{Name, folded, last_part, quoted_ident};

const REFERENCES: [&str; 6] =
    ["regclass", "regtype", "regproc", "regprocedure", "regnamespace", "regrole"];

#[derive(Default)]
pub(super) struct Uses {
    /// The system's functions that the query calls.
    pub functions: BTreeSet<String>,
    pub has_tableoid: bool,
}

/// The catalogs that a query reads.
struct Catalogs(Vec<&'static Table>);

pub(super) fn respell(query: &mut Query) -> Result<Uses> {
    let (mut catalogs, mut has_references, mut uses) =
        (Catalogs(Vec::new()), false, Uses::default());
    walk(query, &mut |part| {
        match part {
            Part::Table(table) => catalogs.0.extend(respell_table(table)?),
            Part::Expr(expr) => has_references |= Catalogs(Vec::new()).special_type(expr).is_some(),
            _ => {}
        }
        Ok(())
    })?;
    if has_references || !catalogs.0.is_empty() {
        catalogs.show_outputs(&mut query.body)?;
        walk(query, &mut |part| match part {
            Part::SelectStart(select) => {
                select.projection.iter_mut().for_each(name_item);
                Ok(())
            }
            Part::Expr(expr) => catalogs.respell(expr),
            _ => Ok(()),
        })?;
    }
    walk(query, &mut |part| {
        match part {
            Part::Expr(Expr::Function(call)) => {
                uses.functions.extend(Some(last_part(&call.name)).filter(|name| is_function(name)))
            }
            Part::Expr(expr) if !catalogs.0.is_empty() => {
                uses.has_tableoid |= column_of(expr).is_some_and(|name| name == "tableoid")
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(uses)
}

/// Returns the catalog that it reads, if any.
fn respell_table(table: &mut TableFactor) -> Result<Option<&'static Table>> {
    let TableFactor::Table { name, args, alias, .. } = table else { return Ok(None) };
    let given = args.as_ref().and_then(|call| call.args.first()).and_then(plain_argument).cloned();
    if let Some(options) = given.filter(|_| last_part(name) == "pg_options_to_table") {
        let template = "SELECT split_part(o, '=', 1) AS option_name, substr(o, strpos(o, '=') + 1) AS option_value FROM unnest($0) AS o";
        let alias = alias.take().unwrap_or_else(|| table_alias(quoted_ident(last_part(name)), []));
        *table = derived(query_like(template, &[options], None)?, alias, true);
        return Ok(None);
    }
    let found = tables::find(&Name::of(name)?);
    args.take_if(|call| found.is_some() && call.args.is_empty());
    Ok(found)
}

/// Keeps the name of a column whose expression may be respelled.
fn name_item(item: &mut SelectItem) {
    if let SelectItem::UnnamedExpr(expr @ Expr::Cast { .. }) = item {
        *item = SelectItem::ExprWithAlias {
            alias: quoted_ident(column_name(expr)),
            expr: expr.clone(),
        };
    }
}

fn column_of(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(folded(name)),
        Expr::CompoundIdentifier(path) => path.last().map(folded),
        _ => None,
    }
}

fn reference(name: &str) -> Option<&'static str> {
    REFERENCES
        .into_iter()
        .find(|known| *known == name.trim_start_matches("pg_catalog."))
        .map(|known| known.trim_end_matches("edure"))
}

impl Catalogs {
    fn special_type(&self, expr: &Expr) -> Option<&'static str> {
        match expr {
            Expr::Nested(inner) => self.special_type(inner),
            Expr::Cast { data_type, .. } => reference(&data_type.to_string().to_ascii_lowercase()),
            Expr::Function(call) => {
                let name = last_part(&call.name);
                reference(name.strip_prefix("to_").or(name.strip_suffix("in"))?)
            }
            other => self.of_column(&column_of(other)?),
        }
    }

    fn of_column(&self, name: &str) -> Option<&'static str> {
        self.0
            .iter()
            .filter_map(|table| table.declared(name))
            .find(|declared| *declared == "regproc" || declared.ends_with("vector"))
    }

    fn is_vector(&self, expr: &Expr) -> bool {
        self.special_type(expr).is_some_and(|declared| declared.ends_with("vector"))
    }

    /// Makes a value its text, if it is of one of these types.
    fn show(&self, expr: &mut Expr) -> Result<()> {
        *expr = match self.special_type(expr) {
            Some("int2vector" | "oidvector") => {
                expr_like("array_to_string($0, ' ')", std::slice::from_ref(expr), None)?
            }
            Some(reference) => call(&format!("{reference}out"), std::slice::from_ref(expr))?,
            None => return Ok(()),
        };
        Ok(())
    }

    fn show_outputs(&self, body: &mut SetExpr) -> Result<()> {
        match body {
            SetExpr::Select(select) => select.projection.iter_mut().try_for_each(|item| {
                if let SelectItem::UnnamedExpr(expr) = item
                    && self.special_type(expr).is_some()
                {
                    *item = SelectItem::ExprWithAlias {
                        alias: quoted_ident(column_name(expr)),
                        expr: expr.clone(),
                    };
                }
                if let SelectItem::ExprWithAlias { expr, .. } = item {
                    self.show(expr)
                } else {
                    Ok(())
                }
            }),
            SetExpr::Query(query) => self.show_outputs(&mut query.body),
            SetExpr::SetOperation { left, right, .. } => {
                self.show_outputs(left).and(self.show_outputs(right))
            }
            _ => Ok(()),
        }
    }

    fn respell(&self, expr: &mut Expr) -> Result<()> {
        let (own, shifted) = (self.special_type(expr), |template, value: &Expr| {
            expr_like(template, std::slice::from_ref(value), None)
        });
        match expr {
            Expr::Cast { expr: value, .. } if let Some(reference) = own => {
                *expr = call(&format!("{reference}in"), std::slice::from_ref(value))?
            }
            Expr::Cast { expr: value, data_type, .. }
                if data_type.to_string().parse() == Ok(Type::Text) =>
            {
                self.show(value)?
            }
            Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => {
                self.show(left).and(self.show(right))?
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                let (is_vector, last) = match &mut access_chain[..] {
                    [.., AccessExpr::Dot(column), last] => (self.is_vector(column), last),
                    [.., last] => (self.is_vector(root), last),
                    [] => return Ok(()),
                };
                if let (true, AccessExpr::Subscript(Subscript::Index { index })) = (is_vector, last)
                {
                    *index = shifted("($0) + 1", index)?;
                }
            }
            Expr::Function(function) => {
                let (name, FunctionArguments::List(list)) =
                    (last_part(&function.name), &mut function.args)
                else {
                    return Ok(());
                };
                let mut values = list.args.iter_mut().filter_map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
                    _ => None,
                });
                match name.as_str() {
                    "format" | "concat" | "concat_ws" | "quote_ident" | "quote_literal" => {
                        values.try_for_each(|value| self.show(value))?
                    }
                    "generate_subscripts" | "array_lower" | "array_upper"
                        if values.next().is_some_and(|array| self.is_vector(array)) =>
                    {
                        *expr = shifted("($0 - 1)", expr)?;
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }
}
