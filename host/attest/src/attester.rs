//! Runs a [`Session`] for the one monitor that connects, and shows it to verifiers.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rekindle_devices::tpm::attester::{self, Notice, PermitStatus, Request};
use rekindle_disk::lock;
use rekindle_disk::os::socket::Socket;
use rekindle_format::SecretKey;
use rekindle_trust::HostTpm;

use crate::checker::PolicyChecker;
use crate::evidence::{Challenge, Evidence, HostEvidence, host_nonce};
use crate::session::{Enforcement, Session};
use crate::tpm::Tpm;
use crate::{HostKey, Policy, remote, seconds_since_1970};

/// How late the monitor may hear of a violation that no request of its own has caused.
const TICK: Duration = Duration::from_secs(1);

pub struct Settings {
    pub swtpm: PathBuf,
    /// Without one the VM has a TPM and a measured boot, and nothing is judged.
    pub policy: Option<Policy>,
    /// By default, a new one.
    pub ssh_key: Option<SecretKey>,
    /// Permits and revocations.
    pub permits: Vec<String>,
    /// Where verifiers connect.
    pub listen: Option<SocketAddr>,
    /// It is used for verifiers, and for a policy that names PCRs.
    pub host_tpm: String,
}

pub struct Attester {
    socket: Socket,
    session: Arc<Mutex<Session>>,
    address: Option<SocketAddr>,
}

struct Prover {
    session: Arc<Mutex<Session>>,
    /// Apart from the session's, so that no verifier holds up a login.
    host: Mutex<HostTpm>,
}

impl Attester {
    /// Once this returns, the TPM is ready and both sockets listen. The monitor connects to `socket`.
    pub fn start(socket: &Path, settings: Settings) -> Result<Self, String> {
        let Settings { swtpm, policy, ssh_key, permits, listen, host_tpm } = settings;
        let socket = Socket::bind(socket).map_err(|why| why.to_string())?;
        let enforcement = policy.map(|policy| enforce(policy, ssh_key, &host_tpm)).transpose()?;
        let tpm = Tpm::new(&swtpm).map_err(|why| format!("cannot make the VM's TPM: {why}"))?;
        let mut session = Session::new(tpm, enforcement);
        for permit in permits {
            let taken = session.permit(&permit, seconds_since_1970());
            taken.map_err(|why| format!("cannot use a permit: {why}"))?;
        }
        let session = Arc::new(Mutex::new(session));
        let serve = |address| {
            let host = HostTpm::open(&host_tpm)?;
            host.read([0].into())?;
            let prover = Prover { session: session.clone(), host: host.into() };
            let served = TcpListener::bind(address).and_then(|it| remote::serve(it, prover));
            served.map_err(|why| format!("cannot listen on {address}: {why}"))
        };
        Ok(Self { address: listen.map(serve).transpose()?, socket, session })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    pub fn ssh_host_key(&self) -> Option<String> {
        lock(&self.session).status().ssh_host_key
    }

    /// Waits for a monitor, and returns when that has gone. `on_connect` is called once no other can come.
    pub fn run(self, on_connect: impl FnOnce()) -> io::Result<()> {
        self.socket.listener().set_nonblocking(false)?;
        let (mut monitor, _) = self.socket.listener().accept()?;
        drop(self.socket);
        on_connect();
        attester::greet(&mut monitor)?;
        let gone = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
        let mut requests = BufReader::new(&monitor);
        let mut held = Vec::new();
        loop {
            match serve_next(&mut requests, &self.session, &mut held) {
                Err(why) if gone.contains(&why.kind()) => return Ok(()),
                outcome => outcome?,
            }
        }
    }
}

fn enforce(policy: Policy, key: Option<SecretKey>, host_tpm: &str) -> Result<Enforcement, String> {
    let new_key = || crate::random().map(SecretKey::from_seed).map_err(|why| why.to_string());
    let key = key.map_or_else(new_key, Ok)?;
    if policy.run_signers.contains(&key.public()) {
        return Err("the SSH host key is one of the policy's signers; make one of its own".into());
    }
    let host = (!policy.host_pcrs.is_empty()).then(|| HostTpm::open(host_tpm)).transpose()?;
    host.iter().try_for_each(|host| host.read(policy.host_pcrs()).map(drop))?;
    Ok(Enforcement { checker: PolicyChecker::new(policy), key: HostKey(key), host })
}

/// With no permit that has expired.
fn current(session: &Mutex<Session>) -> MutexGuard<'_, Session> {
    let mut session = lock(session);
    session.end_permits(seconds_since_1970());
    session
}

/// Answers one request, or waits for a [`TICK`].
fn serve_next(
    requests: &mut BufReader<&UnixStream>,
    session: &Mutex<Session>,
    held: &mut Vec<u8>,
) -> io::Result<()> {
    let monitor = *requests.get_ref();
    let request = (!stays_quiet(requests)?).then(|| attester::receive(requests)).transpose()?;
    let mut session = current(session);
    let now = Instant::now();
    let answer =
        request.map(|(request, payload)| answer(&mut session, request, payload, held, now));
    let announcement = session.take_announcement(now);
    drop(session);
    announcement
        .map_or(Ok(()), |violation| attester::send(monitor, &Notice::Violated(violation), b""))?;
    answer.map_or(Ok(()), |(notice, payload)| attester::send(monitor, &notice, &payload))
}

fn stays_quiet(requests: &mut BufReader<&UnixStream>) -> io::Result<bool> {
    requests.get_ref().set_read_timeout(Some(TICK))?;
    let is_idle =
        |why: io::Error| matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    let is_quiet = requests.fill_buf().is_err_and(is_idle);
    requests.get_ref().set_read_timeout(None).map(|()| is_quiet)
}

/// `held` is the command that waits for a [`Request::Memory`].
fn answer(
    session: &mut Session,
    request: Request,
    payload: Vec<u8>,
    held: &mut Vec<u8>,
    now: Instant,
) -> (Notice, Vec<u8>) {
    let outcome = match request {
        Request::Boot(report) => session.boot(*report, payload),
        Request::Status => return (Notice::Status(session.status()), Vec::new()),
        _ if !session.has_booted() => Err(attester::Violation::new("no boot has been measured")),
        Request::Tpm => match session.address_of_name(&payload) {
            Some(address) => {
                *held = payload;
                return (Notice::Read { address }, Vec::new());
            }
            None => return (Notice::Done, session.serve(&payload, b"", now)),
        },
        Request::Memory => {
            return (Notice::Done, session.serve(&std::mem::take(held), &payload, now));
        }
        Request::Patch { manifest } => session.patch(manifest),
        Request::InForce { patches } => session.set_in_force(patches),
    };
    (
        outcome.map_or_else(|why| Notice::Refused { message: why.reason }, |()| Notice::Done),
        Vec::new(),
    )
}

impl remote::Prover for Prover {
    fn prove(&self, Challenge { nonce, host_pcrs }: Challenge) -> Result<Evidence, String> {
        // One at a time, since a TPM is slow and evidence can be large.
        let host = lock(&self.host);
        let vm = current(&self.session).evidence(&nonce)?;
        let signed = host.quote(host_pcrs, host_nonce(&nonce, &vm.quote))?;
        Ok(Evidence {
            vm,
            host: HostEvidence { pcrs: signed.values.clone(), quote: signed.into() },
        })
    }

    fn permit(&self, text: String) -> Result<(), String> {
        lock(&self.session).permit(&text, seconds_since_1970()).map_err(|why| why.reason)
    }

    fn permits(&self) -> Vec<PermitStatus> {
        current(&self.session).status().permits
    }
}
