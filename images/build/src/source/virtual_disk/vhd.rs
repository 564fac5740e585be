//! Microsoft's Virtual Hard Disk, fixed or dynamic.

use std::io;

use byteorder::{BE, ByteOrder as _};

use super::conversion::{Conversion, SECTOR, cut_short, damaged, needs_another_file};

pub(super) const MAGIC: &[u8] = b"conectix";
const FIXED: u32 = 2;
const DYNAMIC: u32 = 3;
const DIFFERENCING: u32 = 4;
const UNUSED: u32 = u32::MAX;

/// The footer in the last 512 bytes of a file. Early versions of Virtual PC wrote one byte less.
pub(super) fn footer_in(tail: &[u8]) -> Option<&[u8]> {
    let tail = tail.last_chunk::<512>()?;
    [&tail[..], &tail[1..]].into_iter().find(|footer| footer.starts_with(MAGIC))
}

pub(super) fn read(image: &mut Conversion) -> io::Result<()> {
    let tail = image.read(image.length.saturating_sub(SECTOR), SECTOR)?;
    let footer = footer_in(&tail).ok_or_else(cut_short)?;
    if !has_checksum_at(footer, 64) {
        return Err(damaged("its footer"));
    }
    let size = BE::read_u64(&footer[48..]);
    match BE::read_u32(&footer[60..]) {
        FIXED if size > image.length - footer.len() as u64 => Err(cut_short()),
        FIXED => image.set_size(size, SECTOR).and_then(|_| image.copy(0, 0, size)),
        DYNAMIC => read_dynamic(image, BE::read_u64(&footer[16..]), size),
        DIFFERENCING => Err(needs_another_file("a parent disk")),
        _ => Err(damaged("its footer")),
    }
}

fn read_dynamic(image: &mut Conversion, offset: u64, size: u64) -> io::Result<()> {
    let header = image.read(offset, 1024)?;
    let block = BE::read_uint(&header[32..], 4);
    let is_sound = header.starts_with(b"cxsparse") && has_checksum_at(&header, 36);
    if !is_sound || !block.is_power_of_two() || block < SECTOR {
        return Err(damaged("its header"));
    }
    let blocks = image.set_size(size, block)?;
    if blocks > BE::read_u32(&header[28..]).into() {
        return Err(damaged("its header"));
    }
    // It says which sectors were written. In a disk with no parent, the others hold zeros.
    let bitmap = (block / SECTOR).div_ceil(8).next_multiple_of(SECTOR);
    let table = image.read(BE::read_u64(&header[16..]), blocks * 4)?;
    for (index, sector) in (0..).zip(table.chunks(4).map(BE::read_u32)) {
        if sector != UNUSED {
            image.copy(u64::from(sector) * SECTOR + bitmap, index * block, block)?;
        }
    }
    Ok(())
}

fn has_checksum_at(bytes: &[u8], at: usize) -> bool {
    let others = bytes[..at].iter().chain(&bytes[at + 4..]);
    !others.map(|&byte| u32::from(byte)).sum::<u32>() == BE::read_u32(&bytes[at..])
}
