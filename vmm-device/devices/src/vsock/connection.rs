//! One stream between a guest's vsock socket and a host's Unix socket.
//!
//! Each side sends only what the other has room for. So a reader that stops holds up its own
//! stream, and costs at most [`BUFFER_BYTES`].

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::packet::*;

pub const BUFFER_BYTES: u32 = 64 << 10;
/// The guest is told of new room once there is this much.
const WORTH_TELLING: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The guest has yet to be asked.
    Calling,
    Ringing,
    /// The guest has yet to be told that its call got through.
    Answering,
    Open,
    Failed,
}

pub struct Connection {
    stream: UnixStream,
    phase: Phase,
    /// From the guest, and not yet taken by the host's socket.
    unsent: VecDeque<u8>,
    forwarded: u32,
    /// The count of forwarded bytes that the guest knows.
    told: u32,
    is_asked_for_credit: bool,
    sent: u32,
    guest_buffer: u32,
    guest_forwarded: u32,
    /// What each side has shut down, and how much of the host's part the guest knows.
    guest_shut: u32,
    host_shut: u32,
    host_shut_told: u32,
    /// It is in the device's list of those that may have something to say.
    pub is_listed: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, phase: Phase) -> Self {
        Self {
            stream,
            phase,
            unsent: VecDeque::new(),
            forwarded: 0,
            told: 0,
            is_asked_for_credit: false,
            sent: 0,
            guest_buffer: 0,
            guest_forwarded: 0,
            guest_shut: 0,
            host_shut: 0,
            host_shut_told: 0,
            is_listed: false,
        }
    }

    /// Whether only a reset remains to be sent.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Failed || self.guest_shut == NEITHER && self.unsent.is_empty()
    }

    pub fn host_hung_up(&mut self) {
        self.host_shut |= NO_RECEIVE;
        if self.phase == Phase::Ringing {
            self.phase = Phase::Failed;
        }
    }

    pub fn take_packet(&mut self, header: &Header, data: &[u8]) {
        (self.guest_buffer, self.guest_forwarded) = (header.buf_alloc, header.fwd_cnt);
        let fits = self.unsent.len() + data.len() <= BUFFER_BYTES as usize;
        match (self.phase, header.op) {
            (Phase::Answering, REQUEST) | (Phase::Open, CREDIT_UPDATE) => {}
            (Phase::Ringing, RESPONSE) => {
                // A new socket has room for so little.
                let greeting = format!("OK {}\n", header.dst_port);
                let is_greeted = self.send(greeting.as_bytes()) == Ok(greeting.len());
                self.phase = if is_greeted { Phase::Open } else { Phase::Failed };
            }
            (Phase::Open, DATA) if fits && self.guest_shut & NO_SEND == 0 => {
                self.unsent.extend(data)
            }
            (Phase::Open, CREDIT_REQUEST) => self.is_asked_for_credit = true,
            (Phase::Open, SHUTDOWN) => self.guest_shut |= header.flags & NEITHER,
            // What the guest sent before it gave up is still delivered.
            (Phase::Open, RESET) => self.guest_shut = NEITHER,
            _ => self.phase = Phase::Failed,
        }
        self.flush();
    }

    fn send(&self, data: &[u8]) -> Result<usize, Errno> {
        rustix::net::send(&self.stream, data, SendFlags::NOSIGNAL)
    }

    pub fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.send(self.unsent.as_slices().0) {
                Ok(count) => {
                    self.unsent.drain(..count);
                    self.forwarded = self.forwarded.wrapping_add(count as u32);
                }
                Err(Errno::AGAIN) => return,
                // What the host wrote before it closed is still to be read.
                Err(_) => {
                    self.unsent.clear();
                    self.host_shut |= NO_RECEIVE;
                }
            }
        }
        if self.guest_shut & NO_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// The next packet for the guest, with no addresses yet, and its data at the start of `room`.
    pub fn next_packet(&mut self, room: &mut [u8]) -> Option<Header> {
        let (op, len) = match self.phase {
            Phase::Calling => {
                self.phase = Phase::Ringing;
                (REQUEST, 0)
            }
            Phase::Answering => {
                self.phase = Phase::Open;
                (RESPONSE, 0)
            }
            Phase::Ringing | Phase::Failed => return None,
            Phase::Open => match self.read(room) {
                0 => (self.next_notice()?, 0),
                len => (DATA, len),
            },
        };
        (self.told, self.is_asked_for_credit) = (self.forwarded, false);
        let flags = if op == SHUTDOWN { self.host_shut } else { 0 };
        let buf_alloc = BUFFER_BYTES;
        let fwd_cnt = self.forwarded;
        Some(Header { op, len, flags, buf_alloc, fwd_cnt, ..Header::default() })
    }

    fn read(&mut self, room: &mut [u8]) -> u32 {
        if self.guest_shut & NO_RECEIVE != 0 || self.host_shut & NO_SEND != 0 {
            return 0;
        }
        let credit = self.guest_buffer.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded));
        let len = room.len().min(credit as usize);
        if len == 0 {
            return 0;
        }
        match self.stream.read(&mut room[..len]) {
            Ok(count @ 1..) => {
                self.sent = self.sent.wrapping_add(count as u32);
                return count as u32;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => self.host_shut |= NO_SEND,
        }
        0
    }

    fn next_notice(&mut self) -> Option<u16> {
        if std::mem::replace(&mut self.host_shut_told, self.host_shut) != self.host_shut {
            return Some(SHUTDOWN);
        }
        let has_new_room = self.forwarded.wrapping_sub(self.told) >= WORTH_TELLING;
        (has_new_room || self.is_asked_for_credit).then_some(CREDIT_UPDATE)
    }
}
