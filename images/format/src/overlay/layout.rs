//! Where an overlay's file keeps its map, its digests and its data. The map lies in checksummed
//! sectors, under a directory that says which of them exist. So a sector of zeros is damage, not
//! "nothing written here".

use crate::{BLOCK_BYTES, Digest, FANOUT, Slots};

pub const MAX_DRIVE_SIZE: u64 = 4 << 40;

pub const SECTOR: usize = 512;
const CHECKSUM: usize = 16;
pub const PAYLOAD: usize = SECTOR - CHECKSUM;
pub type Payload = [u8; PAYLOAD];
pub type Sector = [u8; SECTOR];

const BITS_PER_SECTOR: u64 = PAYLOAD as u64 * 8;
pub const DIRECTORY_AT: u64 = BLOCK_BYTES;
/// Holds the header and the directory, in any version.
pub const HEAD_BYTES: u64 = 128 << 10;

/// A block has a place on each of two sides, so that a write never tears one that was flushed.
pub type Sides = [Slots; 2];

/// What the map says of one span. No block is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub sides: Sides,
    pub zeros: Slots,
}

impl Placement {
    pub fn held(&self) -> Slots {
        self.sides[0] | self.sides[1] | self.zeros
    }

    pub fn without(self, slots: Slots) -> Self {
        Self { sides: self.sides.map(|side| side & !slots), zeros: self.zeros & !slots }
    }
}

/// A group is a map sector, and the blocks that it describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Version 1: one side, no digests, and zeros are holes on that side.
    Unchecked,
    /// Version 2.
    Checked,
}

impl Layout {
    pub const fn spans_per_group(self) -> u64 {
        match self {
            Self::Unchecked => 31,
            Self::Checked => 15,
        }
    }

    const fn sides(self) -> u64 {
        match self {
            Self::Unchecked => 1,
            Self::Checked => 2,
        }
    }

    /// The map sector and the digests.
    const fn blocks_before_data(self) -> u64 {
        match self {
            Self::Unchecked => 1,
            Self::Checked => 4,
        }
    }

    const fn blocks_per_group(self) -> u64 {
        self.spans_per_group() * FANOUT
    }

    pub const fn directory_sectors(self) -> usize {
        (MAX_DRIVE_SIZE / BLOCK_BYTES).div_ceil(self.blocks_per_group() * BITS_PER_SECTOR) as usize
    }

    pub fn group_offset(self, group: u64) -> u64 {
        let first = if self == Self::Checked { HEAD_BYTES } else { 64 << 10 };
        let blocks = self.blocks_before_data() + self.sides() * self.blocks_per_group();
        first + group * blocks * BLOCK_BYTES
    }

    pub fn block_offset(self, block: u64, side: usize) -> u64 {
        let per_group = self.blocks_per_group();
        let within = self.blocks_before_data() + side as u64 * per_group + block % per_group;
        self.group_offset(block / per_group) + within * BLOCK_BYTES
    }

    /// Of the sector with the digests of a span's blocks on one side.
    pub fn digests_offset(self, span: u64, side: usize) -> u64 {
        let per_group = self.spans_per_group();
        let sector = 1 + side as u64 * per_group + span % per_group;
        self.group_offset(span / per_group) + sector * SECTOR as u64
    }

    pub fn file_size(self, drive_size: u64) -> u64 {
        let last = drive_size.div_ceil(BLOCK_BYTES) - 1;
        self.block_offset(last, self.sides() as usize - 1) + BLOCK_BYTES
    }

    /// `map` is that of the span's group.
    pub fn placement(self, map: &Payload, span: u64) -> Placement {
        let first = (span % self.spans_per_group() * self.sides()) as usize;
        let mask = |at: usize| Slots(u128::from_le_bytes(map.as_chunks().0[first + at]));
        let low = mask(0);
        let high = if self == Self::Checked { mask(1) } else { Slots::NONE };
        Placement { sides: [low & !high, high & !low], zeros: low & high }
    }

    pub fn set_placement(self, map: &mut Payload, span: u64, placement: Placement) {
        let first = (span % self.spans_per_group() * self.sides()) as usize;
        let masks = &mut map.as_chunks_mut().0[first..][..self.sides() as usize];
        for (mask, side) in masks.iter_mut().zip(placement.sides) {
            *mask = (side | placement.zeros).0.to_le_bytes();
        }
    }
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
