//! Files to make a file system of, and what e2fsprogs says of one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use crate::common::noise;

/// Runs `words` on `image`, and returns what it printed.
#[track_caller]
pub fn tool(words: &[&str], image: &Path) -> String {
    let path = std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin";
    let mut command = Command::new(words[0]);
    let output = command.args(&words[1..]).arg(image).env("PATH", path).env("LC_ALL", "C").output();
    let output = output.expect("e2fsprogs is installed");
    assert!(output.status.success(), "{words:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn fill(folder: &Path) {
    fs::create_dir_all(folder.join("etc/deep")).unwrap();
    for number in 0..60 {
        fs::write(folder.join(format!("etc/{number}")), noise(number * 3001, number as u64))
            .unwrap();
    }
    fs::write(folder.join("etc/deep/motd"), "hello").unwrap();
    fs::set_permissions(folder.join("etc/deep/motd"), Permissions::from_mode(0o4751)).unwrap();
    fs::hard_link(folder.join("etc/deep/motd"), folder.join("twin")).unwrap();
    symlink("/nowhere", folder.join("link")).unwrap();
}

/// The image with zeros in the blocks that `dumpe2fs` lists as free.
pub fn without_free_blocks(image: &Path) -> Vec<u8> {
    let dump = tool(&["dumpe2fs"], image);
    let field = |label| {
        dump.lines().find_map(|line| line.strip_prefix(label)?.trim().parse::<usize>().ok())
    };
    let block = field("Block size:").unwrap();
    let cluster = field("Cluster size:").unwrap_or(block);
    let mut bytes = fs::read(image).unwrap();
    let lists = dump.lines().filter_map(|line| line.strip_prefix("  Free blocks: "));
    for run in lists.flat_map(|list| list.split(", ")).filter(|run| !run.is_empty()) {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap() * block);
        bytes[first..last + cluster].fill(0);
    }
    bytes
}
