//! Turns a kernel file into what a monitor loads: the ELF file, and any relocations after it.
//!
//! Checksums are not compared: the result is held against a signed digest.

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
use ruzstd::decoding::FrameDecoder;
use ruzstd::decoding::errors::FrameDecoderError;
use xz4rust::{XzDecoder, XzNextBlockResult};

use crate::Error;

const ELF_MAGIC: &[u8] = b"\x7fELF";
const LZ4_LEGACY_MAGIC: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
/// The most that Linux's build asks for.
const MAX_XZ_DICTIONARY: usize = 128 << 20;

enum UnpackError {
    Damaged,
    TooLarge,
}

type Unpacker = fn(&[u8], &mut [u8]) -> Result<usize, UnpackError>;

const FORMATS: [(&str, &[u8], Unpacker); 5] = [
    ("ELF", ELF_MAGIC, copy),
    ("gzip", &[0x1f, 0x8b, 8], gzip),
    ("LZ4", &LZ4_LEGACY_MAGIC, lz4),
    ("zstd", &[0x28, 0xb5, 0x2f, 0xfd], zstd),
    ("xz", b"\xfd7zXZ\0", xz),
];

/// `file` is a bzImage, or an ELF file that may be compressed. Returns how much of `room` it filled.
/// A bzImage in a rarer compression stays as it is, to unpack itself.
pub fn unpack_kernel(file: &[u8], room: &mut [u8]) -> Result<usize, Error> {
    let is_bzimage = !file.starts_with(ELF_MAGIC) && file.get(0x202..0x206) == Some(b"HdrS");
    let packed = if is_bzimage { payload(file).ok_or(Error::Damaged("bzImage"))? } else { file };
    let limit = room.len();
    let Some((format, _, unpack)) = FORMATS.iter().find(|(_, magic, _)| packed.starts_with(magic))
    else {
        return match is_bzimage {
            true => copy(file, room).map_err(|_| Error::TooLarge(limit)),
            false => Err(Error::NotAKernel),
        };
    };
    match unpack(packed, room) {
        Ok(size) if room[..size].starts_with(ELF_MAGIC) => Ok(size),
        Ok(_) => Err(Error::NotAKernel),
        Err(UnpackError::Damaged) => Err(Error::Damaged(format)),
        Err(UnpackError::TooLarge) => Err(Error::TooLarge(limit)),
    }
}

/// The offsets are those of the x86 boot protocol: `setup_sects`, `payload_offset`, `payload_length`.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_sectors = match image[0x1f1] {
        0 => 4,
        count => usize::from(count),
    };
    image.get((setup_sectors + 1) * 512 + word(0x248)?..)?.get(..word(0x24c)?)
}

fn copy(bytes: &[u8], room: &mut [u8]) -> Result<usize, UnpackError> {
    room.get_mut(..bytes.len()).ok_or(UnpackError::TooLarge)?.copy_from_slice(bytes);
    Ok(bytes.len())
}

fn gzip(packed: &[u8], room: &mut [u8]) -> Result<usize, UnpackError> {
    let deflated = after_gzip_header(packed).ok_or(UnpackError::Damaged)?;
    let state = &mut Default::default();
    let flags = TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
    match miniz_oxide::inflate::core::decompress(state, deflated, room, 0, flags) {
        (TINFLStatus::Done, _, size) => Ok(size),
        (TINFLStatus::HasMoreOutput, ..) => Err(UnpackError::TooLarge),
        _ => Err(UnpackError::Damaged),
    }
}

fn after_gzip_header(packed: &[u8]) -> Option<&[u8]> {
    const CHECKSUM: u8 = 2;
    const EXTRA: u8 = 4;
    const NAME: u8 = 8;
    const COMMENT: u8 = 16;
    let flags = *packed.get(3)?;
    let mut rest = packed.get(10..)?;
    if flags & EXTRA != 0 {
        rest = rest.get(2 + usize::from(u16::from_le_bytes(*rest.first_chunk()?))..)?;
    }
    for _ in 0..(flags & (NAME | COMMENT)).count_ones() {
        rest = &rest[rest.iter().position(|&byte| byte == 0)? + 1..];
    }
    rest.get(usize::from(flags & CHECKSUM)..)
}

/// Blocks, each after its length. In a bzImage, the unpacked size follows the last.
fn lz4(mut packed: &[u8], room: &mut [u8]) -> Result<usize, UnpackError> {
    let mut size = 0;
    while let Some((&word, rest @ [_, ..])) = packed.split_first_chunk() {
        packed = rest;
        if word == LZ4_LEGACY_MAGIC {
            continue;
        }
        let block =
            packed.split_off(..u32::from_le_bytes(word) as usize).ok_or(UnpackError::Damaged)?;
        size += match lz4_flex::block::decompress_into(block, &mut room[size..]) {
            Ok(count) => count,
            Err(lz4_flex::block::DecompressError::OutputTooSmall { .. }) => {
                Err(UnpackError::TooLarge)?
            }
            Err(_) => Err(UnpackError::Damaged)?,
        };
    }
    Ok(size)
}

/// One frame; what follows it is left alone.
fn zstd(mut packed: &[u8], room: &mut [u8]) -> Result<usize, UnpackError> {
    use ruzstd::decoding::BlockDecodingStrategy::UptoBlocks;
    use ruzstd::io::Read;
    let damaged = |_: FrameDecoderError| UnpackError::Damaged;
    let mut decoder = FrameDecoder::new();
    let mut size = 0;
    decoder.init(&mut packed).map_err(damaged)?;
    while !decoder.is_finished() {
        decoder.decode_blocks(&mut packed, UptoBlocks(1)).map_err(damaged)?;
        if decoder.can_collect() > room.len() - size {
            return Err(UnpackError::TooLarge);
        }
        size += decoder.read(&mut room[size..]).map_err(|_| UnpackError::Damaged)?;
    }
    Ok(size)
}

fn xz(mut packed: &[u8], room: &mut [u8]) -> Result<usize, UnpackError> {
    let mut decoder = XzDecoder::in_heap_with_alloc_dict_size(0, MAX_XZ_DICTIONARY);
    let mut size = 0;
    loop {
        // The stream's end comes after its last byte, which may have filled the room.
        let spare = &mut [0];
        let output = if size < room.len() { &mut room[size..] } else { spare };
        let step = decoder.decode(packed, output).map_err(|_| UnpackError::Damaged)?;
        let (XzNextBlockResult::NeedMoreData(taken, made)
        | XzNextBlockResult::EndOfStream(taken, made)) = step;
        (packed, size) = (&packed[taken..], size + made);
        match step {
            _ if size > room.len() => return Err(UnpackError::TooLarge),
            XzNextBlockResult::EndOfStream(..) => return Ok(size),
            _ if taken + made == 0 => return Err(UnpackError::Damaged),
            _ => {}
        }
    }
}
