//! Named credentials. Plans and checkpoints hold only the name; the value is read where it is used.

use std::{convert::Infallible, env, fmt, fs, io, path::PathBuf, str::FromStr};

use serde_json::{Map, Value};

use crate::{Context, Error, Result};

/// Text that must reach no log or error. It prints as `***`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::new(text))
    }
}

/// A connection URL or token, or a JSON object.
#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    Text(Secret),
    Fields(Map<String, Value>),
}

impl Credential {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.starts_with('{') {
            return Ok(Self::Text(Secret::new(text)));
        }
        // The parser's own message could quote the secret.
        serde_json::from_str(text).map(Self::Fields).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            Error::failed(format!("credential `{name}` is not JSON: line {line}, column {column}"))
        })
    }

    /// The first of these fields that is set, as text.
    pub fn field(&self, names: &[&str]) -> Option<Secret> {
        let Self::Fields(fields) = self else { return None };
        names.iter().find_map(|name| match fields.get(*name)? {
            Value::Null => None,
            Value::String(text) => Some(Secret::new(text)),
            other => Some(Secret::new(other.to_string())),
        })
    }

    /// Whether the credential may be sent to `host`. One with a `hosts` list is limited to those
    /// names, where `*.a.com` stands for any name under `a.com`.
    pub fn allows_host(&self, host: &str) -> bool {
        let Self::Fields(fields) = self else { return true };
        let Some(hosts) = fields.get("hosts") else { return true };
        let host = host.to_ascii_lowercase();
        let listed = hosts.as_array().map_or(std::slice::from_ref(hosts), Vec::as_slice);
        listed.iter().filter_map(Value::as_str).map(str::to_ascii_lowercase).any(|allowed| {
            match allowed.strip_prefix('*') {
                Some(suffix) if suffix.starts_with('.') => host.ends_with(suffix),
                _ => host == allowed,
            }
        })
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// Finds credentials in the environment, then in a folder.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    dir: Option<PathBuf>,
}

impl Credentials {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { dir }
    }

    pub fn get(&self, name: &str) -> Result<Credential> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        if name.is_empty() || name.starts_with('.') || !name.chars().all(plain) {
            return Err(Error::invalid(
                "`auth` takes the name of a credential: letters, digits, `_`, `-` and `.`",
            ));
        }
        let variable = format!("NOETL_CREDENTIAL_{}", name.to_uppercase().replace(['-', '.'], "_"));
        if let Ok(text) = env::var(&variable) {
            return Credential::parse(name, &text);
        }
        if let Some(path) = self.dir.as_ref().map(|dir| dir.join(name)) {
            match fs::read_to_string(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                read => return Credential::parse(name, &read.context(path.display())?),
            }
        }
        Err(Error::not_found(format!(
            "credential `{name}` is not set: set {variable}, or put a file `{name}` in \
             NOETL_CREDENTIALS_DIR"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_tied_to_its_hosts() {
        let tied = Credential::parse("api", r#"{"hosts": ["a.test", "*.b.test"]}"#).unwrap();
        let allowed = ["A.test", "x.b.test", "b.test", "xb.test"].map(|h| tied.allows_host(h));
        assert_eq!(allowed, [true, true, false, false]);
    }

    #[test]
    fn errors_quote_no_secret() {
        let broken = Credential::parse("api", r#"{"token": hunter2}"#).unwrap_err();
        let pasted = Credentials::default().get("postgres://u:hunter2@db/x").unwrap_err();
        assert!(!format!("{broken} {pasted}").contains("hunter2"));
    }
}
