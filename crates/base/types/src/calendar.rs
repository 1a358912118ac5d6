//! The proleptic Gregorian calendar, over days and microseconds since 1970. Year 0 is 1 BC. The
//! least and greatest integers stand for `-infinity` and `infinity`.

use noetl_core::{Error, Result};

use crate::{Type, errors};

pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

/// PostgreSQL's wire format counts from 2000.
pub(crate) const DAYS_TO_2000: i32 = 10_957;
pub const MICROS_TO_2000: i64 = DAYS_TO_2000 as i64 * DAY;

pub const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

const DAYS_IN_400_YEARS: i64 = 146_097;
/// Counted from 1 March of year 0. The conversions start years in March, so that a leap day is
/// last.
const DAYS_TO_1970: i64 = 719_468;
const FIRST_DAY: i64 = days_from_civil(-4713, 11, 24);
const LAST_DAY: i64 = days_from_civil(5_874_897, 12, 31);

#[inline]
pub const fn days_from_civil(year: i64, month: u32, day: u32) -> i64 {
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let in_era = year.rem_euclid(400);
    let in_year = ((153 * month + 2) / 5 + day) as i64 - 1;
    year.div_euclid(400) * DAYS_IN_400_YEARS + in_era * 365 + in_era / 4 - in_era / 100 + in_year
        - DAYS_TO_1970
}

/// Year, month and day.
#[inline]
pub fn civil_from_days(days: i64) -> (i64, u32, u32) {
    let days = days + DAYS_TO_1970;
    let in_era = days.rem_euclid(DAYS_IN_400_YEARS) as u32;
    let year = (in_era - in_era / 1460 + in_era / 36_524 - in_era / 146_096) / 365;
    let in_year = in_era - (365 * year + year / 4 - year / 100);
    let month = (5 * in_year + 2) / 153;
    let day = in_year - (153 * month + 2) / 5 + 1;
    let year = days.div_euclid(DAYS_IN_400_YEARS) * 400 + i64::from(year);
    if month < 10 { (year, month + 3, day) } else { (year + 1, month - 9, day) }
}

#[inline]
pub fn days_in_month(year: i64, month: u32) -> u32 {
    match month {
        2 => 28 + u32::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

/// Days since 1970, or `None` if the date does not exist or is out of range.
#[inline]
pub fn valid_day(year: i64, month: u32, day: u32) -> Option<i32> {
    let exists = (1..=12).contains(&month) && (1..=days_in_month(year, month)).contains(&day);
    checked_date(exists.then(|| days_from_civil(year, month, day))?).ok()
}

/// A negative year is BC.
pub fn make_date((year, month, day): (i32, i32, i32)) -> Result<i32> {
    let date = valid_day(i64::from(year) + i64::from(year < 0), month as u32, day as u32);
    date.filter(|_| year != 0).ok_or_else(|| {
        Error::failed(format!("date field value out of range: {year}-{month:02}-{day:02}"))
            .with_sqlstate("22008")
    })
}

pub fn make_time((hour, minute, second): (i32, i32, f64)) -> Result<i64> {
    let micros = (second * 1e6).round_ties_even() as i64;
    let valid = (0..=24).contains(&hour) && (0..60).contains(&minute);
    let time = (valid && (0..=60 * SECOND).contains(&micros) && !second.is_nan())
        .then(|| i64::from(hour) * HOUR + i64::from(minute) * MINUTE + micros);
    time.filter(|time| *time <= DAY).ok_or_else(|| {
        Error::failed(format!("time field value out of range: {hour}:{minute:02}:{second:02}"))
            .with_sqlstate("22008")
    })
}

#[inline]
pub fn is_finite(timestamp: i64) -> bool {
    timestamp != i64::MAX && timestamp != i64::MIN
}

#[inline]
pub fn is_finite_date(date: i32) -> bool {
    date != i32::MAX && date != i32::MIN
}

#[inline]
pub fn checked_date(days: i64) -> Result<i32> {
    match (FIRST_DAY..=LAST_DAY).contains(&days) {
        true => Ok(days as i32),
        false => Err(errors::out_of_range(&Type::Date)),
    }
}

#[inline]
pub fn checked_timestamp(micros: Option<i64>) -> Result<i64> {
    micros
        .filter(|micros| (FIRST_DAY * DAY..i64::MAX).contains(micros))
        .ok_or_else(|| errors::out_of_range(&Type::Timestamp))
}

#[inline]
pub fn date_to_timestamp(date: i32) -> Result<i64> {
    match date {
        i32::MAX => Ok(i64::MAX),
        i32::MIN => Ok(i64::MIN),
        _ => checked_timestamp(i64::from(date).checked_mul(DAY)),
    }
}

#[inline]
pub fn timestamp_to_date(timestamp: i64) -> i32 {
    match timestamp {
        i64::MAX => i32::MAX,
        i64::MIN => i32::MIN,
        _ => timestamp.div_euclid(DAY) as i32,
    }
}
