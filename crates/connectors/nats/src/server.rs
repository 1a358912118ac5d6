//! Which NATS servers a step uses, and the connection to them.

use async_nats::{
    ConnectErrorKind, ConnectOptions, ServerAddr,
    jetstream::{self, ErrorCode, context::GetStreamErrorKind, stream::Stream},
};
use noetl_connect::{Environment, guard};
use noetl_core::{Error, ErrorKind, Result};
use noetl_messages::Fields;
use noetl_options::{Options, Report};
use serde::{Deserialize, Serialize};

const FIELDS: &[&str] = &[
    "url",
    "username",
    "password",
    "token",
    "nkey",
    "credentials",
    "tls",
    "ca_file",
    "cert_file",
    "key_file",
];

#[derive(Clone, Options, Serialize, Deserialize)]
pub(crate) struct Server {
    /// The name of a credential, with the servers and their secrets.
    #[option(shape = Template, retune)]
    auth: Option<String>,
    /// The servers, if they need no secret; else NATS_URL.
    #[option(shape = Template, retune)]
    url: Option<String>,
}

pub(crate) fn unavailable(error: impl std::error::Error) -> Error {
    Error::with_causes(ErrorKind::Unavailable, &error).context("NATS")
}

impl Server {
    pub(crate) fn check(&self, report: &mut Report<'_>) {
        match &self.url {
            Some(_) if self.auth.is_some() => {
                report.error(
                    "url",
                    "`auth` has the servers already",
                    "remove `url`, or put it in the credential",
                );
            }
            Some(url) if url.contains('@') => {
                report.error(
                    "url",
                    "`url` must hold no secret",
                    "put it in a credential, and name that in `auth`",
                );
            }
            _ => {}
        }
    }

    pub(crate) fn credential(&self, environment: &Environment) -> Result<Option<Fields>> {
        self.auth.as_ref().map(|auth| Fields::read(environment, auth, FIELDS)).transpose()
    }

    fn settings(&self, environment: &Environment) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
        match (self.credential(environment)?, &self.url) {
            (Some(credential), _) => of_credential(&credential),
            (None, Some(url)) => noetl_net::nats_servers(
                "`url`",
                &environment.workload_scope().text(url)?,
                None,
                None,
            ),
            (None, None) if environment.settings.nats_url.is_none() => Err(Error::invalid(
                "no NATS server is named: give `url` or `auth`, or set NATS_URL",
            )),
            (None, None) => noetl_net::nats_of_settings(&environment.settings),
        }
    }

    /// The hosts and ports, with no secret.
    pub(crate) fn name(&self, environment: &Environment) -> Result<String> {
        Ok(names(&self.settings(environment)?.0))
    }

    pub(crate) async fn connect(&self, environment: &Environment) -> Result<jetstream::Context> {
        let (servers, options) = self.settings(environment)?;
        for server in &servers {
            // One server of several may be down, and its name gone.
            if let Err(error) =
                guard::resolve(&environment.settings, server.host(), server.port()).await
                && !error.is_transient()
            {
                return Err(error);
            }
        }
        let client = options.connect(servers.as_slice()).await.map_err(|error| {
            let kind = match error.kind() {
                ConnectErrorKind::Authentication
                | ConnectErrorKind::AuthorizationViolation
                | ConnectErrorKind::Tls => ErrorKind::Denied,
                _ => ErrorKind::Unavailable,
            };
            Error::with_causes(kind, &error).context(format!("NATS at {}", names(&servers)))
        })?;
        Ok(jetstream::new(client))
    }
}

fn names(servers: &[ServerAddr]) -> String {
    servers.iter().map(|own| format!("{}:{}", own.host(), own.port())).collect::<Vec<_>>().join(",")
}

fn of_credential(credential: &Fields) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
    let text = |field: &str| credential.get(field).map(|value| value.expose().to_owned());
    let place = format!("credential `{}`", credential.name);
    let user = text("username").or_else(|| text("token"));
    let (servers, mut options) = noetl_net::nats_servers(
        &place,
        credential.require("url")?.expose(),
        user,
        text("password"),
    )?;
    servers.iter().try_for_each(|server| credential.check_host(server.host()))?;
    if let Some(seed) = text("nkey") {
        options = options.nkey(seed);
    }
    if let Some(file) = text("credentials") {
        let unreadable = |_| {
            Error::invalid(format!("`credentials` of {place} is not the text of a .creds file"))
        };
        options = options.credentials(&file).map_err(unreadable)?;
    }
    let has_files = ["ca_file", "cert_file"].iter().any(|field| text(field).is_some());
    if let Some(path) = text("ca_file") {
        options = options.add_root_certificates(path.into());
    }
    if text("cert_file").or_else(|| text("key_file")).is_some() {
        let [cert, key] = ["cert_file", "key_file"].map(|field| credential.require(field));
        options = options.add_client_certificate(cert?.expose().into(), key?.expose().into());
    }
    Ok((servers, options.require_tls(credential.flag("tls")?.unwrap_or(false) || has_files)))
}

pub(crate) async fn find_stream(jetstream: &jetstream::Context, name: &str) -> Result<Stream> {
    jetstream.get_stream(name).await.map_err(|error| match error.kind() {
        GetStreamErrorKind::JetStream(own) if own.error_code() == ErrorCode::STREAM_NOT_FOUND => {
            Error::not_found(format!("NATS has no stream `{name}`"))
        }
        GetStreamErrorKind::EmptyName | GetStreamErrorKind::InvalidStreamName => {
            Error::invalid(format!("`{name}` cannot be the name of a stream"))
        }
        _ => unavailable(error),
    })
}
