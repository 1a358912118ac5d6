//! `generate_series`, as an array. The planner unnests it.

use std::cmp::Ordering;

use arrow::{
    array::ArrayRef,
    datatypes::{IntervalMonthDayNano as Span, i256},
};
use noetl_core::{Error, Result};
use noetl_types::{
    Locale, NUMERIC_SCALE,
    Type::{Int4, Int8, Interval, Numeric, Timestamp, TimestampTz},
    interval, numeric,
};

use super::{data_error, time::shift_in};
use crate::{
    call::{Call, Elements, Inputs, Output},
    registry::Registry,
};

const NAME: &str = "generate_series";

/// In all the series of one batch.
pub(crate) const MAX_GENERATED_VALUES: usize = 20_000_000;

pub(crate) fn too_many_values(function: &str) -> Error {
    Error::exhausted(format!("{function} gives at most {MAX_GENERATED_VALUES} values"))
        .with_sqlstate("54000")
}

pub(super) fn register(registry: &mut Registry) {
    registry.fixed(NAME, &[Int4, Int4], Int4.array(), |c| {
        series(c, |(from, to): (i32, i32)| (from, to, 1), i32::checked_add)
    });
    registry
        .fixed(NAME, &[Int4, Int4, Int4], Int4.array(), |c| series(c, |all| all, i32::checked_add));
    registry.fixed(NAME, &[Int8, Int8], Int8.array(), |c| {
        series(c, |(from, to): (i64, i64)| (from, to, 1), i64::checked_add)
    });
    registry
        .fixed(NAME, &[Int8, Int8, Int8], Int8.array(), |c| series(c, |all| all, i64::checked_add));
    registry.fixed(NAME, &[Numeric, Numeric], Numeric.array(), |c| {
        let one = numeric::wide_pow10(NUMERIC_SCALE);
        series(c, |(from, to): (i256, i256)| (from, to, one), i256::checked_add)
    });
    registry.fixed(NAME, &[Numeric, Numeric, Numeric], Numeric.array(), |c| {
        series(c, |all| all, i256::checked_add)
    });
    for ty in [TimestampTz, Timestamp] {
        registry.fixed(NAME, &[ty.clone(), ty.clone(), Interval], ty.array(), |c| {
            let bounds = |(from, to, step): (i64, i64, Span)| (from, to, TimeStep(step));
            let zone = Locale::zone_of(&c.args[0].sql_type()?);
            series(c, bounds, |at, step| shift_in(zone, at, step.0, 1).ok())
        });
    }
}

#[derive(Clone, Copy)]
struct TimeStep(Span);

/// Its length, with months of 30 days.
impl From<TimeStep> for i256 {
    fn from(step: TimeStep) -> Self {
        Self::from_i128(interval::span(step.0))
    }
}

fn series<'a, I: Inputs<'a>, T: Output + Ord + Copy + Into<i256>, Step: Copy + Into<i256>>(
    call: Call<'a>,
    bounds: impl Fn(I) -> (T, T, Step),
    advance: impl Fn(T, Step) -> Option<T>,
) -> Result<ArrayRef> {
    let mut room = MAX_GENERATED_VALUES;
    call.map(|arguments| {
        let (from, to, step) = bounds(arguments);
        let direction = step.into().cmp(&i256::ZERO);
        if direction == Ordering::Equal {
            return Err(data_error("22023", "step size cannot equal zero"));
        }
        // Refused before any memory goes to it. Months differ in length, so it is counted again.
        let steps = to.into().wrapping_sub(from.into()).wrapping_div(step.into());
        if steps >= i256::from(room as i64) {
            return Err(too_many_values(NAME));
        }
        let values = std::iter::successors(Some(from), |value| advance(*value, step));
        let values: Vec<T> =
            values.take_while(|value| value.cmp(&to) != direction).take(room + 1).collect();
        room = room.checked_sub(values.len()).ok_or_else(|| too_many_values(NAME))?;
        Ok(Elements(values))
    })
}
