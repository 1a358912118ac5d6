//! Text and `bytea`. Positions count characters from 1.

use std::{borrow::Cow, sync::Arc};

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use noetl_core::{Error, Result};
use noetl_types::{
    ColumnWriter,
    Type::{self, Bool, Bytea, Int4, Text},
};

use super::data_error;
use crate::{
    call::{Call, check_text_size},
    coerce::Argument,
    registry::{Registry, Signature},
};

pub(super) fn register(registry: &mut Registry) {
    registry
        .fixed("to_hex", &[Type::Int4], Text, |c| c.map(|n: i32| Ok(Cow::from(format!("{n:x}")))));
    registry
        .fixed("to_hex", &[Type::Int8], Text, |c| c.map(|n: i64| Ok(Cow::from(format!("{n:x}")))));
    registry.fixed("convert_to", &[Text, Text], Type::Bytea, |c| {
        c.map(|(text, encoding): (&str, &str)| {
            check_utf8(encoding).map(|()| text.as_bytes().to_vec())
        })
    });
    registry.fixed("convert_from", &[Type::Bytea, Text], Text, |c| {
        c.map(|(bytes, encoding): (&[u8], &str)| {
            let text = check_utf8(encoding)
                .map(|()| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))?;
            text.ok_or_else(|| data_error("22021", "invalid byte sequence for encoding \"UTF8\""))
        })
    });
    registry.generic(
        "pg_typeof",
        |arguments| match arguments {
            [value] => Some((vec![value.or_text()], Text)),
            _ => None,
        },
        |c| {
            let ty = c.args[0].sql_type()?;
            let name = Type::from_oid(ty.oid(), -1).unwrap_or(ty).to_string();
            c.each_row(|_| Ok(name.as_str()))
        },
    );
    registry.fixed("length,char_length,character_length", &[Text], Int4, |c| {
        c.map(|text: &str| {
            Ok(if text.is_ascii() { text.len() } else { text.chars().count() } as i32)
        })
    });
    registry.fixed("octet_length", &[Text], Int4, |c| c.map(|text: &str| Ok(text.len() as i32)));
    registry.fixed("length,octet_length", &[Bytea], Int4, |c| c.map(|b: &[u8]| Ok(b.len() as i32)));
    registry.fixed("lower", &[Text], Text, |c| {
        recase(c, str::make_ascii_lowercase, char::to_lowercase)
    });
    registry.fixed("upper", &[Text], Text, |c| {
        recase(c, str::make_ascii_uppercase, char::to_uppercase)
    });

    registry.fixed("substr,substring", &[Text, Int4], Text, |c| {
        c.map(|(text, from): (&str, i32)| Ok(&text[offset(text, i64::from(from) - 1)..]))
    });
    registry.fixed("substr,substring", &[Text, Int4, Int4], Text, |c| {
        c.map(|(text, from, count): (&str, i32, i32)| {
            let (start, end) = span(from, count)?;
            let rest = &text[offset(text, start)..];
            Ok(&rest[..offset(rest, end - start)])
        })
    });
    registry.fixed("substr,substring", &[Bytea, Int4, Int4], Bytea, |c| {
        c.map(|(bytes, from, count): (&[u8], i32, i32)| {
            let (start, end) = span(from, count)?;
            Ok(bytes[(start as usize).min(bytes.len())..(end as usize).min(bytes.len())].to_vec())
        })
    });
    registry.fixed("left", &[Text, Int4], Text, |c| {
        c.map(|(text, count): (&str, i32)| Ok(&text[..cut(text, count.into(), count < 0)]))
    });
    registry.fixed("right", &[Text, Int4], Text, |c| {
        c.map(|(text, count): (&str, i32)| Ok(&text[cut(text, -i64::from(count), count >= 0)..]))
    });
    registry.fixed("strpos", &[Text, Text], Int4, |c| {
        c.map(|(text, part): (&str, &str)| {
            Ok(text.find(part).map_or(0, |at| text[..at].chars().count() as i32 + 1))
        })
    });
    registry.fixed("starts_with,^@", &[Text, Text], Bool, |c| {
        c.map(|(text, start): (&str, &str)| Ok(text.starts_with(start)))
    });
    registry.fixed("split_part", &[Text, Text, Int4], Text, |c| c.map(split_part));

    for (names, start, end) in
        [("btrim,trim", true, true), ("ltrim", true, false), ("rtrim", false, true)]
    {
        registry
            .fixed(names, &[Text], Text, move |c| c.map(|text| Ok(trim(text, " ", start, end))));
        registry.fixed(names, &[Text, Text], Text, move |c| {
            c.map(|(text, set)| Ok(trim(text, set, start, end)))
        });
    }
    for (name, in_front) in [("lpad", true), ("rpad", false)] {
        registry.fixed(name, &[Text, Int4], Text, move |c| {
            c.write(|(text, width), out| pad(text, width, " ", in_front, out))
        });
        registry.fixed(name, &[Text, Int4, Text], Text, move |c| {
            c.write(|(text, width, fill), out| pad(text, width, fill, in_front, out))
        });
    }
    registry.fixed("repeat", &[Text, Int4], Text, |c| {
        c.write(|(text, count): (&str, i32), out| {
            let count = if text.is_empty() { 0 } else { count.max(0) as usize };
            check_text_size(text.len() * count)?;
            out.extend(std::iter::repeat_n(text, count));
            Ok(())
        })
    });
    registry.fixed("replace", &[Text, Text, Text], Text, |c| c.write(replace));

    registry.generic("||", joined_to_text, |c| {
        c.write(|(a, b): (&str, &str), out| {
            out.extend([a, b]);
            Ok(())
        })
    });
    registry.fixed("||", &[Bytea, Bytea], Bytea, |c| {
        c.map(|(a, b): (&[u8], &[u8])| Ok([a, b].concat()))
    });
    registry.generic("concat", any, |call| concatenate(call, false));
    registry.generic("concat_ws", any, |call| concatenate(call, true));
    registry.generic("format", any, format);
    registry.fixed("quote_literal", &[Text], Text, |c| {
        c.map(|text| Ok(Cow::from(quote_literal(text))))
    });
    registry.fixed("quote_ident", &[Text], Text, |c| c.map(|text| Ok(quote_identifier(text))));
}

fn any(arguments: &[Argument]) -> Option<Signature> {
    (!arguments.is_empty()).then(|| (arguments.iter().map(Argument::or_text).collect(), Text))
}

fn joined_to_text(arguments: &[Argument]) -> Option<Signature> {
    let types: Vec<Type> = arguments.iter().map(Argument::or_text).collect();
    let plain = types.iter().all(|ty| ty.element().is_none());
    (types.len() == 2 && plain && types.contains(&Text)).then(|| (vec![Text; 2], Text))
}

/// The byte at which a number of characters ends, kept within the text.
fn offset(text: &str, characters: i64) -> usize {
    text.char_indices().nth(characters.max(0) as usize).map_or(text.len(), |(at, _)| at)
}

fn cut(text: &str, characters: i64, from_end: bool) -> usize {
    offset(text, characters + if from_end { text.chars().count() as i64 } else { 0 })
}

fn span(from: i32, count: i32) -> Result<(i64, i64)> {
    if count < 0 {
        return Err(data_error("22011", "negative substring length not allowed"));
    }
    let start = i64::from(from) - 1;
    Ok((start.max(0), (start + i64::from(count)).max(0)))
}

/// Maps each character to one character, as PostgreSQL does, so `ß` stays.
fn recase<I: ExactSizeIterator<Item = char>>(
    call: Call,
    ascii: fn(&mut str),
    unicode: fn(char) -> I,
) -> Result<ArrayRef> {
    let texts = call.args[0].array.as_string::<i32>();
    let used = texts.value_offsets()[texts.len()] - texts.value_offsets()[0];
    // A column that is all ASCII, and no small slice of a larger one, is done in one pass.
    if used as usize * 2 >= texts.values().len() && texts.values().is_ascii() {
        let mut all = String::from_utf8(texts.values().to_vec()).map_err(Error::internal)?;
        ascii(&mut all);
        let (offsets, _, nulls) = texts.clone().into_parts();
        return Ok(Arc::new(StringArray::try_new(offsets, all.into_bytes().into(), nulls)?));
    }
    call.write(|text: &str, out| {
        if text.is_ascii() {
            out.push_str(text);
            ascii(out);
        } else {
            let single = |c| Some(unicode(c)).filter(|mapped| mapped.len() == 1)?.next();
            out.extend(text.chars().map(|c| single(c).unwrap_or(c)));
        }
        Ok(())
    })
}

fn trim<'a>(text: &'a str, set: &str, start: bool, end: bool) -> &'a str {
    text.trim_start_matches(|c| start && set.contains(c))
        .trim_end_matches(|c| end && set.contains(c))
}

/// `str::split`, which is slow to set up, only for a separator of several bytes.
fn parts<'a>(text: &'a str, separator: &str) -> impl Iterator<Item = &'a str> {
    let mut rest = Some(text);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let text = rest?;
            let end = match separator.as_bytes() {
                [byte] => memchr::memchr(*byte, text.as_bytes()),
                _ => text.find(separator),
            };
            rest = end.map(|end| &text[end + separator.len()..]);
            Some(&text[..end.unwrap_or(text.len())])
        },
    )
}

fn split_part<'a>((text, separator, field): (&'a str, &str, i32)) -> Result<&'a str> {
    let index = field.unsigned_abs().saturating_sub(1) as usize;
    let part = match field {
        0 => return Err(data_error("22023", "field position must not be zero")),
        _ if separator.is_empty() => (index == 0).then_some(text),
        1.. => parts(text, separator).nth(index),
        _ => {
            let from_start = text.split(separator).count().checked_sub(index + 1);
            from_start.and_then(|index| text.split(separator).nth(index))
        }
    };
    Ok(part.unwrap_or_default())
}

fn pad(text: &str, width: i32, fill: &str, in_front: bool, out: &mut String) -> Result<()> {
    check_text_size(width.max(0) as usize)?;
    let text = &text[..offset(text, width.into())];
    let padding = fill.chars().cycle().take(width.max(0) as usize - text.chars().count());
    let (before, after) = if in_front { ("", text) } else { (text, "") };
    out.extend(before.chars().chain(padding).chain(after.chars()));
    Ok(())
}

fn replace((text, old, new): (&str, &str, &str), out: &mut String) -> Result<()> {
    if old.is_empty() {
        out.push_str(text);
        return Ok(());
    }
    for (index, part) in parts(text, old).enumerate() {
        out.extend([if index > 0 { new } else { "" }, part]);
        check_text_size(out.len())?;
    }
    Ok(())
}

fn writers(call: Call<'_>) -> Result<Vec<ColumnWriter<'_>>> {
    call.args.iter().map(|arg| ColumnWriter::new(&arg.array)).collect()
}

/// Skips NULLs. With `separated`, the first argument goes between the others.
fn concatenate(call: Call, separated: bool) -> Result<ArrayRef> {
    let writers = writers(call)?;
    call.each_row(|row| {
        let mut text = Vec::new();
        let parts = call.args.iter().zip(&writers).skip(separated.into());
        for (index, (arg, writer)) in parts.filter(|(arg, _)| !arg.is_null(row)).enumerate() {
            if separated && index > 0 {
                writers[0].text(call.args[0].index(row), &mut text);
            }
            writer.text(arg.index(row), &mut text);
            check_text_size(text.len())?;
        }
        Ok((!separated || !call.args[0].is_null(row)).then_some(text))
    })
}

pub fn quote_literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\'', "''").replace('\\', "\\\\"))
}

pub const RESERVED_WORDS: &str = "all and any array as asc between both case cast check collate column \
        constraint create default desc distinct do else end except false fetch for foreign from full \
        grant group having in inner intersect into is join leading left like limit not null offset on \
        only or order outer primary references returning right select some table then to trailing \
        true union unique user using when where window with";

pub fn quote_identifier(name: &str) -> Cow<'_, str> {
    let plain = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_')
        && !RESERVED_WORDS.split(' ').any(|word| word == name);
    if plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")).into() }
}

/// `%s`, `%I` and `%L`, each with an optional position and width, as in `%2$-8s`, and `%%`.
fn format(call: Call) -> Result<ArrayRef> {
    let writers = writers(call)?;
    call.each_row(|row| {
        let argument = |index: usize| match writers.get(index) {
            Some(writer) => Ok(writer.string(call.args[index].index(row))),
            None => Err(data_error("22023", "too few arguments for format()")),
        };
        let Some(template) = argument(0)? else { return Ok(None) };
        let (mut rest, mut out, mut used) = (template.as_str(), String::new(), 0);
        while let Some((before, after)) = rest.split_once('%') {
            let numbered =
                after.split_once('$').and_then(|(n, after)| Some((n.parse().ok()?, after)));
            let (index, after) = numbered.unwrap_or((used + 1, after));
            let letter = after.trim_start_matches(|c: char| c == '-' || c.is_ascii_digit());
            let width = &after[..after.len() - letter.len()];
            let least: usize = width.trim_start_matches('-').parse().unwrap_or(0);
            check_text_size(least)?;
            let mut letters = letter.chars();
            let piece = match letters.next() {
                Some('%') => "%".to_owned(),
                Some('s') => argument(index)?.unwrap_or_default(),
                Some('L') => {
                    argument(index)?.map_or("NULL".to_owned(), |text| quote_literal(&text))
                }
                Some('I') => match argument(index)? {
                    Some(name) => quote_identifier(&name).into_owned(),
                    None => {
                        return Err(data_error(
                            "22004",
                            "null cannot be formatted as an identifier",
                        ));
                    }
                },
                _ => {
                    return Err(data_error(
                        "22023",
                        "format() takes %s, %I, %L and %%, and a width only in digits",
                    ));
                }
            };
            used = if after.starts_with('%') { used } else { index };
            let padding = " ".repeat(least.saturating_sub(piece.chars().count()));
            out.extend(if width.starts_with('-') {
                [before, &piece, &padding]
            } else {
                [before, &padding, &piece]
            });
            check_text_size(out.len())?;
            rest = letters.as_str();
        }
        Ok(Some(Cow::from(out + rest)))
    })
}

fn check_utf8(encoding: &str) -> Result<()> {
    if encoding.replace('-', "").eq_ignore_ascii_case("utf8") {
        return Ok(());
    }
    Err(data_error("0A000", format!("the encoding \"{encoding}\" is not supported, only UTF8")))
}
