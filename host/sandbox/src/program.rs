//! Runs a program in the guest: gives the agent its job, and takes back how it ended.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rekindle_agent::{Job, Outcome, SECTOR};
use rekindle_disk::protocol::Refusal;
use rekindle_format::Process;

use crate::monitor::memory_file;

/// Changes to what a container image runs. With any other image, what to run in place of its init.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// Replaces the image's entrypoint and its command.
    pub entrypoint: Option<String>,
    /// Replace the image's command.
    pub arguments: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    /// Gives the program the console as its terminal. Without one it gets no input.
    pub terminal: bool,
}

impl Program {
    pub(crate) fn is_named(&self) -> bool {
        self.entrypoint.is_some() || !self.arguments.is_empty() || !self.env.is_empty()
    }

    /// `None` if neither the release nor the caller names a program, so that the image's init runs.
    pub(crate) fn job(&self, process: Option<Process>) -> Result<Option<Job>, Refusal> {
        let replaces_command = self.entrypoint.is_some() || !self.arguments.is_empty();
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
        arguments.extend(if replaces_command { self.arguments.clone() } else { command });
        if arguments.is_empty() {
            return Err(Refusal::failed("it names no program to run; give one after --"));
        }
        env.extend_from_slice(&self.env);
        // A NUL ends a field of the job, so what follows it would pass for another field.
        if arguments.iter().chain(&env).any(|text| text.contains('\0')) {
            return Err(Refusal::failed("a program's arguments and variables cannot hold a NUL"));
        }
        Ok(Some(Job { arguments, env, user, working_dir, terminal: self.terminal }))
    }
}

/// The guest's last drive.
pub struct Mailbox {
    pub file: Arc<File>,
}

impl Mailbox {
    pub fn new(job: &Job) -> io::Result<Self> {
        let mut file = memory_file("mailbox")?;
        file.write_all(&job.encode())?;
        Ok(Self { file: file.into() })
    }

    /// `None` until the program has ended.
    pub fn outcome(&self) -> Option<Outcome> {
        let mut sector = [0; SECTOR];
        self.file.read_exact_at(&mut sector, 0).ok()?;
        Outcome::decode(&sector)
    }
}
