//! What other tools would transfer. Only their payload counts, with no protocol around it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::time::Duration;

use rekindle_e2e::{Cmd, World, image};

fn tool(world: &World, name: &str) -> Cmd {
    world.command(name).limit(Duration::from_secs(1800))
}

pub fn gzip(world: &World, file: &Path) -> u64 {
    let count = tool(world, "bash").args(["-c", r#"set -o pipefail; gzip -c <"$0" | wc -c"#]);
    count.arg(file).ok().stdout.trim().parse().unwrap()
}

/// Both under gzip. The host sends the signature, and gets the delta.
pub struct Rdiff {
    pub signature: u64,
    pub delta: u64,
}

pub fn rdiff(world: &World, damaged: &Path, sound: &Path) -> Rdiff {
    let rdiff = |action| tool(world, "rdiff").args(["--force", action]);
    // Its default block, of about 23 KB here, would make the delta five times as large.
    rdiff("signature").arg("--block-size=4096").arg(damaged).arg("signature").ok();
    rdiff("delta").arg("signature").arg(sound).arg("delta").ok();
    rdiff("patch").arg(damaged).args(["delta", "patched"]).ok();
    image::assert_same(sound, &world.path("patched"));
    let [signature, delta] = ["signature", "delta"].map(|name| gzip(world, &world.path(name)));
    Rdiff { signature, delta }
}

/// The index of `new`, and those of its compressed chunks that `old`, as a seed, lacks.
pub fn casync(world: &World, old: &Path, new: &Path) -> u64 {
    let [old, new] = [("old", old), ("new", new)].map(|(name, image)| {
        let make = tool(world, "casync").args(["make", &format!("--store={name}.castr")]);
        make.arg(format!("{name}.caibx")).arg(image).ok();
        chunks(&world.path(&format!("{name}.castr")))
    });
    let lacking = new.iter().filter(|(name, _)| !old.contains_key(*name)).map(|(_, size)| size);
    world.path("new.caibx").metadata().unwrap().len() + lacking.sum::<u64>()
}

/// Sizes, by name.
fn chunks(store: &Path) -> BTreeMap<OsString, u64> {
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = list(store).flat_map(|folder| list(&folder.path()));
    files.map(|file| (file.file_name(), file.metadata().unwrap().len())).collect()
}
