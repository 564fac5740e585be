//! Whatever happens to a kept overlay's file, a guest and `export` get what was written, or an error.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rekindle_e2e::blk::IoError;
use rekindle_e2e::{MIB, image};
use rekindle_format::overlay::layout::Layout;

use crate::fixture::*;

const KEPT: &[&str] = &["--overlay", "overlay"];
/// In three groups, with the middle one's neighbours.
const WRITTEN: [u64; 5] = [2, 1921, 1922, 1923, 3842];

fn content(block: u64) -> Vec<u8> {
    noise(BLOCK, block)
}

/// Each block is overwritten after a flush, and the last flush is followed by a kill.
fn written(host: &Host) -> Guest {
    let _ = fs::remove_file(host.world.path("overlay"));
    let mut guest = host.guest(KEPT);
    for make in [|_| vec![1; BLOCK as usize], content] {
        WRITTEN.iter().for_each(|&block| guest.write(block * BLOCK, &make(block)).unwrap());
        guest.flush().unwrap();
    }
    guest
}

fn failing_blocks(guest: &mut Guest) -> Vec<u64> {
    let fails = |block: &u64| match guest.block(*block) {
        Ok(found) => {
            assert!(found == content(*block), "block {block} is wrong");
            false
        }
        Err(IoError) => true,
    };
    WRITTEN.into_iter().filter(fails).collect()
}

enum Harm {
    Flip(u64),
    Zero(u64),
    CutTo(u64),
}

impl Harm {
    fn apply(&self, path: &Path) {
        let file = File::options().read(true).write(true).open(path).unwrap();
        match *self {
            Self::Flip(at) => {
                let mut byte = [0];
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ 1], at)
            }
            Self::Zero(at) => file.write_all_at(&[0; BLOCK as usize], at),
            Self::CutTo(len) => file.set_len(len),
        }
        .unwrap();
    }
}

fn host() -> Host {
    Host::publishing(|path| image::noise(path, 16 * MIB, 1))
}

#[test]
fn each_kind_is_caught() {
    let host = host();
    let layout = Layout::Checked;
    let map = layout.group_offset(1);
    let data = layout.block_offset(1922, 1);
    let group: &[u64] = &[1921, 1922, 1923];
    for (harm, failing, words) in [
        (Harm::Flip(1), None, "not a Rekindle overlay"),
        (Harm::Flip(45), None, "header is damaged"),
        (Harm::Flip(4096), None, "directory"),
        (Harm::Flip(4096 + 140 * 512 + 7), None, "directory"),
        (Harm::CutTo(layout.file_size(16 * MIB) - BLOCK), None, "cut short"),
        (Harm::CutTo(0), None, "cut short"),
        (Harm::Flip(map), Some(group), "map is damaged"),
        (Harm::Zero(map), Some(group), "map is damaged"),
        (Harm::Flip(data + 100), Some(&[1922]), "block 1922 is damaged"),
        (Harm::Zero(data), Some(&[1922]), "block 1922 is damaged"),
        (Harm::Flip(layout.digests_offset(15, 1) + 2 * 4), Some(&[1922]), "block 1922 is damaged"),
    ] {
        drop(written(&host));
        harm.apply(&host.world.path("overlay"));
        if let Some(failing) = failing {
            let mut guest = host.guest(KEPT);
            assert_eq!(failing_blocks(&mut guest), failing, "{words}");
            guest.wait_for_log(words);
        } else {
            let before = fs::read(host.world.path("overlay")).unwrap();
            host.blk(KEPT).run().refuses(1, &[words]);
            let after = fs::read(host.world.path("overlay")).unwrap();
            assert!(after == before, "it is left for its owner to look at");
        }
        let export = host.world.host("export", "web", &host.proxy.url);
        export.args(KEPT).args(["--raw", "flat"]).run().refuses(1, &[words]);
        let publish = host.world.publish_command("overlay", "copy").arg("--plaintext");
        // Without its magic it is a raw disk like any other file.
        if !matches!(harm, Harm::Flip(1) | Harm::CutTo(0)) {
            publish.run().refuses(1, &[words]);
        }
    }
}

#[test]
fn one_that_is_deleted_in_use_serves_on_and_takes_no_flush() {
    let host = host();
    let mut guest = written(&host);
    fs::remove_file(host.world.path("overlay")).unwrap();
    guest.write(0, &content(0)).unwrap();
    assert_eq!(guest.flush(), Err(IoError));
    guest.wait_for_log("has been deleted");
    assert_eq!(failing_blocks(&mut guest), [0; 0]);
}
