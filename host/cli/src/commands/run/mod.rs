//! `run`: joins a sandbox to this process's terminal and signals, and stays for as long as it runs.

mod flags;
mod terminal;

use std::io;
use std::sync::Arc;

use rekindle_disk::protocol::Refusal;
use rekindle_format::ImageRef;
use rekindle_sandbox::{Console, Exit, Sandbox};

pub use self::flags::Run;
use self::terminal::RawTerminal;
use super::attest::announce;
use crate::error::CommandResult;
use crate::output::note;
use crate::signals;

pub fn run(args: Run) -> CommandResult {
    let config = args.config()?;
    let daemon = args.image.host.daemon()?;
    let no_terminal = |why| Refusal::failed(format!("cannot use the terminal: {why}"));
    let mut console = Console::inherit().map_err(no_terminal)?;
    let keys = terminal::is_in_foreground().then(io::pipe).transpose().map_err(no_terminal)?;
    let keys = keys.map(|(reader, writer)| {
        console.input = reader.into();
        writer
    });
    let sandbox = Arc::new(Sandbox::start(&daemon, config, console)?);

    let running = Arc::downgrade(&sandbox);
    let stop = move || running.upgrade().iter().for_each(|sandbox| sandbox.stop());
    let on_signal = stop.clone();
    signals::on_stop(move |_| on_signal())?;
    sandbox.attester().inspect(|attester| announce(attester, note));
    let terminal = keys.filter(|_| sandbox.takes_input()).map(|to| RawTerminal::forward(to, stop));
    let terminal = terminal.transpose().map_err(no_terminal)?;
    let exit = sandbox.wait()?;
    drop(terminal);
    explain(&exit, sandbox.release());
    Ok(exit.status().into())
}

/// The monitor has spoken for itself, in its log.
fn explain(exit: &Exit, image: &ImageRef) {
    match exit {
        Exit::PoweredOff | Exit::Monitor(_) => {}
        Exit::ProgramLost => note(&format!(
            "rekindle: {image}: the guest stopped before its program ended; \
             --cmdline 'console=ttyS0 panic=-1' shows what its kernel says"
        )),
        Exit::Program(program) => {
            program.error.as_ref().inspect(|why| note(&format!("rekindle: {image}: {why}")));
            if !program.is_flushed {
                note(&format!(
                    "rekindle: {image}: the program ended with status {}, but the guest did not shut down; \
                     its last output, and writes that it had not flushed, may be lost",
                    program.status
                ));
            }
        }
    }
}
