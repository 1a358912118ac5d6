//! Escapes the values in a rendered template. Each arrives as JSON between two NUL bytes.

use minijinja::{Error, ErrorKind, Output, Value as Jinja};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

const FENCE: char = '\0';
/// What serde_json reads back.
const MAX_VALUE_DEPTH: usize = 128;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IS_NULL: &str = "a value is null; give another with `or`, as in {{ row.name or 'none' }}";

/// Text that `urlencode` has been through, so that a URL does not encode it again.
#[derive(Debug)]
struct Encoded(String);

impl minijinja::value::Object for Encoded {
    fn repr(self: &std::sync::Arc<Self>) -> minijinja::value::ObjectRepr {
        minijinja::value::ObjectRepr::Plain
    }

    fn render(self: &std::sync::Arc<Self>, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Marks an `Encoded` value inside its fence.
const ENCODED: char = '%';

pub(super) fn fence(out: &mut Output<'_>, value: &Jinja) -> Result<(), Error> {
    let written = match value.downcast_object_ref::<Encoded>() {
        Some(encoded) => write!(out, "{FENCE}{ENCODED}{}{FENCE}", encoded.0),
        None if value.is_safe() && !value.to_string().contains(FENCE) => write!(out, "{value}"),
        None => write!(out, "{FENCE}{}{FENCE}", to_json(value)?),
    };
    written.map_err(Error::from)
}

pub(super) fn to_json(value: &Jinja) -> Result<Value, Error> {
    if value.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    check_depth(value, 0)?;
    serde_json::to_value(value).map_err(|e| Error::new(ErrorKind::BadSerialization, e.to_string()))
}

/// A template can build a value of any depth, even a namespace that holds itself.
fn check_depth(value: &Jinja, depth: usize) -> Result<(), Error> {
    if depth > MAX_VALUE_DEPTH {
        let why = format!("a value is nested deeper than the limit of {MAX_VALUE_DEPTH} levels");
        return Err(Error::new(ErrorKind::InvalidOperation, why));
    }
    let Some(object) = value.as_object() else { return Ok(()) };
    object.try_iter_pairs().into_iter().flatten().try_for_each(|(key, item)| {
        check_depth(&key, depth + 1).and_then(|()| check_depth(&item, depth + 1))
    })
}

fn to_text(value: &Jinja) -> Result<String, Error> {
    plain(&to_json(value)?).map_err(|why| Error::new(ErrorKind::InvalidOperation, why))
}

pub(super) fn verbatim(value: Jinja) -> Result<Jinja, Error> {
    to_text(&value).map(Jinja::from_safe_string)
}

pub(super) fn identifier(value: Jinja) -> Result<Jinja, Error> {
    Ok(Jinja::from_safe_string(format!("\"{}\"", to_text(&value)?.replace('"', "\"\""))))
}

pub(super) fn urlencode(value: Jinja) -> Result<Jinja, Error> {
    Ok(Jinja::from_object(Encoded(utf8_percent_encode(&to_text(&value)?, RESERVED).to_string())))
}

fn plain(value: &Value) -> Result<String, String> {
    match value {
        Value::Null => Err(IS_NULL.to_owned()),
        Value::String(text) => Ok(text.clone()),
        other => Ok(other.to_string()),
    }
}

/// Copies the text, and has `put` add each value, telling it whether the value is encoded already.
fn unfence(
    fenced: &str,
    mut put: impl FnMut(&mut String, &Value, bool) -> Result<(), String>,
) -> Result<String, String> {
    let mut out = String::with_capacity(fenced.len());
    for (index, part) in fenced.split(FENCE).enumerate() {
        match part.strip_prefix(ENCODED) {
            _ if index % 2 == 0 => out.push_str(part),
            Some(encoded) => put(&mut out, &encoded.into(), true)?,
            None => {
                let value = serde_json::from_str(part).map_err(|_| "it holds a NUL character")?;
                put(&mut out, &value, false)?;
            }
        }
    }
    Ok(out)
}

pub(super) fn text(fenced: &str) -> Result<String, String> {
    unfence(fenced, |out, value, _| plain(value).map(|text| out.push_str(&text)))
}

pub(super) fn url(fenced: &str) -> Result<String, String> {
    unfence(fenced, |out, value, encoded| {
        let text = plain(value)?;
        // Even when percent-encoded, these would name another resource.
        if matches!(text.as_str(), "." | "..") && out.ends_with('/') && !out.contains('?') {
            return Err(format!("`{text}` cannot be part of a URL's path"));
        }
        if encoded {
            out.push_str(&text);
        } else {
            out.extend(utf8_percent_encode(&text, RESERVED));
        }
        Ok(())
    })
}

pub(super) fn subject(fenced: &str) -> Result<String, String> {
    const SPECIAL: &AsciiSet = &CONTROLS.add(b' ').add(b'.').add(b'*').add(b'>').add(b'%');
    unfence(fenced, |out, value, _| {
        plain(value).map(|text| out.extend(utf8_percent_encode(&text, SPECIAL)))
    })
}

pub(super) fn glob(fenced: &str) -> Result<String, String> {
    unfence(fenced, |out, value, _| {
        for c in plain(value)?.chars() {
            match c {
                '*' | '?' | '[' | ']' => out.extend(['[', c, ']']),
                _ => out.push(c),
            }
        }
        Ok(())
    })
}

pub(super) fn sql(fenced: &str) -> Result<String, String> {
    sql_of(place_at_end, fenced)
}

pub(super) fn mysql(fenced: &str) -> Result<String, String> {
    sql_of(mysql_place_at_end, fenced)
}

fn sql_of(place_at_end: fn(&str) -> Place, fenced: &str) -> Result<String, String> {
    unfence(fenced, |out, value, _| {
        let place = place_at_end(out);
        let text = match place {
            Place::Code if value.as_array().is_some_and(Vec::is_empty) && ends_in_not_in(out) => {
                return Err(
                    "`NOT IN` needs a list that is not empty; put it inside `{% if … %}`".into()
                );
            }
            Place::Code => format!(" {} ", literal(value)),
            Place::Comment => String::new(),
            Place::Text => plain(value)?.replace('\'', "''"),
            Place::EscapedText => plain(value)?.replace('\\', "\\\\").replace('\'', "''"),
            Place::Name => plain(value)?.replace('"', "\"\""),
            Place::Backticks => plain(value)?.replace('`', "``"),
            // The body may be code or text, so only what is harmless in both may go in.
            Place::Dollars => Some(plain(value)?)
                .filter(|text| text.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)))
                .ok_or(
                    "inside dollar quotes, a value may hold only letters, digits, `_` and `.`",
                )?,
        };
        if text.contains('\0') {
            return Err("SQL cannot hold a NUL character".to_owned());
        }
        out.push_str(if place == Place::Code && out.ends_with([' ', '(']) {
            text.trim()
        } else if place == Place::Code {
            text.trim_end()
        } else {
            &text
        });
        Ok(())
    })
}

/// An empty list is NULL, which `NOT IN` would take to exclude every row.
fn ends_in_not_in(sql: &str) -> bool {
    let Some(before) = sql.trim_end().strip_suffix('(') else { return false };
    let mut words = before.split_whitespace().rev();
    ["in", "not"].iter().all(|word| words.next().is_some_and(|w| w.eq_ignore_ascii_case(word)))
}

fn literal(value: &Value) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', "''"));
    match value {
        Value::Null => "NULL".to_owned(),
        Value::Bool(value) => value.to_string().to_uppercase(),
        // After a minus sign, a second would start a comment.
        Value::Number(number) if number.to_string().starts_with('-') => format!("({number})"),
        Value::Number(number) => number.to_string(),
        Value::String(text) => quoted(text),
        Value::Array(items) if items.is_empty() => "NULL".to_owned(),
        Value::Array(items) => items.iter().map(literal).collect::<Vec<_>>().join(", "),
        Value::Object(_) => quoted(&value.to_string()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Code,
    Text,
    EscapedText,
    Name,
    Backticks,
    Dollars,
    Comment,
}

/// What kind of SQL the next character would be.
fn place_at_end(sql: &str) -> Place {
    let word = |c: char| c.is_alphanumeric() || c == '_';
    let mut rest = sql;
    while let Some(first) = rest.chars().next() {
        let after = &rest[first.len_utf8()..];
        let (place, end) = match first {
            '\'' => (Place::Text, after.split_once('\'').map(|(_, end)| end)),
            '"' => (Place::Name, after.split_once('"').map(|(_, end)| end)),
            'e' | 'E' if after.starts_with('\'') => (Place::EscapedText, skip_escaped(&after[1..])),
            '-' if after.starts_with('-') => {
                (Place::Comment, after.split_once(['\n', '\r']).map(|(_, end)| end))
            }
            '/' if after.starts_with('*') => (Place::Comment, skip_comment(&after[1..])),
            '$' if after.trim_start_matches(word).starts_with('$') => {
                let (tag, body) =
                    rest.split_at(rest.len() - after.trim_start_matches(word).len() + 1);
                (Place::Dollars, body.split_once(tag).map(|(_, end)| end))
            }
            _ if word(first) => {
                (Place::Code, Some(after.trim_start_matches(|c| word(c) || c == '$')))
            }
            _ => (Place::Code, Some(after)),
        };
        match end {
            Some(end) => rest = end,
            None => return place,
        }
    }
    Place::Code
}

/// The same for MySQL, with `ANSI_QUOTES` and `NO_BACKSLASH_ESCAPES`.
fn mysql_place_at_end(mut sql: &str) -> Place {
    while let Some(first) = sql.chars().next() {
        let after = &sql[first.len_utf8()..];
        let is_dashes =
            after.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| c <= ' '));
        let (place, end) = match first {
            '\'' => (Place::Text, after.split_once(first)),
            '"' => (Place::Name, after.split_once(first)),
            '`' => (Place::Backticks, after.split_once(first)),
            '-' if is_dashes => (Place::Comment, after.split_once('\n')),
            '#' => (Place::Comment, after.split_once('\n')),
            '/' if after.starts_with('*') => (Place::Comment, after[1..].split_once("*/")),
            _ => (Place::Code, Some(("", after))),
        };
        match end {
            Some((_, end)) => sql = end,
            None => return place,
        }
    }
    Place::Code
}

fn skip_escaped(text: &str) -> Option<&str> {
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'\'' if bytes.next_if(|next| next.1 == b'\'').is_none() => {
                return Some(&text[at + 1..]);
            }
            _ => {}
        }
    }
    None
}

fn skip_comment(mut text: &str) -> Option<&str> {
    let mut depth = 1;
    while depth > 0 {
        let close = text.find("*/")?;
        let open = text.find("/*").filter(|open| *open < close);
        depth += if open.is_some() { 1 } else { -1 };
        text = &text[open.unwrap_or(close) + 2..];
    }
    Some(text)
}
