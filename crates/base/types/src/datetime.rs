//! Dates, times and timestamps as text.

use noetl_core::{Error, Result};

use crate::{
    DateOrder, Locale, Type, Zone,
    calendar::{self, DAY, HOUR, MINUTE, MONTHS, SECOND},
    errors,
};

enum ParseError {
    Syntax,
    Range,
    Other(Error),
}

impl ParseError {
    #[cold]
    fn into_error(self, ty: &Type, text: &str) -> Error {
        match self {
            Self::Syntax => errors::syntax(ty, text),
            Self::Range => errors::field_range(text),
            Self::Other(error) => error,
        }
    }
}

struct Scanner<'a> {
    rest: &'a [u8],
}

impl<'a> Scanner<'a> {
    #[inline]
    fn eat(&mut self, wanted: impl Fn(u8) -> bool) -> bool {
        let found = self.rest.first().is_some_and(|byte| wanted(*byte));
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    #[inline]
    fn take(&mut self, wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self.rest.iter().position(|byte| !wanted(*byte)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    /// Reads a number, and returns it with its count of digits.
    #[inline]
    fn number(&mut self) -> Result<(u32, usize), ParseError> {
        let digits = self.take(|byte| byte.is_ascii_digit());
        if !(1..=9).contains(&digits.len()) {
            return Err(ParseError::Syntax);
        }
        Ok((digits.iter().fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')), digits.len()))
    }

    fn month_name(&mut self) -> Option<u32> {
        let length = self.rest.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let word = &self.rest[..length];
        let index = MONTHS.iter().position(|name| {
            [&name[..3], name].iter().any(|name| name.as_bytes().eq_ignore_ascii_case(word))
        })?;
        self.rest = &self.rest[length..];
        Some(index as u32 + 1)
    }

    /// Year, month and day, from `2024-03-01`, `20240301`, `3/1/2024`, `Mar 1, 2024` and the like.
    #[inline]
    fn date(&mut self) -> Result<(i64, u32, u32), ParseError> {
        if let [a, b, c, d, b'-', e, f, b'-', g, h, rest @ ..] = self.rest
            && let digits = [a, b, c, d, e, f, g, h].map(|byte| u32::from(byte.wrapping_sub(b'0')))
            && digits.iter().all(|digit| *digit < 10)
        {
            self.rest = rest;
            let [a, b, c, d, e, f, g, h] = digits;
            return Ok((i64::from(a * 1000 + b * 100 + c * 10 + d), e * 10 + f, g * 10 + h));
        }
        self.loose_date()
    }

    fn loose_date(&mut self) -> Result<(i64, u32, u32), ParseError> {
        let (mut numbers, mut month) = (Vec::with_capacity(3), None);
        for part in 0..3 {
            if part > 0 && self.take(|byte| b"-/., ".contains(&byte)).is_empty() {
                return Err(ParseError::Syntax);
            }
            match self.month_name() {
                Some(name) if month.is_none() => month = Some(name),
                Some(_) => return Err(ParseError::Syntax),
                None => numbers.push(self.number()?),
            }
            if let ([(packed, 8)], 0) = (numbers.as_slice(), part) {
                return Ok((i64::from(packed / 10_000), packed / 100 % 100, packed % 100));
            }
        }
        let ((year, width), month, day) = match (numbers.as_slice(), month) {
            (&[year @ (_, 3..), day], Some(month)) | (&[day, year], Some(month)) => {
                (year, month, day.0)
            }
            (&[year @ (_, 3..), month, day], _) => (year, month.0, day.0),
            (&[first, second, third], _) => match Locale::current().date_order {
                DateOrder::Mdy => (third, first.0, second.0),
                DateOrder::Dmy => (third, second.0, first.0),
                DateOrder::Ymd => (first, second.0, third.0),
            },
            _ => return Err(ParseError::Syntax),
        };
        let century = match (width, year) {
            (3.., _) => 0,
            (_, ..70) => 2000,
            _ => 1900,
        };
        Ok((i64::from(year + century), month, day))
    }

    /// Microseconds since midnight.
    #[inline]
    fn time_of_day(&mut self) -> Result<i64, ParseError> {
        let (hour, minute, second) = match self.number()? {
            (packed, 6) => (packed / 10_000, packed / 100 % 100, packed % 100),
            (hour, _) if self.eat(|byte| byte == b':') => {
                let minute = self.number()?.0;
                match self.eat(|byte| byte == b':') {
                    true => (hour, minute, self.number()?.0),
                    // Two parts with a fraction, as in `12:34.5`, are minutes and seconds.
                    false if self.rest.starts_with(b".") => (0, hour, minute),
                    false => (hour, minute, 0),
                }
            }
            _ => return Err(ParseError::Syntax),
        };
        let micros = match self.eat(|byte| byte == b'.') {
            true => fraction_micros(self.take(|byte| byte.is_ascii_digit())),
            false => 0,
        };
        let time = i64::from(hour) * HOUR + i64::from(minute) * MINUTE + i64::from(second) * SECOND;
        if minute > 59 || second > 60 || time + micros > DAY {
            return Err(ParseError::Range);
        }
        Ok(time + micros)
    }

    #[inline]
    fn offset(&mut self) -> Result<i64, ParseError> {
        let (hours, minutes) = match self.number()? {
            (packed, 3 | 4) => (packed / 100, packed % 100),
            (hours, _) if self.eat(|byte| byte == b':') => (hours, self.number()?.0),
            (hours, _) => (hours, 0),
        };
        let seconds = if self.eat(|byte| byte == b':') { self.number()?.0 } else { 0 };
        if hours > 15 || minutes > 59 || seconds > 59 {
            return Err(ParseError::Range);
        }
        Ok(i64::from(hours * 3600 + minutes * 60 + seconds) * SECOND)
    }

    /// Reads what may follow a time: AM or PM, a zone and an era. Returns the zone, and whether it
    /// is BC.
    #[inline]
    fn suffixes(&mut self, time: &mut i64) -> Result<(Zone, bool), ParseError> {
        let (mut zone, mut before_christ) = (None, false);
        loop {
            self.take(|byte| byte == b' ');
            let found = match self.rest {
                [] => return Ok((zone.unwrap_or_else(|| Locale::current().zone), before_christ)),
                b"Z" if zone.is_none() => return Ok((Zone::Fixed(0), before_christ)),
                [sign @ (b'+' | b'-'), rest @ ..] => {
                    self.rest = rest;
                    Zone::Fixed(self.offset()? * if *sign == b'-' { -1 } else { 1 })
                }
                _ => {
                    let word = self.take(|byte| byte != b' ');
                    let is = |name: &str| word.eq_ignore_ascii_case(name.as_bytes());
                    if is("am") || is("pm") {
                        if *time >= 13 * HOUR {
                            return Err(ParseError::Range);
                        }
                        *time = *time % (12 * HOUR) + if is("pm") { 12 * HOUR } else { 0 };
                        continue;
                    }
                    if is("bc") || is("ad") {
                        before_christ = is("bc");
                        continue;
                    }
                    Zone::named(&String::from_utf8_lossy(word)).map_err(|error| {
                        if word.contains(&b'/') {
                            ParseError::Other(error)
                        } else {
                            ParseError::Syntax
                        }
                    })?
                }
            };
            if zone.replace(found).is_some() {
                return Err(ParseError::Syntax);
            }
        }
    }

    /// Reads a timestamp, as days since 1970, microseconds since midnight and a zone.
    #[inline]
    fn date_time(&mut self) -> Result<(i32, i64, Zone), ParseError> {
        let (year, month, day) = self.date()?;
        let marked = self.eat(|byte| byte == b'T' || byte == b't');
        let spaced = !self.take(|byte| byte == b' ').is_empty();
        let has_time = marked || spaced && self.rest.first().is_some_and(u8::is_ascii_digit);
        let mut time = if has_time { self.time_of_day()? } else { 0 };
        let (zone, before_christ) = self.suffixes(&mut time)?;
        let day = calendar::valid_day(if before_christ { 1 - year } else { year }, month, day);
        Ok((day.filter(|_| year != 0).ok_or(ParseError::Range)?, time, zone))
    }
}

/// The digits after a decimal point as microseconds, with halves going to the even one.
#[inline]
pub(crate) fn fraction_micros(digits: &[u8]) -> i64 {
    let digit = |place: usize| digits.get(place).map_or(0, |digit| i64::from(digit - b'0'));
    let micros = (0..6).fold(0, |sum, place| sum * 10 + digit(place));
    let above_half = || digits[7..].iter().any(|digit| *digit != b'0');
    micros + i64::from(digit(6) > 5 || digit(6) == 5 && (micros % 2 == 1 || above_half()))
}

#[cold]
fn special_value(text: &str) -> Option<i64> {
    match text.trim_ascii().to_ascii_lowercase().as_str() {
        "infinity" | "+infinity" => Some(i64::MAX),
        "-infinity" => Some(i64::MIN),
        "epoch" => Some(0),
        _ => None,
    }
}

#[inline]
fn scanner(text: &str) -> Scanner<'_> {
    Scanner { rest: text.trim_ascii().as_bytes() }
}

#[inline]
pub(crate) fn parse_date(text: &str) -> Result<i32> {
    scanner(text).date_time().map(|date_time| date_time.0).or_else(|error| {
        special_value(text)
            .map(calendar::timestamp_to_date)
            .ok_or_else(|| error.into_error(&Type::Date, text))
    })
}

/// A `timestamp` ignores the zone that it is written with, and a `timestamptz` applies it.
#[inline]
pub(crate) fn parse_timestamp(text: &str, ty: &Type) -> Result<i64> {
    match scanner(text).date_time() {
        Ok((day, time, zone)) => {
            let local =
                calendar::checked_timestamp(calendar::date_to_timestamp(day)?.checked_add(time))?;
            if matches!(ty, Type::TimestampTz) { zone.to_utc(local) } else { Ok(local) }
        }
        Err(error) => special_value(text).ok_or_else(|| error.into_error(ty, text)),
    }
}

pub(crate) fn parse_time(text: &str) -> Result<i64> {
    let mut scanner = scanner(text);
    let mut alone = || {
        let mut time = scanner.time_of_day()?;
        scanner.suffixes(&mut time).map(|_| time)
    };
    alone().or_else(|error: ParseError| {
        let dated = self::scanner(text).date_time().ok().filter(|_| text.contains(':'));
        dated.map(|date_time| date_time.1).ok_or_else(|| error.into_error(&Type::Time, text))
    })
}

#[inline]
fn two_digits(value: i64) -> [u8; 2] {
    [b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]
}

/// Returns whether the year is BC, which the caller marks at the very end.
fn write_day(days: i64, out: &mut Vec<u8>) -> bool {
    let (year, month, day) = calendar::civil_from_days(days);
    let shown = if year > 0 { year } else { 1 - year };
    if shown > 9999 {
        out.extend_from_slice(itoa::Buffer::new().format(shown / 10_000).as_bytes());
    }
    let [[a, b], [c, d], [e, f], [g, h]] =
        [shown / 100 % 100, shown % 100, month.into(), day.into()].map(two_digits);
    out.extend_from_slice(&[a, b, c, d, b'-', e, f, b'-', g, h]);
    year <= 0
}

pub(crate) fn write_date(date: i32, out: &mut Vec<u8>) {
    match date {
        i32::MAX => out.extend_from_slice(b"infinity"),
        i32::MIN => out.extend_from_slice(b"-infinity"),
        _ => {
            if write_day(date.into(), out) {
                out.extend_from_slice(b" BC");
            }
        }
    }
}

/// `micros` is not negative, and may be more than a day.
pub(crate) fn write_time(micros: i64, out: &mut Vec<u8>) {
    if micros >= 100 * HOUR {
        out.extend_from_slice(itoa::Buffer::new().format(micros / HOUR / 100).as_bytes());
    }
    let [[a, b], [c, d], [e, f]] =
        [micros / HOUR % 100, micros / MINUTE % 60, micros / SECOND % 60].map(two_digits);
    out.extend_from_slice(&[a, b, b':', c, d, b':', e, f]);
    let fraction = micros % SECOND;
    if fraction != 0 {
        out.push(b'.');
        out.extend(
            [fraction / 10_000, fraction / 100 % 100, fraction % 100]
                .map(two_digits)
                .as_flattened(),
        );
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

pub(crate) fn write_timestamp(micros: i64, separator: u8, zone: &[u8], out: &mut Vec<u8>) {
    if !calendar::is_finite(micros) {
        return write_date(calendar::timestamp_to_date(micros), out);
    }
    let before_christ = write_day(micros.div_euclid(DAY), out);
    out.push(separator);
    write_time(micros.rem_euclid(DAY), out);
    out.extend_from_slice(zone);
    if before_christ {
        out.extend_from_slice(b" BC");
    }
}

/// A `timestamptz` on the clock of a zone, with the offset. JSON has a `T`, and always the minutes.
pub(crate) fn write_zoned(micros: i64, zone: Zone, is_json: bool, out: &mut Vec<u8>) {
    let (separator, utc) = if is_json { (b'T', "+00:00") } else { (b' ', "+00") };
    match zone.to_local(micros) {
        Ok(local) if zone != Zone::UTC => {
            write_timestamp(local, separator, zone.offset_text_at(micros, is_json).as_bytes(), out);
        }
        _ => write_timestamp(micros, separator, utc.as_bytes(), out),
    }
}
