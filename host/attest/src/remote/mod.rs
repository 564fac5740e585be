//! The connection between a verifier and an attester: one request and one answer, over TLS 1.3.
//!
//! The attester has no certificate. The nonce that the TPMs sign is derived from the connection's own
//! keys, so the host's TPM vouches for the other end, and evidence that is relayed does not fit.

mod tls;

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rekindle_devices::tpm::attester::PermitStatus;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Digest, Document, MAX_SIGNED_SIZE, Signed};
use serde::{Deserialize, Serialize};

use self::tls::DeadlineStream;
use crate::bytes::long;
use crate::evidence::{Challenge, Evidence};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 2 * MAX_SIGNED_SIZE;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
const REFUSED: &[u8] = b"refused: ";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    Attest { nonce: Digest, host_pcrs: BTreeSet<u8> },
    Permit { text: String },
    Permits,
}

/// An error goes to the client.
pub trait Prover: Send + Sync + 'static {
    fn prove(&self, challenge: Challenge) -> Result<Evidence, String>;

    /// Takes a permit or a revocation.
    fn permit(&self, text: String) -> Result<(), String>;

    fn permits(&self) -> Vec<PermitStatus>;
}

/// Serves on threads of its own, for as long as the process lasts.
pub fn serve(listener: TcpListener, prover: impl Prover) -> io::Result<SocketAddr> {
    let shared = Arc::new((tls::server_config()?, prover));
    let address = listener.local_addr()?;
    let accept = move || {
        for client in listener.incoming() {
            let Ok(client) = client.inspect_err(|_| thread::sleep(REQUEST_TIMEOUT / 100)) else {
                continue;
            };
            if Arc::strong_count(&shared) <= MAX_CLIENTS {
                let shared = shared.clone();
                let _ = thread::Builder::new()
                    .spawn(move || serve_client(client, &shared.0, &shared.1));
            }
        }
    };
    thread::Builder::new().name("verifiers".into()).spawn(accept).map(|_| address)
}

fn serve_client(
    client: TcpStream,
    config: &tls::ServerConfig,
    prover: &impl Prover,
) -> io::Result<()> {
    let mut stream = tls::accept(config, DeadlineStream::new(client, REQUEST_TIMEOUT))?;
    let request = serde_json::from_slice(&receive(&mut stream, MAX_REQUEST)?);
    let response = match request {
        Ok(Request::Attest { nonce, host_pcrs }) => {
            let nonce = tls::bind(&stream.conn, &nonce)?;
            prover.prove(Challenge { nonce, host_pcrs }).map(|evidence| evidence.encode())
        }
        Ok(Request::Permit { text }) => prover.permit(text).map(|()| Vec::new()),
        Ok(Request::Permits) => Ok(serde_json::to_vec(&prover.permits())?),
        Err(why) => Err(format!("the request makes no sense: {why}")),
    };
    stream.sock.allow(RESPONSE_TIMEOUT);
    send(&mut stream, &response.unwrap_or_else(|why| [REFUSED, why.as_bytes()].concat()))
}

/// Returns unchecked evidence, and the nonce that it must be for.
pub fn challenge(
    address: SocketAddr,
    host_pcrs: BTreeSet<u8>,
) -> Result<(Evidence, Digest), Refusal> {
    let nonce = Digest(crate::random().map_err(Refusal::failed)?);
    let (response, nonce) = call(address, &Request::Attest { nonce, host_pcrs }, &nonce)?;
    // A VM that cannot be attested is not to be trusted.
    let evidence = response.and_then(|bytes| Evidence::decode(&bytes));
    let evidence =
        evidence.map_err(|why| Refusal::trust(format!("{address} gives no evidence: {why}")))?;
    Ok((evidence, nonce))
}

/// Or a revocation.
pub fn send_permit<T: Document>(address: SocketAddr, signed: &Signed<T>) -> Result<(), Refusal> {
    let kind = T::KIND;
    let text = signed.as_str().to_owned();
    let (response, _) = call(address, &Request::Permit { text }, &Digest::ZERO_BLOCK)?;
    response.map(drop).map_err(|why| Refusal::trust(format!("{address} refuses the {kind}: {why}")))
}

/// Those in force, on the attester's word alone.
pub fn permits(address: SocketAddr) -> Result<Vec<PermitStatus>, Refusal> {
    let (response, _) = call(address, &Request::Permits, &Digest::ZERO_BLOCK)?;
    let list = response.and_then(|json| serde_json::from_slice(&json).map_err(|it| it.to_string()));
    list.map_err(|why| Refusal::failed(format!("{address} lists no permits: {why}")))
}

type Response = Result<Vec<u8>, String>;

/// Also returns `nonce`, bound to the connection.
fn call(
    address: SocketAddr,
    request: &Request,
    nonce: &Digest,
) -> Result<(Response, Digest), Refusal> {
    let exchange = || -> io::Result<_> {
        let socket = TcpStream::connect_timeout(&address, REQUEST_TIMEOUT)?;
        let mut stream =
            tls::connect(address, DeadlineStream::new(socket, REQUEST_TIMEOUT + RESPONSE_TIMEOUT))?;
        send(&mut stream, &serde_json::to_vec(request)?)?;
        Ok((receive(&mut stream, Evidence::MAX_SIZE)?, tls::bind(&stream.conn, nonce)?))
    };
    let (response, nonce) = exchange()
        .map_err(|why| Refusal::failed(format!("no attester answers at {address}: {why}")))?;
    let refusal = response.strip_prefix(REFUSED).map(String::from_utf8_lossy);
    let refusal = refusal.map(|why| format!("{:.500}", why.replace(char::is_control, " ")));
    Ok((refusal.map_or(Ok(response), Err), nonce))
}

fn send(stream: &mut impl Write, message: &[u8]) -> io::Result<()> {
    stream.write_all(&long(message)).and_then(|()| stream.flush())
}

fn receive(stream: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut size = [0; 4];
    stream.read_exact(&mut size)?;
    let size = Some(u32::from_be_bytes(size) as usize).filter(|size| *size <= limit);
    let mut message = vec![0; size.ok_or_else(|| io::Error::other("its message is too large"))?];
    stream.read_exact(&mut message).map(|()| message)
}
