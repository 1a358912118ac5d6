//! Settles the types of one expression node, whose operands are settled already.

use std::sync::Arc;

use arrow::{
    array::Array,
    datatypes::{DataType, Field},
};
use datafusion::{
    common::{DFSchema, ScalarValue},
    logical_expr::{
        Between, BinaryExpr, Case, Cast, Expr, ExprSchemable, Operator, binary_expr,
        expr::{InList, Placeholder},
        lit,
    },
};
use noetl_core::{Error, ErrorKind, Result};
use noetl_types::{MAX_DECIMAL_PRECISION, Type, can_cast, cannot_cast, numeric};

use super::{
    error,
    frames::respell_range,
    udf::{BoundFunction, CASE, CASE_OF, CAST, NUMBER, UnboundFunction, implementation, scalar},
};
use crate::{
    coerce::{self, Argument},
    foreign, functions, registry,
};

/// The operators that DataFusion may write into a plan, and their names here.
pub(super) const OPERATORS: [(Operator, &str); 19] = [
    (Operator::Eq, "="),
    (Operator::NotEq, "<>"),
    (Operator::Lt, "<"),
    (Operator::LtEq, "<="),
    (Operator::Gt, ">"),
    (Operator::GtEq, ">="),
    (Operator::IsDistinctFrom, "is_distinct"),
    (Operator::IsNotDistinctFrom, "is_not_distinct"),
    (Operator::Plus, "+"),
    (Operator::Minus, "-"),
    (Operator::Multiply, "*"),
    (Operator::Divide, "/"),
    (Operator::Modulo, "%"),
    (Operator::StringConcat, "||"),
    (Operator::BitwiseAnd, "&"),
    (Operator::BitwiseOr, "|"),
    (Operator::BitwiseXor, "#"),
    (Operator::BitwiseShiftLeft, "<<"),
    (Operator::BitwiseShiftRight, ">>"),
];

/// The most places that `round(x, n)` shows with trailing zeros.
const SHOWN_PLACES: i64 = 10;

/// An argument, with its value if it is a literal.
pub(super) struct Operand<'a> {
    pub(super) argument: Argument,
    literal: Option<&'a ScalarValue>,
}

impl<'a> Operand<'a> {
    pub(super) fn new(data_type: &DataType, literal: Option<&'a ScalarValue>) -> Result<Self> {
        let argument = match (literal, data_type) {
            (Some(ScalarValue::Null | ScalarValue::Utf8(None)), _) => Argument::Null,
            (Some(ScalarValue::Utf8(_)), _) | (_, DataType::Null) => Argument::Unknown,
            _ => Argument::Typed(Type::from_arrow(data_type)?),
        };
        Ok(Self { argument, literal })
    }

    fn text(&self) -> Option<&'a str> {
        self.literal?.try_as_str()?
    }
}

fn arguments(known: &[Operand]) -> Vec<Argument> {
    known.iter().map(|known| known.argument.clone()).collect()
}

fn number_type(text: &str) -> Result<Type> {
    if text.parse::<i32>().is_ok() {
        return Ok(Type::Int4);
    }
    if text.parse::<i64>().is_ok() {
        return Ok(Type::Int8);
    }
    let number = numeric::parse_big(text)?;
    let scale = number.fractional_digit_count().max(0);
    let digits = (number.digits() as i64 + scale - number.fractional_digit_count()).max(scale);
    // A number beyond `numeric`, such as 1e300, can only be meant as a float.
    Ok(match Type::decimal(digits as i32, scale as i32) {
        Type::Numeric if noetl_types::literal(&Type::Numeric, Some(text)).is_err() => Type::Float8,
        ty => ty,
    })
}

/// The operands of a `CASE` that are its results.
fn case_results(name: &str, count: usize) -> impl Iterator<Item = usize> + use<> {
    (1 + usize::from(name == CASE_OF)..count).step_by(2).chain([count - 1])
}

pub(super) fn result_type(name: &str, known: &[Operand]) -> Result<Type> {
    let text = |index: usize| known.get(index).and_then(Operand::text);
    match (name, known.len()) {
        (NUMBER, 1) => number_type(text(0).unwrap_or_default()),
        (CAST, 2) => text(1).unwrap_or_default().parse(),
        (CASE, count @ 3..) | (CASE_OF, count @ 4..) if count % 2 == usize::from(name == CASE) => {
            let results = case_results(name, count).map(|index| known[index].argument.clone());
            coerce::unify("CASE", &results.collect::<Vec<_>>())
        }
        _ => Ok(narrowed(name, known, registry::resolve(name, &arguments(known))?.result)),
    }
}

/// Where a constant argument fixes the digits that PostgreSQL shows, the type shows them too.
fn narrowed(name: &str, known: &[Operand], result: Type) -> Type {
    let scale = match (name, known) {
        (
            "round" | "trunc",
            [_, Operand { literal: Some(ScalarValue::Int64(Some(places))), .. }],
        ) => (1..=SHOWN_PLACES).contains(places).then_some(*places as u8),
        ("extract", [field, from]) => {
            field.text().and_then(|field| functions::extract_scale(field, from.argument.ty()?))
        }
        _ => None,
    };
    let digits = if name == "extract" { 20 + scale.unwrap_or(0) } else { MAX_DECIMAL_PRECISION };
    scale.map_or(result, |scale| Type::decimal(digits.into(), scale.into()))
}

/// DataFusion compares intervals field by field, where PostgreSQL compares their lengths.
fn compares_natively(ty: &Type) -> bool {
    !matches!(ty, Type::Interval | Type::Array(_))
}

#[derive(Clone, Copy)]
pub(super) struct Binder<'a>(pub(super) &'a DFSchema);

impl Binder<'_> {
    fn data_type(self, expr: &Expr) -> Result<DataType> {
        expr.get_type(self.0).map_err(error)
    }

    pub(super) fn known(self, expr: &Expr) -> Result<Operand<'_>> {
        Operand::new(&self.data_type(expr)?, expr.as_literal())
    }

    fn all_known(self, exprs: &[Expr]) -> Result<Vec<Operand<'_>>> {
        exprs.iter().map(|expr| self.known(expr)).collect()
    }

    pub(super) fn cast(self, expr: Expr, to: &Type) -> Result<Expr> {
        let (from, target) = (self.data_type(&expr)?, to.arrow());
        let source = Type::from_arrow(&from)?;
        let widens = match (&source, to) {
            (Type::Int2, Type::Int4) | (Type::Int2 | Type::Int4, Type::Int8) => true,
            _ => from.is_null() && *to != Type::Jsonb,
        };
        Ok(match expr {
            _ if from == target => expr,
            _ if !can_cast(&source, to) => return Err(cannot_cast(&source, to)),
            Expr::Placeholder(Placeholder { id, .. }) if from.is_null() => {
                let field = Arc::new(Field::new("", target, true));
                Expr::Placeholder(Placeholder::new_with_field(id, Some(field)))
            }
            Expr::Literal(value, _) => {
                let cast = noetl_types::cast(&value.to_array().map_err(error)?, to);
                lit(scalar(&cast.map_err(|error| error.with_kind(ErrorKind::Invalid))?)?)
            }
            _ if widens => Expr::Cast(Cast::new(Box::new(expr), target)),
            _ => BoundFunction::call(CAST, None, to.clone(), vec![expr]),
        })
    }

    fn cast_all(self, exprs: Vec<Expr>, to: &Type) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.cast(expr, to)).collect()
    }

    pub(super) fn condition(self, construct: &str, expr: Expr) -> Result<Expr> {
        // Asking a long chain for its type at each link would take quadratic time.
        if matches!(expr, Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. })) {
            return Ok(expr);
        }
        match self.known(&expr)?.argument {
            Argument::Typed(ty) if ty != Type::Bool => Err(Error::invalid(format!(
                "argument of {construct} must be type boolean, not type {ty}"
            ))
            .with_sqlstate("42804")),
            _ => self.cast(expr, &Type::Bool),
        }
    }

    /// The type that values are compared as. A literal takes the type of the first value where that
    /// loses nothing, so that a column stays bare.
    fn comparison_type(self, name: &str, values: &[Expr]) -> Result<Type> {
        let known = self.all_known(values)?;
        let arguments = arguments(&known);
        let common = coerce::common(&arguments);
        let common = common.ok_or_else(|| registry::no_such_function(name, &arguments[..2]))?;
        let Some(first) = arguments[0].ty().filter(|ty| ty.is_integer() || ty.is_decimal()) else {
            return Ok(common);
        };
        let fits = |known: &Operand| {
            let exact = noetl_types::cast(&known.literal?.to_array().ok()?, &common).ok()?;
            let narrow = noetl_types::cast(&exact, first).ok()?;
            Some(*noetl_types::cast(&narrow, &common).ok()? == *exact)
        };
        let keeps = *first != common
            && !common.is_float()
            && known[1..].iter().all(|k| fits(k) == Some(true));
        Ok(if keeps { first.clone() } else { common })
    }

    pub(super) fn call(self, name: &'static str, mut args: Vec<Expr>) -> Result<Expr> {
        if functions::COMPARISONS.contains(&name) && args.len() == 2 {
            let ty = self.comparison_type(name, &args)?;
            args = self.cast_all(args, &ty)?;
            if ty == Type::Jsonb && matches!(name, "<" | "<=" | ">" | ">=") {
                let key = |value| self.call(functions::JSONB_SORT_KEY, vec![value]);
                args = args.into_iter().map(key).collect::<Result<_>>()?;
            }
            if let Some((operator, _)) =
                OPERATORS.iter().find(|o| o.1 == name && compares_natively(&ty))
            {
                return Ok(binary_expr(args.remove(0), *operator, args.remove(0)));
            }
        }
        let known = self.all_known(&args)?;
        let result = result_type(name, &known)?;
        match name {
            // A text literal that was cast must not be taken for an untyped one.
            CAST if result == Type::Text && known[0].literal.is_some() => {
                let value = self.cast(args.remove(0), &result)?;
                Ok(BoundFunction::call(name, None, result, vec![value]))
            }
            "greatest" if result == Type::Jsonb => self.call("jsonb_greatest", args),
            "least" if result == Type::Jsonb => self.call("jsonb_least", args),
            NUMBER | CAST => self.cast(args.remove(0), &result),
            CASE | CASE_OF => self.case(args, name == CASE_OF, &result),
            _ => {
                let function = registry::resolve(name, &arguments(&known))?;
                let args =
                    args.into_iter().zip(&function.arguments).map(|(arg, ty)| self.cast(arg, ty));
                let args = args.collect::<Result<Vec<_>>>()?;
                match (name, args.as_slice()) {
                    ("= any", [value, Expr::Literal(ScalarValue::List(list), _)])
                        if list.value_length(0) > 0 =>
                    {
                        let list = list.value(0);
                        let list =
                            (0..list.len()).map(|index| scalar(&list.slice(index, 1)).map(lit));
                        self.in_list(value.clone(), list.collect::<Result<_>>()?, false)
                    }
                    _ => Ok(BoundFunction::call(name, Some(function), result, args)),
                }
            }
        }
    }

    fn case(self, mut args: Vec<Expr>, has_operand: bool, result: &Type) -> Result<Expr> {
        let otherwise = args.pop().map(|otherwise| self.cast(otherwise, result)).transpose()?;
        let operand = has_operand.then(|| args.remove(0));
        let branch = |pair: &[Expr]| {
            let condition = match &operand {
                Some(operand) => self.call("=", vec![operand.clone(), pair[0].clone()])?,
                None => self.condition("CASE/WHEN", pair[0].clone())?,
            };
            Ok((Box::new(condition), Box::new(self.cast(pair[1].clone(), result)?)))
        };
        let mut case = Case::new(
            None,
            args.chunks(2).map(branch).collect::<Result<_>>()?,
            otherwise.map(Box::new),
        );
        // A volatile operand must be evaluated once, not once for each branch.
        if let Some(operand) = operand.filter(Expr::is_volatile) {
            let values: Vec<_> = [operand].into_iter().chain(args.into_iter().step_by(2)).collect();
            let ty = self.comparison_type("=", &values)?;
            let mut values = self.cast_all(values, &ty)?.into_iter().map(Box::new);
            case.expr = values.next();
            case.when_then_expr.iter_mut().zip(values).for_each(|(branch, value)| branch.0 = value);
        }
        Ok(Expr::Case(case))
    }

    fn in_list(self, value: Expr, list: Vec<Expr>, negated: bool) -> Result<Expr> {
        let values = [vec![value], list].concat();
        let ty = self.comparison_type("=", &values)?;
        let mut values = self.cast_all(values, &ty)?;
        if compares_natively(&ty) && !ty.is_float() {
            return Ok(Expr::InList(InList::new(Box::new(values.remove(0)), values, negated)));
        }
        self.call("in", values)
            .map(|found| if negated { Expr::Not(Box::new(found)) } else { found })
    }

    pub(super) fn bind(self, expr: Expr) -> Result<Expr> {
        let test = |construct, expr: Box<Expr>| self.condition(construct, *expr).map(Box::new);
        Ok(match expr {
            Expr::ScalarFunction(call) => match implementation::<UnboundFunction>(&call.func) {
                Some(UnboundFunction(name)) => self.call(name, call.args)?,
                None if implementation::<BoundFunction>(&call.func).is_some() => {
                    Expr::ScalarFunction(call)
                }
                None => {
                    let call = Expr::ScalarFunction(call);
                    match self.data_type(&call)? {
                        DataType::Struct(_) | DataType::Map(..) | DataType::Null => call,
                        other => self.cast(call, &foreign::result_type(&other)?)?,
                    }
                }
            },
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::And | Operator::Or),
                right,
            }) => {
                let construct = if op == Operator::And { "AND" } else { "OR" };
                Expr::BinaryExpr(BinaryExpr::new(
                    test(construct, left)?,
                    op,
                    test(construct, right)?,
                ))
            }
            Expr::BinaryExpr(binary) => match OPERATORS.iter().find(|known| known.0 == binary.op) {
                Some((_, name)) => self.call(name, vec![*binary.left, *binary.right])?,
                None => Expr::BinaryExpr(binary),
            },
            Expr::WindowFunction(mut call) => {
                respell_range(&mut call, self.0)?;
                Expr::WindowFunction(call)
            }
            Expr::Negative(value) => self.call("neg", vec![*value])?,
            Expr::Not(value) => Expr::Not(test("NOT", value)?),
            Expr::Between(Between { expr, negated, low, high }) => {
                let above = self.call(">=", vec![(*expr).clone(), *low])?;
                let within = above.and(self.call("<=", vec![*expr, *high])?);
                if negated { Expr::Not(Box::new(within)) } else { within }
            }
            Expr::InList(InList { expr, list, negated }) if !list.is_empty() => {
                self.in_list(*expr, list, negated)?
            }
            Expr::Cast(cast) => match Type::from_arrow(cast.field.data_type()) {
                Ok(to) if to.arrow() == *cast.field.data_type() => self.cast(*cast.expr, &to)?,
                _ => Expr::Cast(cast),
            },
            other => other,
        })
    }
}
