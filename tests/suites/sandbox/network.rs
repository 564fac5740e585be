//! `-p` and `--net`, in network namespaces that reach nothing but one another.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc;
use std::thread;

use rekindle_e2e::network::isolate_network;
use rekindle_e2e::{Cmd, guest, wait_until};

use crate::fixture::{Fixture, IDLE};

fn shell(script: &str) {
    Cmd::new("sh").args(["-ec", script]).ok();
}

pub fn nginx_serves_through_a_port(fixture: &Fixture) {
    isolate_network();
    shell("ip link set lo up; ip address add 192.0.2.1/32 dev lo");
    let host = fixture.host();
    host.shell("mkdir site; head -c 20000000 /dev/urandom >site/big; echo hello >site/index.html");
    let run = host
        .rekindle("run debian -d --name web --heal off -p 8080:80 -p 192.0.2.1:8081:80 -p 8082:81");
    run.args(["-v", "./site:/var/www/html:ro", "nginx", "-g", "daemon off;"]).ok();
    let curl = |arguments: &str| {
        host.shell(&format!("curl -sSf --retry 60 --retry-delay 1 --retry-all-errors {arguments}"))
    };
    assert_eq!(curl("127.0.0.1:8080 192.0.2.1:8081"), "hello\nhello\n");
    curl("127.0.0.1:8080/big | cmp - site/big");
    let many = host.shell(
        "curl -sSf --parallel --parallel-immediate --parallel-max 100 '127.0.0.1:8080/?[1-200]'",
    );
    assert_eq!(many, "hello\n".repeat(200));
    assert!(TcpStream::connect("192.0.2.1:8080").is_err());
    // Nothing listens there in the guest.
    assert!(TcpStream::connect("127.0.0.1:8082").unwrap().read(&mut [0]).is_err());
    assert!(host.rekindle("ps").ok().stdout.contains("127.0.0.1:8080->80/tcp"));

    host.rekindle("run box -d -p 8080:80")
        .args(IDLE)
        .run()
        .refuses(1, &["127.0.0.1:8080", "in use"]);
    host.rekindle("stop -t 100 web").ok();
    assert_eq!(host.info("web")["exit_status"], 0);
    assert!(TcpStream::connect("127.0.0.1:8080").is_err());
}

/// On every address of this thread's network, port 7 sends back what it gets, and port 69 takes
/// TFTP requests. It tells of each.
fn serve_echo(reached: mpsc::Sender<String>) {
    let tcp = TcpListener::bind("[::]:7").unwrap();
    let tell = reached.clone();
    thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            let _ = tell.send(format!("tcp {}", stream.local_addr().unwrap().ip().to_canonical()));
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    let udp = UdpSocket::bind("[::]:69").unwrap();
    thread::spawn(move || {
        let mut request = [0; 512];
        while let Ok((length, _)) = udp.recv_from(&mut request) {
            let file = request[2..length].split(|byte| *byte == 0).next().unwrap();
            let _ = reached.send(format!("udp {}", String::from_utf8_lossy(file)));
        }
    });
}

/// Every name is 203.0.113.2.
fn serve_names() {
    let socket = UdpSocket::bind("127.0.0.1:53").unwrap();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, asker)) = socket.recv_from(&mut query) {
            let is_v4 = query[length - 3] == 1;
            let answer: &[u8] =
                if is_v4 { &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 203, 0, 113, 2] } else { &[] };
            let header = [0x81, 0x80, 0, 1, 0, is_v4.into(), 0, 0, 0, 0];
            socket
                .send_to(&[&query[..2], &header, &query[12..length], answer].concat(), asker)
                .unwrap();
        }
    });
}

const PUBLIC: [&str; 2] = ["203.0.113.2", "2001:db8::2"];
const PRIVATE: [&str; 4] = ["10.9.0.2", "169.254.169.254", "100.64.0.2", "fd00:9::2"];
/// The host's own, and the gateway as a guest sees it.
const HOST: [&str; 4] = ["203.0.113.1", "2001:db8::1", "198.51.100.9", "10.0.2.2"];

/// Gives this thread a network whose every route leads to a second one, which plays all other machines.
fn make_world(reached: &mpsc::Sender<String>) {
    isolate_network();
    let host = rustix::thread::gettid();
    let add = |device, address: &str| match address.contains(':') {
        true => format!("ip address add {address}/64 dev {device} nodad\n"),
        false => format!("ip address add {address}/24 dev {device}\n"),
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            isolate_network();
            shell(&format!(
                "ip link add far up type veth peer name near netns {host}; ip link set lo up"
            ));
            shell(&String::from_iter(PUBLIC.iter().chain(&PRIVATE).map(|it| add("far", it))));
            serve_echo(reached.clone());
        });
    });
    shell(&format!(
        "ip link set lo up; ip link set near up; {}{}
         ip route add default via {}; ip route add default via {}; ip route add local 198.51.100.0/24 dev lo
         echo 0 65534 >/proc/sys/net/ipv4/ping_group_range",
        add("near", HOST[0]),
        add("near", HOST[1]),
        PUBLIC[0],
        PUBLIC[1],
    ));
    serve_echo(reached.clone());
    serve_names();
}

pub fn without_root_a_guest_reaches_only_what_is_public(fixture: &Fixture) {
    let (tell, reached) = mpsc::channel();
    make_world(&tell);
    let all = [&PUBLIC[..], &PRIVATE, &HOST].concat();
    // The host itself reaches them, so only the guard is in the guest's way.
    for address in all.iter().filter(|it| **it != "10.0.2.2") {
        wait_until(address, guest::LIMIT / 8, || TcpStream::connect((*address, 7)).is_ok());
        assert_eq!(reached.recv().unwrap(), format!("tcp {address}"));
    }
    let host = fixture.unprivileged_host();
    let expect = |vm, wanted: &[&str]| {
        // Each TFTP client has sent its request long before the last connection is over.
        let script = format!(
            "for it in {all}; do tftp -g -l - -r $it [$it]:69 >/dev/null 2>&1 & done
             for it in {all}; do echo $it | nc $it 7 || :; done",
            all = all.join(" ")
        );
        assert_eq!(Vec::from_iter(host.inside(vm, &script).lines()), wanted, "{vm}");
        let both = wanted.iter().flat_map(|it| [format!("tcp {it}"), format!("udp {it}")]);
        let both = BTreeSet::from_iter(both);
        let mut seen = BTreeSet::new();
        wait_until("the datagrams", guest::LIMIT / 8, || {
            seen.extend(reached.try_iter());
            seen.is_superset(&both)
        });
        host.try_in(vm, "killall tftp");
        seen.extend(reached.try_iter());
        assert_eq!(seen, both, "{vm}");
    };
    let await_ipv6 = "until ip -6 address show scope global | grep inet6 | grep -qv tentative; do sleep 0.2; done";

    host.start("open", "--net --net-allow 10.9.0.0/16 --net-allow 203.0.113.1");
    host.inside("open", await_ipv6);
    expect("open", &[PUBLIC[0], PUBLIC[1], PRIVATE[0], HOST[0]]);
    host.rekindle("stop open").ok();

    host.start("closed", "-p 0.0.0.0:7000:7 -p 6900:69/udp");
    host.inside(
        "closed",
        "ip route add default via 10.0.2.2; nc -ll -p 7 -e cat >/dev/null 2>&1 &",
    );
    expect("closed", &[]);

    host.start("plain", "--net");
    host.inside("plain", await_ipv6);
    expect("plain", &PUBLIC);
    // The other VM's port is on an address of the host.
    host.try_in("plain", "nc -w 20 203.0.113.1 7000").exits(1);
    let script = "ping -c 1 2001:db8::2; head -c 300000 /bin/busybox >/tmp/a; ping -c 1 any.example
        nc any.example 7 </tmp/a | cmp - /tmp/a";
    assert!(host.inside("plain", script).contains("64 bytes from 203.0.113.2"));

    // Each direction ends by itself.
    let data = Vec::from_iter((0..2_000_000u32).map(|at| (at % 251) as u8));
    let mut echoed = Vec::new();
    let stream = TcpStream::connect("127.0.0.1:7000").unwrap();
    stream.set_read_timeout(Some(guest::LIMIT / 8)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == data);

    // UDP goes in, and its answer comes out.
    host.inside("closed", "probe &");
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    let mut answer = vec![0; 1 << 16];
    wait_until("an answer over UDP", guest::LIMIT / 8, || {
        client.send_to(&data[..60_000], "127.0.0.1:6900").unwrap();
        client.recv(&mut answer).is_ok_and(|length| answer[..length] == data[..60_000])
    });
}
