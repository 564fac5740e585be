//! One VM, from its start to its end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rekindle_disk::protocol::Refusal;
use rekindle_format::{ImageRef, ReleaseKind, Selector};
use rustix::process::Signal;

use crate::api::ApiClient;
use crate::attester::{AttesterInfo, AttesterThread};
use crate::config::SandboxConfig;
use crate::daemon::DaemonHandle;
use crate::exit::Exit;
use crate::program::Mailbox;
use crate::supervisor::Supervisor;
use crate::{boot, monitor, snapshot};

/// Where the guest's serial console and the monitor's log lead.
pub struct Console {
    pub input: Stdio,
    /// Nothing is dropped: the guest waits for a slow reader.
    pub output: OwnedFd,
    pub log: Stdio,
}

impl Console {
    /// This process's standard input, output and error.
    pub fn inherit() -> io::Result<Self> {
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        Ok(Self { input: Stdio::inherit(), output, log: Stdio::inherit() })
    }

    fn attach(self, monitor: &mut Command, takes_input: bool) -> io::Result<OwnedFd> {
        monitor.stdin(if takes_input { self.input } else { Stdio::null() });
        monitor.stdout(self.output.try_clone()?).stderr(self.log).arg("--lossless-console");
        Ok(self.output)
    }
}

/// Dropping it kills the VM, and waits until that is gone.
pub struct Sandbox {
    // First, so that the monitor ends before what it uses.
    supervisor: Supervisor,
    attester: Option<AttesterThread>,
    _daemon: DaemonHandle,
    release: ImageRef,
    api: Option<ApiClient>,
    takes_input: bool,
}

impl Sandbox {
    /// Returns once the release is admitted and the monitor runs. What the monitor itself refuses
    /// is in its log, and shows as [`Exit::Monitor`].
    pub fn start(
        daemon: &DaemonHandle,
        mut config: SandboxConfig,
        console: Console,
    ) -> Result<Self, Refusal> {
        let release = rekindle_disk::drive::describe(&config.image, daemon.socket())?;
        // What is decided here holds for this release, and its channel may move meanwhile.
        config.image.name.selector = Selector::Version(release.version);
        config.image.domain = Some(release.domain);
        let about_release = |why: Refusal| why.about(&config.image.name);
        let failed = |why| Refusal::failed(format!("cannot describe the VM to the monitor: {why}"));

        let is_snapshot = release.kind == ReleaseKind::Snapshot;
        let job = match is_snapshot || config.initrd.is_some() {
            true => None,
            false => config.program.job(release.process).map_err(about_release)?,
        };
        let mailbox = job.as_ref().map(Mailbox::new).transpose().map_err(failed)?;
        let mut file = match is_snapshot {
            true => snapshot::config_file(&config, daemon.socket()).map_err(about_release)?,
            false => boot::config_file(&config, release.boot.as_deref(), mailbox.as_ref())?,
        };
        let attester = config.attestation.map(AttesterThread::start).transpose()?;
        file.attestation = attester.as_ref().map(|attester| attester.config.clone());

        let inherited = mailbox.as_ref().map(|mailbox| Arc::clone(&mailbox.file));
        let command = monitor::command(&config.installation.monitor, &file, inherited);
        let mut command = command.map_err(failed)?;
        command.arg("--daemon-socket").arg(daemon.socket());
        match &config.api_socket {
            Some(path) => command.arg("--api-sock").arg(path),
            None => command.arg("--no-api"),
        };
        let takes_input = job.is_none_or(|job| job.terminal);
        let output = console.attach(&mut command, takes_input).map_err(failed)?;
        Ok(Self {
            supervisor: Supervisor::spawn(command, mailbox, output)?,
            attester,
            _daemon: daemon.clone(),
            release: config.image.name,
            api: config.api_socket.map(ApiClient::new),
            takes_input,
        })
    }

    /// `NAME:VERSION`.
    pub fn release(&self) -> &ImageRef {
        &self.release
    }

    /// Whether the console's input reaches the guest. A program without a terminal gets none.
    pub fn takes_input(&self) -> bool {
        self.takes_input
    }

    pub fn attester(&self) -> Option<&AttesterInfo> {
        self.attester.as_ref().map(|attester| &attester.info)
    }

    /// `None` without an `api_socket`. The monitor listens there shortly after its start.
    pub fn api(&self) -> Option<&ApiClient> {
        self.api.as_ref()
    }

    /// Blocks until the VM has ended. Any number of threads may wait.
    pub fn wait(&self) -> Result<Exit, Refusal> {
        self.supervisor.exit.wait().clone()
    }

    /// `None` while the VM runs.
    pub fn try_wait(&self) -> Result<Option<Exit>, Refusal> {
        self.supervisor.exit.get().cloned().transpose()
    }

    /// Asks the monitor to end, and returns at once. The guest is not told, and keeps only the
    /// writes that it has flushed.
    pub fn stop(&self) {
        self.supervisor.signal(Signal::TERM);
    }

    /// Ends even a monitor that hangs. Flushed writes survive this too.
    pub fn kill(&self) {
        self.supervisor.signal(Signal::KILL);
    }
}
