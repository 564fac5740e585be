//! The plan by which a kernel's functions are shuffled. `docs/format.md` has its layout.
//!
//! Offsets count from the start of the kernel's image in memory, as linked. Parsing checks only the
//! plan's own shape; whoever follows an offset checks it against the image.

use crate::Error;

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub text_units: u16,
    pub orc_entries: u16,
    pub symbols: u16,
    pub name_bytes: u16,
}

pub struct Plan<'a> {
    pub header: Header,
    pieces: &'a [[u8; 8]],
    /// Groups of 32-bit fields that change. Each has an offset, the number of its piece and a count; and
    /// then for each field its distance from that offset and the piece that it refers to. Pieces count
    /// from one, and zero is all that stays.
    pub(crate) fixups: &'a [[u8; 4]],
}

impl Header {
    const WORDS: usize = 13;

    fn words(&mut self) -> [&mut u32; Self::WORDS] {
        [
            &mut self.pieces,
            &mut self.text,
            &mut self.orc_addresses,
            &mut self.orc_entries,
            &mut self.symbol_offsets,
            &mut self.symbol_names,
            &mut self.first_symbol,
            &mut self.all_symbols,
            &mut self.all_names,
            &mut self.markers,
            &mut self.sequence,
            &mut self.exceptions,
            &mut self.exception_count,
        ]
    }
}

impl<'a> Plan<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (words, []) = bytes.strip_prefix(MAGIC).ok_or(Error::PlanVersion)?.as_chunks() else {
            return Err(Error::Plan);
        };
        let (stored, rest) = words.split_at_checked(Header::WORDS).ok_or(Error::Plan)?;
        let mut header = Header::default();
        header
            .words()
            .into_iter()
            .zip(stored)
            .for_each(|(to, word)| *to = u32::from_le_bytes(*word));
        let count = u16::try_from(header.pieces).map_err(|_| Error::Plan)?;
        let (pieces, fixups) = rest.split_at_checked(2 * usize::from(count)).ok_or(Error::Plan)?;
        Ok(Self { header, pieces: pieces.as_flattened().as_chunks().0, fixups })
    }

    /// `fixups` are the words of the groups.
    pub fn encode(mut header: Header, pieces: &[Piece], fixups: &[u32]) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(header.words().into_iter().flat_map(|word| word.to_le_bytes()));
        for &Piece { text_units, orc_entries, symbols, name_bytes } in pieces {
            bytes.extend(
                [text_units, orc_entries, symbols, name_bytes].map(u16::to_le_bytes).concat(),
            );
        }
        bytes.extend(fixups.iter().flat_map(|word| word.to_le_bytes()));
        bytes
    }

    pub fn piece(&self, index: usize) -> Piece {
        let field = |at| u16::from_le_bytes(self.pieces[index].as_chunks().0[at]);
        Piece {
            text_units: field(0),
            orc_entries: field(1),
            symbols: field(2),
            name_bytes: field(3),
        }
    }
}
