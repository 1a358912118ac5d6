//! URIs of the removed NATS Object Store tier: finding them in text, and refusing them.

use std::{borrow::Cow, collections::BTreeMap, sync::LazyLock};

use noetl_core::Error;
use regex::bytes::{Captures, Regex};

/// A regular expression that both the `regex` crate and PostgreSQL accept.
pub(crate) const SCHEME_PATTERN: &str = "(?:nats_object|nats-obj)://";
pub(crate) const DEPRECATION: &str = "StorageDeprecationError";

/// A key cannot end in a dot, so a full stop after a URI is left out.
static URI: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(r"(?-u){SCHEME_PATTERN}[-\w]+/[-/=.\w]*[-/=\w]");
    Regex::new(&pattern).expect("the pattern is valid")
});

/// Splits a legacy URI into its bucket and its key.
pub(crate) fn split(uri: &str) -> Option<(&str, &str)> {
    uri.split_once("://").filter(|_| is_legacy(uri))?.1.split_once('/')
}

pub(crate) fn is_legacy(uri: &str) -> bool {
    uri.starts_with("nats_object://") || uri.starts_with("nats-obj://")
}

pub(crate) fn deprecation(uri: &str) -> Error {
    Error::failed(format!(
        "{DEPRECATION}: {uri} is in the NATS Object Store, which is no longer a tier. With NATS_URL \
         set, run `noetl store migrate FILE…` on the files that refer to it: that copies the object \
         to the cloud tier and rewrites the references"
    ))
}

/// Every `nats_object://` and `nats-obj://` URI in a text.
pub fn find_legacy_uris(text: &[u8]) -> Vec<String> {
    URI.find_iter(text).map(|uri| String::from_utf8_lossy(uri.as_bytes()).into_owned()).collect()
}

/// Replaces the URIs that have a new ref, and leaves every other byte as it is.
pub fn rewrite_legacy_uris<'a>(text: &'a [u8], refs: &BTreeMap<String, String>) -> Cow<'a, [u8]> {
    URI.replace_all(text, |uri: &Captures| {
        refs.get(&*String::from_utf8_lossy(&uri[0])).map_or(&uri[0], String::as_bytes).to_vec()
    })
}
