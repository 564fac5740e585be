//! Runs a program in the guest: gives the agent its job, and takes back how it ended.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::FileExt;

use clap::Args;
use rekindle_agent::{Job, Outcome, SECTOR};
use rekindle_disk::protocol::Refusal;
use rekindle_format::Process;

use crate::output::note;

/// The console carries the program's output, so the kernel says nothing on it.
pub const CMDLINE: &str = "console=ttyS0 loglevel=0 reboot=k panic=-1";

#[derive(Args)]
#[command(next_help_heading = "Program")]
pub struct Program {
    /// Run this in place of a container image's entrypoint and command
    #[arg(long, value_name = "PROGRAM", conflicts_with = "initrd")]
    entrypoint: Option<String>,
    /// Set a variable for the program; may be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable, conflicts_with = "initrd")]
    env: Vec<String>,
    /// Replace a container image's command; with any other image, run this in place of its init
    #[arg(last = true, value_name = "ARGS", conflicts_with = "initrd")]
    arguments: Vec<String>,
}

impl Program {
    pub fn is_named(&self) -> bool {
        self.entrypoint.is_some() || !self.arguments.is_empty() || !self.env.is_empty()
    }

    /// `None` if neither the release nor the user names a program, so that the image's init runs.
    pub fn job(&self, process: Option<Process>) -> Result<Option<Job>, Refusal> {
        let is_asked_for = self.entrypoint.is_some() || !self.arguments.is_empty();
        if process.is_none() && !self.is_named() {
            return Ok(None);
        }
        let Process { entrypoint, command, mut env, user, working_dir } =
            process.unwrap_or_default();
        let mut arguments = match self.entrypoint.as_deref() {
            None => entrypoint,
            Some("") => Vec::new(),
            Some(program) => vec![program.to_owned()],
        };
        arguments.extend(if is_asked_for { self.arguments.clone() } else { command });
        if arguments.is_empty() {
            return Err(Refusal::failed("it names no program to run; give one after --"));
        }
        env.extend_from_slice(&self.env);
        let terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        Ok(Some(Job { arguments, env, user, working_dir, terminal }))
    }
}

fn variable(text: &str) -> Result<String, &'static str> {
    match text.split_once('=') {
        Some((name, _)) if !name.is_empty() => Ok(text.to_owned()),
        _ => Err("write it as NAME=VALUE"),
    }
}

/// The guest's last drive.
pub struct Mailbox(pub File);

impl Mailbox {
    pub fn new(job: &Job) -> io::Result<Self> {
        let mut file = super::inherited_file("mailbox")?;
        file.write_all(&job.encode())?;
        Ok(Self(file))
    }

    /// `None` until the program has ended.
    pub fn outcome(&self) -> Option<Outcome> {
        let mut sector = [0; SECTOR];
        self.0.read_exact_at(&mut sector, 0).ok()?;
        Outcome::decode(&sector)
    }

    /// The program's exit status, once the VM has ended.
    pub fn status(&self, image: &impl Display) -> Result<u8, Refusal> {
        let Some(outcome) = self.outcome() else {
            let why = "the guest stopped before its program ended; \
                       --cmdline 'console=ttyS0 panic=-1' shows what its kernel says";
            return Err(Refusal::failed(why).about(image));
        };
        outcome.error.inspect(|why| note(&format!("rekindle: {image}: {why}")));
        if !outcome.is_flushing {
            return Ok(outcome.status);
        }
        note(&format!(
            "rekindle: {image}: the program ended with status {}, but the guest did not shut down; \
             its last output, and writes that it had not flushed, may be lost",
            outcome.status
        ));
        // That must not pass for a success.
        Ok(outcome.status.max(1))
    }
}
