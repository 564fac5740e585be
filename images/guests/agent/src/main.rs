//! The first process of a guest that runs a container image: mounts the image, runs the job from
//! the mailbox, leaves the outcome there, and powers off. It lives in an initrd, so that the image
//! holds nothing of ours.

mod context;
mod machine;
mod system;
mod user;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, fchown};
use std::process::{Command, ExitCode, Stdio};
use std::thread::{self, JoinHandle};

use rekindle_agent::{Job, Outcome};
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};
use rustix::system::{RebootCommand, reboot};

use crate::context::about;
use crate::user::User;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Exit statuses, as Docker has them.
const SETUP_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

fn main() -> ExitCode {
    // Anywhere else it would mount over the host's folders, and end all its processes.
    if !process::getpid().is_init() {
        eprintln!("rekindle-agent runs only as the first process of a guest");
        return ExitCode::FAILURE;
    }
    if let Err(why) = serve() {
        eprintln!("rekindle-agent: {why}");
        machine::drain_console();
    }
    let _ = reboot(RebootCommand::PowerOff);
    ExitCode::FAILURE
}

fn serve() -> io::Result<()> {
    let mut mailbox = machine::open_mailbox()?;
    let mut bytes = Vec::new();
    mailbox.read_to_end(&mut bytes)?;
    let job = Job::decode(&bytes).ok_or_else(|| io::Error::other("it is of another version"));
    let (outcome, output_thread) =
        match job.map_err(about("cannot read the job")).and_then(|job| run(&job)) {
            Ok(ended) => ended,
            Err(why) => (failure(SETUP_FAILED, why.to_string()), None),
        };
    system::kill_all();
    // Any of the steps between the two reports can hang, and the host must know not to wait for ever.
    report(&mailbox, &Outcome { is_flushing: true, ..outcome.clone() })?;
    while !matches!(process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
    machine::close_root();
    output_thread.map(JoinHandle::join);
    machine::drain_console();
    report(&mailbox, &outcome)
}

fn report(mailbox: &File, outcome: &Outcome) -> io::Result<()> {
    mailbox.write_all_at(&outcome.encode(), 0)?;
    mailbox.sync_all()
}

fn failure(status: u8, why: String) -> Outcome {
    Outcome { status, error: Some(why), ..Outcome::default() }
}

/// The thread that takes the program's output to the console.
type OutputThread = JoinHandle<io::Result<()>>;

/// Returns when the program has ended. What it has started may still run.
fn run(job: &Job) -> io::Result<(Outcome, Option<OutputThread>)> {
    machine::enter_root()?;
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let user = User::find(&job.user, &read("/etc/passwd"), &read("/etc/group"));
    let user = user.map_err(io::Error::other)?;
    let folder = format!("/{}", job.working_dir.trim_start_matches('/'));
    fs::create_dir_all(&folder)
        .map_err(about(format!("cannot make the working folder {folder:?}")))?;

    let program = job.arguments.first().map_or("", String::as_str);
    let mut command = Command::new(program);
    command.args(job.arguments.iter().skip(1)).current_dir(folder);
    command.env_clear().env("PATH", DEFAULT_PATH).env("HOME", &user.home);
    command.envs(job.env.iter().filter_map(|variable| variable.split_once('=')));

    // The user must own its output, or it could not open it again as /dev/stdout.
    let console = machine::open_console()?;
    let output_thread = if job.terminal {
        fchown(&console, Some(user.uid), None)?;
        command.stdin(console.try_clone()?).stdout(console.try_clone()?).stderr(console);
        None
    } else {
        let (reader, writer) = io::pipe()?;
        fchown(&writer, Some(user.uid), None)?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        Some(thread::spawn(move || copy(reader, console)))
    };
    let outcome = match system::spawn_as(command, &user, job.terminal) {
        Ok(child) => Outcome { status: wait_for(child)?, ..Outcome::default() },
        Err(why) => {
            let status = if why.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
            failure(status, format!("cannot run {program:?}: {why}"))
        }
    };
    Ok((outcome, output_thread))
}

/// Not `io::copy`, whose `splice` holds the pipe's lock while the slow console takes the bytes.
fn copy(mut from: impl Read, mut to: File) -> io::Result<()> {
    let mut buffer = [0; 4096];
    while let count @ 1.. = from.read(&mut buffer)? {
        io::Write::write_all(&mut to, &buffer[..count])?;
    }
    Ok(())
}

/// Reaps orphans meanwhile.
fn wait_for(child: Pid) -> io::Result<u8> {
    loop {
        if let Some((ended, how)) =
            rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?
            && ended == child
        {
            let signalled = how.terminating_signal().map(|signal| 128 + signal);
            return Ok(how.exit_status().or(signalled).unwrap_or(1) as u8);
        }
    }
}
