//! `check` and `publish` beside the tools that do the same, and how the commands scale.

use std::path::PathBuf;

use rekindle_e2e::{World, image};

use crate::fixtures;
use crate::large;
use crate::measure::{
    Samples, TIME_LIMIT, cool, in_turns, long_rounds, mib, remove, seconds, time, warm,
    work_and_peak,
};
use crate::table::{Goal, Table};

/// Ten times the data may take a tenth more than ten times as long, which a few runs cannot tell apart.
const TOLERANCE: f64 = 1.1;
const PARTS: usize = 10;
const COMMANDS: [&str; 4] = ["`publish`", "`heal`", "`check`", "A second `check`"];

pub fn run() -> Table {
    let mut table = Table::default();
    let world = fixtures::world();
    let a = fixtures::guest_image("a");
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

/// The large disk beside its own parts: the same data, through as much of the page cache. It has its
/// turn amid theirs, since a shared machine's pace drifts by half within minutes.
pub fn scaling() -> Table {
    let mut folders =
        Vec::from_iter((0..PARTS).map(|part| large::make_disk(&[&format!("tenth-{part}")])));
    folders.insert(PARTS / 2, large::make_disk(&["10", "boots"]));
    let mut costs: [[[Samples; 2]; 2]; COMMANDS.len()] = Default::default();
    for _ in 0..long_rounds() {
        for ([small, large], mut parts) in costs.iter_mut().zip(costs_of(&folders)) {
            let whole = parts.remove(PARTS / 2);
            for cost in 0..whole.len() {
                large[cost].0.push(whole[cost]);
                small[cost].0.push(parts.iter().map(|part| part[cost]).sum::<f64>() / PARTS as f64);
            }
        }
    }
    let mut table = Table::default();
    let most = PARTS as f64 * TOLERANCE;
    for (name, [small, large]) in COMMANDS.iter().zip(&costs) {
        let [slower, larger] = [0, 1].map(|cost| large[cost].median() / small[cost].median());
        let show = |[work, peak]: &[Samples; 2]| format!("{}, {}", work.show(time), peak.show(mib));
        table.row(
            &format!("{name} of 10 GiB: processor time, memory"),
            show(large),
            format!("{slower:.1}× and {larger:.1}× 1 GiB ({})", show(small)),
            &format!("≤ {most:.1}× each"),
            slower.max(larger) <= most,
        );
    }
    table
}

/// The work and peak of each command on each disk. Only the last finds its input in the page cache.
fn costs_of(folders: &[PathBuf]) -> [Vec<[f64; 2]>; COMMANDS.len()] {
    let worlds = Vec::from_iter(folders.iter().map(|folder| (large::publisher(folder), folder)));
    let [mut publish, mut heal, mut check, mut again] = [const { Vec::new() }; _];
    let host = |world: &World, name| world.host(name, "large", &world.repo).flag("--disk", "disk");
    let cost = |world, command| {
        let (work, peak) = work_and_peak(world, command);
        [work, peak as f64]
    };
    for (world, folder) in &worlds {
        remove(&world.repo);
        cool(&folder.join("disk"));
        publish.push(cost(world, large::publish_command(world, folder)));
    }
    for (world, _) in &worlds {
        cool(&world.repo);
        heal.push(cost(world, host(world, "heal")));
    }
    for (world, _) in &worlds {
        cool(&world.path("disk"));
        check.push(cost(world, host(world, "check")));
        again.push(cost(world, host(world, "check")));
    }
    for (world, folder) in &worlds {
        image::assert_same(&folder.join("disk"), &world.path("disk"));
    }
    [publish, heal, check, again]
}
