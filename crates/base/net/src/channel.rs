//! Outgoing gRPC connections. They connect on first use, and look the name up again whenever they
//! reconnect, so a peer may come back at another IP address.

use std::time::Duration;

use noetl_core::{Error, ErrorKind, Result, version::Version};
use tokio::time::timeout;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, ClientTlsConfig, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES, Security, traceparent};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

const VERSION_METADATA: &str = "noetl-version";

/// What a generated client is built on. Clones share one connection.
pub type Channel = InterceptedService<transport::Channel, CallMetadata>;

/// The version of the process that made a call.
pub fn version_of<T>(request: &Request<T>) -> Version {
    let text = request.metadata().get(VERSION_METADATA).and_then(|text| text.to_str().ok());
    Version::advertised(text.unwrap_or_default())
}

/// Adds the token, the version and the current trace to each call.
#[derive(Clone)]
pub struct CallMetadata {
    authorization: Option<AsciiMetadataValue>,
    version: AsciiMetadataValue,
}

impl Interceptor for CallMetadata {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        request.metadata_mut().insert(VERSION_METADATA, self.version.clone());
        let parent = traceparent().parse::<AsciiMetadataValue>();
        if let Some(parent) = parent.ok().filter(|parent| !parent.is_empty()) {
            request.metadata_mut().insert("traceparent", parent);
        }
        Ok(request)
    }
}

impl Security {
    /// `address` is `HOST:PORT`. With no authority of our own, `https://` trusts the system's.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let tls = match &self.tls {
            Some(tls) => Some(tls.client.clone()),
            None if address.starts_with("https://") => {
                Some(ClientTlsConfig::new().with_native_roots())
            }
            None => None,
        };
        let authority = address.split_once("://").map_or(address, |(_, rest)| rest);
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{authority}"))
            .map_err(|_| Error::invalid(format!("`{address}` is not HOST:PORT")))?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if let Some(tls) = tls {
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
            let tls = tls.domain_name(host).timeout(CONNECT_TIMEOUT);
            endpoint = endpoint
                .tls_config(tls)
                .map_err(|error| Error::with_causes(ErrorKind::Invalid, &error).context(address))?;
        }
        let authorization = self.token().and_then(|token| {
            let mut value: AsciiMetadataValue =
                format!("Bearer {}", token.expose()).parse().ok()?;
            value.set_sensitive(true);
            Some(value)
        });
        let version = self.version().to_string().parse().map_err(Error::internal)?;
        let metadata = CallMetadata { authorization, version };
        Ok(InterceptedService::new(endpoint.connect_lazy(), metadata))
    }
}

/// Fails unless the server at the other end answers soon.
pub async fn probe(channel: Channel) -> Result<()> {
    let mut health = HealthClient::new(channel);
    match timeout(PROBE_TIMEOUT, health.check(HealthCheckRequest::default())).await {
        Ok(answer) => answer.map(drop).map_err(|status| Error::unavailable(status.message())),
        Err(_) => Err(Error::unavailable("there was no answer")),
    }
}
