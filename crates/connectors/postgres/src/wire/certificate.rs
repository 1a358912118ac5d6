//! Checks a server's certificate as libpq does.
//!
//! That takes more than browsers do, and PostgreSQL's manual makes just those: a certificate that is
//! its own root, one of X.509 version 1, and one that names its host only as its common name.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_certificate::{CapturedX509Certificate, DigestAlgorithm};

/// The OID 2.5.29.17.
const ALTERNATIVE_NAMES: [u8; 3] = [85, 29, 17];

/// With no roots it encrypts without knowing whom to, as `prefer` and `require` do in libpq.
#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) roots: Option<Vec<CertificateDer<'static>>>,
    pub(super) checks_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

fn parse(certificate: &[u8]) -> Option<CapturedX509Certificate> {
    CapturedX509Certificate::from_der(certificate).ok()
}

/// As RFC 5929 defines `tls-server-end-point`.
pub(super) fn binding_digest(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = match parse(certificate)?.signature_algorithm()?.digest_algorithm()? {
        DigestAlgorithm::Sha1 => DigestAlgorithm::Sha256,
        other => other,
    };
    Some(algorithm.digest_data(certificate))
}

/// Whether it is itself a root, or has no extensions and is signed by a root that signed itself.
fn is_plainly_trusted(certificate: &[u8], roots: &[CertificateDer<'_>]) -> bool {
    let Some(own) = parse(certificate).filter(|own| own.time_constraints_valid(None)) else {
        return false;
    };
    let is_issuer = |root: CapturedX509Certificate| {
        root.subject_is_issuer()
            && root.time_constraints_valid(None)
            && root.subject_name() == own.issuer_name()
            && own.verify_signed_by_certificate(&root).is_ok()
    };
    roots.iter().any(|root| **root == *certificate)
        || own.iter_extensions().next().is_none()
            && roots.iter().filter_map(|root| parse(root)).any(is_issuer)
}

fn has_common_name(certificate: &[u8], host: &str) -> bool {
    let Some(own) = parse(certificate) else { return false };
    let is_host = |name: String| match name.strip_prefix("*.").zip(host.split_once('.')) {
        Some((domain, (_, own_domain))) => domain.eq_ignore_ascii_case(own_domain),
        None => name.eq_ignore_ascii_case(host),
    };
    own.iter_extensions().all(|extension| extension.id.as_ref() != ALTERNATIVE_NAMES)
        && own.subject_common_name().is_some_and(is_host)
}

impl Verifier {
    /// rustls would refuse to read the key of a version 1 certificate.
    fn verify_signature(
        &self,
        message: &[u8],
        certificate: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.roots.is_none() && parse(certificate).is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let key = parse(certificate).ok_or(CertificateError::BadEncoding)?.public_key_data();
        let of_scheme =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|own| own.verify_signature(&key, message, signed.signature()).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let parsed = || ParsedCertificate::try_from(certificate);
        let chained = parsed().and_then(|own| {
            verify_server_cert_signed_by_trust_anchor(&own, &store, chain, now, self.algorithms.all)
        });
        if chained.is_err() && !is_plainly_trusted(certificate, roots) {
            chained?;
        }
        if self.checks_name && !has_common_name(certificate, &name.to_str()) {
            verify_server_name(&parsed().map_err(|_| CertificateError::NotValidForName)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
