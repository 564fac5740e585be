//! Starts processes, signals them and reaps them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitId, WaitIdOptions, WaitOptions};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes, Winsize};

use crate::context::about;
use crate::protocol::{
    CANNOT_RUN, Ended, Kind, NOT_FOUND, ProcessSpec, SETUP_FAILED, Terminal, WindowSize,
};
use crate::relay::{Pipes, Relay};
use crate::system;
use crate::user::User;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

struct Child {
    /// Takes its status.
    exit: PipeWriter,
    terminal: Option<File>,
}

#[derive(Default)]
struct Table {
    children: HashMap<Pid, Child>,
    /// The first to be started, and its status once it has ended.
    main: Option<(Pid, Option<u8>)>,
    is_closed: bool,
}

/// Nothing is reaped without the lock, so an ID in the table means that very process.
#[derive(Default)]
pub struct Processes {
    table: Mutex<Table>,
    started: Condvar,
}

impl Processes {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn spawn(&self, spec: &ProcessSpec) -> Result<Relay, Ended> {
        let set_up = |why| Ended::failure(SETUP_FAILED, why);
        let user = User::in_image(spec.user.as_deref()).map_err(set_up)?;
        let mut command = command(spec, &user).map_err(set_up)?;
        let pipes = connect(&mut command, spec, &user).map_err(set_up)?;
        let terminal = pipes.terminal().map(File::try_clone).transpose().map_err(set_up)?;
        let (ended, exit) = io::pipe().map_err(set_up)?;

        let mut table = self.table();
        if table.is_closed {
            return Err(set_up(io::Error::other("the VM is shutting down")));
        }
        let program = command.get_program().to_owned();
        let pid = system::spawn_as(command, &user, spec.terminal.is_some()).map_err(|why| {
            let status = if why.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
            Ended::failure(status, format!("cannot run {program:?}: {why}"))
        })?;
        table.children.insert(pid, Child { exit, terminal });
        table.main.get_or_insert((pid, None));
        self.started.notify_one();
        Ok(Relay::new(pid, pipes, ended))
    }

    fn with_child(
        &self,
        process: Option<i32>,
        act: impl FnOnce(Pid, &Child) -> io::Result<()>,
    ) -> io::Result<()> {
        let table = self.table();
        let main = table.main.map(|(pid, _)| pid);
        let pid = process.map_or(main, |raw| Pid::from_raw(raw.max(0)));
        let child = pid.and_then(|pid| table.children.get_key_value(&pid));
        let (pid, child) = child.ok_or_else(|| io::Error::other("no such process runs"))?;
        act(*pid, child)
    }

    pub fn signal(&self, process: Option<i32>, signal: i32) -> io::Result<()> {
        self.with_child(process, |pid, _| system::kill(pid.as_raw_pid(), signal))
    }

    pub fn hang_up(&self, process: Pid) {
        let group = |pid: Pid, _: &Child| system::kill(-pid.as_raw_pid(), libc::SIGHUP);
        let _ = self.with_child(Some(process.as_raw_pid()), group);
    }

    pub fn resize(&self, process: Option<i32>, size: WindowSize) -> io::Result<()> {
        self.with_child(process, |_, child| match &child.terminal {
            Some(terminal) => resize(terminal, size),
            None => Err(io::Error::other("the process has no terminal")),
        })
    }

    /// Waits until at least one child has ended, or one has been started where there was none. Gives
    /// the status of the first process, once that has ended.
    pub fn reap(&self) -> Option<u8> {
        let found = process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut table = self.table();
        if matches!(found, Err(Errno::CHILD)) && table.children.is_empty() {
            table = self.started.wait(table).unwrap_or_else(PoisonError::into_inner);
        }
        table.reap(WaitOptions::NOHANG);
        table.main.and_then(|(_, status)| status)
    }

    /// Kills every other process of the guest, and lets no more start.
    pub fn kill_all(&self) {
        self.table().is_closed = true;
        let _ = system::kill(-1, libc::SIGKILL);
    }

    pub fn reap_all(&self) {
        self.table().reap(WaitOptions::empty());
    }
}

impl Table {
    /// Orphans too.
    fn reap(&mut self, options: WaitOptions) {
        while let Ok(Some((pid, how))) = rustix::io::retry_on_intr(|| process::wait(options)) {
            let signalled = how.terminating_signal().map(|signal| 128 + signal);
            let status = how.exit_status().or(signalled).unwrap_or(1) as u8;
            if let Some(mut child) = self.children.remove(&pid) {
                let _ = child.exit.write_all(&[status]);
            }
            if self.main == Some((pid, None)) {
                self.main = Some((pid, Some(status)));
            }
        }
    }
}

/// A relative one counts from the root.
pub fn working_dir(spec: &ProcessSpec) -> std::path::PathBuf {
    Path::new("/").join(spec.working_dir.as_deref().unwrap_or_default())
}

fn command(spec: &ProcessSpec, user: &User) -> io::Result<Command> {
    let folder = working_dir(spec);
    // Otherwise it would seem to be the program that is missing.
    fs::metadata(folder.join(".")).map_err(about(format!("cannot work in {folder:?}")))?;
    let mut command = Command::new(spec.arguments.first().map_or("", String::as_str));
    command.args(spec.arguments.iter().skip(1)).current_dir(folder);
    command.env_clear().env("PATH", DEFAULT_PATH).env("HOME", &user.home);
    command.env("HOSTNAME", &*rustix::system::uname().nodename().to_string_lossy());
    if let Some(Terminal::Pseudo(_)) = spec.terminal {
        command.env("TERM", "xterm");
    }
    command.envs(spec.env.iter().filter_map(|variable| variable.split_once('=')));
    Ok(command)
}

/// Gives `command` its standard streams, and returns their other ends.
fn connect(command: &mut Command, spec: &ProcessSpec, user: &User) -> io::Result<Pipes> {
    // The user must own a stream, or it could not open it again as /dev/stdout.
    let owned = |end: OwnedFd| fchown(&end, Some(user.uid), None).map(|()| end);
    let unblocked = |end: OwnedFd| rustix::fs::fcntl_setfl(&end, OFlags::NONBLOCK).map(|()| end);
    let mut pipes = Pipes::default();
    let terminal = match spec.terminal {
        Some(Terminal::Console) => open_console()?.into(),
        Some(Terminal::Pseudo(size)) => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags).map_err(about("cannot make a terminal"))?;
            pty::unlockpt(&master)?;
            let master = File::from(unblocked(master)?);
            resize(&master, size)?;
            let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
            pipes.outputs.push((Kind::Output, master.try_clone()?));
            pipes.input = Some(master);
            pipes.is_terminal = true;
            slave
        }
        None => {
            let mut output = |kind| {
                let (reader, writer) = io::pipe()?;
                pipes.outputs.push((kind, OwnedFd::from(reader).into()));
                owned(writer.into())
            };
            command.stdout(output(Kind::Output)?).stderr(output(Kind::Errors)?);
            command.stdin(Stdio::null());
            if spec.has_input {
                let (reader, writer) = io::pipe()?;
                command.stdin(owned(reader.into())?);
                pipes.input = Some(unblocked(writer.into())?.into());
            }
            return Ok(pipes);
        }
    };
    let terminal = owned(terminal)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Ok(pipes)
}

fn resize(terminal: &File, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(terminal, size)?)
}

/// The serial port, set to pass output as it is, since the host's terminal ends lines.
pub fn open_console() -> io::Result<File> {
    let console = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0)?);
    let mut modes = termios::tcgetattr(&console).map_err(about("the kernel has no console"))?;
    modes.output_modes -= OutputModes::OPOST;
    termios::tcsetattr(&console, OptionalActions::Now, &modes)?;
    Ok(console)
}
