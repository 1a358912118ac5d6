//! The mistakes in a playbook or a statement, collected so that they are all reported at once.

use std::{collections::BTreeMap, fmt};

use noetl_core::{Error, Result};

const MAX_SHOWN: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    line: usize,
    message: String,
    hint: Option<String>,
}

impl Diagnostic {
    pub fn hint(&mut self, hint: impl fmt::Display) {
        self.hint = Some(hint.to_string());
    }
}

#[derive(Clone, Debug)]
pub struct Diagnostics {
    file_name: String,
    has_lines: bool,
    errors: Vec<Diagnostic>,
}

impl Diagnostics {
    pub fn new(file_name: &str) -> Self {
        Self { file_name: file_name.to_owned(), has_lines: true, errors: Vec::new() }
    }

    /// For input that has no lines. Their numbers then only put the errors in order.
    pub fn without_lines(name: &str) -> Self {
        Self { has_lines: false, ..Self::new(name) }
    }

    /// Adds an error, to which the caller may add a hint.
    pub fn error(&mut self, line: usize, message: impl fmt::Display) -> &mut Diagnostic {
        self.errors.push(Diagnostic { line, message: message.to_string(), hint: None });
        self.errors.last_mut().expect("one was just added")
    }

    pub fn is_empty(&self) -> bool {
        self.errors.is_empty()
    }

    pub fn len(&self) -> usize {
        self.errors.len()
    }

    /// One `Invalid` error that lists them all, in line order.
    pub fn into_result(mut self) -> Result<()> {
        if self.errors.is_empty() {
            return Ok(());
        }
        self.errors.sort_by_key(|error| error.line);
        self.errors.dedup();
        let mut lines = Vec::new();
        if self.errors.len() > 1 {
            lines.push(format!("{} has {} errors", self.file_name, self.errors.len()));
        }
        for error in self.errors.iter().take(MAX_SHOWN) {
            let line = if self.has_lines { format!(":{}", error.line) } else { String::new() };
            lines.push(format!("{}{line}: {}", self.file_name, error.message));
            lines.extend(error.hint.iter().map(|hint| format!("  hint: {hint}")));
        }
        if self.errors.len() > MAX_SHOWN {
            lines.push(format!("and {} more", self.errors.len() - MAX_SHOWN));
        }
        Err(Error::invalid(lines.join("\n")))
    }
}

/// Takes the errors of the rules that span one step's keys, and gives each its key's line.
pub struct Report<'a> {
    pub diagnostics: &'a mut Diagnostics,
    /// The line of each key that was written, those of the step's `tool` included.
    pub lines: &'a BTreeMap<String, usize>,
    /// The step's own line, for an error about a key that was not written.
    pub line: usize,
}

impl Report<'_> {
    /// Whether the user wrote this key, even if its value was refused.
    pub fn has(&self, key: &str) -> bool {
        self.lines.contains_key(key)
    }

    pub fn error(&mut self, key: &str, message: impl fmt::Display, hint: impl fmt::Display) {
        let line = self.lines.get(key).copied().unwrap_or(self.line);
        self.diagnostics.error(line, message).hint(hint);
    }
}

/// The name that `typed` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String = typed.to_lowercase().chars().take(100).collect();
    names
        .into_iter()
        .filter(|name| name.len() <= 200)
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|(distance, name)| *distance <= name.len().max(typed.len()).div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}

/// A hint that offers the nearest name, or else lists the choices.
pub fn choices(typed: &str, names: &[&str]) -> String {
    match nearest(typed, names.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if names.is_empty() => "there is nothing to choose from".to_owned(),
        None => format!("the choices are `{}`", names[..names.len().min(30)].join("`, `")),
    }
}
