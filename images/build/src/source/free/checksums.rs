//! The checksums of ext4's superblock, group descriptors and block bitmaps.

use byteorder::{ByteOrder as _, LE};
use crc::{Algorithm, CRC_16_MODBUS, CRC_32_ISCSI, Crc};

const INCOMPAT_CSUM_SEED: u64 = 0x2000;
const RO_GDT_CSUM: u64 = 0x10;
const RO_METADATA_CSUM: u64 = 0x400;
/// Where a descriptor has its own checksum.
const DESCRIPTOR_SUM: usize = 0x1e;

/// ext4 chains its sums, and so never inverts one.
static CRC32C: Crc<u32> = Crc::<u32>::new(&Algorithm { xorout: 0, ..CRC_32_ISCSI });
static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_MODBUS);

pub(super) enum Checksums {
    None,
    /// `gdt_csum`.
    Descriptors {
        uuid: Vec<u8>,
    },
    /// `metadata_csum`.
    All {
        seed: u32,
    },
}

impl Checksums {
    pub fn of(superblock: &[u8; 1024]) -> Self {
        let incompat = LE::read_uint(&superblock[0x60..], 4);
        let ro = LE::read_uint(&superblock[0x64..], 4);
        let uuid = &superblock[0x68..0x78];
        match (ro & RO_METADATA_CSUM, ro & RO_GDT_CSUM, incompat & INCOMPAT_CSUM_SEED) {
            (0, 0, _) => Self::None,
            (0, ..) => Self::Descriptors { uuid: uuid.to_vec() },
            (.., 0) => Self::All { seed: crc32c(u32::MAX, &[uuid]) },
            _ => Self::All { seed: LE::read_uint(&superblock[0x270..], 4) as u32 },
        }
    }

    pub fn match_superblock(&self, superblock: &[u8; 1024]) -> bool {
        let (covered, sum) = superblock.split_at(0x3fc);
        !matches!(self, Self::All { .. }) || crc32c(u32::MAX, &[covered]).to_le_bytes() == sum
    }

    pub fn match_descriptor(&self, group: u64, descriptor: &[u8]) -> bool {
        let group = (group as u32).to_le_bytes();
        let before = &descriptor[..DESCRIPTOR_SUM];
        let after = &descriptor[DESCRIPTOR_SUM + 2..];
        let sum = match self {
            Self::None => return true,
            Self::Descriptors { uuid } => {
                CRC16.checksum(&[uuid, &group[..], before, after].concat())
            }
            Self::All { seed } => crc32c(*seed, &[&group, before, &[0; 2], after]) as u16,
        };
        u64::from(sum) == LE::read_uint(&descriptor[DESCRIPTOR_SUM..], 2)
    }

    /// A short descriptor has only the lower half of the sum.
    pub fn match_bitmap(&self, descriptor: &[u8], bitmap: &[u8]) -> bool {
        let Self::All { seed } = self else { return true };
        let sum = crc32c(*seed, &[bitmap]).to_le_bytes();
        descriptor[0x18..0x1a] == sum[..2]
            && descriptor.get(0x38..0x3a).is_none_or(|upper| upper == &sum[2..])
    }
}

fn crc32c(seed: u32, parts: &[&[u8]]) -> u32 {
    // The crate takes a first value unreflected.
    let mut digest = CRC32C.digest_with_initial(seed.reverse_bits());
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize()
}
