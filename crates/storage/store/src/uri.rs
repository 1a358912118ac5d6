//! Refs: `noetl://execution/<execution>/<result or manifest>/<name>/<id>`.
//!
//! The execution and the name are percent-encoded, so any text stays one path segment. Python's
//! refs are not encoded and have shorter ids, so a ref that is read is taken as it is.

use std::fmt;

use noetl_core::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{legacy, payload::sha256};

const SCHEME: &str = "noetl://";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MAX_NAME_BYTES: usize = 512;
const MAX_URI_BYTES: usize = 3200;
/// Leaves room within a file name's 255 bytes.
const MAX_KEY_BYTES: usize = 200;
const ID_DIGITS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RefKind {
    Result,
    Manifest,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Uri(String);

impl Uri {
    pub(crate) fn new(execution: &str, kind: RefKind, name: &str, id: u64) -> Result<Self> {
        let kind = if kind == RefKind::Manifest { "manifest" } else { "result" };
        let (folder, name) = (execution_path(execution)?, encode("name", name)?);
        Ok(Self(format!("{SCHEME}{folder}{kind}/{name}/{id:0ID_DIGITS$x}")))
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        if legacy::is_legacy(text) {
            return Err(legacy::deprecation(text));
        }
        if text.len() > MAX_URI_BYTES || text.strip_prefix(SCHEME).is_none_or(str::is_empty) {
            let start: String = text.chars().take(80).collect();
            return Err(Error::invalid(format!(
                "`{start}` is not a ref such as noetl://execution/42/result/fetch/9f1c02ab"
            )));
        }
        Ok(Self(text.to_owned()))
    }

    /// What follows the scheme.
    pub(crate) fn path(&self) -> &str {
        &self.0[SCHEME.len()..]
    }

    pub(crate) fn is_manifest(&self) -> bool {
        self.path().split('/').nth(2) == Some("manifest")
    }

    /// Whether this NoETL made the ref, rather than the Python one.
    pub(crate) fn is_native(&self) -> bool {
        ends_in_native_id(&self.python_key())
    }

    pub(crate) fn python_key(&self) -> String {
        self.path().replace('/', "_")
    }

    /// The result's key in NATS or a bucket: the Python NoETL's key if every store accepts that,
    /// and else one made from a hash.
    pub(crate) fn storage_key(&self) -> String {
        let key = self.python_key();
        if key.len() <= MAX_KEY_BYTES && is_plain_key(&key) {
            return key;
        }
        let id = key.rsplit('_').next().unwrap_or_default();
        format!("encoded_{}_{id}", sha256(self.0.as_bytes()))
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The prefix that the paths of an execution's refs share.
pub(crate) fn execution_path(execution: &str) -> Result<String> {
    Ok(format!("execution/{}/", encode("execution", execution)?))
}

pub(crate) fn ends_in_native_id(key: &str) -> bool {
    let id = key.rsplit('_').next().unwrap_or_default();
    id.len() == ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether `key` is both a valid NATS key and one segment of a path.
pub(crate) fn is_plain_key(key: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_=".contains(&byte);
    key.split('.').all(|token| !token.is_empty() && token.bytes().all(plain))
}

fn encode(what: &str, text: &str) -> Result<String> {
    if text.is_empty() || text.len() > MAX_NAME_BYTES || text.contains('\0') {
        return Err(Error::invalid(format!(
            "a result's {what} is 1 to {MAX_NAME_BYTES} bytes of text, with no NUL"
        )));
    }
    Ok(match text {
        "." | ".." => text.replace('.', "%2E"),
        _ => utf8_percent_encode(text, ESCAPED).to_string(),
    })
}
