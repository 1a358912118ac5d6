//! `LIKE`, `SIMILAR TO` and regular expressions, which are compiled once for each thread.

use std::{borrow::Cow, cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

use arrow::{
    array::ArrayRef,
    compute::kernels::comparison::{ilike, like},
};
use noetl_core::Result;
use noetl_types::Type::{Bool, Int4, Text};
use regex::{CaptureLocations, Match, Regex, RegexBuilder};

use super::{
    compare::{Comparison, quantified},
    data_error,
};
use crate::{
    call::{Call, Elements, check_text_size, lists, same_text},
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
    last: Option<Pattern<'a>>,
}

struct Pattern<'a> {
    source: &'a str,
    flags: &'a str,
    regex: Rc<Regex>,
    /// The groups of the latest match, kept so that no row allocates.
    groups: CaptureLocations,
}

impl<'a> Patterns<'a> {
    #[inline]
    fn get(&mut self, source: &'a str, flags: &'a str) -> Result<&mut Pattern<'a>> {
        self.last.take_if(|last| !same_text(last.source, source) || !same_text(last.flags, flags));
        match &mut self.last {
            Some(last) => Ok(last),
            none => {
                let regex = cached(source, flags)?;
                Ok(none.insert(Pattern { source, flags, groups: regex.capture_locations(), regex }))
            }
        }
    }
}

impl Pattern<'_> {
    /// The groups of the first match, or the whole of it if the pattern has none.
    fn first<'t>(&mut self, text: &'t str) -> Option<impl Iterator<Item = Option<&'t str>>> {
        self.regex.captures_read(&mut self.groups, text)?;
        let groups = &self.groups;
        let numbers = usize::from(groups.len() > 1)..groups.len();
        Some(numbers.map(move |number| groups.get(number).map(|(start, end)| &text[start..end])))
    }

    fn count(&self, text: &str) -> usize {
        let next = |last: &Match<'_>| self.regex.find_at(text, after(text, last)?);
        std::iter::successors(self.regex.find(text), next).count()
    }

    fn replace(&mut self, text: &str, new: &str, all: bool, out: &mut String) -> Result<()> {
        let (mut copied, mut from) = (0, Some(0));
        while let Some(whole) =
            from.and_then(|from| self.regex.captures_read_at(&mut self.groups, text, from))
        {
            let group =
                |number| self.groups.get(number).map_or("", |(start, end)| &text[start..end]);
            out.push_str(&text[copied..whole.start()]);
            let mut chars = new.chars();
            while let Some(c) = chars.next() {
                match (c, if c == '\\' { chars.next() } else { None }) {
                    (_, Some(digit @ '1'..='9')) => {
                        out.push_str(group(digit as usize - '0' as usize))
                    }
                    (_, Some('&')) => out.push_str(group(0)),
                    (_, other) => out.extend([c].into_iter().chain(other.filter(|c| *c != '\\'))),
                }
                check_text_size(out.len())?;
            }
            (copied, from) = (whole.end(), after(text, &whole).filter(|_| all));
        }
        out.push_str(&text[copied..]);
        Ok(())
    }
}

/// Where the next search starts. Unlike `find_iter`, PostgreSQL takes an empty match that touches
/// the match before it.
fn after(text: &str, found: &Match<'_>) -> Option<usize> {
    let step = if found.is_empty() { text[found.end()..].chars().next()?.len_utf8() } else { 0 };
    Some(found.end() + step)
}

pub(super) fn cached(pattern: &str, flags: &str) -> Result<Rc<Regex>> {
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
                return Err(data_error(
                    "22023",
                    format!("invalid regular expression option: \"{flag}\""),
                ));
            }
        };
    }
    builder.build().map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        data_error("2201B", format!("invalid regular expression: {cause}"))
    })
}

/// Respells what PostgreSQL and the `regex` crate read differently.
fn translate(pattern: &str) -> String {
    let (mut out, mut chars, mut in_class) = (String::new(), pattern.chars(), false);
    while let Some(c) = chars.next() {
        let escaped = if c == '\\' { chars.next() } else { None };
        let rest = chars.as_str();
        match (c, escaped) {
            (_, Some('y')) => out.push_str(r"\b"),
            (_, Some('Y')) => out.push_str(r"\B"),
            (_, Some('m')) => out.push_str(r"\<"),
            (_, Some('M')) => out.push_str(r"\>"),
            (_, Some('Z')) => out.push_str(r"\z"),
            (_, Some('b')) => out.push('\x08'),
            (_, Some('d')) => out.push_str("[0-9]"),
            (_, Some('D')) => out.push_str("[^0-9]"),
            (_, Some(plain @ ('<' | '>'))) => out.push(plain),
            ('[', _) if !in_class || rest.starts_with(':') => {
                // A `]` that comes first in a class, or ends a name such as `[:digit:]`, closes nothing.
                let kept = match in_class {
                    true => rest.find(":]").map_or(0, |end| end + 2),
                    false => {
                        ["^]", "]"].iter().find(|s| rest.starts_with(**s)).map_or(0, |s| s.len())
                    }
                };
                out.extend(["[", &rest[..kept]]);
                (chars, in_class) = (rest[kept..].chars(), true);
            }
            // PostgreSQL has no nested classes and no operators on them.
            ('[' | '&' | '~', _) if in_class => out.extend(['\\', c]),
            ('{', _) if !rest.starts_with(|c: char| c.is_ascii_digit()) => out.push_str(r"\{"),
            _ => {
                in_class &= c != ']';
                out.extend([c].into_iter().chain(escaped));
            }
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
            c.map(|(text, pattern)| Ok(patterns.get(pattern, flags)?.regex.is_match(text)))
        });
    }
    registry.fixed("regexp_like", &[Text, Text, Text], Bool, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern, flags)| Ok(patterns.get(pattern, flags)?.regex.is_match(text)))
    });
    registry.fixed("regexp_count", &[Text, Text], Int4, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(patterns.get(pattern, "")?.count(text) as i32))
    });
    registry.fixed("substring", &[Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| {
            Ok(patterns.get(pattern, "")?.first(text).and_then(|mut groups| groups.next()?))
        })
    });
    registry.fixed("regexp_substr", &[Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| {
            Ok(patterns.get(pattern, "")?.regex.find(text).map(|found| found.as_str()))
        })
    });
    for texts in [&[Text, Text][..], &[Text, Text, Text]] {
        registry.fixed("regexp_match", texts, Text.array(), first_matches);
    }
    registry.fixed("regexp_split_to_array", &[Text, Text], Text.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(Elements(split(&patterns.get(pattern, "")?.regex, text))))
    });
    registry.fixed("regexp_replace", &[Text, Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.write(|(text, pattern, new), out| {
            patterns.get(pattern, "")?.replace(text, new, false, out)
        })
    });
    registry.fixed("regexp_replace", &[Text, Text, Text, Text], Text, |c| {
        let mut patterns = Patterns::default();
        c.write(|(text, pattern, new, flags): (_, _, _, &str), out| {
            patterns.get(pattern, flags)?.replace(text, new, flags.contains('g'), out)
        })
    });
}

fn first_matches(call: Call) -> Result<ArrayRef> {
    use crate::call::Output;

    let (text, pattern) = (call.reader::<&str>(0), call.reader::<&str>(1));
    let flags = (call.args.len() > 2).then(|| call.reader::<&str>(2));
    let (mut patterns, mut elements) = (Patterns::default(), <&str>::builder(call.rows));
    let mut lengths = vec![None; call.rows];
    for (row, length) in lengths.iter_mut().enumerate() {
        let flags = flags.as_ref().map_or(Some(""), |flags| flags(row));
        if let (Some(text), Some(pattern), Some(flags)) = (text(row), pattern(row), flags) {
            let groups = patterns.get(pattern, flags)?.first(text);
            *length = groups.map(|groups| groups.map(|group| group.push(&mut elements)).count());
        }
    }
    lists(<&str>::finish(elements, &Text)?, &lengths)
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

/// The pattern's characters, each with whether the escape character stood before it.
fn unescaped(pattern: &str, escape: &str) -> Result<impl Iterator<Item = (char, bool)>> {
    let mut escapes = escape.chars();
    let (escape, None) = (escapes.next(), escapes.next()) else {
        return Err(data_error(
            "22025",
            "invalid escape string: it must be empty or one character",
        ));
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
