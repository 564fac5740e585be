//! A guest that does anything to the network, vsock, balloon and entropy devices, to the metadata
//! service and to the keyboard. The host's ends are socket pairs and a scratch folder.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_devices::balloon::{self, Balloon};
use rekindle_devices::entropy::Entropy;
use rekindle_devices::keyboard::Keyboard;
use rekindle_devices::mmds::{self, Endpoint, Store};
use rekindle_devices::net::{self, Net, Wire};
use rekindle_devices::service::Service;
use rekindle_devices::vsock::{Vsock, packet};
use rekindle_disk::os::socket::Socket;
use serde_json::json;
use zerocopy::IntoBytes;

use crate::Parser;
use crate::driver::{self, CONFIGURE, HOST, LEND, SEND, WAIT, script};

pub(super) const PARSERS: &[Parser] = &[
    Parser { run: network, seeds: network_seeds },
    Parser { run: vsock, seeds: vsock_seeds },
    Parser { run: balloon, seeds: balloon_seeds },
    Parser { run: entropy, seeds: || vec![script(&[(LEND, 0, &[64, 0])])] },
    Parser { run: metadata, seeds: metadata_seeds },
    Parser { run: keyboard, seeds: || vec![vec![0, 0x60, 1, 0x41, 1, 0xf2, 2, 0, 3, 0]] },
];

const CID: u32 = 3;

/// Plays a script, in which the host needs no access to the device.
fn drive(mut device: impl Service, data: &[u8], mut host: impl FnMut(&[u8])) -> bool {
    driver::play(&mut device, &driver::ram(None), data, |_, bytes| host(bytes))
}

struct Pair(UnixDatagram);

impl AsFd for Pair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wire for Pair {
    fn set_offloads(&self, _features: u64) -> io::Result<()> {
        Ok(())
    }
}

fn endpoint(needs_token: bool) -> Endpoint {
    let store = Store::new(10_000).unwrap();
    store.put(json!({"a": {"b": "text", "n": 1}, "long": "x".repeat(9000)})).unwrap();
    Endpoint::new(Arc::new(store), mmds::Settings { needs_token, ..Default::default() })
}

/// No IP packet for the metadata service reaches the wire.
fn network(data: &[u8]) -> bool {
    let (wire, host) = UnixDatagram::pair().unwrap();
    [&wire, &host].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let device = Net::new(Arc::new(Pair(wire)), net::Settings::default(), Some(endpoint(false)));
    let is_sound = drive(device, data, |frame| _ = host.send(frame));
    let mut frame = [0; 64];
    while let Ok(len) = host.recv(&mut frame) {
        let is_ip = len >= 46 && frame[24..26] == [8, 0];
        assert!(!is_ip || frame[42..46] != mmds::Settings::default().address.octets());
    }
    is_sound
}

fn network_seeds() -> Vec<Vec<u8>> {
    let syn = [&[0; 12][..], &tcp_frame(SYN, 0, 0, &[])].concat();
    vec![script(&[
        (LEND, 0, &[40, 0]),
        (LEND, 0, &[0, 1]),
        (HOST, 0, &[7; 90]),
        (SEND, 1, &[1; 80]),
        (SEND, 1, &syn),
    ])]
}

fn vsock(data: &[u8]) -> bool {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (path, mut callers) = (folder.path().join("v"), Vec::new());
    let _listener = UnixListener::bind(folder.path().join("v_52")).unwrap();
    let device = Vsock::new(CID, Arc::new(Socket::bind(&path).unwrap()), 6).unwrap();
    drive(device, data, |bytes| match bytes {
        [] => drop(callers.pop()),
        _ if callers.len() < 8 => {
            let mut caller = UnixStream::connect(&path).unwrap();
            caller.write_all(bytes).unwrap();
            callers.push(caller);
        }
        _ => {}
    })
}

fn vsock_seeds() -> Vec<Vec<u8>> {
    let packet = |op, dst_port, data: &[u8]| {
        let (src_cid, dst_cid, len, kind) =
            (CID.into(), packet::HOST_CID, data.len() as u32, packet::STREAM);
        let rest = packet::Header {
            src_port: 9,
            buf_alloc: 100,
            flags: packet::NEITHER,
            ..Default::default()
        };
        [packet::Header { src_cid, dst_cid, dst_port, len, kind, op, ..rest }.as_bytes(), data]
            .concat()
    };
    let room = (LEND, 0, &[0, 1][..]);
    let calls = [packet::REQUEST, packet::DATA, packet::SHUTDOWN].map(|op| packet(op, 52, b"hi"));
    let answer = packet(packet::RESPONSE, 1 << 30, &[]);
    vec![
        script(&[room, room, (SEND, 1, &calls[0]), (SEND, 1, &calls[1]), (SEND, 1, &calls[2])]),
        script(&[
            room,
            room,
            room,
            (HOST, 0, b"CONNECT 9\nhi"),
            (SEND, 1, &answer),
            (HOST, 0, &[]),
        ]),
    ]
}

fn balloon(data: &[u8]) -> bool {
    let statistics_every = Duration::from_secs(1);
    let settings = balloon::Settings {
        target_mib: 1,
        deflate_on_oom: true,
        statistics_every,
        free_page_hinting: true,
        free_page_reporting: true,
    };
    let mut balloon = Balloon::new(settings);
    balloon.start_hinting(true);
    drive(balloon, data, |_| {})
}

fn balloon_seeds() -> Vec<Vec<u8>> {
    let (pages, statistic) = (&[60, 0, 0, 0, 61, 0, 0, 0][..], &[4, 0, 9, 0, 0, 0, 0, 0, 0, 0][..]);
    let steps = [
        (SEND, 0, pages),
        (SEND, 1, pages),
        (SEND, 2, statistic),
        (WAIT, 0, &[0, 9]),
        (SEND, 3, &[2, 0, 0, 0]),
        (LEND, 3, &[0, 16]),
        (LEND, 4, &[0, 16]),
    ];
    vec![script(&steps), script(&[(CONFIGURE, 4, &[1, 0, 0, 0]), (SEND, 0, pages)])]
}

fn entropy(data: &[u8]) -> bool {
    drive(Entropy::new(None), data, |_| {})
}

const SYN: u8 = 2;
const ACK: u8 = 16;

fn tcp_frame(flags: u8, seq: u32, ack: u32, data: &[u8]) -> Vec<u8> {
    let ([high, low], to) =
        ((40 + data.len() as u16).to_be_bytes(), mmds::Settings::default().address.octets());
    let mut ip = [&[0x45, 0, high, low, 0, 0, 0, 0, 64, 6, 0, 0, 192, 0, 2, 2][..], &to].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    ip[10..12].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
    let (seq, ack) = (seq.to_be_bytes(), ack.to_be_bytes());
    [
        &[2; 12][..],
        &[8, 0],
        &ip,
        &[0, 7, 0, 80],
        &seq,
        &ack,
        &[0x50, flags, 0xff, 0xff, 0, 0, 0, 0],
        data,
    ]
    .concat()
}

/// The harness keeps one connection in order, so that the input reaches HTTP. Under version 2 the
/// guest can only guess at a token, and so never sees the document.
fn metadata(data: &[u8]) -> bool {
    let Some((flags, stream)) = data.split_first() else { return false };
    let (mut endpoint, now) = (endpoint(flags & 1 != 0), Instant::now());
    let (mut seq, mut ack, mut heard) = (1, 0, Vec::new());
    endpoint.intercept(&tcp_frame(SYN, 0, 0, &[]), now);
    for piece in stream.chunks(1 + usize::from(flags >> 1) * 11).chain([&[][..]; 8]) {
        while let Some(frame) = endpoint.next_frame(now) {
            assert!(frame.len() <= 1514);
            let (tcp, is_syn) = (&frame[34..], frame[47] & SYN != 0);
            let payload = &tcp[usize::from(tcp[12] >> 4) * 4..];
            let start = u32::from_be_bytes(tcp[4..8].try_into().unwrap());
            ack = start.wrapping_add(payload.len() as u32 + u32::from(is_syn));
            heard.extend_from_slice(payload);
        }
        assert!(endpoint.intercept(&tcp_frame(ACK, seq, ack, piece), now));
        seq += piece.len() as u32;
    }
    let heard = String::from_utf8_lossy(&heard);
    assert!(flags & 1 == 0 || !heard.contains("\r\n\r\ntext") && !heard.contains("\r\n\r\nxxx"));
    heard.starts_with("HTTP/1.1 200")
}

fn metadata_seeds() -> Vec<Vec<u8>> {
    let requests = [
        "\x10GET /a/b HTTP/1.1\r\nAccept: application/json\r\n\r\nGET /long HTTP/1.0\r\n\r\n",
        "\x01PUT /latest/api/token HTTP/1.1\r\nX-metadata-token-ttl-seconds: 9\r\n\r\n\
         GET /a/b HTTP/1.1\r\nX-metadata-token: 00\r\nContent-Length: 1\r\n\r\n.",
    ];
    requests.map(Vec::from).into()
}

fn keyboard(data: &[u8]) -> bool {
    let mut keyboard = Keyboard::default();
    for &[kind, byte] in data.as_chunks().0 {
        match kind % 4 {
            0 => keyboard.write_command(byte),
            1 => keyboard.write_data(byte),
            2 => drop(keyboard.read_data()),
            _ => drop(keyboard.press_ctrl_alt_del()),
        }
    }
    let queued = std::iter::from_fn(|| (keyboard.status() & 1 != 0).then(|| keyboard.read_data()));
    assert!(queued.count() <= 64);
    !data.is_empty()
}
