//! Guests and healers behind a link that is slow, or an origin that fails for a moment.

use std::fs;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rekindle_e2e::blk::{Client, Io, MAX_IN_FLIGHT};
use rekindle_e2e::fleet::Host;
use rekindle_e2e::{Fault, KIB, Link, MIB, Proxy, World, image, wait_until};

use super::mock::{Manner, Mock, Reply};

const LIMIT: Duration = Duration::from_secs(60);

/// Its origin has `count` images of noise, `web` and `web-1` on. Returns their names and bytes.
fn host(count: u64, size: u64, settings: &str) -> (Host, Vec<(String, Vec<u8>)>) {
    let world = World::new();
    let source = world.path("source");
    image::noise(&source, size, 0);
    let host = Host::new(world, &source, settings);
    let mut images = vec![("web".to_owned(), fs::read(&source).unwrap())];
    for seed in 1..count {
        let name = format!("web-{seed}");
        image::noise(&source, size, seed);
        host.world.publish(&source, &name);
        images.push((name, fs::read(&source).unwrap()));
    }
    (host, images)
}

fn shape(proxy: &Proxy, rate: u64) {
    proxy.shape(Some(Link { bits_per_second: 8 * rate, round_trip: Duration::from_millis(50) }));
}

#[test]
fn six_guests_on_a_slow_link_get_no_error_and_waste_none_of_it() {
    let size = 512 * KIB;
    let (host, images) = host(6, size, "");
    shape(&host.proxy, 128 * KIB);
    thread::scope(|scope| {
        for (name, bytes) in &images {
            scope.spawn(|| {
                let (mut guest, _blk) = host.attach(name, name, &["--read-only"]);
                assert!(guest.read(0, bytes.len()).unwrap() == *bytes);
            });
        }
    });
    let sent = host.proxy.traffic().down;
    assert!(sent <= 7 * size, "{sent} bytes");
}

#[test]
fn a_guest_reads_beside_its_healer_at_the_slowest_rate() {
    let (host, images) = host(1, 8 * MIB, "");
    shape(&host.proxy, 32 * KIB);
    let (mut guest, _blk) = host.attach("blk", "web", &["--read-only", "--deadline", "50s"]);
    wait_until("the healer fills the link", LIMIT, || host.proxy.traffic().down > 256 * KIB);
    for (offset, len) in [(7 * MIB, 4096), (3 * MIB, 256 << 10), (5 * MIB, 4096), (MIB, 4096)] {
        assert!(guest.read(offset, len).unwrap() == images[0].1[offset as usize..][..len]);
    }
}

#[test]
fn commands_that_wait_for_their_share_of_heal_bandwidth_do_not_give_up() {
    let (host, images) = host(3, MIB, "heal_bandwidth = '192K'");
    let heal =
        |(name, _): &(String, _)| host.rekindle("heal").args([name, "--deadline", "4s"]).spawn();
    for mut heal in Vec::from_iter(images.iter().map(heal)) {
        heal.wait().exits(0);
    }
}

#[test]
fn a_refusal_of_three_seconds_fails_no_read_and_brings_no_flood() {
    let (host, images) = host(1, 16 * MIB, "");
    let refusal = Arc::new(Mutex::new(None));
    let front = Mock::start({
        let refusal = refusal.clone();
        let upstream = host.server.url.clone();
        move |request| {
            let status = *refusal.lock().unwrap();
            let page = |it| Reply::new(it, "<html>Log in</html>").with("content-type", "text/html");
            status.map_or_else(|| request.forward(&upstream), page)
        }
    });
    let flags = ["--read-only", "--heal-rate", "64KiB", "--origin", &front.url];
    let (mut guest, _blk) = host.attach("blk", "web", &flags);
    for (status, start) in [401, 403, 404, 200].into_iter().zip((0..).step_by(4 << 20)) {
        *refusal.lock().unwrap() = Some(status);
        let before = front.requests().len();
        let offsets = (0..MAX_IN_FLIGHT as u64).map(|at| start + at * 64 * KIB);
        let ask = |offset| (offset, guest.submit(Io::Read { offset, len: 4096 }));
        let reads = Vec::from_iter(offsets.map(ask));
        thread::sleep(Duration::from_secs(3));
        let requests = front.requests().len() - before;
        *refusal.lock().unwrap() = None;
        assert!((1..150).contains(&requests), "{requests} requests under {status}");
        for (offset, read) in reads {
            assert!(
                guest.wait(read).unwrap() == images[0].1[offset as usize..][..4096],
                "{status}"
            );
        }
    }
    let agent = concat!("rekindle/", env!("CARGO_PKG_VERSION"));
    assert!(front.requests().iter().all(|it| it.headers.get("user-agent") == Some(agent)));
}

#[test]
fn a_guest_is_served_by_the_second_origin_while_the_first_drips() {
    let (host, images) = host(1, MIB, "");
    let upstream = host.server.url.clone();
    let drip = Mock::start(move |request| {
        let manner = if request.is("GET", "/packs/") { Manner::Drip } else { Manner::Plain };
        Reply { manner, ..request.forward(&upstream) }
    });
    let read = |guest: &mut Client| guest.read(0, MIB as usize);
    let flags = ["--read-only", "--heal", "off", "--origin", &drip.url];
    let (mut alone, blk) =
        host.attach("alone", "web", &[&flags[..], &["--deadline", "3s"]].concat());
    assert!(read(&mut alone).is_err());
    drop(blk);
    wait_until("the drive has left", LIMIT, || host.status()["disks"][0].is_null());

    let second = ["--origin", &host.server.url];
    let (mut guest, _blk) = host.attach("blk", "web", &[&flags[..], &second].concat());
    assert!(read(&mut guest).unwrap() == images[0].1);
}

#[test]
fn an_origin_that_refused_once_is_asked_again_while_the_other_is_away() {
    let (host, images) = host(1, MIB, "");
    let away = Proxy::start(&host.server.url);
    away.set(Fault::Away);
    let flags =
        ["--read-only", "--heal", "off", "--origin", &host.proxy.url, "--origin", &away.url];
    let (mut guest, blk) = host.attach("blk", "web", &flags);
    host.proxy.set(Fault::Status(403));
    let read = guest.submit(Io::Read { offset: 0, len: 4096 });
    wait_until("both have been asked", LIMIT, || blk.stderr().contains("reads are waiting"));
    host.proxy.set(Fault::None);
    assert!(guest.wait(read).unwrap() == images[0].1[..4096]);
}

#[test]
fn a_slow_download_of_a_whole_pack_counts_as_progress() {
    let (host, _) = host(1, MIB, "");
    let upstream = host.server.url.clone();
    let whole = Mock::start(move |request| request.for_range(None).forward(&upstream));
    let slow = Proxy::start(&whole.url);
    shape(&slow, 64 * KIB);
    host.rekindle("heal").args(["web", "--origin", &slow.url, "--deadline", "5s"]).ok();
    assert_eq!(whole.count("GET", "/packs/"), 1);
}
