//! Follows watermarks through a plan, to learn when state can be freed.

use noetl_pb::{Expr, TimeBound};
use noetl_types::{Locale, Type, Zone};

use crate::scalar::{self, MICROS_PER_DAY, as_call, as_micros};

/// How far a time expression can be from one input column: it lies within
/// `column + least ..= column + most`, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Near {
    pub(crate) column: u32,
    pub(crate) least: i64,
    pub(crate) most: i64,
}

impl Near {
    fn shifted(self, least: i64, most: i64) -> Option<Self> {
        let (least, most) = (self.least.checked_add(least)?, self.most.checked_add(most)?);
        Some(Self { least, most, ..self })
    }
}

/// `None` unless the expression is one timestamp column, shifted by a constant or rounded down.
pub(crate) fn near(expr: &Expr) -> Option<Near> {
    if !scalar::is_timestamp(expr) {
        return None;
    }
    if let Some(column) = scalar::as_column(expr) {
        return Some(Near { column, least: 0, most: 0 });
    }
    let shift = |time, micros| near(time)?.shifted(micros, micros);
    // Where the clocks change, a day has no fixed length.
    let has_zone =
        expr.r#type == Type::TimestampTz.to_string() && Locale::current().zone != Zone::UTC;
    let as_micros =
        |length: &Expr| as_micros(length).filter(|_| !has_zone || !scalar::has_days(length));
    match as_call(expr)? {
        ("cast", [time]) if Locale::current().zone == Zone::UTC => near(time),
        ("+", [time, length]) if scalar::is_timestamp(time) => shift(time, as_micros(length)?),
        ("+", [length, time]) => shift(time, as_micros(length)?),
        ("-", [time, length]) => shift(time, as_micros(length)?.checked_neg()?),
        ("tumble", [time, size]) => near(time)?.shifted(1 - scalar::as_micros(size)?.max(1), 0),
        ("date_trunc", [unit, time]) => {
            let longest = longest_micros(scalar::as_literal(unit)??)?;
            let stretch = if has_zone && longest >= MICROS_PER_DAY { MICROS_PER_DAY } else { 0 };
            near(time)?.shifted(1 - longest - stretch, 0)
        }
        _ => None,
    }
}

fn longest_micros(unit: &str) -> Option<i64> {
    Some(match unit.to_ascii_lowercase().as_str() {
        "second" => 1_000_000,
        "minute" => 60_000_000,
        "hour" => 3_600_000_000,
        "day" => MICROS_PER_DAY,
        "week" => 7 * MICROS_PER_DAY,
        "month" => 31 * MICROS_PER_DAY,
        _ => return None,
    })
}

pub(crate) fn on(bounds: &[TimeBound], column: u32) -> Option<&TimeBound> {
    bounds.iter().find(|bound| bound.column == column)
}

/// The bound of a column that is never more than `behind_micros` below the bounded one.
pub(crate) fn trailing(bound: &TimeBound, column: u32, behind_micros: i64) -> TimeBound {
    let lag_micros = bound.lag_micros.saturating_add(behind_micros);
    TimeBound { column, lag_micros, watermark_nodes: bound.watermark_nodes.clone() }
}

/// The bounds of the columns that `exprs` compute.
pub(crate) fn projected(bounds: &[TimeBound], exprs: &[Expr]) -> Vec<TimeBound> {
    let derive = |(column, expr)| {
        let near = near(expr)?;
        Some(trailing(on(bounds, near.column)?, column, near.least.checked_neg()?))
    };
    if bounds.is_empty() { Vec::new() } else { (0..).zip(exprs).filter_map(derive).collect() }
}

/// The bounds of the given columns, renumbered from 0.
pub(crate) fn picked(bounds: &[TimeBound], columns: &[u32]) -> Vec<TimeBound> {
    let pick = |(to, &from)| Some(trailing(on(bounds, from)?, to, 0));
    (0..).zip(columns).filter_map(pick).collect()
}

/// The bound of a column whose values come from both: it waits for all of their watermarks.
pub(crate) fn weaker(a: &TimeBound, b: &TimeBound) -> TimeBound {
    let mut watermark_nodes = [a.watermark_nodes.as_slice(), &b.watermark_nodes].concat();
    watermark_nodes.sort_unstable();
    watermark_nodes.dedup();
    TimeBound { column: a.column, watermark_nodes, lag_micros: a.lag_micros.max(b.lag_micros) }
}
