//! QEMU's format, versions 2 and 3, as `docs/interop/qcow2` in its source describes it.

use std::io;

use byteorder::{BE, ByteOrder as _};
use flate2::bufread::DeflateDecoder;

use super::conversion::{Conversion, SECTOR, cut_short, damaged, needs_another_file, unsupported};

/// Only its reference counts are stale, and reading needs none.
const DIRTY: u64 = 1;
const CORRUPT: u64 = 2;
const EXTERNAL_DATA: u64 = 4;
const OTHER_COMPRESSION: u64 = 8;
const EXTENDED_L2: u64 = 16;

const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const READS_AS_ZEROS: u64 = 1;
const SUBCLUSTERS: u64 = 32;

struct Header {
    cluster_bits: u32,
    is_zstd: bool,
}

pub(super) fn read(image: &mut Conversion) -> io::Result<()> {
    let bytes = image.read(0, 112)?;
    let version = BE::read_u32(&bytes[4..]);
    let features = if version == 2 { 0 } else { BE::read_u64(&bytes[72..]) };
    let compression = if features & OTHER_COMPRESSION == 0 { 0 } else { bytes[104] };
    let header = Header { cluster_bits: BE::read_u32(&bytes[20..]), is_zstd: compression == 1 };
    let known = DIRTY | CORRUPT | EXTERNAL_DATA | OTHER_COMPRESSION | EXTENDED_L2;
    if BE::read_u64(&bytes[8..]) != 0 {
        return Err(needs_another_file("a backing file"));
    } else if features & EXTERNAL_DATA != 0 {
        return Err(needs_another_file("an external data file"));
    } else if BE::read_u32(&bytes[32..]) != 0 {
        return Err(unsupported("is encrypted"));
    } else if version > 3 || features & !known != 0 || compression > 1 {
        return Err(unsupported("has a newer feature"));
    } else if features & CORRUPT != 0 {
        return Err(io::Error::other("it is marked as corrupt; run qemu-img check -r all on it"));
    } else if !(9..=21).contains(&header.cluster_bits) {
        return Err(damaged("its header"));
    }

    let cluster = 1 << header.cluster_bits;
    let entry_size = if features & EXTENDED_L2 != 0 { 16 } else { 8 };
    let span = cluster / entry_size * cluster;
    let size = BE::read_u64(&bytes[24..]);
    let tables = image.set_size(size, span)?;
    if tables > BE::read_u32(&bytes[36..]).into() {
        return Err(damaged("its header"));
    }
    let l1 = image.read(BE::read_u64(&bytes[40..]), tables * 8)?;
    for (start, entry) in (0..).step_by(span as usize).zip(l1.chunks(8)) {
        let offset = header.offset_in(BE::read_u64(entry))?;
        if offset == 0 {
            continue;
        }
        let l2 = image.read(offset, cluster)?;
        for (to, entry) in (start..size).step_by(cluster as usize).zip(l2.chunks(entry_size as _)) {
            header.read_cluster(image, entry, to)?;
        }
    }
    Ok(())
}

impl Header {
    fn offset_in(&self, entry: u64) -> io::Result<u64> {
        let offset = Some(entry & OFFSET).filter(|it| it.trailing_zeros() >= self.cluster_bits);
        offset.ok_or_else(|| damaged("a table"))
    }

    fn read_cluster(&self, image: &mut Conversion, bytes: &[u8], to: u64) -> io::Result<()> {
        let cluster = 1 << self.cluster_bits;
        let entry = BE::read_u64(bytes);
        if entry & COMPRESSED != 0 {
            return self.read_compressed(image, entry, to);
        }
        let from = self.offset_in(entry)?;
        match bytes.get(12..16).map(BE::read_u32) {
            _ if from == 0 => Ok(()),
            None if entry & READS_AS_ZEROS != 0 => Ok(()),
            None | Some(u32::MAX) => image.copy(from, to, cluster),
            Some(allocated) => {
                let part = cluster / SUBCLUSTERS;
                let mut present = (0..SUBCLUSTERS).filter(|index| allocated >> index & 1 != 0);
                present
                    .try_for_each(|index| image.copy(from + index * part, to + index * part, part))
            }
        }
    }

    fn read_compressed(&self, image: &mut Conversion, entry: u64, to: u64) -> io::Result<()> {
        let cluster = 1 << self.cluster_bits;
        let offset_bits = 70 - self.cluster_bits;
        let from = entry & ((1 << offset_bits) - 1);
        let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
        // The data ends somewhere in the last sector, and so may the file.
        let end = (from / SECTOR + sectors) * SECTOR;
        if end - SECTOR >= image.length || from >= image.length {
            return Err(cut_short());
        }
        let packed = image.read(from, end.min(image.length) - from)?;
        image.refund(SECTOR.min(packed.len() as u64));
        match self.is_zstd {
            true => {
                image.decode(zstd::Decoder::with_buffer(&packed[..])?.single_frame(), to, cluster)
            }
            false => image.decode(DeflateDecoder::new(&packed[..]), to, cluster),
        }
    }
}
