//! A place in a JSON document, as users name it.

use std::fmt;

use noetl_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json_path::JsonPath;

use crate::{Options, Shape};

const MAX_BYTES: usize = 1000;
/// Parsing a JSONPath takes time in the power of how deep these nest.
const MAX_BRACKETS: usize = 12;
/// What starts the part of a JSONPath that may match any number of values.
const WILDCARDS: [&str; 4] = ["[*", ".*", "..", "[?"];

/// The default is the whole document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Path {
    /// Keys with dots between them, or a JSONPath of RFC 9535.
    Text(String),
    Keys(Vec<String>),
}

impl Default for Path {
    fn default() -> Self {
        Self::Keys(Vec::new())
    }
}

impl Options for Path {
    fn shape() -> Shape {
        Shape::Path
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Keys(keys) => f.write_str(&keys.join(".")),
        }
    }
}

impl Path {
    /// Its keys, or for a list the numbers of items. `None` if only [`Self::query`] can follow it.
    pub fn steps(&self) -> Option<Vec<&str>> {
        match self {
            Self::Keys(keys) => Some(keys.iter().map(String::as_str).collect()),
            // `$values` is a key, and `$.a.b` needs no more than `a.b`.
            Self::Text(text)
                if text.starts_with('$') && (text.contains(['[', '*']) || text.contains("..")) =>
            {
                None
            }
            Self::Text(text) => {
                Some(text.split('.').filter(|step| !matches!(*step, "" | "$")).collect())
            }
        }
    }

    /// Each key that the first steps may stand for, with how many they are. A key may have dots of
    /// its own, as `@odata.nextLink` does.
    pub fn first_keys(&self, steps: &[&str]) -> Vec<(String, usize)> {
        let most = if matches!(self, Self::Text(_)) { steps.len() } else { steps.len().min(1) };
        (1..=most).map(|count| (steps[..count].join("."), count)).collect()
    }

    pub fn query(&self) -> Result<JsonPath> {
        let text = self.to_string();
        if text.len() > MAX_BYTES || text.matches(['(', '?']).count() > MAX_BRACKETS {
            return Err(Error::invalid(format!(
                "a JSONPath has at most {MAX_BYTES} bytes, and {MAX_BRACKETS} filters and parentheses"
            )));
        }
        JsonPath::parse(&text)
            .map_err(|error| Error::invalid(format!("`{text}` is not a JSONPath: {error}")))
    }

    /// For a JSONPath with a wildcard or a filter: the place before the first.
    pub fn fixed_part(&self) -> Option<Self> {
        let text = self.to_string();
        let starts = (1..text.len()).filter(|at| {
            text.get(*at..).is_some_and(|rest| WILDCARDS.iter().any(|own| rest.starts_with(own)))
        });
        // One inside quotes leaves no JSONPath before it.
        starts.map(|at| Self::Text(text[..at].to_owned())).find(|part| part.query().is_ok())
    }
}
