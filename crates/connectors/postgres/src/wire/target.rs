//! Where to connect and as whom, from a URL, a `key=value` string or a JSON credential.

use std::{collections::HashMap, sync::Arc};

use noetl_connect::{Environment, guard};
use noetl_core::{Context, Credential, Error, Result, Secret, Settings};
use percent_encoding::percent_decode_str;
use url::Url;

/// Each setting's libpq name, then its other names in a JSON credential.
const FIELDS: [&[&str]; 12] = [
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
    &["channel_binding"],
    &["target_session_attrs"],
];

/// Settings that make a connection safer in libpq, and that are not here, each with the values that
/// ask for nothing.
const UNSUPPORTED: [(&str, &[&str]); 10] = [
    ("gssencmode", &["disable", "prefer"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("ssl_max_protocol_version", &["TLSv1.3"]),
    ("ssl_min_protocol_version", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("sslcertmode", &["allow"]),
    ("sslcrl", &[]),
    ("sslcrldir", &[]),
    ("sslnegotiation", &["postgres"]),
    ("sslpassword", &[]),
];
/// Settings with their values.
const CHOICES: [(&str, &[&str]); 5] = [
    ("sslmode", &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ("ssl", &["true", "false"]),
    ("requiressl", &["1", "0"]),
    ("channel_binding", &["disable", "prefer", "require"]),
    ("target_session_attrs", &["any", "read-write", "read-only", "primary", "standby"]),
];

#[derive(Clone)]
pub(crate) struct Target {
    pub(super) values: HashMap<String, Secret>,
    /// Each is a name, an address or the folder of a Unix socket, with a port. They are tried in turn.
    pub(super) servers: Vec<(String, u16)>,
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
        self.servers
            .iter()
            .try_for_each(|(host, _)| guard::check_credential(auth, credential, host))?;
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
        let known = UNSUPPORTED.iter().chain(&CHOICES).map(|(name, _)| *name);
        values.extend(known.filter_map(|name| Some((name.to_owned(), credential.field(&[name])?))));
        let mut target = Self { values, servers: Vec::new(), guarded_by: None };
        let ports: Vec<_> = target.get("port").unwrap_or_default().split(',').collect();
        let server = |(index, host): (usize, &str)| {
            let port = ports.get(index).unwrap_or(&ports[0]);
            let port = if port.is_empty() { Ok(5432) } else { port.parse() };
            let host = if host.is_empty() { "localhost" } else { host.trim_matches(['[', ']']) };
            Ok((host.to_owned(), port.map_err(|_| Error::failed("its port is not a number"))?))
        };
        let hosts = target.get("host").unwrap_or_default().split(',');
        target.servers = hosts.enumerate().map(server).collect::<Result<_>>()?;
        target.check().map(|()| target)
    }

    /// Refuses what it would otherwise ignore, and so connect less safely than was asked.
    fn check(&self) -> Result<()> {
        let is_other = |(name, allowed): &&(&str, &[&str])| {
            self.get(name).is_some_and(|value| !allowed.contains(&value))
        };
        if let Some((name, _)) = UNSUPPORTED.iter().find(is_other) {
            return Err(Error::failed(format!("its `{name}` is not supported")));
        }
        if let Some((name, allowed)) = CHOICES.iter().find(is_other) {
            return Err(Error::failed(format!(
                "its `{name}` must be one of {}",
                allowed.join(", ")
            )));
        }
        match self.get("sslcert").is_some() == self.get("sslkey").is_some() {
            true => Ok(()),
            false => Err(Error::failed("it needs both `sslcert` and `sslkey`, or neither")),
        }
    }

    pub(super) fn tls_mode(&self) -> &str {
        let is_required = self.get("ssl") == Some("true") || self.get("requiressl") == Some("1");
        match self.get("sslmode") {
            Some(mode) if !is_required || mode.starts_with("verify") => mode,
            _ if is_required || self.get("sslrootcert") == Some("system") => "require",
            _ => "prefer",
        }
    }

    pub(super) fn get(&self, setting: &str) -> Option<&str> {
        self.values.get(setting).map(Secret::expose)
    }

    pub(super) fn user(&self) -> &str {
        self.get("user").unwrap_or("postgres")
    }

    /// The same for two targets only if they are one database.
    pub(crate) fn database(&self) -> String {
        format!("{}/{}", self.place(), self.get("dbname").unwrap_or(self.user()))
    }

    /// What decides the rights and the settings of a session.
    pub(crate) fn session(&self) -> String {
        format!("{} {}", self.user(), self.get("options").unwrap_or_default())
    }

    /// For messages.
    pub(super) fn place(&self) -> String {
        let servers = self.servers.iter().map(|(host, port)| format!("{host}:{port}"));
        format!("PostgreSQL at {}", crate::names::list(servers))
    }
}

fn connection_string(credential: &Credential) -> Option<Secret> {
    match credential {
        Credential::Text(text) => Some(text.clone()),
        fields => fields.field(&["url", "dsn", "connection_string"]),
    }
}

fn from_url(text: &str) -> Option<Vec<(String, String)>> {
    // The parser takes just one host, so the list of them is cut out first.
    let (scheme, rest) = text.split_once("://")?;
    let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (user, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
    let url = Url::parse(&format!("{scheme}://{user}@host{rest}")).ok();
    let url = url.filter(|url| url.scheme().starts_with("postgres") && url.fragment().is_none())?;
    let servers = servers.split(',').map(|server| {
        server.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((server, ""))
    });
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.unzip();
    // What is no port here may be part of a password that was not escaped.
    ports.iter().all(|port| port.bytes().all(|digit| digit.is_ascii_digit())).then_some(())?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts = [
        ("host", Some(hosts.as_str())),
        ("port", Some(ports.as_str())),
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
