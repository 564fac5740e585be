//! The hosts and images that benchmarks start from.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rekindle_e2e::{Cmd, Scratch, World, binary, function, guest, project_root};

/// Beside the binaries, since `/tmp` may be memory.
pub fn world() -> World {
    World::inside(Scratch::inside(binary("rekindle").parent().unwrap()))
}

pub fn guest_image(name: &str) -> PathBuf {
    let make = Cmd::new(project_root().join("images/guests/make")).arg(name);
    make.limit(Duration::from_secs(3600)).ok().stdout.trim_end().into()
}

pub fn read(path: &Path, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// A world with the function's `kernel`, and its disk published as `root`.
pub fn function_world() -> World {
    let world = world();
    function::make_root(&world.path("root"));
    std::os::unix::fs::symlink(guest::file("small-vmlinux"), world.path("kernel")).unwrap();
    world.publish(world.path("root"), "root");
    world
}
