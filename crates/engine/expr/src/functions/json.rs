//! `jsonb`. Every kernel works on the stored text, without building a tree.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray};
use noetl_core::Result;
use noetl_types::{
    ColumnWriter,
    Type::{self, Bool, Int4, Jsonb, Text},
    json::{self, as_text, elements, members},
    numeric,
};

use super::data_error;
use crate::{
    call::{Call, Elements, List, Value},
    coerce::Argument,
    registry::{Registry, Signature},
};

pub(super) fn register(registry: &mut Registry) {
    let path = || [Jsonb, Text.array()];
    for (arrow, hash, function, result) in
        [("->", "#>", "jsonb_extract_path", Jsonb), ("->>", "#>>", "jsonb_extract_path_text", Text)]
    {
        registry.fixed(arrow, &[Jsonb, Text], result.clone(), |c| {
            c.map(|(value, key)| Ok(shown(member(value, key), c.result)))
        });
        registry.fixed(arrow, &[Jsonb, Int4], result.clone(), |c| {
            c.map(|(value, index)| Ok(shown(element(value, index), c.result)))
        });
        registry.fixed(hash, &path(), result.clone(), |c| {
            c.map(|(value, path): (&str, List)| {
                Ok(shown(path.texts().try_fold(value, step), c.result))
            })
        });
        let typing = move |arguments: &[Argument]| {
            let mut types = vec![Text; arguments.len()];
            *types.first_mut()? = Jsonb;
            Some((types, result.clone()))
        };
        registry.generic(function, typing, |c| {
            let keys: Vec<_> = (0..c.args.len()).map(|index| c.reader::<&str>(index)).collect();
            let walk = |row| keys[1..].iter().map(|key| key(row)).try_fold(keys[0](row)?, step);
            c.each_row(|row| Ok(shown(walk(row), c.result)))
        });
    }
    registry
        .fixed("subscript", &[Jsonb, Text], Jsonb, |c| c.map(|(v, key)| Ok(step(v, Some(key)))));
    registry
        .fixed("subscript", &[Jsonb, Int4], Jsonb, |c| c.map(|(v, index)| Ok(element(v, index))));

    registry.fixed("@>", &[Jsonb, Jsonb], Bool, |c| c.map(|(a, b)| Ok(contains_whole(a, b))));
    registry.fixed("<@", &[Jsonb, Jsonb], Bool, |c| c.map(|(a, b)| Ok(contains_whole(b, a))));
    registry.fixed("?", &[Jsonb, Text], Bool, |c| c.map(|(value, key)| Ok(has(value, key))));
    registry.fixed("?|", &path(), Bool, |c| {
        c.map(|(value, keys): (&str, List)| Ok(keys.texts().flatten().any(|key| has(value, key))))
    });
    registry.fixed("?&", &path(), Bool, |c| {
        c.map(|(value, keys): (&str, List)| Ok(keys.texts().flatten().all(|key| has(value, key))))
    });

    registry.fixed("jsonb_typeof", &[Jsonb], Text, |c| c.map(|value| Ok(kind(value))));
    registry.fixed("jsonb_array_length", &[Jsonb], Int4, |c| {
        c.map(|value| Ok(elements(expect(value, "array", "get array length of")?).count() as i32))
    });
    for (name, result) in [("jsonb_elements", Jsonb), ("jsonb_elements_text", Text)] {
        registry.fixed(name, &[Jsonb], result.clone().array(), move |c| {
            c.map(|value| {
                let found = elements(expect(value, "array", "extract elements from")?);
                Ok(Elements(found.map(|element| shown(Some(element), &result))))
            })
        });
    }
    for (name, result) in [("jsonb_values", Jsonb), ("jsonb_values_text", Text)] {
        registry.fixed(name, &[Jsonb], result.clone().array(), move |c| {
            c.map(|value| {
                let found = members(expect(value, "object", "list the values of")?);
                Ok(Elements(found.map(|member| shown(Some(member.1), &result))))
            })
        });
    }
    registry.fixed("jsonb_record", &[Jsonb], Jsonb, |c| {
        c.map(|value| expect(value, "object", "make a record of"))
    });
    registry.fixed("jsonb_records", &[Jsonb], Jsonb.array(), |c| {
        c.map(|value| {
            let items = elements(expect(value, "array", "make records of")?);
            let records = items.map(|item| expect(item, "object", "make a record of"));
            records.collect::<Result<Vec<_>>>().map(Elements)
        })
    });
    registry.fixed("jsonb_keys", &[Jsonb], Text.array(), |c| {
        c.map(|value| {
            Ok(Elements(members(expect(value, "object", "list the keys of")?).map(|m| m.0)))
        })
    });

    registry.fixed("||", &[Jsonb, Jsonb], Jsonb, |c| c.map(|(a, b)| Ok(concatenate(a, b))));
    registry.fixed("-", &[Jsonb, Text], Jsonb, |c| {
        c.map(|(value, key): (&str, &str)| without(value, &|name| name == key))
    });
    registry.fixed("-", &path(), Jsonb, |c| {
        c.map(|(value, keys): (&str, List)| {
            without(value, &|name| keys.texts().any(|k| k == Some(name)))
        })
    });
    registry.fixed("-", &[Jsonb, Int4], Jsonb, |c| {
        c.map(|(value, index): (&str, i32)| {
            edit(
                expect(value, "array", "delete by index from")?,
                &[&index.to_string()],
                None,
                false,
            )
        })
    });
    registry.fixed("#-", &path(), Jsonb, |c| {
        c.map(|(value, path)| edit(value, &keys(path)?, None, false))
    });
    registry.fixed("jsonb_set", &[Jsonb, Text.array(), Jsonb], Jsonb, |c| {
        c.map(|(value, path, new)| edit(value, &keys(path)?, Some(new), true))
    });
    registry.fixed("jsonb_set", &[Jsonb, Text.array(), Jsonb, Bool], Jsonb, |c| {
        c.map(|(value, path, new, create)| edit(value, &keys(path)?, Some(new), create))
    });
    registry.fixed("jsonb_strip_nulls", &[Jsonb], Jsonb, |c| c.map(|value| Ok(strip_nulls(value))));

    registry.generic(
        "to_jsonb",
        |a| any(a).filter(|_| a.len() == 1),
        |c| Ok(to_json(&c.args[0])?.array),
    );
    registry.generic("jsonb_build_array", any, |call| build(call, false));
    registry.generic(
        "jsonb_build_object",
        |a| any(a).filter(|_| a.len() % 2 == 0),
        |c| build(c, true),
    );
}

fn any(arguments: &[Argument]) -> Option<Signature> {
    Some((arguments.iter().map(Argument::or_text).collect(), Jsonb))
}

fn shown<'a>(value: Option<&'a str>, ty: &Type) -> Option<Cow<'a, str>> {
    if *ty == Text { as_text(value?) } else { value.map(Cow::Borrowed) }
}

pub(super) fn kind(value: &str) -> &'static str {
    match value.as_bytes().first() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

fn expect<'a>(value: &'a str, wanted: &str, action: &str) -> Result<&'a str> {
    match kind(value) {
        found if found == wanted => Ok(value),
        found => Err(data_error("22023", format!("cannot {action} a jsonb {found}"))),
    }
}

fn member<'a>(value: &'a str, key: &str) -> Option<&'a str> {
    members(value).find(|member| member.0 == key).map(|member| member.1)
}

/// A scalar counts as an array of itself.
fn element(value: &str, index: i32) -> Option<&str> {
    if !value.starts_with(['[', '{']) {
        return matches!(index, -1 | 0).then_some(value);
    }
    let from_end = || elements(value).count().checked_sub(index.unsigned_abs() as usize);
    elements(value).nth(usize::try_from(index).ok().or_else(from_end)?)
}

fn step<'a>(value: &'a str, key: Option<&str>) -> Option<&'a str> {
    if kind(value) == "array" { element(value, key?.parse().ok()?) } else { member(value, key?) }
}

fn is_string(value: &str, test: impl Fn(&str) -> bool) -> bool {
    kind(value) == "string" && as_text(value).is_some_and(|text| test(&text))
}

fn has(value: &str, key: &str) -> bool {
    member(value, key).is_some()
        || elements(value).chain([value]).any(|element| is_string(element, |text| text == key))
}

/// At the top, an array also contains each of its scalars.
fn contains_whole(value: &str, part: &str) -> bool {
    contains(value, part)
        || !part.starts_with(['[', '{']) && elements(value).any(|e| contains(e, part))
}

fn contains(value: &str, part: &str) -> bool {
    match (kind(value), kind(part)) {
        ("object", "object") => {
            members(part).all(|(key, part)| member(value, &key).is_some_and(|v| contains(v, part)))
        }
        ("array", "array") => elements(part).all(|part| elements(value).any(|v| contains(v, part))),
        ("number", "number") => {
            value == part || numeric::parse_big(value) == numeric::parse_big(part)
        }
        _ => value == part,
    }
}

fn object<'a>(members: impl Iterator<Item = (Cow<'a, str>, &'a [u8])>) -> Vec<u8> {
    let mut out = Vec::new();
    json::write_object(members.collect(), &mut out);
    out
}

fn array<'a>(elements: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    json::write_array(elements, &mut out);
    out
}

fn concatenate(a: &str, b: &str) -> Vec<u8> {
    if kind(a) == "object" && kind(b) == "object" {
        return object(members(a).chain(members(b)).map(|(key, value)| (key, value.as_bytes())));
    }
    let parts = |value| elements(value).chain(Some(value).filter(|value| kind(value) != "array"));
    array(parts(a).chain(parts(b)).map(str::as_bytes))
}

fn without(value: &str, drops: &dyn Fn(&str) -> bool) -> Result<Vec<u8>> {
    if kind(value) == "array" {
        return Ok(array(elements(value).filter(|e| !is_string(e, drops)).map(str::as_bytes)));
    }
    let kept = members(expect(value, "object", "delete from")?).filter(|member| !drops(&member.0));
    Ok(object(kept.map(|(key, value)| (key, value.as_bytes()))))
}

fn keys(path: List<'_>) -> Result<Vec<&str>> {
    if path.range.len() > json::MAX_DEPTH {
        return Err(data_error(
            "54001",
            format!("a path has at most {} elements", json::MAX_DEPTH),
        ));
    }
    path.texts()
        .map(|key| key.ok_or_else(|| data_error("22004", "a path element is null")))
        .collect()
}

/// Replaces what lies at a path, or deletes it.
fn edit(value: &str, path: &[&str], new: Option<&str>, create: bool) -> Result<Vec<u8>> {
    let Some((key, rest)) = path.split_first() else { return Ok(value.into()) };
    let old = step(value, Some(key));
    let replacement = match old {
        Some(old) if !rest.is_empty() => Some(edit(old, rest, new, create)?),
        None if !(create && rest.is_empty()) => return Ok(value.into()),
        _ => new.map(Vec::from),
    };
    match kind(value) {
        "object" => {
            let others = members(value).filter(|m| m.0 != *key).map(|m| (m.0, m.1.as_bytes()));
            Ok(object(others.chain(replacement.as_deref().map(|value| (Cow::from(*key), value)))))
        }
        "array" => {
            let mut all: Vec<_> = elements(value).map(str::as_bytes).collect();
            let index: i64 = key.parse().map_err(|_| {
                data_error("22P02", format!("path element \"{key}\" is not an integer"))
            })?;
            let length = all.len() as i64;
            let at = (if index < 0 { length + index } else { index }).clamp(0, length) as usize;
            all.splice(at..at + usize::from(old.is_some()), replacement.as_deref());
            Ok(array(all.into_iter()))
        }
        _ => Ok(value.into()),
    }
}

fn strip_nulls(value: &str) -> Vec<u8> {
    match kind(value) {
        "object" => {
            let kept = members(value).filter(|member| member.1 != "null");
            let kept: Vec<_> = kept.map(|(key, value)| (key, strip_nulls(value))).collect();
            object(kept.iter().map(|(key, value)| (key.clone(), value.as_slice())))
        }
        "array" => {
            array(elements(value).map(strip_nulls).collect::<Vec<_>>().iter().map(Vec::as_slice))
        }
        _ => value.into(),
    }
}

/// Unlike the cast, this makes text a JSON string.
fn to_json(value: &Value) -> Result<Value> {
    if value.sql_type()? != Text {
        return value.cast(&Jsonb);
    }
    let writer = ColumnWriter::new(&value.array)?;
    let array = Call { args: &[], rows: value.array.len(), result: &Jsonb }.each_row(|row| {
        let mut text = Vec::new();
        writer.json(row, &mut text);
        Ok((!writer.is_null(row)).then_some(text))
    })?;
    Ok(Value { array, ..*value })
}

fn build(call: Call, keyed: bool) -> Result<ArrayRef> {
    let args = call.args.iter().map(to_json).collect::<Result<Vec<_>>>()?;
    call.each_row(|row| {
        let values = args.iter().map(|arg| match arg.is_null(row) {
            true => "null",
            false => arg.array.as_string::<i64>().value(arg.index(row)),
        });
        if !keyed {
            return Ok(array(values.map(str::as_bytes)));
        }
        let values: Vec<_> = values.collect();
        let members = values.chunks(2).map(|pair| Some((as_text(pair[0])?, pair[1].as_bytes())));
        let members = members.collect::<Option<Vec<_>>>();
        Ok(object(
            members.ok_or_else(|| data_error("22023", "a key must not be null"))?.into_iter(),
        ))
    })
}
