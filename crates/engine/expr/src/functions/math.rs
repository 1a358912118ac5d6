//! Rounding, powers, logarithms and trigonometry.

use arrow::datatypes::i256;
use bigdecimal::{BigDecimal, One, RoundingMode, Signed, ToPrimitive, Zero};
use noetl_core::Result;
use noetl_types::{
    NUMERIC_SCALE,
    Type::{self, Float8, Int4, Int8, Numeric},
    division_by_zero,
    numeric::{self, wide_pow10},
    out_of_range,
};

use super::{arithmetic::checked_float, data_error};
use crate::{call::Call, registry::Registry};

type Real = fn(f64) -> f64;
type Partial = fn(f64) -> Result<f64>;
/// Whether the digits that are cut off, out of a unit, move the rest away from zero.
type Rounding = fn(i256, i256) -> bool;

/// Whole powers up to this are exact. Others are computed as doubles.
const EXACT_POWERS: i64 = 300;

pub(super) fn register(registry: &mut Registry) {
    let total: [(&str, Real); 17] = [
        ("round", f64::round_ties_even),
        ("trunc", f64::trunc),
        ("floor", f64::floor),
        ("ceil,ceiling", f64::ceil),
        ("sign", |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0))),
        ("cbrt", f64::cbrt),
        ("degrees", |x| x / (std::f64::consts::PI / 180.0)),
        ("radians", f64::to_radians),
        ("sin", f64::sin),
        ("cos", f64::cos),
        ("tan", f64::tan),
        ("asin", f64::asin),
        ("acos", f64::acos),
        ("atan", f64::atan),
        ("sinh", f64::sinh),
        ("cosh", f64::cosh),
        ("tanh", f64::tanh),
    ];
    for (names, function) in total {
        registry.fixed(names, &[Float8], Float8, move |c| {
            c.map(|x: f64| match function(x) {
                y if y.is_nan() && !x.is_nan() => Err(data_error("22003", "input is out of range")),
                y => checked_float(y, x.is_finite(), true),
            })
        });
    }
    registry.fixed("pi", &[], Float8, |c| c.each_row(|_| Ok(std::f64::consts::PI)));
    registry
        .fixed("atan2", &[Float8, Float8], Float8, |c| c.map(|(y, x): (f64, f64)| Ok(y.atan2(x))));

    let partial: [(&str, Partial); 3] = [
        ("exp", |x| checked_float(x.exp(), x.is_finite(), x.is_infinite())),
        ("ln", |x| logarithm(x, f64::ln)),
        ("log,log10", |x| logarithm(x, f64::log10)),
    ];
    for (names, function) in partial {
        registry.fixed(names, &[Float8], Float8, move |c| c.map(function));
        registry.fixed(names, &[Numeric], Numeric, move |c| {
            c.returning(&Float8).map(|x| function(float(x)))
        });
    }
    registry.fixed("log", &[Numeric, Numeric], Numeric, |c| {
        c.returning(&Float8).map(|(base, x)| match logarithm(float(base), f64::ln)? {
            0.0 => Err(division_by_zero()),
            base => Ok(logarithm(float(x), f64::ln)? / base),
        })
    });
    registry.fixed("sqrt", &[Float8], Float8, |c| {
        c.map(|x: f64| match x < 0.0 {
            true => Err(data_error("2201F", "cannot take square root of a negative number")),
            false => Ok(x.sqrt()),
        })
    });
    registry.fixed("sqrt", &[Numeric], Numeric, |c| c.map(|x| stored(&square_root(&big(x))?)));
    registry.fixed("power,pow,^", &[Float8, Float8], Float8, |c| c.map(|(x, y)| power(x, y)));
    registry.fixed("power,pow,^", &[Numeric, Numeric], Numeric, |c| {
        c.map(|(x, y)| stored(&exact_power(x, y)?))
    });
    registry.fixed("div", &[Numeric, Numeric], Numeric, |c| {
        c.map(|(x, y)| stored(&numeric::divide_at(&big(x), &big(y), 0, RoundingMode::Down)?))
    });
    registry.fixed("sign", &[Numeric], Numeric, |c| {
        c.map(|x: i256| numeric::from_scaled(x.signum(), 0))
    });

    let roundings: [(&str, Rounding); 4] = [
        ("round", |cut, unit| cut.wrapping_abs() >= unit - cut.wrapping_abs()),
        ("trunc", |_, _| false),
        ("floor", |cut, _| cut.is_negative()),
        ("ceil,ceiling", |cut, _| cut.is_positive()),
    ];
    for (names, away) in roundings {
        registry.fixed(names, &[Numeric], Numeric, move |c| c.map(|x| round(x, 0, away)));
    }
    for (names, away) in &roundings[..2] {
        let away = *away;
        registry
            .fixed(names, &[Numeric, Int4], Numeric, move |c| c.map(|(x, to)| round(x, to, away)));
    }

    registry.fixed("width_bucket", &[Float8, Float8, Float8, Int4], Int4, |c| c.map(width_bucket));
    for ty in [Int4, Int8] {
        registry.fixed("gcd", &[ty.clone(), ty.clone()], ty, greatest_common_divisor);
    }
}

fn big(value: i256) -> BigDecimal {
    numeric::to_big(value, &Numeric)
}

fn stored(value: &BigDecimal) -> Result<i256> {
    numeric::from_big(value, &Numeric)
}

fn float(value: i256) -> f64 {
    numeric::to_f64(value, NUMERIC_SCALE)
}

fn round(value: i256, places: i32, away: Rounding) -> Result<i256> {
    let unit = match i32::from(NUMERIC_SCALE).saturating_sub(places) {
        ..=0 => return Ok(value),
        digits @ 1..=76 => wide_pow10(digits as u8),
        _ => return Ok(i256::ZERO),
    };
    let cut = value.wrapping_rem(unit);
    let step = if away(cut, unit) { unit * cut.signum() } else { i256::ZERO };
    numeric::checked((value - cut).checked_add(step), &Numeric)
}

fn logarithm(x: f64, function: Real) -> Result<f64> {
    match x {
        0.0 => Err(data_error("2201E", "cannot take logarithm of zero")),
        ..0.0 => Err(data_error("2201E", "cannot take logarithm of a negative number")),
        _ => Ok(function(x)),
    }
}

/// To 16 significant digits or more, as PostgreSQL sizes it.
fn square_root(value: &BigDecimal) -> Result<BigDecimal> {
    let weight = (value.digits() as i64 - value.fractional_digit_count() - 1).div_euclid(4);
    numeric::sqrt(value, (15 - weight * 2).max(value.fractional_digit_count()))
}

fn power(x: f64, y: f64) -> Result<f64> {
    if x == 0.0 && y < 0.0 {
        return Err(data_error("2201F", "zero raised to a negative power is undefined"));
    }
    if x < 0.0 && y.is_finite() && y.fract() != 0.0 {
        let message = "a negative number raised to a non-integer power yields a complex result";
        return Err(data_error("2201F", message));
    }
    let finite = x.is_finite() && y.is_finite();
    checked_float(x.powf(y), finite, x == 0.0 || !finite)
}

fn exact_power(x: i256, y: i256) -> Result<BigDecimal> {
    let approximate = power(float(x), float(y))?;
    let (base, exponent) = (big(x), big(y));
    let whole = exponent.to_i64().filter(|n| exponent.is_integer() && n.abs() <= EXACT_POWERS);
    let Some(whole) = whole else { return numeric::parse_big(&format!("{approximate:.14e}")) };
    let (digits, scale) = base.as_bigint_and_exponent();
    let product = BigDecimal::new(digits.pow(whole.unsigned_abs() as u32), scale * whole.abs());
    let (top, bottom) = if exponent.is_negative() {
        (BigDecimal::one(), product)
    } else {
        (product, BigDecimal::one())
    };
    if top.is_zero() {
        return Ok(top);
    }
    numeric::divide_at(&top, &bottom, scale.max(16), RoundingMode::HalfUp)
}

fn width_bucket((x, low, high, count): (f64, f64, f64, i32)) -> Result<i32> {
    if count <= 0 || low == high || x.is_nan() || !low.is_finite() || !high.is_finite() {
        return Err(data_error(
            "2201G",
            "width_bucket needs two finite bounds and a positive count",
        ));
    }
    let bucket = (f64::from(count) * (x - low) / (high - low)).floor().clamp(-1.0, count.into());
    (bucket as i32).checked_add(1).ok_or_else(|| out_of_range(&Int4))
}

fn greatest_common_divisor(call: Call) -> Result<arrow::array::ArrayRef> {
    let args = [call.args[0].cast(&Int8)?, call.args[1].cast(&Int8)?];
    Call { args: &args, result: &Type::Int8, ..call }.map(|(mut a, mut b): (i64, i64)| {
        while b != 0 {
            (a, b) = (b, a.wrapping_rem(b));
        }
        a.checked_abs().ok_or_else(|| out_of_range(&Int8))
    })
}
