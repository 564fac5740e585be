//! Hyper-V's format, as Microsoft's MS-VHDX describes it.

use std::io;

use byteorder::{ByteOrder as _, LE};
use crc::{CRC_32_ISCSI, Crc};
use uuid::{Uuid, uuid};

use super::conversion::{Conversion, SECTOR, damaged, needs_another_file, unsupported};

const HEADERS: [u64; 2] = [64 << 10, 128 << 10];
const REGION_TABLE: u64 = 192 << 10;
const TABLE_BYTES: u64 = 64 << 10;
const MIB: u64 = 1 << 20;

const BLOCK_TABLE: Uuid = uuid!("2dc27766-f623-4200-9d64-115e9bfd4a08");
const METADATA: Uuid = uuid!("8b7ca206-4790-4b9a-b8fe-575f050f886e");
const FILE_PARAMETERS: Uuid = uuid!("caa16737-fa36-4d43-b3b6-33f0aa44e76b");
const DISK_SIZE: Uuid = uuid!("2fa54224-cd1b-4876-b211-5dbed83bf4b8");
const SECTOR_SIZE: Uuid = uuid!("8141bf1d-a96f-4709-ba47-f233a8faab5f");

const HAS_PARENT: u8 = 2;
const FULLY_PRESENT: u64 = 6;
/// The block table has an entry for a bitmap after the blocks of so many bytes.
const CHUNK: u64 = SECTOR << 23;

pub(super) fn read(image: &mut Conversion) -> io::Result<()> {
    let headers = [image.read(HEADERS[0], 4096)?, image.read(HEADERS[1], 4096)?];
    let headers = headers.iter().filter(|header| is_sound(header, b"head"));
    let header = headers.max_by_key(|header| LE::read_u64(&header[8..]));
    let header = header.ok_or_else(|| damaged("its header"))?;
    if LE::read_u16(&header[66..]) != 1 {
        return Err(unsupported("has a newer version"));
    } else if header[48..64] != [0; 16] {
        let why = "it was not closed, and has a log to replay; run qemu-img check -r all on it";
        return Err(io::Error::other(why));
    }

    let regions = image.read(REGION_TABLE, TABLE_BYTES)?;
    if !is_sound(&regions, b"regi") {
        return Err(damaged("its region table"));
    }
    let region = |id| entry(&regions[16..], LE::read_u32(&regions[8..]), id).map(LE::read_u64);
    let metadata = region(METADATA)?;
    let items = image.read(metadata, TABLE_BYTES)?;
    let mut item = |id, length| {
        let entry = entry(&items[32..], LE::read_u16(&items[10..]).into(), id)?;
        image.read(metadata + LE::read_uint(entry, 4), length)
    };
    let parameters = item(FILE_PARAMETERS, 8)?;
    let size = LE::read_u64(&item(DISK_SIZE, 8)?);
    let sector = LE::read_uint(&item(SECTOR_SIZE, 4)?, 4);
    let block = LE::read_uint(&parameters, 4);
    if parameters[4] & HAS_PARENT != 0 {
        return Err(needs_another_file("a parent disk"));
    } else if sector != SECTOR {
        return Err(io::Error::other("its sectors are not of 512 bytes, as those of a guest are"));
    } else if !block.is_power_of_two() || !(MIB..=256 * MIB).contains(&block) {
        return Err(damaged("its metadata"));
    }

    let blocks = image.set_size(size, block)?;
    let place = |index: u64| (index + index / (CHUNK / block)) * 8;
    let table = image.read(region(BLOCK_TABLE)?, place(blocks.saturating_sub(1)) + 8)?;
    for index in 0..blocks {
        let entry = LE::read_u64(&table[place(index) as usize..]);
        match entry & 7 {
            0..=3 => {}
            FULLY_PRESENT if entry >= MIB => image.copy(entry / MIB * MIB, index * block, block)?,
            _ => return Err(damaged("its block table")),
        }
    }
    Ok(())
}

/// What follows the identifier, in the entry that has it.
fn entry(table: &[u8], count: u32, id: Uuid) -> io::Result<&[u8]> {
    let mut entries = table.chunks_exact(32).take(count as usize);
    let found = entries.find_map(|entry| entry.strip_prefix(&id.to_bytes_le()));
    found.ok_or_else(|| damaged("its metadata"))
}

fn is_sound(bytes: &[u8], magic: &[u8; 4]) -> bool {
    const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    let blanked = [magic, &[0; 4], &bytes[8..]].concat();
    bytes.starts_with(magic) && CRC.checksum(&blanked) == LE::read_u32(&bytes[4..])
}
