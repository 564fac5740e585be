//! The service on one network interface: Ethernet frames in and out.
//!
//! `smoltcp` does IP and TCP. Ethernet is done here, because a guest may send the service's packets
//! to its gateway's address, and replies must go back to whoever asked without a look-up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr, IpProtocol, Ipv4Packet, TcpPacket};

use super::http::{self, MAX_REQUEST_BYTES};
use super::{MAC, Settings, Store};
use crate::service::NextTurn;

const PORT: u16 = 80;
/// Beyond this, a new connection takes the place of the oldest.
const MAX_CONNECTIONS: usize = 30;
const MAX_QUEUED_FRAMES: usize = 64;
const SEND_BUFFER_BYTES: usize = 8192;
const MTU: usize = 1500;

const IPV4: [u8; 2] = [8, 0];
const ARP: [u8; 2] = [8, 6];
/// For IPv4 over Ethernet.
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const ARP_REPLY: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 2];

/// The stack's view of the network.
#[derive(Default)]
struct FrameQueues {
    arrived: Option<Vec<u8>>,
    guest: [u8; 6],
    frames: VecDeque<Vec<u8>>,
}

struct RxFrame(Vec<u8>);

impl phy::RxToken for RxFrame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl FrameQueues {
    fn send(&mut self, kind: [u8; 2], payload: &[u8]) {
        if self.frames.len() < MAX_QUEUED_FRAMES {
            self.frames.push_back([&self.guest[..], &MAC, &kind, payload].concat());
        }
    }
}

impl phy::TxToken for &mut FrameQueues {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut packet = vec![0; len];
        let result = fill(&mut packet);
        self.send(IPV4, &packet);
        result
    }
}

impl phy::Device for FrameQueues {
    type RxToken<'a> = RxFrame;
    type TxToken<'a> = &'a mut FrameQueues;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(RxFrame, &mut FrameQueues)> {
        Some((RxFrame(self.arrived.take()?), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut FrameQueues> {
        (self.frames.len() < MAX_QUEUED_FRAMES).then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU);
        // A guest leaves this checksum to its device.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

struct Connection {
    socket: SocketHandle,
    input: Vec<u8>,
    output: VecDeque<u8>,
    is_closing: bool,
}

pub struct Endpoint {
    store: Arc<Store>,
    settings: Settings,
    epoch: Instant,
    link: FrameQueues,
    interface: Interface,
    sockets: SocketSet<'static>,
    /// The oldest first.
    connections: Vec<Connection>,
}

impl Endpoint {
    pub fn new(store: Arc<Store>, settings: Settings) -> Self {
        let mut link = FrameQueues::default();
        let config = iface::Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut link, smoltcp::time::Instant::ZERO);
        // With no prefix, every address of the guest is a neighbour.
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(settings.address.into(), 0)]));
        let sockets = SocketSet::new(Vec::new());
        let connections = Vec::new();
        Self { store, settings, epoch: Instant::now(), link, interface, sockets, connections }
    }

    /// Takes the guest's `frame` if it is for the service.
    pub fn intercept(&mut self, frame: &[u8], now: Instant) -> bool {
        let Some((header, payload)) = frame.split_first_chunk::<14>() else { return false };
        let kind = [header[12], header[13]];
        let own = self.settings.address.octets();
        let target = match kind {
            ARP => payload.get(24..28),
            IPV4 => payload.get(16..20),
            _ => None,
        };
        if target != Some(&own) {
            return false;
        }
        self.store.counters.rx_accepted.add(1);
        self.link.guest.copy_from_slice(&header[6..12]);
        if kind == IPV4 {
            self.take_packet(payload, now);
        } else if payload.starts_with(&ARP_REQUEST) {
            self.link.send(ARP, &[&ARP_REPLY[..], &MAC, &own, &payload[8..18]].concat());
        }
        true
    }

    /// The next frame for the guest.
    pub fn next_frame(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.link.frames.is_empty() && !self.connections.is_empty() {
            self.advance(now);
        }
        let frame = self.link.frames.pop_front()?;
        let counters = &self.store.counters;
        counters.tx_bytes.add(frame.len() as u64);
        counters.tx_frames.add(1);
        counters.tx_count.add(1);
        Some(frame)
    }

    /// When a timer of TCP runs out.
    pub fn wake(&mut self, now: Instant) -> NextTurn {
        let delay = self.interface.poll_delay(self.clock(now), &self.sockets)?;
        Some(now + std::time::Duration::from_millis(delay.total_millis() + 1))
    }

    fn clock(&self, now: Instant) -> smoltcp::time::Instant {
        let micros = now.saturating_duration_since(self.epoch).as_micros();
        smoltcp::time::Instant::from_micros(micros as i64)
    }

    fn take_packet(&mut self, packet: &[u8], now: Instant) {
        let ip =
            Ipv4Packet::new_checked(packet).ok().filter(|ip| ip.next_header() == IpProtocol::Tcp);
        let Some(tcp) = ip.and_then(|ip| TcpPacket::new_checked(ip.payload()).ok()) else {
            return self.store.counters.rx_accepted_unusual.add(1);
        };
        self.store.counters.rx_count.add(1);
        if tcp.syn() && !tcp.ack() && tcp.dst_port() == PORT {
            self.listen();
        }
        self.link.arrived = Some(packet.to_vec());
        self.advance(now);
    }

    /// Sockets are made on demand, so that an unused service costs no buffers.
    fn listen(&mut self) {
        if self.connections.len() == MAX_CONNECTIONS {
            self.sockets.remove(self.connections.remove(0).socket);
            self.store.counters.connections_destroyed.add(1);
        }
        let buffer = |bytes| SocketBuffer::new(vec![0; bytes]);
        let mut socket = Socket::new(buffer(MAX_REQUEST_BYTES), buffer(SEND_BUFFER_BYTES));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        if socket.listen(PORT).is_ok() {
            let socket = self.sockets.add(socket);
            let input = Vec::new();
            let output = VecDeque::new();
            self.connections.push(Connection { socket, input, output, is_closing: false });
            self.store.counters.connections_created.add(1);
        }
    }

    fn advance(&mut self, now: Instant) {
        let clock = self.clock(now);
        self.interface.poll(clock, &mut self.link, &mut self.sockets);
        self.connections.retain_mut(|connection| {
            let socket = self.sockets.get_mut::<Socket>(connection.socket);
            if matches!(socket.state(), State::Closed | State::Listen | State::TimeWait) {
                self.sockets.remove(connection.socket);
                self.store.counters.connections_destroyed.add(1);
                return false;
            }
            connection.serve(socket, |input| http::answer(input, &self.store, self.settings, now));
            true
        });
        self.interface.poll(clock, &mut self.link, &mut self.sockets);
    }
}

impl Connection {
    /// A request is read only once the last response is on its way, which bounds both buffers.
    fn serve(&mut self, socket: &mut Socket, answer: impl Fn(&[u8]) -> Option<http::Answer>) {
        while socket.may_send() {
            let sent = socket.send_slice(self.output.make_contiguous()).unwrap_or(0);
            self.output.drain(..sent);
            if !self.output.is_empty() {
                return;
            }
            if self.is_closing {
                return socket.close();
            }
            let known = self.input.len();
            self.input.resize(MAX_REQUEST_BYTES, 0);
            let new = socket.recv_slice(&mut self.input[known..]).unwrap_or(0);
            self.input.truncate(known + new);
            match answer(&self.input) {
                Some(http::Answer { length, bytes, is_last }) => {
                    self.input.drain(..length);
                    (self.output, self.is_closing) = (bytes.into(), is_last);
                }
                None if socket.may_recv() => return,
                None => self.is_closing = true,
            }
        }
    }
}
