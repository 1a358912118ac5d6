//! The templates of `to_char` and `to_date`, such as `DD.MM.YYYY`, and dates read by them.

use std::rc::Rc;

use noetl_core::{Error, Result};

use crate::{
    calendar::{self, HOUR, MINUTE, MONTHS, SECOND, make_date, make_time},
    datetime,
};

const DATE_PATTERNS: [&str; 6] = ["YYYY", "YY", "MONTH", "MON", "MM", "DD"];
const OTHER_READABLE_PATTERNS: [&str; 13] =
    ["DAY", "DY", "HH24", "HH12", "HH", "MI", "SS", "MS", "US", "AM", "PM", "TZH", "TZM"];

pub const WEEKDAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// Each pattern with its width, before any shorter one that it starts with.
const PATTERNS: [(&str, usize); 44] = [
    ("HH24", 2),
    ("HH12", 2),
    ("HH", 2),
    ("MI", 2),
    ("SSSSS", 0),
    ("SSSS", 0),
    ("SS", 2),
    ("MS", 3),
    ("US", 6),
    ("FF1", 1),
    ("FF2", 2),
    ("FF3", 3),
    ("FF4", 4),
    ("FF5", 5),
    ("FF6", 6),
    ("AM", 0),
    ("PM", 0),
    ("YYYY", 4),
    ("YYY", 3),
    ("YY", 2),
    ("Y", 1),
    ("IYYY", 4),
    ("IY", 2),
    ("IW", 2),
    ("ID", 1),
    ("MONTH", 9),
    ("MON", 3),
    ("MM", 2),
    ("DAY", 9),
    ("DY", 3),
    ("DDD", 3),
    ("DD", 2),
    ("D", 1),
    ("WW", 2),
    ("W", 1),
    ("CC", 2),
    ("J", 0),
    ("Q", 1),
    ("TZH", 0),
    ("TZM", 2),
    ("TZ", 0),
    ("OF", 0),
    ("BC", 0),
    ("AD", 0),
];

pub enum Token<'a> {
    Literal(char),
    /// `written` is the template's own spelling, whose case a name follows.
    Pattern {
        name: &'static str,
        width: usize,
        written: &'a str,
        padded: bool,
        ordinal: Option<&'a str>,
    },
}

/// Takes a prefix off the text, whatever its case.
pub fn strip<'a>(text: &mut &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then(|| {
        *text = rest;
        head
    })
}

pub fn tokens(mut rest: &str) -> Result<Rc<[Token<'_>]>> {
    let (mut tokens, mut quoted, mut padded) = (Vec::new(), false, true);
    while let Some(c) = rest.chars().next() {
        if !quoted && strip(&mut rest, "FM").is_some() {
            padded = false;
            continue;
        }
        let mut patterns = PATTERNS.iter().filter(|_| !quoted);
        if let Some((pattern, written)) = patterns.find_map(|p| Some((p, strip(&mut rest, p.0)?))) {
            let ordinal = strip(&mut rest, "TH");
            tokens.push(Token::Pattern {
                name: pattern.0,
                width: pattern.1,
                written,
                padded,
                ordinal,
            });
        } else {
            quoted ^= c == '"';
            tokens.extend((c != '"').then_some(Token::Literal(c)));
            rest = &rest[c.len_utf8()..];
        }
        padded = true;
    }
    Ok(tokens.into())
}

fn data_error(sqlstate: &str, message: String) -> Error {
    Error::failed(message).with_sqlstate(sqlstate)
}

/// As `to_timestamp`, which lets the text end early, or go on after the template.
pub fn read(text: &str, tokens: &[Token]) -> Result<i64> {
    scan(text, tokens, false).map(|scanned| scanned.micros)
}

struct Scanned<'a> {
    micros: i64,
    has_clock: bool,
    has_zone: bool,
    rest: &'a str,
}

/// With `is_strict`, the whole date must be there, and `YYYY` takes four digits.
fn scan<'a>(text: &'a str, tokens: &[Token], is_strict: bool) -> Result<Scanned<'a>> {
    let (mut rest, mut date, mut clock) = (text, [1, 1, 1], [0; 3]);
    let (mut offset, mut offset_sign, mut afternoon) = (0, 1, None);
    let (mut has_clock, mut has_zone) = (false, false);
    for (index, token) in tokens.iter().enumerate() {
        let Token::Pattern { name, width, .. } = *token else {
            let letter = matches!(token, Token::Literal(c) if c.is_alphanumeric());
            rest = rest.strip_prefix(|c: char| letter || !c.is_alphanumeric()).unwrap_or(rest);
            continue;
        };
        rest = rest.trim_start();
        if rest.is_empty() && !(is_strict && DATE_PATTERNS.contains(&name)) {
            break;
        }
        (has_clock, has_zone) = (has_clock || name.starts_with("HH"), has_zone || name == "TZH");
        let invalid = || data_error("22007", format!("invalid value \"{text}\" for \"{name}\""));
        let mut choose = |words: &[&str]| {
            let length = |word: &str| if width == 3 { 3 } else { word.len() };
            words
                .iter()
                .position(|w| strip(&mut rest, &w[..length(w)]).is_some())
                .ok_or_else(invalid)
        };
        match name {
            "MONTH" | "MON" => date[1] = choose(&MONTHS)? as i32 + 1,
            "DAY" | "DY" => drop(choose(&WEEKDAYS)?),
            "AM" | "PM" => afternoon = Some(choose(&["AM", "PM"])? as i64),
            _ => {
                if name == "TZH" && choose(&["+", "-"])? == 1 {
                    offset_sign = -1;
                }
                let packed = matches!(tokens.get(index + 1), Some(Token::Pattern { .. }));
                let most = if packed || name == "TZH" { width.max(2) } else { 9 };
                let length = rest.bytes().take(most).take_while(u8::is_ascii_digit).count();
                let number: i32 = rest[..length].parse().map_err(|_| invalid())?;
                rest = &rest[length..];
                match name {
                    "YYYY" if is_strict && length != 4 => return Err(invalid()),
                    "YYYY" => date[0] = number,
                    "YY" if length > 2 => date[0] = number,
                    "YY" => date[0] = number + if number < 70 { 2000 } else { 1900 },
                    "MM" => date[1] = number,
                    "DD" => date[2] = number,
                    "HH24" => clock[0] = i64::from(number),
                    "HH12" | "HH" if (1..=12).contains(&number) => {
                        clock[0] = i64::from(number % 12)
                    }
                    "HH12" | "HH" => return Err(invalid()),
                    "MI" => clock[1] = i64::from(number),
                    "SS" => clock[2] += i64::from(number) * SECOND,
                    "TZH" => offset += i64::from(number) * HOUR,
                    "TZM" => offset += i64::from(number) * MINUTE,
                    _ if matches!(name, "MS" | "US") || name.starts_with("FF") => {
                        clock[2] += i64::from(number) * SECOND / 10_i64.pow(length as u32);
                    }
                    _ => {
                        return Err(data_error(
                            "0A000",
                            format!("\"{name}\" cannot be read, only written"),
                        ));
                    }
                }
            }
        }
    }
    let hour = afternoon.map_or(clock[0], |afternoon| clock[0] % 12 + 12 * afternoon);
    let time = make_time((hour as i32, clock[1] as i32, clock[2] as f64 / 1e6))?;
    let midnight = calendar::date_to_timestamp(make_date(date.into())?)?;
    let micros = calendar::checked_timestamp(midnight.checked_add(time - offset * offset_sign))?;
    Ok(Scanned { micros, has_clock, has_zone, rest })
}

/// The template of a file's dates. Unlike `to_date`, it leaves no part of a value out.
pub struct DateFormat<'a>(Rc<[Token<'a>]>);

impl<'a> DateFormat<'a> {
    pub fn new(template: &'a str) -> Result<Self> {
        let tokens = tokens(template)?;
        let name = |token: &Token| match token {
            Token::Pattern { name, .. } => Some(*name),
            Token::Literal(_) => None,
        };
        let names: Vec<_> = tokens.iter().filter_map(name).collect();
        let count = |starts: &[&str]| {
            names.iter().filter(|name| starts.iter().any(|start| name.starts_with(start))).count()
        };
        let is_readable = |name: &&str| {
            DATE_PATTERNS.contains(name)
                || OTHER_READABLE_PATTERNS.contains(name)
                || name.starts_with("FF")
        };
        match (names.iter().all(is_readable), count(&["YY"]), count(&["MM", "MON"])) {
            (true, 1, 1) => Ok(Self(tokens)),
            _ => Err(Error::invalid(format!("`{template}` is not a template of a date"))),
        }
    }

    /// Appends a value in ISO 8601's order, unless it does not match. A time that follows a
    /// template of only a date is kept as it is written.
    pub fn write_iso(&self, text: &str, out: &mut Vec<u8>) -> bool {
        let Ok(Scanned { micros, has_clock, has_zone, rest }) = scan(text, &self.0, true) else {
            return false;
        };
        let clock = rest.trim_start_matches([' ', ',', 'T']);
        match (has_clock, clock) {
            (true, "") => {
                datetime::write_timestamp(micros, b' ', if has_zone { b"+00" } else { b"" }, out);
            }
            (false, _) if clock.is_empty() || clock.contains(':') => {
                datetime::write_date(calendar::timestamp_to_date(micros), out);
                out.extend((!clock.is_empty()).then_some(b' '));
                out.extend_from_slice(clock.as_bytes());
            }
            _ => return false,
        }
        true
    }
}
