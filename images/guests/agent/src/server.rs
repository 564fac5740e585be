//! Answers the host's calls, each on a thread of its own.

use std::ffi::OsStr;
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::pack::Source;
use crate::process::Processes;
use crate::protocol::{
    self, CHUNK_BYTES, Call, DataReader, DataWriter, Ended, HOST_CID, Kind, PORT, ProcessSpec,
    Reply, Request,
};
use crate::unpack::{Rules, unpack};

const BACKLOG: i32 = 256;
const STARTED: Reply = Reply::Started { process: None };

#[derive(Default)]
pub struct Server {
    pub processes: Processes,
    secret: Mutex<String>,
    /// A further process inherits its variables, its user and its folder.
    main: ProcessSpec,
    allows_entry: bool,
    /// Each call holds it for reading, until it has been answered.
    calls: RwLock<()>,
}

pub fn listen() -> io::Result<Socket> {
    let listener = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, PORT))?;
    listener.listen(BACKLOG).map(|()| listener)
}

impl Server {
    pub fn new(main: ProcessSpec, allows_entry: bool) -> Self {
        Self { main, allows_entry, ..Self::default() }
    }

    pub fn set_secret(&self, secret: &str) {
        secret.clone_into(&mut self.secret.lock().unwrap_or_else(PoisonError::into_inner));
    }

    /// Calls `prepare` before it answers each call.
    pub fn serve(&self, listener: &Socket, prepare: impl Fn() -> io::Result<()>) -> ! {
        thread::scope(|scope| {
            loop {
                let Ok((host, address)) = listener.accept() else {
                    // The guest is short of memory or of descriptors.
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                // A process of the guest could connect too, through a loopback transport.
                if address.as_vsock_address().is_some_and(|(cid, _)| cid == HOST_CID)
                    && prepare().is_ok()
                {
                    let _ = thread::Builder::new().spawn_scoped(scope, || self.answer(host));
                }
            }
        })
    }

    /// Gives the calls that are under way some time to be answered.
    pub fn finish(&self, limit: Duration) {
        let began = Instant::now();
        while self.calls.try_write().is_err() && began.elapsed() < limit {
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn answer(&self, host: Socket) -> io::Result<()> {
        let _call = self.calls.read();
        let Request { secret, call } = protocol::receive(&host)?;
        let own = self.secret.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let started = |()| protocol::send(&host, &STARTED);
        let result = match call {
            _ if !protocol::is_same_secret(&secret, &own) => Err(io::Error::other("wrong secret")),
            Call::Ping => started(()),
            Call::Signal { process, signal } => {
                self.processes.signal(process, signal).and_then(started)
            }
            Call::Resize { process, size } => {
                self.processes.resize(process, size).and_then(started)
            }
            _ if !self.allows_entry => Err(io::Error::other("its policy does not allow that")),
            Call::SetClock { since_1970 } => set_clock(since_1970).and_then(started),
            Call::Exec(spec) => return self.exec(spec, host),
            Call::Pack { path, follows_link } => send_archive(path.as_ref(), follows_link, &host),
            Call::Unpack { path, top } => {
                started(()).and_then(|()| take_archive(path.as_ref(), top.as_deref(), &host))
            }
        };
        let ended = result.map_or_else(|why| Ended::failure(1, why), |()| Ended::default());
        protocol::send(&host, &Reply::Ended(ended))
    }

    fn exec(&self, spec: ProcessSpec, host: Socket) -> io::Result<()> {
        let spec = ProcessSpec {
            env: [&self.main.env[..], &spec.env].concat(),
            user: spec.user.or(self.main.user.clone()),
            working_dir: spec.working_dir.or(self.main.working_dir.clone()),
            ..spec
        };
        let mut relay = match self.processes.spawn(&spec) {
            Ok(relay) => relay,
            Err(ended) => return protocol::send(&host, &Reply::Ended(ended)),
        };
        if relay.serve(&host).is_err() {
            self.processes.hang_up(relay.pid);
        }
        drop(host);
        relay.discard()
    }
}

fn set_clock(since_1970: Duration) -> io::Result<()> {
    let time = since_1970.try_into().map_err(io::Error::other)?;
    Ok(rustix::time::clock_settime(rustix::time::ClockId::Realtime, time)?)
}

fn send_archive(path: &Path, follows_link: bool, host: &Socket) -> io::Result<()> {
    let source = Source::find(path, follows_link)?;
    protocol::send(host, &STARTED)?;
    let mut writer = DataWriter { to: host, kind: Kind::Output };
    source.pack(&mut writer)?;
    writer.finish()
}

fn take_archive(path: &Path, top: Option<&[u8]>, host: &Socket) -> io::Result<()> {
    let mut reader = DataReader::new(BufReader::with_capacity(CHUNK_BYTES, host));
    let rules = Rules { replaces: true, is_trusted: true, keeps_owners: false };
    unpack(&mut reader, path, top.map(OsStr::from_bytes), rules)?;
    io::copy(&mut reader, &mut io::sink()).map(drop)
}
