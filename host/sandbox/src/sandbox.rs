//! One VM, from its start to its end.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::absolute;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rekindle_agent::job::Job;
use rekindle_agent::protocol::Terminal;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::protocol::{Opened, Refusal};
use rekindle_format::{Ancestor, ImageRef, ReleaseKind, Selector};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::agent::{Agent, AgentAddress, Process};
use crate::api::ApiClient;
use crate::attester::{AttesterInfo, AttesterThread};
use crate::channel::{Channel, Started};
use crate::config::SandboxConfig;
use crate::daemon::DaemonHandle;
use crate::devices::{NETWORK_SOCKET, OwnDevices};
use crate::exit::Exit;
use crate::folder::Folder;
use crate::host::absolute_origins;
use crate::name::random_hex;
use crate::net::{PortMapping, UserNetwork};
use crate::output::{Sink, Stream, Streams};
use crate::program::Mailbox;
use crate::provenance::{API_SOCKET, Provenance};
use crate::snapshot::SavedVm;
use crate::supervisor::Supervisor;
use crate::volumes::Volumes;
use crate::{boot, monitor};

/// For a guest to report a program that was killed, and for a monitor to end.
const LAST_CHANCE: Duration = Duration::from_secs(10);
/// For the agent of an attested guest, which may have no driver or be too old to have one.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(300);

/// Dropping it kills the VM, and waits until that is gone.
pub struct Sandbox {
    // First, so that the monitor ends before what it uses.
    supervisor: Supervisor,
    attester: Option<AttesterThread>,
    _daemon: DaemonHandle,
    _temporary: Option<TempDir>,
    release: ImageRef,
    command: Vec<String>,
    ports: Vec<PortMapping>,
    api: ApiClient,
    provenance: Result<Provenance, Refusal>,
    agent: Agent,
    /// Why `exec` and `cp` cannot be had.
    barrier: Option<Refusal>,
    /// If the agent is the guest's first process.
    program: Option<(Arc<Mailbox>, Started)>,
    reads_console: bool,
}

fn failed(why: io::Error) -> Refusal {
    Refusal::failed(format!("cannot prepare the VM: {why}"))
}

impl Sandbox {
    /// Returns once the release is admitted and the monitor runs. What the monitor itself refuses
    /// is in its log, and shows as [`Exit::Monitor`].
    pub fn start(
        daemon: &DaemonHandle,
        mut config: SandboxConfig,
        streams: Streams,
    ) -> Result<Self, Refusal> {
        config.check()?;
        let release = rekindle_disk::drive::describe(&config.image, daemon.socket())?;
        // What is decided here holds for this release, and its channel may move meanwhile.
        config.image.name.selector = Selector::Version(release.version);
        config.image.domain = Some(release.domain.clone());
        let about_release = |why: Refusal| why.about(&config.image.name);
        let saved = (release.kind == ReleaseKind::Snapshot || config.fork.is_some())
            .then(|| SavedVm::read(&config, daemon.socket()));
        let saved = saved.transpose().map_err(about_release)?;
        let spec = match &saved {
            // Its program runs already, and needs only a new secret.
            Some(saved) => saved.runs_program().then(Default::default),
            None => config.main_program(release.process.clone()).map_err(about_release)?,
        };

        let (sockets, temporary) = socket_folder(&config).map_err(failed)?;
        let secret =
            if spec.is_some() { random_hex::<16>().map_err(failed)? } else { String::new() };
        let vsock = config.vsock.as_ref().map(absolute).transpose().map_err(failed)?;
        let agent = Agent { address: AgentAddress { vsock, secret }, sockets };
        let barrier = config.barrier(spec.is_some());
        // A guest that had a network keeps its interface, even if that now leads nowhere.
        let keeps_interface = saved.as_ref().is_some_and(|it| it.had_user_network);
        let network = (config.network.is_wanted() || keeps_interface && config.taps.is_empty())
            .then(|| UserNetwork::start(&config.network, &agent.sockets.path(NETWORK_SOCKET)));
        let network = network.transpose()?;
        let mut volumes =
            Volumes::open(&config.volumes, &config.volume_dir, 1 + config.drives.len())?;
        let job = spec.map(|program| Job {
            secret: agent.address.secret.clone(),
            hostname: config.hostname.clone(),
            needs_channel: config.needs_channel(),
            program,
            mounts: volumes.mounts.clone(),
            allows_entry: barrier.is_none(),
        });
        let mailbox = job.as_ref().map(Mailbox::new).transpose().map_err(failed)?.map(Arc::new);
        let has_agent = job.is_some() || barrier.is_none();
        let own = OwnDevices {
            sockets: &agent.sockets,
            mailbox: mailbox.as_deref(),
            vsock: config.vsock.clone().or_else(|| has_agent.then(|| agent.vsock())),
            network: network.as_ref(),
            disks: &volumes.disks,
        };
        let mut file = match &saved {
            Some(saved) => saved.config_file(&config, &own).map_err(about_release)?,
            None => boot::config_file(&config, release.boot.as_deref(), &own)?,
        };
        let arguments = match (&config.fork, &job) {
            (Some(fork), _) => fork.parent.command.clone(),
            (None, job) => job.iter().flat_map(|job| job.program.arguments.clone()).collect(),
        };
        let provenance = provenance(&config, daemon, &release, &agent.sockets, &arguments);
        let provenance = config.copy_obstacle().map_or(provenance.map_err(failed), Err);
        let attester = config.attestation.map(AttesterThread::start).transpose()?;
        file.attestation = attester.as_ref().map(|attester| attester.config.clone());

        let files = [own.files(), saved.iter().flat_map(SavedVm::files).collect()].concat();
        let command = monitor::command(&config.installation.monitor, &file, files);
        let mut command = command.map_err(failed)?;
        command.arg("--daemon-socket").arg(daemon.socket()).arg("--lossless-console");
        let api = config.api_socket.unwrap_or_else(|| agent.sockets.path(API_SOCKET));
        command.arg("--api-sock").arg(&api);
        if job.is_some() {
            // Ctrl-C is for the program, and so is standard error.
            command
                .process_group(0)
                .args(["--level", if config.verbose { "Info" } else { "Warning" }]);
        }
        let reads_console = saved.is_some()
            || job.as_ref().is_none_or(|job| job.program.terminal == Some(Terminal::Console));
        let sink = Sink::new(streams.output);
        let (console, console_thread) = sink.pipe(Stream::Stdout).map_err(failed)?;
        let (log, log_thread) = sink.pipe(Stream::Monitor).map_err(failed)?;
        command.stdin(if reads_console { streams.console_input } else { Stdio::null() });
        command.stdout(console).stderr(log);

        let shares = std::mem::take(&mut volumes.shares);
        let channel =
            job.as_ref().map(|_| Channel::listen(&agent, shares, sink.clone(), saved.is_some()));
        let channel = channel.transpose().map_err(failed)?;
        let program = mailbox.clone().zip(channel.as_ref().map(|channel| channel.started.clone()));
        let ports = network.as_ref().map(|network| network.ports.clone()).unwrap_or_default();
        let finish = move || drop((network, channel, console_thread.join(), log_thread.join()));
        let supervisor = Supervisor::spawn(command, mailbox, sink, finish)?;
        volumes.keep();
        Ok(Self {
            supervisor,
            attester,
            _daemon: daemon.clone(),
            _temporary: temporary,
            release: config.image.name,
            command: arguments,
            ports,
            api: ApiClient::new(api),
            provenance,
            agent,
            barrier,
            program,
            reads_console,
        })
    }

    /// `NAME:VERSION`.
    pub fn release(&self) -> &ImageRef {
        &self.release
    }

    /// The main program and its arguments, if they are known.
    pub fn command(&self) -> &[String] {
        &self.command
    }

    pub fn ports(&self) -> &[PortMapping] {
        &self.ports
    }

    /// Whether [`Streams::console_input`] reaches the guest.
    pub fn reads_console(&self) -> bool {
        self.reads_console
    }

    pub fn attester(&self) -> Option<&AttesterInfo> {
        self.attester.as_ref().map(|attester| &attester.info)
    }

    /// The monitor listens shortly after its start.
    pub fn api(&self) -> &ApiClient {
        &self.api
    }

    /// Or why it takes no checkpoint and no fork.
    pub(crate) fn provenance(&self) -> Result<Provenance, Refusal> {
        self.provenance.clone()
    }

    /// It answers once the VM is ready.
    pub fn agent(&self) -> Result<&Agent, Refusal> {
        self.barrier.clone().map_or(Ok(&self.agent), Err)
    }

    /// The main program, once the VM is ready.
    pub fn program(&self) -> Option<&Arc<Process>> {
        self.program.as_ref()?.1.get()?.as_ref()
    }

    /// Blocks until the program has started and the agent answers or, with neither, until the guest
    /// runs. False if the VM has ended first.
    pub fn wait_ready(&self) -> bool {
        if let Some((_, started)) = &self.program {
            return started.wait().is_some();
        }
        let is_running = || self.api.has_started();
        self.supervisor.wait_until(Duration::MAX, is_running);
        if let Ok(agent) = self.agent() {
            self.supervisor.wait_until(WITNESS_TIMEOUT, || agent.ping().is_ok());
        }
        self.supervisor.is_running()
    }

    /// Blocks until the VM has ended, and all its output has been passed on. Any number of threads
    /// may wait.
    pub fn wait(&self) -> Result<Exit, Refusal> {
        self.supervisor.exit.wait().clone()
    }

    /// `None` while the VM runs.
    pub fn try_wait(&self) -> Result<Option<Exit>, Refusal> {
        self.supervisor.exit.get().cloned().transpose()
    }

    /// A program gets SIGTERM, and SIGKILL after `timeout`; either way the guest then writes out its
    /// files. An init gets Ctrl-Alt-Del, and its VM is ended after `timeout`. It returns when the
    /// end is certain.
    pub fn stop(&self, timeout: Duration) {
        let supervisor = &self.supervisor;
        // A guest that never answers must not hold this up.
        let in_background =
            |call: Box<dyn FnOnce() + Send>| drop(thread::Builder::new().spawn(call));
        if let Some((mailbox, started)) = &self.program {
            let signal = |signal| {
                let agent = self.agent.clone();
                let started = started.clone();
                in_background(Box::new(move || {
                    started.wait().as_ref().map(|_| agent.signal(None, signal));
                }));
            };
            // From then on, the supervisor bounds the time.
            let has_ended = || mailbox.outcome().is_some();
            signal(libc::SIGTERM);
            if supervisor.wait_until(timeout, has_ended) {
                return;
            }
            signal(libc::SIGKILL);
            if self.program().is_some() && supervisor.wait_until(LAST_CHANCE, has_ended) {
                return;
            }
        } else {
            let api = self.api.clone();
            in_background(Box::new(move || drop(api.send_ctrl_alt_del())));
            supervisor.wait_until(timeout, || false);
        }
        self.terminate();
        supervisor.wait_until(LAST_CHANCE, || false);
        self.kill();
    }

    /// Asks the monitor to end, and returns at once. The guest is not told, and keeps only the
    /// writes that it has flushed.
    pub fn terminate(&self) {
        self.supervisor.signal(Signal::TERM);
    }

    /// Ends even a monitor that hangs. Flushed writes survive this too.
    pub fn kill(&self) {
        self.supervisor.signal(Signal::KILL);
    }
}

fn provenance(
    config: &SandboxConfig,
    daemon: &DaemonHandle,
    release: &Opened,
    sockets: &Folder,
    command: &[String],
) -> io::Result<Provenance> {
    let is_resumed = release.kind == ReleaseKind::Snapshot;
    let resumed_from = release.release.filter(|_| is_resumed).map(|id| Ancestor {
        name: release.name.clone(),
        version: release.version,
        release: id,
        root_hash: release.root_hash,
        superseded: false,
    });
    let origins = absolute_origins(&config.image.origins);
    Ok(Provenance {
        api_socket: config.api_socket.as_ref().map(absolute).transpose()?,
        monitors_folder: sockets.path(""),
        daemon_socket: daemon.socket().to_owned(),
        host: daemon.settings.absolute()?,
        image: ImageSpec { origins, ..config.image.clone() },
        read_only: config.read_only,
        resumed_from,
        process: release.process.clone(),
        command: command.to_vec(),
        drives: config.drives.iter().map(|it| absolute(&it.path)).collect::<Result<_, _>>()?,
        network: config.network.clone(),
        fork_obstacle: config.fork_obstacle(),
    })
}

fn socket_folder(config: &SandboxConfig) -> io::Result<(Folder, Option<TempDir>)> {
    if let Some(path) = &config.socket_dir {
        return Ok((Folder::open(path)?, None));
    }
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("rekindle-").permissions(private).tempdir()?;
    Ok((Folder::open(folder.path())?, Some(folder)))
}
