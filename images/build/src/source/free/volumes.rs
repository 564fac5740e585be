//! The places on a disk where a file system may start: the disk itself, and its partitions.

use std::ops::Range;
use std::{fmt, io};

use byteorder::{ByteOrder as _, LE};
use rekindle_boot::{Partition, read_gpt};

use super::Disk;
use super::layout::read_superblock;

const SECTOR: u64 = 512;
const GPT_SECTOR_SIZES: [u64; 2] = [SECTOR, 4096];
const PROTECTIVE: u8 = 0xee;
const EXTENDED: [u8; 3] = [0x05, 0x0f, 0x85];
/// As many as Linux finds. It also ends a chain that loops.
const LOGICAL_NUMBERS: Range<u32> = 5..256;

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
    let primary = read_mbr(disk, 0)?;
    let is_protective = primary.iter().any(|entry| entry.kind == PROTECTIVE);
    let mut volumes = Vec::from_iter(gpt(disk, is_protective)?.into_iter().map(|found| Volume {
        partition: Some(found.number),
        bytes: found.offset..found.end,
        type_uuid: Some(found.type_uuid),
    }));
    for (number, entry) in (1..).zip(primary) {
        if EXTENDED.contains(&entry.kind) {
            volumes.extend(logical_partitions(disk, entry.start)?);
        } else if entry.kind != PROTECTIVE {
            volumes.push(entry.volume(number, 0));
        }
    }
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

/// The backup table counts only if the MBR says that there should be one.
fn gpt(disk: &Disk, is_protective: bool) -> io::Result<Vec<Partition>> {
    let primary = GPT_SECTOR_SIZES.map(|size| (size, 1));
    let backup = GPT_SECTOR_SIZES.map(|size| (size, (disk.geometry().size() / size).max(1) - 1));
    for (size, sector) in primary.into_iter().chain(backup.into_iter().filter(|_| is_protective)) {
        let partitions = read_gpt(disk, size, sector).map_err(io::Error::other)?;
        if !partitions.is_empty() {
            return Ok(partitions);
        }
    }
    Ok(Vec::new())
}

/// Each link of the chain has a partition, which counts from the link, and the next link, which
/// counts from the first.
fn logical_partitions(disk: &Disk, first_link: u64) -> io::Result<Vec<Volume>> {
    let mut volumes = Vec::new();
    let mut link = first_link;
    for number in LOGICAL_NUMBERS {
        let entries = read_mbr(disk, link)?.into_iter().filter(|entry| entry.size > 0);
        let (links, data): (Vec<_>, Vec<_>) = entries.partition(|it| EXTENDED.contains(&it.kind));
        volumes.extend(data.iter().map(|entry| entry.volume(number, link)));
        let Some(next) = links.first() else { break };
        link = first_link + next.start;
    }
    Ok(volumes)
}

/// In bytes.
struct MbrEntry {
    kind: u8,
    start: u64,
    size: u64,
}

impl MbrEntry {
    fn volume(&self, number: u32, origin: u64) -> Volume {
        let start = origin + self.start;
        Volume { partition: Some(number), bytes: start..start + self.size, type_uuid: None }
    }
}

/// All four entries, or none if the sector at `offset` is no table.
fn read_mbr(disk: &Disk, offset: u64) -> io::Result<Vec<MbrEntry>> {
    let mut sector = [0; SECTOR as usize];
    disk.read_bytes(offset, &mut sector)?;
    let entries = sector[446..510].chunks(16);
    // A boot sector has the same signature, and code in place of the flags.
    if sector[510..] != [0x55, 0xaa] || entries.clone().any(|entry| entry[0] & 0x7f != 0) {
        return Ok(Vec::new());
    }
    Ok(Vec::from_iter(entries.map(|entry| MbrEntry {
        kind: entry[4],
        start: LE::read_uint(&entry[8..], 4) * SECTOR,
        size: LE::read_uint(&entry[12..], 4) * SECTOR,
    })))
}
