//! TLS with a raw public key that is made at the start and that nobody has to know.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_format::Digest;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, DigitallySignedStruct, Error,
    ServerConnection, SignatureScheme, StreamOwned,
};

/// Names the protocol and its version.
const PROTOCOL: &[u8] = b"rekindle-attest/1";

pub(super) type ServerConfig = Arc<rustls::ServerConfig>;

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(super) fn server_config() -> io::Result<ServerConfig> {
    let build = || {
        let pair = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new());
        let pair = PrivatePkcs8KeyDer::from(
            pair.map_err(|_| Error::FailedToGetRandomBytes)?.as_ref().to_vec(),
        );
        let key = provider().key_provider.load_private_key(pair.into())?;
        let public = key.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
        let resolver = AlwaysResolvesServerRawPublicKeys::new(
            CertifiedKey::new(vec![public.into()], key).into(),
        );
        let builder = rustls::ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?;
        Ok(builder.with_no_client_auth().with_cert_resolver(Arc::new(resolver)))
    };
    let mut config = build().map_err(|why: Error| io::Error::other(why))?;
    config.alpn_protocols = vec![PROTOCOL.to_vec()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

pub(super) fn accept(
    config: &ServerConfig,
    socket: DeadlineStream,
) -> io::Result<StreamOwned<ServerConnection, DeadlineStream>> {
    Ok(StreamOwned::new(ServerConnection::new(config.clone()).map_err(io::Error::other)?, socket))
}

pub(super) fn connect(
    address: SocketAddr,
    socket: DeadlineStream,
) -> io::Result<StreamOwned<ClientConnection, DeadlineStream>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(io::Error::other)?.dangerous();
    let mut config =
        builder.with_custom_certificate_verifier(Arc::new(AnyKey)).with_no_client_auth();
    config.alpn_protocols = vec![PROTOCOL.to_vec()];
    let connection = ClientConnection::new(Arc::new(config), address.ip().into());
    Ok(StreamOwned::new(connection.map_err(io::Error::other)?, socket))
}

/// A nonce that only the two ends of this connection arrive at.
pub(super) fn bind<Side>(
    connection: &ConnectionCommon<Side>,
    nonce: &Digest,
) -> io::Result<Digest> {
    let exported =
        connection.export_keying_material([0; 32], b"EXPORTER-rekindle-attest", Some(&nonce.0));
    exported.map(Digest).map_err(io::Error::other)
}

/// Who holds the key is settled by the quotes: see [`bind`].
#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// A socket with a deadline, which a peer cannot put off by trickling.
pub(super) struct DeadlineStream {
    socket: TcpStream,
    deadline: Instant,
}

impl DeadlineStream {
    pub fn new(socket: TcpStream, time: Duration) -> Self {
        Self { socket, deadline: Instant::now() + time }
    }

    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    fn in_time<T>(&self, access: impl FnOnce(&TcpStream) -> io::Result<T>) -> io::Result<T> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|it| !it.is_zero());
        let left = Some(left.ok_or(io::ErrorKind::TimedOut)?);
        self.socket.set_read_timeout(left).and(self.socket.set_write_timeout(left))?;
        access(&self.socket).map_err(|why| match why.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => why,
        })
    }
}

impl Read for DeadlineStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.in_time(|mut socket| socket.read(bytes))
    }
}

impl Write for DeadlineStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.in_time(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
