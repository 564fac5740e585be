//! Joins each of the guest's TCP connections, which `smoltcp` ends, to a socket of the host.
//!
//! Neither side is read while the other has no room, so a connection costs its two buffers.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{self, RecvError, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{HardwareAddress, IpCidr, TcpPacket};
use socket2::{Domain, Socket, Type};

use super::addresses::{Flow, GATEWAY, GATEWAY_V6, GatewayPorts};
use super::link::{Device, Link, Packet};

const MAX_CONNECTIONS: usize = 2048;
/// The first few get buffers for speed, and the rest for thrift.
const FAST_CONNECTIONS: usize = 64;
const FAST_BUFFER_BYTES: usize = 256 << 10;
const SMALL_BUFFER_BYTES: usize = 32 << 10;
/// For the guest's part of a handshake. It may still be booting.
const HANDSHAKE: Duration = Duration::from_secs(60);

enum Phase {
    /// The guest's SYN waits until the host's socket has its answer.
    Connecting(Vec<u8>),
    Open(SocketHandle),
    /// The guest's side is gone, and this is the rest of what it sent.
    Draining(Vec<u8>),
}

struct Connection {
    host: Socket,
    phase: Phase,
    is_host_full: bool,
    has_guest_finished: bool,
}

pub struct Connections {
    interface: Interface,
    sockets: SocketSet<'static>,
    all: HashMap<Flow, Connection>,
    ports: GatewayPorts,
}

impl Connections {
    pub fn new(link: &mut Link, random_seed: u64, now: Instant) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = random_seed;
        let mut interface = Interface::new(config, &mut Device { link, arrived: None }, now);
        // With no prefix, every address of the guest is a neighbour.
        let own = [IpCidr::new(GATEWAY.into(), 0), IpCidr::new(GATEWAY_V6.into(), 0)];
        interface.update_ip_addrs(|addresses| addresses.extend(own));
        interface.set_any_ip(true);
        let sockets = SocketSet::new(Vec::new());
        Self { interface, sockets, all: HashMap::new(), ports: GatewayPorts::default() }
    }

    pub fn is_full(&self) -> bool {
        self.all.len() >= MAX_CONNECTIONS
    }

    /// `destination` says where a new connection leads. One that leads nowhere is reset.
    pub fn take(
        &mut self,
        packet: &Packet,
        destination: impl FnOnce(SocketAddr) -> Option<SocketAddr>,
        link: &mut Link,
        now: Instant,
    ) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload) else { return };
        let guest = (packet.source, segment.src_port()).into();
        let flow = Flow { guest, peer: (packet.destination, segment.dst_port()).into() };
        match self.all.get(&flow).map(|connection| &connection.phase) {
            Some(Phase::Connecting(_)) => return,
            // A SYN is kept for a while, so one that is padded is not.
            None if segment.syn()
                && !segment.ack()
                && packet.whole.len() < 2048
                && !self.is_full() =>
            {
                if let Some(Ok(host)) = destination(flow.peer).map(connect) {
                    return self.add(flow, host, Phase::Connecting(packet.whole.to_vec()));
                }
            }
            _ => {}
        }
        self.feed(packet.whole, link, now);
    }

    fn feed(&mut self, packet: &[u8], link: &mut Link, now: Instant) {
        let mut device = Device { link, arrived: Some(packet) };
        self.interface.poll_ingress_single(now, &mut device, &mut self.sockets);
    }

    /// A connection to a published port.
    pub fn admit(&mut self, host: Socket, guest_port: u16) {
        let flow = self.ports.flow_to(guest_port, |flow| self.all.contains_key(flow));
        let mut socket = self.new_socket();
        if socket.connect(self.interface.context(), flow.guest, flow.peer).is_ok() {
            let handle = self.sockets.add(socket);
            self.add(flow, host, Phase::Open(handle));
        }
    }

    fn add(&mut self, flow: Flow, host: Socket, phase: Phase) {
        // A peer that vanishes would otherwise hold its place for ever.
        let _ = host.set_tcp_nodelay(true).and_then(|()| host.set_keepalive(true));
        let connection = Connection { host, phase, is_host_full: false, has_guest_finished: false };
        self.all.insert(flow, connection);
    }

    fn new_socket(&self) -> tcp::Socket<'static> {
        let is_fast = self.all.len() <= FAST_CONNECTIONS;
        let bytes = if is_fast { FAST_BUFFER_BYTES } else { SMALL_BUFFER_BYTES };
        let buffer = || SocketBuffer::new(vec![0; bytes]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_timeout(Some(HANDSHAKE));
        socket
    }

    /// The host's sockets that are worth waiting for.
    pub fn watched(&self) -> impl Iterator<Item = (Flow, BorrowedFd<'_>, PollFlags)> {
        self.all.iter().filter_map(|(flow, connection)| {
            let mut events = PollFlags::OUT;
            if let Phase::Open(handle) = connection.phase {
                events.set(PollFlags::OUT, connection.is_host_full);
                events.set(PollFlags::IN, self.sockets.get::<tcp::Socket>(handle).can_send());
            }
            (!events.is_empty()).then(|| (*flow, connection.host.as_fd(), events))
        })
    }

    pub fn on_ready(&mut self, flow: Flow, link: &mut Link, now: Instant) {
        let Some(connection) = self.all.get_mut(&flow) else { return };
        connection.is_host_full = false;
        match &mut connection.phase {
            Phase::Connecting(syn) => {
                let syn = std::mem::take(syn);
                let is_connected = connection.host.peer_addr().is_ok();
                let mut socket = is_connected.then(|| self.new_socket());
                socket.take_if(|socket| socket.listen(flow.peer).is_err());
                match socket.zip(self.all.get_mut(&flow)) {
                    Some((socket, it)) => it.phase = Phase::Open(self.sockets.add(socket)),
                    None => drop(self.all.remove(&flow)),
                }
                self.feed(&syn, link, now);
                // Had that failed, the socket would take the next SYN of any flow.
                self.forget_if(flow, State::Listen);
            }
            Phase::Open(handle) => read_host(&connection.host, self.sockets.get_mut(*handle)),
            Phase::Draining(_) => {}
        }
    }

    fn forget_if(&mut self, flow: Flow, state: State) {
        if let Some(&Connection { phase: Phase::Open(handle), .. }) = self.all.get(&flow)
            && self.sockets.get::<tcp::Socket>(handle).state() == state
        {
            self.sockets.remove(handle);
            self.all.remove(&flow);
        }
    }

    /// Moves what can be moved, and says how soon a timer runs out.
    pub fn advance(&mut self, link: &mut Link, now: Instant) -> Option<Duration> {
        for connection in self.all.values_mut() {
            if let Phase::Open(handle) = connection.phase {
                connection.write_host(self.sockets.get_mut(handle));
            }
        }
        let mut device = Device { link, arrived: None };
        while self.interface.poll_egress(now, &mut device, &mut self.sockets) != PollResult::None {}
        // A last ACK or a reset may still be owed.
        if link.is_blocked() {
            self.all.retain(|_, connection| connection.drain());
            return None;
        }
        self.all.retain(|_, connection| connection.settle(&mut self.sockets) && connection.drain());
        self.interface.poll_delay(now, &self.sockets)
    }
}

fn connect(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(why) if why.raw_os_error() != Some(libc::EINPROGRESS) => Err(why),
        _ => Ok(socket),
    }
}

fn read_host(mut host: &Socket, guest: &mut tcp::Socket) {
    while guest.can_send() {
        let read = guest.send(|room| match host.read(room) {
            Ok(count) => (count, Ok(count)),
            Err(why) => (0, Err(why.kind())),
        });
        match read {
            Ok(Ok(0)) => guest.close(),
            Ok(Ok(_)) => {}
            Ok(Err(ErrorKind::WouldBlock)) => return,
            _ => guest.abort(),
        }
    }
}

impl Connection {
    fn send(&mut self, data: &[u8]) -> io::Result<usize> {
        match self.host.send_with_flags(data, libc::MSG_NOSIGNAL) {
            Err(why) if why.kind() == ErrorKind::WouldBlock => {
                self.is_host_full = true;
                Ok(0)
            }
            sent => sent,
        }
    }

    fn write_host(&mut self, guest: &mut tcp::Socket) {
        if matches!(guest.state(), State::SynSent | State::SynReceived) {
            return;
        }
        guest.set_timeout(None);
        while guest.can_recv() && !self.is_host_full {
            let sent = guest.recv(|data| self.send(data).map_or((0, false), |count| (count, true)));
            if sent != Ok(true) {
                return guest.abort();
            }
        }
        if !self.has_guest_finished && guest.recv_slice(&mut []) == Err(RecvError::Finished) {
            self.has_guest_finished = true;
            let _ = self.host.shutdown(Shutdown::Write);
        }
    }

    /// Lets go of the guest's side once that has ended. False if the connection was reset.
    fn settle(&mut self, sockets: &mut SocketSet) -> bool {
        let Phase::Open(handle) = self.phase else { return true };
        let guest: &mut tcp::Socket = sockets.get_mut(handle);
        // The link loses nothing, so there is no need to wait for stray segments.
        if !matches!(guest.state(), State::Closed | State::TimeWait | State::Listen) {
            return true;
        }
        let mut rest = vec![0; guest.recv_queue()];
        let _ = guest.recv_slice(&mut rest);
        let is_clean = guest.recv_slice(&mut []) == Err(RecvError::Finished);
        sockets.remove(handle);
        if !is_clean {
            let _ = self.host.set_linger(Some(std::time::Duration::ZERO));
        }
        self.phase = Phase::Draining(rest);
        is_clean
    }

    /// False once nothing is left to do.
    fn drain(&mut self) -> bool {
        let Phase::Draining(rest) = &mut self.phase else { return true };
        let mut rest = std::mem::take(rest);
        let Ok(count) = self.send(&rest) else { return false };
        rest.drain(..count);
        let goes_on = !rest.is_empty();
        self.phase = Phase::Draining(rest);
        goes_on
    }
}
