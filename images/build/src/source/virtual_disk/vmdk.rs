//! VMware's format, in the two kinds that are one file: monolithicSparse, and streamOptimized as in
//! an OVA.

use std::io;

use byteorder::{ByteOrder as _, LE};
use flate2::bufread::ZlibDecoder;

use super::conversion::{Conversion, SECTOR, cut_short, damaged, needs_another_file, unsupported};

const COMPRESSED: u64 = 1 << 16;
const HAS_MARKERS: u64 = 1 << 17;
/// The directory's place in a stream, whose footer then has the true header.
const AT_END: u64 = u64::MAX;
/// A grain's place on the disk, and its compressed length.
const MARKER_BYTES: u64 = 12;
const MAX_GRAIN: u64 = 16 << 20;
const MAX_DESCRIPTOR: u64 = 1 << 20;

pub(super) fn read(image: &mut Conversion) -> io::Result<()> {
    let mut header = image.read(0, SECTOR)?;
    if LE::read_u64(&header[56..]) == AT_END {
        header = image.read(image.length.saturating_sub(2 * SECTOR), SECTOR)?;
        if !header.starts_with(b"KDMV") || LE::read_u64(&header[56..]) == AT_END {
            return Err(cut_short());
        }
    }
    let word = |at: usize| LE::read_uint(&header[at..], 4);
    let sectors = |at: usize| LE::read_u64(&header[at..]).saturating_mul(SECTOR);
    let grain = sectors(20);
    let per_table = word(44);
    let is_compressed = word(8) & COMPRESSED != 0;
    if !grain.is_power_of_two() || grain > MAX_GRAIN || !(1..=512).contains(&per_table) {
        return Err(damaged("its header"));
    } else if word(4) > 3 || (is_compressed && word(8) & HAS_MARKERS == 0) {
        return Err(unsupported("is of a rare kind"));
    }
    check_descriptor(&image.read(sectors(28), sectors(36).min(MAX_DESCRIPTOR))?)?;

    let size = sectors(12);
    let span = grain * per_table;
    let tables = image.set_size(size, span)?;
    let directory = image.read(sectors(56), tables * 4)?;
    for (index, offset) in offsets(&directory) {
        let table = image.read(offset, per_table * 4)?;
        let places = offsets(&table).map(|(within, from)| (from, index * span + within * grain));
        for (from, to) in places.filter(|(_, to)| *to < size) {
            match is_compressed {
                true => read_compressed(image, from, to, grain)?,
                false => image.copy(from, to, grain)?,
            }
        }
    }
    Ok(())
}

/// The entries that are in use, each with its index. Sectors 0 and 1 stand for zeros.
fn offsets(table: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let sectors = (0..).zip(table.chunks(4).map(|entry| LE::read_uint(entry, 4)));
    sectors.filter(|(_, sector)| *sector > 1).map(|(index, sector)| (index, sector * SECTOR))
}

fn read_compressed(image: &mut Conversion, from: u64, to: u64, grain: u64) -> io::Result<()> {
    let marker = image.read(from, MARKER_BYTES)?;
    let length = LE::read_uint(&marker[8..], 4);
    if LE::read_u64(&marker) != to / SECTOR || length > 2 * grain {
        return Err(damaged("a table"));
    }
    let packed = image.read(from + MARKER_BYTES, length)?;
    image.decode(ZlibDecoder::new(&packed[..]), to, grain)
}

/// The text that says which files make up the disk. One part of a split disk has none.
fn check_descriptor(bytes: &[u8]) -> io::Result<()> {
    let text = String::from_utf8_lossy(bytes).to_lowercase();
    let lines = || text.split(['\n', '\r', '\0']).map(str::trim);
    let is_parent = |(key, value): (&str, &str)| {
        key.trim() == "parentcid" && value.trim().trim_matches('"') != "ffffffff"
    };
    let is_extent =
        |line: &&str| ["rw ", "rdonly ", "noaccess "].iter().any(|it| line.starts_with(it));
    if lines().filter_map(|line| line.split_once('=')).any(is_parent) {
        return Err(needs_another_file("a parent disk"));
    }
    match Vec::from_iter(lines().filter(is_extent))[..] {
        [extent] if extent.split_whitespace().nth(2) == Some("sparse") => Ok(()),
        _ => Err(needs_another_file("other extents")),
    }
}
