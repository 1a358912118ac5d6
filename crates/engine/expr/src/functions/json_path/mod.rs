//! SQL's JSON paths, which are given as text.
//!
//! The `sql-json-path` crate either compares numbers as doubles, or changes how `serde_json` reads every
//! number in the program.

mod evaluate;
mod parse;

use std::{borrow::Cow, rc::Rc};

use arrow::array::ArrayRef;
use noetl_core::Result;
use noetl_types::{
    Type::{Bool, Jsonb, Text},
    json::write_array,
};

use self::evaluate::Evaluation;
use super::{data_error, time::cache_last};
use crate::{
    call::{Call, Elements, Output},
    registry::Registry,
};

/// `None` after an error that is not to be raised.
type Found<'a> = Option<Vec<Cow<'a, str>>>;

pub(super) fn register(registry: &mut Registry) {
    for count in 2..=4 {
        let arguments = &[Jsonb, Text, Jsonb, Bool][..count];
        registry.fixed("jsonb_path_items", arguments, Jsonb.array(), |c| {
            query(c, false, |found, _| {
                Ok(Elements(found.into_iter().flatten().map(owned).collect::<Vec<_>>()))
            })
        });
        registry.fixed("jsonb_path_query_array", arguments, Jsonb, |c| {
            query(c, false, |found, _| {
                let mut array = Vec::new();
                write_array(found.iter().flatten().map(|item| item.as_bytes()), &mut array);
                Ok(array)
            })
        });
        registry.fixed("jsonb_path_query_first", arguments, Jsonb, |c| {
            query(c, false, |found, _| Ok(found.into_iter().flatten().next().map(owned)))
        });
        registry.fixed("jsonb_path_exists", arguments, Bool, |c| query(c, false, exists));
        registry.fixed("jsonb_path_match", arguments, Bool, |c| query(c, false, matches));
    }
    registry.fixed("@?", &[Jsonb, Text], Bool, |c| query(c, true, exists));
    registry.fixed("@@", &[Jsonb, Text], Bool, |c| query(c, true, matches));
}

fn owned(item: Cow<'_, str>) -> Cow<'static, str> {
    item.into_owned().into()
}

/// `finish` is also told whether errors are silent.
fn query<O: Output>(
    call: Call,
    is_silent: bool,
    finish: impl Fn(Found<'_>, bool) -> Result<O>,
) -> Result<ArrayRef> {
    let mut parsed = cache_last(|text| parse::parse(text).map(Rc::new));
    let mut run = |value, path, variables, is_silent| {
        finish(Evaluation::run(&*parsed(path)?, value, variables, is_silent)?, is_silent)
    };
    match call.args.len() {
        2 => call.map(|(value, path)| run(value, path, "{}", is_silent)),
        3 => call.map(|(value, path, variables)| run(value, path, variables, is_silent)),
        _ => call.map(|(value, path, variables, is_silent)| run(value, path, variables, is_silent)),
    }
}

fn exists(found: Found<'_>, _: bool) -> Result<Option<bool>> {
    Ok(found.map(|items| !items.is_empty()))
}

fn matches(found: Found<'_>, is_silent: bool) -> Result<Option<bool>> {
    match found.as_deref() {
        Some([only]) if matches!(&**only, "true" | "false" | "null") => Ok(only.parse().ok()),
        _ if is_silent => Ok(None),
        _ => Err(data_error("22038", "single boolean result is expected")),
    }
}
