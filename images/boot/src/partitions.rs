//! The GUID partition table. Its checksums add nothing on a disk whose every block is signed.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use crate::{Disk, Error};

/// That of the drive that a guest sees.
const SECTOR: u64 = 512;
const MAX_ENTRIES: u32 = 256;

pub struct Partition {
    /// From 1, as Linux counts.
    pub number: u32,
    pub offset: u64,
    /// The offset after its last byte.
    pub end: u64,
    pub type_uuid: String,
    /// As `root=PARTUUID=` takes it.
    pub uuid: String,
}

/// The primary table, as a guest finds it.
pub(crate) fn list(disk: &dyn Disk) -> Result<Vec<Partition>, Error> {
    read_gpt(disk, SECTOR, 1)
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
    let (table, entry_size) = (number(&header[72..80]), number(&header[84..88]));
    for index in 0..MAX_ENTRIES.min(number(&header[80..84]) as u32) {
        let at = bytes(table).saturating_add(u64::from(index) * entry_size);
        let mut entry = [0; 48];
        disk.read(at, &mut entry).map_err(Error::Disk)?;
        let (kind, id) = (&entry[..16], &entry[16..32]);
        if kind != [0; 16] {
            partitions.push(Partition {
                number: index + 1,
                offset: bytes(number(&entry[32..40])),
                end: bytes(number(&entry[40..]).saturating_add(1)),
                type_uuid: uuid(kind),
                uuid: uuid(id),
            });
        }
    }
    Ok(partitions)
}

/// Its first three groups are stored as little-endian numbers.
fn uuid(id: &[u8]) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let (first, second, third) = (number(&id[..4]), number(&id[4..6]), number(&id[6..8]));
    format!("{first:08x}-{second:04x}-{third:04x}-{}-{}", hex(&id[8..10]), hex(&id[10..]))
}

pub(crate) fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
