//! The mistakes in a playbook, collected so that they are all reported at once.

use std::fmt;

use noetl_core::{Error, Result};

const MAX_SHOWN: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub(crate) line: usize,
    pub(crate) message: String,
    pub(crate) hint: Option<String>,
}

impl Diagnostic {
    pub fn hint(&mut self, hint: impl fmt::Display) {
        self.hint = Some(hint.to_string());
    }
}

#[derive(Clone, Debug)]
pub struct Diagnostics {
    file_name: String,
    errors: Vec<Diagnostic>,
}

impl Diagnostics {
    pub fn new(file_name: &str) -> Self {
        Self { file_name: file_name.to_owned(), errors: Vec::new() }
    }

    /// Adds an error, to which the caller may add a hint.
    pub fn error(&mut self, line: usize, message: impl fmt::Display) -> &mut Diagnostic {
        self.errors.push(Diagnostic { line, message: message.to_string(), hint: None });
        self.errors.last_mut().expect("one was just added")
    }

    pub fn is_empty(&self) -> bool {
        self.errors.is_empty()
    }

    pub(crate) fn errors(&self) -> &[Diagnostic] {
        &self.errors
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
            lines.push(format!("{}:{}: {}", self.file_name, error.line, error.message));
            lines.extend(error.hint.iter().map(|hint| format!("  hint: {hint}")));
        }
        if self.errors.len() > MAX_SHOWN {
            lines.push(format!("and {} more", self.errors.len() - MAX_SHOWN));
        }
        Err(Error::invalid(lines.join("\n")))
    }
}

/// The name that `typed` is most likely a slip for, if any is close.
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
pub(crate) fn choices(typed: &str, names: &[&str]) -> String {
    match nearest(typed, names.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if names.is_empty() => "there is nothing to choose from".to_owned(),
        None => format!("the choices are `{}`", names[..names.len().min(30)].join("`, `")),
    }
}
