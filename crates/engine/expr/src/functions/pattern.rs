//! `LIKE`, `SIMILAR TO` and the functions that take a regular expression.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::ArrayRef,
    compute::kernels::comparison::{ilike, like},
};
use noetl_core::Result;
use noetl_types::Type::{Bool, Int4, Jsonb, Text};

use super::{
    compare::{Comparison, quantified},
    data_error,
    regex::Patterns,
};
use crate::{
    call::{Call, Elements, lists},
    registry::Registry,
};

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
    registry.fixed("stored_regex", &[Text], Text, |c| {
        c.map(|pattern| Ok(super::regex::stored(pattern)))
    });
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
        c.map(|(text, pattern)| Ok(patterns.get(pattern, "")?.all(text).count() as i32))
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
            Ok(patterns.get(pattern, "")?.find(text, 0).map(|found| &text[found]))
        })
    });
    for texts in [&[Text, Text][..], &[Text, Text, Text]] {
        registry.fixed("regexp_match", texts, Text.array(), first_matches);
    }
    // The groups of each match are one `jsonb` array, since arrays do not nest.
    registry.fixed("regexp_match_list", &[Text, Text, Text], Jsonb.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern, flags): (_, _, &str)| {
            let most = if flags.contains('g') { usize::MAX } else { 1 };
            Ok(Elements(patterns.get(pattern, flags)?.groups_as_json(text, most)))
        })
    });
    registry.fixed("regexp_split_to_array", &[Text, Text], Text.array(), |c| {
        let mut patterns = Patterns::default();
        c.map(|(text, pattern)| Ok(Elements(patterns.get(pattern, "")?.split(text))))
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
