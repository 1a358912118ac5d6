//! Building and inspecting scalar expressions. A column is an id in the algebra, and a position in
//! a finished plan.

use datafusion::arrow::{
    array::{Array, ArrayRef, AsArray},
    datatypes::IntervalMonthDayNanoType,
};
use noetl_core::{Error, ErrorKind, Result};
use noetl_expr::Evaluator;
use noetl_pb::{Call, Expr, Literal, expr::Kind};
use noetl_types::{ColumnWriter, Type};

use crate::rel::{Id, Ids};

pub(crate) const BOOLEAN: &str = "boolean";
pub(crate) const INTEGER: &str = "integer";
pub(crate) const BIGINT: &str = "bigint";
pub(crate) const MICROS_PER_DAY: i64 = 86_400_000_000;
const LIMIT_EXCEEDED: &str = "54000";

pub(crate) fn column(id: Id, type_name: &str) -> Expr {
    Expr { r#type: type_name.to_owned(), kind: Some(Kind::Column(id)) }
}

fn constant(text: Option<String>, type_name: &str) -> Expr {
    Expr { r#type: type_name.to_owned(), kind: Some(Kind::Literal(Literal { text })) }
}

pub(crate) fn literal(value: impl ToString, type_name: &str) -> Expr {
    constant(Some(value.to_string()), type_name)
}

pub(crate) fn null(type_name: &str) -> Expr {
    constant(None, type_name)
}

pub(crate) fn call(function: &str, arguments: Vec<Expr>, type_name: &str) -> Expr {
    let call = Call { function: function.to_owned(), arguments };
    Expr { r#type: type_name.to_owned(), kind: Some(Kind::Call(call)) }
}

pub(crate) fn cast(expr: Expr, type_name: &str) -> Expr {
    if expr.r#type == type_name { expr } else { call("cast", vec![expr], type_name) }
}

pub(crate) fn compare(operator: &str, left: Expr, right: Expr) -> Expr {
    call(operator, vec![left, right], BOOLEAN)
}

pub(crate) fn not(expr: Expr) -> Expr {
    call("not", vec![expr], BOOLEAN)
}

pub(crate) fn coalesce(first: Expr, second: Expr) -> Expr {
    let type_name = first.r#type.clone();
    call("coalesce", vec![first, second], &type_name)
}

pub(crate) fn choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr {
    let type_name = then.r#type.clone();
    call("case", vec![condition, then, otherwise], &type_name)
}

pub(crate) fn and(terms: Vec<Expr>) -> Expr {
    connect("and", true, terms)
}

pub(crate) fn or(terms: Vec<Expr>) -> Expr {
    connect("or", false, terms)
}

fn connect(connective: &str, neutral: bool, terms: Vec<Expr>) -> Expr {
    let mut terms: Vec<_> = terms.into_iter().flat_map(|term| split(term, connective)).collect();
    terms.retain(|term| as_bool(term) != Some(neutral));
    if terms.iter().any(|term| as_bool(term) == Some(!neutral)) {
        return literal(!neutral, BOOLEAN);
    }
    match terms.len() {
        0 => literal(neutral, BOOLEAN),
        1 => terms.remove(0),
        _ => call(connective, terms, BOOLEAN),
    }
}

/// The terms of a nest of `and`s, or of `or`s.
pub(crate) fn split(expr: Expr, connective: &str) -> Vec<Expr> {
    match expr.kind {
        Some(Kind::Call(call)) if call.function == connective => {
            call.arguments.into_iter().flat_map(|term| split(term, connective)).collect()
        }
        _ => vec![expr],
    }
}

pub(crate) fn as_column(expr: &Expr) -> Option<Id> {
    match expr.kind {
        Some(Kind::Column(id)) => Some(id),
        _ => None,
    }
}

pub(crate) fn as_call(expr: &Expr) -> Option<(&str, &[Expr])> {
    match &expr.kind {
        Some(Kind::Call(call)) => Some((&call.function, &call.arguments)),
        _ => None,
    }
}

/// `Some(None)` is the NULL literal.
pub(crate) fn as_literal(expr: &Expr) -> Option<Option<&str>> {
    match &expr.kind {
        Some(Kind::Literal(literal)) => Some(literal.text.as_deref()),
        _ => None,
    }
}

pub(crate) fn as_bool(expr: &Expr) -> Option<bool> {
    let text = as_literal(expr)?.filter(|_| expr.r#type == BOOLEAN)?;
    Some(text.starts_with('t'))
}

pub(crate) fn as_integer(expr: &Expr) -> Option<i64> {
    as_literal(expr)??.parse().ok()
}

/// The length of a constant interval. One with months has no fixed length.
pub(crate) fn as_micros(expr: &Expr) -> Option<i64> {
    as_literal(expr)??;
    let value = evaluate(expr)?;
    let interval = value.as_primitive_opt::<IntervalMonthDayNanoType>()?.value(0);
    let days = i64::from(interval.days).checked_mul(MICROS_PER_DAY)?;
    days.checked_add(interval.nanoseconds / 1000).filter(|_| interval.months == 0)
}

pub(crate) fn has_days(interval: &Expr) -> bool {
    as_literal(interval).flatten().is_some_and(|text| text.contains("day"))
}

pub(crate) fn is_timestamp(expr: &Expr) -> bool {
    matches!(expr.r#type.parse(), Ok(Type::Timestamp | Type::TimestampTz))
}

/// The comparison that holds with its operands swapped, if `operator` is one of order or equality.
pub(crate) fn mirrored(operator: &str) -> Option<&'static str> {
    Some(match operator {
        "<" => ">",
        "<=" => ">=",
        ">" => "<",
        ">=" => "<=",
        "=" => "=",
        _ => return None,
    })
}

/// A name for a column that holds `expr`, which only `explain` shows.
pub(crate) fn label(expr: &Expr) -> String {
    match as_call(expr) {
        Some((function, _)) if function.starts_with(char::is_alphabetic) => {
            format!("{function}_value")
        }
        _ => "computed".to_owned(),
    }
}

pub(crate) fn size(expr: &Expr) -> usize {
    1 + as_call(expr).map_or(0, |(_, arguments)| arguments.iter().map(size).sum())
}

pub(crate) fn depth(expr: &Expr) -> usize {
    1 + as_call(expr).and_then(|(_, arguments)| arguments.iter().map(depth).max()).unwrap_or(0)
}

pub(crate) fn columns(expr: &Expr) -> Ids {
    match &expr.kind {
        Some(Kind::Column(id)) => Ids::from([*id]),
        Some(Kind::Call(call)) => call.arguments.iter().flat_map(columns).collect(),
        _ => Ids::new(),
    }
}

pub(crate) fn touches(expr: &Expr, ids: &Ids) -> bool {
    !columns(expr).is_disjoint(ids)
}

pub(crate) fn is_within(expr: &Expr, ids: &Ids) -> bool {
    columns(expr).is_subset(ids)
}

/// Visits each column reference, which `replace` may overwrite.
pub(crate) fn edit_columns(expr: &mut Expr, replace: &mut dyn FnMut(Id, &mut Expr)) {
    match &mut expr.kind {
        Some(Kind::Column(id)) => replace(*id, expr),
        Some(Kind::Call(call)) => call.arguments.iter_mut().for_each(|a| edit_columns(a, replace)),
        _ => {}
    }
}

pub(crate) fn edit_ids(expr: &mut Expr, edit: &mut dyn FnMut(&mut Id)) {
    edit_columns(expr, &mut |mut id, expr| {
        edit(&mut id);
        expr.kind = Some(Kind::Column(id));
    });
}

/// Replaces the columns that `definitions` define.
pub(crate) fn substitute(mut expr: Expr, definitions: &[(Id, Expr)]) -> Expr {
    edit_columns(&mut expr, &mut |id, expr| {
        if let Some((_, definition)) = definitions.iter().find(|(defined, _)| *defined == id) {
            *expr = definition.clone();
        }
    });
    expr
}

fn evaluate(expr: &Expr) -> Option<ArrayRef> {
    Evaluator::new(expr).ok()?.evaluate(&[], 1).ok()
}

/// Computes the constant parts. One that fails stays, and fails only if a row reaches it.
pub(crate) fn fold(mut expr: Expr) -> Expr {
    let Some(Kind::Call(call)) = &mut expr.kind else { return expr };
    call.arguments = std::mem::take(&mut call.arguments).into_iter().map(fold).collect();
    if call.arguments.iter().any(|argument| as_literal(argument).is_none()) {
        return expr;
    }
    // A series is far shorter as a call than as its values.
    if call.function == "generate_series" {
        return expr;
    }
    let computed = || {
        let value = evaluate(&expr)?;
        if value.is_null(0) {
            return Some(null(&expr.r#type));
        }
        let mut text = Vec::new();
        ColumnWriter::new(value.as_ref()).ok()?.text(0, &mut text);
        Some(literal(String::from_utf8(text).ok()?, &expr.r#type))
    };
    computed().unwrap_or(expr)
}

/// Refuses a part that is past a limit whatever the row, such as an endless series. In a view it
/// would be NULL in every row.
pub(crate) fn check_limits(expr: &Expr) -> Result<()> {
    let Some((function, arguments)) = as_call(expr) else { return Ok(()) };
    arguments.iter().try_for_each(check_limits)?;
    let is_infinite =
        |bound: &Expr| matches!(as_literal(bound), Some(Some("infinity" | "-infinity")));
    if function == "generate_series" && arguments.iter().any(is_infinite) {
        let message = "generate_series from or to infinity has no end";
        return Err(Error::invalid(message).with_sqlstate(LIMIT_EXCEEDED));
    }
    if !columns(expr).is_empty() {
        return Ok(());
    }
    match Evaluator::new(expr).and_then(|constant| constant.evaluate(&[], 1)) {
        Err(error) if error.sqlstate() == Some(LIMIT_EXCEEDED) => {
            Err(error.with_kind(ErrorKind::Invalid))
        }
        _ => Ok(()),
    }
}

/// Casts two values to the one type in which they compare.
pub(crate) fn unify(left: Expr, right: Expr) -> (Expr, Expr) {
    let (Ok(a), Ok(b)) = (left.r#type.parse::<Type>(), right.r#type.parse::<Type>()) else {
        return (left, right);
    };
    let either = |wanted: Type| a == wanted || b == wanted;
    let common = match () {
        () if a == b => a,
        () if a.is_integer() && b.is_integer() && either(Type::Int8) => Type::Int8,
        () if a.is_integer() && b.is_integer() => Type::Int4,
        () if a.is_number() && b.is_float() || a.is_float() && b.is_number() => Type::Float8,
        () if a.is_number() && b.is_number() => Type::Numeric,
        () if either(Type::TimestampTz) => Type::TimestampTz,
        () if either(Type::Timestamp) => Type::Timestamp,
        () if a == Type::Text => b,
        () => a,
    };
    let common = common.to_string();
    (fold(cast(left, &common)), fold(cast(right, &common)))
}
