//! `run`: starts `rekindle-vmm` on a verified root drive, and stays for as long as it does.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;

use clap::Args;
use rekindle_proto::Refusal;
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::json;

use super::Outcome;
use crate::args::{Drive, Image};
use crate::signals;

const MONITOR: &str = "rekindle-vmm";

#[derive(Args)]
pub struct Run {
    /// An ELF or bzImage kernel
    #[arg(long, value_name = "FILE")]
    pub kernel: PathBuf,
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line; the root device is added to it
    #[arg(long, value_name = "TEXT", default_value = "console=ttyS0 reboot=k panic=1")]
    pub cmdline: String,
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u8,
    #[arg(long, value_name = "MIB", default_value_t = 512)]
    pub memory: u32,
    /// Serve the monitor's REST API on this socket
    #[arg(long, value_name = "PATH")]
    pub api_sock: Option<PathBuf>,
    #[command(flatten)]
    pub image: Image,
    #[command(flatten)]
    pub drive: Drive,
}

pub fn run(args: Run) -> Outcome {
    let config = machine_config(&args)
        .map_err(|why| Refusal::failed(format!("cannot describe the VM to the monitor: {why}")))?;
    let service = args.image.host.service()?;
    let mut command = Command::new(monitor());
    command.arg("--config-file").arg(format!("/proc/self/fd/{}", config.as_raw_fd()));
    command.arg("--daemon-socket").arg(&service.socket);
    match &args.api_sock {
        Some(path) => command.arg("--api-sock").arg(path),
        None => command.arg("--no-api"),
    };
    end_with_parent(&mut command);
    let failed = |why| {
        Refusal::failed(format!("cannot run {MONITOR}, which belongs beside rekindle: {why}"))
    };
    let mut child = command.spawn().map_err(failed)?;
    // Unlike a process id, this cannot come to mean another process.
    if let Ok(process) = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()) {
        signals::on_stop(move |_| {
            let _ = rustix::process::pidfd_send_signal(process, Signal::TERM);
        })?;
    }
    let status = child.wait().map_err(failed)?;
    Ok((status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8).into())
}

/// A nameless file that the monitor inherits.
fn machine_config(args: &Run) -> io::Result<File> {
    let image = serde_json::to_value(args.image.drive_spec(&args.drive))?;
    let (kernel, initrd) =
        (serde_json::to_value(&args.kernel)?, serde_json::to_value(&args.initrd)?);
    let config = json!({
        "boot-source": { "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": args.cmdline },
        "machine-config": { "vcpu_count": args.cpus, "mem_size_mib": args.memory },
        "drives": [{
            "drive_id": "root",
            "is_root_device": true,
            "is_read_only": args.drive.read_only,
            "cache_type": "Writeback",
            "image": image,
        }],
    });
    let mut file = File::from(rustix::fs::memfd_create("config", MemfdFlags::empty())?);
    serde_json::to_writer(&file, &config)?;
    file.rewind()?;
    Ok(file)
}

/// The one beside this program, or else the one on the `PATH`.
fn monitor() -> PathBuf {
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
