//! Names and values in SQL text.

use std::fmt;

use noetl_core::{Error, Result};

/// PostgreSQL cuts a longer name short without a word.
const LONGEST_NAME: usize = 63;

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// For a session with `standard_conforming_strings`.
pub(crate) fn literal(text: impl fmt::Display) -> String {
    format!("'{}'", text.to_string().replace('\'', "''"))
}

pub(crate) fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

pub(crate) fn check_length(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > LONGEST_NAME {
        return Err(Error::invalid(format!(
            "`{name}` is no name for PostgreSQL, which takes 1 to {LONGEST_NAME} bytes"
        )));
    }
    Ok(())
}

/// A short name of lower-case letters and digits that no other text gives.
pub(crate) fn derived(prefix: &str, text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    format!("{prefix}_{}", hex::encode(&digest.as_ref()[..12]))
}

/// Displays as quoted SQL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TableName {
    pub(crate) schema: Option<String>,
    pub(crate) name: String,
}

impl TableName {
    /// Reads `name` or `schema.name` as SQL does. A part that SQL could not read bare, such as
    /// `Order Lines`, is taken as it is written.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let mut quoted = false;
        let parts = text.split(|c| {
            quoted ^= c == '"';
            c == '.' && !quoted
        });
        let part = |part: &str| {
            let name = match part.strip_prefix('"').and_then(|part| part.strip_suffix('"')) {
                Some(inner) => inner.replace("\"\"", "\""),
                None if part.chars().all(|c| c.is_alphanumeric() || "_$".contains(c)) => {
                    part.to_ascii_lowercase()
                }
                None => part.to_owned(),
            };
            check_length(&name).map(|()| name)
        };
        let mut parts = parts.map(str::trim).map(part).collect::<Result<Vec<_>>>()?;
        match (parts.pop(), parts.pop(), parts.pop()) {
            (Some(name), schema, None) => Ok(Self { schema, name }),
            _ => Err(Error::invalid(format!("table `{text}` is not `name` or `schema.name`"))),
        }
    }

    /// The SQL for its OID, which is NULL if there is no such table.
    pub(crate) fn oid(&self) -> String {
        format!("to_regclass({})", literal(self))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(f, "{}.", quote(schema))?;
        }
        f.write_str(&quote(&self.name))
    }
}
