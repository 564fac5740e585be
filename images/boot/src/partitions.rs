//! The GUID partition table. Its checksums add nothing on a disk whose every block is signed.

use alloc::string::{String, ToString as _};
use alloc::vec::Vec;

use byteorder::{ByteOrder as _, LE};
use uuid::Uuid;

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
                type_uuid: uuid(0),
                uuid: uuid(1),
            });
        }
    }
    Ok(partitions)
}
