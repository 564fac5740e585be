//! The places on a disk where a file system may start: the disk itself, and its partitions.

use std::ops::Range;
use std::{fmt, io};

use super::Disk;
use super::layout::read_superblock;
use crate::source::partitions::partitions;

pub(super) struct Volume {
    /// As Linux counts. `None` for the whole disk.
    partition: Option<u32>,
    /// Within the disk.
    pub bytes: Range<u64>,
    /// Only in a GPT.
    pub type_uuid: Option<String>,
}

impl Volume {
    /// False of a volume and itself.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.bytes.start != other.bytes.start
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.partition {
            Some(number) => write!(f, "the file system in its partition {number}"),
            None => f.write_str("its file system"),
        }
    }
}

/// In order, and no two with one start. What any table claims is listed, stale or not, so that the
/// caller sees where claims overlap.
pub(super) fn find(disk: &Disk) -> io::Result<Vec<Volume>> {
    let size = disk.geometry().size();
    let mut volumes = Vec::from_iter(partitions(disk)?.into_iter().map(|found| Volume {
        partition: Some(found.number),
        bytes: found.offset..found.end,
        type_uuid: found.type_uuid,
    }));
    if read_superblock(disk, 0)?.is_some() {
        volumes.push(Volume { partition: None, bytes: 0..size, type_uuid: None });
    }
    volumes.iter_mut().for_each(|volume| volume.bytes.end = volume.bytes.end.min(size));
    volumes.retain(|volume| !volume.bytes.is_empty());
    // A hybrid disk has a partition in both tables.
    volumes.sort_by_key(|volume| (volume.bytes.start, size - volume.bytes.end));
    volumes.dedup_by_key(|volume| volume.bytes.start);
    Ok(volumes)
}
