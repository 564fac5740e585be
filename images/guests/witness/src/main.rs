//! The first process of an attested guest. It starts a [`service`], which has IMA measure all that runs
//! from then on, and becomes the initrd's own `/init`.
//!
//! If the machine has a TPM and measuring cannot begin, nothing else runs: it could forge measurements.

mod entry;
mod guard;
mod patches;
mod service;
mod ssh_agent;
mod tpm;

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use rekindle_agent::context::about;
use rustix::system::{RebootCommand, reboot};

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let outcome = if name == service::NAME {
        service::run()
    } else if name == entry::NAME {
        entry::run()
    } else if rustix::process::getpid().is_init() {
        let why = start_service().err().unwrap_or_else(|| {
            about("cannot run /init")(Command::new("/init").args(arguments).exec())
        });
        eprintln!("rekindle-witness: {why}");
        let _ = rustix::termios::tcdrain(io::stderr());
        let _ = reboot(RebootCommand::PowerOff);
        Err(why)
    } else {
        Err(io::Error::other("it runs only as the first process of a guest"))
    };
    let outcome = outcome.inspect_err(|why| eprintln!("rekindle-witness: {why}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn start_service() -> io::Result<()> {
    let mut service = Command::new(service::PROGRAM);
    let service = service.arg0(service::NAME).stdout(Stdio::piped()).spawn();
    let output = service.map_err(about("cannot start the service"))?.stdout;
    let is_ready = output.is_some_and(|mut output| output.read_exact(&mut [0]).is_ok());
    is_ready.then_some(()).ok_or_else(|| io::Error::other("measuring has not begun"))
}
