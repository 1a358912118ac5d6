//! YAML as a tree whose nodes know their lines, with limits on size, depth and alias expansion.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use saphyr_parser::{Event, Parser, ScalarStyle, Span};
use serde_json::Value;

use crate::Diagnostics;

pub const MAX_PLAYBOOK_BYTES: usize = 1 << 20;
pub(crate) const MAX_DEPTH: usize = 64;
/// What the tree may weigh once aliases are expanded: its text, plus `NODE_WEIGHT` a node.
const MAX_WEIGHT: usize = 16 << 20;
const NODE_WEIGHT: usize = 64;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    Null,
    /// `plain` if it has no quotes, and so may be a number or a boolean.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Node,
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        match &self.body {
            Body::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.body {
            Body::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn items(&self) -> &[Node] {
        match &self.body {
            Body::List(items) => items,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    /// What it is, for an error message.
    pub(crate) fn describe(&self) -> String {
        match &self.body {
            Body::Null => "nothing".to_owned(),
            Body::Scalar { text, .. } => format!("`{}`", text.chars().take(40).collect::<String>()),
            Body::List(_) => "a list".to_owned(),
            Body::Map(_) => "a mapping".to_owned(),
        }
    }

    pub(crate) fn to_json(&self) -> Value {
        match &self.body {
            Body::Null => Value::Null,
            Body::Scalar { text, plain: true } => typed(text).unwrap_or(text.as_str().into()),
            Body::Scalar { text, .. } => text.as_str().into(),
            Body::List(items) => items.iter().map(Node::to_json).collect(),
            Body::Map(entries) => {
                entries.iter().map(|entry| (entry.key.clone(), entry.value.to_json())).collect()
            }
        }
    }

    /// Its weight and its depth.
    fn measure(&self) -> (usize, usize) {
        let values = self.entries().iter().map(|entry| (entry.key.len(), &entry.value));
        let children = self.items().iter().map(|item| (0, item)).chain(values);
        let own = NODE_WEIGHT + self.text().map_or(0, str::len);
        children.fold((own, 0), |(weight, depth), (key, child)| {
            let inner = child.measure();
            (weight + key + inner.0, depth.max(inner.1 + 1))
        })
    }
}

/// A boolean, or a number that loses no digit: `007` and a 30-digit id stay text.
fn typed(text: &str) -> Option<Value> {
    match text {
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        _ => {
            let number: serde_json::Number = text.parse().ok()?;
            let digits = text.bytes().filter(u8::is_ascii_digit).count();
            (!number.is_f64() || digits <= 15 || number.to_string() == text).then(|| number.into())
        }
    }
}

/// The one document in the text, unless it cannot be read at all.
pub fn read(text: &str, diagnostics: &mut Diagnostics) -> Option<Node> {
    if text.len() > MAX_PLAYBOOK_BYTES {
        diagnostics.error(1, "the playbook is larger than the limit of 1 MB");
        return None;
    }
    let events = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    Reader { events, anchors: HashMap::new(), weight: 0, diagnostics }.document()
}

/// A playbook's `metadata.name`, or else a name made from that of its file.
pub fn playbook_name(root: &Node, file_name: &str) -> String {
    let given = root.get("metadata").and_then(|metadata| metadata.get("name")?.text());
    given.map(str::to_owned).unwrap_or_else(|| {
        let stem = Path::new(file_name).file_stem().unwrap_or("playbook".as_ref());
        let mut stem: String = stem.to_string_lossy().trim().into();
        stem.truncate(stem.floor_char_boundary(63));
        stem.trim().replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "_")
    })
}

struct Reader<'a> {
    events: Parser<'a, saphyr_parser::StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    weight: usize,
    diagnostics: &'a mut Diagnostics,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Option<Node> {
        let mut root = Node { line: 1, body: Body::Null };
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Some(root),
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, span) => match self.node(event, span, 0)? {
                    Node { body: Body::Null, .. } => {}
                    node if matches!(root.body, Body::Null) => root = node,
                    node => return self.refuse(node.line, "a playbook is one YAML document"),
                },
            }
        }
    }

    fn next(&mut self) -> Option<(Event<'a>, Span)> {
        let event = self.events.next_event()?.map_err(|error| {
            let (line, column) = (error.marker().line(), error.marker().col() + 1);
            let message = format!("not valid YAML at column {column}: {}", error.info());
            self.diagnostics.error(line, message).hint(
                "check the indentation, and put quotes around text that holds `: ` or starts with `{{`",
            );
        });
        event.ok()
    }

    fn refuse<T>(&mut self, line: usize, message: &str) -> Option<T> {
        self.diagnostics.error(line, message);
        None
    }

    fn check_limits(&mut self, line: usize, weight: usize, depth: usize) -> Option<()> {
        self.weight += weight;
        if depth > MAX_DEPTH {
            return self.refuse(line, "the YAML is nested deeper than the limit of 64 levels");
        }
        if self.weight > MAX_WEIGHT {
            return self.refuse(line, "with its aliases, the YAML expands past the limit of 16 MB");
        }
        Some(())
    }

    fn node(&mut self, event: Event<'_>, span: Span, depth: usize) -> Option<Node> {
        // A block of text starts below its `|` or `>`.
        let block =
            matches!(event, Event::Scalar(_, ScalarStyle::Literal | ScalarStyle::Folded, ..));
        let line = span.start.line() + usize::from(block);
        self.check_limits(line, NODE_WEIGHT, depth)?;
        let (body, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let plain = style == ScalarStyle::Plain && tag.is_none_or(|t| t.suffix != "str");
                match &*text {
                    "" | "~" | "null" | "Null" | "NULL" if plain => (Body::Null, anchor),
                    _ => (Body::Scalar { text: text.into_owned(), plain }, anchor),
                }
            }
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) if self.anchors.contains_key(&anchor) => {
                let (weight, inner_depth) = self.anchors[&anchor].measure();
                self.check_limits(line, weight, depth + inner_depth)?;
                (self.anchors[&anchor].body.clone(), 0)
            }
            _ => return self.refuse(line, "an alias refers to the node that holds it"),
        };
        let node = Node { line, body };
        if anchor != 0 {
            self.check_limits(line, node.measure().0, 0)?;
            self.anchors.insert(anchor, node.clone());
        }
        Some(node)
    }

    fn list(&mut self, depth: usize) -> Option<Body> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Some(Body::List(items)),
                (event, span) => items.push(self.node(event, span, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Option<Body> {
        let (mut entries, mut merged, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
        loop {
            let (event, span) = self.next()?;
            if event == Event::MappingEnd {
                entries.extend(merged.into_iter().filter(|e: &Entry| keys.insert(e.key.clone())));
                return Some(Body::Map(entries));
            }
            let Node { line, body } = self.node(event, span, depth)?;
            let (event, span) = self.next()?;
            let value = self.node(event, span, depth)?;
            match body {
                Body::Scalar { text, plain: true } if text == "<<" => {
                    let maps = value.items().iter().chain([&value]);
                    merged.extend(maps.flat_map(Node::entries).cloned());
                }
                Body::Scalar { text, .. } if keys.insert(text.clone()) => {
                    entries.push(Entry { key: text, line, value });
                }
                Body::Scalar { text, .. } => {
                    self.diagnostics.error(line, format!("`{text}` is given twice"));
                }
                _ => {
                    let hint = "put quotes around a template that starts a value: \"{{ … }}\"";
                    self.diagnostics.error(line, "a key must be a name").hint(hint);
                    return None;
                }
            }
        }
    }
}
