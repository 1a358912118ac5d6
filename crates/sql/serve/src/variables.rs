//! A session's identity and settings.

mod known;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arrow::array::AsArray;
use noetl_core::{Error, Result};
use noetl_pb::{SessionContext, SessionSetting};
use noetl_types::{DateOrder, Locale, Type, Zone};
use parking_lot::Mutex;

pub(crate) use self::known::{
    DEFAULT_ISOLATION, DEFAULT_READ_ONLY, IDLE_TIMEOUT, ISOLATION, MAX_STALENESS, READ_ONLY,
    REPORTED,
};
use self::known::{FIXED, HONOURED, SERVER_VERSION};

const MAX_SETTINGS: usize = 256;
const MAX_SETTING_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Isolation {
    ReadCommitted,
    #[default]
    RepeatableRead,
    Serializable,
}

impl Isolation {
    pub(crate) fn name(self) -> &'static str {
        ["read committed", "repeatable read", "serializable"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase().replace("uncommitted", "committed");
        let found = [Self::ReadCommitted, Self::RepeatableRead, Self::Serializable]
            .into_iter()
            .find(|own| own.name() == name);
        found.ok_or_else(|| invalid_value(ISOLATION, &name, "an isolation level"))
    }
}

/// What a query's functions have done to its session. They run on other threads.
#[derive(Default)]
pub(crate) struct Effects {
    /// Calls of `set_config` that are yet to be applied: a name, a value, and whether it is local.
    pub settings: Vec<(String, String, bool)>,
    pub notices: Vec<String>,
    /// The last value from each sequence, by its id. Under 0 is the last of all.
    pub last_values: BTreeMap<u64, i64>,
}

#[derive(Clone, Default)]
pub(crate) struct Variables {
    /// The name that it logged in with.
    pub user: String,
    /// The role that it logged in as, and the one whose privileges it has now. Either is empty for
    /// the administrator.
    pub login_role: String,
    pub role: String,
    pub database: String,
    pub process_id: i32,
    pub temporary_schema: String,
    /// Where names are looked for: in its temporary schema, and then where the setting says.
    pub search_path: Vec<String>,
    pub locale: Locale,
    pub statement_timeout: Option<Duration>,
    /// For a session that sends nothing while it has a transaction block or a portal open.
    pub idle_timeout: Option<Duration>,
    pub max_staleness: Option<Duration>,
    pub default_read_only: bool,
    pub default_isolation: Isolation,
    /// The current transaction's modes, once it has its own.
    pub transaction_read_only: Option<bool>,
    pub transaction_isolation: Option<Isolation>,
    pub effects: Arc<Mutex<Effects>>,
    /// What the client has set.
    values: BTreeMap<String, Vec<String>>,
}

impl Variables {
    pub(crate) fn new(user: &str, role: &str, database: &str, process_id: i32) -> Self {
        let (user, database, login_role) = (user.into(), database.into(), role.to_owned());
        let mut new =
            Self { user, role: role.into(), login_role, database, process_id, ..Self::default() };
        for name in [IDLE_TIMEOUT, MAX_STALENESS, "search_path"] {
            new.set(name, &[]).expect("a default is valid");
        }
        new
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
            role: self.role.clone(),
            temporary_schema: self.temporary_schema.clone(),
        }
    }

    pub(crate) fn from_context(context: &SessionContext) -> Result<Self> {
        let mut variables =
            Self::new(&context.user, &context.role, &context.database, context.process_id);
        variables.set_temporary_schema(context.temporary_schema.clone());
        for setting in &context.settings {
            variables.set(&setting.name, &setting.values)?;
        }
        variables.transaction_read_only = Some(context.read_only);
        Ok(variables)
    }

    pub(crate) fn set_temporary_schema(&mut self, schema: String) {
        self.search_path[0].clone_from(&schema);
        self.temporary_schema = schema;
    }

    pub(crate) fn current_user(&self) -> &str {
        if self.role.is_empty() { &self.user } else { &self.role }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.transaction_read_only.unwrap_or(self.default_read_only)
    }

    pub(crate) fn isolation(&self) -> Isolation {
        self.transaction_isolation.unwrap_or(self.default_isolation)
    }

    /// Whether the client wants messages of this level, which is `notice` or `warning`.
    pub(crate) fn shows(&self, level: &str) -> bool {
        let least = self
            .values
            .get("client_min_messages")
            .map(|values| values.concat().to_ascii_lowercase());
        !matches!((least.as_deref(), level), (Some("error"), _) | (Some("warning"), "notice"))
    }

    /// What the client has set a setting to, as `set` takes it.
    pub(crate) fn given(&self, name: &str) -> Vec<String> {
        self.values.get(name).cloned().unwrap_or_default()
    }

    pub(crate) fn version() -> String {
        format!("PostgreSQL {SERVER_VERSION} (NoETL {})", env!("CARGO_PKG_VERSION"))
    }

    /// The first schema that the setting names.
    pub(crate) fn current_schema(&self) -> &str {
        self.search_path[1..]
            .iter()
            .find(|schema| *schema != "$user")
            .map_or(noetl_catalog::PUBLIC, String::as_str)
    }

    pub(crate) fn all(&self) -> BTreeMap<String, String> {
        let known = HONOURED.iter().chain(&FIXED).map(|(name, _)| name.to_ascii_lowercase());
        known
            .chain(self.values.keys().cloned())
            .filter_map(|name| Some((name.clone(), self.get(&name).ok()?)))
            .collect()
    }

    pub(crate) fn get(&self, name: &str) -> Result<String> {
        let (name, switch) = (name.to_ascii_lowercase(), |on| if on { "on" } else { "off" });
        Ok(match name.as_str() {
            "timezone" => return Ok(self.locale.zone.to_string()),
            "datestyle" => return Ok(format!("ISO, {}", self.locale.date_order.name())),
            DEFAULT_READ_ONLY => switch(self.default_read_only),
            READ_ONLY => switch(self.is_read_only()),
            DEFAULT_ISOLATION => self.default_isolation.name(),
            ISOLATION => self.isolation().name(),
            "is_superuser" => switch(self.role.is_empty()),
            "session_authorization" => &self.user,
            "role" if self.role == self.login_role => "none",
            "role" => &self.role,
            _ => match self.values.get(&name) {
                Some(values) => return Ok(values.join(", ")),
                None => known::default_of(&name).ok_or_else(|| unrecognized(&name))?,
            },
        }
        .to_owned())
    }

    /// Sets a value, or with none goes back to the default. It answers with a notice if the setting
    /// has no effect here.
    pub(crate) fn set(&mut self, name: &str, values: &[String]) -> Result<Option<String>> {
        let name = name.to_ascii_lowercase();
        let value = if values.is_empty() {
            known::default_of(&name).unwrap_or_default().to_owned()
        } else {
            values.join(", ")
        };
        if let Some((name, fixed)) = FIXED.iter().find(|known| known.0.eq_ignore_ascii_case(&name))
        {
            if known::means(&value, fixed) {
                return Ok(None);
            }
            return Err(Error::invalid(format!("{name} is always {fixed}, and cannot be {value}"))
                .with_sqlstate("0A000"));
        }
        let is_new = !values.is_empty() && !self.values.contains_key(&name);
        if is_new && self.values.len() >= MAX_SETTINGS
            || name.len() + value.len() > MAX_SETTING_BYTES
        {
            return Err(Error::exhausted(format!(
                "a session keeps at most {MAX_SETTINGS} settings of {MAX_SETTING_BYTES} bytes"
            )));
        }
        let (mut notice, mut kept) = (None, values.to_vec());
        match name.as_str() {
            "search_path" => {
                self.search_path = [std::slice::from_ref(&self.temporary_schema), values].concat()
            }
            "statement_timeout" => self.statement_timeout = time_limit(&name, &value)?,
            "timezone" => self.locale.zone = Zone::of_setting(&value)?,
            "datestyle" => {
                self.locale.date_order = date_order(&value)?.unwrap_or(self.locale.date_order);
                kept.push(self.locale.date_order.name().to_owned());
            }
            IDLE_TIMEOUT => self.idle_timeout = time_limit(&name, &value)?,
            MAX_STALENESS => self.max_staleness = time_limit(&name, &value)?,
            // The latter of each comes here only at start-up, when there is no transaction.
            DEFAULT_READ_ONLY | READ_ONLY => self.default_read_only = boolean(&name, &value)?,
            DEFAULT_ISOLATION | ISOLATION => self.default_isolation = Isolation::named(&value)?,
            "role" | "session_authorization" | "is_superuser" => {
                return Err(Error::invalid(format!("{name} cannot be set here: use SET ROLE"))
                    .with_sqlstate("55P02"));
            }
            "application_name" | "client_min_messages" => {}
            // Floats are always shown with the fewest digits that read back exactly.
            "extra_float_digits" if value.parse::<i8>().is_ok_and(|digits| digits > 0) => {}
            _ if known::is_idle(&name) => {
                notice = (!matches!(value.as_str(), "" | "0" | "off"))
                    .then(|| format!("{name} has no effect in NoETL"));
            }
            _ if name.contains('.') && !name.starts_with("noetl.") => {}
            _ => return Err(unrecognized(&name)),
        }
        match values.is_empty() {
            true => self.values.remove(&name),
            false => self.values.insert(name, kept),
        };
        Ok(notice)
    }
}

/// A setting's text, as start-up and `set_config` give it, in the parts that `SET` would have.
pub(crate) fn values_of(name: &str, text: &str) -> Vec<String> {
    match name {
        "search_path" => {
            text.split(',').map(|schema| schema.trim().trim_matches('"').into()).collect()
        }
        _ => vec![text.into()],
    }
}

fn unrecognized(name: &str) -> Error {
    Error::invalid(format!("unrecognized configuration parameter \"{name}\""))
        .with_sqlstate("42704")
}

fn invalid_value(name: &str, text: &str, wanted: &str) -> Error {
    Error::invalid(format!("{name}: \"{text}\" is not {wanted}")).with_sqlstate("22023")
}

/// `None` if the style says nothing of the order.
fn date_order(style: &str) -> Result<Option<DateOrder>> {
    style.to_ascii_lowercase().split([',', ' ']).try_fold(None, |order, word| match word {
        "" | "iso" => Ok(order),
        "european" | "euro" => Ok(Some(DateOrder::Dmy)),
        "us" | "noneuropean" | "noneuro" => Ok(Some(DateOrder::Mdy)),
        "sql" | "postgres" | "german" => {
            Err(Error::invalid(format!("dates are always shown in the style ISO, not {word}"))
                .with_sqlstate("0A000"))
        }
        _ => DateOrder::named(word)
            .map(Some)
            .ok_or_else(|| invalid_value("DateStyle", style, "a date style")),
    })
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
        Err(_) => humantime::parse_duration(text)
            .map_err(|_| invalid_value(name, text, "a time such as 500ms or 2s"))?,
    };
    // PostgreSQL's own limit, which also keeps a deadline from overflowing.
    Ok((!duration.is_zero()).then_some(duration.min(Duration::from_millis(i32::MAX as u64))))
}
