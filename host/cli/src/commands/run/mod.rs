//! `run`: starts `rekindle-vmm` on a verified root drive, and stays for as long as it does.

mod attestation;
mod container;
mod devices;
mod guest_files;
mod hardening;
mod shutdown;
mod snapshot;
mod terminal;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use clap::Args;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{Boot, ReleaseKind, Selector};
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::{Value, json};

use self::container::{Mailbox, Program};
use self::devices::Devices;
pub use self::guest_files::{GuestFile, find_guest_file};
use self::terminal::Terminal;
use super::Outcome;
use super::services::Recording;
use crate::args::{Drive, Image};
use crate::output::note;
use crate::signals;

const MONITOR: &str = "rekindle-vmm";
const CMDLINE: &str = "console=ttyS0 reboot=k panic=1";

#[derive(Args)]
pub struct Run {
    /// An ELF or bzImage kernel [default: the release's; for a program, or if it has none, the host's]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// [default: for a program, the guest agent; with the release's kernel, its own]
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line; the root device is added to it [default: the release's, or a serial console]
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,
    /// [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u8>,
    /// [default: 512]
    #[arg(long, value_name = "MIB")]
    pub memory: Option<u32>,
    /// Serve the monitor's REST API on this socket
    #[arg(long, value_name = "PATH")]
    pub api_sock: Option<PathBuf>,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub drive: Drive,
    #[command(flatten)]
    pub recording: Recording,
    #[command(flatten)]
    pub devices: Devices,
    #[command(flatten)]
    pub hardening: hardening::Hardening,
    #[command(flatten)]
    pub attestation: attestation::Attestation,
    #[command(flatten)]
    pub program: Program,
}

pub fn run(args: Run) -> Outcome {
    let mut image = args.image.drive_spec(&args.drive);
    image.record_profile.clone_from(&args.recording.record_profile);
    let service = args.image.host.service()?;
    let release = rekindle_disk::drive::describe(&image, &service.socket)?;
    // What is decided here holds for this release, and its channel may move meanwhile.
    image.name.selector = Selector::Version(release.version);
    image.domain = Some(release.domain);
    if release.kind == ReleaseKind::Snapshot {
        let config = snapshot::config(&args, &image, &service.socket)
            .map_err(|why| why.about(&image.name))?;
        return Ok(launch(&args, &config, &service.socket, true, None)?.into());
    }
    let job = match args.initrd {
        Some(_) => None,
        None => args.program.job(release.process).map_err(|why| why.about(&image.name))?,
    };
    // The agent loads no modules, which a release's own kernel may need.
    let own_boot = release.boot.filter(|_| job.is_none());
    let kernel = match &args.kernel {
        None if own_boot.is_none() => Some(find_guest_file(GuestFile::Kernel)?),
        named => named.clone(),
    };
    let agent = job.as_ref().map(|_| find_guest_file(GuestFile::Agent)).transpose()?;
    let initrd = agent.as_deref().or(args.initrd.as_deref());

    let mailbox = job.as_ref().map(Mailbox::new).transpose().map_err(cannot_describe)?;
    let config = machine_config(
        &args,
        &image,
        own_boot.as_deref(),
        [kernel.as_deref(), initrd],
        mailbox.as_ref(),
    )
    .map_err(cannot_describe)?;
    let mut config = args.hardening.configure(config);
    let _attester = args.attestation.start(&mut config)?;
    let takes_input = job.is_none_or(|job| job.terminal);
    match (launch(&args, &config, &service.socket, takes_input, mailbox.as_ref())?, mailbox) {
        (0, Some(mailbox)) => Ok(mailbox.status(&image.name)?.into()),
        (status, _) => Ok(status.into()),
    }
}

fn machine_config(
    args: &Run,
    image: &ImageSpec,
    own_boot: Option<&Boot>,
    [kernel, initrd]: [Option<&Path>; 2],
    mailbox: Option<&Mailbox>,
) -> io::Result<Value> {
    // `json!` would panic on a path that is not UTF-8.
    let image = serde_json::to_value(image)?;
    let (kernel, initrd) = (serde_json::to_value(kernel)?, serde_json::to_value(initrd)?);
    let default_cmdline = if mailbox.is_some() { container::CMDLINE } else { CMDLINE };
    let cmdline = args.cmdline.as_deref().or(own_boot.and_then(|boot| boot.cmdline.as_deref()));
    let ip = args.devices.ip_argument().map(|argument| argument + " ");
    let cmdline = ip.unwrap_or_default() + cmdline.unwrap_or(default_cmdline);
    let mut drives = vec![json!({
        "drive_id": "root",
        "is_root_device": true,
        "is_read_only": args.drive.read_only,
        "cache_type": "Writeback",
        "image": image,
    })];
    drives.extend(args.devices.drives());
    drives.extend(mailbox.map(|Mailbox(file)| {
        json!({ "drive_id": "mailbox", "is_root_device": false, "path_on_host": inherited_path(file) })
    }));
    Ok(json!({
        "vsock": args.devices.vsock.as_ref().map(|path| json!({ "guest_cid": 3, "uds_path": path })),
        "boot-source": {
            "image": own_boot.map(|_| image),
            "kernel_image_path": kernel,
            "initrd_path": initrd,
            "boot_args": cmdline,
        },
        "machine-config": { "vcpu_count": args.cpus.unwrap_or(1), "mem_size_mib": args.memory.unwrap_or(512) },
        "drives": drives,
        "network-interfaces": Vec::from_iter(args.devices.interfaces()),
    }))
}

fn cannot_describe(why: io::Error) -> Refusal {
    Refusal::failed(format!("cannot describe the VM to the monitor: {why}"))
}

/// Returns the monitor's exit status.
fn launch(
    args: &Run,
    config: &Value,
    daemon: &Path,
    takes_input: bool,
    mailbox: Option<&Mailbox>,
) -> Result<u8, Refusal> {
    let mut file = inherited_file("config").map_err(cannot_describe)?;
    write!(file, "{config}").and_then(|()| file.rewind()).map_err(cannot_describe)?;
    let mut command = Command::new(monitor());
    command.arg("--config-file").arg(inherited_path(&file));
    command.arg("--daemon-socket").arg(daemon).arg("--lossless-console");
    match &args.api_sock {
        Some(path) => command.arg("--api-sock").arg(path),
        None => command.arg("--no-api"),
    };
    if !takes_input {
        command.stdin(Stdio::null());
    }
    run_monitor(command, takes_input.then(Terminal::find).flatten(), mailbox)
}

/// A nameless file that the monitor inherits.
pub fn inherited_file(label: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(label, MemfdFlags::empty())?.into())
}

pub fn inherited_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Returns its exit status, as a shell would give it; or 0 if its guest outstayed its program.
fn run_monitor(
    mut command: Command,
    terminal: Option<Terminal>,
    mailbox: Option<&Mailbox>,
) -> Result<u8, Refusal> {
    end_with_parent(&mut command);
    let failed = |why| {
        Refusal::failed(format!("cannot run {MONITOR}, which belongs beside rekindle: {why}"))
    };
    let keys = terminal.as_ref().map(|_| io::pipe()).transpose().map_err(failed)?;
    let keys = keys.map(|(reader, writer)| {
        command.stdin(reader);
        writer
    });
    let mut child = command.spawn().map_err(failed)?;
    // Unlike a process id, this cannot come to mean another process.
    let process = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
    let process = Arc::new(process.map_err(|why| failed(why.into()))?);
    let stopped = process.clone();
    let stop = move || _ = rustix::process::pidfd_send_signal(&stopped, Signal::TERM);
    let on_signal = stop.clone();
    signals::on_stop(move |_| on_signal())?;
    if let Some((terminal, keys)) = terminal.as_ref().zip(keys) {
        let forwarding = terminal.forward(keys, stop);
        forwarding.map_err(|why| Refusal::failed(format!("cannot use the terminal: {why}")))?;
    }
    if mailbox.is_some_and(|mailbox| !shutdown::ends_in_time(&process, mailbox)) {
        note("rekindle: the guest has not powered off after its program ended; ending the VM");
        // The monitor may be what hangs. Flushed writes survive this, and the console has no buffer.
        return child.kill().and_then(|()| child.wait()).map(|_| 0).map_err(failed);
    }
    let status = child.wait().map_err(failed)?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// The one beside this program, or else the one on the `PATH`.
pub fn monitor() -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name(MONITOR));
    beside.ok().filter(|path| path.exists()).unwrap_or_else(|| MONITOR.into())
}

/// A monitor must not outlive a `run` that was killed: its daemon may have been inside.
#[expect(unsafe_code)]
fn end_with_parent(command: &mut Command) {
    let hook = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
    // SAFETY: between fork and exec the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(hook) };
}
