//! Which servers to believe: those that the system's authorities or the user's certificates vouch for.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::authorities;
use crate::OriginError;

pub(crate) const NOT_SPOKEN: &str = "the server does not speak TLS";

pub(super) fn client_config(ca_certs: &[PathBuf]) -> Result<ClientConfig, OriginError> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut given = Vec::new();
    let of_curl = std::env::var_os("CURL_CA_BUNDLE").filter(|path| !path.is_empty());
    for path in ca_certs {
        let refuse = |why| OriginError::Certificate { path: path.clone(), why };
        given.extend(authorities::read(path).map_err(refuse)?);
    }
    // It is meant for another program, so a fault in it stops no origin that does not need it.
    given.extend(of_curl.iter().flat_map(|path| authorities::read(path.as_ref())).flatten());
    let algorithms = provider.signature_verification_algorithms;
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|why| OriginError::Client(why.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier {
            given,
            roots: OnceLock::new(),
            algorithms,
        }))
        .with_no_client_auth())
}

pub(super) fn explain(error: &Error) -> String {
    match error {
        _ if lacks_only_trust(error) => {
            "the server's certificate is not trusted; name its authority with --ca-cert".to_owned()
        }
        Error::InvalidCertificate(why) => format!("the server's certificate is refused: {why}"),
        Error::InvalidMessage(_) => format!("{NOT_SPOKEN}; try http://"),
        other => format!("TLS failed: {other}"),
    }
}

/// Whether the only fault found is that no known authority signed the server's certificate, or
/// that the server showed an authority's as its own. The dates are checked before either.
fn lacks_only_trust(error: &Error) -> bool {
    if *error == Error::InvalidCertificate(CertificateError::UnknownIssuer) {
        return true;
    }
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// The usual checks, with two differences. The system's roots are loaded at the first handshake,
/// so a plain origin never pays for them. And a server may show one of the user's certificates
/// itself, whoever signed it, and even if it is marked as an authority, as by `openssl req -x509`.
#[derive(Debug)]
struct Verifier {
    given: Vec<CertificateDer<'static>>,
    roots: OnceLock<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let roots = self.roots.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.given.iter().cloned());
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots
        });
        let parsed = ParsedCertificate::try_from(end_entity)?;
        let algorithms = self.algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            algorithms,
        ) {
            Err(error) if lacks_only_trust(&error) && self.given.contains(end_entity) => {}
            verdict => verdict?,
        }
        verify_server_name(&parsed, server_name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
