//! `sum` and `avg` of integers, decimals and intervals. Only a result can be out of range: the
//! running total is wider, so the order of the changes does not matter.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, AsArray, Decimal128Array, Decimal256Array, Int64Array, IntervalMonthDayNanoArray,
    },
    datatypes::{Decimal128Type, Decimal256Type, IntervalMonthDayNanoType, i256},
};
use noetl_core::Result;
use noetl_types::{Type, interval, numeric, out_of_range};

use super::{Failures, Feed, Fold, results};
use crate::{
    ordinal::ordinals,
    state::{ValueReader, put_int, put_wide},
};

pub(super) struct IntegerSum {
    pub(super) average: bool,
    pub(super) result: Type,
}

#[derive(Default)]
#[repr(C, packed(8))]
pub(super) struct IntegerTotal {
    sum: i128,
    count: i64,
}

impl Fold for IntegerSum {
    type State = IntegerTotal;

    fn update(&mut self, states: &mut [IntegerTotal], feed: &Feed<'_>) -> Result<()> {
        let values = ordinals(&feed.arguments[0]);
        let values = &values[..];
        feed.for_each(|row, group, weight| {
            let state = &mut states[group];
            state.sum = state.sum.wrapping_add(i128::from(values[row]) * i128::from(weight));
            state.count += weight;
        });
        Ok(())
    }

    fn save(state: &IntegerTotal, out: &mut Vec<u8>) {
        put_int(out, state.count);
        put_wide(out, state.sum);
    }

    fn merge(&mut self, state: &mut IntegerTotal, saved: &mut ValueReader<'_>) -> Result<()> {
        state.count += saved.int()?;
        state.sum = state.sum.wrapping_add(saved.wide()?);
        Ok(())
    }

    fn finish(&self, states: &[&IntegerTotal], failures: &mut Failures) -> Result<ArrayRef> {
        if self.result == Type::Int8 {
            let sums = results(states, failures, |state| {
                let sum = i64::try_from(state.sum).map_err(|_| out_of_range(&Type::Int8))?;
                Ok((state.count != 0).then_some(sum))
            });
            return Ok(Arc::new(sums.collect::<Int64Array>()));
        }
        let totals = results(states, failures, |state| {
            exact_result(i256::from_i128(state.sum), 0, state.count, self.average, &self.result)
        });
        Ok(decimals(totals, &self.result))
    }
}

pub(super) struct DecimalSum {
    pub(super) average: bool,
    pub(super) scale: u8,
    pub(super) result: Type,
}

/// `sum + wraps × 2^256`.
#[derive(Default)]
pub(super) struct DecimalTotal {
    sum: i256,
    wraps: i64,
    count: i64,
}

impl DecimalTotal {
    #[inline]
    fn add(&mut self, value: i256) {
        let sum = self.sum.wrapping_add(value);
        let negative = value.is_negative();
        if self.sum.is_negative() == negative && sum.is_negative() != negative {
            self.wraps += if negative { -1 } else { 1 };
        }
        self.sum = sum;
    }

    #[inline]
    fn add_times(&mut self, value: i256, weight: i64) {
        self.count += weight;
        if weight == 1 {
            return self.add(value);
        }
        let mut term = Self { sum: if weight < 0 { -value } else { value }, wraps: 0, count: 0 };
        let mut times = weight.unsigned_abs();
        while times != 0 {
            if times & 1 == 1 {
                self.wraps += term.wraps;
                self.add(term.sum);
            }
            times >>= 1;
            term.wraps = term.wraps.wrapping_mul(2);
            term.add(term.sum);
        }
    }
}

impl Fold for DecimalSum {
    type State = DecimalTotal;

    fn update(&mut self, states: &mut [DecimalTotal], feed: &Feed<'_>) -> Result<()> {
        if let Some(values) = feed.arguments[0].as_primitive_opt::<Decimal128Type>() {
            feed.for_each(|row, group, weight| {
                states[group].add_times(i256::from_i128(values.value(row)), weight);
            });
        } else {
            let values = feed.arguments[0].as_primitive::<Decimal256Type>();
            feed.for_each(|row, group, weight| states[group].add_times(values.value(row), weight));
        }
        Ok(())
    }

    fn save(state: &DecimalTotal, out: &mut Vec<u8>) {
        let (low, high) = state.sum.to_parts();
        put_int(out, state.count);
        put_int(out, state.wraps);
        put_wide(out, low as i128);
        put_wide(out, high);
    }

    fn merge(&mut self, state: &mut DecimalTotal, saved: &mut ValueReader<'_>) -> Result<()> {
        state.count += saved.int()?;
        state.wraps += saved.int()?;
        state.add(i256::from_parts(saved.wide()? as u128, saved.wide()?));
        Ok(())
    }

    fn finish(&self, states: &[&DecimalTotal], failures: &mut Failures) -> Result<ArrayRef> {
        let totals = results(states, failures, |state| match state.wraps {
            0 => exact_result(state.sum, self.scale, state.count, self.average, &self.result),
            _ => Err(out_of_range(&self.result)),
        });
        Ok(decimals(totals, &self.result))
    }
}

fn exact_result(
    sum: i256,
    scale: u8,
    count: i64,
    average: bool,
    to: &Type,
) -> Result<Option<i256>> {
    match count {
        0 => Ok(None),
        _ if average => numeric::average(sum, scale, count).map(Some),
        _ => numeric::checked(numeric::rescale(sum, scale, numeric::shape(to).1), to).map(Some),
    }
}

/// The values fit the type.
pub(super) fn decimals(values: impl Iterator<Item = Option<i256>>, of: &Type) -> ArrayRef {
    if *of == Type::Numeric {
        return Arc::new(values.collect::<Decimal256Array>().with_data_type(of.arrow()));
    }
    let values = values.map(|value| value.map(i256::as_i128));
    Arc::new(values.collect::<Decimal128Array>().with_data_type(of.arrow()))
}

pub(super) struct IntervalSum {
    pub(super) average: bool,
}

impl Fold for IntervalSum {
    /// Months, days, microseconds, and the count.
    type State = [i128; 4];

    fn update(&mut self, states: &mut [[i128; 4]], feed: &Feed<'_>) -> Result<()> {
        let values = feed.arguments[0].as_primitive::<IntervalMonthDayNanoType>();
        feed.for_each(|row, group, weight| {
            let (months, days, micros) = interval::parts(values.value(row));
            for (total, part) in states[group].iter_mut().zip([months, days, micros, 1]) {
                *total += i128::from(part) * i128::from(weight);
            }
        });
        Ok(())
    }

    fn save(state: &[i128; 4], out: &mut Vec<u8>) {
        state.iter().for_each(|total| put_wide(out, *total));
    }

    fn merge(&mut self, state: &mut [i128; 4], saved: &mut ValueReader<'_>) -> Result<()> {
        state.iter_mut().try_for_each(|total| saved.wide().map(|saved| *total += saved))
    }

    fn finish(&self, states: &[&[i128; 4]], failures: &mut Failures) -> Result<ArrayRef> {
        let totals = results(states, failures, |&[months, days, micros, count]| {
            let narrow = |total| i64::try_from(total).map_err(|_| out_of_range(&Type::Interval));
            let sum = interval::new(narrow(months)?, narrow(days)?, narrow(micros)?)?;
            match count {
                0 => Ok(None),
                _ if self.average => interval::scaled(sum, |part| part / count as f64).map(Some),
                _ => Ok(Some(sum)),
            }
        });
        Ok(Arc::new(totals.collect::<IntervalMonthDayNanoArray>()))
    }
}
