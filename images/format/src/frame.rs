//! Data frames: one block each, under zstd with the stream's dictionary, so that any block can be
//! fetched alone and still compress nearly as well as the whole image does under gzip.

use std::io;

use zstd::zstd_safe::{CParameter, MAGIC_DICTIONARY};

use crate::{BLOCK_SIZE, Block, Digest, FormatError, excerpts};

/// A stream's zstd dictionary.
#[derive(Clone, PartialEq, Eq)]
pub struct Dictionary(Vec<u8>);

impl Dictionary {
    /// The limit on a dictionary, both stored and unpacked.
    pub const MAX_SIZE: usize = 256 << 10;

    /// Trains on `samples`. `None` if they have nothing in common.
    ///
    /// It is plain content, without entropy tables. Below level 6, zstd would use those for every
    /// block, fit or not, and frames would be 3% larger.
    pub fn train(samples: &[Block], size: usize) -> Option<Self> {
        // The rest leaves room for a dictionary that grows when it is compressed.
        let mut content = excerpts::choose(samples, size.min(Self::MAX_SIZE / 16 * 15));
        if content.starts_with(&MAGIC_DICTIONARY.to_le_bytes()) {
            // Or zstd would look for tables in it.
            content[0] = 0;
        }
        (!content.is_empty()).then_some(Self(content))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        zstd::bulk::compress(&self.0, 15)
    }

    pub fn decode(frame: &[u8], expected: &Digest) -> Result<Self, FormatError> {
        if Digest::of(frame) != *expected {
            return Err(FormatError::Mismatch("dictionary"));
        }
        zstd::bulk::decompress(frame, Self::MAX_SIZE)
            .map(Self)
            .map_err(|why| FormatError::malformed("dictionary", why))
    }

    fn bytes(dictionary: Option<&Self>) -> &[u8] {
        dictionary.map_or(&[], |dictionary| &dictionary.0)
    }
}

pub struct Compressor(zstd::bulk::Compressor<'static>);

impl Compressor {
    pub fn new(level: i32, dictionary: Option<&Dictionary>) -> io::Result<Self> {
        let mut zstd =
            zstd::bulk::Compressor::with_dictionary(level, Dictionary::bytes(dictionary))?;
        zstd.set_parameter(CParameter::DictIdFlag(false))?;
        zstd.set_parameter(CParameter::ContentSizeFlag(false))?;
        // Room for most places in a large dictionary.
        zstd.set_parameter(CParameter::HashLog(17))?;
        Ok(Self(zstd))
    }

    /// A block that does not shrink is its own frame.
    pub fn frame(&mut self, block: &Block) -> io::Result<Vec<u8>> {
        let packed = self.0.compress(block)?;
        Ok(if packed.len() < BLOCK_SIZE { packed } else { block.to_vec() })
    }
}

pub struct Decompressor(zstd::bulk::Decompressor<'static>);

impl Decompressor {
    pub fn new(dictionary: Option<&Dictionary>) -> Result<Self, FormatError> {
        zstd::bulk::Decompressor::with_dictionary(Dictionary::bytes(dictionary))
            .map(Self)
            .map_err(|why| FormatError::malformed("dictionary", why))
    }

    /// Whether `frame` held a whole block, which the caller has yet to check.
    pub fn unpack(&mut self, frame: &[u8], block: &mut Block) -> bool {
        if frame.len() == BLOCK_SIZE {
            block.copy_from_slice(frame);
            return true;
        }
        matches!(self.0.decompress_to_buffer(frame, &mut block[..]), Ok(BLOCK_SIZE))
    }

    /// Unpacks `frame` and checks it against `expected`.
    pub fn block(&mut self, frame: &[u8], expected: &Digest) -> Result<Block, FormatError> {
        let mut block = [0; BLOCK_SIZE];
        if self.unpack(frame, &mut block) && Digest::of(&block) == *expected {
            Ok(block)
        } else {
            Err(FormatError::Mismatch("block"))
        }
    }
}
