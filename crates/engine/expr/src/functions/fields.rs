//! `extract`, `date_part` and `date_trunc`.

use arrow::{array::ArrayRef, datatypes::IntervalMonthDayNano as Span};
use noetl_core::{Error, Result};
use noetl_types::{
    Locale,
    Type::{self, Date, Float8, Interval, Text, Time, Timestamp, TimestampTz},
    Zone,
    calendar::{self, DAY, HOUR, MINUTE, SECOND, civil_from_days, days_from_civil},
    interval,
};

use super::{data_error, time::cache_last};
use crate::{call::Call, registry::Registry};

/// Every field is a whole number of millionths.
const EXACT: Type = Type::Decimal { precision: 26, scale: 6 };
const JULIAN_DAY_OF_1970: i64 = 2_440_588;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Field {
    Microseconds,
    Milliseconds,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Dow,
    Isodow,
    Doy,
    Isoyear,
    Julian,
    Epoch,
    Timezone,
    TimezoneHour,
    TimezoneMinute,
}

impl Field {
    fn parse(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        Ok(match lower.strip_suffix('s').filter(|one| one.len() > 1).unwrap_or(&lower) {
            "microsecond" | "usec" | "us" => Self::Microseconds,
            "millisecond" | "msec" | "ms" => Self::Milliseconds,
            "second" | "sec" | "s" => Self::Second,
            "minute" | "min" | "m" => Self::Minute,
            "hour" | "hr" | "h" => Self::Hour,
            "day" | "d" => Self::Day,
            "week" | "w" => Self::Week,
            "month" | "mon" => Self::Month,
            "quarter" | "qtr" => Self::Quarter,
            "year" | "yr" | "y" => Self::Year,
            "decade" => Self::Decade,
            "century" | "centurie" => Self::Century,
            "millennium" | "millennia" => Self::Millennium,
            "dow" => Self::Dow,
            "isodow" => Self::Isodow,
            "doy" => Self::Doy,
            "isoyear" => Self::Isoyear,
            "julian" => Self::Julian,
            "epoch" => Self::Epoch,
            "timezone" => Self::Timezone,
            "timezone_hour" => Self::TimezoneHour,
            "timezone_minute" => Self::TimezoneMinute,
            _ => return Err(data_error("22023", format!("unit \"{name}\" not recognized"))),
        })
    }

    fn unsupported(self, ty: &str) -> Error {
        let name = format!("{self:?}").to_lowercase();
        data_error("0A000", format!("unit \"{name}\" not supported for type {ty}"))
    }

    /// The length of a unit of the clock, or of a day.
    fn micros(self) -> Option<i64> {
        [1, 1000, SECOND, MINUTE, HOUR, DAY].get(self as usize).copied()
    }

    fn months(self) -> Option<i64> {
        [1, 3, 12, 120, 1200, 12_000]
            .get((self as usize).checked_sub(Self::Month as usize)?)
            .copied()
    }
}

/// The digits that PostgreSQL shows after the point for a field of a type.
pub(crate) fn extract_scale(field: &str, from: &Type) -> Option<u8> {
    Some(match Field::parse(field).ok()? {
        _ if *from == Date => 0,
        Field::Second | Field::Epoch | Field::Julian => 6,
        Field::Milliseconds => 3,
        _ => 0,
    })
}

pub(super) fn register(registry: &mut Registry) {
    for ty in [TimestampTz, Timestamp, Date, Time, Interval] {
        registry.fixed("extract", &[Text, ty.clone()], EXACT, extract);
        registry.fixed("date_part", &[Text, ty], Float8, |call| extract(call.returning(&EXACT)));
    }
    for ty in [TimestampTz, Timestamp] {
        registry.fixed("date_trunc", &[Text, ty.clone()], ty, |c| {
            let (mut field, zone) = (cache_last(Field::parse), Locale::zone_of(c.result));
            c.map(|(name, at)| truncate_in(zone, field(name)?, at))
        });
    }
    registry.fixed("date_trunc", &[Text, TimestampTz, Text], TimestampTz, |c| {
        let (mut field, mut zone) = (cache_last(Field::parse), cache_last(Zone::named));
        c.map(|(name, at, zone_name)| truncate_in(zone(zone_name)?, field(name)?, at))
    });
    registry.fixed("date_trunc", &[Text, Interval], Interval, |c| {
        let mut field = cache_last(Field::parse);
        c.map(|(name, span)| {
            let (field, (months, days, micros)) = (field(name)?, interval::parts(span));
            match (field.micros(), field.months()) {
                (Some(DAY), _) => interval::new(months, days, 0),
                (Some(unit), _) => interval::new(months, days, micros - micros % unit),
                (_, Some(unit)) => interval::new(months - months % unit, 0, 0),
                _ => Err(field.unsupported("interval")),
            }
        })
    });
}

fn extract(call: Call) -> Result<ArrayRef> {
    let mut field = cache_last(Field::parse);
    match call.args[1].sql_type()? {
        Date => {
            call.map(|(name, date)| of_timestamp(field(name)?, calendar::date_to_timestamp(date)?))
        }
        Time => call.map(|(name, time): (_, i64)| match field(name)? {
            Field::Epoch => Ok(i128::from(time)),
            field => {
                of_clock(field, time).ok_or_else(|| field.unsupported("time without time zone"))
            }
        }),
        Interval => call.map(|(name, span)| of_interval(field(name)?, span)),
        ty => {
            let zone = Locale::zone_of(&ty);
            call.map(|(name, at)| match field(name)? {
                field if zone == Zone::UTC || field == Field::Epoch => of_timestamp(field, at),
                Field::Timezone => Ok(Some(zone.offset_at(at).into())),
                Field::TimezoneHour => Ok(Some(whole(zone.offset_at(at) / HOUR))),
                Field::TimezoneMinute => Ok(Some(whole(zone.offset_at(at) / MINUTE % 60))),
                field => of_timestamp(field, zone.to_local(at)?),
            })
        }
    }
}

fn whole(value: i64) -> i128 {
    i128::from(value) * i128::from(SECOND)
}

fn of_clock(field: Field, micros: i64) -> Option<i128> {
    Some(match field {
        Field::Microseconds => whole(micros % MINUTE),
        Field::Milliseconds => i128::from(micros % MINUTE * 1000),
        Field::Second => i128::from(micros % MINUTE),
        Field::Minute => whole(micros / MINUTE % 60),
        Field::Hour => whole(micros / HOUR),
        _ => return None,
    })
}

/// Monday is 1 and Sunday 7.
pub(super) fn iso_weekday(days: i64) -> i64 {
    (days + 3).rem_euclid(7) + 1
}

/// The ISO year and week: those of the week's Thursday.
pub(super) fn iso_week(days: i64) -> (i64, i64) {
    let thursday = days - iso_weekday(days) + 4;
    let year = civil_from_days(thursday).0;
    (year, (thursday - days_from_civil(year, 1, 1)) / 7 + 1)
}

fn of_timestamp(field: Field, at: i64) -> Result<Option<i128>> {
    if !calendar::is_finite(at) {
        return Ok(None);
    }
    if let Some(value) = of_clock(field, at.rem_euclid(DAY)) {
        return Ok(Some(value));
    }
    let days = at.div_euclid(DAY);
    let (year, month, day) = civil_from_days(days);
    // There is no year, century or millennium 0.
    let counted = |ordinal: i64| ordinal - i64::from(ordinal <= 0);
    Ok(Some(whole(match field {
        Field::Epoch => return Ok(Some(at.into())),
        Field::Julian => return Ok(Some(whole(JULIAN_DAY_OF_1970) + i128::from(at / 86_400))),
        Field::Day => day.into(),
        Field::Week => iso_week(days).1,
        Field::Month => month.into(),
        Field::Quarter => month.div_ceil(3).into(),
        Field::Year => counted(year),
        Field::Decade => year.div_euclid(10),
        Field::Century => counted((year + 99).div_euclid(100)),
        Field::Millennium => counted((year + 999).div_euclid(1000)),
        Field::Dow => iso_weekday(days) % 7,
        Field::Isodow => iso_weekday(days),
        Field::Doy => days - days_from_civil(year, 1, 1) + 1,
        Field::Isoyear => counted(iso_week(days).0),
        _ => 0,
    })))
}

fn of_interval(field: Field, span: Span) -> Result<i128> {
    let (months, days, micros) = interval::parts(span);
    Ok(match (field, field.months()) {
        (Field::Epoch, _) => {
            let quarter_days = months / 12 * 1461 + (months % 12 * 30 + days) * 4;
            i128::from(quarter_days) * i128::from(DAY / 4) + i128::from(micros)
        }
        (Field::Day, _) => whole(days),
        (Field::Month, _) => whole(months % 12),
        (Field::Quarter, _) => whole(months % 12 / 3 + 1),
        (_, Some(unit)) => whole(months / unit),
        _ => of_clock(field, micros).ok_or_else(|| field.unsupported("interval"))?,
    })
}

#[inline]
fn truncate_in(zone: Zone, field: Field, at: i64) -> Result<i64> {
    if zone == Zone::UTC {
        return truncate(field, at);
    }
    let local = zone.to_local(at)?;
    let start = truncate(field, local)?;
    // Within a day the offset stays, even where the clocks go back.
    match field.micros() {
        Some(..DAY) => Ok(at - (local - start)),
        _ => zone.to_utc(start),
    }
}

#[inline]
fn truncate(field: Field, at: i64) -> Result<i64> {
    if !calendar::is_finite(at) {
        return Ok(at);
    }
    if let Some(unit) = field.micros() {
        return Ok(at - at.rem_euclid(unit));
    }
    let days = at.div_euclid(DAY);
    let (year, month, _) = civil_from_days(days);
    let first = match field {
        Field::Week => days - iso_weekday(days) + 1,
        Field::Month => days_from_civil(year, month, 1),
        Field::Quarter => days_from_civil(year, month - (month - 1) % 3, 1),
        Field::Year => days_from_civil(year, 1, 1),
        Field::Decade => days_from_civil(year - year.rem_euclid(10), 1, 1),
        Field::Century => days_from_civil(year - (year - 1).rem_euclid(100), 1, 1),
        Field::Millennium => days_from_civil(year - (year - 1).rem_euclid(1000), 1, 1),
        _ => return Err(field.unsupported("timestamp")),
    };
    calendar::checked_timestamp(first.checked_mul(DAY))
}
