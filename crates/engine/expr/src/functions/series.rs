//! `generate_series`, as an array. The planner unnests it.

use std::cmp::Ordering;

use arrow::{
    array::ArrayRef,
    datatypes::{IntervalMonthDayNano as Span, i256},
};
use noetl_core::{Error, Result};
use noetl_types::{
    NUMERIC_SCALE,
    Type::{Int4, Int8, Interval, Numeric, Timestamp, TimestampTz},
    interval, numeric,
};

use super::{fault, time::shift};
use crate::{
    call::{Call, Elements, Inputs, Output},
    registry::Registry,
};

/// The most values in all the series of one batch.
const MOST_VALUES: usize = 20_000_000;

pub(super) fn register(registry: &mut Registry) {
    const NAME: &str = "generate_series";
    registry.fixed(NAME, &[Int4, Int4], Int4.array(), |c| {
        series(c, |(from, to): (i32, i32)| (from, to, 1), i32::checked_add, 0)
    });
    registry.fixed(NAME, &[Int4, Int4, Int4], Int4.array(), |c| {
        series(c, |all| all, i32::checked_add, 0)
    });
    registry.fixed(NAME, &[Int8, Int8], Int8.array(), |c| {
        series(c, |(from, to): (i64, i64)| (from, to, 1), i64::checked_add, 0)
    });
    registry.fixed(NAME, &[Int8, Int8, Int8], Int8.array(), |c| {
        series(c, |all| all, i64::checked_add, 0)
    });
    registry.fixed(NAME, &[Numeric, Numeric], Numeric.array(), |c| {
        let one = numeric::wide_pow10(NUMERIC_SCALE);
        series(c, |(from, to): (i256, i256)| (from, to, one), i256::checked_add, i256::ZERO)
    });
    registry.fixed(NAME, &[Numeric, Numeric, Numeric], Numeric.array(), |c| {
        series(c, |all| all, i256::checked_add, i256::ZERO)
    });
    for ty in [TimestampTz, Timestamp] {
        registry.fixed(NAME, &[ty.clone(), ty.clone(), Interval], ty.array(), |c| {
            let bounds =
                |(from, to, step): (i64, i64, Span)| (from, to, (interval::span(step), step));
            series(c, bounds, |at, step| shift(at, step.1, 1).ok(), (0, Span::ZERO))
        });
    }
}

fn series<'a, I: Inputs<'a>, T: Output + Ord + Copy, Step: Ord + Copy>(
    call: Call<'a>,
    bounds: impl Fn(I) -> (T, T, Step),
    advance: impl Fn(T, Step) -> Option<T>,
    no_step: Step,
) -> Result<ArrayRef> {
    let mut room = MOST_VALUES;
    call.map(|arguments| {
        let (from, to, step) = bounds(arguments);
        let direction = step.cmp(&no_step);
        if direction == Ordering::Equal {
            return Err(fault("22023", "step size cannot equal zero"));
        }
        let values = std::iter::successors(Some(from), |value| advance(*value, step));
        let values: Vec<T> =
            values.take_while(|value| value.cmp(&to) != direction).take(room + 1).collect();
        room = room.checked_sub(values.len()).ok_or_else(|| {
            Error::exhausted(format!("generate_series gives at most {MOST_VALUES} values"))
                .with_sqlstate("54000")
        })?;
        Ok(Elements(values))
    })
}
