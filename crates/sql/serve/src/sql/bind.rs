//! Puts parameters, and the functions that ask about the session, into a syntax tree as constants.
//! A value never passes through SQL text.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    DataType, Expr, FunctionArguments, Select, SelectItem, UnaryOperator, Value, Visit, VisitMut,
    VisitorMut, visit_expressions, visit_expressions_mut,
};
use noetl_core::{Error, Result};
use noetl_types::Type;

use super::{folded, last_part, parse_expression, quoted_ident, string_literal};
use crate::variables::Variables;

#[derive(Clone, Debug, Default)]
pub(crate) struct Parameter {
    /// With none, it takes its type from its place, as a quoted literal does.
    pub sql_type: Option<Type>,
    /// PostgreSQL's text form. `None` is NULL.
    pub text: Option<String>,
}

impl Parameter {
    fn expr(&self) -> Result<Expr> {
        let value = self.text.as_ref().map_or(Expr::value(Value::Null), string_literal);
        match &self.sql_type {
            Some(sql_type) => cast(value, sql_type),
            None => Ok(value),
        }
    }
}

fn cast(value: Expr, sql_type: &Type) -> Result<Expr> {
    let mut cast = parse_expression(&format!("CAST(NULL AS {sql_type})"))?;
    if let Expr::Cast { expr, .. } = &mut cast {
        **expr = value;
    }
    Ok(cast)
}

/// 0 for `$1`.
pub(crate) fn parameter_index(expr: &Expr) -> Option<usize> {
    let Expr::Value(literal) = expr else { return None };
    let Value::Placeholder(name) = &literal.value else { return None };
    usize::from(name.strip_prefix('$')?.parse::<u16>().ok()?).checked_sub(1)
}

pub(super) fn parameter_count(tree: &impl Visit) -> usize {
    let mut count = 0;
    let _: ControlFlow<()> = visit_expressions(tree, |expr| {
        count = parameter_index(expr).map_or(count, |index| count.max(index + 1));
        ControlFlow::Continue(())
    });
    count
}

/// `parameters` gives `None` for one that is to stay a placeholder.
pub(crate) fn bind<'a>(
    tree: &mut impl VisitMut,
    parameters: &dyn Fn(usize) -> Result<Option<&'a Parameter>>,
    variables: &Variables,
) -> Result<()> {
    let _ = tree.visit(&mut KeepNames(variables));
    let replacement = |expr: &Expr| match parameter_index(expr) {
        Some(index) => parameters(index)?.map(Parameter::expr).transpose(),
        None => session_function(expr, variables),
    };
    let flow = visit_expressions_mut(tree, |expr| match replacement(expr) {
        Ok(None) => ControlFlow::Continue(()),
        Ok(Some(constant)) => {
            *expr = constant;
            ControlFlow::Continue(())
        }
        Err(error) => ControlFlow::Break(error),
    });
    flow.break_value().map_or(Ok(()), Err)
}

/// Names the columns that are about to become constants.
struct KeepNames<'a>(&'a Variables);

impl VisitorMut for KeepNames<'_> {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && let Ok(Some(_)) = session_function(expr, self.0)
            {
                let name = match &*expr {
                    Expr::Function(function) => last_part(&function.name),
                    word => word.to_string().to_ascii_lowercase(),
                };
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: quoted_ident(name) };
            }
        }
        ControlFlow::Continue(())
    }
}

fn session_function(expr: &Expr, variables: &Variables) -> Result<Option<Expr>> {
    let (name, arguments) = match expr {
        Expr::Identifier(word)
            if word.quote_style.is_none()
                && matches!(folded(word).as_str(), "current_schema" | "current_role") =>
        {
            (folded(word), &[][..])
        }
        Expr::Function(function) => match &function.args {
            FunctionArguments::List(list) => (last_part(&function.name), &list.args[..]),
            _ => (last_part(&function.name), &[][..]),
        },
        _ => return Ok(None),
    };
    let text = match (name.as_str(), arguments) {
        ("version", []) => Some(Variables::version()),
        ("current_user" | "current_role" | "user", []) => Some(variables.current_user().to_owned()),
        ("session_user", []) => Some(variables.user.clone()),
        ("current_database" | "current_catalog", []) => Some(variables.database.clone()),
        ("current_schema", []) => Some(variables.current_schema().to_owned()),
        ("pg_backend_pid", []) => {
            return cast(string_literal(variables.process_id.to_string()), &Type::Int4).map(Some);
        }
        _ => return Ok(None),
    };
    Parameter { sql_type: Some(Type::Text), text }.expr().map(Some)
}

/// The text of a literal or parameter, if reading it as `wanted` can mean nothing but its value.
/// The inner `None` is NULL. This spares most lookups and inserts the planner.
pub(crate) fn constant<'a>(
    expr: &'a Expr,
    wanted: &Type,
    parameters: &'a [Parameter],
) -> Option<Option<std::borrow::Cow<'a, str>>> {
    if let Some(index) = parameter_index(expr) {
        let parameter = parameters.get(index)?;
        let fits = parameter
            .sql_type
            .as_ref()
            .is_none_or(|given| given == wanted || given.is_integer() && wanted.is_number());
        return fits.then(|| parameter.text.as_deref().map(Into::into));
    }
    let fits = |digits: &str| {
        wanted.is_number() && (!wanted.is_integer() || digits.bytes().all(|b| b.is_ascii_digit()))
    };
    // A length or precision could cut the value short, and a bare `char` has a length of 1.
    let is_wanted = |data_type: &DataType| {
        let name = data_type.to_string();
        !name.contains('(')
            && !matches!(data_type, DataType::Char(_) | DataType::Character(_))
            && name.parse().as_ref() == Ok(wanted)
    };
    match expr {
        Expr::Nested(inner) => constant(inner, wanted, parameters),
        Expr::Cast { expr, data_type, .. } if is_wanted(data_type) => {
            constant(expr, wanted, parameters)
        }
        Expr::TypedString(typed) if is_wanted(&typed.data_type) => {
            typed.value.value.clone().into_string().map(|text| Some(text.into()))
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
            Expr::Value(literal) => match &literal.value {
                // `-0.0` is a numeric, which has no negative zero.
                Value::Number(digits, _) if fits(digits) && digits.parse::<f64>() != Ok(0.0) => {
                    Some(Some(format!("-{digits}").into()))
                }
                _ => None,
            },
            _ => None,
        },
        Expr::Value(literal) => match &literal.value {
            Value::Null => Some(None),
            Value::SingleQuotedString(text) | Value::EscapedStringLiteral(text) => {
                Some(Some(text.into()))
            }
            Value::Number(digits, _) if fits(digits) => Some(Some(digits.into())),
            Value::Boolean(value) if *wanted == Type::Bool => {
                Some(Some(if *value { "t" } else { "f" }.into()))
            }
            _ => None,
        },
        _ => None,
    }
}

impl Parameter {
    /// Looks parameters up for `bind`.
    pub(crate) fn at(parameters: &[Self], index: usize) -> Result<Option<&Self>> {
        parameters.get(index).map(Some).ok_or_else(|| {
            Error::invalid(format!("there is no parameter ${}", index + 1)).with_sqlstate("42P02")
        })
    }
}
