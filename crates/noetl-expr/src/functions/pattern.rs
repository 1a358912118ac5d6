//! `LIKE`, `SIMILAR TO` and regular expressions, which are compiled once for each thread.

use std::{borrow::Cow, cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

use arrow::compute::kernels::comparison::{ilike, like};
use noetl_core::Result;
use noetl_types::Type::{Bool, Int4, Text};
use regex::{Regex, RegexBuilder};

use super::{
    compare::{Comparison, quantified},
    fault,
};
use crate::{
    call::{Elements, check_text_size},
    registry::Registry,
};

const CACHED_PATTERNS: usize = 64;
const COMPILED_BYTES: usize = 4 << 20;

thread_local! {
    static COMPILED: RefCell<HashMap<(String, String), Rc<Regex>>> = RefCell::default();
}

/// The pattern of the row before, which is nearly always that of the next.
#[derive(Default)]
struct Patterns<'a> {
    last: Option<((&'a str, &'a str), Rc<Regex>)>,
}

impl<'a> Patterns<'a> {
    fn get(&mut self, pattern: &'a str, flags: &'a str) -> Result<&Regex> {
        let last = match self.last.take() {
            Some(last) if last.0 == (pattern, flags) => last,
            _ => ((pattern, flags), cached(pattern, flags)?),
        };
        Ok(&self.last.insert(last).1)
    }
}

fn cached(pattern: &str, flags: &str) -> Result<Rc<Regex>> {
    COMPILED.with_borrow_mut(|compiled| {
        let key = (pattern.to_owned(), flags.to_owned());
        if let Some(regex) = compiled.get(&key) {
            return Ok(regex.clone());
        }
        if compiled.len() == CACHED_PATTERNS {
            compiled.clear();
        }
        Ok(compiled.entry(key).or_insert(Rc::new(compile(pattern, flags)?)).clone())
    })
}

fn compile(pattern: &str, flags: &str) -> Result<Regex> {
    let mut builder = RegexBuilder::new(&translate(pattern));
    builder.size_limit(COMPILED_BYTES).dot_matches_new_line(true);
    for flag in flags.chars() {
        match flag {
            'i' | 'c' => builder.case_insensitive(flag == 'i'),
            'n' | 'm' | 's' => builder.multi_line(flag != 's').dot_matches_new_line(flag == 's'),
            'x' => builder.ignore_whitespace(true),
            'g' => continue,
            _ => {
                return Err(fault(
                    "22023",
                    format!("invalid regular expression option: \"{flag}\""),
                ));
            }
        };
    }
    builder.build().map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        fault("2201B", format!("invalid regular expression: {cause}"))
    })
}

/// Respells the escapes that PostgreSQL and the `regex` crate do not share.
fn translate(pattern: &str) -> String {
    let (mut out, mut chars) = (String::new(), pattern.chars());
    while let Some(c) = chars.next() {
        match (c, if c == '\\' { chars.next() } else { None }) {
            (_, Some('y')) => out.push_str(r"\b"),
            (_, Some('Y')) => out.push_str(r"\B"),
            (_, Some('m')) => out.push_str(r"\<"),
            (_, Some('M')) => out.push_str(r"\>"),
            (_, Some('Z')) => out.push_str(r"\z"),
            (_, Some('b')) => out.push('\x08'),
            (_, Some(plain @ ('<' | '>'))) => out.push(plain),
            (_, escaped) => out.extend([c].into_iter().chain(escaped)),
        }
    }
    out
}

pub(super) fn register(registry: &mut Registry) {
    for (name, kernel) in [("like", like as Comparison), ("ilike", ilike)] {
        registry.fixed(name, &[Text, Text], Bool, move |c| {
            Ok(Arc::new(kernel(&c.args[0], &c.args[1])?))
        });
        for (quantifier, decisive) in [("any", true), ("all", false)] {
            registry.fixed(
                &format!("{name} {quantifier}"),
                &[Text, Text.array()],
                Bool,
                move |c| quantified(c, decisive, &|text, pattern| Ok(kernel(text, pattern)?)),
            );
        }
    }
    registry.fixed("like_escape", &[Text, Text], Text, |c| c.write(like_escape));
    registry.fixed("similar_to_escape", &[Text, Text], Text, |c| c.write(similar_escape));

    for (names, flags) in [("~,regexp_like", ""), ("~*", "i")] {
        registry.fixed(names, &[Text, Text], Bool, move |c| {
            let mut patterns = Patterns::default();
            c.map(|(text, pattern)| Ok(patterns.get(pattern, flags)?.is_match(text)))
        });
    }
    registry.fixed("regexp_like", &[Text, Text, Text], Bool, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern, flags)| Ok(patterns.get(pattern, flags)?.is_match(text)))
    });
    registry.fixed("regexp_count", &[Text, Text], Int4, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(patterns.get(pattern, "")?.find_iter(text).count() as i32))
    });
    registry.fixed("substring", &[Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| {
            Ok(groups(patterns.get(pattern, "")?, text).and_then(|found| found[0]))
        })
    });
    registry.fixed("regexp_substr", &[Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| {
            Ok(patterns.get(pattern, "")?.find(text).map(|found| found.as_str()))
        })
    });
    registry.fixed("regexp_match", &[Text, Text], Text.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(groups(patterns.get(pattern, "")?, text).map(Elements)))
    });
    registry.fixed("regexp_match", &[Text, Text, Text], Text.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(
            |(text, pattern, flags)| Ok(groups(patterns.get(pattern, flags)?, text).map(Elements)),
        )
    });
    registry.fixed("regexp_split_to_array", &[Text, Text], Text.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(Elements(split(patterns.get(pattern, "")?, text))))
    });
    registry.fixed("regexp_replace", &[Text, Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.write(|(text, pattern, new), out| {
            replace(patterns.get(pattern, "")?, text, new, false, out)
        })
    });
    registry.fixed("regexp_replace", &[Text, Text, Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.write(|(text, pattern, new, flags): (_, _, _, &str), out| {
            replace(patterns.get(pattern, flags)?, text, new, flags.contains('g'), out)
        })
    });
}

/// The groups of the first match, or the whole of it if the pattern has none.
fn groups<'a>(regex: &Regex, text: &'a str) -> Option<Vec<Option<&'a str>>> {
    let found = regex.captures(text)?;
    let groups = found.iter().skip(usize::from(found.len() > 1));
    Some(groups.map(|group| group.map(|group| group.as_str())).collect())
}

/// An empty match splits only between two characters that no other match touches.
fn split<'a>(regex: &Regex, text: &'a str) -> Vec<&'a str> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for found in regex.find_iter(text) {
        if found.start() < text.len() && found.end() > start {
            parts.push(&text[start..found.start()]);
            start = found.end();
        }
    }
    parts.push(&text[start..]);
    parts
}

fn replace(regex: &Regex, text: &str, new: &str, all: bool, out: &mut String) -> Result<()> {
    let mut start = 0;
    for found in regex.captures_iter(text).take(if all { usize::MAX } else { 1 }) {
        let group = |index| found.get(index).map_or("", |group| group.as_str());
        let whole = found.get(0).map_or(0..0, |whole| whole.range());
        out.push_str(&text[start..whole.start]);
        let mut chars = new.chars();
        while let Some(c) = chars.next() {
            match (c, if c == '\\' { chars.next() } else { None }) {
                (_, Some(digit @ '1'..='9')) => out.push_str(group(digit as usize - '0' as usize)),
                (_, Some('&')) => out.push_str(group(0)),
                (_, other) => out.extend([c].into_iter().chain(other.filter(|c| *c != '\\'))),
            }
        }
        check_text_size(out.len())?;
        start = whole.end;
    }
    out.push_str(&text[start..]);
    Ok(())
}

/// The pattern's characters, each with whether the escape character stood before it.
fn unescaped(pattern: &str, escape: &str) -> Result<impl Iterator<Item = (char, bool)>> {
    let mut escapes = escape.chars();
    let (escape, None) = (escapes.next(), escapes.next()) else {
        return Err(fault("22025", "invalid escape string: it must be empty or one character"));
    };
    let mut chars = pattern.chars();
    Ok(std::iter::from_fn(move || match chars.next()? {
        c if Some(c) == escape => Some((chars.next().unwrap_or(c), true)),
        c => Some((c, false)),
    }))
}

/// The same `LIKE` pattern with a backslash as its escape.
fn like_escape((pattern, escape): (&str, &str), out: &mut String) -> Result<()> {
    for (c, escaped) in unescaped(pattern, escape)? {
        out.extend((escaped || c == '\\').then_some('\\').into_iter().chain([c]));
    }
    Ok(())
}

/// A `SIMILAR TO` pattern as a regular expression.
fn similar_escape((pattern, escape): (&str, &str), out: &mut String) -> Result<()> {
    out.push_str("^(?:");
    let mut in_class = false;
    for (c, escaped) in unescaped(pattern, escape)? {
        out.push_str(&match c {
            '%' if !escaped && !in_class => Cow::from(".*"),
            '_' if !escaped && !in_class => Cow::from("."),
            _ if escaped || c == '\\' || !in_class && ".^$".contains(c) => format!("\\{c}").into(),
            _ => c.to_string().into(),
        });
        in_class = if escaped { in_class } else { c == '[' || in_class && c != ']' };
    }
    out.push_str(")$");
    Ok(())
}
