//! Arithmetic on dates, times and intervals, and their constructors.

use arrow::{array::ArrayRef, datatypes::IntervalMonthDayNano as Span};
use noetl_core::Result;
use noetl_types::{
    Locale,
    Type::{self, Bool, Date, Float8, Int4, Interval, Text, Time, Timestamp, TimestampTz},
    Zone,
    calendar::{
        self, DAY, HOUR, MINUTE, checked_timestamp, date_to_timestamp, is_finite, make_date,
        make_time,
    },
    division_by_zero, interval, out_of_range,
};

use super::data_error;
use crate::{
    call::{Call, same_text},
    registry::Registry,
};

type Kernel = fn(Call) -> Result<ArrayRef>;

/// Registers an operator with its arguments in either order.
fn commutative(
    registry: &mut Registry,
    name: &str,
    [a, b]: [Type; 2],
    result: Type,
    kernel: Kernel,
) {
    registry.fixed(name, &[a.clone(), b.clone()], result.clone(), kernel);
    registry.fixed(name, &[b, a], result, move |call| {
        kernel(Call { args: &[call.args[1].clone(), call.args[0].clone()], ..call })
    });
}

pub(super) fn register(registry: &mut Registry) {
    commutative(registry, "+", [Date, Int4], Date, |c| {
        c.map(|(d, n): (_, i32)| add_days(d, n.into()))
    });
    registry
        .fixed("-", &[Date, Int4], Date, |c| c.map(|(d, n): (_, i32)| add_days(d, -i64::from(n))));
    registry.fixed("-", &[Date, Date], Int4, |c| {
        c.map(|(a, b): (i32, i32)| match [a, b].into_iter().all(calendar::is_finite_date) {
            true => Ok(a - b),
            false => Err(data_error("22008", "cannot subtract infinite dates")),
        })
    });
    commutative(registry, "+", [Date, Interval], Timestamp, |c| {
        c.map(|(date, span)| shift(date_to_timestamp(date)?, span, 1))
    });
    registry.fixed("-", &[Date, Interval], Timestamp, |c| {
        c.map(|(date, span)| shift(date_to_timestamp(date)?, span, -1))
    });
    commutative(registry, "+", [Date, Time], Timestamp, |c| {
        c.map(|(date, time)| shift(date_to_timestamp(date)?, interval::new(0, 0, time)?, 1))
    });
    for ty in [Timestamp, TimestampTz] {
        let (moved, pair) = ([ty.clone(), Interval], [ty.clone(), ty.clone()]);
        commutative(registry, "+", moved.clone(), ty.clone(), |c| {
            let zone = Locale::zone_of(c.result);
            c.map(|(at, by)| shift_in(zone, at, by, 1))
        });
        registry.fixed("-", &moved, ty.clone(), |c| {
            let zone = Locale::zone_of(c.result);
            c.map(|(at, by)| shift_in(zone, at, by, -1))
        });
        registry.fixed("-", &pair, Interval, |c| c.map(difference));
        registry.fixed("age", &pair, Interval, |c| {
            let zone = Locale::zone_of(&c.args[0].sql_type()?);
            c.map(|(a, b)| age((zone.to_local(a)?, zone.to_local(b)?)))
        });
        registry.fixed("tumble", &moved, ty.clone(), |c| c.map(|(at, size)| bin(size, at, 0)));
        registry.fixed("date_bin", &[Interval, ty.clone(), ty.clone()], ty.clone(), |c| {
            c.map(|(size, at, origin)| bin(size, at, origin))
        });
        registry.fixed("isfinite", &pair[..1], Bool, |c| c.map(|at| Ok(is_finite(at))));
        registry.fixed("round_seconds", &[ty.clone(), Int4], ty, |c| c.map(round_seconds));
    }
    registry.fixed("round_seconds", &[Time, Int4], Time, |c| c.map(round_seconds));
    commutative(registry, "+", [Time, Interval], Time, |c| {
        c.map(|(time, span): (i64, Span)| Ok((time + interval::parts(span).2).rem_euclid(DAY)))
    });
    registry.fixed("-", &[Time, Interval], Time, |c| {
        c.map(|(time, span): (i64, Span)| Ok((time - interval::parts(span).2).rem_euclid(DAY)))
    });
    registry.fixed("-", &[Time, Time], Interval, |c| {
        c.map(|(a, b): (i64, i64)| interval::new(0, 0, a - b))
    });
    register_intervals(registry);
    register_constructors(registry);

    for (from, to, convert) in [
        (TimestampTz, Timestamp, Zone::to_local as fn(Zone, i64) -> Result<i64>),
        (Timestamp, TimestampTz, Zone::to_utc),
    ] {
        registry.fixed("timezone", &[Text, from.clone()], to.clone(), move |c| {
            let mut zone = cache_last(Zone::named);
            c.map(|(name, at)| convert(zone(name)?, at))
        });
        registry.fixed("timezone", &[Interval, from], to, move |c| {
            c.map(|(offset, at)| convert(Zone::Fixed(interval::parts(offset).2), at))
        });
    }
}

fn register_intervals(registry: &mut Registry) {
    for (name, sign) in [("+", 1), ("-", -1)] {
        registry
            .fixed(name, &[Interval, Interval], Interval, move |c| c.map(|(a, b)| add(a, b, sign)));
    }
    // The same length in hours, which no change of the clocks can stretch.
    registry.fixed("fixed_length", &[Interval], Interval, |c| {
        c.map(|span| {
            let (months, days, micros) = interval::parts(span);
            interval::new(months, 0, days.saturating_mul(DAY).saturating_add(micros))
        })
    });
    registry.fixed("neg", &[Interval], Interval, |c| c.map(|span| add(Span::ZERO, span, -1)));
    commutative(registry, "*", [Interval, Float8], Interval, |c| {
        c.map(|(span, factor): (_, f64)| interval::scaled(span, |part| part * factor))
    });
    registry.fixed("/", &[Interval, Float8], Interval, |c| {
        c.map(|(span, divisor): (_, f64)| match divisor {
            0.0 => Err(division_by_zero()),
            _ => interval::scaled(span, |part| part / divisor),
        })
    });
    registry.fixed("justify_hours", &[Interval], Interval, |c| {
        c.map(|span| {
            let (months, days, micros) = interval::parts(span);
            let (days, micros) = carry(days, micros, DAY);
            interval::new(months, days, micros)
        })
    });
    registry.fixed("justify_days", &[Interval], Interval, |c| {
        c.map(|span| {
            let (months, days, micros) = interval::parts(span);
            let (months, days) = carry(months, days, 30);
            interval::new(months, days, micros)
        })
    });
    registry.fixed("justify_interval", &[Interval], Interval, |c| {
        c.map(|span| {
            let (length, day) = (interval::span(span), i128::from(DAY));
            interval::new(
                (length / day / 30) as i64,
                (length / day % 30) as i64,
                (length % day) as i64,
            )
        })
    });
}

fn register_constructors(registry: &mut Registry) {
    registry.fixed("to_timestamp", &[Float8], TimestampTz, |c| {
        c.map(|seconds: f64| match seconds {
            f64::INFINITY => Ok(i64::MAX),
            f64::NEG_INFINITY => Ok(i64::MIN),
            _ => checked_timestamp((!seconds.is_nan()).then(|| micros(seconds))),
        })
    });
    registry.fixed("make_date", &[Int4, Int4, Int4], Date, |c| c.map(make_date));
    registry.fixed("make_time", &[Int4, Int4, Float8], Time, |c| c.map(make_time));
    for (name, ty) in [("make_timestamp", Timestamp), ("make_timestamptz", TimestampTz)] {
        registry.fixed(name, &[Int4, Int4, Int4, Int4, Int4, Float8], ty, |c| {
            let zone = Locale::zone_of(c.result);
            c.map(|parts| zone.to_utc(make_timestamp(parts)?))
        });
    }
    let with_zone = [Int4, Int4, Int4, Int4, Int4, Float8, Text];
    registry.fixed("make_timestamptz", &with_zone, TimestampTz, |c| {
        let mut zone = cache_last(Zone::named);
        c.map(|(year, month, day, hour, minute, second, name)| {
            zone(name)?.to_utc(make_timestamp((year, month, day, hour, minute, second))?)
        })
    });
    registry.fixed("make_interval", &[Int4, Int4, Int4, Int4, Int4, Int4, Float8], Interval, |c| {
        c.map(
            |(years, months, weeks, days, hours, minutes, seconds): (
                i32,
                i32,
                i32,
                i32,
                i32,
                i32,
                f64,
            )| {
                let [years, months, weeks, days, hours, minutes] =
                    [years, months, weeks, days, hours, minutes].map(i64::from);
                let time = (hours * HOUR + minutes * MINUTE).saturating_add(micros(seconds));
                interval::new(years * 12 + months, weeks * 7 + days, time)
            },
        )
    });
}

/// Parses a name only when it differs from that of the row before.
pub(super) fn cache_last<'a, T: Clone>(
    parse: impl Fn(&'a str) -> Result<T>,
) -> impl FnMut(&'a str) -> Result<T> {
    let mut last: Option<(&str, T)> = None;
    move |name| match &last {
        Some((known, parsed)) if same_text(known, name) => Ok(parsed.clone()),
        _ => Ok(last.insert((name, parse(name)?)).1.clone()),
    }
}

fn make_timestamp(
    (year, month, day, hour, minute, second): (i32, i32, i32, i32, i32, f64),
) -> Result<i64> {
    let midnight = date_to_timestamp(make_date((year, month, day))?)?;
    checked_timestamp(midnight.checked_add(make_time((hour, minute, second))?))
}

fn micros(seconds: f64) -> i64 {
    (seconds * 1e6).round_ties_even() as i64
}

fn add_days(date: i32, days: i64) -> Result<i32> {
    if calendar::is_finite_date(date) {
        calendar::checked_date(i64::from(date) + days)
    } else {
        Ok(date)
    }
}

/// Months and days are counted on the zone's clock, and the rest in real time.
#[inline]
pub(super) fn shift_in(zone: Zone, at: i64, span: Span, sign: i64) -> Result<i64> {
    if zone == Zone::UTC || span.months == 0 && span.days == 0 {
        return shift(at, span, sign);
    }
    let local = shift(zone.to_local(at)?, Span { nanoseconds: 0, ..span }, sign)?;
    shift(zone.to_utc(local)?, Span { months: 0, days: 0, ..span }, sign)
}

/// Months first, keeping the day within its month, then days and time.
#[inline]
fn shift(mut at: i64, span: Span, sign: i64) -> Result<i64> {
    if !is_finite(at) {
        return Ok(at);
    }
    let (months, mut days, micros) = interval::parts(span);
    days *= sign;
    if months != 0 {
        let (year, month, day) = calendar::civil_from_days(at.div_euclid(DAY));
        let months = year * 12 + i64::from(month) - 1 + months * sign;
        let (year, month) = (months.div_euclid(12), months.rem_euclid(12) as u32 + 1);
        days +=
            calendar::days_from_civil(year, month, day.min(calendar::days_in_month(year, month)));
        at = at.rem_euclid(DAY);
    }
    checked_timestamp(
        days.checked_mul(DAY).and_then(|d| d.checked_add(at)?.checked_add(micros * sign)),
    )
}

fn add(a: Span, b: Span, sign: i64) -> Result<Span> {
    let (a, b) = (interval::parts(a), interval::parts(b));
    interval::new(a.0 + b.0 * sign, a.1 + b.1 * sign, a.2 + b.2 * sign)
}

/// Moves whole units from `low` to `high`, and leaves both with the same sign.
fn carry(high: i64, low: i64, unit: i64) -> (i64, i64) {
    let total = i128::from(high) * i128::from(unit) + i128::from(low);
    ((total / i128::from(unit)) as i64, (total % i128::from(unit)) as i64)
}

fn difference((a, b): (i64, i64)) -> Result<Span> {
    if !is_finite(a) || !is_finite(b) {
        return Err(data_error("22008", "cannot subtract infinite timestamps"));
    }
    let micros = a.checked_sub(b).ok_or_else(|| out_of_range(&Interval))?;
    interval::new(0, micros / DAY, micros % DAY)
}

/// The difference field by field. Days are borrowed from the earlier month.
fn age((a, b): (i64, i64)) -> Result<Span> {
    difference((a, b))?;
    let (late, early, sign) = if a >= b { (a, b, 1) } else { (b, a, -1) };
    let [to, from] = [late, early].map(|at| calendar::civil_from_days(at.div_euclid(DAY)));
    let time = late.rem_euclid(DAY) - early.rem_euclid(DAY);
    let mut days = i64::from(to.2) - i64::from(from.2) + time.div_euclid(DAY);
    let mut months = (to.0 - from.0) * 12 + i64::from(to.1) - i64::from(from.1);
    if days < 0 {
        days += i64::from(calendar::days_in_month(from.0, from.1));
        months -= 1;
    }
    interval::new(months * sign, days * sign, time.rem_euclid(DAY) * sign)
}

#[inline]
fn bin(size: Span, at: i64, origin: i64) -> Result<i64> {
    let Some(size) =
        i64::try_from(interval::span(size)).ok().filter(|s| *s > 0 && size.months == 0)
    else {
        return Err(data_error(
            "22008",
            "a window's size must be positive, with no months or years",
        ));
    };
    if !is_finite(at) {
        return Ok(at);
    }
    checked_timestamp(
        at.checked_sub(origin).and_then(|since| at.checked_sub(since.rem_euclid(size))),
    )
}

fn round_seconds((at, digits): (i64, i32)) -> Result<i64> {
    let unit = 10_i64.pow(6 - digits.clamp(0, 6) as u32);
    if !is_finite(at) {
        return Ok(at);
    }
    checked_timestamp(at.checked_add(unit / 2).map(|at| at - at.rem_euclid(unit)))
}
