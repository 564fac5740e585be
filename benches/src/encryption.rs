//! Encrypted releases beside plain ones of the same image.

use std::fs;
use std::path::Path;

use rekindle_e2e::updates::{Site, make_bootable_root};
use rekindle_e2e::{MIB, World, guest, image, suite};
use serde_json::json;

use crate::fixtures;
use crate::measure::{Samples, in_turns, megabytes, read_through, remove, seconds, time};
use crate::table::{Goal, Table};

/// Makes this program boot both releases in that folder, where KVM works, and print the times.
pub const BOOTS_VARIABLE: &str = "REKINDLE_ENCRYPTED_BOOTS";
const NAMES: [&str; 2] = ["plain", "encrypted"];

pub fn run() -> Table {
    let mut table = Table::default();
    let mut compare = |case, [plain, encrypted]: [Samples; 2], unit: fn(f64) -> String, most| {
        table.compare(case, &encrypted, ("plain", &plain), unit, Goal::AtMost(most));
    };
    let mut site =
        Site::new(fixtures::world(), |path| image::copy(&fixtures::guest_image("a"), path));
    site.host_flags = ["--decrypt-with", "identity"].map(str::to_owned).into();
    let world = &site.world;
    world.command("age-keygen").args(["-o", "identity"]).ok();
    let recipient = world.command("age-keygen").args(["-y", "identity"]).ok().stdout;
    let flags = [&[][..], &["--encrypt-to", recipient.trim()]];

    let mut stored = [0; 2];
    let times = in_turns(9, |kind| {
        remove(&world.repo.join(NAMES[kind]));
        let before = site.stored();
        let took = seconds(
            world.publish_command("source", NAMES[kind]).arg("--keep-free").args(flags[kind]),
        );
        stored[kind] = site.stored() - before;
        took
    });
    compare("Publishing image A", times, time, 1.1);
    compare("Its bytes in the repository", stored.map(Samples::exact), megabytes, 1.05);

    let mut sent = [0; 2];
    let times = in_turns(9, |kind| {
        site.new_host();
        site.proxy.take_traffic();
        let took = read_through(&mut site.attach(NAMES[kind]).0, &site.bytes);
        sent[kind] = site.proxy.traffic().bytes();
        took
    });
    compare("Cold sequential read", times, time, 1.1);
    compare("Its bytes on the link", sent.map(Samples::exact), megabytes, 1.05);

    make_bootable_root(&world.path("root"), "cat /srv/data >/dev/null && echo done reading");
    image::mixed(&world.path("root/srv/data"), 16 * MIB, 1);
    for (name, flags) in NAMES.into_iter().zip(flags) {
        world.publish_command("root", name).args(flags).ok();
    }
    let said = suite::run_again_with_kvm(&[], BOOTS_VARIABLE, world.scratch.root());
    let said = said.unwrap_or_else(|said| panic!("{said}"));
    let times = said.lines().find_map(|line| serde_json::from_str::<[Vec<f64>; 2]>(line).ok());
    let case = match said.contains("under emulation") {
        true => "Cold boot of a guest that reads 16 MiB, under emulation",
        false => "Cold boot of a guest that reads 16 MiB",
    };
    compare(case, times.unwrap_or_else(|| panic!("no times in {said}")).map(Samples), time, 1.1);
    table
}

pub fn cold_boots(publisher: &Path) {
    let host = World::new();
    fs::copy(publisher.join("key.pub"), &host.public_key).unwrap();
    let host = World { repo: publisher.join("repo"), ..host };
    let server = host.serve();
    let times = in_turns::<2>(5, |kind| {
        remove(&host.state);
        let run =
            host.host("run", NAMES[kind], &server.url).args(["--heal", "off", "--memory", "128"]);
        let run = run.flag("--decrypt-with", publisher.join("identity")).limit(guest::LIMIT);
        let began = std::time::Instant::now();
        let output = run.ok();
        assert!(output.stdout.contains("done reading"), "{output}");
        began.elapsed().as_secs_f64()
    });
    println!("{}", json!(times.map(|times| times.0)));
}
