//! The plan by which a kernel's functions are shuffled. `docs/format.md` has its layout.
//!
//! Offsets count from the start of the kernel's image in memory, as linked. Parsing checks only the
//! plan's own shape; whoever follows an offset checks it against the image.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Error;

const _: () = assert!(cfg!(target_endian = "little"), "a plan's fields are read as they lie");

const MAGIC: &[u8; 16] = b"rekindle-plan\0\x01\0";
/// The type of the ELF segment that holds it, in the range for operating systems.
pub const SEGMENT_TYPE: u32 = 0x6052_4b50;
/// Far more than any kernel needs.
pub const MAX_BYTES: u64 = 16 << 20;
/// Each piece starts at a multiple of this.
pub const PIECE_UNIT: usize = 16;
/// In a group's count: its fields hold addresses, and not distances.
pub const ABSOLUTE: u16 = 1 << 15;

/// Where things are. A table that has a run for each piece is named by its first run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Header {
    pub pieces: u32,
    pub text: u32,
    pub orc_addresses: u32,
    pub orc_entries: u32,
    pub symbol_offsets: u32,
    pub symbol_names: u32,
    /// The number of the first piece's first symbol.
    pub first_symbol: u32,
    pub all_symbols: u32,
    pub all_names: u32,
    pub markers: u32,
    pub sequence: u32,
    pub exceptions: u32,
    pub exception_count: u32,
}

/// How much of each table belongs to one piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Piece {
    pub text_units: u16,
    pub orc_entries: u16,
    pub symbols: u16,
    pub name_bytes: u16,
}

pub struct Plan<'a> {
    pub header: Header,
    pieces: &'a [[u8; size_of::<Piece>()]],
    /// Groups of 32-bit fields that change. Each has an offset, the number of its piece and a count; and
    /// then for each field its distance from that offset and the piece that it refers to. Pieces count
    /// from one, and zero is all that stays.
    pub(crate) fixups: &'a [[u8; 4]],
}

impl<'a> Plan<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let rest = bytes.strip_prefix(MAGIC).ok_or(Error::PlanVersion)?;
        let (header, rest) = Header::read_from_prefix(rest).map_err(|_| Error::Plan)?;
        let count = u16::try_from(header.pieces).map_err(|_| Error::Plan)?;
        let size = usize::from(count) * size_of::<Piece>();
        let (pieces, rest) = rest.split_at_checked(size).ok_or(Error::Plan)?;
        let (fixups, []) = rest.as_chunks() else { return Err(Error::Plan) };
        Ok(Self { header, pieces: pieces.as_chunks().0, fixups })
    }

    /// `fixups` are the words of the groups.
    pub fn encode(header: Header, pieces: &[Piece], fixups: &[u32]) -> Vec<u8> {
        [MAGIC, header.as_bytes(), pieces.as_bytes(), fixups.as_bytes()].concat()
    }

    pub fn piece(&self, index: usize) -> Piece {
        zerocopy::transmute!(self.pieces[index])
    }
}
