//! Origins that are busy, slow, elsewhere, or only to be reached through a proxy.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_e2e::Server;

use super::mock::{Manner, Mock, Reply};
use super::servers::{SECRET, USER, basic_login, certificate, nginx};
use super::site::{Site, discreet};

#[test]
fn origins_are_asked_in_order_until_one_can_supply() {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let sound = || {
        let upstream = server.url.clone();
        Mock::start(move |request| request.forward(&upstream))
    };
    let failing = [503, 404, 403].map(|status| Mock::start(move |_| Reply::new(status, "")));
    let cutting = Mock::start(|_| Reply { manner: Manner::Lost, ..Reply::new(200, "") });
    let (good, spare) = (sound(), sound());
    let origins: Vec<_> = failing.iter().chain([&cutting, &good, &spare]).collect();
    site.heals("os", &origins.iter().map(|mock| mock.url.as_str()).collect::<Vec<_>>(), 1);
    let asked: Vec<_> = origins.iter().map(|mock| mock.count("GET", "/packs/") > 0).collect();
    assert_eq!(asked, [true, true, true, true, true, false]);
}

/// When each request for a part of `file` came, if the first `count` are given `refusal`.
fn arrivals(file: &'static str, count: usize, refusal: fn() -> Reply) -> Vec<Duration> {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let (times, upstream, start) =
        (Arc::new(Mutex::new(Vec::new())), server.url.clone(), Instant::now());
    let shared = times.clone();
    let proxy = Mock::start(move |request| {
        if request.is("GET", file) {
            let mut times = shared.lock().unwrap();
            times.push(start.elapsed());
            if times.len() <= count {
                return refusal();
            }
        }
        request.forward(&upstream)
    });
    site.heals("os", &[&proxy.url], 1);
    times.lock().unwrap().clone()
}

#[test]
fn pauses_grow_and_retry_after_is_obeyed() {
    for file in ["/channels/", "/packs/"] {
        let times = arrivals(file, 4, || Reply::new(500, ""));
        for (pair, least) in times.windows(2).zip([50, 100, 200, 400]) {
            assert!(pair[1] - pair[0] >= Duration::from_millis(least), "{file} {times:?}");
        }
        let times = arrivals(file, 1, || Reply::new(429, "").with("retry-after", 2));
        assert!(times[1] - times[0] >= Duration::from_secs(2), "{file} {times:?}");
    }
}

/// Left to drip, the first fetch alone would outlast the harness's patience.
#[test]
fn a_drip_does_not_stretch_a_deadline() {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let upstream = server.url.clone();
    let drip =
        Mock::start(move |request| Reply { manner: Manner::Drip, ..request.forward(&upstream) });
    let (heal, disk) = site.new_host("os", &[&drip.url, &server.url]);
    site.finishes((heal.flag("--deadline", "10m"), disk), 1);
    assert!(drip.count("GET", "/packs/") > 0);
}

#[test]
fn redirects_are_followed_and_a_login_stays_with_its_host() {
    let site = Site::published();
    let server = nginx(&site.world.repo, "");
    let upstream = server.url.clone();
    let elsewhere = Mock::start(move |request| request.forward(&upstream));
    let next = elsewhere.url.clone();
    let front = Mock::start(move |request| {
        if request.headers.get("authorization") != Some(&format!("Basic {}", basic_login())) {
            return Reply::new(401, format!("{request:?}"));
        }
        let path = request.target.split('?').next().unwrap();
        match path.strip_prefix("/moved") {
            Some(path) => Reply::new(302, "").with("location", format!("{next}{path}")),
            None => Reply::new(301, "").with("location", format!("/moved{path}")),
        }
    });
    let address = |user| format!("http://{user}:{SECRET}@{}/?token={SECRET}", front.host());
    site.heals("os", &[&address(USER)], 1);
    let seen = format!("{:?}", elsewhere.requests());
    assert!(seen.contains("range") && !seen.contains("authorization") && !seen.contains(SECRET));
    site.fails("os", &address("stranger"), "401");

    let circle = Mock::start(|_| Reply::new(307, "").with("location", format!("/?{SECRET}")));
    site.fails("os", &circle.url, "redirects in a row");
}

/// Loopback is never proxied, so the origins are named by 0.0.0.0, which leads there too.
#[test]
fn the_proxy_variables_are_obeyed() {
    let site = Site::published();
    let plain = nginx(&site.world.repo, "");
    let [own, key] = certificate(site.world.scratch.root(), "own");
    let secure =
        Server::start(site.world.serve_command().flag("--tls-cert", &own).flag("--tls-key", key));
    let upstream = plain.url.clone();
    let proxy = Mock::start(move |request| match request.headers.get("proxy-authorization") {
        login if login != Some(&format!("Basic {}", basic_login())) => Reply::new(407, ""),
        _ if request.method == "CONNECT" => Reply::new(200, ""),
        _ => request.forward(&upstream),
    });
    let address = format!("http://{USER}:{SECRET}@{}", proxy.host());
    let outside = |url: &str| url.replace("127.0.0.1", "0.0.0.0");
    for (origin, variable, exceptions, is_proxied) in [
        (outside(&plain.url), "http_proxy", "", true),
        (outside(&plain.url), "ALL_PROXY", "", true),
        (outside(&secure.url), "HTTPS_PROXY", "", true),
        (outside(&plain.url), "HTTPS_PROXY", "", false),
        (outside(&plain.url), "http_proxy", "0.0.0.0", false),
        (plain.url.clone(), "http_proxy", "", false),
    ] {
        let (before, (heal, disk)) = (proxy.requests().len(), site.new_host("os", &[&origin]));
        let heal = heal.env(variable, &address).env("no_proxy", exceptions).flag("--ca-cert", &own);
        site.finishes((heal, disk), 1);
        assert_eq!(proxy.requests().len() > before, is_proxied, "{origin} {variable} {exceptions}");
    }
    let (heal, _) = site.new_host("os", &[&outside(&plain.url)]);
    discreet(heal.env("http_proxy", address.replace(USER, "stranger")).run()).refuses(1, &["407"]);
}
