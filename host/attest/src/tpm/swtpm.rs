//! The `swtpm` process. It has no socket in the file system and no state on a disk, so nothing else
//! can reach it, and nothing is left after a kill.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rekindle_witness::HEADER_BYTES;
use rustix::fs::MemfdFlags;
use rustix::io::{FdFlags, fcntl_setfd};

/// Shorter than the monitor's timeout for its attester.
const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE: usize = 4096;

/// The TPM's lasting memory.
pub(super) struct State(File);

impl State {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::fs::memfd_create("tpm", MemfdFlags::CLOEXEC)?.into()))
    }
}

pub(super) struct Swtpm {
    process: Child,
    /// `None` after a failure, when the next response might be that to an earlier command.
    stream: Option<UnixStream>,
}

impl Swtpm {
    /// It ends by itself when its stream closes.
    pub fn start(program: &Path, state: &State) -> io::Result<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut command = Command::new(program);
        command.args(["socket", "--tpm2", "--flags", "not-need-init"]);
        command.arg("--fd").arg(theirs.as_raw_fd().to_string());
        command.args(["--tpmstate", "backend-uri=file:///proc/self/fd/1"]);
        // Its own group keeps a terminal's Ctrl-C from it.
        command.stdin(Stdio::null()).stdout(state.0.try_clone()?).process_group(0);
        // A guest could make it talk without end.
        command.stderr(Stdio::null());
        #[expect(unsafe_code, reason = "swtpm takes no standard descriptor as its stream")]
        // SAFETY: Between fork and exec this makes one system call, and allocates nothing.
        unsafe {
            command.pre_exec(move || Ok(fcntl_setfd(&theirs, FdFlags::empty())?));
        }
        let process = command.spawn().map_err(|why| {
            io::Error::other(format!("cannot run {program:?} ({why}); install swtpm 0.7 or later"))
        })?;
        Ok(Self { process, stream: Some(stream) })
    }

    /// `swtpm` wants each command in one write.
    pub fn exchange(&mut self, command: &[u8]) -> io::Result<Vec<u8>> {
        let mut stream = self.stream.take().ok_or_else(|| io::Error::other("swtpm has failed"))?;
        let mut exchange = || {
            let mut response = vec![0; HEADER_BYTES];
            stream.write_all(command).and_then(|()| stream.read_exact(&mut response))?;
            let size = u32::from_be_bytes([response[2], response[3], response[4], response[5]]);
            let size = Some(size as usize).filter(|it| (HEADER_BYTES..=MAX_RESPONSE).contains(it));
            response.resize(size.ok_or(io::ErrorKind::InvalidData)?, 0);
            stream.read_exact(&mut response[HEADER_BYTES..]).map(|()| response)
        };
        let response =
            exchange().map_err(|why| io::Error::other(format!("swtpm does not answer: {why}")))?;
        self.stream = Some(stream);
        Ok(response)
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
