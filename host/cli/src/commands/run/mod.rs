//! `run`: starts a VM, and either stays with it in the foreground or leaves it to a keeper.

pub mod detached;
mod flags;
mod report;

use std::io;
use std::process::Stdio;
use std::sync::Arc;

use rekindle_sandbox::{Keeper, Streams, Terminal};

pub use self::flags::Run;
use self::report::explain;
use super::attest::announce;
use crate::attach::{self, no_terminal};
use crate::error::CommandResult;
use crate::output::note;
use crate::terminal::{self, RawTerminal};
use crate::{limits, signals};

pub fn run(args: Run) -> CommandResult {
    let config = args.config()?;
    let host = &args.image.host;
    if args.detach && !detached::is_keeper() {
        return detached::start();
    } else if args.detach {
        return detached::keep(&host.settings(), args.listing(), config);
    }
    limits::allow_many_files();
    let is_on_console = config.program.terminal == Some(Terminal::Console);
    let daemon = host.daemon()?;
    let keys = terminal::is_in_foreground().then(io::pipe).transpose().map_err(no_terminal)?;
    let (console_input, keys) = keys.unzip();
    let console_input = console_input.map_or_else(Stdio::inherit, Stdio::from);
    let streams = Streams { console_input, output: Box::new(attach::write) };
    let keeper = Keeper::start(host.registry(), &daemon, args.listing(), config, streams)?;
    let sandbox = keeper.sandbox();

    let running = Arc::downgrade(&keeper);
    let program = move || running.upgrade()?.sandbox().program().cloned();
    let running = Arc::downgrade(&keeper);
    let end = move || running.upgrade().iter().for_each(|keeper| keeper.sandbox().terminate());
    let on_signal = end.clone();
    match is_on_console {
        true => signals::on_stop(move |_| on_signal())?,
        false => attach::forward_signals(program, move |_| on_signal())?,
    }
    sandbox.attester().inspect(|attester| announce(attester, note));
    let console = keys.filter(|_| sandbox.reads_console()).map(|to| RawTerminal::forward(to, end));
    let console = console.transpose().map_err(no_terminal)?;
    keeper.wait_ready();
    let program = sandbox.program().filter(|_| !sandbox.reads_console());
    let terminal = program.map(|program| args.program.process.attach(program)).transpose()?;
    let exit = keeper.wait()?;
    drop((console, terminal));
    explain(&exit, sandbox.release());
    Ok(exit.status().into())
}
