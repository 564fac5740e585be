//! Plays a guest that sends nonsense. Real guests use the stack in the `sandbox` suite.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpStream, UdpSocket};
use std::time::Duration;

use rekindle_devices::net::HEADER_BYTES;
use smoltcp::wire::{ETHERNET_HEADER_LEN, IpProtocol, TcpPacket, TcpSeqNumber};

use super::addresses::{GATEWAY, GUEST};
use super::link::Packet;
use super::*;

fn frame(is_v6: bool, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let length = payload.len() as u16;
    let header = match is_v6 {
        true => {
            let [from, to] = [1, 2].map(|last| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, last));
            let start = [0x86, 0xdd, 0x60, 0, 0, 0];
            [&start[..], &length.to_be_bytes(), &[protocol, 255], &from.octets(), &to.octets()]
                .concat()
        }
        false => {
            let middle = [0, 0, 0, 0, 64, protocol, 0, 0];
            let total = (20 + length).to_be_bytes();
            let mut header =
                [&[8, 0, 0x45, 0][..], &total, &middle, &GUEST.octets(), &GATEWAY.octets()]
                    .concat();
            smoltcp::wire::Ipv4Packet::new_unchecked(&mut header[2..]).fill_checksum();
            header
        }
    };
    [&[0; HEADER_BYTES + 6][..], &GUEST_MAC, &header, payload].concat()
}

/// The guest's end of a stack that is closed, so that no random address is ever connected to.
struct Guest {
    network: UserNetwork,
    wire: Socket,
}

impl Guest {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("net");
        let ports = ["7/udp", "7/tcp"].map(|it| it.parse().unwrap()).into();
        let network = UserNetwork::start(&Network { ports, ..Network::default() }, &path).unwrap();
        let wire = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        wire.connect(&SockAddr::unix(&path).unwrap()).unwrap();
        wire.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { network, wire }
    }

    /// The payload of the next packet that is wanted.
    fn await_packet(&self, is_wanted: impl Fn(&Packet) -> bool) -> Vec<u8> {
        let mut buffer = vec![0; 1 << 17];
        loop {
            let length = (&self.wire).read(&mut buffer).unwrap();
            let packet = Packet::parse(&buffer[HEADER_BYTES + ETHERNET_HEADER_LEN..length]);
            if let Some(packet) = packet.filter(&is_wanted) {
                return packet.payload.to_vec();
            }
        }
    }

    fn assert_alive(&self) {
        let client = UdpSocket::bind("127.0.0.1:0").unwrap();
        client.send_to(b"still there", self.network.ports[0].host).unwrap();
        assert!(self.await_packet(|it| it.protocol == IpProtocol::Udp).ends_with(b"still there"));
    }
}

#[test]
fn no_frame_stops_the_stack() {
    let guest = Guest::new();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50_000 {
        let mut payload =
            Vec::from_iter((0..random.usize(..80)).map(|_| random.u8(..) >> random.u8(..8)));
        if let Some(first) = payload.first_mut() {
            *first = random.choice([8, 128, 133, 135, *first]).unwrap();
        }
        if let Some(offset) = payload.get_mut(12).filter(|_| random.bool()) {
            *offset = random.u8(5..10) << 4;
        }
        let mut frame =
            frame(random.bool(), random.choice([0, 1, 6, 6, 17, 58]).unwrap(), &payload);
        for _ in 0..random.usize(..3) {
            let at = random.usize(..frame.len());
            frame[at] = random.u8(..);
        }
        let end = if random.u8(..) < 16 { random.usize(1..=frame.len()) } else { frame.len() };
        guest.wire.send(&frame[..end]).unwrap();
    }
    guest.assert_alive();
}

#[test]
fn no_segment_of_a_connection_stops_the_stack() {
    let guest = Guest::new();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let mut client = TcpStream::connect(guest.network.ports[1].host).unwrap();
        client.write_all(&[1; 3000]).unwrap();
        let syn = guest.await_packet(|it| it.protocol == IpProtocol::Tcp && it.payload[13] == 2);
        let syn = TcpPacket::new_unchecked(&syn[..]);
        let mut next = 0i32;
        for step in 0..100 {
            let mut stray = |base: i32| match random.u8(..12) {
                _ if step == 0 => base,
                0 => random.i32(..),
                1 => base.wrapping_add(i32::MIN).wrapping_add(random.i32(-2..3)),
                2..6 => base.wrapping_add(random.i32(-3..4000)),
                _ => base,
            };
            let (sequence, acknowledged) = (stray(next), stray(syn.seq_number().0.wrapping_add(1)));
            let mut bytes = vec![0; 20 + random.usize(..3) * random.usize(..2000) * step.min(1)];
            let mut segment = TcpPacket::new_unchecked(&mut bytes[..]);
            segment.set_src_port(7);
            segment.set_dst_port(syn.src_port());
            segment.set_seq_number(TcpSeqNumber(sequence));
            segment.set_ack_number(TcpSeqNumber(acknowledged));
            segment.set_header_len(20);
            segment.set_window_len(random.u16(..) >> random.u32(..16));
            segment.set_syn(step == 0 || random.u8(..50) == 0);
            segment.set_ack(true);
            segment.set_fin(step > 0 && random.u8(..30) == 0);
            segment.set_rst(step > 0 && random.u8(..200) == 0);
            if sequence == next {
                next = next.wrapping_add(segment.segment_len() as i32);
            }
            guest.wire.send(&frame(false, 6, &bytes)).unwrap();
            if random.u8(..50) == 0 {
                let _ = client.shutdown(std::net::Shutdown::Write);
            }
        }
    }
    guest.assert_alive();
}
