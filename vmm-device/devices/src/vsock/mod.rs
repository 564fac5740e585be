//! The vsock device, which joins the guest's streams to Unix sockets on the host.
//!
//! A guest that connects to port N reaches the socket `PATH_N`. A host program connects to `PATH`,
//! writes `CONNECT N\n`, and reads `OK M\n` once the guest has accepted.

mod connection;
mod events;
pub mod packet;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use connection::{BUFFER_BYTES, Connection, Phase};
use events::Events;
use packet::*;
use rekindle_disk::os::socket::Socket;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use serde_json::Value;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use crate::queue::{Broken, Buffer, Queues};
use crate::service::{NextTurn, Service, TURN, sooner};

const RX: usize = 0;
const TX: usize = 1;
/// With this many unsent, the guest's packets wait.
const MAX_RESETS: usize = 256;
const MAX_GREETING_BYTES: usize = 32;
/// The host's ends of the streams that it starts.
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
/// No socket has this port, so it marks the sockets that have no guest port yet.
const NO_PORT: u32 = u32::MAX;
const LISTENER: Ports = Ports { host: NO_PORT, guest: NO_PORT };
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const WATCHED: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

crate::counters!(Counters {
    rx_bytes_count,
    tx_bytes_count,
    rx_packets_count,
    tx_packets_count,
    conns_added,
    conns_removed,
    /// Connections that could not be made.
    muxer_event_fails,
});

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Ports {
    host: u32,
    guest: u32,
}

impl Ports {
    fn token(self) -> EventData {
        EventData::new_u64(u64::from(self.host) << 32 | u64::from(self.guest))
    }

    fn from_token(token: EventData) -> Self {
        Self { host: (token.u64() >> 32) as u32, guest: token.u64() as u32 }
    }
}

pub struct Vsock {
    cid: u64,
    max_connections: usize,
    socket: Arc<Socket>,
    epoll: OwnedFd,
    may_accept: bool,
    last_port: u32,
    /// Host programs that have yet to name a port, by their own, with what they have said.
    callers: HashMap<u32, (UnixStream, Vec<u8>)>,
    connections: HashMap<Ports, Connection>,
    /// Those that may have something for the guest, in turn.
    listed: VecDeque<Ports>,
    resets: VecDeque<Ports>,
    events: Events,
    /// Taken for a packet that then did not come.
    lent: Option<Buffer>,
    packet: Vec<u8>,
    pub counters: Arc<Counters>,
}

impl Vsock {
    /// Each connection takes a descriptor.
    pub fn new(cid: u32, socket: Arc<Socket>, max_connections: usize) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, socket.listener(), LISTENER.token(), WATCHED)?;
        Ok(Self {
            cid: cid.into(),
            max_connections,
            socket,
            epoll,
            may_accept: false,
            last_port: HOST_PORTS.end,
            callers: HashMap::new(),
            connections: HashMap::new(),
            listed: VecDeque::new(),
            resets: VecDeque::new(),
            events: Events::Quiet,
            lent: None,
            packet: vec![0; HEADER_BYTES + BUFFER_BYTES as usize],
            counters: Arc::default(),
        })
    }

    fn is_full(&self) -> bool {
        self.callers.len() + self.connections.len() >= self.max_connections
    }

    fn hear_host(&mut self, now: Instant) -> NextTurn {
        let mut space = [std::mem::MaybeUninit::uninit(); TURN];
        let events = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        let events = events.map_or(&[][..], |(events, _)| events);
        for &epoll::Event { flags, data, .. } in events {
            match Ports::from_token(data) {
                LISTENER => self.may_accept = true,
                Ports { host, guest: NO_PORT } => self.hear_caller(host),
                ports => self.visit(ports, |connection| {
                    if flags.contains(EventFlags::HUP) {
                        connection.host_hung_up();
                    }
                    connection.flush();
                }),
            }
        }
        sooner(self.accept(now), (events.len() == TURN).then_some(now))
    }

    fn accept(&mut self, now: Instant) -> NextTurn {
        if !self.may_accept {
            return None;
        }
        match self.socket.listener().accept() {
            Ok((stream, _)) => {
                self.last_port = Some(self.last_port + 1)
                    .filter(|port| HOST_PORTS.contains(port))
                    .unwrap_or(HOST_PORTS.start);
                let ports = Ports { host: self.last_port, guest: NO_PORT };
                let watch = || epoll::add(&self.epoll, &stream, ports.token(), WATCHED);
                if !self.is_full() && stream.set_nonblocking(true).is_ok() && watch().is_ok() {
                    self.callers.insert(ports.host, (stream, Vec::new()));
                } else {
                    self.counters.muxer_event_fails.add(1);
                }
                Some(now)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.may_accept = false;
                None
            }
            // The process is short of descriptors, and the caller is still waiting.
            Err(_) => Some(now + ACCEPT_RETRY),
        }
    }

    fn hear_caller(&mut self, host: u32) {
        let Some((mut stream, mut said)) = self.callers.remove(&host) else { return };
        // Byte by byte, since what follows the line is the guest's.
        let mut byte = [0];
        while byte != *b"\n" {
            match stream.read(&mut byte) {
                Ok(1) if said.len() < MAX_GREETING_BYTES => said.push(byte[0]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.callers.insert(host, (stream, said));
                    return;
                }
                _ => return self.counters.muxer_event_fails.add(1),
            }
        }
        let ports = Ports { host, guest: port_in_greeting(&said).unwrap_or(NO_PORT) };
        if ports.guest == NO_PORT
            || self.connections.contains_key(&ports)
            || epoll::modify(&self.epoll, &stream, ports.token(), WATCHED).is_err()
        {
            return self.counters.muxer_event_fails.add(1);
        }
        self.add(ports, Connection::new(stream, Phase::Calling));
    }

    fn add(&mut self, ports: Ports, connection: Connection) {
        self.connections.insert(ports, connection);
        self.counters.conns_added.add(1);
        self.visit(ports, |_| {});
    }

    /// Lets something happen to a connection, and then ends it or gives it a turn to speak.
    fn visit(&mut self, ports: Ports, event: impl FnOnce(&mut Connection)) {
        let Some(connection) = self.connections.get_mut(&ports) else { return };
        event(connection);
        if connection.is_over() {
            self.connections.remove(&ports);
            self.listed.retain(|listed| *listed != ports);
            self.resets.push_back(ports);
            self.counters.conns_removed.add(1);
        } else if !std::mem::replace(&mut connection.is_listed, true) {
            self.listed.push_back(ports);
        }
    }

    fn hear_guest(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        for _ in 0..TURN {
            if self.resets.len() >= MAX_RESETS {
                return Ok(None);
            }
            let Some(buffer) = queues.take(TX)? else { return Ok(None) };
            let mut header = Header::default();
            queues.read(&buffer, 0, header.as_mut_bytes())?;
            let mut packet = std::mem::take(&mut self.packet);
            let data = packet.get_mut(..header.len as usize);
            let data = data
                .and_then(|data| queues.read(&buffer, HEADER_BYTES, data).ok().map(|()| &*data));
            self.take_packet(header, data);
            self.packet = packet;
            queues.answer(TX, buffer, &[])?;
        }
        Ok(Some(now))
    }

    /// There is no `data` if the header claims more than there is, or than could be taken.
    fn take_packet(&mut self, mut header: Header, data: Option<&[u8]>) {
        let ports = Ports { host: header.dst_port, guest: header.src_port };
        if (header.src_cid, header.dst_cid) != (self.cid, HOST_CID) || ports.guest == NO_PORT {
            return;
        }
        let is_reset = header.op == RESET;
        if data.is_none() || header.kind != STREAM {
            header.op = 0;
        }
        let data = data.unwrap_or_default();
        self.counters.tx_packets_count.add(1);
        self.counters.tx_bytes_count.add(data.len() as u64);
        if header.op == REQUEST && !self.connections.contains_key(&ports) {
            match self.connect(ports) {
                Ok(stream) => self.add(ports, Connection::new(stream, Phase::Answering)),
                Err(_) => self.counters.muxer_event_fails.add(1),
            }
        }
        let resets = self.resets.len();
        match self.connections.contains_key(&ports) {
            true => self.visit(ports, |connection| connection.take_packet(&header, data)),
            false => self.resets.push_back(ports),
        }
        // A reset is never answered.
        if is_reset {
            self.resets.truncate(resets);
        }
    }

    fn connect(&self, ports: Ports) -> io::Result<UnixStream> {
        if self.is_full() {
            return Err(ErrorKind::QuotaExceeded.into());
        }
        let mut path = self.socket.path().as_os_str().to_owned();
        path.push(format!("_{}", ports.host));
        let stream = rekindle_disk::os::socket::connect(path.as_ref())?;
        epoll::add(&self.epoll, &stream, ports.token(), WATCHED)?;
        Ok(stream)
    }

    fn tell_guest(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        for _ in 0..TURN {
            if self.resets.is_empty() && self.listed.is_empty() {
                return Ok(None);
            }
            let buffer = if self.lent.is_some() { self.lent.take() } else { queues.take(RX)? };
            let Some(buffer) = buffer else { return Ok(None) };
            let end = buffer.room().min(self.packet.len());
            if end < HEADER_BYTES {
                return Err(Broken::Short);
            }
            let Some((ports, header)) = self.next_packet(end) else {
                self.lent = Some(buffer);
                continue;
            };
            let header = Header {
                src_cid: HOST_CID,
                dst_cid: self.cid,
                src_port: ports.host,
                dst_port: ports.guest,
                kind: STREAM,
                ..header
            };
            self.packet[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            queues.answer(RX, buffer, &self.packet[..HEADER_BYTES + header.len as usize])?;
            self.counters.rx_packets_count.add(1);
            self.counters.rx_bytes_count.add(header.len.into());
        }
        Ok(Some(now))
    }

    fn next_packet(&mut self, end: usize) -> Option<(Ports, Header)> {
        if let Some(ports) = self.resets.pop_front() {
            return Some((ports, Header { op: RESET, ..Header::default() }));
        }
        let ports = self.listed.pop_front()?;
        let connection = self.connections.get_mut(&ports)?;
        let header = connection.next_packet(&mut self.packet[HEADER_BYTES..end]);
        connection.is_listed = header.is_some();
        self.listed.extend(header.map(|_| ports));
        Some((ports, header?))
    }
}

fn port_in_greeting(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    words.next().filter(|word| word.eq_ignore_ascii_case("connect"))?;
    words.next()?.parse().ok()
}

impl Service for Vsock {
    fn device_type(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![256; 3]
    }

    fn config_space(&self) -> Vec<u8> {
        self.cid.to_le_bytes().to_vec()
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn reset(&mut self) {
        self.counters.conns_removed.add(self.connections.drain().count() as u64);
        self.listed.clear();
        self.resets.clear();
        (self.lent, self.events) = (None, Events::Quiet);
    }

    /// New streams get new ports, so that the guest takes none for an old one.
    fn save(&self) -> Value {
        self.last_port.into()
    }

    fn restore(&mut self, saved: Value) -> serde_json::Result<()> {
        self.last_port = serde_json::from_value::<u32>(saved)?.min(HOST_PORTS.end);
        self.events = Events::ResetOwed;
        Ok(())
    }

    fn serve(&mut self, queues: &mut Queues, now: Instant) -> Result<NextTurn, Broken> {
        let heard = sooner(self.hear_host(now), self.hear_guest(queues, now)?);
        let was_held_up = self.resets.len() >= MAX_RESETS;
        let told = if self.events.advance(queues)? { self.tell_guest(queues, now)? } else { None };
        let can_go_on = was_held_up && self.resets.len() < MAX_RESETS;
        Ok(sooner(sooner(heard, told), can_go_on.then_some(now)))
    }
}
