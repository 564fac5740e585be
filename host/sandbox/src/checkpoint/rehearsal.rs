//! Finds the pages that a checkpoint needs first, by resuming a copy of it that can reach nothing.
//! This process serves that copy's page faults, and lists them.

use std::fs::Permissions;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use rekindle_agent::protocol::ProcessSpec;
use rekindle_build::Changes;
use rekindle_disk::config::HealMode;
use rekindle_disk::os::socket::Socket;
use rekindle_disk::protocol::Refusal;
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, BootProfile};
use rekindle_vmm::snapshot::page_server;
use rustix::event::{PollFd, PollFlags, poll};

use crate::channel::stop_accepting;
use crate::config::SandboxConfig;
use crate::daemon::DaemonHandle;
use crate::folder::Folder;
use crate::fork::{CapturedFiles, Fork, PAGES_SOCKET};
use crate::net::Network;
use crate::output::{Stream, Streams};
use crate::provenance::Provenance;
use crate::sandbox::Sandbox;

/// Its programs get this long to touch what they work with.
const LINGER: Duration = Duration::from_millis(100);
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// `files` are a full capture, and `memory` is their memory.
pub fn rehearse(
    parent: &Provenance,
    files: &CapturedFiles,
    memory: &Changes,
) -> Result<BootProfile, Refusal> {
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("rekindle-").permissions(private).tempdir();
    let folder = folder.map_err(Refusal::failed)?;
    let sockets = Folder::open(folder.path()).map_err(Refusal::failed)?;
    let socket = Socket::bind(&sockets.path(PAGES_SOCKET)).map_err(Refusal::failed)?;
    socket.listener().set_nonblocking(false).map_err(Refusal::failed)?;

    let fork = Fork { files: files.clone(), parent: parent.clone(), is_rehearsal: true };
    let mut config = SandboxConfig::of_fork(fork);
    config.image.heal = HealMode::Off;
    config.image.heal_delay = None;
    config.image.heal_rate = None;
    config.image.scrub = None;
    config.network = Network::default();
    config.socket_dir = Some(folder.path().to_owned());
    let daemon = DaemonHandle::at(parent.daemon_socket.clone());
    let complaint = Arc::new(OnceLock::new());
    let first_said = complaint.clone();
    let streams = Streams::without_input(move |stream, data| {
        if stream == Stream::Monitor {
            first_said.get_or_init(|| String::from_utf8_lossy(data).trim().to_owned());
        }
        Ok(())
    });
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(socket.listener(), memory));
        let ran = Sandbox::start(&daemon, config, streams)
            .and_then(|sandbox| exercise(Arc::new(sandbox)));
        stop_accepting(socket.listener());
        let profile = server.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let ran = ran.map_err(|why| complaint.get().map_or(why, Refusal::failed));
        ran.and(profile.map_err(Refusal::failed))
    })
}

/// The VM is gone when it returns.
fn exercise(sandbox: Arc<Sandbox>) -> Result<(), Refusal> {
    let (done, outcome) = std::sync::mpsc::sync_channel(1);
    let running = sandbox.clone();
    let enter = move || {
        let is_ready = running.wait_ready();
        if let Some(agent) = running.agent().ok().filter(|_| is_ready) {
            // It goes through all of `exec`, and runs nothing.
            let nothing = ProcessSpec { arguments: vec!["/dev/null".into()], ..Default::default() };
            let _ = agent.exec(nothing).and_then(|process| process.wait(|_, _| {}));
        }
        let _ = done.send(is_ready);
    };
    thread::Builder::new().name("rehearsal".into()).spawn(enter).map_err(Refusal::failed)?;
    let has_resumed = outcome.recv_timeout(TIME_LIMIT) == Ok(true);
    thread::sleep(LINGER);
    sandbox.kill();
    let _ = sandbox.wait();
    has_resumed.then_some(()).ok_or_else(|| Refusal::failed("a copy of it did not resume here"))
}

/// Until the monitor has ended.
fn serve(listener: &UnixListener, memory: &Changes) -> io::Result<BootProfile> {
    let (monitor, _) = listener.accept()?;
    let faults = page_server::adopt(&monitor)?;
    let mut profile = BootProfile::default();
    loop {
        let mut watched =
            [faults.as_fd(), monitor.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut watched, None);
        if !watched[1].revents().is_empty() {
            return Ok(profile);
        }
        for offset in faults.faults() {
            let number = offset / BLOCK_BYTES;
            let mut page = [[0; BLOCK_SIZE]];
            if memory.data.contains(number) {
                (memory.read)(number, &mut page)?;
                profile.add(number..number + 1);
            }
            // It fails once the monitor is ending.
            let _ = faults.supply(offset, &page[0]);
        }
    }
}
