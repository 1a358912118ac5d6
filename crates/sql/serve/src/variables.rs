//! A session's settings. Those with a field in `Variables` take effect. A few are fixed, and the rest
//! are only remembered, so that drivers can set what they like.

use std::{collections::BTreeMap, time::Duration};

use arrow::array::AsArray;
use noetl_catalog::PUBLIC;
use noetl_core::{Error, Result};
use noetl_proto::{SessionContext, SessionSetting};
use noetl_types::Type;

/// The PostgreSQL whose behaviour and catalogs clients should expect.
const SERVER_VERSION: &str = "15.0";
const MAX_SETTINGS: usize = 256;
const MAX_SETTING_BYTES: usize = 4096;

pub(crate) const READ_ONLY: &str = "transaction_read_only";
pub(crate) const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";
pub(crate) const MAX_STALENESS: &str = "noetl.max_staleness";
const IDLE_TIMEOUT: &str = "idle_in_transaction_session_timeout";
const DEFAULT_MAX_STALENESS: Duration = Duration::from_secs(60);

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

const DEFAULTS: [(&str, &str); 8] = [
    ("application_name", ""),
    ("client_min_messages", "notice"),
    ("extra_float_digits", "1"),
    ("max_index_keys", "32"),
    ("search_path", PUBLIC),
    ("statement_timeout", "0"),
    (IDLE_TIMEOUT, "0"),
    (MAX_STALENESS, "60s"),
];

#[derive(Clone, Default)]
pub(crate) struct Variables {
    pub user: String,
    pub database: String,
    pub process_id: i32,
    pub search_path: Vec<String>,
    pub statement_timeout: Option<Duration>,
    /// For a session that sends nothing while it has a transaction block or a portal open.
    pub idle_timeout: Option<Duration>,
    pub max_staleness: Option<Duration>,
    pub default_read_only: bool,
    /// The current transaction's access mode, once it has one of its own.
    pub transaction_read_only: Option<bool>,
    /// What the client has set.
    values: BTreeMap<String, Vec<String>>,
}

impl Variables {
    pub(crate) fn new(user: &str, database: &str, process_id: i32) -> Self {
        Self {
            user: user.into(),
            database: database.into(),
            process_id,
            max_staleness: Some(DEFAULT_MAX_STALENESS),
            ..Self::default()
        }
    }

    /// All that another worker needs to run a statement as this session would.
    pub(crate) fn to_context(&self) -> SessionContext {
        let setting = |(name, values)| SessionSetting { name, values };
        SessionContext {
            user: self.user.clone(),
            database: self.database.clone(),
            process_id: self.process_id,
            settings: self.values.clone().into_iter().map(setting).collect(),
            read_only: self.is_read_only(),
        }
    }

    pub(crate) fn from_context(context: &SessionContext) -> Result<Self> {
        let mut variables = Self::new(&context.user, &context.database, context.process_id);
        for setting in &context.settings {
            variables.set(&setting.name, &setting.values)?;
        }
        variables.transaction_read_only = Some(context.read_only);
        Ok(variables)
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.transaction_read_only.unwrap_or(self.default_read_only)
    }

    /// What the client has set a setting to, as `set` takes it.
    pub(crate) fn given(&self, name: &str) -> Vec<String> {
        self.values.get(name).cloned().unwrap_or_default()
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
        let given = self.values.iter().map(|(name, values)| (name.clone(), values.join(", ")));
        let modes = [(DEFAULT_READ_ONLY, self.default_read_only), (READ_ONLY, self.is_read_only())];
        let modes = modes.map(|(name, on)| (name.into(), if on { "on" } else { "off" }.into()));
        known.chain(given).chain(modes).collect()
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
            "statement_timeout" => self.statement_timeout = time_limit(&name, &value)?,
            IDLE_TIMEOUT => self.idle_timeout = time_limit(&name, &value)?,
            MAX_STALENESS if values.is_empty() => self.max_staleness = Some(DEFAULT_MAX_STALENESS),
            MAX_STALENESS => self.max_staleness = time_limit(&name, &value)?,
            DEFAULT_READ_ONLY => {
                self.default_read_only = !values.is_empty() && boolean(&name, &value)?
            }
            // It comes here only at start-up, when there is no transaction for it to apply to.
            READ_ONLY => return self.set(DEFAULT_READ_ONLY, values),
            _ => {}
        }
        if values.is_empty() {
            self.values.remove(&name);
        } else {
            self.values.insert(name, values.to_vec());
        }
        Ok(None)
    }
}

pub(crate) fn boolean(name: &str, text: &str) -> Result<bool> {
    let value = noetl_types::literal(&Type::Bool, Some(text)).map_err(|_| {
        Error::invalid(format!("{name}: \"{text}\" is neither on nor off")).with_sqlstate("22023")
    })?;
    Ok(value.as_boolean().value(0))
}

/// Milliseconds, or a number with a unit. 0 is no limit.
fn time_limit(name: &str, text: &str) -> Result<Option<Duration>> {
    let duration = match text.parse() {
        Ok(milliseconds) => Duration::from_millis(milliseconds),
        Err(_) if text.is_empty() => Duration::ZERO,
        Err(_) => humantime::parse_duration(text).map_err(|_| {
            let message = format!("{name}: \"{text}\" is not a time such as 500ms or 2s");
            Error::invalid(message).with_sqlstate("22023")
        })?,
    };
    // PostgreSQL's own limit, which also keeps a deadline from overflowing.
    Ok((!duration.is_zero()).then_some(duration.min(Duration::from_millis(i32::MAX as u64))))
}
