//! Tells what a file is, from its first and its last bytes.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use super::foreign::Foreign;
use super::virtual_disk::VirtualDisk;
use crate::compression::Compression;
use crate::container::is_tar;
use crate::files::head;

const PROBE_BYTES: u64 = 512;

pub(super) enum Format {
    Raw,
    Compressed,
    Tar,
    Zip,
    Virtual(VirtualDisk),
    Foreign(Foreign),
}

impl Format {
    /// Leaves the file at its start.
    pub fn of_file(mut file: &File) -> io::Result<Self> {
        let length = file.seek(SeekFrom::End(0))?;
        file.seek(SeekFrom::Start(length.saturating_sub(PROBE_BYTES)))?;
        let last = head(file, PROBE_BYTES)?;
        file.rewind()?;
        let first = head(file, PROBE_BYTES)?;
        file.rewind()?;
        Ok(Self::of(&first, &last))
    }

    pub fn of(head: &[u8], tail: &[u8]) -> Self {
        // A member's name may start like any magic, and a checksum says more.
        if is_tar(head) {
            Self::Tar
        } else if Compression::of(head).is_some() {
            Self::Compressed
        } else if head.starts_with(b"PK\x03\x04") {
            Self::Zip
        } else if let Some(disk) = VirtualDisk::of(head, tail) {
            Self::Virtual(disk)
        } else {
            Foreign::of(head, tail).map_or(Self::Raw, Self::Foreign)
        }
    }
}
