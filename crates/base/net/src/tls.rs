//! Turns the PEM files in the settings into client and server configurations.

use std::{fmt::Display, fs, path::Path, sync::Arc};

use noetl_core::{Error, Result, Settings};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

pub(crate) struct Tls {
    pub(crate) client: ClientTlsConfig,
    /// Absent in a client that only knows the authority.
    pub(crate) server: Option<ServerTls>,
}

pub(crate) struct ServerTls {
    pub(crate) plain: Arc<ServerConfig>,
    pub(crate) http: Arc<ServerConfig>,
    /// Asks for a client certificate, which the calls between roles then insist on.
    pub(crate) grpc: Arc<ServerConfig>,
}

impl Tls {
    pub(crate) fn load(settings: &Settings) -> Result<Option<Self>> {
        let (authority_path, identity) =
            match (&settings.tls_ca, &settings.tls_cert, &settings.tls_key) {
                (None, None, None) => return Ok(None),
                (Some(authority), None, None) => (authority, None),
                (Some(authority), Some(chain), Some(key)) => (authority, Some((chain, key))),
                _ => {
                    return Err(Error::invalid(
                        "set NOETL_TLS_CERT, NOETL_TLS_KEY and NOETL_TLS_CA together; a client \
                         may set NOETL_TLS_CA alone",
                    ));
                }
            };
        let authority_pem = read(authority_path)?;
        let mut roots = RootCertStore::empty();
        for certificate in certificates(authority_path, &authority_pem)? {
            roots.add(certificate).map_err(unusable(authority_path))?;
        }
        let client = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority_pem));
        let Some((chain_path, key_path)) = identity else {
            return Ok(Some(Self { client, server: None }));
        };

        let (chain_pem, key_pem) = (read(chain_path)?, read(key_path)?);
        let chain = certificates(chain_path, &chain_pem)?;
        // The parser's own message could quote the key.
        let key = PrivateKeyDer::from_pem_slice(&key_pem)
            .map_err(|_| unusable(key_path)("it holds no PEM private key"))?;
        let provider = Arc::new(cryptography());
        let peers = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(unusable(authority_path))?;
        let configure = |verifier, protocols: &[&str]| -> Result<Arc<ServerConfig>> {
            let mut config = ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
                .map_err(Error::internal)?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key())
                .map_err(unusable(key_path))?;
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            Ok(Arc::new(config))
        };
        let server = ServerTls {
            plain: configure(WebPkiClientVerifier::no_client_auth(), &[])?,
            http: configure(WebPkiClientVerifier::no_client_auth(), &["h2", "http/1.1"])?,
            grpc: configure(peers, &["h2"])?,
        };
        let client = client.identity(Identity::from_pem(chain_pem, key_pem));
        Ok(Some(Self { client, server: Some(server) }))
    }
}

// Deprecated only for lacking post-quantum key exchange; every TLS library here is built on it.
#[allow(deprecated)]
pub(crate) fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(unusable(path))
}

fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(path)("it holds no PEM certificate"))
}

fn unusable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::invalid(format!("cannot use {} for TLS: {cause}", path.display()))
}
