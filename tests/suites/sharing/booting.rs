//! Real guests, through the recovery VM, on releases that are made of other releases' packs.

use rekindle_e2e::{KIB, Proxy, Release, World, guest, image};

use crate::fixture::Fixture;

pub fn guests_boot_though_their_bases_were_deleted_and_pruned(fixture: &Fixture) {
    let host = World {
        repo: fixture.0.join("repo"),
        public_key: fixture.0.join("key.pub"),
        ..World::new()
    };
    assert!(!host.repo.join("base/releases/2").exists());
    assert!(Release::open(&host.repo, "app", 1).manifest.added_bytes() < 64 * KIB);
    let server = host.serve();
    let proxy = Proxy::start(&server.url);
    let data = image::sha256(&fixture.0.join("root/srv/data"));
    let boots = |release, note, origin: &str| {
        let run = host.host("run", release, origin).args(["--memory", "128", "--heal", "off"]);
        let output = run.limit(guest::LIMIT).ok();
        assert!(output.stdout.contains(&format!("said {note} {data}")), "{output}");
        output.start_record()
    };
    assert_eq!(boots("app:1", "three", &proxy.url)["boot"]["kernel"], "recovered");
    host.host("heal", "app:1", &proxy.url).ok();

    // This guest borrows as it reads.
    proxy.take_traffic();
    boots("app:2", "four", &proxy.url);
    host.host("heal", "app:2", &proxy.url).ok();
    assert!(proxy.traffic().bytes() < 64 * KIB, "{:?}", proxy.traffic());

    let remove = host.rekindle("remove").arg("app:1").flag("--state-dir", &host.state);
    remove.flag("--trust", &host.public_key).ok();
    boots("app:2", "four", "no origin");
}
