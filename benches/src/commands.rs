//! `check` and `publish` beside the tools that do the same, and how the commands scale.

use rekindle_e2e::image;

use crate::large;
use crate::measure::{TIME_LIMIT, in_turns, mib, remove, seconds, time, warm, work_and_peak};
use crate::table::{Goal, Table};

/// Ten times the data may take a tenth more than ten times as long, which one run cannot tell apart.
const TOLERANCE: f64 = 1.1;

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
    let [(small_data, small), (large_data, large)] = [&["1"][..], &["10", "boots"]].map(|size| {
        let folder = large::make_disk(size);
        let (world, source) = (large::publisher(&folder), folder.join("disk"));
        remove(&world.repo);
        let host = |command| world.host(command, "large", &world.repo).flag("--disk", "disk");
        let commands = [large::publish_command(&world, &folder), host("heal"), host("check")];
        let costs = commands.map(|command| work_and_peak(&world, command));
        image::assert_same(&source, &world.path("disk"));
        (rekindle_e2e::fleet::space_taken(&source) as f64, costs)
    });
    let (mut table, most) = (Table::default(), large_data / small_data * TOLERANCE);
    for (name, (small, large)) in ["publish", "heal", "check"].iter().zip(small.iter().zip(large)) {
        let (slower, larger) = (large.0 / small.0, large.1 as f64 / small.1 as f64);
        table.row(
            &format!("`{name}` of 10 GiB: processor time, memory"),
            format!("{}, {}", time(large.0), mib(large.1 as f64)),
            format!(
                "{slower:.1}× and {larger:.1}× 1 GiB ({}, {})",
                time(small.0),
                mib(small.1 as f64)
            ),
            &format!("≤ {most:.1}× each"),
            slower.max(larger) <= most,
        );
    }
    table
}
