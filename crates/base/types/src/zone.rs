//! Time zones, by the names that PostgreSQL knows them by.

use std::fmt;

use chrono::{DateTime, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use noetl_core::{Error, Result};

use crate::{
    Type,
    calendar::{HOUR, MINUTE, SECOND, checked_timestamp, is_finite},
    errors,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zone {
    /// Microseconds east of UTC.
    Fixed(i64),
    Named(Tz),
}

/// Each stands for one offset, in hours, all the year round.
const ABBREVIATIONS: [(&str, i64); 21] = [
    ("z", 0),
    ("utc", 0),
    ("gmt", 0),
    ("zulu", 0),
    ("est", -5),
    ("edt", -4),
    ("cst", -6),
    ("cdt", -5),
    ("mst", -7),
    ("mdt", -6),
    ("pst", -8),
    ("pdt", -7),
    ("wet", 0),
    ("bst", 1),
    ("cet", 1),
    ("met", 1),
    ("cest", 2),
    ("eet", 2),
    ("eest", 3),
    ("msk", 3),
    ("jst", 9),
];

impl Zone {
    pub const UTC: Self = Self::Fixed(0);

    /// A common abbreviation, a name such as `Europe/Paris`, or an offset such as `UTC+3`.
    pub fn named(name: &str) -> Result<Self> {
        match ABBREVIATIONS.iter().find(|known| known.0.eq_ignore_ascii_case(name)) {
            Some((_, hours)) => Ok(Self::Fixed(hours * HOUR)),
            None => Self::of_region(name).or_else(|| Self::of_posix(name)).ok_or_else(|| {
                Error::failed(format!("time zone \"{}\" not recognized", errors::excerpt(name)))
                    .with_sqlstate("22023")
            }),
        }
    }

    /// As `SET TIME ZONE` reads it: a number is hours east, and a region beats an abbreviation.
    pub fn of_setting(name: &str) -> Result<Self> {
        match name.parse::<f64>() {
            Ok(hours) if hours.abs() < 24.0 => {
                Ok(Self::Fixed((hours * 60.0).round() as i64 * MINUTE))
            }
            _ => Self::of_region(name).map_or_else(|| Self::named(name), Ok),
        }
    }

    fn of_region(name: &str) -> Option<Self> {
        let in_any_case =
            || TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name));
        Some(match name.parse().ok().or_else(in_any_case)? {
            Tz::UTC | Tz::Etc__UTC | Tz::GMT | Tz::Etc__GMT | Tz::Universal | Tz::Zulu => Self::UTC,
            zone => Self::Named(zone),
        })
    }

    /// POSIX counts hours west, so `UTC+3` is three hours behind UTC.
    fn of_posix(name: &str) -> Option<Self> {
        let unlabelled = name.strip_prefix('<').and_then(|rest| Some(rest.split_once('>')?.1));
        let offset =
            unlabelled.unwrap_or(name.trim_start_matches(|c: char| c.is_ascii_alphabetic()));
        let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
        let (hours, minutes) =
            (hours.parse::<i8>().ok()?.unsigned_abs(), minutes.parse::<u8>().ok()?);
        let length = i64::from(hours) * HOUR + i64::from(minutes) * MINUTE;
        (hours < 24 && minutes < 60).then_some(Self::Fixed(if offset.starts_with('-') {
            length
        } else {
            -length
        }))
    }

    /// Microseconds east of UTC at a moment. Beyond the years of the zone database it is 0.
    #[inline]
    pub fn offset_at(self, utc: i64) -> i64 {
        match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => {
                naive(utc).map_or(0, |at| micros(zone.offset_from_utc_datetime(&at)))
            }
        }
    }

    /// Such as `CEST`, or an offset where there is none.
    pub fn abbreviation_at(self, utc: i64) -> String {
        match (self, naive(utc)) {
            (Self::UTC, _) => "UTC".to_owned(),
            (Self::Named(zone), Ok(at)) => zone.offset_from_utc_datetime(&at).to_string(),
            _ => offset_text(self.offset_at(utc), false),
        }
    }

    #[inline]
    pub fn to_local(self, utc: i64) -> Result<i64> {
        if !is_finite(utc) {
            return Ok(utc);
        }
        checked_timestamp(utc.checked_add(self.offset_at(utc)))
    }

    /// Where clocks change, a local time that occurs twice is taken as the later, and one that is
    /// skipped uses the offset from before the change.
    #[inline]
    pub fn to_utc(self, local: i64) -> Result<i64> {
        if !is_finite(local) {
            return Ok(local);
        }
        let offset = match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => {
                let local = naive(local)?;
                let day_before = local.checked_sub_signed(TimeDelta::days(1)).unwrap_or(local);
                let before = || zone.offset_from_utc_datetime(&day_before);
                micros(zone.offset_from_local_datetime(&local).latest().unwrap_or_else(before))
            }
        };
        checked_timestamp(local.checked_sub(offset))
    }

    /// Such as `+09` or `-03:30`.
    pub fn offset_text_at(self, utc: i64, with_minutes: bool) -> String {
        offset_text(self.offset_at(utc), with_minutes)
    }
}

/// As PostgreSQL shows the setting, which [`Zone::of_setting`] reads back.
impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UTC => f.write_str("UTC"),
            Self::Fixed(east) => {
                write!(f, "<{}>{}", offset_text(east, false), offset_text(-east, false))
            }
            Self::Named(zone) => f.write_str(zone.name()),
        }
    }
}

fn offset_text(offset: i64, with_minutes: bool) -> String {
    let (sign, seconds) = (if offset < 0 { '-' } else { '+' }, offset.abs() / SECOND);
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (hours, 0, 0) if !with_minutes => format!("{sign}{hours:02}"),
        (hours, minutes, 0) => format!("{sign}{hours:02}:{minutes:02}"),
        (hours, minutes, seconds) => format!("{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

fn micros(offset: impl Offset) -> i64 {
    i64::from(offset.fix().local_minus_utc()) * SECOND
}

fn naive(micros: i64) -> Result<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros)
        .map(|time| time.naive_utc())
        .ok_or_else(|| errors::out_of_range(&Type::Timestamp))
}
