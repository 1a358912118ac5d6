//! The connection to the NATS server that the settings name, and the streams that NoETL keeps there.

use async_nats::{
    Client, ConnectOptions, ServerAddr,
    jetstream::{self, stream},
};
use noetl_core::{Error, ErrorKind, Result, Settings};
use percent_encoding::percent_decode_str;

/// A user and password in `NATS_URL` count where `NATS_USER` and `NATS_PASSWORD` are not set.
pub async fn connect_nats(settings: &Settings) -> Result<Client> {
    let (servers, options) = nats_of_settings(settings)?;
    let connected = options.connect(servers.as_slice()).await;
    connected.map_err(|error| Error::with_causes(ErrorKind::Unavailable, &error).context("NATS"))
}

pub fn nats_of_settings(settings: &Settings) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
    let urls = settings.nats_url.as_ref().ok_or_else(|| Error::failed("NATS_URL is not set"))?;
    let password = settings.nats_password.as_ref().map(|password| password.expose().to_owned());
    nats_servers("NATS_URL", urls.expose(), settings.nats_user.clone(), password)
}

/// The servers in a list of URLs, and how to sign in. A user with no password is a token.
pub fn nats_servers(
    place: &str,
    urls: &str,
    user: Option<String>,
    password: Option<String>,
) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
    let servers = (urls.split(',').map(|url| url.trim().parse()))
        .collect::<Result<Vec<ServerAddr>, _>>()
        .map_err(|_| Error::invalid(format!("{place} is not a URL such as nats://host:4222")))?;
    let in_url = |part: fn(&ServerAddr) -> Option<&str>| {
        Some(percent_decode_str(part(servers.first()?)?).decode_utf8_lossy().into_owned())
    };
    let user = user.or_else(|| in_url(ServerAddr::username));
    let options = match (user, password.or_else(|| in_url(ServerAddr::password))) {
        (Some(user), Some(password)) => ConnectOptions::with_user_and_password(user, password),
        (Some(token), None) => ConnectOptions::with_token(token),
        (None, _) => ConnectOptions::new(),
    };
    Ok((servers, options.name("noetl")))
}

/// Opens a JetStream stream, and creates it if it is missing. The settings for replicas and size
/// apply to an existing stream too; where they are not set, it keeps its own.
pub async fn ensure_stream(
    jetstream: &jetstream::Context,
    settings: &Settings,
    config: stream::Config,
) -> Result<()> {
    let with_settings = |config: stream::Config| stream::Config {
        num_replicas: settings.nats_replicas.map_or(config.num_replicas, usize::from),
        max_bytes: settings.nats_max_bytes.unwrap_or(config.max_bytes),
        ..config
    };
    let place = format!("NATS stream {}", config.name);
    let failure = |error: &dyn std::error::Error| {
        let error = Error::with_causes(ErrorKind::Unavailable, error).context(&place);
        if error.message().contains("max bytes") {
            Error::failed(format!("{error}: set NOETL_NATS_MAX_BYTES"))
        } else {
            error
        }
    };
    let opened = jetstream.get_or_create_stream(with_settings(config)).await;
    let current = opened.map_err(|error| failure(&error))?.cached_info().config.clone();
    let wanted = with_settings(current.clone());
    if wanted != current {
        jetstream.update_stream(wanted).await.map_err(|error| failure(&error))?;
        tracing::info!("changed the replicas or the size limit of {place}");
    }
    Ok(())
}
