//! `to_char`, `to_timestamp` and `to_date`: values written or read by a template.

use std::{borrow::Cow, fmt::Write};

use arrow::{array::AsArray, compute, datatypes::i256};
use bigdecimal::{RoundingMode, Signed};
use noetl_core::Result;
use noetl_types::{
    Locale,
    Type::{Bool, Date, Interval, Numeric, Text, Timestamp, TimestampTz},
    Zone,
    calendar::{self, DAY, HOUR, MINUTE, MONTHS, SECOND},
    date_template::{Token, WEEKDAYS, read, strip, tokens},
    interval, numeric,
};

use super::{
    data_error,
    fields::{iso_week, iso_weekday},
    time::cache_last,
};
use crate::registry::Registry;

/// The span within which every timestamp is written the same.
fn resolution(tokens: &[Token]) -> i64 {
    let finest = tokens.iter().map(|token| match token {
        Token::Pattern { name: "HH24" | "HH12" | "HH" | "MI" | "AM" | "PM", .. } => MINUTE,
        Token::Pattern { name, .. } if name.contains(['S', 'F']) => 1,
        _ => DAY,
    });
    finest.min().unwrap_or(DAY)
}

pub(super) fn register(registry: &mut Registry) {
    for (ty, is_zoned) in [(TimestampTz, true), (Timestamp, false)] {
        registry.fixed("to_char", &[ty, Text], Text, move |c| {
            let zone = is_zoned.then(|| Locale::current().zone);
            let mut template =
                cache_last(|text| tokens(text).map(|tokens| (resolution(&tokens), tokens)));
            // Rows are often close in time, so the last text may serve again.
            let (mut last, mut written) = (None, String::new());
            let mut any_infinite = false;
            let texts = c.write(|(utc, text): (i64, &str), out| {
                let at = zone.map_or(Ok(utc), |zone| zone.to_local(utc))?;
                let (resolution, tokens) = template(text)?;
                let key = Some((at.div_euclid(resolution), at - utc, text));
                if std::mem::replace(&mut last, key) != key {
                    written.clear();
                    any_infinite |= !calendar::is_finite(at);
                    if calendar::is_finite(at) {
                        let (days, time) = (at.div_euclid(DAY), at.rem_euclid(DAY));
                        let (year, month, day) = calendar::civil_from_days(days);
                        let shown_year = if year > 0 { year } else { 1 - year };
                        DateTimeFields {
                            days,
                            date: [year, month.into(), day.into()],
                            shown_year,
                            time,
                            zone: zone.map(|zone| (zone, utc)),
                        }
                        .write(&tokens, &mut written);
                    }
                }
                out.push_str(&written);
                Ok(())
            })?;
            if !any_infinite {
                return Ok(texts);
            }
            let infinite = c.returning(&Bool).map(|at: i64| Ok(!calendar::is_finite(at)))?;
            Ok(compute::nullif(&texts, infinite.as_boolean())?)
        });
    }
    registry.fixed("to_char", &[Interval, Text], Text, |c| {
        let mut tokens = cache_last(tokens);
        c.write(|(span, template), out| {
            let (months, days, time) = interval::parts(span);
            let date = [months / 12, months % 12, days];
            DateTimeFields { days, date, shown_year: date[0], time, zone: None }
                .write(&tokens(template)?, out);
            Ok(())
        })
    });
    registry.generic(
        "to_char",
        |arguments| match arguments {
            [number, template] if number.ty()?.is_number() && template.or_text() == Text => {
                Some((vec![Numeric, Text], Text))
            }
            _ => None,
        },
        |c| c.write(write_number),
    );
    registry.fixed("to_timestamp", &[Text, Text], TimestampTz, |c| {
        let mut tokens = cache_last(tokens);
        let zone = Locale::current().zone;
        c.map(|(text, template)| {
            let tokens = tokens(template)?;
            let at = read(text, &tokens)?;
            let has_offset =
                tokens.iter().any(|token| matches!(token, Token::Pattern { name: "TZH", .. }));
            if has_offset { Ok(at) } else { zone.to_utc(at) }
        })
    });
    registry.fixed("to_date", &[Text, Text], Date, |c| {
        let mut tokens = cache_last(tokens);
        c.map(|(text, template)| Ok(calendar::timestamp_to_date(read(text, &tokens(template)?)?)))
    });
}

struct DateTimeFields {
    days: i64,
    date: [i64; 3],
    /// A year BC counts back from 1.
    shown_year: i64,
    time: i64,
    /// For a `timestamptz`: its zone, and the moment in UTC.
    zone: Option<(Zone, i64)>,
}

impl DateTimeFields {
    fn word(&self, name: &str) -> Option<Cow<'static, str>> {
        let offset =
            |minutes| self.zone.map_or("+00".into(), |(zone, at)| zone.offset_text_at(at, minutes));
        let month = MONTHS[(self.date[1] - 1).rem_euclid(12) as usize];
        let weekday = WEEKDAYS[iso_weekday(self.days) as usize - 1];
        Some(
            match name {
                "MONTH" => month,
                "MON" => &month[..3],
                "DAY" => weekday,
                "DY" => &weekday[..3],
                "AM" | "PM" => ["AM", "PM"][usize::from(self.time % DAY >= 12 * HOUR)],
                "BC" | "AD" => ["BC", "AD"][usize::from(self.date[0] > 0)],
                "TZ" => {
                    return Some(
                        self.zone.map_or("".into(), |(zone, at)| zone.abbreviation_at(at).into()),
                    );
                }
                "TZH" => return Some(offset(true)[..3].to_owned().into()),
                "OF" => return Some(offset(false).into()),
                _ => return None,
            }
            .into(),
        )
    }

    fn number(&self, name: &str, width: usize) -> i64 {
        let [year, month, day] = self.date;
        let day_of_year = || self.days - calendar::days_from_civil(year, 1, 1);
        match name {
            "HH24" => self.time / HOUR,
            "HH12" | "HH" => (self.time / HOUR + 11) % 12 + 1,
            "MI" => self.time / MINUTE % 60,
            "SS" => self.time / SECOND % 60,
            "SSSS" | "SSSSS" => self.time / SECOND,
            "YYYY" => self.shown_year,
            "YYY" | "YY" | "Y" => self.shown_year % 10_i64.pow(width as u32),
            "IYYY" | "IY" => iso_week(self.days).0 % 10_i64.pow(width as u32),
            "IW" => iso_week(self.days).1,
            "ID" => iso_weekday(self.days),
            "MM" => month,
            "DDD" => day_of_year() + 1,
            "DD" => day,
            "D" => iso_weekday(self.days) % 7 + 1,
            "WW" => day_of_year() / 7 + 1,
            "W" => (day - 1) / 7 + 1,
            "CC" => (year + 99) / 100,
            "J" => self.days + 2_440_588,
            "Q" => (month + 2) / 3,
            "TZM" => self.zone.map_or(0, |(zone, at)| zone.offset_at(at).abs() / MINUTE % 60),
            _ => self.time % SECOND / 10_i64.pow(6 - width as u32),
        }
    }

    fn write(&self, tokens: &[Token], out: &mut String) {
        for token in tokens {
            let (name, width, written, ordinal) = match *token {
                Token::Literal(c) => {
                    out.push(c);
                    continue;
                }
                Token::Pattern { name, width, written, padded, ordinal } => {
                    (name, (width, if padded { width } else { 0 }), written, ordinal)
                }
            };
            let (start, padding) = (out.len(), width.1);
            let written = if let Some(word) = self.word(name) {
                let _ = write!(out, "{word:padding$}");
                written
            } else {
                let number = self.number(name, width.0);
                // The sign of an interval's time comes on top of its digits.
                let padding =
                    padding + usize::from(number < 0 && name != "DD" && !name.contains('Y'));
                let _ = write!(out, "{number:0padding$}");
                let suffix = match (number % 100, number % 10) {
                    (11..=13, _) | (_, ..=0 | 4..) => "th",
                    (_, last) => ["st", "nd", "rd"][last as usize - 1],
                };
                out.push_str(ordinal.map_or("", |_| suffix));
                ordinal.unwrap_or_default()
            };
            if written.starts_with(char::is_lowercase) {
                out[start..].make_ascii_lowercase();
            } else if !written.contains(char::is_lowercase) {
                out[start..].make_ascii_uppercase();
            }
        }
    }
}

/// Digits (`9`, `0`), separators (`.`, `D`, `,`, `G`), a leading `FM`, `S` or `L`, and plain text around them.
fn write_number((value, mut template): (i256, &str), out: &mut String) -> Result<()> {
    let padded = strip(&mut template, "FM").is_none();
    let signed = strip(&mut template, "S").is_some();
    // The C locale's currency symbol is a space.
    if strip(&mut template, "L").is_some() {
        out.push(' ');
    }
    let is_digit = |c: char| "90".contains(c);
    let start = template.find(|c| is_digit(c) || ".D".contains(c)).unwrap_or(template.len());
    let end = template.rfind(is_digit).map_or(start, |last| last + 1);
    let (before, body, after) = (&template[..start], &template[start..end], &template[end..]);
    if [before, after].iter().any(|text| text.contains(char::is_alphabetic))
        || body.contains(|c| !"90.D,G".contains(c))
    {
        return Err(data_error("0A000", "to_char of a number takes 9, 0, separators, S, L and FM"));
    }
    let (whole_slots, fraction_slots) = body.split_once(['.', 'D']).unwrap_or((body, ""));
    let places = fraction_slots.matches(is_digit).count();
    let rounded =
        numeric::to_big(value, &Numeric).with_scale_round(places as i64, RoundingMode::HalfUp);
    let digits = rounded.abs().to_plain_string();
    let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
    let whole = if places > 0 { whole.trim_start_matches('0') } else { whole };

    let first_zero = whole_slots.find('0').unwrap_or(whole_slots.len());
    let (mut shown, mut left) = (Vec::new(), whole.chars().rev().peekable());
    for (at, slot) in whole_slots.char_indices().rev() {
        if left.peek().is_none() && at < first_zero {
            break;
        }
        shown.push(if is_digit(slot) { left.next().unwrap_or('0') } else { ',' });
    }
    let overflows = left.next().is_some();
    let sign = match (rounded.is_negative(), signed) {
        (true, _) => "-",
        (_, true) => "+",
        _ => &" "[..usize::from(padded)],
    };
    out.push_str(before);
    out.extend(std::iter::repeat_n(' ', if padded { whole_slots.len() - shown.len() } else { 0 }));
    out.push_str(sign);
    let hide = |c: char| if overflows && c.is_ascii_digit() { '#' } else { c };
    out.extend(shown.into_iter().rev().map(hide));
    if whole_slots.len() < body.len() {
        let forced =
            if padded { places } else { fraction_slots.rfind('0').map_or(0, |last| last + 1) };
        let kept = fraction.trim_end_matches('0').len().max(forced).min(fraction.len());
        out.push('.');
        out.extend(fraction[..kept].chars().map(hide));
    }
    out.push_str(after);
    Ok(())
}
