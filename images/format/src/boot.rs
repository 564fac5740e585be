//! How a release boots: where its kernel and initrd are, and what they must unpack to.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// The stream of boot files that are not on the disk. It is an ext4 file system too.
pub const BOOT_STREAM: &str = "boot";
const MAX_PATH: usize = 4095;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    /// The stream that holds the files.
    pub stream: String,
    /// Their partition, as Linux numbers it. Without it, the file system fills the stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<u32>,
    pub kernel: BootFile,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initrd: Option<BootFile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cmdline: Option<String>,
    /// The value for `root=`, if the root file system is not the whole disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
}

/// The size and the digest are those of what the file unpacks to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootFile {
    pub path: String,
    pub size: u64,
    pub sha256: Digest,
}

impl Boot {
    pub const MAX_KERNEL_SIZE: u64 = 256 << 20;
    pub const MAX_INITRD_SIZE: u64 = 512 << 20;
    /// Linux takes 2,047 bytes, of which a monitor needs some.
    pub const MAX_CMDLINE: usize = 1792;

    /// Each file, and its place when they are laid end to end, as a host keeps them.
    pub fn files(&self) -> impl Iterator<Item = (&BootFile, Range<u64>)> {
        let initrd = self.initrd.iter().map(|initrd| (initrd, self.kernel.size));
        let files = [(&self.kernel, 0)].into_iter().chain(initrd);
        files.map(|(file, start)| (file, start..start + file.size))
    }

    pub fn size(&self) -> u64 {
        self.files().map(|(file, _)| file.size).sum()
    }

    /// Names the unpacked files, whichever releases carry them.
    pub fn content_id(&self) -> Digest {
        Digest::of_parts(&self.files().map(|(file, _)| &file.sha256.0[..]).collect::<Vec<_>>())
    }

    /// The limits that do not depend on the rest of the manifest.
    pub fn check(&self) -> Result<(), &'static str> {
        let fits = |file: &BootFile, limit| (1..=limit).contains(&file.size);
        let is_path = |path: &str| {
            path.starts_with('/') && path.len() <= MAX_PATH && !path.contains(char::is_control)
        };
        let is_word = |word: &String| {
            (1..=128).contains(&word.len())
                && word.chars().all(|c| c.is_ascii_graphic() && c != '"')
        };
        // An open quote would swallow what the monitor adds.
        let is_line = |line: &String| {
            !line.contains(char::is_control) && line.matches('"').count().is_multiple_of(2)
        };
        let rules = [
            (fits(&self.kernel, Self::MAX_KERNEL_SIZE), "a kernel may unpack to 256 MiB at most"),
            (
                self.initrd.iter().all(|initrd| fits(initrd, Self::MAX_INITRD_SIZE)),
                "an initrd must have 1 byte to 512 MiB",
            ),
            (
                self.initrd.iter().chain([&self.kernel]).all(|file| is_path(&file.path)),
                "a boot file's path must be absolute, and free of control characters",
            ),
            (self.partition != Some(0), "partitions count from 1"),
            (
                self.cmdline.iter().all(|line| line.len() <= Self::MAX_CMDLINE),
                "a kernel command line may have 1,792 bytes at most",
            ),
            (
                self.cmdline.iter().all(is_line),
                "a kernel command line must close its quotes, and hold no control characters",
            ),
            (self.root.iter().all(is_word), "the root device must be one word"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule))
    }
}
