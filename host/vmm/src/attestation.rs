//! The VM's TPM, which is a link to its attester.
//!
//! The link is never made again. An attester that ends, or does not answer, is a violation. A violation
//! that is to pause or stop the VM closes the barrier before the command that caused it returns, so the
//! file that was measured does not run.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rekindle_devices::counters;
use rekindle_devices::tpm::attester::{
    self, BootReport, MEMORY_BYTES, Notice, Request, State, Status, Violation,
};
use rekindle_devices::tpm::crb::Crb;
use rekindle_devices::virtio::GuestRam;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vm_memory::{Bytes, GuestAddress};

use crate::arch::layout;
use crate::config::{AttestationConfig, OnViolation};
use crate::error::{Context, Error};
use crate::patching::VerifiedPatch;
use crate::pause::PauseBarrier;
use crate::sandbox::Role;
use crate::sync::lock;
use crate::threads;

/// Below that of a pause with a vCPU, which may be waiting here.
const TIMEOUT: Duration = Duration::from_secs(25);
const TPM_FAILURE: [u8; 10] = [0x80, 0x01, 0, 0, 0, 10, 0, 0, 0x01, 0x01];

counters!(Counters { tpm_commands, violations });

/// Hands a violation to the main thread. It must not wait for room, since that thread may be waiting
/// for the caller: it returns false.
pub type NotifyMain = Box<dyn Fn(Error) -> bool + Send + Sync>;
type Answer = (Notice, Vec<u8>);

/// Dropping it ends the attester.
pub struct Attestation {
    registers: Mutex<Crb>,
    stream: UnixStream,
    /// Held from a request until its answer.
    answers: Mutex<Receiver<Answer>>,
    handler: Arc<ViolationHandler>,
    memory: OnceLock<Arc<GuestRam>>,
    in_force: Mutex<Vec<ImageRef>>,
    pub counters: Arc<Counters>,
}

/// Acts on the first violation.
struct ViolationHandler {
    notify_main: NotifyMain,
    action: OnViolation,
    counters: Arc<Counters>,
    state: Mutex<ViolationState>,
}

#[derive(Default)]
struct ViolationState {
    violation: Option<Violation>,
    barrier: Option<Arc<PauseBarrier>>,
    is_off: bool,
}

impl Attestation {
    pub fn connect(config: &AttestationConfig, notify_main: NotifyMain) -> Result<Self, Error> {
        let connect = || -> io::Result<_> {
            let family = AddressFamily::UNIX;
            let flags = SocketFlags::CLOEXEC;
            let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
            let mut stream = UnixStream::from(socket);
            // The second also bounds the wait for a listener that accepts nobody.
            stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
            rustix::net::connect(&stream, &SocketAddrUnix::new(&config.socket)?)?;
            attester::greet(&mut stream).and_then(|()| stream.set_read_timeout(None))?;
            Ok((stream.try_clone()?, stream))
        };
        let failure = format!("cannot reach the attester at {}", config.socket.display());
        let (reader, stream) = connect().context(failure)?;
        let counters = Arc::<Counters>::default();
        let handler = Arc::new(ViolationHandler {
            notify_main,
            action: config.on_violation,
            counters: counters.clone(),
            state: Mutex::default(),
        });
        let (sender, answers) = mpsc::sync_channel(1);
        let shared = handler.clone();
        threads::spawn(Role::Attester, move || listen(reader, &shared, &sender))?;
        let registers = Crb::new(layout::TPM.start as u32).into();
        let memory = OnceLock::new();
        let in_force = Mutex::default();
        Ok(Self { registers, stream, answers: answers.into(), handler, memory, in_force, counters })
    }

    /// Unless violations are only reported, a boot that does not conform is refused.
    pub fn measure_boot(&self, report: BootReport, files: &[u8]) -> Result<(), Error> {
        self.ask(&Request::Boot(report.into()), files).context("cannot measure the boot")?;
        match &lock(&self.handler.state).violation {
            Some(violation) if self.handler.action != OnViolation::Report => {
                Err(refusal(violation))
            }
            _ => Ok(()),
        }
    }

    /// It fails if the policy does not allow the patch.
    pub fn measure_patch(&self, patch: &VerifiedPatch) -> Result<(), Error> {
        let manifest = patch.manifest.clone().unwrap_or_default();
        self.ask(&Request::Patch { manifest }, b"").map(drop)
    }

    /// It tells the attester only of a change.
    pub fn measure_in_force(&self, patches: Vec<ImageRef>) {
        let mut told = lock(&self.in_force);
        if *told != patches {
            told.clone_from(&patches);
            // A failure is a violation.
            let _ = self.ask(&Request::InForce { patches }, b"");
        }
    }

    /// It may wait for the attester.
    pub fn status(&self) -> Status {
        match self.ask(&Request::Status, b"") {
            Ok((Notice::Status(status), _)) => status,
            _ => {
                let violation = lock(&self.handler.state).violation.clone();
                Status { state: State::Violated, violation, ..Status::default() }
            }
        }
    }

    /// Before the guest runs.
    pub fn attach(&self, barrier: Arc<PauseBarrier>, memory: Arc<GuestRam>) {
        self.memory.get_or_init(|| memory);
        let mut state = lock(&self.handler.state);
        state.barrier = Some(barrier);
        self.handler.act(&state);
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.registers).read(offset, data);
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        lock(&self.registers).write(offset, data, |command| {
            self.counters.tpm_commands.add(1);
            self.ask(&Request::Tpm, command).map_or(TPM_FAILURE.into(), |(_, response)| response)
        });
    }

    fn ask(&self, request: &Request, payload: &[u8]) -> Result<Answer, Error> {
        let answers = lock(&self.answers);
        let exchange = |request: &Request, payload: &[u8]| {
            attester::send(&self.stream, request, payload).ok()?;
            answers.recv_timeout(TIMEOUT).ok()
        };
        let answer = match exchange(request, payload) {
            Some((Notice::Read { address }, _)) => {
                // An address outside the guest gives zeros, which name no file.
                let mut bytes = [0; MEMORY_BYTES];
                self.memory
                    .get()
                    .inspect(|it| _ = it.read_slice(&mut bytes, GuestAddress(address)));
                exchange(&Request::Memory, &bytes)
            }
            answer => answer,
        };
        match answer {
            Some((Notice::Refused { message }, _)) => Err(Error::Refused(Refusal::trust(message))),
            Some(answer) => Ok(answer),
            None => {
                let why = "the attester does not answer";
                self.handler.raise(Violation::new(why));
                // A late answer would be taken for the next one.
                let _ = self.stream.shutdown(Shutdown::Both);
                Err(Error::new(why))
            }
        }
    }
}

impl Drop for Attestation {
    fn drop(&mut self) {
        lock(&self.handler.state).is_off = true;
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn listen(stream: UnixStream, handler: &ViolationHandler, answers: &SyncSender<Answer>) {
    let mut notices = BufReader::new(stream);
    loop {
        match attester::receive(&mut notices) {
            Ok((Notice::Violated(violation), _)) => handler.raise(violation),
            Ok(answer) => drop(answers.try_send(answer)),
            Err(_) => return handler.raise(Violation::new("the attester has ended")),
        }
    }
}

impl ViolationHandler {
    fn raise(&self, violation: Violation) {
        let mut state = lock(&self.state);
        if state.violation.is_none() && !state.is_off {
            tracing::error!("{}", refusal(&violation).one_line());
            self.counters.violations.add(1);
            state.violation = Some(violation);
            self.act(&state);
        }
    }

    /// Does nothing until there is both a violation and a machine.
    fn act(&self, state: &ViolationState) {
        let (Some(violation), Some(barrier)) = (&state.violation, &state.barrier) else { return };
        if self.action != OnViolation::Report {
            barrier.set_held(true);
        }
        if !(self.notify_main)(refusal(violation)) && self.action == OnViolation::Stop {
            crate::log::fatal(&violation.reason);
            std::process::exit(Refusal::trust("").exit_status().into());
        }
    }
}

fn refusal(violation: &Violation) -> Error {
    Error::Refused(Refusal::trust(format!("the microVM does not conform: {violation}")))
}
