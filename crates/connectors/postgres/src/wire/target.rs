//! Where to connect and as whom, from a URL, a `key=value` string or a JSON credential.

use std::{collections::HashMap, sync::Arc};

use noetl_connect::{Environment, guard};
use noetl_core::{Context, Credential, Error, Result, Secret, Settings};
use percent_encoding::percent_decode_str;
use url::Url;

/// Each setting's libpq name, then its other names in a JSON credential.
const FIELDS: [&[&str]; 10] = [
    &["host", "db_host"],
    &["port", "db_port"],
    &["user", "username", "db_user"],
    &["password", "db_password"],
    &["dbname", "database", "db_name"],
    &["sslmode"],
    &["sslrootcert"],
    &["sslcert"],
    &["sslkey"],
    &["options"],
];

#[derive(Clone)]
pub(crate) struct Target {
    values: HashMap<String, Secret>,
    pub(super) port: u16,
    /// Absent for the operator's own database, which the rules for playbooks do not cover.
    pub(super) guarded_by: Option<Arc<Settings>>,
}

impl Target {
    pub(crate) fn of(auth: &str, environment: &Environment) -> Result<Self> {
        let credential = environment.credential(auth)?;
        let target = Self::parse(&credential).with_context(|| format!("credential `{auth}`"))?;
        target.guarded(auth, &credential, environment.settings.clone())
    }

    /// Puts it under the rules for playbooks.
    pub(crate) fn guarded(
        self,
        auth: &str,
        credential: &Credential,
        settings: Arc<Settings>,
    ) -> Result<Self> {
        guard::check_credential(auth, credential, self.host())?;
        Ok(Self { guarded_by: Some(settings), ..self })
    }

    /// Whether a credential is plainly for PostgreSQL. A JSON user and password could be for HTTP.
    pub(crate) fn is_named_by(credential: &Credential) -> bool {
        let Some(text) = connection_string(credential) else {
            let names = ["host", "db_host", "db_user", "dbname", "database", "db_name"];
            return credential.field(&names).is_some();
        };
        match text.expose().split_once("://") {
            Some((scheme, _)) => scheme.starts_with("postgres"),
            None => from_pairs(text.expose()).is_some_and(|pairs| {
                pairs.iter().any(|(key, _)| ["host", "user", "dbname"].contains(&key.as_str()))
            }),
        }
    }

    /// No error quotes the text, which may hold a password.
    pub(crate) fn parse(credential: &Credential) -> Result<Self> {
        let text = connection_string(credential);
        let pairs = match text.as_ref().map(Secret::expose) {
            Some(url) if url.contains("://") => from_url(url),
            Some(pairs) => from_pairs(pairs),
            None => Some(Vec::new()),
        };
        let pairs = pairs.ok_or_else(|| {
            Error::failed("it is not a URL such as postgres://user:password@host:5432/database")
        })?;
        let given = pairs.into_iter().filter(|pair| !pair.1.is_empty());
        let mut values: HashMap<_, _> =
            given.map(|(key, value)| (key, Secret::new(value))).collect();
        values.extend(
            FIELDS.iter().filter_map(|names| Some((names[0].to_owned(), credential.field(names)?))),
        );
        let port = values.get("port").map_or(Ok(5432), |port| port.expose().parse());
        let port = port.map_err(|_| Error::failed("its port is not a number"))?;
        Ok(Self { values, port, guarded_by: None })
    }

    pub(super) fn get(&self, setting: &str) -> Option<&str> {
        self.values.get(setting).map(Secret::expose)
    }

    /// A name, an address, or the folder of a Unix socket.
    pub(super) fn host(&self) -> &str {
        self.get("host").unwrap_or("localhost").trim_matches(['[', ']'])
    }

    pub(super) fn user(&self) -> &str {
        self.get("user").unwrap_or("postgres")
    }

    /// The same for two targets only if they are one database.
    pub(crate) fn database(&self) -> String {
        format!("{}/{}", self.place(), self.get("dbname").unwrap_or(self.user()))
    }

    /// For messages.
    pub(super) fn place(&self) -> String {
        format!("PostgreSQL at {}:{}", self.host(), self.port)
    }
}

fn connection_string(credential: &Credential) -> Option<Secret> {
    match credential {
        Credential::Text(text) => Some(text.clone()),
        fields => fields.field(&["url", "dsn", "connection_string"]),
    }
}

fn from_url(text: &str) -> Option<Vec<(String, String)>> {
    // A URL for a Unix socket may have a user and no host, which the parser refuses.
    let url = Url::parse(text).or_else(|_| Url::parse(&text.replacen("@/", "@localhost/", 1)));
    let url =
        url.ok().filter(|url| url.scheme().starts_with("postgres") && url.fragment().is_none())?;
    let port = url.port().map(|port| port.to_string());
    let parts = [
        ("host", url.host_str()),
        ("port", port.as_deref()),
        ("user", Some(url.username())),
        ("password", url.password()),
        ("dbname", url.path().strip_prefix('/')),
    ];
    let query = url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let pairs = parts.into_iter().filter_map(|(key, value)| Some((key, value?))).chain(query);
    pairs
        .map(|(key, value)| {
            Some((key.to_owned(), percent_decode_str(value).decode_utf8().ok()?.into()))
        })
        .collect()
}

/// `host=db user=me password='a b'`.
fn from_pairs(mut text: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.trim().is_empty() {
        let (key, rest) = text.split_once('=')?;
        let mut chars = rest.trim_start().chars();
        let quoted = chars.as_str().starts_with('\'') && chars.next().is_some();
        let mut value = String::new();
        while let Some(c) =
            chars.next().filter(|c| if quoted { *c != '\'' } else { !c.is_whitespace() })
        {
            value.push(if c == '\\' { chars.next()? } else { c });
        }
        pairs.push((key.trim().to_owned(), value));
        text = chars.as_str();
    }
    Some(pairs)
}
