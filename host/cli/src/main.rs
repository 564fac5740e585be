//! `rekindle`: arguments and output. The work is done by the crates that it calls.

mod args;
mod commands;
mod output;
mod signals;

use std::process::ExitCode;

use clap::Parser;
use rekindle_daemon::LogFormat;

use crate::args::{Cli, Command};
use crate::commands::{disk, doctor, host, publisher, repository, run, services};

fn main() -> ExitCode {
    let command = Cli::parse().command;
    match command {
        // Its configuration says how.
        Command::Daemon(_) => {}
        Command::Serve(_) | Command::Blk(_) | Command::Run(_) => output::keep_log(LogFormat::Text),
        _ => output::show_warnings(),
    }
    let outcome = match command {
        Command::Keygen(args) => publisher::keygen(args),
        Command::Publish(args) => publisher::publish(args),
        Command::Promote(args) => publisher::promote(args),
        Command::List(args) => repository::list(args),
        Command::Mirror(args) => repository::mirror(args),
        Command::Pin(args) => repository::pin(args, true),
        Command::Unpin(args) => repository::pin(args, false),
        Command::Prune(args) => repository::prune(args),
        Command::Serve(args) => services::serve(args),
        Command::Daemon(args) => services::daemon(args),
        Command::Blk(args) => services::blk(args),
        Command::Run(args) => run::run(args),
        Command::Heal(args) => disk::heal(args),
        Command::Check(args) => disk::check(args),
        Command::Export(args) => disk::export(args),
        Command::Status(args) => host::status(args),
        Command::Warm(args) => host::warm(args),
        Command::Remove(args) => host::remove(args),
        Command::Grant(args) => host::grant(args),
        Command::Doctor(args) => doctor::doctor(args),
    };
    outcome.unwrap_or_else(|refusal| {
        output::note(&format!("rekindle: {refusal}"));
        refusal.exit_status().into()
    })
}
