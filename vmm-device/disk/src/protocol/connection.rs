//! One end of a connection to the daemon. No call blocks, except [`Connection::exchange`]; what
//! waits to be sent or parsed is bounded.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use rekindle_format::BLOCK_SIZE;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};

use crate::MAX_LENDERS;
use crate::os::socket;
use crate::protocol::wire::{self, GREETING};
use crate::protocol::{
    Control, MAX_BLOCKS_PER_REQUEST, MAX_OPEN_REQUESTS, Message, Refusal, WireError,
};

/// A disk file, its tree, its map, its lenders and a link to the pool.
const MAX_FILES: usize = 4 + MAX_LENDERS;
const MAX_FILES_OF_CLIENT: usize = 2;
const READ_SIZE: usize = 16 << 10;
/// More than the answers to all that a client may have open. Past it, the peer is not reading.
const MAX_UNSENT: usize = (MAX_OPEN_REQUESTS + 8) * MAX_BLOCKS_PER_REQUEST * BLOCK_SIZE;

pub struct Connection {
    socket: OwnedFd,
    greeted: bool,
    message_limit: usize,
    file_limit: usize,
    received: Vec<u8>,
    /// How much of `received` has been parsed.
    parsed: usize,
    received_files: Vec<OwnedFd>,
    unsent: VecDeque<u8>,
    unsent_files: Vec<OwnedFd>,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            greeted: false,
            message_limit: usize::MAX,
            file_limit: 2 * MAX_FILES,
            received: Vec::new(),
            parsed: 0,
            received_files: Vec::new(),
            unsent: GREETING.iter().copied().collect(),
            unsent_files: Vec::new(),
        }
    }

    /// `path` may be `@name`, for an abstract socket.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let address = match socket::abstract_name(path) {
            Some(name) => SocketAddrUnix::new_abstract_name(name)?,
            None => SocketAddrUnix::new(path)?,
        };
        Ok(Self::new(socket::connect_to(&address)?.into()))
    }

    /// Refuses longer messages than this from a client, before they are parsed, and keeps few of its files.
    pub fn limit_messages(&mut self, bytes: usize) {
        self.message_limit = bytes;
        self.file_limit = MAX_FILES_OF_CLIENT;
    }

    /// Ends the connection with `refusal`, which fits the socket's buffer.
    pub fn refuse(mut self, refusal: Refusal) {
        // A client that has left needs no reason.
        let _ = self.queue(&Control::Refused(refusal).into()).and_then(|()| self.flush());
    }

    pub fn queue(&mut self, message: &Message) -> io::Result<()> {
        if self.unsent.len() > MAX_UNSENT || self.unsent_files.len() > MAX_FILES {
            return Err(io::Error::other("the other side has stopped reading"));
        }
        self.unsent.extend(message.encode().map_err(invalid)?);
        Ok(())
    }

    /// Sends `files` with the next bytes, so that they arrive no later than what is queued now.
    pub fn attach(&mut self, files: impl IntoIterator<Item = OwnedFd>) {
        self.unsent_files.extend(files);
    }

    /// The oldest files that have arrived. `None` if there are fewer.
    pub fn take_next_files(&mut self, count: usize) -> Option<Vec<OwnedFd>> {
        (count <= self.received_files.len()).then(|| self.received_files.drain(..count).collect())
    }

    /// `None` unless exactly that many have arrived.
    pub fn take_files<const N: usize>(&mut self) -> Option<[OwnedFd; N]> {
        std::mem::take(&mut self.received_files).try_into().ok()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.has_unsent() {
            let files: Vec<_> = self.unsent_files.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !files.is_empty() {
                ancillary.push(SendAncillaryMessage::ScmRights(&files));
            }
            let (front, back) = self.unsent.as_slices();
            let parts = [front, back].map(IoSlice::new);
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::sendmsg(&self.socket, &parts, &mut ancillary, flags) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::AGAIN) => return Ok(()),
                Err(Errno::INTR) => continue,
                Err(errno) => return Err(errno.into()),
            }
            self.unsent_files.clear();
        }
        self.unsent.shrink_to(READ_SIZE);
        Ok(())
    }

    /// Reads once from the socket. Take every message before the next call. False if it was empty.
    pub fn fill(&mut self) -> io::Result<bool> {
        self.received.drain(..std::mem::take(&mut self.parsed));
        let kept = self.received.len();
        // A large message is read in ever larger parts.
        self.received.resize(kept + kept.max(READ_SIZE), 0);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let room = space.len().min(rustix::cmsg_space!(ScmRights(self.file_limit)));
        let mut ancillary = RecvAncillaryBuffer::new(&mut space[..room]);
        let parts = &mut [IoSliceMut::new(&mut self.received[kept..])];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let result = net::recvmsg(&self.socket, parts, &mut ancillary, flags).map(|got| got.bytes);
        self.received.truncate(kept + result.unwrap_or(0));
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.received_files.extend(files);
                self.received_files.truncate(self.file_limit);
            }
        }
        match result {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    /// The next message that has been read whole.
    pub fn take(&mut self) -> io::Result<Option<Message>> {
        if !self.greeted {
            let Some(greeting) = self.received.first_chunk() else { return Ok(None) };
            wire::check_greeting(greeting).map_err(invalid)?;
            self.greeted = true;
            self.parsed = GREETING.len();
        }
        let length = self.received[self.parsed..].first_chunk().copied().map(u32::from_le_bytes);
        if length.is_some_and(|length| length as usize > self.message_limit) {
            return Err(invalid(WireError::Malformed("it is too long".to_owned())));
        }
        let decoded = Message::decode(&self.received[self.parsed..]).map_err(invalid)?;
        Ok(decoded.map(|(message, length)| {
            self.parsed += length;
            message
        }))
    }

    /// Sends what is queued, and waits for one message.
    pub fn exchange(&mut self, deadline: Instant) -> io::Result<Message> {
        loop {
            // A peer that refused us may have said why before it closed.
            let flushed = self.flush();
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            if self.fill()? {
                continue;
            }
            flushed?;
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let out = if self.has_unsent() { PollFlags::OUT } else { PollFlags::empty() };
            let watched = &mut [PollFd::new(&self.socket, PollFlags::IN | out)];
            match rustix::event::poll(watched, left.try_into().ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn invalid(error: WireError) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::protocol::Response;

    fn pair() -> (Connection, Connection) {
        let (one, other) = UnixStream::pair().unwrap();
        (Connection::new(one.into()), Connection::new(other.into()))
    }

    fn large() -> Message {
        Message::Response(1, Response::Data(vec![7; MAX_BLOCKS_PER_REQUEST * BLOCK_SIZE]))
    }

    #[test]
    fn messages_and_files_arrive() {
        let (mut sender, mut receiver) = pair();
        sender.attach([(); 2].map(|()| tempfile::tempfile().unwrap().into()));
        sender.queue(&large()).unwrap();
        sender.flush().unwrap();
        assert!(receiver.exchange(Instant::now() + Duration::from_secs(60)).unwrap() == large());
        assert!(receiver.take_files::<2>().is_some());
        assert_eq!(receiver.exchange(Instant::now()).unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn a_message_over_the_limit_is_refused() {
        let (mut sender, mut receiver) = pair();
        receiver.limit_messages(1000);
        sender.queue(&large()).and(sender.flush()).unwrap();
        let refusal = receiver.exchange(Instant::now() + Duration::from_secs(60)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn a_peer_that_never_reads_is_given_up() {
        let (mut sender, _receiver) = pair();
        let taken = (0..1000).take_while(|_| sender.queue(&large()).and(sender.flush()).is_ok());
        assert!((MAX_OPEN_REQUESTS..2 * MAX_OPEN_REQUESTS).contains(&taken.count()));
    }
}
