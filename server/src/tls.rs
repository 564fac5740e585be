//! Loads the server's certificate and key, and says which of the two is at fault.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{Error, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::ServerError;

const MAX_FILE_SIZE: u64 = 1 << 20;

/// PEM files: the server's certificate followed by its chain, and its secret key.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub(crate) fn acceptor(files: &TlsFiles) -> Result<TlsAcceptor, ServerError> {
    let bad_cert = |why| ServerError::Tls { what: "certificate", path: files.cert.clone(), why };
    let bad_key = |why| ServerError::Tls { what: "key", path: files.key.clone(), why };

    let chain = read(&files.cert).map_err(bad_cert)?;
    let chain: Result<Vec<_>, pem::Error> =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| bad_cert("it holds no whole PEM certificate".to_owned()))?;
    let key = PrivateKeyDer::from_pem_slice(read(&files.key).map_err(bad_key)?.as_bytes())
        .map_err(|_| bad_key("it holds no whole, unencrypted PEM private key".to_owned()))?;

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| match error {
            Error::InconsistentKeys(_) => {
                bad_key(format!("it does not belong to the certificate {:?}", files.cert))
            }
            Error::InvalidCertificate(why) => bad_cert(format!("it is not valid X.509 v3 ({why})")),
            other => bad_key(format!("{other}; use an RSA, ECDSA or Ed25519 key")),
        })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes));
    read.map(|_| encoding_rs::UTF_8.decode(&bytes).0.into_owned()).map_err(|why| why.to_string())
}
