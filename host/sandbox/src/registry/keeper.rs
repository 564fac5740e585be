//! A sandbox with a name: keeps its record and its log, and takes requests from other processes.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use rekindle_agent::protocol;
use rekindle_disk::lock;
use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::Refusal;

use super::index::Registry;
use super::log::LogWriter;
use super::record::{Record, SOCKETS, State, VmInfo, now};
use super::vm::KeeperRequest;
use crate::channel::{connections, stop_accepting};
use crate::config::SandboxConfig;
use crate::daemon::DaemonHandle;
use crate::exit::Exit;
use crate::folder::Folder;
use crate::name::Name;
use crate::output::{Stream, Streams};
use crate::sandbox::Sandbox;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// By default, a random one.
    pub name: Option<Name>,
    /// Whether the record and the log stay for a while after the end, if the VM got as far as running.
    pub outlasts: bool,
}

/// Dropping it gives up the name.
struct Entry {
    registry: Registry,
    // Before the folder, by whose descriptor it is named.
    socket: Socket,
    folder: Folder,
    record: Record,
    is_told_to_stop: bool,
    /// It goes on elsewhere, so nothing is lost with it.
    is_given_up: bool,
    is_kept: bool,
}

impl Entry {
    /// On a full disk the VM runs all the same.
    fn update(&mut self, change: impl FnOnce(&mut Record)) {
        change(&mut self.record);
        let _ = self.record.write(&self.folder);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        match self.is_kept {
            true => drop(self.registry.list()),
            false => self.registry.remove(&self.record.info.name),
        }
        stop_accepting(self.socket.listener());
    }
}

pub struct Keeper {
    sandbox: Sandbox,
    name: Name,
    outlasts: bool,
    log: Option<Arc<Mutex<LogWriter>>>,
    /// `None` after the end.
    entry: Mutex<Option<Entry>>,
}

impl Keeper {
    /// A VM that needs neither a name nor volumes runs even where there is no registry to be had.
    pub fn start(
        registry: Result<Registry, Refusal>,
        daemon: &DaemonHandle,
        listing: Listing,
        mut config: SandboxConfig,
        streams: Streams,
    ) -> Result<Arc<Self>, Refusal> {
        let must_be_listed =
            listing.name.is_some() || config.needs_agent || !config.volumes.is_empty();
        let name = listing.name.map_or_else(Name::random, Ok).map_err(Refusal::failed)?;
        let mut entry = match registry.and_then(|registry| claim(registry, &name, &config)) {
            Err(why) if must_be_listed => return Err(why),
            entry => entry.ok(),
        };
        config.hostname = name.to_string();
        if let Some(Entry { registry, folder, .. }) = &entry {
            config.socket_dir = Some(folder.path(SOCKETS));
            config.volume_dir = registry.volume_dir();
        }
        let log = entry.as_ref().map(|it| Arc::new(Mutex::new(LogWriter::new(it.folder.clone()))));
        let Streams { console_input, output } = streams;
        let shared_log = log.clone();
        let output = Box::new(move |stream, data: &[u8]| {
            shared_log.iter().for_each(|log| lock(log).write(stream, data));
            output(stream, data)
        });
        let sandbox = Sandbox::start(daemon, config, Streams { console_input, output })?;

        let listener = entry.as_mut().map(|entry| {
            // While the guest boots.
            entry.registry.tidy_if_due();
            entry.update(|Record { info, agent, provenance }| {
                info.image = sandbox.release().to_string();
                info.command = sandbox.command().to_vec();
                info.ports = sandbox.ports().to_vec();
                *provenance = Some(sandbox.provenance());
                *agent = Some(sandbox.agent().map(|agent| agent.address.clone()));
            });
            entry.socket.listener().try_clone()
        });
        let outlasts = listing.outlasts;
        let keeper = Arc::new(Self { sandbox, name, outlasts, log, entry: entry.into() });
        let weak = Arc::downgrade(&keeper);
        let serve = |listener: UnixListener| {
            listener.set_nonblocking(false)?;
            thread::Builder::new().name("keeper".into()).spawn(move || serve(&listener, &weak))
        };
        listener.map(|it| it.and_then(serve)).transpose().map_err(Refusal::failed)?;
        Ok(keeper)
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// Adds to the monitor's log.
    pub fn log(&self, text: &[u8]) {
        self.log.iter().for_each(|log| lock(log).write(Stream::Monitor, text));
    }

    /// As [`Sandbox::wait_ready`]. Other processes can enter the VM only after this.
    pub fn wait_ready(&self) -> bool {
        let is_ready = self.sandbox.wait_ready();
        if let Some(entry) = lock(&self.entry).as_mut().filter(|_| is_ready) {
            entry.is_kept = self.outlasts;
            entry.update(|record| record.info.state = State::Running);
        }
        is_ready
    }

    /// As [`Sandbox::stop`].
    pub fn stop(&self, timeout: Duration) {
        lock(&self.entry).iter_mut().for_each(|entry| entry.is_told_to_stop = true);
        self.sandbox.stop(timeout);
    }

    fn end(&self) {
        lock(&self.entry).iter_mut().for_each(|entry| entry.is_given_up = true);
        self.sandbox.terminate();
    }

    /// As [`Sandbox::wait`]. It records the end, and gives up the name.
    pub fn wait(&self) -> Result<Exit, Refusal> {
        let exit = self.sandbox.wait();
        if let Some(mut entry) = lock(&self.entry).take() {
            let is_clean = match &exit {
                Ok(Exit::Program(program)) => program.is_flushed,
                other => *other == Ok(Exit::PoweredOff),
            };
            // A guest that was still booting had nothing to lose.
            let had_started = entry.record.info.state == State::Running;
            let state = match (is_clean || !had_started, entry.is_told_to_stop) {
                _ if entry.is_given_up => State::Stopped,
                (true, true) => State::Stopped,
                (true, false) => State::Exited,
                (false, _) => State::Dead,
            };
            entry.update(|record| {
                record.info.end(state, exit.as_ref().ok().map(Exit::status));
                record.agent = None;
                record.provenance = None;
            });
        }
        exit
    }
}

fn claim(registry: Registry, name: &Name, config: &SandboxConfig) -> Result<Entry, Refusal> {
    let info = VmInfo {
        name: name.clone(),
        image: config.image.name.to_string(),
        command: config.program.arguments.clone(),
        state: State::Starting,
        exit_status: None,
        pid: Some(std::process::id()),
        ports: Vec::new(),
        started_at: now(),
        ended_at: None,
    };
    let record = Record { info, agent: None, provenance: None };
    let (folder, socket) = registry.claim(&record).map_err(|why| match why.kind() {
        ErrorKind::AddrInUse => Refusal::failed(format!(
            "the name {name} is in use by a VM that runs; stop that, or choose another"
        )),
        _ => registry.failed(why),
    })?;
    Ok(Entry {
        registry,
        socket,
        folder,
        record,
        is_told_to_stop: false,
        is_given_up: false,
        is_kept: false,
    })
}

fn serve(listener: &UnixListener, keeper: &Weak<Keeper>) {
    for stream in connections(listener) {
        let answer = || {
            stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
            let request = protocol::receive(&stream)?;
            let keeper = keeper.upgrade().ok_or(ErrorKind::NotFound)?;
            // A second request may be more urgent.
            thread::Builder::new().name("stop".into()).spawn(move || match request {
                KeeperRequest::Stop { timeout } => keeper.stop(timeout),
                KeeperRequest::End => keeper.end(),
            })
        };
        let _: io::Result<_> = answer();
    }
}
