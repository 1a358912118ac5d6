//! TLS as libpq's `sslmode` asks for it.

use std::{env, path::Path, sync::Arc};

use noetl_core::{Error, Result};
use rustls::{
    ClientConfig, crypto,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use super::{
    Target,
    certificate::{Verifier, binding_digest},
    connection::Stream,
};

const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

/// Also gives the digest of the server's certificate, for channel binding.
pub(super) async fn negotiate(
    mut socket: TcpStream,
    host: &str,
    target: &Target,
) -> Result<(Box<dyn Stream>, Option<Vec<u8>>)> {
    let mode = target.tls_mode();
    if mode == "disable" {
        return Ok((Box::new(socket), None));
    }
    let mut request = bytes::BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(Error::unavailable)?;
    match socket.read_u8().await.map_err(Error::unavailable)? {
        b'S' => {}
        b'N' if matches!(mode, "allow" | "prefer") => return Ok((Box::new(socket), None)),
        b'N' => return Err(Error::failed(format!("sslmode is {mode}, but the server has no TLS"))),
        b'E' => return Err(Error::unavailable("the server takes no connection now")),
        _ => return Err(Error::failed("what answers there is not PostgreSQL")),
    }
    let name = ServerName::try_from(host.to_owned()).map_err(Error::failed)?;
    match TlsConnector::from(Arc::new(config(target, mode)?)).connect(name, socket).await {
        Ok(stream) => {
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let digest = certificate.and_then(|certificate| binding_digest(certificate));
            Ok((Box::new(stream), digest))
        }
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => Err(Error::denied(error)),
        Err(error) => Err(Error::unavailable(error)),
    }
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| Error::failed(format!("certificates in {path}: {error}")))
}

fn config(target: &Target, mode: &str) -> Result<ClientConfig> {
    let system = || {
        let usual =
            || SYSTEM_ROOTS.into_iter().find(|path| Path::new(path).exists()).map(str::to_owned);
        env::var("SSL_CERT_FILE")
            .ok()
            .or_else(usual)
            .ok_or_else(|| Error::failed("set sslrootcert"))
    };
    let roots = match target.get("sslrootcert") {
        Some("system") => Some(system()?),
        Some(path) => Some(path.to_owned()),
        None => mode.starts_with("verify").then(system).transpose()?,
    };
    let roots = roots.map(|path| certificates(&path)).transpose()?;
    // Deprecated only for lacking post-quantum key exchange; every TLS library here is built on it.
    #[allow(deprecated)]
    let provider = Arc::new(crypto::ring::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let checks_name = mode == "verify-full" || target.get("sslrootcert") == Some("system");
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(Error::internal)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { roots, checks_name, algorithms }));
    let Some((chain, key)) = target.get("sslcert").zip(target.get("sslkey")) else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_file(key)
        .map_err(|_| Error::failed(format!("{key} has no PEM key")))?;
    builder.with_client_auth_cert(certificates(chain)?, key).map_err(Error::failed)
}
