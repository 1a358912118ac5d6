//! A session's settings. `search_path` and `statement_timeout` take effect. A few are fixed, and the
//! rest are only remembered, so that drivers can set what they like.

use std::{collections::BTreeMap, time::Duration};

use noetl_core::{Error, Result};

use crate::catalog::PUBLIC;

/// The PostgreSQL whose behaviour and catalogs clients should expect.
const SERVER_VERSION: &str = "15.0";
const MAX_SETTINGS: usize = 256;
const MAX_SETTING_BYTES: usize = 4096;

/// Fixed settings that a client is told of when it connects.
pub(crate) const REPORTED: [(&str, &str); 8] = [
    ("server_version", SERVER_VERSION),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

const FIXED: [(&str, &str); 5] = [
    ("server_version_num", "150000"),
    ("transaction_isolation", "read committed"),
    ("default_transaction_isolation", "read committed"),
    ("bytea_output", "hex"),
    ("max_identifier_length", "63"),
];

const DEFAULTS: [(&str, &str); 7] = [
    ("application_name", ""),
    ("client_min_messages", "notice"),
    ("extra_float_digits", "1"),
    ("max_index_keys", "32"),
    ("search_path", PUBLIC),
    ("statement_timeout", "0"),
    ("transaction_read_only", "off"),
];

#[derive(Clone, Default)]
pub(crate) struct Variables {
    pub user: String,
    pub database: String,
    pub process_id: i32,
    pub search_path: Vec<String>,
    pub statement_timeout: Option<Duration>,
    values: BTreeMap<String, String>,
}

impl Variables {
    pub(crate) fn new(user: &str, database: &str, process_id: i32) -> Self {
        Self { user: user.into(), database: database.into(), process_id, ..Self::default() }
    }

    pub(crate) fn version() -> String {
        format!("PostgreSQL {SERVER_VERSION} (NoETL {})", env!("CARGO_PKG_VERSION"))
    }

    pub(crate) fn current_schema(&self) -> &str {
        self.search_path.iter().find(|schema| *schema != "$user").map_or(PUBLIC, String::as_str)
    }

    pub(crate) fn all(&self) -> BTreeMap<String, String> {
        let known = REPORTED.iter().chain(&FIXED).chain(&DEFAULTS);
        let known = known.map(|(name, value)| (name.to_ascii_lowercase(), value.to_string()));
        known.chain(self.values.clone()).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Result<String> {
        self.all().remove(&name.to_ascii_lowercase()).ok_or_else(|| {
            let message = format!("unrecognized configuration parameter \"{name}\"");
            Error::invalid(message).with_sqlstate("42704")
        })
    }

    /// Sets a value, or with none goes back to the default. It answers with a notice if the setting
    /// is fixed at something else.
    pub(crate) fn set(&mut self, name: &str, values: &[String]) -> Result<Option<String>> {
        let (name, value) = (name.to_ascii_lowercase(), values.join(", "));
        let mut fixed = REPORTED.iter().chain(&FIXED);
        if let Some((name, fixed)) = fixed.find(|known| known.0.eq_ignore_ascii_case(&name)) {
            let plain = |text: &str| text.replace(['-', ' '], "").to_ascii_lowercase();
            let same = plain(fixed).starts_with(&plain(&value));
            return Ok((!same).then(|| format!("{name} is always {fixed}")));
        }
        let is_new = !values.is_empty() && !self.values.contains_key(&name);
        if is_new && self.values.len() >= MAX_SETTINGS
            || name.len() + value.len() > MAX_SETTING_BYTES
        {
            return Err(Error::exhausted(format!(
                "a session keeps at most {MAX_SETTINGS} settings of {MAX_SETTING_BYTES} bytes"
            )));
        }
        match name.as_str() {
            "search_path" => self.search_path = values.to_vec(),
            "statement_timeout" => self.statement_timeout = timeout(&value)?,
            _ => {}
        }
        if values.is_empty() {
            self.values.remove(&name);
        } else {
            self.values.insert(name, value);
        }
        Ok(None)
    }
}

/// Milliseconds, or a number with a unit. 0 is no limit.
fn timeout(text: &str) -> Result<Option<Duration>> {
    let duration = match text.parse() {
        Ok(milliseconds) => Duration::from_millis(milliseconds),
        Err(_) if text.is_empty() => Duration::ZERO,
        Err(_) => humantime::parse_duration(text).map_err(|_| {
            let message =
                format!("statement_timeout: \"{text}\" is not a time such as 500ms or 2s");
            Error::invalid(message).with_sqlstate("22023")
        })?,
    };
    Ok((!duration.is_zero()).then_some(duration))
}
