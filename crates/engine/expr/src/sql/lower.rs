//! Turns an analysed DataFusion expression into the form that a view stores.

use datafusion::{
    common::{
        DFSchema,
        tree_node::{Transformed, TreeNode},
    },
    logical_expr::{
        self, Between, BinaryExpr, Expr as Logical, ExprSchemable, Operator, Volatility, utils,
    },
};
use noetl_core::{Error, Result};
use noetl_pb::{Call, Expr, Literal, expr::Kind};
use noetl_types::{ColumnWriter, Type};

use super::{
    bind::{Binder, OPERATORS},
    error::{error, external, too_deep},
    udf::{BoundFunction, CAST, UnboundFunction, implementation},
};
use crate::{
    foreign,
    functions::{DIRECTOR, needs_director, takes_regex},
    registry,
};

/// Protocol buffers nest at most 100 messages, and each level of an expression is two.
const MAX_DEPTH: usize = 42;
/// From this depth on, a chain such as `a + b + c` is stored flat.
const FLATTENED_DEPTH: usize = 8;

/// Refuses what a view cannot keep, such as a function whose value changes from call to call.
pub fn lower(expr: &Logical, schema: &DFSchema) -> Result<Expr> {
    let bind_late = |expr: Logical| match &expr {
        Logical::ScalarFunction(call)
            if implementation::<UnboundFunction>(&call.func).is_some() =>
        {
            Binder(schema).bind(expr).map(Transformed::yes).map_err(external)
        }
        _ => Ok(Transformed::no(expr)),
    };
    let lowered = convert(&expr.clone().transform_up(bind_late).map_err(error)?.data, schema)?;
    if depth(&lowered) > MAX_DEPTH { Err(too_deep()) } else { Ok(lowered) }
}

fn depth(expr: &Expr) -> usize {
    match &expr.kind {
        Some(Kind::Call(call)) => 1 + call.arguments.iter().map(depth).max().unwrap_or(0),
        _ => 1,
    }
}

fn typed(ty: &Type, kind: Kind) -> Expr {
    Expr { r#type: ty.to_string(), kind: Some(kind) }
}

fn literal(ty: &Type, text: Option<&str>) -> Expr {
    typed(ty, Kind::Literal(Literal { text: text.map(str::to_owned) }))
}

fn call(function: &str, ty: &Type, mut arguments: Vec<Expr>) -> Expr {
    if takes_regex(function)
        && let Some(pattern) =
            arguments.get_mut(1).filter(|own| own.r#type == Type::Text.to_string())
    {
        match &mut pattern.kind {
            Some(Kind::Literal(Literal { text })) => text
                .iter_mut()
                .filter(|text| needs_director(text))
                .for_each(|text| text.insert_str(0, DIRECTOR)),
            _ => {
                *pattern = call(
                    "||",
                    &Type::Text,
                    vec![literal(&Type::Text, Some(DIRECTOR)), pattern.clone()],
                )
            }
        }
    }
    if registry::is_operator(function)
        && arguments.first().is_some_and(|first| depth(first) >= FLATTENED_DEPTH)
        && let Some(Kind::Call(inner)) = &mut arguments[0].kind
        && inner.function == function
    {
        let links = std::mem::take(&mut inner.arguments);
        arguments.splice(..1, links);
    }
    typed(ty, Kind::Call(Call { function: function.to_owned(), arguments }))
}

fn test(function: &str, arguments: Vec<Expr>) -> Expr {
    call(function, &Type::Bool, arguments)
}

fn negate_if(negated: bool, expr: Expr) -> Expr {
    if negated { test("not", vec![expr]) } else { expr }
}

fn cast(expr: Expr, to: &Type) -> Expr {
    match &expr.kind {
        _ if expr.r#type == to.to_string() => expr,
        Some(Kind::Literal(Literal { text: None })) => literal(to, None),
        _ => call(CAST, to, vec![expr]),
    }
}

fn refuse(what: impl std::fmt::Display) -> Error {
    Error::invalid(format!("a view cannot maintain {what}")).with_sqlstate("0A000")
}

fn convert(expr: &Logical, schema: &DFSchema) -> Result<Expr> {
    let one = |expr: &Logical| convert(expr, schema);
    let condition = |expr: &Logical| Ok::<_, Error>(cast(one(expr)?, &Type::Bool));
    let truth = |function, expr: &Logical, value| {
        Ok::<_, Error>(test(function, vec![condition(expr)?, literal(&Type::Bool, Some(value))]))
    };
    let own_type = || Type::from_arrow(&expr.get_type(schema).map_err(error)?);
    Ok(match expr {
        Logical::Alias(alias) => one(&alias.expr)?,
        Logical::Column(column) => {
            typed(&own_type()?, Kind::Column(schema.index_of_column(column).map_err(error)? as u32))
        }
        Logical::Literal(value, _) => {
            let ty = own_type()?;
            let value = noetl_types::cast(&value.to_array().map_err(error)?, &ty)?;
            literal(&ty, ColumnWriter::new(&value)?.string(0).as_deref())
        }
        Logical::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
            let operands = utils::split_binary(expr, *op).into_iter().map(condition);
            test(if *op == Operator::And { "and" } else { "or" }, operands.collect::<Result<_>>()?)
        }
        Logical::BinaryExpr(BinaryExpr { left, op, right }) => {
            let name = OPERATORS.iter().find(|known| known.0 == *op);
            let name = name.ok_or_else(|| refuse(format!("the operator {op}")))?.1;
            call(name, &own_type()?, vec![one(left)?, one(right)?])
        }
        Logical::Negative(value) => call("neg", &own_type()?, vec![one(value)?]),
        Logical::Not(value) => test("not", vec![condition(value)?]),
        Logical::IsNull(value) | Logical::IsUnknown(value) => test("is_null", vec![one(value)?]),
        Logical::IsNotNull(value) | Logical::IsNotUnknown(value) => {
            test("is_not_null", vec![one(value)?])
        }
        Logical::IsTrue(value) => truth("is_not_distinct", value, "t")?,
        Logical::IsNotTrue(value) => truth("is_distinct", value, "t")?,
        Logical::IsFalse(value) => truth("is_not_distinct", value, "f")?,
        Logical::IsNotFalse(value) => truth("is_distinct", value, "f")?,
        Logical::Between(Between { expr, negated, low, high }) => {
            let above = test(">=", vec![one(expr)?, one(low)?]);
            negate_if(*negated, test("and", vec![above, test("<=", vec![one(expr)?, one(high)?])]))
        }
        Logical::InList(within) => {
            let values = [within.expr.as_ref()].into_iter().chain(&within.list).map(one);
            negate_if(within.negated, test("in", values.collect::<Result<_>>()?))
        }
        Logical::Case(case) => {
            let (ty, mut operands) = (own_type()?, Vec::new());
            for (when, then) in &case.when_then_expr {
                operands.push(match &case.expr {
                    Some(value) => test("=", vec![one(value)?, one(when)?]),
                    None => condition(when)?,
                });
                operands.push(cast(one(then)?, &ty));
            }
            operands
                .push(cast(case.else_expr.as_deref().map_or(Ok(literal(&ty, None)), one)?, &ty));
            call("case", &ty, operands)
        }
        // DataFusion casts text to a long string for some of its own functions.
        Logical::Cast(inner) => {
            cast(one(&inner.expr)?, &foreign::result_type(inner.field.data_type())?)
        }
        Logical::ScalarFunction(function) => convert_call(function, expr, schema)?,
        Logical::Placeholder(parameter) => {
            return Err(refuse(format!("the parameter {}", parameter.id)));
        }
        other => return Err(refuse(format!("`{other}` here"))),
    })
}

fn convert_call(
    function: &logical_expr::expr::ScalarFunction,
    expr: &Logical,
    schema: &DFSchema,
) -> Result<Expr> {
    let name = function.name();
    let arguments = function.args.iter().map(|argument| convert(argument, schema));
    let mut arguments = arguments.collect::<Result<Vec<_>>>()?;
    match implementation::<BoundFunction>(&function.func) {
        Some(BoundFunction { function: None, result, .. }) => Ok(cast(arguments.remove(0), result)),
        Some(BoundFunction { result, .. }) => Ok(call(name, result, arguments)),
        None if function.func.signature().volatility != Volatility::Immutable => {
            Err(refuse(format!("{name}(), whose value changes from one call to the next")))
        }
        None if matches!(name, "struct" | "named_struct" | "get_field" | "map") => {
            Err(refuse("a row value; use jsonb_build_object"))
        }
        None => Ok(call(
            name,
            &foreign::result_type(&expr.get_type(schema).map_err(error)?)?,
            arguments,
        )),
    }
}
