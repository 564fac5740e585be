//! `rekindle`: arguments and output. The work is done by the crates that it calls.

mod allocator;
mod args;
mod attach;
mod commands;
mod error;
mod limits;
mod output;
mod signals;
mod terminal;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use rekindle_daemon::LogFormat;

use crate::commands::{
    Cli, Command, attest, disk, doctor, floors, host, inspect, patch, permits, publisher,
    repository, run, services, stage, vms,
};
use crate::error::Error;

fn main() -> ExitCode {
    #[cfg(feature = "tpm")]
    silence_libtss2();
    let command = Cli::parse().command;
    match command {
        // Its configuration says how.
        Command::Daemon(_) => {}
        Command::Serve(_)
        | Command::Blk(_)
        | Command::Run(_)
        | Command::Fork(_)
        | Command::Attester(_)
        | Command::Api(_) => output::keep_log(LogFormat::Text),
        _ => output::show_warnings(),
    }
    let result = match command {
        Command::Keygen(args) => publisher::keygen(args),
        Command::Publish(args) => publisher::publish(args),
        Command::Promote(args) => publisher::promote(args),
        Command::Sign(args) => publisher::sign(args),
        Command::List(args) => repository::list(args),
        Command::Inspect(args) => inspect::inspect(args),
        Command::Mirror(args) => repository::mirror(args),
        Command::Pin(args) => repository::pin(args, true),
        Command::Unpin(args) => repository::pin(args, false),
        Command::Delete(args) => repository::delete(args),
        Command::Prune(args) => repository::prune(args),
        Command::Serve(args) => services::serve(args),
        Command::Daemon(args) => services::daemon(args),
        Command::Blk(args) => services::blk(args),
        Command::Run(args) => run::run(*args),
        Command::Ps(args) => vms::listing::ps(args),
        Command::Logs(args) => vms::logs(args),
        Command::Exec(args) => vms::exec::exec(args),
        Command::Cp(args) => vms::copy::cp(args),
        Command::Stop(args) => vms::stop(args),
        Command::Checkpoint(args) => vms::checkpoint::checkpoint(args),
        Command::Fork(args) => vms::checkpoint::fork(args),
        Command::Api(args) => vms::api::api(args),
        Command::Heal(args) => disk::heal(args),
        Command::Check(args) => disk::check(args),
        Command::Export(args) => disk::export(args),
        Command::Status(args) => host::status(args),
        Command::Stage(args) => stage::stage(args),
        Command::Patch(args) => patch::patch(args),
        Command::Attest(args) => attest::attest(args),
        Command::Allow(args) => permits::allow(args),
        Command::Permits(args) => permits::permits(args),
        Command::Attester(args) => attest::attester(args),
        Command::Identity(args) => attest::identity(args),
        Command::Reload(args) => host::reload(args),
        Command::Floors(args) => floors::floors(args),
        Command::Remove(args) => host::remove(args),
        Command::Grant(args) => host::grant(args),
        Command::Doctor(args) => doctor::doctor(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rekindle", &mut script);
            output::say(String::from_utf8_lossy(&script).trim_end());
            Ok(ExitCode::SUCCESS)
        }
    };
    result.unwrap_or_else(|error| match error {
        Error::Usage(why) => Cli::command().error(ErrorKind::ArgumentConflict, why).exit(),
        Error::Refused(refusal) => {
            output::note(&format!("rekindle: {refusal}"));
            refusal.exit_status().into()
        }
    })
}

/// It prints lines of its own even for answers that are expected, and only this setting stops it.
#[cfg(feature = "tpm")]
#[expect(unsafe_code)]
fn silence_libtss2() {
    if std::env::var_os("TSS2_LOG").is_none() {
        // SAFETY: `main` calls this first, so there is no other thread.
        unsafe { std::env::set_var("TSS2_LOG", "all+none") };
    }
}
