//! A detached VM's keeper is this program once more, with the same arguments, in a session of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::thread;

use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{
    DaemonHandle, HostSettings, Keeper, Launch, Listing, LogQuery, Registry, STOP_TIMEOUT,
    SandboxConfig, Stream, Streams, launch,
};

use super::report::explain;
use crate::commands::attest::announce;
use crate::error::CommandResult;
use crate::output::{note, say};
use crate::{allocator, attach, limits, signals};

const IS_KEEPER: &str = "REKINDLE_KEEPER";

pub fn is_keeper() -> bool {
    std::env::var_os(IS_KEEPER).is_some()
}

pub fn keeper_command() -> Command {
    let mut arguments = std::env::args_os();
    // Unlike its path, this stays right through an upgrade.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).env(IS_KEEPER, "1");
    command
}

pub fn start() -> CommandResult {
    let launched = launch(keeper_command(), &[]);
    let Launch { name, said } =
        launched.map_err(|why| Refusal::failed(format!("cannot start the VM's keeper: {why}")))?;
    said.lines().for_each(note);
    Ok(name.map_or_else(ExitCode::from, |name| {
        say(name.as_str());
        ExitCode::SUCCESS
    }))
}

pub fn keep(host: &HostSettings, listing: Listing, config: SandboxConfig) -> CommandResult {
    rustix::process::setsid().map_err(Refusal::failed)?;
    // It would be "exe".
    let _ = rustix::thread::set_name(c"rekindle");
    allocator::keep_heaps_small();
    limits::allow_many_files();
    let daemon = DaemonHandle::of_host(host)?;
    let registry = Registry::open(&host.config()?)?;
    let streams = Streams::without_input(|_, _| Ok(()));
    let keeper = Keeper::start(Ok(registry.clone()), &daemon, listing, config, streams)?;
    let vm = registry.find(keeper.name())?;
    let running = Arc::downgrade(&keeper);
    signals::on_stop(move |_| running.upgrade().iter().for_each(|it| it.stop(STOP_TIMEOUT)))?;
    keeper.sandbox().attester().inspect(|attester| announce(attester, note));

    let is_ready = keeper.wait_ready();
    if !is_ready {
        // The log goes with the name.
        keeper.sandbox().wait()?;
        let query = LogQuery { stream: Some(Stream::Monitor), ..LogQuery::default() };
        let _ = vm.logs(query, || false, attach::write);
    } else if detach(&keeper).is_err() {
        // Whoever wanted it has gone, and never learnt its name.
        keeper.stop(STOP_TIMEOUT);
    }
    let exit = keeper.wait()?;
    explain(&exit, keeper.sandbox().release());
    Ok(exit.status().max((!is_ready).into()).into())
}

/// From here on, what this process says goes to the VM's log.
fn detach(keeper: &Arc<Keeper>) -> io::Result<()> {
    let (mut said, errors) = io::pipe()?;
    let log = Arc::downgrade(keeper);
    thread::Builder::new().name("log".into()).spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = said.read(&mut buffer) {
            log.upgrade().inspect(|keeper| keeper.log(&buffer[..count]));
        }
    })?;
    rustix::stdio::dup2_stderr(errors)?;
    writeln!(io::stdout(), "{}", keeper.name())?;
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
