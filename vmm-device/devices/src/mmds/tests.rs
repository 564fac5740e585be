use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber};

use super::*;

pub const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub fn arp_request(target: Ipv4Addr) -> Vec<u8> {
    let kind = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    [&[0xff; 6][..], &GUEST_MAC, &kind, &GUEST_MAC, &GUEST.octets(), &[0; 6], &target.octets()]
        .concat()
}

fn store() -> Arc<Store> {
    let store = Store::new(51_200).unwrap();
    store.put(json!({"a": {"b": "text", "c": {}, "n": 1}, "long": "x".repeat(40_000)})).unwrap();
    Arc::new(store)
}

/// The status and the body.
fn ask(store: &Store, settings: Settings, request: &str, now: Instant) -> (u16, String) {
    let (line, headers) = request.split_once('|').unwrap_or((request, "Host: x"));
    let request = format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n");
    let answer = http::answer(request.as_bytes(), store, settings, now).unwrap();
    let response = String::from_utf8(answer.bytes).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[test]
fn the_document_is_served_as_text_or_json() {
    let store = store();
    let now = Instant::now();
    for (request, status, body) in [
        ("GET /", 200, "a/\nlong"),
        ("GET //a/", 200, "b\nc/\nn"),
        ("GET http://host/a/b", 200, "text"),
        ("GET /a/b|Accept: application/json", 200, "\"text\""),
        ("GET /a/n", 501, ""),
        ("GET /z", 404, ""),
        ("POST /a", 405, ""),
        ("GET /a/b|Content-Length: 0", 200, "text"),
        ("GET /|Content-Length: 100", 400, ""),
        ("PUT /latest/api/token|Content-Length: 100", 400, ""),
    ] {
        let answer = ask(&store, Settings::default(), request, now);
        assert!(answer.0 == status && (status != 200 || answer.1 == body), "{request}: {answer:?}");
    }
    let like_ec2 = Settings { is_always_text: true, ..Settings::default() };
    assert_eq!(ask(&store, like_ec2, "GET /a/b|Accept: application/json", now).1, "text");
}

#[test]
fn a_token_is_good_for_its_time_on_its_own_vm() {
    let other = store();
    let store = store();
    let now = Instant::now();
    let settings = Settings { needs_token: true, ..Settings::default() };
    let issue =
        |headers: &str| ask(&store, settings, &format!("PUT /latest/api/token|{headers}"), now);
    let life = "X-metadata-token-ttl-seconds";
    for wrong in ["0", "21601", "x", "9\r\nX-Forwarded-For: y"] {
        assert_eq!(issue(&format!("{life}: {wrong}")).0, 400);
    }
    let token = issue(&format!("{life}: 60")).1;
    let get = |store, token: &str, seconds| {
        let request = format!("GET /a/b|X-aws-ec2-metadata-token: {token}");
        ask(store, settings, &request, now + Duration::from_secs(seconds)).0
    };
    assert_eq!(
        [get(&store, &token, 59), get(&store, &token, 61), get(&other, &token, 0)],
        [200, 401, 401]
    );
    assert_eq!(get(&store, &format!("01{}", &token[2..]), 61), 401);
    assert_eq!(ask(&store, settings, "GET /a/b", now).0, 401);
}

#[test]
fn a_patch_merges_whole_or_not_at_all() {
    let store = Store::new(40).unwrap();
    assert_eq!(store.patch(json!({})), Err(StoreError::Empty));
    store.put(json!({"a": {"b": 1, "c": 2}, "d": 3})).unwrap();
    store.patch(json!({"a": {"b": null}, "d": {"e": 4, "f": null}})).unwrap();
    assert_eq!(store.patch(json!({"a": null, "g": "x".repeat(40)})), Err(StoreError::TooLarge(40)));
    assert_eq!(*store.get().unwrap(), json!({"a": {"c": 2}, "d": {"e": 4}}));
}

/// A segment with no checksum, sent to a gateway's address, as a guest with offloads sends it.
fn segment(port: u16, seq: i32, ack: Option<TcpSeqNumber>, data: &[u8]) -> Vec<u8> {
    let mut ip = Ipv4Packet::new_unchecked(vec![0; 40 + data.len()]);
    ip.set_version(4);
    ip.set_header_len(20);
    ip.set_total_len(40 + data.len() as u16);
    ip.set_next_header(IpProtocol::Tcp);
    ip.set_src_addr(GUEST);
    ip.set_dst_addr(Settings::default().address);
    ip.fill_checksum();
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_src_port(port);
    tcp.set_dst_port(80);
    tcp.set_header_len(20);
    tcp.set_window_len(60_000);
    tcp.set_seq_number(TcpSeqNumber(seq));
    tcp.set_ack_number(ack.unwrap_or_default());
    tcp.set_syn(ack.is_none());
    tcp.set_ack(ack.is_some());
    tcp.payload_mut().copy_from_slice(data);
    [&[2; 6][..], &GUEST_MAC, &[8, 0], &ip.into_inner()].concat()
}

#[test]
fn a_long_answer_arrives_after_a_flood_of_connections() {
    let store = store();
    let now = Instant::now();
    let mut endpoint = Endpoint::new(store.clone(), Settings::default());
    assert!(!endpoint.intercept(&arp_request(GUEST), now));
    for port in 1000..2000 {
        assert!(endpoint.intercept(&segment(port, 0, None, &[]), now));
    }
    assert!(std::iter::from_fn(|| endpoint.next_frame(now)).count() < 100);
    let counters = &store.counters;
    assert_eq!(counters.connections_created.get() - counters.connections_destroyed.get(), 30);

    let request = b"GET /long HTTP/1.0\r\n\r\n";
    let mut response = Vec::new();
    let mut has_ended = false;
    endpoint.intercept(&segment(7, 0, None, &[]), now);
    while let Some(frame) = endpoint.next_frame(now) {
        let tcp = TcpPacket::new_checked(&frame[34..]).unwrap();
        response.extend(tcp.payload());
        has_ended |= tcp.fin();
        let ack = Some(tcp.seq_number() + tcp.segment_len());
        match tcp.syn() {
            true => endpoint.intercept(&segment(7, 1, ack, request), now),
            false => endpoint.intercept(&segment(7, 1 + request.len() as i32, ack, &[]), now),
        };
    }
    assert!(has_ended && response.ends_with(format!("\n{}", "x".repeat(40_000)).as_bytes()));
}
