//! Where a credential says a server is, and how to connect to it.

use std::{collections::HashMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use mysql_async::{ClientIdentity, Conn, DriverError, IoError, OptsBuilder, SslOpts};
use noetl_connect::{Environment, guard};
use noetl_core::{Context, Credential, Error, Result, Secret, Settings};
use percent_encoding::percent_decode_str;
use url::Url;

const SCHEMES: [&str; 2] = ["mysql", "mariadb"];
const TLS_FILES: [&str; 3] = ["ssl-ca", "ssl-cert", "ssl-key"];
/// The protocol's own limit. An event of the log can be larger than the server lets a client send.
const LARGEST_PACKET: usize = 1 << 30;
/// Times are read in UTC, and a reader that is held back is not taken for a dead one.
const SESSION: &str = "SET time_zone = '+00:00', net_write_timeout = 86400, \
    sql_select_limit = 18446744073709551615";
/// Too many connections, shutting down, broken links, lock waits, a killed query, a changed table.
const TRANSIENT_CODES: [u16; 15] =
    [1040, 1053, 1152, 1158, 1159, 1160, 1161, 1203, 1205, 1213, 1317, 1412, 1615, 1927, 4031];

#[derive(Clone)]
pub(crate) struct Server {
    host: String,
    port: u16,
    user: String,
    password: Secret,
    pub(crate) database: Option<String>,
    tls: Option<SslOpts>,
    /// A server that offers no TLS is used without.
    is_tls_optional: bool,
    settings: Arc<Settings>,
}

fn url_of(credential: &Credential) -> Option<Secret> {
    match credential {
        Credential::Text(text) => Some(text.clone()),
        fields => fields.field(&["url", "dsn", "connection_string"]),
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// What the URL's parameters ask for, and whether it is optional. They are the `mysql` client's.
fn tls_of(url: &Url) -> Result<(Option<SslOpts>, bool)> {
    let given: HashMap<_, _> = url.query_pairs().into_owned().collect();
    if given.keys().any(|key| key != "ssl-mode" && !TLS_FILES.contains(&key.as_str())) {
        let known = TLS_FILES.join(", ");
        return Err(Error::failed(format!("its URL may have no parameter but ssl-mode, {known}")));
    }
    let [ca, certificate, key] = TLS_FILES.map(|name| given.get(name).map(PathBuf::from));
    let default = if ca.is_some() { "VERIFY_IDENTITY" } else { "PREFERRED" };
    let mode = given.get("ssl-mode").map_or(default.into(), |mode| mode.to_uppercase());
    let identity = match (certificate, key) {
        (Some(certificate), Some(key)) => Some(ClientIdentity::new(certificate.into(), key.into())),
        (None, None) => None,
        _ => return Err(Error::failed("ssl-cert and ssl-key go together")),
    };
    let is_optional = mode == "PREFERRED" && identity.is_none();
    let tls = SslOpts::default().with_client_identity(identity);
    let tls = match (mode.as_str(), ca) {
        ("DISABLED", _) if given.len() > 1 => {
            return Err(Error::failed("ssl-mode=DISABLED would leave its other options unused"));
        }
        ("DISABLED", _) => return Ok((None, false)),
        ("PREFERRED" | "REQUIRED", None) => {
            tls.with_danger_accept_invalid_certs(true).with_danger_skip_domain_validation(true)
        }
        ("VERIFY_IDENTITY", Some(ca)) => {
            tls.with_root_certs(vec![ca.into()]).with_disable_built_in_roots(true)
        }
        ("VERIFY_IDENTITY", None) => tls,
        // The driver cannot check a certificate without its name, as VERIFY_CA would.
        _ => {
            return Err(Error::failed(
                "ssl-mode is DISABLED, PREFERRED or REQUIRED with no ssl-ca, or else VERIFY_IDENTITY",
            ));
        }
    };
    Ok((Some(tls), is_optional))
}

impl Server {
    pub(crate) fn of(auth: &str, environment: &Environment) -> Result<Self> {
        Self::parse(auth, &environment.credential(auth)?, environment.settings.clone())
    }

    pub(crate) fn is_named_by(credential: &Credential) -> bool {
        let has_scheme = |url: Secret| {
            url.expose().split_once("://").is_some_and(|(scheme, _)| SCHEMES.contains(&scheme))
        };
        url_of(credential).is_some_and(has_scheme)
    }

    /// No error quotes the URL, which may hold a password.
    pub(crate) fn parse(
        auth: &str,
        credential: &Credential,
        settings: Arc<Settings>,
    ) -> Result<Self> {
        let place = || format!("credential `{auth}`");
        let url = url_of(credential).and_then(|url| Url::parse(url.expose()).ok());
        let url = url.filter(|url| SCHEMES.contains(&url.scheme()) && url.has_host());
        let example = "it is not a URL such as mysql://user:password@host:3306/database";
        let url = url.ok_or_else(|| Error::failed(example)).with_context(place)?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        guard::check_credential(auth, credential, &host)?;
        let (tls, is_tls_optional) = tls_of(&url).with_context(place)?;
        let in_url = || Secret::new(decoded(url.password().unwrap_or_default()));
        Ok(Self {
            host,
            port: url.port().unwrap_or(3306),
            user: decoded(url.username()),
            password: credential.field(&["password"]).unwrap_or_else(in_url),
            database: Some(decoded(url.path().trim_matches('/'))).filter(|name| !name.is_empty()),
            tls,
            is_tls_optional,
            settings,
        })
    }

    pub(crate) fn silence_limit(&self) -> Duration {
        Duration::from_secs(self.settings.connection_timeout_s.into())
    }

    pub(crate) async fn connect(&self) -> Result<Conn> {
        let addresses = guard::resolve(&self.settings, &self.host, self.port).await?;
        let options = OptsBuilder::default()
            .ip_or_hostname(&self.host)
            .resolved_ips(Some(addresses.iter().map(|address| address.ip()).collect::<Vec<_>>()))
            .tcp_port(self.port)
            .user(Some(&self.user))
            .pass(Some(self.password.expose()))
            .db_name(self.database.as_ref())
            .prefer_socket(false)
            .tcp_keepalive(Some(self.silence_limit()))
            .max_allowed_packet(Some(LARGEST_PACKET))
            .init(vec![SESSION]);
        let connect = async {
            match Conn::new(options.clone().ssl_opts(self.tls.clone())).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if self.is_tls_optional =>
                {
                    Conn::new(options).await
                }
                connected => connected,
            }
        };
        let connected = tokio::time::timeout(self.silence_limit(), connect).await;
        let connected = connected.map_err(|_| Error::unavailable("it does not answer"));
        connected.and_then(|made| made.map_err(failure)).with_context(|| format!("MySQL at {self}"))
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let database = self.database.as_deref().unwrap_or_default();
        write!(formatter, "{}:{}/{database}", self.host, self.port)
    }
}

pub(crate) fn failure(error: mysql_async::Error) -> Error {
    use std::io::ErrorKind::{InvalidData, NotFound};
    match error {
        mysql_async::Error::Server(error) => {
            let message = format!("{} (MySQL error {})", error.message, error.code);
            match TRANSIENT_CODES.contains(&error.code) {
                true => Error::unavailable(message),
                false => Error::failed(message),
            }
        }
        // A certificate that is refused or missing.
        mysql_async::Error::Io(IoError::Io(error))
            if [InvalidData, NotFound].contains(&error.kind()) =>
        {
            Error::failed(format!("TLS or protocol error: {error}"))
        }
        mysql_async::Error::Io(IoError::Io(error)) => Error::unavailable(error),
        mysql_async::Error::Driver(DriverError::ConnectionClosed) => {
            Error::unavailable("MySQL closed the connection")
        }
        other => Error::failed(other),
    }
}

pub(crate) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
