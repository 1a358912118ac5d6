//! Intervals: months, days and microseconds, kept apart as PostgreSQL keeps them.

use arrow::datatypes::IntervalMonthDayNano as Interval;
use noetl_core::Result;

use crate::{
    Type,
    calendar::{DAY, HOUR, MINUTE, SECOND},
    datetime, errors,
};

/// An interval from its parts, or an error if one is out of range.
#[inline]
pub fn new(months: i64, days: i64, micros: i64) -> Result<Interval> {
    let parts = || {
        Some(Interval::new(
            months.try_into().ok()?,
            days.try_into().ok()?,
            micros.checked_mul(1000)?,
        ))
    };
    parts().ok_or_else(|| errors::out_of_range(&Type::Interval))
}

/// Months, days and microseconds.
#[inline]
pub fn parts(interval: Interval) -> (i64, i64, i64) {
    (interval.months.into(), interval.days.into(), interval.nanoseconds / 1000)
}

/// The length in microseconds by which intervals compare: a month is 30 days, and a day 24 hours.
#[inline]
pub fn span(interval: Interval) -> i128 {
    let (months, days, micros) = parts(interval);
    i128::from(months * 30 + days) * i128::from(DAY) + i128::from(micros)
}

/// Applies a factor or divisor to each part. Fractions of a month or day spill into the next part.
pub fn scaled(interval: Interval, apply: impl Fn(f64) -> f64) -> Result<Interval> {
    let to_micro = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let (months, days, micros) = parts(interval);
    let [months, days, micros] = [months, days, micros].map(|part| apply(part as f64));
    if ![months, days, micros].iter().all(|part| part.abs() < 1e18) {
        return Err(errors::out_of_range(&Type::Interval));
    }
    let spilled_days = to_micro(months.fract() * 30.0);
    let seconds = to_micro((days.fract() + spilled_days.fract()) * 86_400.0);
    let whole_days = (seconds / 86_400.0).trunc();
    let micros = (micros + (seconds - whole_days * 86_400.0) * 1e6).round_ties_even();
    new(months as i64, days as i64 + spilled_days as i64 + whole_days as i64, micros as i64)
}

#[derive(Clone, Copy)]
enum Unit {
    Years(i128),
    Months,
    Days(i128),
    Micros(i64),
}

fn unit(word: &str) -> Option<Unit> {
    Some(match word {
        "millennium" | "millenniums" | "millennia" | "mil" | "mils" => Unit::Years(1000),
        "century" | "centuries" | "cent" | "c" => Unit::Years(100),
        "decade" | "decades" | "dec" | "decs" => Unit::Years(10),
        "year" | "years" | "yr" | "yrs" | "y" => Unit::Years(1),
        "month" | "months" | "mon" | "mons" => Unit::Months,
        "week" | "weeks" | "w" => Unit::Days(7),
        "day" | "days" | "d" => Unit::Days(1),
        "hour" | "hours" | "hr" | "hrs" | "h" => Unit::Micros(HOUR),
        "minute" | "minutes" | "min" | "mins" | "m" => Unit::Micros(MINUTE),
        "second" | "seconds" | "sec" | "secs" | "s" => Unit::Micros(SECOND),
        "millisecond" | "milliseconds" | "msec" | "msecs" | "ms" => Unit::Micros(1000),
        "microsecond" | "microseconds" | "usec" | "usecs" | "us" => Unit::Micros(1),
        _ => return None,
    })
}

#[derive(Default)]
struct IntervalParts {
    months: i128,
    days: i128,
    micros: i128,
}

impl IntervalParts {
    fn add(&mut self, number: &str, unit: Unit) -> Option<()> {
        let value: f64 = number.parse().ok()?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole = i128::from(if value.abs() < 1.0 { 0 } else { whole.parse::<i64>().ok()? });
        let fraction = format!("0.{fraction}").parse::<f64>().ok()?.copysign(value);
        match unit {
            Unit::Years(years) => {
                let spilled = (fraction * (years * 12) as f64).round_ties_even() as i128;
                self.months += whole * years * 12 + spilled;
            }
            Unit::Months => {
                self.months += whole;
                self.add_days(fraction * 30.0);
            }
            Unit::Days(days) => {
                self.days += whole * days;
                self.add_days(fraction * days as f64);
            }
            Unit::Micros(micros) => {
                self.micros +=
                    whole * i128::from(micros) + (fraction * micros as f64).round() as i128;
            }
        }
        Some(())
    }

    fn add_days(&mut self, days: f64) {
        self.days += days as i128;
        self.micros += (days.fract() * DAY as f64).round() as i128;
    }

    /// Adds a field such as `-1:30`, `04:05:06.5` or `1-2`, whose sign applies to every part.
    fn add_joined(&mut self, text: &str, separator: char, units: &[Unit]) -> Option<()> {
        let sign = if text.starts_with('-') { "-" } else { "" };
        let mut units = units.iter();
        for (index, part) in
            text.strip_prefix(['+', '-']).unwrap_or(text).split(separator).enumerate()
        {
            let limit = if separator == ':' { 60.0 } else { 12.0 };
            part.parse::<f64>().ok().filter(|value| index == 0 || (0.0..limit).contains(value))?;
            self.add(&format!("{sign}{part}"), *units.next()?)?;
        }
        Some(())
    }

    fn add_words(&mut self, text: &str) -> Option<()> {
        let mut rest = text.trim_start_matches('@').trim_start();
        let mut take = |wanted: fn(char) -> bool| {
            let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
            rest = after.trim_start_matches([' ', '\t', ',']);
            (taken, rest)
        };
        loop {
            let (number, _) = take(|c| c.is_ascii_digit() || "+-.:".contains(c));
            let (word, after) = take(|c| c.is_ascii_alphabetic());
            match word {
                "" if number.contains(':') => {
                    // Two parts with a fraction, as in `1:30.5`, are minutes and seconds.
                    let no_hours = number.contains('.') && number.matches(':').count() == 1;
                    let units = [HOUR, MINUTE, SECOND].map(Unit::Micros);
                    self.add_joined(number, ':', &units[usize::from(no_hours)..])?;
                }
                "" if number.rfind('-').is_some_and(|dash| dash > 0) => {
                    self.add_joined(number, '-', &[Unit::Years(1), Unit::Months])?;
                }
                "" if after.is_empty() => self.add(number, Unit::Micros(SECOND))?,
                "" if after.split(' ').next()?.contains(':') => self.add(number, Unit::Days(1))?,
                _ => self.add(number, unit(word)?)?,
            }
            if after.is_empty() {
                return Some(());
            }
        }
    }

    /// Adds an ISO 8601 duration such as `P1DT2H`, given in lower case without its `P`.
    fn add_iso_8601(&mut self, text: &str) -> Option<()> {
        let (date, time) = text.split_once('t').unwrap_or((text, ""));
        for (section, is_date) in [(date, true), (time, false)] {
            for field in section.split_inclusive(|c: char| c.is_ascii_alphabetic()) {
                let (number, letter) = field.split_at_checked(field.len() - 1)?;
                self.add(
                    number,
                    if is_date && letter == "m" { Unit::Months } else { unit(letter)? },
                )?;
            }
        }
        (!text.is_empty()).then_some(())
    }
}

pub(crate) fn parse(text: &str) -> Result<Interval> {
    let lower = text.trim_ascii().to_ascii_lowercase();
    let (body, sign) = lower.strip_suffix(" ago").map_or((lower.as_str(), 1), |body| (body, -1));
    let mut sum = IntervalParts::default();
    match body.strip_prefix('p') {
        Some(iso) => sum.add_iso_8601(iso),
        None => sum.add_words(body),
    }
    .ok_or_else(|| errors::syntax(&Type::Interval, text))?;
    let narrow = |part: i128| i64::try_from(part * sign).unwrap_or(i64::MAX);
    new(narrow(sum.months), narrow(sum.days), narrow(sum.micros))
}

pub(crate) fn write(interval: Interval, out: &mut Vec<u8>) {
    let (months, days, micros) = parts(interval);
    let start = out.len();
    let mut after_negative = false;
    let mut lead = |value: i64, out: &mut Vec<u8>| {
        if out.len() > start {
            out.push(b' ');
        }
        if value < 0 || after_negative {
            out.push(if value < 0 { b'-' } else { b'+' });
        }
        after_negative = value < 0;
    };
    for (value, name) in [(months / 12, " years"), (months % 12, " mons"), (days, " days")] {
        if value != 0 {
            lead(value, out);
            out.extend_from_slice(itoa::Buffer::new().format(value.abs()).as_bytes());
            out.extend_from_slice(&name.as_bytes()[..name.len() - usize::from(value == 1)]);
        }
    }
    if micros != 0 || out.len() == start {
        lead(micros, out);
        datetime::write_time(micros.abs(), out);
    }
}
