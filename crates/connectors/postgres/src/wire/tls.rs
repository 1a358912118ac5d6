//! TLS as libpq's `sslmode` asks for it.

use std::{env, path::Path, sync::Arc};

use noetl_core::{Error, Result};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use super::{Target, connection::Stream};

const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub(super) async fn negotiate(mut socket: TcpStream, target: &Target) -> Result<Box<dyn Stream>> {
    let mode = target.get("sslmode").unwrap_or("prefer");
    match mode {
        "disable" => return Ok(Box::new(socket)),
        "allow" | "prefer" | "require" | "verify-ca" | "verify-full" => {}
        _ => {
            return Err(Error::failed(
                "sslmode is disable, prefer, require, verify-ca or verify-full",
            ));
        }
    }
    let mut request = bytes::BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(Error::unavailable)?;
    match socket.read_u8().await.map_err(Error::unavailable)? {
        b'S' => {}
        b'N' if matches!(mode, "allow" | "prefer") => return Ok(Box::new(socket)),
        b'N' => return Err(Error::failed(format!("sslmode is {mode}, but the server has no TLS"))),
        b'E' => return Err(Error::unavailable("the server takes no connection now")),
        _ => return Err(Error::failed("what answers there is not PostgreSQL")),
    }
    let name = ServerName::try_from(target.host().to_owned()).map_err(Error::failed)?;
    match TlsConnector::from(Arc::new(config(target, mode)?)).connect(name, socket).await {
        Ok(stream) => Ok(Box::new(stream)),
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
    let roots = roots.map(|path| certificates(&path)).transpose()?.map(|certificates| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        roots
    });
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

/// With no roots it encrypts without knowing whom to, as `prefer` and `require` do in libpq.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots {
            Some(_) => {
                crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
            }
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.roots {
            Some(_) => {
                crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
            }
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
