//! Memory as the kernel counts it, for the pool's suite and benchmarks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Cmd, KIB, Process};

const SEGMENT: &str = "/memfd:rekindle-pool";

/// The bytes of the segments that a daemon has open.
pub fn held_by(daemon: &Process) -> u64 {
    let files = fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().flatten();
    let is_segment = |path: &Path| path.to_string_lossy().starts_with(SEGMENT);
    let segments = files.filter(|file| fs::read_link(file.path()).is_ok_and(|it| is_segment(&it)));
    let found = segments.filter_map(|file| fs::metadata(file.path()).ok());
    BTreeMap::from_iter(found.map(|it| (it.ino(), it.blocks() * 512))).values().sum()
}

/// The sum of a field of `smaps` over a process's mappings of segments, in bytes.
pub fn mapped_by(process: &Process, field: &str) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/smaps", process.id())).unwrap();
    maps.split(SEGMENT).skip(1).map(|mapping| kib_field(mapping, field)).sum()
}

/// A field of a file in a process's folder of `/proc`, in bytes.
pub fn figure(process: &Process, file: &str, field: &str) -> u64 {
    kib_field(&fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap(), field)
}

fn kib_field(text: &str, field: &str) -> u64 {
    let mut words =
        text.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(field));
    words.nth(1).expect(field).parse::<u64>().unwrap() * KIB
}

pub fn page_cache_of(file: &Path) -> u64 {
    let count = Cmd::new("fincore").args(["--bytes", "--noheadings", "--output", "RES"]).arg(file);
    count.ok().stdout.trim().parse().unwrap()
}
