//! The VM's TPM, which is a link to its attester.
//!
//! The link is never made again. An attester that ends, or does not answer, is a violation. A violation
//! that is to pause or stop the VM closes the gate before the command that caused it returns, so the
//! file that was measured does not run.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rekindle_devices::counters;
use rekindle_devices::tpm::attester::{
    self, BootReport, Notice, Request, State, Status, Violation,
};
use rekindle_devices::tpm::crb::Crb;
use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::config::{AttestationConfig, OnViolation};
use crate::error::{Context, Error};
use crate::layout;
use crate::machine::Gate;
use crate::main_loop::MainLoop;
use crate::monitor::{Event, Monitor, Step};
use crate::patching::Fetched;
use crate::threads::{self, Role, lock};

/// Below that of a pause with a vCPU, which may be waiting here.
const TIMEOUT: Duration = Duration::from_secs(25);
const TPM_FAILURE: [u8; 10] = [0x80, 0x01, 0, 0, 0, 10, 0, 0, 0x01, 0x01];

counters!(Counters { tpm_commands, violations });

type Answer = (Notice, Vec<u8>);

/// Dropping it ends the attester.
pub struct Attestation {
    registers: Mutex<Crb>,
    stream: UnixStream,
    /// Held from a request until its answer.
    answers: Mutex<Receiver<Answer>>,
    alarm: Arc<Alarm>,
    pub counters: Arc<Counters>,
}

/// Acts on the first violation.
struct Alarm {
    monitor: Arc<Monitor>,
    action: OnViolation,
    counters: Arc<Counters>,
    state: Mutex<AlarmState>,
}

#[derive(Default)]
struct AlarmState {
    violation: Option<Violation>,
    gate: Option<Arc<Gate>>,
    is_off: bool,
}

impl Attestation {
    pub fn connect(config: &AttestationConfig, monitor: &Arc<Monitor>) -> Result<Self, Error> {
        let connect = || -> io::Result<_> {
            let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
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
        let (monitor, action, counters) =
            (monitor.clone(), config.on_violation, Arc::<Counters>::default());
        let alarm = Arc::new(Alarm {
            monitor,
            action,
            counters: counters.clone(),
            state: Mutex::default(),
        });
        let ((sender, answers), shared) = (mpsc::sync_channel(1), alarm.clone());
        threads::spawn(Role::Attester, move || listen(reader, &shared, &sender))?;
        let registers = Crb::new(layout::TPM.start as u32).into();
        Ok(Self { registers, stream, answers: answers.into(), alarm, counters })
    }

    /// Unless violations are only reported, a boot that does not conform is refused.
    pub fn measure_boot(&self, report: BootReport, files: &[u8]) -> Result<(), Error> {
        self.ask(&Request::Boot(report.into()), files).context("cannot measure the boot")?;
        match &lock(&self.alarm.state).violation {
            Some(violation) if self.alarm.action != OnViolation::Report => Err(refusal(violation)),
            _ => Ok(()),
        }
    }

    /// It fails if the policy does not allow the patch.
    pub fn measure_patch(&self, patch: &Fetched) -> Result<(), Error> {
        let manifest = patch.manifest.clone().unwrap_or_default();
        self.ask(&Request::Patch { manifest }, b"").map(drop)
    }

    pub fn measure_revert(&self, release: &ImageRef) {
        if let Err(why) = self.ask(&Request::Revert { release: release.clone() }, b"") {
            tracing::warn!("the revert of {release} is not measured: {why}");
        }
    }

    /// It may wait for the attester.
    pub fn status(&self) -> Status {
        match self.ask(&Request::Status, b"") {
            Ok((Notice::Status(status), _)) => status,
            _ => {
                let violation = lock(&self.alarm.state).violation.clone();
                Status { state: State::Violated, violation, ..Status::default() }
            }
        }
    }

    /// Before the guest runs.
    pub fn attach(&self, gate: Arc<Gate>) {
        let mut state = lock(&self.alarm.state);
        state.gate = Some(gate);
        self.alarm.act(&state);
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
        let sent = attester::send(&self.stream, request, payload);
        match sent.ok().and_then(|()| answers.recv_timeout(TIMEOUT).ok()) {
            Some((Notice::Refused { message }, _)) => Err(Error::Refused(Refusal::trust(message))),
            Some(answer) => Ok(answer),
            None => {
                let why = "the attester does not answer";
                self.alarm.raise(Violation::new(why));
                // A late answer would be taken for the next one.
                let _ = self.stream.shutdown(Shutdown::Both);
                Err(Error::new(why))
            }
        }
    }
}

impl Drop for Attestation {
    fn drop(&mut self) {
        lock(&self.alarm.state).is_off = true;
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn listen(stream: UnixStream, alarm: &Alarm, answers: &SyncSender<Answer>) {
    let mut notices = BufReader::new(stream);
    loop {
        match attester::receive(&mut notices) {
            Ok((Notice::Violated(violation), _)) => alarm.raise(violation),
            Ok(answer) => drop(answers.try_send(answer)),
            Err(_) => return alarm.raise(Violation::new("the attester has ended")),
        }
    }
}

impl Alarm {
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
    fn act(&self, state: &AlarmState) {
        let (Some(violation), Some(gate)) = (&state.violation, &state.gate) else { return };
        let (action, refusal, held) = (self.action, refusal(violation), gate.clone());
        if action != OnViolation::Report {
            gate.set_held(true);
        }
        let job = move |main: &mut MainLoop| {
            main.monitor().metrics.write();
            match action {
                OnViolation::Report => {}
                OnViolation::Stop => return Err(refusal),
                // The operator may resume it, and it still does not conform.
                OnViolation::Pause => {
                    main.running()?.set_paused(true)?;
                    held.set_held(false);
                }
            }
            Ok(Step::Done(None))
        };
        // The main thread may be waiting for this one, so this one must not wait for room.
        if self.monitor.events.try_send(Event::Job(Box::new(job), None)).is_err()
            && action == OnViolation::Stop
        {
            crate::log::last_words(&violation.reason);
            std::process::exit(Refusal::trust("").exit_status().into());
        }
    }
}

fn refusal(violation: &Violation) -> Error {
    Error::Refused(Refusal::trust(format!("the microVM does not conform: {violation}")))
}
