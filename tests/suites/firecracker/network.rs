//! The network device and the metadata service, in a network namespace of the case's own.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::fixture::{self, Fixture};
use crate::vm::{Vm, daily, sha256sum};

pub fn tap_with_offloads_limits_and_mmds_v2(fixture: &Fixture) {
    fixture::make_tap();
    let host = fixture.host();
    let mut vm = Vm::configure(fixture, &host);
    let interface = json!({"iface_id": "a", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:07", "mtu": 1400});
    vm.put("/network-interfaces/a", interface);
    vm.put(
        "/mmds/config",
        json!({"version": "V2", "network_interfaces": ["a"], "ipv4_address": "169.254.7.7"}),
    );
    vm.put("/mmds", json!({"name": "old", "long": "x".repeat(40_000)}));
    vm.boot();
    vm.run("ip address add 192.0.2.2/24 dev eth0 && ip link set eth0 up && ip route add default via 192.0.2.1");
    assert_eq!(
        vm.run("cat /sys/class/net/eth0/address /sys/class/net/eth0/mtu"),
        "06:00:00:00:00:07\n1400"
    );

    let listener = TcpListener::bind("192.0.2.1:7000").unwrap();
    let connect = |command| format!("nc 192.0.2.1 7000 -e sh -c '{command}'");
    let upload = connect("dd if=/bin/busybox bs=1M status=none");
    // Unread, the socket's window would stop the upload at about the same size as the limiter.
    let receiver = std::thread::spawn(move || {
        let mut received = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
        (listener, received)
    });
    vm.patch(
        "/network-interfaces/a",
        json!({"iface_id": "a", "tx_rate_limiter": {"bandwidth": daily(100_000)}}),
    );
    vm.begin_throttled(&upload, "net_a/tx_rate_limiter_throttled");
    assert!(vm.total("net_a/tx_bytes_count") < 200_000);
    vm.patch(
        "/network-interfaces/a",
        json!({"iface_id": "a", "tx_rate_limiter": {"bandwidth": daily(0)}}),
    );
    vm.finish();
    let (listener, received) = receiver.join().unwrap();
    assert!(received == fs::read(fixture.path("tree/bin/busybox")).unwrap());
    // Only with segmentation offloaded can frames be larger than the MTU.
    assert!(vm.total("net/tx_bytes_count") / vm.total("net/tx_packets_count") > 2000);

    let received =
        |vm: &Vm| ["net/rx_bytes_count", "net/rx_packets_count"].map(|name| vm.total(name));
    let (before, data) = (received(&vm), fs::read(fixture.path("data")).unwrap());
    let sender = std::thread::spawn(move || listener.accept().unwrap().0.write_all(&data).unwrap());
    vm.patch(
        "/network-interfaces/a",
        json!({"iface_id": "a", "rx_rate_limiter": {"ops": daily(8)}}),
    );
    vm.begin_throttled(&connect("sha256sum >/tmp/sum"), "net_a/rx_rate_limiter_throttled");
    vm.patch(
        "/network-interfaces/a",
        json!({"iface_id": "a", "rx_rate_limiter": {"ops": daily(0)}}),
    );
    vm.finish();
    sender.join().unwrap();
    assert_eq!(vm.run("cat /tmp/sum"), sha256sum(&fixture.path("data")));
    let after = received(&vm);
    assert!((after[0] - before[0]) / (after[1] - before[1]) > 2000, "{before:?} {after:?}");

    let get =
        |path| format!("wget -qO- --header \"X-metadata-token: $token\" http://169.254.7.7/{path}");
    assert!(vm.run(&format!("! {}", get("name"))).contains("401"));
    let ask =
        r"printf 'PUT /latest/api/token HTTP/1.0\r\nX-metadata-token-ttl-seconds: 999\r\n\r\n'";
    vm.run(&format!("token=$({ask} | nc 169.254.7.7 80 | tail -1)"));
    assert_eq!(vm.run(&format!("{} | wc -c", get("long"))), "40000");
    vm.patch("/mmds", json!({"name": "new"}));
    assert_eq!(vm.run(&get("name")), "new");
    assert_eq!(vm.total("mmds/rx_invalid_token") + vm.total("mmds/rx_no_token"), 1);
    vm.stop();
}
