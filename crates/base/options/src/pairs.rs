//! `key = value` pairs as the tree that the same options would be in YAML.

use serde_json::Value;

use crate::{
    Diagnostics,
    yaml::{Body, Entry, MAX_DEPTH, Node},
};

const MAX_PAIRS: usize = 1000;

/// A mapping, in which a dotted key is a path. Each pair's number stands in for its line.
pub fn from_pairs(pairs: &[(String, Value)], diagnostics: &mut Diagnostics) -> Node {
    let mut root = Node { line: 0, body: Body::Map(Vec::new()) };
    if pairs.len() > MAX_PAIRS {
        diagnostics.error(0, format!("there are more options than the limit of {MAX_PAIRS}"));
    }
    for (line, (key, value)) in (1..).zip(pairs.iter().take(MAX_PAIRS)) {
        let path: Vec<&str> = key.split('.').collect();
        match node(value, line, path.len()) {
            Some(value) => {
                if !insert(&mut root, &path, value) {
                    diagnostics.error(line, format!("`{key}` is given twice"));
                }
            }
            None => {
                let message = format!("an option is nested deeper than the limit of {MAX_DEPTH}");
                diagnostics.error(line, message);
            }
        }
    }
    root
}

/// False if the path already has a value.
fn insert(parent: &mut Node, path: &[&str], value: Node) -> bool {
    let (Body::Map(entries), [key, rest @ ..]) = (&mut parent.body, path) else { return false };
    if let Some(entry) = entries.iter_mut().find(|entry| entry.key == *key) {
        return insert(&mut entry.value, rest, value);
    }
    let line = value.line;
    let entry = |key: &str, value| Entry { key: key.to_owned(), line, value };
    let wrap = |value, key: &&str| Node { line, body: Body::Map(vec![entry(key, value)]) };
    entries.push(entry(key, rest.iter().rfold(value, wrap)));
    true
}

/// `None` if it is too deep.
fn node(value: &Value, line: usize, depth: usize) -> Option<Node> {
    let inner = |value| node(value, line, depth + 1);
    let body = match value {
        _ if depth > MAX_DEPTH => return None,
        Value::Null => Body::Null,
        // SQL's users write both `cdc = true` and `cdc = 'true'`.
        Value::String(text) => {
            Body::Scalar { text: text.clone(), plain: matches!(text.as_str(), "true" | "false") }
        }
        Value::Bool(_) | Value::Number(_) => Body::Scalar { text: value.to_string(), plain: true },
        Value::Array(items) => Body::List(items.iter().map(inner).collect::<Option<_>>()?),
        Value::Object(fields) => {
            let entry = |(key, value): (&String, _)| {
                Some(Entry { key: key.clone(), line, value: inner(value)? })
            };
            Body::Map(fields.iter().map(entry).collect::<Option<_>>()?)
        }
    };
    Some(Node { line, body })
}
