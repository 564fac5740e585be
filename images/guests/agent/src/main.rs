//! The first process of a guest that runs a container image: mounts the image, runs the job from
//! the mailbox, serves the host meanwhile, leaves the outcome in the mailbox, and powers off. It
//! lives in an initrd, so that the image holds nothing of ours.

mod channel;
mod machine;
mod mailbox;
mod volumes;

use std::cell::Cell;
use std::fs;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rekindle_agent::context::about;
use rekindle_agent::job::{Job, Outcome};
use rekindle_agent::process::working_dir;
use rekindle_agent::protocol::{Ended, Purpose, SETUP_FAILED};
use rekindle_agent::server::{self, Server};
use rekindle_agent::system;
use rustix::process::{self, Resource, Rlimit};
use rustix::system::{RebootCommand, reboot};

use crate::machine::Root;
use crate::mailbox::Mailbox;

/// For telling those who have run a further process that it was killed.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// As systemd has them. The kernel's own hard limit of 4,096 is too low for many a server.
const OPEN_FILES: Rlimit = Rlimit { current: Some(1024), maximum: Some(524_288) };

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
    let mailbox = Arc::new(Mailbox::open()?);
    let job = mailbox.job().ok_or_else(|| io::Error::other("the job is of another version"))?;
    let server = Arc::new(Server::new(job.program.clone(), job.allows_entry));
    let (ended, output_thread) = match start(&job, &server, &mailbox) {
        Ok(output_thread) => {
            let status = std::iter::repeat_with(|| server.processes.reap()).flatten().next();
            (Ended { status: status.unwrap_or(1), error: None }, Some(output_thread))
        }
        Err(ended) => (ended, None),
    };
    server.processes.kill_all();
    // Any of the steps between the two reports can hang, and the host must know not to wait for ever.
    mailbox.report(&Outcome { ended: ended.clone(), is_flushing: true })?;
    server.processes.reap_all();
    server.finish(LAST_ANSWERS);
    machine::close(job.mounts.iter().rev().map(|mount| &*mount.path).chain(["/"]));
    output_thread.map(JoinHandle::join);
    machine::drain_console();
    mailbox.report(&Outcome { ended, is_flushing: false })
}

/// Returns the thread that takes the program's output to the host.
fn start(
    job: &Job,
    server: &Arc<Server>,
    mailbox: &Arc<Mailbox>,
) -> Result<JoinHandle<io::Result<()>>, Ended> {
    let failed = |why| Ended::failure(SETUP_FAILED, why);
    let channel = server::listen()
        .and_then(|listener| Ok((listener, channel::dial(&job.secret, Purpose::Program)?)));
    let (listener, host) = match channel {
        Err(why) if job.needs_channel => {
            let need = "cannot reach the host; the kernel needs CONFIG_VIRTIO_VSOCKETS=y";
            return Err(failed(about(need)(why)));
        }
        channel => channel.ok().unzip(),
    };
    prepare(job).map_err(failed)?;
    let relay = server.processes.spawn(&job.program)?;

    server.set_secret(&job.secret);
    let server = server.clone();
    let mailbox = mailbox.clone();
    let last_secret = Cell::new(job.secret.clone());
    let carry = move || {
        let has_channel = listener.is_some();
        if let Some(listener) = listener {
            let server = server.clone();
            thread::Builder::new().spawn(move || server.serve(&listener, || Ok(())))?;
        }
        channel::carry(relay, host, || {
            let Job { secret, hostname, .. } = has_channel.then(|| mailbox.job())??;
            if last_secret.replace(secret.clone()) != secret {
                // It is a copy, and must not go on as its original would.
                let _ = system::reseed(secret.as_bytes());
                machine::rename(&hostname);
            }
            server.set_secret(&secret);
            channel::dial(&secret, Purpose::Program).ok()
        })
    };
    thread::Builder::new().spawn(carry).map_err(failed)
}

fn prepare(job: &Job) -> io::Result<()> {
    let root = Root::enter(&job.hostname)?;
    volumes::mount_all(job)?;
    let folder = working_dir(&job.program);
    fs::create_dir_all(&folder)
        .map_err(about(format!("cannot make the working folder {folder:?}")))?;
    process::setrlimit(Resource::Nofile, OPEN_FILES)?;
    root.seal()
}
