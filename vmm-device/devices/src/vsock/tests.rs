use std::io::Write;
use std::os::unix::net::UnixListener;

use zerocopy::FromBytes;

use super::*;
use crate::service::testing::Bench;

const CID: u32 = 7;
const GUEST_PORT: u32 = 1234;

struct World {
    bench: Bench<Vsock>,
    folder: tempfile::TempDir,
}

impl World {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = Arc::new(Socket::bind(&folder.path().join("v")).unwrap());
        let mut bench = Bench::new(Vsock::new(CID, socket, 1).unwrap(), 0);
        (0..8).for_each(|_| _ = bench.guest.lend(RX, 4096));
        Self { bench, folder }
    }

    /// The guest has room for ten bytes, and has taken none, unless `header` says otherwise.
    fn send(&mut self, header: Header, data: &[u8]) {
        let src_cid = CID.into();
        let dst_cid = HOST_CID;
        let len = data.len() as u32;
        let header = Header {
            src_cid,
            dst_cid,
            src_port: GUEST_PORT,
            len,
            kind: STREAM,
            buf_alloc: 10,
            ..header
        };
        self.bench.guest.send(TX, &[header.as_bytes(), data].concat());
    }

    /// Each packet's operation, flags and data.
    fn heard(&mut self) -> Vec<(u16, u32, Vec<u8>)> {
        self.bench.run();
        let returned = self.bench.guest.returned(RX);
        let packet = |bytes: Vec<u8>| {
            self.bench.guest.lend(RX, 4096);
            let (header, data) = bytes.split_at(44);
            let header = Header::read_from_bytes(header).unwrap();
            assert_eq!((header.dst_cid, header.dst_port), (CID.into(), GUEST_PORT));
            (header.op, header.flags, data.to_vec())
        };
        returned.into_iter().map(packet).collect()
    }

    fn call_host(&mut self) -> UnixStream {
        let listener = UnixListener::bind(self.folder.path().join("v_52")).unwrap();
        self.send(to(52, REQUEST), &[]);
        assert_eq!(self.heard(), [(RESPONSE, 0, vec![])]);
        listener.accept().unwrap().0
    }
}

fn to(dst_port: u32, op: u16) -> Header {
    Header { dst_port, op, ..Header::default() }
}

fn rest(mut stream: UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn the_host_calls_and_sends_only_what_the_guest_has_room_for() {
    let mut world = World::new();
    let mut host = UnixStream::connect(world.folder.path().join("v")).unwrap();
    host.write_all(b"CONNECT 12").unwrap();
    assert_eq!(world.heard(), []);
    host.write_all(b"34\n0123456789abc").unwrap();
    host.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(world.heard(), [(REQUEST, 0, vec![])]);
    let port = HOST_PORTS.start;
    world.send(to(port, RESPONSE), &[]);
    assert_eq!(world.heard(), [(DATA, 0, b"0123456789".to_vec())]);
    world.send(Header { fwd_cnt: 10, ..to(port, DATA) }, b"reply");
    assert_eq!(world.heard(), [(DATA, 0, b"abc".to_vec()), (SHUTDOWN, NO_SEND, vec![])]);
    world.send(Header { flags: NEITHER, ..to(port, SHUTDOWN) }, &[]);
    assert_eq!(world.heard(), [(RESET, 0, vec![])]);
    assert_eq!(rest(host), format!("OK {port}\nreply").as_bytes());
}

#[test]
fn what_a_host_wrote_before_it_closed_arrives() {
    let mut world = World::new();
    world.call_host().write_all(b"bye").unwrap();
    world.send(to(52, DATA), b"too late");
    assert_eq!(world.heard(), [(DATA, 0, b"bye".to_vec()), (SHUTDOWN, NEITHER, vec![])]);
}

#[test]
fn a_guest_that_ignores_its_credit_loses_the_connection() {
    let mut world = World::new();
    let _deaf = world.call_host();
    let is_reset = |_| {
        world.send(to(52, DATA), &[1; 60_000]);
        world.heard().iter().any(|packet| packet.0 == RESET)
    };
    assert!((0..200).any(is_reset));
    assert!(world.bench.device.connections.is_empty());
}

#[test]
fn what_belongs_to_no_connection_is_refused() {
    let mut world = World::new();
    for op in [REQUEST, DATA, 99, RESET] {
        world.send(to(53, op), &[]);
    }
    assert_eq!(world.heard(), vec![(RESET, 0, vec![]); 3]);
    for greeting in ["HELLO 1\n", "CONNECT\n", "CONNECT -1\n", &"C".repeat(33)] {
        let mut host = UnixStream::connect(world.folder.path().join("v")).unwrap();
        host.write_all(greeting.as_bytes()).unwrap();
        assert_eq!(world.heard(), []);
        assert_eq!(rest(host), b"");
    }
}

#[test]
fn a_guest_gets_no_more_connections_than_it_is_allowed() {
    let mut world = World::new();
    let _first = world.call_host();
    let _listener = UnixListener::bind(world.folder.path().join("v_53")).unwrap();
    world.send(to(53, REQUEST), &[]);
    assert_eq!(world.heard(), [(RESET, 0, vec![])]);
}
