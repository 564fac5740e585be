//! What a block device tells its driver: its features, its limits and its configuration space.

use std::mem::offset_of;

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_WRITE_ZEROES,
    virtio_blk_config,
};

use crate::queue::{self, MAX_SEGMENTS};

pub(super) const SECTOR: u64 = 512;
const SERIAL_LEN: usize = 20;

const MAX_SEGMENT_BYTES: u32 = 1 << 20;
/// The largest read or write. It bounds how long one request can hold up a reset.
pub(super) const MAX_TRANSFER_BYTES: u64 = 128 << 20;
pub(super) const MAX_ZERO_BYTES: u64 = 1 << 30;

/// Firecracker's cache types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Cache {
    /// The guest is told of no cache and so never flushes. A crash of the host can lose any write.
    #[default]
    Unsafe,
    /// The guest's flushes reach the disk. A driver that cannot flush gets write-through.
    Writeback,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// What the guest reads as the drive's ID: the first 20 bytes.
    pub serial: String,
    pub cache: Cache,
}

/// What a driver can learn about a device. Only the capacity ever changes.
#[derive(Clone, Debug)]
pub struct DiskProperties {
    /// In bytes.
    pub(crate) capacity: u64,
    pub(crate) read_only: bool,
    pub(super) queues: u16,
    pub(super) cache: Cache,
    pub(crate) serial: [u8; SERIAL_LEN],
}

impl DiskProperties {
    pub(super) fn new(capacity: u64, read_only: bool, settings: &Settings, queues: u16) -> Self {
        let mut serial = [0; SERIAL_LEN];
        crate::virtio::read_space(settings.serial.as_bytes(), 0, &mut serial);
        Self { capacity, read_only, queues, cache: settings.cache, serial }
    }

    pub fn features(&self) -> u64 {
        [
            (VIRTIO_BLK_F_SIZE_MAX, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_BLK_SIZE, true),
            (VIRTIO_BLK_F_MQ, self.queues > 1),
            (VIRTIO_BLK_F_FLUSH, self.cache == Cache::Writeback),
            (VIRTIO_BLK_F_RO, self.read_only),
            (VIRTIO_BLK_F_DISCARD, !self.read_only),
            (VIRTIO_BLK_F_WRITE_ZEROES, !self.read_only),
        ]
        .into_iter()
        .fold(queue::FEATURES, |features, (bit, offered)| features | u64::from(offered) << bit)
    }

    /// Fills `data` from the configuration space.
    pub fn read_config(&self, offset: u64, data: &mut [u8]) {
        let mut space = [0; size_of::<virtio_blk_config>()];
        macro_rules! set {
            ($field:ident, $value:expr) => {{
                let bytes = $value.to_le_bytes();
                space[offset_of!(virtio_blk_config, $field)..][..bytes.len()]
                    .copy_from_slice(&bytes);
            }};
        }
        let zero_sectors = (MAX_ZERO_BYTES / SECTOR) as u32;
        set!(capacity, self.capacity / SECTOR);
        set!(size_max, MAX_SEGMENT_BYTES);
        set!(seg_max, MAX_SEGMENTS);
        set!(blk_size, SECTOR as u32);
        set!(num_queues, self.queues);
        set!(max_discard_sectors, zero_sectors);
        set!(max_discard_seg, 1u32);
        set!(discard_sector_alignment, (4096 / SECTOR) as u32);
        set!(max_write_zeroes_sectors, zero_sectors);
        set!(max_write_zeroes_seg, 1u32);
        set!(write_zeroes_may_unmap, 1u8);
        crate::virtio::read_space(&space, offset, data);
    }
}
