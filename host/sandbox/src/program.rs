//! Runs a program in the guest: gives the agent its job, and takes back how it ended.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::{Arc, Mutex};

use rekindle_agent::job::{Job, MAILBOX_BYTES, Outcome};
use rekindle_agent::protocol::{ProcessSpec, Terminal};
use rekindle_disk::lock;
use rekindle_disk::protocol::Refusal;
use rekindle_format::Process;

use crate::monitor::memory_file;

/// The ID of the guest's last drive.
pub const MAILBOX_DRIVE: &str = "rekindle_job";

/// Changes to what a container image runs. With any other image, what to run in place of its init.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// Replaces the image's entrypoint and its command.
    pub entrypoint: Option<String>,
    /// Replace the image's command.
    pub arguments: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, by name or number.
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub terminal: Option<Terminal>,
    /// Its input stays open until [`crate::Process::feed`] ends it.
    pub has_input: bool,
}

impl Program {
    pub(crate) fn is_named(&self) -> bool {
        let texts = [&self.entrypoint, &self.user, &self.working_dir];
        texts.iter().any(|it| it.is_some()) || !self.arguments.is_empty() || !self.env.is_empty()
    }

    pub(crate) fn spec(&self, process: Process) -> Result<ProcessSpec, Refusal> {
        let Process { entrypoint, command, mut env, user, working_dir } = process;
        let replaces_command = self.entrypoint.is_some() || !self.arguments.is_empty();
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
        if arguments.iter().chain(&env).any(|text| text.contains('\0')) {
            return Err(Refusal::failed("a program's arguments and variables cannot hold a NUL"));
        }
        Ok(ProcessSpec {
            arguments,
            env,
            user: self.user.clone().or(Some(user)),
            working_dir: self.working_dir.clone().or(Some(working_dir)),
            terminal: self.terminal,
            has_input: self.has_input,
        })
    }
}

pub struct Mailbox {
    pub file: Arc<File>,
    /// Readers share the file's position.
    reading: Mutex<()>,
}

impl Mailbox {
    pub fn new(job: &Job) -> io::Result<Self> {
        let mut file = memory_file("mailbox")?;
        file.write_all(&job.encode()?)?;
        file.set_len(MAILBOX_BYTES)?;
        Ok(Self { file: file.into(), reading: Mutex::default() })
    }

    /// `None` until the program has ended.
    pub fn outcome(&self) -> Option<Outcome> {
        let _reading = lock(&self.reading);
        (&*self.file).rewind().ok()?;
        Outcome::read(&*self.file)
    }
}

pub fn parse_variable(text: &str) -> Result<String, String> {
    match text.split_once('=') {
        Some((name, _)) if !name.is_empty() => Ok(text.to_owned()),
        _ => Err("write a variable as NAME=VALUE".into()),
    }
}
