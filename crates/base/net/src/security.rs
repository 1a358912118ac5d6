//! One process's token, certificates and version, and the rule about where it may listen.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use noetl_core::{
    Error, Result, Secret, Settings,
    version::{FEATURE_LEVEL, Version},
};
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, lookup_host};

use crate::{scram::Verifier, tls::Tls};

/// Gives a role's verifier by its name, or `None` if there is no such role.
type Roles = Arc<dyn Fn(&str) -> Option<String> + Send + Sync>;

/// The role that sent a request, among its extensions. It is empty for the administrator.
#[derive(Clone, Default)]
pub struct Caller(pub String);

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get().cloned().unwrap_or_default()
    }

    pub fn is_administrator(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone)]
pub struct Security {
    token: Option<Secret>,
    insecure: bool,
    roles: Option<Roles>,
    pub(crate) tls: Option<Arc<Tls>>,
    feature_level: u32,
}

impl Security {
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        // A token read from a file or a Secret often ends in a newline.
        let token = settings.api_token.as_ref().map(|token| token.expose().trim());
        let token = token.filter(|token| !token.is_empty());
        if token.is_some_and(|token| !token.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(Error::invalid("NOETL_API_TOKEN must be printable ASCII"));
        }
        let tls = Tls::load(settings)?.map(Arc::new);
        let Settings { insecure, feature_level, .. } = *settings;
        Ok(Self { token: token.map(Secret::new), insecure, roles: None, tls, feature_level })
    }

    /// For roles in one process: a token that nothing else on the machine knows, and no TLS.
    pub fn private() -> Self {
        let token = Secret::new(hex::encode(rand::random::<[u8; 24]>()));
        Self {
            token: Some(token),
            insecure: false,
            roles: None,
            tls: None,
            feature_level: FEATURE_LEVEL,
        }
    }

    pub fn with_feature_level(self, feature_level: u32) -> Self {
        Self { feature_level, ..self }
    }

    /// What every call from this process advertises.
    pub fn version(&self) -> Version {
        Version::own(self.feature_level)
    }

    /// For a listener that admits roles too.
    pub fn with_roles(
        self,
        roles: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { roles: Some(Arc::new(roles)), ..self }
    }

    pub fn token(&self) -> Option<&Secret> {
        self.token.as_ref()
    }

    /// This process's certificate, for a protocol that starts TLS itself.
    pub fn server_tls(&self) -> Option<Arc<rustls::ServerConfig>> {
        Some(self.tls.as_ref()?.server.as_ref()?.plain.clone())
    }

    pub async fn bind(&self, address: &str) -> Result<TcpListener> {
        if self.tls.as_ref().is_some_and(|tls| tls.server.is_none()) {
            return Err(Error::invalid(
                "NOETL_TLS_CA is set, so listening needs NOETL_TLS_CERT and NOETL_TLS_KEY too",
            ));
        }
        let resolved: Vec<_> = lookup_host(address)
            .await
            .map_err(|error| Error::invalid(format!("`{address}` is not HOST:PORT: {error}")))?
            .collect();
        let exposed = resolved.iter().any(|address| !address.ip().is_loopback());
        if exposed && self.token.is_none() && !self.insecure {
            return Err(Error::invalid(format!(
                "refusing to listen on {address} with no token: set NOETL_API_TOKEN, listen on \
                 127.0.0.1, or pass --insecure"
            )));
        }
        TcpListener::bind(resolved.as_slice())
            .await
            .map_err(|error| Error::failed(format!("cannot listen on {address}: {error}")))
    }

    /// Who sent a request. A role sends `NAME:PASSWORD`, as a bearer token or by Basic authentication.
    pub(crate) fn caller(&self, headers: &http::HeaderMap) -> Option<Caller> {
        let header = headers
            .get(http::header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = header.and_then(|(scheme, given)| match scheme.to_ascii_lowercase().as_str() {
            "bearer" => Some(given.to_owned()),
            "basic" => String::from_utf8(BASE64_STANDARD.decode(given).ok()?).ok(),
            _ => None,
        });
        let given = given.unwrap_or_default();
        if self
            .token
            .as_ref()
            .is_some_and(|token| given.as_bytes().ct_eq(token.expose().as_bytes()).into())
        {
            return Some(Caller::default());
        }
        let role = given
            .split_once(':')
            .and_then(|(name, password)| Some((name, password, self.roles.as_ref()?(name)?)));
        match role {
            Some((name, password, verifier)) => {
                Verifier::parse(&verifier)?.accepts(password).then(|| Caller(name.to_owned()))
            }
            None => self.token.is_none().then(Caller::default),
        }
    }
}
