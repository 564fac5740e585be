//! `exec`.

use std::sync::{Arc, OnceLock};

use clap::Args;
use rekindle_disk::protocol::Refusal;
use rekindle_sandbox::{Name, Process, ProcessSpec};
use signal_hook::consts::SIGPIPE;

use crate::args::Host;
use crate::attach::{self, ProcessFlags};
use crate::error::CommandResult;
use crate::output::note;

#[derive(Args)]
pub struct Exec {
    vm: Name,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    process: ProcessFlags,
    #[command(flatten)]
    host: Host,
}

pub fn exec(Exec { vm, command, process: flags, host }: Exec) -> CommandResult {
    let agent = host.registry()?.find(&vm)?.agent()?;
    let about_vm = |why: Refusal| why.about(&vm);
    let process = agent.exec(ProcessSpec {
        arguments: command,
        env: flags.env.clone(),
        user: flags.user.clone(),
        working_dir: flags.workdir.clone(),
        terminal: flags.terminal(),
        has_input: flags.interactive,
    });
    let process = Arc::new(process.map_err(about_vm)?);

    // The signal that this process stands for, or why its output could not be written.
    let given_up = Arc::new(OnceLock::new());
    let give_up = {
        let process: Arc<Process> = process.clone();
        let given_up = given_up.clone();
        move |cause: Result<i32, Refusal>| {
            let _ = given_up.set(cause);
            process.hang_up();
        }
    };
    let target = process.clone();
    let on_signal = give_up.clone();
    attach::forward_signals(move || Some(target.clone()), move |signal| on_signal(Ok(signal)))?;
    let terminal = flags.attach(&process)?;
    let ended = process.wait(|stream, data| {
        if let Err(why) = attach::write(stream, data) {
            give_up(attach::unless_unread(Err(why)).map(|()| SIGPIPE));
        }
    });
    drop(terminal);
    if let Some(cause) = given_up.get() {
        return Ok((128 + cause.clone()? as u8).into());
    }
    let ended = ended.map_err(about_vm)?;
    ended.error.inspect(|why| note(&format!("rekindle: {vm}: {why}")));
    Ok(ended.status.into())
}
