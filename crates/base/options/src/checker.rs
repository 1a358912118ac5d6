//! Checks a tree against a shape, and turns it into the JSON that serde reads the options from. A
//! value that is wrong is reported and left out, so that checking can go on.

use std::time::Duration;

use noetl_types::Type;
use serde_json::{Map, Value, json};

use crate::{
    Diagnostics, Key, Path, Shape, choices, nearest, template,
    yaml::{Body, Entry, Node},
};

/// PostgreSQL's limit.
const MAX_NAME_BYTES: usize = 63;
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// What to write in place of a word of imperative NoETL. Each gives `None` for any other word.
#[derive(Clone, Copy)]
pub struct Replacements {
    pub key: fn(&str) -> Option<&'static str>,
    pub tool: fn(&str) -> Option<&'static str>,
}

pub struct Checker<'a> {
    pub diagnostics: &'a mut Diagnostics,
    pub replacements: Option<Replacements>,
    /// The names that templates may start with, in the step being checked.
    variables: Vec<&'static str>,
    /// The workload values that the templates so far cannot do without, each with its line.
    pub needs: Vec<(usize, String)>,
    /// The first line that named the retired tier `object`.
    pub retired_store_line: Option<usize>,
}

impl<'a> Checker<'a> {
    pub fn new(diagnostics: &'a mut Diagnostics) -> Self {
        Self {
            diagnostics,
            replacements: None,
            variables: Vec::new(),
            needs: Vec::new(),
            retired_store_line: None,
        }
    }

    /// Lets the templates that are checked next use the variables that this step has.
    pub fn allow_variables_of(&mut self, step: &Node) {
        let has = |key| step.get(key).is_some();
        let variables =
            [("workload", true), ("row", has("for_each")), ("cursor", has("incremental"))];
        self.variables = variables.iter().filter(|v| v.1).map(|v| v.0).collect();
    }

    /// The node's value, unless it is of no use. Errors call the node `key`.
    pub fn check(&mut self, key: &str, node: &Node, shape: &Shape) -> Option<Value> {
        let is_map = matches!(node.body, Body::Map(_));
        let is_list = matches!(node.body, Body::List(_));
        match shape {
            Shape::Mapping(keys) | Shape::Shorthand(keys) if is_map => {
                self.mapping(key, node, keys, false)
            }
            Shape::Shorthand(keys) if node.text().is_some() => {
                let first = keys.first()?;
                Some(json!({first.name: self.check(key, node, &first.shape)?}))
            }
            Shape::Tagged(kinds) if is_map => self.tagged(key, node, kinds),
            Shape::Tagged(_) if is_list && key == "tool" => {
                self.imperative(node.line, "a list of tools", "write each as a step of its own")
            }
            Shape::Data if is_map => Some(node.to_json()),
            Shape::TemplatedMap if is_map => Some(self.templated(node)),
            Shape::Templated => Some(self.templated(node)),
            Shape::RowsByStep if is_map => {
                let shape = Shape::List(Box::new(Shape::Data));
                let rows = |entry: &Entry| {
                    Some((entry.key.clone(), self.check(&entry.key, &entry.value, &shape)?))
                };
                Some(node.entries().iter().filter_map(rows).collect())
            }
            Shape::Steps if is_list => Some(Value::Null),
            Shape::List(item) if is_list => {
                let items: Vec<_> = node.items().iter().map(|n| self.check(key, n, item)).collect();
                items.into_iter().collect()
            }
            Shape::Path if node.text().is_some() => self.path(node),
            Shape::Texts | Shape::Path if is_list => {
                node.items().iter().map(|n| self.null_text(key, n)).collect()
            }
            Shape::Texts => Some(json!([self.null_text(key, node)?])),
            Shape::Names => self.names(key, node),
            Shape::OneStep if node.items().len() == 1 => {
                self.check(key, &node.items()[0], &Shape::Text)
            }
            Shape::Schema if is_list || is_map => self.schema(node),
            _ => match node.text().and_then(|text| self.scalar(node, text, shape)) {
                None => self.wrong(key, node, shape),
                value => value,
            },
        }
    }

    fn scalar(&mut self, node: &Node, text: &str, shape: &Shape) -> Option<Value> {
        match *shape {
            Shape::Text | Shape::OneStep => Some(text.into()),
            Shape::Template => {
                self.template(node.line, text);
                (!text.trim().is_empty()).then(|| text.into())
            }
            Shape::RowTemplate => {
                self.variables.push("row");
                let checked = self.scalar(node, text, &Shape::Template);
                self.variables.pop();
                checked
            }
            Shape::Name => is_name(text).then(|| text.into()),
            Shape::Bool => Some(node.to_json()).filter(Value::is_boolean),
            Shape::Count(min, max) => {
                text.parse::<u64>().ok().filter(|n| (min..=max).contains(n)).map(Value::from)
            }
            Shape::Duration => duration(text).map(|duration| json!(duration)),
            Shape::Period => duration(text).filter(|d| !d.is_zero()).map(|d| json!(d)),
            Shape::Lookback => match text.parse::<u64>() {
                Ok(count) => Some(count.into()),
                Err(_) => duration(text).map(|duration| json!(duration)),
            },
            Shape::Rate => {
                let (requests, per) = text.split_once('/')?;
                let requests = requests.trim().parse::<u32>().ok().filter(|n| *n > 0)?;
                let per = duration(per).or_else(|| duration(&format!("1{}", per.trim())));
                Some(json!({"requests": requests, "per": per.filter(|per| !per.is_zero())?}))
            }
            Shape::Size => size(text).map(Value::from),
            Shape::Delimiter => match text.as_bytes() {
                b"\\t" | b"tab" => Some("\t".into()),
                [byte] if !b"\"\r\n\0".contains(byte) => Some(text.into()),
                _ => None,
            },
            Shape::Tier(_) if text.eq_ignore_ascii_case("object") => {
                self.retired_store_line.get_or_insert(node.line);
                Some("disk".into())
            }
            Shape::Choice(words) | Shape::Tier(words) => {
                words.iter().find(|word| word.eq_ignore_ascii_case(text)).map(|word| json!(word))
            }
            _ => None,
        }
    }

    fn wrong(&mut self, key: &str, node: &Node, shape: &Shape) -> Option<Value> {
        let wanted = match shape {
            Shape::Choice(words) | Shape::Tier(words) => {
                let message = format!("`{key}` cannot be {}", node.describe());
                let hint = choices(node.text().unwrap_or_default(), words);
                self.diagnostics.error(node.line, message).hint(hint);
                return None;
            }
            Shape::Name => "a name of up to 63 letters, digits, spaces, `_` and `-`",
            Shape::OneStep => "the name of one step",
            Shape::Bool => "`true` or `false`",
            Shape::Count(min, max) => &format!("a whole number from {min} to {max}"),
            Shape::Duration => "a duration such as `500ms`, `30s` or `2h`",
            Shape::Period => "a duration above zero, such as `500ms`, `30s` or `2h`",
            Shape::Lookback => "a whole number, or a duration such as `1h`",
            Shape::Rate => "a rate such as `10/s` or `600/min`",
            Shape::Size => "a size from `1KB` to `4GB`, such as `128MB`",
            Shape::Path => "a dotted path, a list of keys, or a JSONPath",
            Shape::Delimiter => "one ASCII character",
            Shape::Schema => "a list of columns, such as `[{id: bigint}, {name: text}]`",
            Shape::Steps | Shape::List(_) => "a list",
            Shape::Text | Shape::Template | Shape::RowTemplate => "text",
            _ => "a mapping of keys to values",
        };
        let message = format!("`{key}` must be {wanted}, but is {}", node.describe());
        self.diagnostics.error(node.line, message);
        None
    }

    fn imperative(&mut self, line: usize, what: &str, instead: &str) -> Option<Value> {
        let message = format!("{what} belongs to imperative NoETL, and is not supported");
        self.diagnostics.error(line, message).hint(instead);
        None
    }

    fn tagged(&mut self, key: &str, node: &Node, kinds: &[(&str, Vec<Key>)]) -> Option<Value> {
        let names: Vec<&str> = kinds.iter().map(|(name, _)| *name).collect();
        let Some(kind) = node.get("kind") else {
            let message = format!("`{key}` has no `kind`");
            self.diagnostics.error(node.line, message).hint(choices("", &names));
            return None;
        };
        let word = kind.text().unwrap_or_default();
        let Some((name, keys)) = kinds.iter().find(|(name, _)| *name == word) else {
            if let Some(instead) = self.replacements.and_then(|known| (known.tool)(word)) {
                return self.imperative(kind.line, &format!("the `{word}` tool"), instead);
            }
            let message = format!("`{key}` cannot be of kind {}", kind.describe());
            self.diagnostics.error(kind.line, message).hint(choices(word, &names));
            return None;
        };
        let mut value = self.mapping(key, node, keys, true)?;
        value["kind"] = json!(name);
        Some(value)
    }

    fn mapping(&mut self, owner: &str, node: &Node, keys: &[Key], tagged: bool) -> Option<Value> {
        let mut checked = Map::new();
        let mut misspelt = Vec::new();
        for Entry { key, line, value } in node.entries() {
            match keys.iter().find(|known| known.name == key) {
                Some(known) if !known.required && matches!(value.body, Body::Null) => {}
                Some(known) => {
                    checked.extend(self.check(key, value, &known.shape).map(|v| (key.clone(), v)));
                }
                None if tagged && key == "kind" => {}
                None => {
                    if let Some(instead) = self.replacements.and_then(|known| (known.key)(key)) {
                        self.imperative(*line, &format!("`{key}`"), instead);
                        continue;
                    }
                    let names: Vec<&str> = keys.iter().map(|known| known.name).collect();
                    misspelt.extend(nearest(key, names.iter().copied()));
                    let message = format!("unknown key `{key}` in `{owner}`");
                    self.diagnostics.error(*line, message).hint(choices(key, &names));
                }
            }
        }
        let mut complete = true;
        for lacking in keys.iter().filter(|key| key.required && !checked.contains_key(key.name)) {
            complete = false;
            if node.get(lacking.name).is_none() && !misspelt.contains(&lacking.name) {
                let message = format!("`{owner}` has no `{}`", lacking.name);
                let hint = format!("add `{}`. {}", lacking.name, lacking.help);
                self.diagnostics.error(node.line, message).hint(hint);
            }
        }
        complete.then(|| checked.into())
    }

    /// A bare `NULL` is nothing to YAML, but in `null_values` it can only mean the word.
    fn null_text(&mut self, key: &str, node: &Node) -> Option<Value> {
        if matches!(node.body, Body::Null) {
            let message = format!("an item of `{key}` is YAML's null");
            self.diagnostics.error(node.line, message).hint("put it in quotes: \"NULL\"");
            return None;
        }
        self.check(key, node, &Shape::Text)
    }

    fn path(&mut self, node: &Node) -> Option<Value> {
        let path = Path::Text(node.text()?.to_owned());
        if path.steps().is_none()
            && let Err(error) = path.query()
        {
            self.diagnostics.error(node.line, error.message().to_owned());
            return None;
        }
        Some(json!(path))
    }

    fn names(&mut self, key: &str, node: &Node) -> Option<Value> {
        let items = if node.items().is_empty() { std::slice::from_ref(node) } else { node.items() };
        let mut names = Vec::new();
        for item in items {
            let Some(name) = item.text() else {
                let message = format!("`{key}` must be a name, or a list of one or more names");
                self.diagnostics.error(item.line, message);
                return None;
            };
            if names.contains(&name) {
                self.diagnostics.error(item.line, format!("`{key}` lists `{name}` twice"));
            } else {
                names.push(name);
            }
        }
        Some(names.into())
    }

    fn schema(&mut self, node: &Node) -> Option<Value> {
        let mut entries: Vec<&Entry> = node.entries().iter().collect();
        for item in node.items() {
            if item.entries().is_empty() {
                return self.wrong("schema", item, &Shape::Schema);
            }
            entries.extend(item.entries());
        }
        if entries.is_empty() {
            self.diagnostics.error(node.line, "`schema` has no columns");
            return None;
        }
        let mut seen = std::collections::HashSet::new();
        let columns = entries.iter().map(|Entry { key, line, value }| {
            let problem = match value.text().map(str::parse::<Type>) {
                _ if !seen.insert(key) => "is listed twice".to_owned(),
                Some(Ok(parsed)) => return Some(json!({"name": key, "type": parsed.to_string()})),
                Some(Err(error)) => format!("has no usable type: {error}"),
                None => "has no type".to_owned(),
            };
            let error = self.diagnostics.error(*line, format!("column `{key}` {problem}"));
            match value.text().unwrap_or_default() {
                text if text.contains('(') && !text.contains(')') => {
                    error
                        .hint("inside braces, a type with a comma needs quotes: \"numeric(10,2)\"");
                }
                text => error.hint(choices(text, COMMON_TYPES)),
            }
            None
        });
        columns.collect::<Vec<_>>().into_iter().collect()
    }

    fn templated(&mut self, node: &Node) -> Value {
        let mut pending = vec![node];
        while let Some(node) = pending.pop() {
            self.template(node.line, node.text().unwrap_or_default());
            pending.extend(node.items().iter().chain(node.entries().iter().map(|e| &e.value)));
        }
        node.to_json()
    }

    fn template(&mut self, line: usize, text: &str) {
        let names = template::names(text).unwrap_or_else(|error| {
            self.diagnostics.error(line, format!("the template is not valid: {error}"));
            Default::default()
        });
        let conditional =
            ["default", "| d(", "defined", "{%", " if "].iter().any(|w| text.contains(w));
        for name in names {
            let root = name.split('.').next().unwrap_or_default();
            if !self.variables.contains(&root) {
                let hint = match root {
                    "row" => "`row` needs `for_each` on a source".to_owned(),
                    "cursor" => "`cursor` needs `incremental` on a source".to_owned(),
                    "env" => "templates see no environment: use --set, or `auth`".to_owned(),
                    _ => format!("a value of the workload is written `workload.{root}`"),
                };
                self.diagnostics.error(line, format!("`{root}` is not defined here")).hint(hint);
            } else if root == "workload" && !conditional {
                self.needs.push((line, name));
            }
        }
    }
}

const COMMON_TYPES: &[&str] = &[
    "text",
    "boolean",
    "smallint",
    "integer",
    "bigint",
    "numeric",
    "real",
    "double precision",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "interval",
    "uuid",
    "jsonb",
    "bytea",
];

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.trim() == text
        && text.chars().all(|c| c.is_alphanumeric() || " _-".contains(c))
}

/// A bare number is seconds.
fn duration(text: &str) -> Option<Duration> {
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    parsed.filter(|duration| *duration <= MAX_DURATION)
}

/// A bare number is bytes, and a unit is 1,024 of the one before.
fn size(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let units = [&["", "b"][..], &["kb", "kib"], &["mb", "mib"], &["gb", "gib"]];
    let unit = text[number.len()..].to_ascii_lowercase();
    let power = units.iter().position(|names| names.contains(&unit.as_str()))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power as i32);
    Some(bytes as u64).filter(|bytes| (1 << 10..=4 << 30).contains(bytes))
}
