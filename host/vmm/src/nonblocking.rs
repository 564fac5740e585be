//! Where the log, the metrics and the console go: a file whose reader may stop, and holds nobody up.
//!
//! A message is sent whole or not at all. The rest of one that did not fit is kept, and later ones
//! are dropped until it has gone.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Context, Error};

const FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;
/// Opening a terminal's master side again would make a new terminal.
const TERMINAL_MASTER: u64 = libc::makedev(5, 2);
const NULL_DEVICE: u64 = libc::makedev(1, 3);

pub struct NonBlockingWriter {
    file: File,
    /// Its mode is shared with other processes, so it is asked for room before each write.
    may_block: bool,
    unsent: Vec<u8>,
}

impl NonBlockingWriter {
    /// Opens for reading too, so that a FIFO needs no reader yet and outlasts each one.
    pub fn open(what: &str, path: &Path) -> Result<Self, Error> {
        let file =
            File::options().read(true).append(true).create(true).custom_flags(FLAGS).open(path);
        let file = file.context(format!("cannot open the {what} {}", path.display()))?;
        Ok(Self { file, may_block: false, unsent: Vec::new() })
    }

    /// Standard output or error.
    pub fn inherited(fd: BorrowedFd) -> io::Result<Self> {
        let file = File::from(fd.try_clone_to_owned()?);
        let found = file.metadata()?;
        let device = found.file_type().is_char_device().then(|| found.rdev());
        if found.is_file() || device == Some(NULL_DEVICE) {
            return Ok(Self { file, may_block: false, unsent: Vec::new() });
        }
        let is_stream =
            found.file_type().is_fifo() || device.is_some_and(|it| it != TERMINAL_MASTER);
        let path = format!("/proc/self/fd/{}", fd.as_raw_fd());
        let own =
            is_stream.then(|| File::options().write(true).custom_flags(FLAGS).open(path).ok());
        let own = own.flatten();
        let may_block = own.is_none();
        Ok(Self { file: own.unwrap_or(file), may_block, unsent: Vec::new() })
    }

    /// False if `message` is lost.
    pub fn try_write(&mut self, message: &[u8]) -> bool {
        self.flush();
        !self.is_backed_up() && self.enqueue(message)
    }

    /// Never drops `message`, so the caller must [`Self::wait`]. False if the file fails.
    pub fn enqueue(&mut self, message: &[u8]) -> bool {
        self.unsent.extend_from_slice(message);
        self.flush()
    }

    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns once the reader has taken something, or a signal has come.
    pub fn wait(&mut self) {
        if self.is_backed_up() && self.has_room(None) {
            self.flush();
        }
    }

    fn has_room(&self, timeout: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], timeout) == Ok(1)
    }

    fn flush(&mut self) -> bool {
        while self.is_backed_up() && (!self.may_block || self.has_room(Some(&Timespec::default())))
        {
            let most = if self.may_block { libc::PIPE_BUF } else { usize::MAX };
            match self.file.write(&self.unsent[..self.unsent.len().min(most)]) {
                Ok(count @ 1..) => drop(self.unsent.drain(..count)),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    break;
                }
                _ => {
                    self.unsent.clear();
                    return false;
                }
            }
        }
        true
    }
}

impl AsFd for NonBlockingWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_reader_that_stops_loses_whole_messages_and_blocks_nobody() {
        let pipe = io::pipe().unwrap();
        let sockets = UnixStream::pair().unwrap();
        let ends: [(OwnedFd, OwnedFd); 2] =
            [(pipe.0.into(), pipe.1.into()), (sockets.0.into(), sockets.1.into())];
        for (reader, writer) in ends {
            let mut writer = NonBlockingWriter::inherited(writer.as_fd()).unwrap();
            let taken = (0..200).filter(|&fill| writer.try_write(&[fill; 10_000])).count();
            assert!((1..200).contains(&taken));
            let mut all = vec![0; taken * 10_000];
            std::thread::scope(|scope| {
                scope.spawn(|| File::from(reader).read_exact(&mut all).unwrap());
                while writer.is_backed_up() {
                    writer.wait();
                }
            });
            assert!((0..).zip(all.chunks(10_000)).all(|(fill, message)| message == [fill; 10_000]));
        }
    }
}
