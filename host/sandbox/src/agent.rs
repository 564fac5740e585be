//! The host's end of the calls to a guest's agent. Whatever comes back may be a lie: it is bounded,
//! and is only ever shown or passed on.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rekindle_agent::pack::{Source, top_name};
use rekindle_agent::protocol::{
    self, CHUNK_BYTES, Call, DataReader, DataWriter, Ended, Kind, PORT, ProcessSpec, Reply,
    Request, WindowSize,
};
use rekindle_agent::unpack::{Rules, unpack};
use rekindle_disk::lock;
use rekindle_disk::protocol::Refusal;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::output::Stream;

const VSOCK: &str = "vsock";
/// For the guest's kernel.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// For the agent, whose read of the disk may wait for an origin.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(660);

type Connection = BufReader<UnixStream>;

/// What it takes to reach an agent, besides its VM's folder of sockets.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentAddress {
    /// The guest's vsock, if the caller has named its path.
    pub vsock: Option<PathBuf>,
    pub secret: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CopyOptions {
    /// Copies what the source points to, if it is a link.
    pub follows_link: bool,
    /// Replaces files of the host. Those of the guest are always replaced.
    pub overwrites: bool,
}

#[derive(Clone)]
pub struct Agent {
    pub(crate) address: AgentAddress,
    pub(crate) sockets: Folder,
}

impl Agent {
    pub(crate) fn vsock(&self) -> PathBuf {
        self.address.vsock.clone().unwrap_or_else(|| self.sockets.path(VSOCK))
    }

    fn connect(&self, call: Call) -> io::Result<Connection> {
        let mut request = format!("CONNECT {PORT}\n").into_bytes();
        protocol::send(&mut request, &Request { secret: self.address.secret.clone(), call })?;
        let mut stream = UnixStream::connect(self.vsock())?;
        let limit = |stream: &UnixStream, limit| {
            stream.set_read_timeout(Some(limit)).and(stream.set_write_timeout(Some(limit)))
        };
        limit(&stream, CONNECT_TIMEOUT)?;
        stream.write_all(&request)?;
        let mut connection = BufReader::new(stream);
        connection.by_ref().take(32).skip_until(b'\n')?;
        limit(connection.get_ref(), ANSWER_TIMEOUT).map(|()| connection)
    }

    /// Returns once the agent has accepted the call.
    fn begin(&self, call: Call) -> Result<Connection, Refusal> {
        let mut connection = self.connect(call).map_err(lost)?;
        match protocol::receive(&mut connection).map_err(lost)? {
            Reply::Started { .. } => Ok(connection),
            Reply::Ended(ended) => Err(refused(ended)),
        }
    }

    pub fn ping(&self) -> Result<(), Refusal> {
        self.begin(Call::Ping).map(drop)
    }

    pub(crate) fn set_clock(&self) -> Result<(), Refusal> {
        let since_1970 = std::time::UNIX_EPOCH.elapsed().map_err(Refusal::failed)?;
        self.begin(Call::SetClock { since_1970 }).map(drop)
    }

    /// Starts a further process. If that fails, [`Process::wait`] says why.
    pub fn exec(&self, spec: ProcessSpec) -> Result<Process, Refusal> {
        let connection = self.connect(Call::Exec(spec)).map_err(lost)?;
        Process::adopt(connection, self.clone()).map_err(lost)
    }

    /// With no `process`, for the main program.
    pub fn signal(&self, process: Option<i32>, signal: i32) -> Result<(), Refusal> {
        self.begin(Call::Signal { process, signal }).map(drop)
    }

    pub fn resize(&self, process: Option<i32>, size: WindowSize) -> Result<(), Refusal> {
        self.begin(Call::Resize { process, size }).map(drop)
    }

    /// The guest's file or folder, as a tar archive that nobody has checked.
    pub fn read_archive(
        &self,
        path: &str,
        follows_link: bool,
    ) -> Result<impl Read + use<>, Refusal> {
        let connection = self.begin(Call::Pack { path: absolute(path), follows_link })?;
        Ok(DataReader::new(BufReader::with_capacity(CHUNK_BYTES, connection)))
    }

    /// Unpacks a tar archive in the guest's folder `path`.
    pub fn write_archive(&self, path: &str, mut archive: impl Read) -> Result<(), Refusal> {
        let copy = |to: &mut dyn Write| {
            let mut to = io::BufWriter::with_capacity(CHUNK_BYTES, to);
            io::copy(&mut archive, &mut to).and_then(|_| to.flush())
        };
        self.send_archive(path, None, copy)
    }

    /// Names mean what they do to `docker cp`. The copies belong to root.
    pub fn copy_in(&self, from: &Path, to: &str, options: CopyOptions) -> Result<(), Refusal> {
        let source = Source::find(from, options.follows_link).map_err(Refusal::failed)?;
        self.send_archive(to, top_name(from), |to| source.pack(to))
    }

    /// The copies belong to this process's user.
    pub fn copy_out(&self, from: &str, to: &Path, options: CopyOptions) -> Result<(), Refusal> {
        let mut archive = self.read_archive(from, options.follows_link)?;
        let rules = Rules { replaces: options.overwrites, ..Rules::default() };
        let unpacked = unpack(&mut archive, to, top_name(absolute(from).as_ref()), rules);
        // Only the end of the stream shows that the guest has left nothing out.
        let ended = unpacked.and_then(|()| io::copy(&mut archive.take(4096), &mut io::sink()));
        ended.map(drop).map_err(|why| match why.kind() {
            ErrorKind::AlreadyExists => Refusal::failed(format!("{why}; --overwrite replaces it")),
            _ => explain(why),
        })
    }

    fn send_archive(
        &self,
        path: &str,
        top: Option<&OsStr>,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Refusal> {
        let top = top.map(|name| name.as_bytes().to_owned());
        let mut connection = self.begin(Call::Unpack { path: absolute(path), top })?;
        let mut writer = DataWriter { to: connection.get_ref(), kind: Kind::Input };
        match write(&mut writer).and_then(|()| writer.finish()) {
            // A guest that hangs up has said why.
            Err(why) if !is_hang_up(&why) => return Err(explain(why)),
            _ => {}
        }
        match protocol::receive(&mut connection).map_err(lost)? {
            Reply::Ended(Ended { error: None, .. }) => Ok(()),
            Reply::Ended(ended) => Err(refused(ended)),
            Reply::Started { .. } => Err(lost(ErrorKind::InvalidData.into())),
        }
    }
}

/// A process in a guest. One thread can wait for it while others feed and signal it.
pub struct Process {
    /// Its ID in the guest, or how it has failed to start.
    started: Result<i32, Ended>,
    stream: UnixStream,
    connection: Mutex<Connection>,
    agent: Agent,
}

impl Process {
    pub(crate) fn adopt(mut connection: Connection, agent: Agent) -> io::Result<Self> {
        let started = match protocol::receive(&mut connection)? {
            Reply::Started { process } => Ok(process.unwrap_or(0)),
            Reply::Ended(ended) => Err(ended),
        };
        let stream = connection.get_ref().try_clone()?;
        stream.set_read_timeout(None).and(stream.set_write_timeout(None))?;
        Ok(Self { started, stream, connection: connection.into(), agent })
    }

    pub fn id(&self) -> Option<i32> {
        self.started.as_ref().ok().copied()
    }

    /// Passes all of `input` on, and then ends the process's input.
    pub fn feed(&self, mut input: impl Read) -> io::Result<()> {
        let mut writer = DataWriter { to: &self.stream, kind: Kind::Input };
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut copy = || loop {
            match input.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => writer.write_all(&buffer[..count])?,
                Err(why) if why.kind() == ErrorKind::Interrupted => {}
                Err(why) => return Err(why),
            }
        };
        copy().and(writer.finish())
    }

    pub fn signal(&self, signal: i32) -> Result<(), Refusal> {
        self.agent.signal(self.id().or(Some(0)), signal)
    }

    pub fn resize(&self, size: WindowSize) -> Result<(), Refusal> {
        self.agent.resize(self.id().or(Some(0)), size)
    }

    /// Ends [`Process::wait`]. The process's group gets SIGHUP, as it does when this is dropped.
    pub fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// Gives `output` all that the process writes.
    pub fn wait(&self, mut output: impl FnMut(Stream, &[u8])) -> Result<Ended, Refusal> {
        if let Err(ended) = &self.started {
            return Ok(ended.clone());
        }
        let mut connection = lock(&self.connection);
        let mut data = Vec::new();
        loop {
            match protocol::read_frame(&mut *connection, &mut data).map_err(lost)? {
                // The agent looks whether the stream is still there.
                Kind::Output if data.is_empty() => {}
                Kind::Output => output(Stream::Stdout, &data),
                Kind::Errors => output(Stream::Stderr, &data),
                Kind::Message | Kind::Input => break,
            }
        }
        match protocol::parse(&data).map_err(lost)? {
            Reply::Ended(ended) => Ok(ended),
            Reply::Started { .. } => Err(lost(ErrorKind::InvalidData.into())),
        }
    }
}

/// As with Docker, a relative path counts from the guest's root.
fn absolute(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

fn is_hang_up(why: &io::Error) -> bool {
    matches!(why.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

fn refused(ended: Ended) -> Refusal {
    ended.error.map_or_else(|| lost(ErrorKind::InvalidData.into()), Refusal::failed)
}

/// For an error that may be a file's as well as the stream's.
fn explain(why: io::Error) -> Refusal {
    let is_the_streams = matches!(why.kind(), ErrorKind::UnexpectedEof | ErrorKind::WouldBlock);
    if is_the_streams || is_hang_up(&why) { lost(why) } else { Refusal::failed(why) }
}

fn lost(why: io::Error) -> Refusal {
    Refusal::failed(match why.kind() {
        ErrorKind::WouldBlock => "the guest's agent does not answer; the VM may be paused".into(),
        ErrorKind::InvalidData => format!("the guest's agent makes no sense: {why}"),
        ErrorKind::UnexpectedEof => "the guest's agent has hung up; the VM may have ended".into(),
        _ => format!("the guest's agent is out of reach; the VM may have ended: {why}"),
    })
}
