//! Regular expressions with PostgreSQL's meaning. Each is compiled once for each thread.

use std::{borrow::Cow, cell::RefCell, collections::HashMap, ops::Range, rc::Rc};

use noetl_core::Result;
use noetl_types::json;
use regex_automata::{
    Anchored, Input, MatchKind,
    meta::{Config, Regex},
    util::{captures::Captures, syntax},
};

use super::data_error;
use crate::call::{check_text_size, same_text};

const CACHED_PATTERNS: usize = 64;
const COMPILED_BYTES: usize = 4 << 20;

/// PostgreSQL's prefix for "a regular expression follows". A stored plan has it wherever the meaning
/// differs from 0.1.0's, since an older view must take its rows back as it computed them.
pub(crate) const DIRECTOR: &str = "***:";
/// No text has this. It asks for 0.1.0's meaning: the first alternative, and classes of ASCII.
const AS_RELEASED: char = '\0';

/// Whether a call's second argument is a regular expression, given that it is text.
pub(crate) fn takes_regex(function: &str) -> bool {
    matches!(function, "~" | "~*" | "substring")
        || function.starts_with("regexp_") && crate::registry::contains(function)
}

/// Whether the two meanings of a pattern may differ.
pub(crate) fn needs_director(pattern: &str) -> bool {
    pattern.contains('|') || pattern.contains("[:")
}

/// What a pattern in a stored plan means.
pub(super) fn stored(pattern: &str) -> Cow<'_, str> {
    match pattern.starts_with(DIRECTOR) || !needs_director(pattern) {
        true => pattern.into(),
        false => format!("{AS_RELEASED}{pattern}").into(),
    }
}

thread_local! {
    static COMPILED: RefCell<HashMap<(String, String), Rc<Compiled>>> = RefCell::default();
}

pub(crate) struct Compiled {
    /// Of two alternatives that match, it takes the first.
    regex: Regex,
    /// Finds the longest, as PostgreSQL does. Only a greedy pattern with alternatives needs it.
    longest: Option<Regex>,
}

impl Compiled {
    pub(super) fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }
}

/// The pattern of the row before, which is nearly always that of the next.
#[derive(Default)]
pub(super) struct Patterns<'a> {
    last: Option<Pattern<'a>>,
}

pub(super) struct Pattern<'a> {
    source: &'a str,
    flags: &'a str,
    compiled: Rc<Compiled>,
    /// The groups of the latest match, kept so that no row allocates.
    groups: Captures,
}

impl<'a> Patterns<'a> {
    #[inline]
    pub(super) fn get(&mut self, source: &'a str, flags: &'a str) -> Result<&mut Pattern<'a>> {
        self.last.take_if(|last| !same_text(last.source, source) || !same_text(last.flags, flags));
        match &mut self.last {
            Some(last) => Ok(last),
            none => {
                let compiled = cached(source, flags)?;
                Ok(none.insert(Pattern {
                    source,
                    flags,
                    groups: compiled.regex.create_captures(),
                    compiled,
                }))
            }
        }
    }
}

impl Pattern<'_> {
    pub(super) fn is_match(&self, text: &str) -> bool {
        self.compiled.is_match(text)
    }

    /// The first match from an offset on.
    pub(super) fn find(&mut self, text: &str, from: usize) -> Option<Range<usize>> {
        self.compiled.regex.search_captures(&Input::new(text).range(from..), &mut self.groups);
        let found = self.groups.get_match()?;
        if let Some(longest) = &self.compiled.longest
            && let rest = Input::new(text).range(found.start()..).anchored(Anchored::Yes)
            && longest.search_half(&rest).is_some_and(|end| end.offset() > found.end())
        {
            longest.search_captures(&rest, &mut self.groups);
        }
        Some(self.groups.get_match()?.range())
    }

    pub(super) fn all(&mut self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let mut from = Some(0);
        std::iter::from_fn(move || {
            self.find(text, from?).inspect(|found| from = after(text, found))
        })
    }

    /// The groups of the latest match, or the whole of it if the pattern has none.
    fn groups<'t>(&self, text: &'t str) -> impl Iterator<Item = Option<&'t str>> {
        let skipped = usize::from(self.groups.group_len() > 1);
        self.groups.iter().skip(skipped).map(move |span| span.map(|span| &text[span]))
    }

    pub(super) fn first<'t>(
        &mut self,
        text: &'t str,
    ) -> Option<impl Iterator<Item = Option<&'t str>>> {
        self.find(text, 0)?;
        Some(self.groups(text))
    }

    /// A JSON array of the groups of each match, for at most `most` matches.
    pub(super) fn groups_as_json(&mut self, text: &str, most: usize) -> Vec<Vec<u8>> {
        let (mut matches, mut from) = (Vec::new(), Some(0));
        while matches.len() < most
            && let Some(found) = from.and_then(|from| self.find(text, from))
        {
            let quoted = |group: Option<&str>| {
                let mut value = Vec::new();
                match group {
                    Some(group) => json::write_string(group, &mut value),
                    None => value.extend(b"null"),
                }
                value
            };
            let (groups, mut array) = (Vec::from_iter(self.groups(text).map(quoted)), Vec::new());
            json::write_array(groups.iter().map(Vec::as_slice), &mut array);
            matches.push(array);
            from = after(text, &found);
        }
        matches
    }

    pub(super) fn replace(
        &mut self,
        text: &str,
        new: &str,
        all: bool,
        out: &mut String,
    ) -> Result<()> {
        let (mut copied, mut from) = (0, Some(0));
        while let Some(whole) = from.and_then(|from| self.find(text, from)) {
            let group = |number| self.groups.get_group(number).map_or("", |span| &text[span]);
            out.push_str(&text[copied..whole.start]);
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
            (copied, from) = (whole.end, after(text, &whole).filter(|_| all));
        }
        out.push_str(&text[copied..]);
        Ok(())
    }

    /// An empty match splits only between two characters that no other match touches.
    pub(super) fn split<'t>(&mut self, text: &'t str) -> Vec<&'t str> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for found in self.all(text) {
            if found.start < text.len() && found.end > start {
                parts.push(&text[start..found.start]);
                start = found.end;
            }
        }
        parts.push(&text[start..]);
        parts
    }
}

/// Where the next search starts. PostgreSQL takes an empty match that touches the match before it.
fn after(text: &str, found: &Range<usize>) -> Option<usize> {
    let step = if found.is_empty() { text[found.end..].chars().next()?.len_utf8() } else { 0 };
    Some(found.end + step)
}

/// A pattern that matches just this text.
pub(super) fn literal(text: &str) -> String {
    text.chars()
        .flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c]))
        .collect()
}

pub(super) fn cached(pattern: &str, flags: &str) -> Result<Rc<Compiled>> {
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

fn compile(pattern: &str, flags: &str) -> Result<Compiled> {
    let mut options = syntax::Config::new().dot_matches_new_line(true);
    for flag in flags.chars() {
        options = match flag {
            'i' | 'c' => options.case_insensitive(flag == 'i'),
            'n' | 'm' | 's' => options.multi_line(flag != 's').dot_matches_new_line(flag == 's'),
            'x' => options.ignore_whitespace(true),
            'g' => options,
            _ => {
                return Err(data_error(
                    "22023",
                    format!("invalid regular expression option: \"{flag}\""),
                ));
            }
        };
    }
    let is_released = pattern.starts_with(AS_RELEASED);
    let translated = translate(
        pattern.trim_start_matches(AS_RELEASED).trim_start_matches(DIRECTOR),
        is_released,
    );
    let build = |kind| {
        let config = Config::new().nfa_size_limit(Some(COMPILED_BYTES)).match_kind(kind);
        Regex::builder().syntax(options).configure(config).build(&translated).map_err(|error| {
            let error = error
                .syntax_error()
                .map_or_else(|| "it is too large".to_owned(), ToString::to_string);
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            data_error("2201B", format!("invalid regular expression: {cause}"))
        })
    };
    let is_lazy = ["*?", "+?", "??", "}?"].iter().any(|lazy| pattern.contains(lazy));
    let longest =
        (pattern.contains('|') && !is_lazy && !is_released).then(|| build(MatchKind::All));
    Ok(Compiled { regex: build(MatchKind::LeftmostFirst)?, longest: longest.transpose()? })
}

/// Respells what PostgreSQL and the library read differently.
fn translate(pattern: &str, is_ascii: bool) -> String {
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
                match &rest[..kept] {
                    name if is_ascii => out.extend(["[", name]),
                    ":alpha:]" => out.push_str(r"\p{Alphabetic}"),
                    ":alnum:]" => out.push_str(r"\p{Alphabetic}0-9"),
                    ":upper:]" => out.push_str(r"\p{Uppercase}"),
                    ":lower:]" => out.push_str(r"\p{Lowercase}"),
                    ":space:]" => out.push_str(r"\s"),
                    other => out.extend(["[", other]),
                }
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
