//! One guest goes through everything, since a boot of Debian's kernel is what costs.

use rekindle_e2e::World;
use rekindle_e2e::attested::write_policy;
use rekindle_e2e::lab::{self, Guest};
use rekindle_e2e::tpm::Tpm;
use rekindle_format::{Manifest, Signed};
use serde_json::json;

use crate::Fixture;

/// With what the probe says while each is applied.
const KINDS: [(&str, &str); 3] = [("function", "100"), ("inlined", "010"), ("data", "001")];

pub fn each_kind_comes_and_goes_under_load(Fixture(lab): &Fixture) {
    let host = lab.world();
    let (_daemon, _) = host.daemon(&host.repo);
    let mut guest = Guest::launch(&host, "first");
    guest.put("/rekindle/patching", json!({}));
    guest.boot(Guest::source(lab, "debian", ""), 2, false);
    assert!(guest.vm.api.get("/rekindle/start")["boot"]["kaslr_us"].is_u64());
    guest.request("apply", "function").refuses("has not loaded the module");
    guest.run("insmod /rekindle.ko");
    assert!(!guest.attempt("rmmod rekindle").1, "the module must stay");

    guest.put_vcpus_last();
    guest.start_probes("kernel");
    for (name, digits) in KINDS.into_iter().cycle().take(lab::setting("REKINDLE_ROUNDS", 9)) {
        guest.await_probes("000");
        guest.patch("apply", name);
        guest.await_probes(digits);
        guest.patch("revert", name);
        eprintln!("{name} came and went");
    }
    guest.await_probes("000");
    guest.run("killall probe");
    guest.run("[ $(dmesg | grep -c 'a patch sees 65534') = 1 ]");

    bad_patches_are_refused(&mut guest);
    let mut clone = survive_a_snapshot(guest, &host);
    an_undone_patch_shows(&mut clone, &host);
}

/// This guest boots no release, so it does not conform; but its evidence can still be read.
pub fn a_tpm_measures_each_patch_that_the_policy_allows(Fixture(lab): &Fixture) {
    let (host, tpm, stranger) = (lab.world(), Tpm::start(), World::new());
    let (_daemon, _) = host.daemon(&host.repo);
    for (name, signer) in [("allowed", &host), ("refused", &stranger)] {
        let (policy, socket) =
            (write_policy(signer, "policy", ""), host.path(&format!("{name}.tpm")));
        let attester =
            host.rekindle("attester").flag("--socket", &socket).flag("--policy", &policy);
        let mut attester =
            attester.flag("--listen", "127.0.0.1:0").flag("--host-tpm", &tpm.device).spawn();
        let address = attester.wait_for_line("verifiers connect to ");
        let mut guest = Guest::launch(&host, name);
        guest.put("/rekindle/attestation", json!({"socket": socket}));
        if name == "refused" {
            guest.put("/rekindle/patching", json!({"at_boot": [{"name": "function"}]}));
            guest.put("/boot-source", Guest::source(lab, "debian", ""));
            return guest
                .vm
                .api
                .start_instance()
                .response()
                .refuses("the policy does not allow a patch");
        }
        guest.put("/rekindle/patching", json!({}));
        guest.boot(Guest::source(lab, "debian", ""), 1, false);
        guest.run("insmod /rekindle.ko");
        guest.patch("apply", "function");
        guest.patch("revert", "function");
        host.rekindle("attest")
            .arg(address)
            .flag("--policy", policy)
            .args(["--save", "saved"])
            .run()
            .exits(4);
        let log = host.command("tpm2_eventlog").arg("saved/event-log").ok().stdout;
        let file = std::fs::read(host.repo.join("function/releases/1")).unwrap();
        let id = Signed::<Manifest>::parse(&file).unwrap().id();
        let events = [&format!("patch {id}"), "applied function:1", "revert function:1"];
        assert!(events.iter().all(|event| log.contains(event)), "{log}");
    }
}

fn bad_patches_are_refused(guest: &mut Guest) {
    guest.patch("apply", "function");
    let before = guest.vm.api.get("/rekindle/patches");
    for (name, reason) in [
        ("stranger", "trusted"),
        ("other-build", "another build"),
        ("function", "applied already"),
        ("rival", "conflicts with function:1"),
        ("huge", "too large"),
        ("torn", "malformed"),
        ("stray", "outside the guest"),
        ("disk", "patch"),
        ("nginx-fix", "runs no rekindle-patcher"),
    ] {
        guest.request("apply", name).refuses(reason);
    }
    guest.request("revert", "function:2").refuses("no such version");
    assert_eq!(guest.vm.api.get("/rekindle/patches"), before);
    assert_eq!(guest.run("probe kernel"), "100");
}

fn survive_a_snapshot(guest: Guest, host: &World) -> Guest {
    guest.patch("apply", "data");
    let mut clone = guest.clone_by_snapshot(host, "second");
    assert_eq!(clone.patches(), ["function:1 applied", "data:1 applied"]);
    assert_eq!(clone.run("probe kernel"), "101");
    // A paused VM takes patches too, and stays paused.
    clone.vm.set_state("Paused").done();
    clone.patch("revert", "data");
    clone.patch("apply", "inlined");
    assert_eq!(clone.vm.api.get("/")["state"], "Paused");
    clone.vm.set_state("Resumed").done();
    assert_eq!(clone.run("probe kernel"), "110");
    clone
}

fn an_undone_patch_shows(guest: &mut Guest, host: &World) {
    guest.run("insmod /undo.ko function=0x$(grep -m1 ' set_one_prio$' /proc/kallsyms | cut -c-16)");
    assert_eq!(guest.run("probe kernel"), "100");
    let socket = guest.socket().to_owned();
    let patch =
        |words: &[&str]| host.rekindle("patch").args(words).flag("--api-sock", &socket).run();
    let list = patch(&["list"]).exits(0).stdout;
    assert!(
        list.contains("inlined:1  kernel  undone (the guest has changed set_one_prio)"),
        "{list}"
    );
    patch(&["apply", "inlined"]).refuses(1, &["applied already"]);
    assert!(patch(&["revert", "inlined"]).exits(0).stdout.starts_with("reverted inlined:1"));
    assert!(patch(&["apply", "inlined", "--json"]).exits(0).json()["pause_us"].is_u64());
    assert_eq!(guest.run("probe kernel"), "110");
}
