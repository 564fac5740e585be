//! Where an overlay's file keeps its map and its data. The map is a bitmap in checksummed sectors,
//! under a directory that says which of those sectors exist. So a sector of zeros is damage, not
//! "nothing written here".

use crate::{BLOCK_BYTES, Digest, FANOUT};

pub const MAX_DRIVE_SIZE: u64 = 4 << 40;

pub const SECTOR: usize = 512;
const CHECKSUM: usize = 16;
pub const PAYLOAD: usize = SECTOR - CHECKSUM;
pub type Payload = [u8; PAYLOAD];
pub type Sector = [u8; SECTOR];

const BITS_PER_SECTOR: u64 = PAYLOAD as u64 * 8;
/// A group is a block that holds a map sector, then the data blocks which that sector describes.
pub const BLOCKS_PER_GROUP: u64 = BITS_PER_SECTOR;
pub const SPANS_PER_GROUP: u64 = BLOCKS_PER_GROUP / FANOUT;
pub const DIRECTORY_AT: u64 = BLOCK_BYTES;
pub const DIRECTORY_SECTORS: usize =
    (MAX_DRIVE_SIZE / BLOCK_BYTES).div_ceil(BLOCKS_PER_GROUP * BITS_PER_SECTOR) as usize;
pub const GROUPS_AT: u64 = 64 << 10;

pub fn group_offset(group: u64) -> u64 {
    GROUPS_AT + group * (1 + BLOCKS_PER_GROUP) * BLOCK_BYTES
}

/// Where the file keeps byte `offset` of the drive.
pub fn data_offset(offset: u64) -> u64 {
    let group_bytes = BLOCKS_PER_GROUP * BLOCK_BYTES;
    group_offset(offset / group_bytes) + BLOCK_BYTES + offset % group_bytes
}

pub fn file_size(drive_size: u64) -> u64 {
    data_offset(drive_size.next_multiple_of(BLOCK_BYTES) - 1) + 1
}

/// The sector that holds `payload` at `offset` of overlay `id`.
pub fn seal(payload: &Payload, id: &[u8; 16], offset: u64) -> [u8; SECTOR] {
    let checksum = Digest::of_parts(&[id, &offset.to_le_bytes(), payload]);
    let mut sector = [0; SECTOR];
    sector[..PAYLOAD].copy_from_slice(payload);
    sector[PAYLOAD..].copy_from_slice(&checksum.0[..CHECKSUM]);
    sector
}

pub fn unseal(sector: &[u8; SECTOR], id: &[u8; 16], offset: u64) -> Option<Payload> {
    sector.first_chunk().filter(|payload| seal(payload, id, offset) == *sector).copied()
}

pub fn directory_offset(sector: usize) -> u64 {
    DIRECTORY_AT + (sector * SECTOR) as u64
}

/// A group's sector of the directory, its byte in that, and its bit in that.
pub fn directory_bit(group: u64) -> (usize, usize, u8) {
    let bit = group % BITS_PER_SECTOR;
    ((group / BITS_PER_SECTOR) as usize, (bit / 8) as usize, 1 << (bit % 8))
}
