//! A VM goes on elsewhere, and several times over.

use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

use rekindle_e2e::{MIB, Proxy, Server, guest, wait_until};

use crate::fixture::{Fixture, Site, number};

fn page(host: &Site, vm: &str) -> String {
    let address = host.info(vm)["ports"][0]["host"].clone();
    host.shell(&format!("curl -sS --retry 9 --retry-all-errors http://{address}/"))
}

pub fn a_database_moves_to_an_empty_host_and_is_forked(fixture: &Fixture) {
    let site = fixture.site();
    site.start_database("db", "-p 80");
    site.ask("db", "insert into notes values ('first');");
    let first = site.checkpoint("db", "--plaintext");
    assert_eq!(first["base"]["name"], "db", "{first}");
    assert_eq!(first["warnings"], serde_json::json!([]));

    // The same bytes are in the page cache and on the disk.
    site.inside("db", "head -c 8m /dev/urandom >/data/synced; sync");
    site.ask("db", "insert into notes values ('second');");
    let script = "date -s 2001-01-01 >/dev/null; echo pending >/data/unsynced; md5sum /data/synced";
    let sum = site.inside("db", script);
    let rows: u64 = site.ask("db", "select count(*) from moves;").parse().unwrap();
    let second = site.checkpoint("db", "--plaintext --stop");
    assert!((8 * MIB..12 * MIB).contains(&number(&second, "added_bytes")), "{second}");
    assert_eq!(site.info("db")["state"], "stopped");

    let server = Server::start(site.rekindle("serve --repo repo --listen 127.0.0.1:0"));
    let proxy = Proxy::start(&server.url);
    let host = fixture.empty_host(&site, &proxy.url, "");
    host.rekindle("run saved -d --name moved -p 80 --heal off").ok();
    let fetched = proxy.traffic().down;
    // Some 2,000 pages are needed by now, and each would be a request of its own.
    assert!(proxy.traffic().requests < 400, "{:?}", proxy.traffic());
    assert!(fetched < number(&second, "packed_bytes") / 2, "{fetched} bytes for {second}");
    let before = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let time: u64 = host.inside("moved", "date +%s").trim().parse().unwrap();
    assert!((before - 2..UNIX_EPOCH.elapsed().unwrap().as_secs() + 2).contains(&time), "{time}");
    assert_eq!(host.notes_of_sound_database("moved"), "first,second");
    assert_eq!(
        host.inside("moved", "cat /data/unsynced; md5sum /data/synced"),
        format!("pending\n{sum}")
    );
    assert_eq!(host.ask("moved", &format!("select count(*) > {rows} from moves;")), "1");
    assert_eq!(page(&host, "moved"), "served\n");
    host.inside("moved", "echo \"select 'logged';\" >/tmp/sql");
    host.await_log("moved", "logged");

    let third = host.checkpoint("moved", "--plaintext");
    assert!(third["base"]["version"] == 2 && number(&third, "added_bytes") < 4 * MIB, "{third}");

    host.inside("moved", "echo inherited >/data/late");
    let copies = host.rekindle("fork moved --count 2").ok().stdout;
    let vms = Vec::from_iter(copies.lines().chain(["moved"]));
    assert_eq!(vms.len(), 3);
    let mut distinct = BTreeSet::new();
    for vm in &vms {
        host.ask(vm, &format!("insert into notes values ('{vm}');"));
        let script =
            "hostname | tee -a /data/late >/tmp/index.html; head -c 16 /dev/urandom | md5sum";
        assert!(distinct.insert(host.inside(vm, script)));
        assert!(distinct.insert(host.info(vm)["ports"][0]["host"].to_string()));
    }
    for vm in vms.iter().rev() {
        assert_eq!(host.notes_of_sound_database(vm), format!("first,second,{vm}"));
        assert_eq!(host.inside(vm, "cat /data/late"), format!("inherited\n{vm}\n"));
        assert_eq!(page(&host, vm), format!("{vm}\n"));
        // The copies owe nothing to their parent.
        if *vm == "moved" {
            host.rekindle("stop -t 0 moved").ok();
        }
    }

    host.checkpoint(vms[0], "--plaintext --stop");
    host.rekindle("run saved -d --name again --overlay kept").ok();
    assert_eq!(host.notes_of_sound_database("again"), format!("first,second,{}", vms[0]));
    host.rekindle("stop -t 0 again").ok();
    let booted = host.rekindle("run saved --overlay kept -- cat /data/late").ok();
    assert_eq!(booted.stdout, format!("inherited\n{}\n", vms[0]));
}

pub fn the_last_of_fifty_resumes_alone(fixture: &Fixture) {
    let site = fixture.site();
    site.start_database("db", "");
    let notes = Vec::from_iter((1..=50).map(|number| number.to_string()));
    for note in &notes {
        site.inside("db", &format!("ask 'insert into notes values ({note});'; sync"));
        site.checkpoint("db", "--plaintext");
    }
    site.rekindle("stop -t 0 db").ok();
    site.rekindle("delete db --repo repo").ok();
    site.rekindle("prune --repo repo --keep-retired 0s").ok();
    assert_eq!(
        site.shell("find repo/db repo/saved -path '*/releases/*'"),
        "repo/saved/releases/50\n"
    );

    let host = fixture.empty_host(&site, &site.repo(), "");
    host.rekindle("run saved -d --name last").ok();
    assert_eq!(host.notes_of_sound_database("last"), notes.join(","));
    host.rekindle("heal saved").ok();
}

pub fn a_guest_with_its_own_init_is_copied_too(fixture: &Fixture) {
    let site = fixture.site();
    site.rekindle("run box -d --name init --memory 96 --read-only").ok();
    site.await_log("init", "init is up");
    site.rekindle("fork init --name copy").ok();
    site.checkpoint("init", "--plaintext --stop");
    let host = fixture.empty_host(&site, &site.repo(), "");
    host.rekindle("run saved -d --name resumed").ok();
    for (host, vm) in [(&site, "copy"), (&host, "resumed")] {
        let mut stop = host.rekindle("stop -t 60").arg(vm).spawn();
        let log = || host.rekindle("logs").arg(vm).ok().stdout;
        wait_until("its init's answer", guest::LIMIT / 6, || log().contains("init shuts down"));
        stop.kill();
    }
}
