//! `check` and `publish` beside the tools that do the same, and how the commands scale.

use std::path::Path;
use std::time::Duration;

use rekindle_e2e::fleet::space_taken;
use rekindle_e2e::image;

use crate::large;
use crate::measure::{
    Samples, TIME_LIMIT, cool, in_turns, long_rounds, mib, remove, seconds, time, warm,
    work_and_peak,
};
use crate::table::{Goal, Table};

/// Ten times the data may take a tenth more than ten times as long, which a few runs cannot tell apart.
const TOLERANCE: f64 = 1.1;
/// A hypervisor takes freed memory back, and makes its next use dear. Without a wait, only the
/// larger disk would need more than was freed just now.
const SETTLING_TIME: Duration = Duration::from_secs(10);
const COMMANDS: [&str; 3] = ["publish", "heal", "check"];

pub fn run() -> Table {
    let (mut table, world, a) = (Table::default(), crate::world(), crate::guest_image("a"));
    let [ours, casync] = in_turns(3, |who| {
        remove(&[world.repo.clone(), world.path("store")][who]);
        warm(&a);
        seconds(match who {
            0 => world.publish_command(&a, "debian"),
            _ => world.command("casync").args(["make", "--store=store", "a.caibx"]).arg(&a),
        })
    });
    table.compare("`publish` of image A", &ours, ("casync make", &casync), time, Goal::Faster(2.0));

    let host = |command| world.host(command, "debian", &world.repo).flag("--disk", "disk");
    host("heal").limit(TIME_LIMIT).ok();
    image::assert_same(&a, &world.path("disk"));
    let root_hash = host("export").flag("--verity", "hashes").ok().stdout;
    let [ours, verity] = in_turns(9, |who| {
        warm(&world.path("disk"));
        seconds(match who {
            0 => host("check"),
            _ => world.command("veritysetup").args(["verify", "disk", "hashes", root_hash.trim()]),
        })
    });
    let peer = ("veritysetup verify", &verity);
    table.compare("`check` of image A", &ours, peer, time, Goal::Faster(4.0));
    table
}

pub fn scaling() -> Table {
    let folders = [&["tenth"][..], &["10", "boots"]].map(large::make_disk);
    let mut costs: [[[Samples; 2]; COMMANDS.len()]; 2] = Default::default();
    for size in (0..long_rounds()).flat_map(|_| 0..folders.len()) {
        for ([work, peak], (took, bytes)) in costs[size].iter_mut().zip(costs_of(&folders[size])) {
            work.0.push(took);
            peak.0.push(bytes as f64);
        }
    }
    let [small, large] = folders.map(|folder| space_taken(&folder.join("disk")) as f64);
    let (mut table, most) = (Table::default(), large / small * TOLERANCE);
    for (name, (small, large)) in COMMANDS.iter().zip(costs[0].iter().zip(&costs[1])) {
        let [slower, larger] = [0, 1].map(|cost| large[cost].median() / small[cost].median());
        let show = |[work, peak]: &[Samples; 2]| format!("{}, {}", work.show(time), peak.show(mib));
        table.row(
            &format!("`{name}` of 10 GiB: processor time, memory"),
            show(large),
            format!("{slower:.1}× and {larger:.1}× 1 GiB ({})", show(small)),
            &format!("≤ {most:.1}× each"),
            slower.max(larger) <= most,
        );
    }
    table
}

/// Each command starts with its input out of the page cache, where only the smaller is sure to fit.
fn costs_of(folder: &Path) -> [(f64, u64); COMMANDS.len()] {
    let (world, source) = (large::publisher(folder), folder.join("disk"));
    remove(&world.repo);
    let host = |command| world.host(command, "large", &world.repo).flag("--disk", "disk");
    let steps = [
        (source.clone(), large::publish_command(&world, folder)),
        (world.repo.clone(), host("heal")),
        (world.path("disk"), host("check")),
    ];
    let costs = steps.map(|(input, command)| {
        cool(&input);
        std::thread::sleep(SETTLING_TIME);
        work_and_peak(&world, command)
    });
    image::assert_same(&source, &world.path("disk"));
    costs
}
