use std::os::unix::net::UnixDatagram;

use super::*;
use crate::limiter::Rate;
use crate::mmds::{self, Store};
use crate::service::testing::Bench;

const MERGE: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF;

/// The device, and the host's end of its wire.
fn bench(settings: Settings, features: u64) -> (Bench<Net>, UnixDatagram) {
    let (wire, host) = UnixDatagram::pair().unwrap();
    [&wire, &host].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let metadata = Endpoint::new(Arc::new(Store::new(100).unwrap()), mmds::Settings::default());
    (
        Bench::new(
            Net::new(Arc::new(PacketSocket(wire.into())), settings, Some(metadata)),
            features,
        ),
        host,
    )
}

fn frame(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn sent(host: &UnixDatagram) -> Vec<Vec<u8>> {
    let mut buffer = vec![0; 1 << 17];
    std::iter::from_fn(|| host.recv(&mut buffer).ok().map(|len| buffer[..len].to_vec())).collect()
}

#[test]
fn a_large_frame_waits_for_enough_buffers_and_arrives_at_once() {
    let (mut bench, host) = bench(Settings::default(), MERGE);
    let mut large = frame(4000);
    host.send(&large).unwrap();
    for expected in [0, 0, 3] {
        bench.guest.lend(RX, 1500);
        bench.run();
        let returned = bench.guest.returned(RX);
        assert_eq!(returned.len(), expected);
        large[BUFFER_COUNT_AT..HEADER_BYTES].copy_from_slice(&[3, 0]);
        assert!(expected == 0 || returned.concat() == large);
    }
}

#[test]
fn a_full_socket_holds_the_guest_up_and_loses_nothing() {
    let (mut bench, host) = bench(Settings::default(), 0);
    rustix::net::sockopt::set_socket_send_buffer_size(&bench.device.wire, 1).unwrap();
    let frames = Vec::from_iter((3000..3008).map(frame));
    frames.iter().for_each(|frame| bench.guest.send(TX, frame));
    let mut arrived = Vec::new();
    while let Some(later) = bench.run() {
        bench.now = later;
        arrived.extend(sent(&host));
    }
    assert!(!arrived.is_empty());
    assert_eq!([arrived, sent(&host)].concat(), frames);
}

#[test]
fn a_frame_that_can_never_fit_is_dropped_and_the_next_arrives() {
    let (mut bench, host) = bench(Settings::default(), 0);
    bench.guest.lend(RX, 1500);
    host.send(&frame(4000)).unwrap();
    host.send(&frame(100)).unwrap();
    bench.run();
    assert_eq!(bench.guest.returned(RX)[0][HEADER_BYTES..], frame(100)[HEADER_BYTES..]);
    assert_eq!(bench.device.counters.rx_fails.get(), 1);
}

#[test]
fn malformed_frames_are_dropped_and_sound_ones_keep_to_the_rate() {
    let ops = Some(Rate { size: 1, one_time_burst: None, refill_time: 1000 });
    let tx_limits = Some(Limits { bandwidth: None, ops });
    let (mut bench, host) = bench(Settings { tx_limits, ..Settings::default() }, 0);
    [5, MAX_FRAME_BYTES + 1, 60, 70].into_iter().for_each(|len| bench.guest.send(TX, &frame(len)));
    bench.now = bench.run().unwrap();
    assert_eq!(sent(&host), [frame(60)]);
    bench.run();
    assert_eq!(sent(&host), [frame(70)]);
    assert_eq!(bench.guest.returned(TX).len(), 4);
}

#[test]
fn the_metadata_service_answers_for_its_address_and_the_wire_sees_nothing() {
    let (mut bench, host) = bench(Settings::default(), MERGE);
    let request = mmds::tests::arp_request(mmds::Settings::default().address);
    bench.guest.send(TX, &[&[0; HEADER_BYTES][..], &request].concat());
    bench.guest.lend(RX, 1500);
    bench.run();
    assert!(sent(&host).is_empty());
    assert_eq!(
        bench.guest.returned(RX)[0][HEADER_BYTES..][..12],
        [mmds::tests::GUEST_MAC, mmds::MAC].concat()
    );
}

#[test]
fn a_mac_that_the_guest_writes_is_its_own_even_after_a_snapshot() {
    let settings = Settings { mac: Some([2; 6]), mtu: Some(1500), ..Settings::default() };
    let (mut old, _) = bench(settings, 0);
    let sender = &frame(60)[HEADER_BYTES + 6..][..6];
    old.guest.send(TX, &frame(60));
    old.run();
    assert_eq!(old.device.counters.tx_spoofed_mac_count.get(), 1);
    (0..).zip(sender).for_each(|(at, &byte)| old.device.write_config(at, &[byte]));
    [5, 10, u64::MAX].into_iter().for_each(|at| old.device.write_config(at, &[9; 2]));

    let (mut new, _host) = bench(settings, 0);
    new.device.restore(old.device.save()).unwrap();
    assert_eq!(new.device.config_space(), [sender, &[0; 4], &1500u16.to_le_bytes()].concat());
    new.guest.send(TX, &frame(60));
    new.run();
    assert_eq!(new.device.counters.tx_spoofed_mac_count.get(), 0);
}
