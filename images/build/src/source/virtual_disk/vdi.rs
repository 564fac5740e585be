//! VirtualBox's format, version 1.1, fixed or dynamic.

use std::io;

use byteorder::{ByteOrder as _, LE};

use super::conversion::{Conversion, SECTOR, damaged, needs_another_file, unsupported};

pub(super) const MAGIC: &[u8] = b"\x7f\x10\xda\xbe";
const VERSION: u64 = 0x1_0001;
const DYNAMIC: u64 = 1;
const FIXED: u64 = 2;
/// This and the value above it stand for a block of zeros.
const DISCARDED: u64 = 0xffff_fffe;

pub(super) fn read(image: &mut Conversion) -> io::Result<()> {
    let header = image.read(0, SECTOR)?;
    let word = |at: usize| LE::read_uint(&header[at..], 4);
    let block = word(376);
    let block_prefix = word(380);
    if word(68) != VERSION {
        return Err(unsupported("has another version than 1.1"));
    } else if !matches!(word(76), DYNAMIC | FIXED) {
        return Err(needs_another_file("a parent disk"));
    } else if !block.is_power_of_two() || block < SECTOR || block_prefix > block {
        return Err(damaged("its header"));
    }
    let blocks = image.set_size(LE::read_u64(&header[368..]), block)?;
    if blocks > word(384) {
        return Err(damaged("its header"));
    }
    let table = image.read(word(340), blocks * 4)?;
    for (index, slot) in (0..).zip(table.chunks(4).map(|entry| LE::read_uint(entry, 4))) {
        if slot < DISCARDED {
            let from = (slot * (block + block_prefix)).saturating_add(word(344) + block_prefix);
            image.copy(from, index * block, block)?;
        }
    }
    Ok(())
}
