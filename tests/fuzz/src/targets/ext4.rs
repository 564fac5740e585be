//! The reader of partition tables and ext4's allocation bitmaps, by which `publish` zeroes free blocks.
//!
//! An input is the size of a sparse disk, and its first bytes.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::Command;

use rekindle_build::{FreeBlocks, data_blocks};
use rekindle_format::{BLOCK_BYTES, MAX_STREAM_SIZE};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Parser;
use crate::input::Input;

pub(super) const PARSERS: &[Parser] = &[Parser { run, seeds }];

fn run(data: &[u8]) -> bool {
    let mut input = Input(data);
    let size = 1 + input.u64() % MAX_STREAM_SIZE;
    let disk = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
    for (bytes, offset) in [(&[1][..], size / 2), (&[1], size - 1), (input.0, 0)] {
        disk.write_all_at(bytes, offset).unwrap();
    }
    disk.set_len(size).unwrap();
    let path = format!("/proc/self/fd/{}", disk.as_raw_fd());
    let Ok(used) = data_blocks(path.as_ref(), FreeBlocks::MustZero) else { return false };

    let all = data_blocks(path.as_ref(), FreeBlocks::Keep).unwrap();
    assert_eq!(used[0].start, 0, "the superblock is in use");
    assert!(used.is_sorted_by(|before, after| before.end < after.start));
    for run in &used {
        assert!(all.iter().any(|data| data.start <= run.start && run.end <= data.end));
    }
    if !size.is_multiple_of(1024) {
        let last = used.last().unwrap();
        assert_eq!(last.end, size.div_ceil(BLOCK_BYTES), "bytes after the file system are kept");
    }
    true
}

/// With `flex_bg`, all that the reader needs lies in the first few blocks.
fn seeds() -> Vec<Vec<u8>> {
    let seed = |(options, kept): (&str, usize)| {
        let disk = tempfile::NamedTempFile::new().unwrap();
        let size = 1_u64 << 20;
        disk.as_file().set_len(size).unwrap();
        let made = Command::new("mke2fs")
            .env("PATH", "/usr/sbin:/sbin:/usr/bin")
            .args(["-q", "-t", "ext4", "-N", "32", "-O", "^has_journal,^resize_inode"])
            .args(options.split(' '))
            .arg(disk.path())
            .output()
            .expect("mke2fs, of e2fsprogs, is installed");
        assert!(made.status.success(), "{made:?}");
        [&(size - 1).to_le_bytes(), &fs::read(disk).unwrap()[..kept << 10]].concat()
    };
    let variants = [
        ("-b 1024 -g 256", 7),
        ("-b 1024 -g 256 -O meta_bg,^64bit,sparse_super2", 7),
        ("-b 1024 -g 256 -O ^metadata_csum,^sparse_super", 7),
        ("-b 1024 -C 2048 -O bigalloc", 5),
        ("-b 4096", 12),
    ];
    variants.map(seed).into()
}
