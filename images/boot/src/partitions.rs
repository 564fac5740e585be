//! Partition tables: GPT, and MBR with its logical partitions. Checksums add nothing on a disk whose every block is signed.

use alloc::format;
use alloc::string::{String, ToString as _};
use alloc::vec::Vec;
use core::ops::Range;

use byteorder::{ByteOrder as _, LE};
use uuid::Uuid;

use crate::{Disk, Error};

/// That of the drive that a guest sees.
const SECTOR: u64 = 512;
const MAX_ENTRIES: u32 = 256;
const PROTECTIVE: u8 = 0xee;
const EXTENDED: [u8; 3] = [0x05, 0x0f, 0x85];
/// As many as Linux finds. It also ends a chain that loops.
const LOGICAL_NUMBERS: Range<u32> = 5..256;

pub struct Partition {
    /// From 1, as Linux counts.
    pub number: u32,
    pub offset: u64,
    /// The offset after its last byte.
    pub end: u64,
    /// Only in a GPT.
    pub type_uuid: Option<String>,
    /// As `root=PARTUUID=` takes it.
    pub uuid: String,
}

pub struct Mbr {
    /// Whether it says that the disk has a GPT.
    pub is_protective: bool,
    /// Those that hold data, so neither an extended one nor the protective one.
    pub partitions: Vec<Partition>,
}

/// As a guest finds them: in the primary GPT, or else in the MBR.
pub(crate) fn list(disk: &dyn Disk) -> Result<Vec<Partition>, Error> {
    let partitions = read_gpt(disk, SECTOR, 1)?;
    if partitions.is_empty() { Ok(read_mbr(disk)?.partitions) } else { Ok(partitions) }
}

/// Empty if there is no table's header in that sector.
pub fn read_gpt(disk: &dyn Disk, sector_size: u64, sector: u64) -> Result<Vec<Partition>, Error> {
    let bytes = |sectors: u64| sectors.saturating_mul(sector_size);
    let mut header = [0; 88];
    disk.read(bytes(sector), &mut header).map_err(Error::Disk)?;
    let mut partitions = Vec::new();
    if !header.starts_with(b"EFI PART") {
        return Ok(partitions);
    }
    let table = LE::read_uint(&header[72..], 8);
    let entry_size = LE::read_uint(&header[84..], 4);
    for index in 0..MAX_ENTRIES.min(LE::read_uint(&header[80..], 4) as u32) {
        let at = bytes(table).saturating_add(u64::from(index) * entry_size);
        let mut entry = [0; 48];
        disk.read(at, &mut entry).map_err(Error::Disk)?;
        let uuid = |at: usize| Uuid::from_bytes_le(entry.as_chunks().0[at]).to_string();
        if entry[..16] != [0; 16] {
            partitions.push(Partition {
                number: index + 1,
                offset: bytes(LE::read_uint(&entry[32..], 8)),
                end: bytes(LE::read_uint(&entry[40..], 8).saturating_add(1)),
                type_uuid: Some(uuid(0)),
                uuid: uuid(1),
            });
        }
    }
    Ok(partitions)
}

/// Has no partitions if the first sector is no table.
pub fn read_mbr(disk: &dyn Disk) -> Result<Mbr, Error> {
    let (disk_id, primary) = read_table(disk, 0)?;
    let partition = |number: u32, origin: u64, entry: &MbrEntry| Partition {
        number,
        offset: origin + entry.start,
        end: origin + entry.start + entry.size,
        type_uuid: None,
        uuid: format!("{disk_id:08x}-{number:02x}"),
    };
    let mut partitions = Vec::new();
    for (number, entry) in (1..).zip(&primary) {
        if entry.holds_data() {
            partitions.push(partition(number, 0, entry));
        }
    }
    // Each link of a chain has a partition, which counts from the link, and the next link, which
    // counts from the first.
    let mut numbers = LOGICAL_NUMBERS;
    for first in primary.iter().filter(|entry| entry.is_extended()) {
        let mut link = first.start;
        for _ in LOGICAL_NUMBERS {
            let (_, entries) = read_table(disk, link)?;
            for (entry, number) in entries.iter().filter(|it| it.holds_data()).zip(&mut numbers) {
                partitions.push(partition(number, link, entry));
            }
            let Some(next) = entries.iter().find(|entry| entry.is_extended()) else { break };
            link = first.start + next.start;
        }
    }
    Ok(Mbr { is_protective: primary.iter().any(|entry| entry.kind == PROTECTIVE), partitions })
}

/// In bytes.
#[derive(Default)]
struct MbrEntry {
    kind: u8,
    start: u64,
    size: u64,
}

impl MbrEntry {
    fn is_extended(&self) -> bool {
        self.size > 0 && EXTENDED.contains(&self.kind)
    }

    fn holds_data(&self) -> bool {
        self.size > 0 && self.kind != PROTECTIVE && !self.is_extended()
    }
}

/// The disk's identifier, and four entries. They are empty if the sector at `offset` is no table.
fn read_table(disk: &dyn Disk, offset: u64) -> Result<(u32, [MbrEntry; 4]), Error> {
    let mut sector = [0; SECTOR as usize];
    disk.read(offset, &mut sector).map_err(Error::Disk)?;
    let entries = sector[446..510].as_chunks::<16>().0;
    // A boot sector has the same signature, and code in place of the flags.
    if sector[510..] != [0x55, 0xaa] || entries.iter().any(|entry| entry[0] & 0x7f != 0) {
        return Ok(Default::default());
    }
    let entry = |index: usize| MbrEntry {
        kind: entries[index][4],
        start: LE::read_uint(&entries[index][8..], 4) * SECTOR,
        size: LE::read_uint(&entries[index][12..], 4) * SECTOR,
    };
    Ok((LE::read_u32(&sector[440..]), core::array::from_fn(entry)))
}
