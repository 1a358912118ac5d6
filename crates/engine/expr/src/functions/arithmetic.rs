//! `+ - * / %` and the bit operators on numbers. Overflow is an error.

use arrow::{array::ArrayRef, datatypes::i256};
use bigdecimal::BigDecimal;
use noetl_core::Result;
use noetl_types::{
    MAX_DECIMAL_PRECISION, Type, division_by_zero,
    numeric::{self, pow10, rescale, shape},
    out_of_range,
};

use super::data_error;
use crate::{
    call::{Call, Input, Value},
    coerce::{self, Argument},
    registry::{Registry, Signature},
};

/// A result that could pass 38 digits keeps its scale up to this, and is checked as it is computed.
const WIDEST_KEPT_SCALE: u8 = 10;

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// Runs `$body` with `$native` as the Rust type of an integer column.
macro_rules! for_integer {
    ($ty:expr, $native:ident => $body:expr) => {
        match $ty {
            Type::Int2 => {
                type $native = i16;
                $body
            }
            Type::Int4 => {
                type $native = i32;
                $body
            }
            _ => {
                type $native = i64;
                $body
            }
        }
    };
}

pub(super) fn register(registry: &mut Registry) {
    use Operator::*;
    for (names, operator) in
        [("+", Add), ("-", Subtract), ("*", Multiply), ("/", Divide), ("%,mod", Remainder)]
    {
        let kernel = move |call: Call| match call.result {
            Type::Float4 | Type::Float8 => floats(operator, call),
            Type::Decimal { .. } => decimals(operator, call),
            Type::Numeric => numerics(operator, call),
            _ => integers(operator, call),
        };
        registry.generic(names, move |arguments| typing(operator, arguments), kernel);
    }
    registry.generic("neg", same_number, |call| sign(call, |_| true));
    registry.generic("abs", same_number, |call| sign(call, |negative| negative));

    let bits = |count: usize| {
        move |arguments: &[Argument]| {
            let ty = coerce::common(arguments).filter(Type::is_integer)?;
            (arguments.len() == count).then(|| (vec![ty.clone(); count], ty))
        }
    };
    registry.generic(
        "&",
        bits(2),
        |c| for_integer!(c.result, T => c.map(|(a, b): (T, T)| Ok(a & b))),
    );
    registry.generic(
        "|",
        bits(2),
        |c| for_integer!(c.result, T => c.map(|(a, b): (T, T)| Ok(a | b))),
    );
    registry.generic(
        "#",
        bits(2),
        |c| for_integer!(c.result, T => c.map(|(a, b): (T, T)| Ok(a ^ b))),
    );
    registry.generic("bit_not", bits(1), |c| for_integer!(c.result, T => c.map(|a: T| Ok(!a))));
    for ty in [Type::Int4, Type::Int8] {
        registry.fixed("<<", &[ty.clone(), Type::Int4], ty.clone(), |c| {
            for_integer!(c.result, T => c.map(|(a, by): (T, i32)| Ok(a.wrapping_shl(by as u32))))
        });
        registry.fixed(">>", &[ty.clone(), Type::Int4], ty, |c| {
            for_integer!(c.result, T => c.map(|(a, by): (T, i32)| Ok(a.wrapping_shr(by as u32))))
        });
    }
}

fn same_number(arguments: &[Argument]) -> Option<Signature> {
    let [argument] = arguments else { return None };
    let ty = argument.ty().unwrap_or(&Type::Float8);
    ty.is_number().then(|| (vec![ty.clone()], ty.clone()))
}

fn typing(operator: Operator, arguments: &[Argument]) -> Option<Signature> {
    let [left, right] = arguments else { return None };
    let common = coerce::common(arguments).filter(Type::is_number)?;
    if !common.is_decimal() {
        let defined = !(common.is_float() && operator == Operator::Remainder);
        return defined.then(|| (vec![common.clone(); 2], common));
    }
    let [(left_digits, left_scale), (right_digits, right_scale)] =
        [left, right].map(|argument| shape(argument.ty().unwrap_or(&common)));
    let operands = [(left_digits, left_scale), (right_digits, right_scale)]
        .map(|(digits, scale)| Type::decimal(digits.into(), scale.into()));
    let (whole, scale) = match operator {
        _ if operands.contains(&Type::Numeric) => return Some((operands.into(), Type::Numeric)),
        Operator::Divide => return Some((operands.into(), Type::Numeric)),
        Operator::Multiply => {
            (left_digits - left_scale + right_digits - right_scale, left_scale + right_scale)
        }
        _ => {
            let whole = (left_digits - left_scale).max(right_digits - right_scale);
            (whole + 1, left_scale.max(right_scale))
        }
    };
    let digits = match (1..=WIDEST_KEPT_SCALE).contains(&scale) {
        true => (whole + scale).min(MAX_DECIMAL_PRECISION),
        false => whole + scale,
    };
    Some((operands.into(), Type::decimal(digits.into(), scale.into())))
}

fn integers(operator: Operator, call: Call) -> Result<ArrayRef> {
    let range = || out_of_range(call.result);
    for_integer!(call.result, T => match operator {
        Operator::Add => call.map(|(a, b): (T, T)| a.checked_add(b).ok_or_else(range)),
        Operator::Subtract => call.map(|(a, b): (T, T)| a.checked_sub(b).ok_or_else(range)),
        Operator::Multiply => call.map(|(a, b): (T, T)| a.checked_mul(b).ok_or_else(range)),
        Operator::Divide => call.map(|(a, b): (T, T)| match b {
            0 => Err(division_by_zero()),
            _ => a.checked_div(b).ok_or_else(range),
        }),
        Operator::Remainder => call.map(|(a, b): (T, T)| match b {
            0 => Err(division_by_zero()),
            _ => Ok(a.wrapping_rem(b)),
        }),
    })
}

/// Refuses a result that left the type's range, and gives every NaN the same bits.
#[inline]
pub(super) fn checked_float(value: f64, from_finite: bool, may_be_zero: bool) -> Result<f64> {
    match value {
        _ if value.is_nan() => Ok(f64::NAN),
        _ if value.is_infinite() && from_finite => Err(out_of_range(&Type::Float8)),
        0.0 if !may_be_zero => Err(data_error("22003", "value out of range: underflow")),
        _ => Ok(value),
    }
}

/// `real` is computed as a double. Rounding twice gives the same result for these operators.
fn floats(operator: Operator, call: Call) -> Result<ArrayRef> {
    let args = [call.args[0].cast(&Type::Float8)?, call.args[1].cast(&Type::Float8)?];
    let call = Call { args: &args, result: &Type::Float8, ..call };
    let finite = |a: f64, b: f64| a.is_finite() && b.is_finite();
    match operator {
        Operator::Add => call.map(|(a, b)| checked_float(a + b, finite(a, b), true)),
        Operator::Subtract => call.map(|(a, b)| checked_float(a - b, finite(a, b), true)),
        Operator::Multiply => {
            call.map(|(a, b)| checked_float(a * b, finite(a, b), a == 0.0 || b == 0.0))
        }
        _ => call.map(|(a, b): (f64, f64)| match b {
            0.0 if !a.is_nan() => Err(division_by_zero()),
            _ => checked_float(a / b, finite(a, b), a == 0.0 || b.is_infinite()),
        }),
    }
}

#[inline]
fn product(a: i128, b: i128) -> Option<i128> {
    match (i64::try_from(a), i64::try_from(b)) {
        (Ok(a), Ok(b)) => Some(i128::from(a) * i128::from(b)),
        _ => a.checked_mul(b),
    }
}

fn decimals(operator: Operator, call: Call) -> Result<ArrayRef> {
    let (precision, scale) = shape(call.result);
    let limit = pow10(precision).unsigned_abs();
    let fit = |value: Option<i128>| {
        value.filter(|value| value.unsigned_abs() < limit).ok_or_else(|| out_of_range(call.result))
    };
    let factor = |arg: &Value| arg.sql_type().map(|ty| pow10(scale - shape(&ty).1));
    let (left, right) = (factor(&call.args[0])?, factor(&call.args[1])?);
    let aligned = |a, b| product(a, left).zip(product(b, right));
    match operator {
        Operator::Add => call.map(|(a, b)| fit(aligned(a, b).and_then(|(a, b)| a.checked_add(b)))),
        Operator::Subtract => {
            call.map(|(a, b)| fit(aligned(a, b).and_then(|(a, b)| a.checked_sub(b))))
        }
        Operator::Multiply => call.map(|(a, b)| fit(product(a, b))),
        _ => call.map(|(a, b)| match b {
            0 => Err(division_by_zero()),
            _ => fit(aligned(a, b).map(|(a, b)| a % b)),
        }),
    }
}

/// Either kind of decimal column, read in 256 bits.
struct Wide(i256);

impl<'a> Input<'a> for Wide {
    type Column = Result<<i128 as Input<'a>>::Column, <i256 as Input<'a>>::Column>;

    fn column(array: &'a ArrayRef) -> Self::Column {
        match array.data_type().primitive_width() {
            Some(16) => Ok(i128::column(array)),
            _ => Err(i256::column(array)),
        }
    }

    #[inline]
    fn get(column: &Self::Column, index: usize) -> Self {
        Self(
            column
                .as_ref()
                .map_or_else(|wide| wide[index], |narrow| i256::from_i128(narrow[index])),
        )
    }
}

fn numerics(operator: Operator, call: Call) -> Result<ArrayRef> {
    let (left, right) = (call.args[0].sql_type()?, call.args[1].sql_type()?);
    let (left_scale, right_scale, scale) = (shape(&left).1, shape(&right).1, shape(call.result).1);
    call.map(|(Wide(a), Wide(b))| {
        let aligned = || rescale(a, left_scale, scale).zip(rescale(b, right_scale, scale));
        let value = match operator {
            Operator::Add => aligned().and_then(|(a, b)| a.checked_add(b)),
            Operator::Subtract => aligned().and_then(|(a, b)| a.checked_sub(b)),
            Operator::Multiply => match a.checked_mul(b) {
                Some(exact) => rescale(exact, left_scale + right_scale, scale),
                None => {
                    let exact: BigDecimal = numeric::to_big(a, &left) * numeric::to_big(b, &right);
                    return numeric::from_big(&exact, call.result);
                }
            },
            Operator::Divide => return numeric::quotient((a, left_scale), (b, right_scale)),
            Operator::Remainder if b == i256::ZERO => return Err(division_by_zero()),
            Operator::Remainder => aligned().and_then(|(a, b)| a.checked_rem(b)),
        };
        numeric::checked(value, call.result)
    })
}

/// Negates the values for which `flips`, given whether they are negative, says so.
fn sign(call: Call, flips: fn(bool) -> bool) -> Result<ArrayRef> {
    match call.result {
        Type::Float4 => {
            call.map(|a: f32| Ok(if flips(a.is_sign_negative()) && !a.is_nan() { -a } else { a }))
        }
        Type::Float8 => {
            call.map(|a: f64| Ok(if flips(a.is_sign_negative()) && !a.is_nan() { -a } else { a }))
        }
        Type::Decimal { .. } => call.map(|a: i128| Ok(if flips(a < 0) { -a } else { a })),
        Type::Numeric => call.map(|a: i256| Ok(if flips(a.is_negative()) { -a } else { a })),
        ty => for_integer!(ty, T => call.map(|a: T| match flips(a < 0) {
            true => a.checked_neg().ok_or_else(|| out_of_range(ty)),
            false => Ok(a),
        })),
    }
}
