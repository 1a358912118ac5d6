//! The `jsonb` functions that lay a whole value out anew.

use arrow::array::{Array, AsArray};
use noetl_types::{
    Type::{Jsonb, Text},
    json::{self, elements, members},
};

use crate::{
    call::{List, check_text_size},
    registry::Registry,
};

pub(super) fn register(registry: &mut Registry) {
    // The members of all the objects. Of two with one key, the later stays.
    registry.fixed("jsonb_merged", &[Jsonb.array()], Jsonb, |c| {
        c.map(|list: List| {
            let objects = list.elements.as_string::<i64>();
            let all = list
                .range
                .filter(|at| objects.is_valid(*at))
                .flat_map(|at| members(objects.value(at)));
            let mut merged = Vec::new();
            json::write_object(
                all.map(|(key, value)| (key, value.as_bytes())).collect(),
                &mut merged,
            );
            Ok(merged)
        })
    });
    registry.fixed("jsonb_pretty", &[Jsonb], Text, |c| {
        c.map(|value: &str| {
            let mut text = Vec::new();
            indent(value, 0, &mut text);
            check_text_size(text.len()).map(|()| text)
        })
    });
}

fn indent(value: &str, depth: usize, out: &mut Vec<u8>) {
    let (items, close): (Vec<_>, _) = match value.as_bytes().first() {
        Some(b'{') => (members(value).map(|(key, value)| (Some(key), value)).collect(), b'}'),
        Some(b'[') => (elements(value).map(|value| (None, value)).collect(), b']'),
        _ => return out.extend(value.as_bytes()),
    };
    let new_line =
        |depth, out: &mut Vec<u8>| out.extend([b'\n'].into_iter().chain([b' '].repeat(4 * depth)));
    out.push(value.as_bytes()[0]);
    for (position, (key, item)) in items.into_iter().enumerate() {
        out.extend((position > 0).then_some(b','));
        new_line(depth + 1, out);
        if let Some(key) = key {
            json::write_string(&key, out);
            out.extend(b": ");
        }
        indent(item, depth + 1, out);
    }
    new_line(depth, out);
    out.push(close);
}
