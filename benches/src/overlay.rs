//! A checked overlay beside an unchecked one, and what publishing an overlay costs.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rekindle_e2e::blk::{Client, Load};
use rekindle_e2e::{MIB, Process, World, binary, image};
use rekindle_format::overlay::layout::{self, Layout};
use rekindle_format::overlay::{Binding, Header};
use rustix::process::Signal;

use crate::fixtures;
use crate::measure::{Samples, in_turns, mib, remove};
use crate::table::{Goal, Table};

const BLOCK: u64 = 4096;
const SIZE: u64 = 256 * MIB;
const ROUNDS: usize = 15;
const RUN: Duration = Duration::from_millis(300);
/// Names the `rekindle` that serves the unchecked overlay. By default it is this one.
const EARLIER_VARIABLE: &str = "REKINDLE_EARLIER";

const CASES: [(&str, Option<Goal>); 4] = [
    ("4 KiB writes, depth 32", Some(Goal::AtLeast(0.9))),
    ("4 KiB reads, depth 32", Some(Goal::AtLeast(0.9))),
    ("4 KiB writes over flushed blocks, depth 32", None),
    ("4 KiB writes over flushed blocks, each with a flush", None),
];

pub fn run() -> Table {
    let mut table = Table::default();
    let world = fixtures::world();
    image::noise(&world.path("source"), SIZE, 1);
    let release = world.publish(world.path("source"), "base");
    world.host("heal", "base", &world.repo).ok();
    let binding = Binding {
        root_hash: release.disk().root_hash,
        image_size: SIZE,
        name: release.manifest.name.clone(),
        version: 1,
        release: None,
    };
    let earlier = std::env::var_os(EARLIER_VARIABLE).map_or_else(|| binary("rekindle"), Into::into);
    let programs = [binary("rekindle"), earlier];
    let mut rng = Rng::with_seed(1);
    let mut rates = CASES.map(|_| [Samples::default(), Samples::default()]);
    in_turns::<2>(ROUNDS, |who| {
        remove(&world.path("overlay"));
        if who == 1 {
            make_unchecked(&world, &binding);
        }
        let (mut guest, _server) = attach(&world, &programs[who]);
        let found = measure(&mut guest, &mut rng);
        rates.iter_mut().zip(found).for_each(|(rates, rate)| rates[who].0.push(rate));
        0.0
    });
    let iops = |rate: f64| format!("{rate:.0} IOPS");
    for ((case, goal), [ours, peer]) in CASES.into_iter().zip(&rates) {
        let case = format!("Checked overlay: {case}");
        match goal {
            Some(goal) => table.compare(&case, ours, ("unchecked", peer), iops, goal),
            None => {
                let ratio = ours.median() / peer.median();
                let beside = format!("{ratio:.2}× unchecked ({})", peer.show(iops));
                table.report(&case, ours.show(iops), beside);
            }
        }
    }

    // Apart from one another, so that each has its own leaf to pay for.
    remove(&world.path("overlay"));
    let (mut guest, mut server) = attach(&world, &programs[0]);
    for offset in (0..SIZE).step_by(SIZE as usize / 64) {
        guest.write(offset, &Vec::from_iter((0..MIB / 64).map(|_| rng.u8(..)))).unwrap();
    }
    server.signal(Signal::TERM);
    server.wait().exits(0);
    let publish = world.publish_command("overlay", "written").args(["--plaintext", "--json"]);
    let added = publish.ok().json()["added_bytes"].as_u64().unwrap();
    let case = "Publishing an overlay with 1 MiB written, in 64 places";
    let shown = format!("{:.2} MiB", added as f64 / MIB as f64);
    let beside = format!("the image has {}", mib(SIZE as f64));
    table.row(case, shown, beside, "≤ 1.5 MiB", 2 * added <= 3 * MIB);
    table
}

fn attach(world: &World, program: &Path) -> (Client, Process) {
    let blk = world.command(program).args(["blk", "base", "--heal", "off", "--socket", "socket"]);
    let blk = blk.flag("--origin", &world.repo).flag("--trust", &world.public_key);
    let mut blk = blk.flag("--state-dir", &world.state).flag("--overlay", "overlay").spawn();
    blk.wait_for_line("listening on ");
    (Client::connect(&world.path("socket"), false), blk)
}

fn make_unchecked(world: &World, binding: &Binding) {
    let header =
        Header { layout: Layout::Unchecked, binding: binding.clone(), size: SIZE, id: [1; 16] };
    let file = File::create(world.path("overlay")).unwrap();
    file.set_len(header.file_size()).unwrap();
    file.write_all_at(&header.encode(), 0).unwrap();
    for at in (0..header.layout.directory_sectors()).map(layout::directory_offset) {
        file.write_all_at(&layout::seal(&[0; layout::PAYLOAD], &header.id, at), at).unwrap();
    }
}

/// One rate for each of [`CASES`].
fn measure(guest: &mut Client, rng: &mut Rng) -> [f64; 4] {
    let mut anywhere = || rng.u64(..SIZE / BLOCK) * BLOCK;
    let mut rate = |guest: &mut Client, writes| {
        let load = Load { len: BLOCK as usize, depth: 32, writes };
        let (rate, last) = guest.keep_busy(load, RUN, &mut anywhere);
        for (offset, data) in last {
            assert!(data == [0xee; BLOCK as usize] && guest.read(offset, data.len()) == Ok(data));
        }
        rate
    };
    let writes = rate(guest, true);
    let filling = vec![0xee; MIB as usize];
    (0..SIZE).step_by(filling.len()).for_each(|at| guest.write(at, &filling).unwrap());
    guest.flush().unwrap();
    let reads = rate(guest, false);
    let overwrites = rate(guest, true);
    guest.flush().unwrap();

    // As a database's log, which comes round to the same blocks.
    let began = Instant::now();
    let commits = (0..).take_while(|_| began.elapsed() < RUN).map(|count| {
        guest.write(count % 64 * BLOCK, &filling[..BLOCK as usize]).unwrap();
        guest.flush().unwrap();
    });
    [writes, reads, overwrites, commits.count() as f64 / began.elapsed().as_secs_f64()]
}
