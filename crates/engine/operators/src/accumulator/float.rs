//! `sum` and `avg` of floats, and the variance of any number. Each is exact until its result is
//! rounded, and NaN and the infinities are counted apart, so no retraction leaves a trace.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, Float32Array, Float64Array},
    datatypes::{Decimal128Type, Decimal256Type},
};
use noetl_core::{Error, Result};
use noetl_types::{Type, numeric};
use num_bigint::BigInt;

use super::{
    Failures, Feed, Fold,
    exact::{Big, Exact, decompose},
    results,
    sum::decimals,
};
use crate::{
    ordinal::{floats, ordinals},
    state::{ValueReader, put_int},
};

const SPECIALS: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

#[derive(Default)]
pub(super) struct Total {
    finite: Exact,
    count: i64,
    /// How many of the values are each of `SPECIALS`.
    specials: Option<Box<[i64; 3]>>,
}

impl Total {
    #[inline(always)]
    fn add(&mut self, value: f64, weight: i64) {
        self.count += weight;
        if value.is_finite() {
            let (digits, exponent) = decompose(value);
            self.finite.add(i128::from(digits) * i128::from(weight), exponent);
        } else {
            self.add_special(if value.is_nan() { 0 } else { 1 + usize::from(value < 0.0) }, weight);
        }
    }

    #[cold]
    fn add_special(&mut self, which: usize, weight: i64) {
        self.specials.get_or_insert_default()[which] += weight;
    }

    /// The sum of the values that are not finite, if there are any.
    fn special(&self) -> Option<f64> {
        let present = SPECIALS.iter().zip(self.specials.as_deref()?).filter(|(_, n)| **n != 0);
        let sum = present.map(|(value, _)| *value).reduce(|sum, value| sum + value)?;
        Some(if sum.is_nan() { f64::NAN } else { sum })
    }

    fn save(&self, out: &mut Vec<u8>) {
        put_int(out, self.count);
        self.finite.save(out);
        put_int(out, self.specials.is_some().into());
        self.specials.as_deref().into_iter().flatten().for_each(|count| put_int(out, *count));
    }

    fn merge(&mut self, saved: &mut ValueReader<'_>) -> Result<()> {
        self.count += saved.int()?;
        self.finite.merge(saved)?;
        if saved.int()? != 0 {
            for which in 0..SPECIALS.len() {
                self.add_special(which, saved.int()?);
            }
        }
        Ok(())
    }
}

fn in_range(value: f64) -> Result<f64> {
    if value.is_finite() {
        return Ok(value);
    }
    Err(Error::failed("value out of range: overflow").with_sqlstate("22003"))
}

pub(super) struct FloatSum {
    pub(super) average: bool,
    pub(super) result: Type,
}

impl Fold for FloatSum {
    type State = Total;

    fn update(&mut self, states: &mut [Total], feed: &Feed<'_>) -> Result<()> {
        let values = floats(&feed.arguments[0]);
        let values = &values[..];
        feed.for_each(|row, group, weight| states[group].add(values[row], weight));
        Ok(())
    }

    fn save(state: &Total, out: &mut Vec<u8>) {
        state.save(out);
    }

    fn merge(&mut self, state: &mut Total, saved: &mut ValueReader<'_>) -> Result<()> {
        state.merge(saved)
    }

    fn finish(&self, states: &[&Total], failures: &mut Failures) -> Result<ArrayRef> {
        let real = self.result == Type::Float4;
        let totals = results(states, failures, |state| {
            if state.count == 0 || state.special().is_some() {
                return Ok(state.special());
            }
            let total = state.finite.to_f64() / if self.average { state.count as f64 } else { 1.0 };
            in_range(if real { f64::from(total as f32) } else { total }).map(Some)
        });
        Ok(match real {
            true => Arc::new(totals.map(|total| Some(total? as f32)).collect::<Float32Array>()),
            false => Arc::new(totals.collect::<Float64Array>()),
        })
    }
}

pub(super) struct Variance {
    pub(super) of: Type,
    pub(super) sample: bool,
    /// The standard deviation.
    pub(super) root: bool,
}

#[derive(Default)]
pub(super) struct Moments {
    values: Total,
    squares: Exact,
}

impl Moments {
    fn add_square(&mut self, digits: i64, exponent: i32, weight: i64) {
        let square = i128::from(digits) * i128::from(digits);
        match square.checked_mul(weight.into()) {
            Some(squares) => self.squares.add(squares, 2 * exponent),
            None => self.squares.add_big(BigInt::from(square) * weight, 2 * exponent),
        }
    }

    fn add_integer(&mut self, value: i64, weight: i64) {
        self.values.count += weight;
        self.values.finite.add(i128::from(value) * i128::from(weight), 0);
        self.add_square(value, 0, weight);
    }

    fn add_big(&mut self, value: BigInt, weight: i64) {
        self.values.count += weight;
        self.squares.add_big(&value * &value * weight, 0);
        self.values.finite.add_big(value * weight, 0);
    }
}

impl Variance {
    fn of_floats(&self, Moments { values, squares }: &Moments) -> Result<Option<f64>> {
        let count = values.count;
        if count <= i64::from(self.sample) {
            return Ok(None);
        } else if values.special().is_some() {
            return Ok(Some(f64::NAN));
        }
        let (Big { digits: sum, exponent }, mut spread) =
            (values.finite.to_big(), squares.to_big());
        spread.digits *= count;
        spread.add(-(&sum * &sum), 2 * exponent);
        let pairs = i128::from(count) * i128::from(count - i64::from(self.sample));
        let variance = in_range(spread.quotient(pairs))?;
        Ok(Some(if self.root { variance.sqrt() } else { variance }))
    }
}

impl Fold for Variance {
    type State = Moments;

    fn update(&mut self, states: &mut [Moments], feed: &Feed<'_>) -> Result<()> {
        let column = &feed.arguments[0];
        if self.of.is_float() {
            let values = floats(column);
            feed.for_each(|row, group, weight| {
                states[group].values.add(values[row], weight);
                if values[row].is_finite() {
                    let (digits, exponent) = decompose(values[row]);
                    states[group].add_square(digits, exponent, weight);
                }
            });
        } else if let Some(values) = column.as_primitive_opt::<Decimal128Type>() {
            feed.for_each(|row, group, weight| match i64::try_from(values.value(row)) {
                Ok(value) => states[group].add_integer(value, weight),
                Err(_) => states[group].add_big(values.value(row).into(), weight),
            });
        } else if let Some(values) = column.as_primitive_opt::<Decimal256Type>() {
            feed.for_each(|row, group, weight| {
                let value = BigInt::from_signed_bytes_le(&values.value(row).to_le_bytes());
                states[group].add_big(value, weight);
            });
        } else {
            let values = ordinals(column);
            feed.for_each(|row, group, weight| states[group].add_integer(values[row], weight));
        }
        Ok(())
    }

    fn save(state: &Moments, out: &mut Vec<u8>) {
        state.values.save(out);
        state.squares.save(out);
    }

    fn merge(&mut self, state: &mut Moments, saved: &mut ValueReader<'_>) -> Result<()> {
        state.values.merge(saved)?;
        state.squares.merge(saved)
    }

    fn finish(&self, states: &[&Moments], failures: &mut Failures) -> Result<ArrayRef> {
        if self.of.is_float() {
            let variances = results(states, failures, |state| self.of_floats(state));
            return Ok(Arc::new(variances.collect::<Float64Array>()));
        }
        let scale = if self.of.is_decimal() { numeric::shape(&self.of).1 } else { 0 };
        let variances = results(states, failures, |Moments { values, squares }| {
            let (sum, squares) = (values.finite.to_big().digits, squares.to_big().digits);
            numeric::variance(values.count, &sum, &squares, scale, self.sample, self.root)
        });
        Ok(decimals(variances, &Type::Numeric))
    }
}
