//! The commands for VMs that run: `ps`, `logs`, `exec`, `cp`, `stop`, `checkpoint` and `fork`, and their REST API.

pub mod api;
pub mod checkpoint;
pub mod copy;
pub mod exec;
pub mod listing;

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use rekindle_sandbox::{LogQuery, Name, STOP_TIMEOUT, Stream};

use crate::args::Host;
use crate::attach;
use crate::error::CommandResult;
use crate::output::{note, say};

#[derive(Args)]
pub struct Logs {
    vm: Name,
    /// Go on until the VM has ended
    #[arg(long, short)]
    follow: bool,
    /// Start this many lines before the end
    #[arg(long, short = 'n', value_name = "LINES")]
    tail: Option<usize>,
    /// Show the monitor's log in place of the guest's output
    #[arg(long)]
    monitor: bool,
    #[command(flatten)]
    host: Host,
}

#[derive(Args)]
pub struct Stop {
    #[arg(required = true, value_name = "VM")]
    vms: Vec<Name>,
    /// How long the command has between SIGTERM and SIGKILL
    #[arg(long, short, alias = "time", value_name = "SECONDS", default_value_t = STOP_TIMEOUT.as_secs() as u32)]
    timeout: u32,
    #[command(flatten)]
    host: Host,
}

pub fn logs(Logs { vm, follow, tail, monitor, host }: Logs) -> CommandResult {
    let query = LogQuery { follow, tail, stream: monitor.then_some(Stream::Monitor) };
    let show =
        |stream, data: &[u8]| attach::write(if monitor { Stream::Stdout } else { stream }, data);
    attach::unless_unread(host.registry()?.find(&vm)?.logs(query, || true, show))?;
    Ok(ExitCode::SUCCESS)
}

/// All at once, and each whatever becomes of the others.
pub fn stop(Stop { vms, timeout, host }: Stop) -> CommandResult {
    let registry = host.registry()?;
    let stop = |name| registry.find(name)?.stop(Duration::from_secs(timeout.into()));
    let mut status = ExitCode::SUCCESS;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(vms.iter().map(|name| (name, scope.spawn(|| stop(name)))));
        for (name, thread) in threads {
            match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(()) => say(name.as_str()),
                Err(why) => {
                    note(&format!("rekindle: {why}"));
                    status = ExitCode::FAILURE;
                }
            }
        }
    });
    Ok(status)
}
