//! nginx, behind a proxy that gets ranges wrong.

use std::fs;
use std::ops::Range;

use rekindle_e2e::{MIB, image};

use super::mock::{Manner, Mock, Reply, Request};
use super::servers::nginx;
use super::site::Site;

/// Answers a request for a range, given a way to ask the real server for any other.
type Fault = fn(Range<usize>, &dyn Fn(Option<Range<usize>>) -> Reply) -> Reply;

/// A release that takes several requests.
fn published() -> Site {
    let site = Site::folder();
    image::mixed(&site.world.path("source-1"), 5 * MIB, 1);
    site.publish(1).ok();
    site
}

fn behind(upstream: &str, fault: Fault) -> Mock {
    let upstream = upstream.to_owned();
    Mock::start(move |request: &Request| match request.range() {
        Some(range) => fault(range, &|range| request.for_range(range).forward(&upstream)),
        None => request.forward(&upstream),
    })
}

#[test]
fn a_reply_that_holds_the_right_bytes_is_used_and_its_oddity_named_once() {
    let site = published();
    let server = nginx(&site.world.repo, "");
    let faults: [(Fault, Option<&str>); 10] = [
        (|range, ask| ask(Some(range.start / 4096 * 4096..range.end + 5000)), None),
        (|range, ask| ask(Some(range.start..1 << 40)), None),
        (|range, ask| ask(Some(range.start..range.end.min(range.start + 50_000))), None),
        (|range, ask| Reply { manner: Manner::Chunked, ..ask(Some(range)) }, None),
        (|range, ask| Reply { status: 200, ..ask(Some(range)) }, None),
        (|range, ask| ask(Some(range)).without("content-range"), Some("no usable Content-Range")),
        (
            |range, ask| ask(Some(range)).with("content-range", "bytes 0-9/10"),
            Some("another range"),
        ),
        (|range, ask| Reply::new(200, ask(Some(range)).body), Some("with status 200")),
        (|range, ask| ask(Some(range)).with("content-encoding", "gzip"), Some("compressed")),
        (
            |range, ask| {
                let head = b"\r\n--b\r\ncontent-type: application/octet-stream\r\n\r\n";
                Reply::new(206, [head, &ask(Some(range)).body[..], b"\r\n--b--\r\n"].concat())
                    .with("content-type", "multipart/byteranges; boundary=b")
            },
            Some("multipart"),
        ),
    ];
    for (fault, oddity) in faults {
        let output = site.heals("os", &[&behind(&server.url, fault).url], 1);
        let warnings: Vec<_> =
            output.stderr.lines().filter(|it| it.contains("origin http")).collect();
        assert_eq!(warnings.len(), oddity.iter().len(), "{output}");
        assert!(oddity.is_none_or(|oddity| warnings[0].contains(oddity)), "{output}");
    }
}

#[test]
fn any_other_reply_is_named_and_the_next_origin_is_asked() {
    let site = published();
    let server = nginx(&site.world.repo, "");
    let faults: [(Fault, &str); 7] = [
        (|range, ask| ask(Some(range.start + 7..range.end)), "another range"),
        (|range, ask| ask(Some(range.start - 1..range.end - 1)), "answered wrongly"),
        (
            |range, ask| ask(Some(range.start..range.end - 1)).without("content-range"),
            "wrong length",
        ),
        (|_, _| Reply::new(200, "\x1f\u{8b}").with("content-encoding", "gzip"), "compressed it"),
        (|_, _| Reply::new(200, "<html>Please log in</html>"), "cut short"),
        (|_, _| Reply::new(416, ""), "416"),
        (|_, _| Reply::new(302, "").with("location", "/again"), "redirects in a row"),
    ];
    for (fault, words) in faults {
        let proxy = behind(&server.url, fault);
        site.fails("os", &proxy.url, words);
        site.heals("os", &[&proxy.url, &server.url], 1);
    }
}

#[test]
fn an_origin_that_ignores_ranges_costs_one_download_of_a_pack() {
    let site = Site::folder();
    image::noise(&site.world.path("source-1"), 66 * MIB, 1);
    let packed = site.publish(1).ok().json()["packed_bytes"].as_u64().unwrap();
    let server = nginx(&site.world.repo, "max_ranges 0;");
    let (heal, disk) = site.new_host("os", &[&server.url]);
    let time = site.world.command("time").args(["--format", "%M", "--output", "peak"]);
    let output = site.finishes((heal.under(time), disk), 1);
    assert_eq!(output.stderr.matches("ignores ranges").count(), 1, "{output}");

    let log = fs::read_to_string(server.scratch.path("access.log")).unwrap();
    let downloads = log.lines().filter(|line| line.contains("/packs/"));
    let sizes: Vec<u64> =
        downloads.map(|line| line.split(' ').nth(9).unwrap().parse().unwrap()).collect();
    assert!(sizes.len() == 2 && sizes.iter().sum::<u64>() == packed, "{log}");
    let peak: u64 = fs::read_to_string(site.world.path("peak")).unwrap().trim().parse().unwrap();
    assert!(peak < 32 << 10, "{peak} KiB were resident");
}

#[test]
fn so_does_one_that_sends_whole_packs_in_other_guises() {
    let site = published();
    let server = nginx(&site.world.repo, "");
    let faults: [Fault; 2] =
        [|_, ask| Reply { manner: Manner::Chunked, ..ask(None) }, |_, ask| ask(Some(0..1 << 40))];
    for fault in faults {
        let proxy = behind(&server.url, fault);
        site.heals("os", &[&proxy.url], 1);
        assert_eq!(proxy.count("GET", "/packs/"), 1);
    }
    // With nowhere to keep a pack, it is slow but right.
    image::noise(&site.world.path("source-2"), 10 * MIB, 2);
    site.publish(2).ok();
    for fault in faults {
        let proxy = behind(&server.url, fault);
        let (heal, disk) = site.new_host("os", &[&proxy.url]);
        let heal = heal.flag("--config", site.write("small.toml", "cache_limit = '8M'"));
        assert!(site.finishes((heal, disk), 2).stderr.contains("no room"));
    }
}
