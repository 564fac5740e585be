//! Writers that meet each other, are killed, or lose their replies.

use std::collections::HashSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rekindle_e2e::{Process, wait_until};
use serde_json::json;

use super::mock::{Manner, Mock, Reply, Request};
use super::servers::{registry_with_password, seaweed};
use super::site::Site;

const LIMIT: Duration = Duration::from_secs(100);

/// A proxy that holds back the writing of release 2, the first time, until it is opened.
struct Gate {
    proxy: Mock,
    /// `Some(true)` lets the request through, and `Some(false)` drops it.
    verdict: Arc<Mutex<Option<bool>>>,
}

impl Gate {
    fn new(
        upstream: &str,
        change: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let (upstream, verdict) = (upstream.to_owned(), Arc::new(Mutex::new(None)));
        let (shared, caught) = (verdict.clone(), AtomicBool::new(false));
        let proxy = Mock::start(move |request| {
            let is_release = request.is("PUT", "releases/2") || request.is("PUT", "releases-2");
            if is_release && !caught.swap(true, SeqCst) {
                wait_until("the gate", LIMIT, || shared.lock().unwrap().is_some());
                if *shared.lock().unwrap() == Some(false) {
                    return Reply::new(503, "");
                }
            }
            change(request).unwrap_or_else(|| request.forward(&upstream))
        });
        Self { proxy, verdict }
    }

    /// Publishes version 1, and starts a second publish that has stored its packs and no more.
    fn catch(&self, site: &Site) -> Process {
        site.publish(1).ok();
        let before = self.proxy.count("PUT", "releases");
        let publish = site.publish(2).spawn();
        wait_until("the release", LIMIT, || self.proxy.count("PUT", "releases") > before);
        publish
    }

    fn open(&self, lets_through: bool) {
        *self.verdict.lock().unwrap() = Some(lets_through);
    }
}

#[test]
fn publishers_at_once_each_get_a_version_of_a_bucket() {
    let server = seaweed();
    let site = Site::bucket(&server.url);
    let publishers = [1, 2, 3, 4].map(|seed| site.publish(seed)).map(|publish| publish.spawn());
    for (seed, mut publisher) in (1..).zip(publishers) {
        let version = &publisher.wait().exits(0).json()["version"];
        site.heals(&format!("os:{version}"), &[&site.repo], seed);
    }
    assert_eq!(site.report("list")["images"][0]["channels"], json!({ "latest": 4 }));
}

#[test]
fn even_without_the_lock_a_bucket_gives_a_version_to_one_publisher() {
    let server = seaweed();
    let no_lock = |request: &Request| match request.method.as_str() {
        _ if !request.target.ends_with(".lock") => None,
        "GET" => Some(Reply::new(404, "")),
        _ => Some(Reply::new(200, "")),
    };
    let gate = Gate::new(&server.url, no_lock);
    let site = Site::bucket(&gate.proxy.url);
    let mut slow = gate.catch(&site);
    assert_eq!(site.publish(3).ok().json()["version"], 2);
    gate.open(true);
    let refusal = slow.wait().exits(1);
    assert!(refusal.stderr.contains("os:2 already exists"), "{refusal}");
    site.heals("os", &[&site.repo], 3);
}

#[test]
fn half_a_publish_is_not_seen_by_hosts_and_is_safe_from_a_prune() {
    let (bucket, registry) = (seaweed(), registry_with_password(None));
    let gates = [&bucket.url, &registry.url].map(|url| Gate::new(url, |_| None));
    let sites = [Site::bucket(&gates[0].proxy.url), Site::registry(gates[1].proxy.host())];
    for (site, gate) in sites.iter().zip(&gates) {
        let mut publish = gate.catch(site);
        let mut prune = site.rekindle("prune --keep-retired 0").spawn();
        site.heals("os", &[&site.repo], 1);
        wait_until("the prune to wait", LIMIT, || prune.stderr().contains("waiting for another"));
        gate.open(true);
        publish.wait().exits(0);
        prune.wait().exits(0);
        assert_eq!(site.versions(), [2]);
        site.heals("os", &[&site.repo], 2);
    }
}

#[test]
fn a_killed_publisher_s_lock_expires_and_its_packs_are_pruned() {
    let server = seaweed();
    let gate = Gate::new(&server.url, |_| None);
    let site = Site::bucket(&gate.proxy.url);
    gate.catch(&site).kill();
    gate.open(false);
    let report = &site.report("prune")["images"][0];
    assert_eq!((&report["removed"], &report["removed_packs"]), (&json!([]), &json!(1)));
    assert_eq!(site.publish(2).ok().json()["version"], 2);
    site.heals("os", &[&site.repo], 2);
}

#[test]
fn a_killed_publisher_leaves_no_temporary_file() {
    let server = seaweed();
    let site = Site::bucket(&server.url);
    let temporary = site.world.path("temporary");
    fs::create_dir(&temporary).unwrap();
    fs::create_dir(site.world.path("root")).unwrap();
    let publish = site.rekindle("publish root --name os --key key.pub").env("TMPDIR", &temporary);
    let killed = publish.flag("--sign-command", "kill -KILL $PPID").run();
    assert_eq!(killed.status.code(), None, "{killed}");
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn a_prune_removes_an_image_that_never_got_a_release() {
    let bucket = seaweed();
    let registry = registry_with_password(None);
    for site in [Site::bucket(&bucket.url), Site::registry(&registry.host)] {
        let publish = site.rekindle("publish --name os --key key.pub --sign-command false");
        publish.arg(site.source(1)).run().exits(1);
        assert_eq!(site.report("prune")["images"][0]["name"], "os");
        assert_eq!(site.report("prune")["images"], json!([]));
    }
}

#[test]
fn a_late_write_to_a_registry_replaces_no_other_release() {
    let server = registry_with_password(None);
    // The second writer finds the lock free, as if it had looked early and its own write came late.
    let hidden = Arc::new(AtomicBool::new(false));
    let shared = hidden.clone();
    let gate = Gate::new(&server.url, move |request| {
        if request.is("PUT", "manifests/lock") {
            shared.store(false, SeqCst);
        }
        (request.is("GET", "manifests/lock") && shared.load(SeqCst)).then(|| Reply::new(404, ""))
    });
    let site = Site::registry(gate.proxy.host());
    let mut slow = gate.catch(&site);
    hidden.store(true, SeqCst);
    assert_eq!(site.publish(3).ok().json()["version"], 3);
    gate.open(true);
    let refusal = slow.wait().exits(1);
    assert!(refusal.stderr.contains("another writer got in the way"), "{refusal}");
    site.heals("os", &[&site.repo], 3);
    site.heals("os:3", &[&site.repo], 3);
}

#[test]
fn publishers_at_once_on_a_registry_each_keep_their_version_or_fail() {
    let server = registry_with_password(None);
    let site = Site::registry(&server.host);
    let publishers = [1, 2, 3].map(|seed| site.publish(seed)).map(|publish| publish.spawn());
    let outputs = publishers.map(|mut publisher| publisher.wait());
    assert!(outputs.iter().any(|output| output.status.success()));
    for (seed, output) in (1..).zip(outputs) {
        match output.status.success() {
            true => {
                _ = site.heals(&format!("os:{}", output.json()["version"]), &[&site.repo], seed)
            }
            false => assert!(output.stderr.contains("another writer"), "{output}"),
        }
    }
}

#[test]
fn a_publish_outlasts_writes_whose_replies_are_lost() {
    let (bucket, registry) = (seaweed(), registry_with_password(None));
    let proxies = [&bucket.url, &registry.url].map(|upstream| {
        let (upstream, seen) = (upstream.clone(), Mutex::new(HashSet::new()));
        Mock::start(move |request| {
            let reply = request.forward(&upstream);
            // An upload's path is new each time, and its digest is not.
            let file = request.target.rsplit("digest=").next().unwrap().to_owned();
            match request.method == "PUT" && reply.status < 300 && seen.lock().unwrap().insert(file)
            {
                true if request.target.contains("releases") => Reply::new(503, ""),
                true => Reply { manner: Manner::Lost, ..reply },
                false => reply,
            }
        })
    });
    for site in [Site::bucket(&proxies[0].url), Site::registry(proxies[1].host())] {
        let report = site.publish(1).ok().json();
        assert_eq!((&report["version"], &report["changed"]), (&json!(1), &json!(true)));
        site.heals("os", &[&site.repo], 1);
    }
}

/// A registry that forgets what it holds lets a writer replace a release. The proxy plays one.
#[test]
fn a_host_refuses_a_second_manifest_for_a_version() {
    let server = registry_with_password(None);
    let (upstream, blind) = (server.url.clone(), Arc::new(AtomicBool::new(false)));
    let shared = blind.clone();
    let proxy = Mock::start(move |request| {
        let hides = request.is("GET", "releases-1")
            || request.is("GET", "/tags/list")
            || request.is("HEAD", "/blobs/");
        if shared.load(SeqCst) && hides { Reply::new(404, "") } else { request.forward(&upstream) }
    });
    let site = Site::registry(proxy.host());
    let heal = |image| site.world.host("heal", image, &site.repo).flag("--disk", "disk");
    site.publish(1).flag("--channel", "first").ok();
    heal("os:first").ok();
    blind.store(true, SeqCst);
    assert_eq!(site.publish(2).ok().json()["version"], 1);
    blind.store(false, SeqCst);

    site.heals("os", &[&site.repo], 2);
    heal("os").run().refuses(4, &["another manifest for version 1"]);
    site.finishes((heal("os:1"), site.world.path("disk")), 1);
}
