//! A function's configuration space: 256 bytes, of which the guest can change only some bits.

use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};

use crate::virtio::read_space;

/// The BAR has a page for each of these.
pub(super) const COMMON: u64 = 0;
pub(super) const ISR: u64 = 0x1000;
pub(super) const DEVICE: u64 = 0x2000;
pub(super) const NOTIFY: u64 = 0x3000;
pub(super) const MSIX_TABLE: u64 = 0x4000;
pub(super) const MSIX_PENDING: u64 = 0x5000;
pub(super) const PAGE: u64 = 0x1000;
pub const BAR_SIZE: u64 = 0x8000;
/// From one queue's address for notifications to the next.
pub(super) const NOTIFY_STRIDE: u64 = 4;

const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS: usize = 0x08;
const BAR: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
/// Each capability starts at a multiple of this.
const CAPABILITY_BYTES: usize = 0x18;
const MSIX: usize = 0x40;
/// `VIRTIO_PCI_CAP_PCI_CFG`, through which firmware can reach the BAR without mapping it.
const WINDOW: usize = MSIX + 5 * CAPABILITY_BYTES;
pub(super) const WINDOW_DATA: usize = WINDOW + 16;

const MEMORY_ENABLED: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const INTX_DISABLED: u32 = 1 << 10;
const HAS_CAPABILITIES: u8 = 1 << 4;
const MSIX_ID: u8 = 0x11;
const MSIX_MASKED: u32 = 1 << 30;
const MSIX_ENABLED: u32 = 1 << 31;
const VENDOR_CAPABILITY_ID: u8 = 0x09;
const VIRTIO_VENDOR: u32 = 0x1af4;
const FIRST_MODERN_DEVICE: u32 = 0x1040;

pub(super) struct ConfigSpace {
    pub bytes: [u8; 256],
    writable: [u8; 256],
}

impl ConfigSpace {
    fn new(vendor: u32, device: u32, class_and_revision: u32) -> Self {
        let mut space = Self { bytes: [0; 256], writable: [0; 256] };
        space.define(0, device << 16 | vendor, 0);
        space.define(CLASS, class_and_revision, 0);
        space
    }

    /// With the ID that Intel has set aside for virtual machines.
    pub fn host_bridge() -> Self {
        Self::new(0x8086, 0x0d57, 0x0600_0000)
    }

    pub fn virtio(device_type: u32, vectors: usize, bar: u32) -> Self {
        let class = match device_type {
            VIRTIO_ID_NET => 0x0200,
            VIRTIO_ID_BLOCK => 0x0180,
            _ => 0xff00,
        };
        let device = FIRST_MODERN_DEVICE + device_type;
        let mut space = Self::new(VIRTIO_VENDOR, device, class << 16 | 1);
        space.define(COMMAND, 0, MEMORY_ENABLED | BUS_MASTER | INTX_DISABLED);
        space.bytes[STATUS] = HAS_CAPABILITIES;
        space.define(BAR, bar, !(BAR_SIZE as u32 - 1));
        space.define(SUBSYSTEM, device << 16 | VIRTIO_VENDOR, 0);
        space.define(INTERRUPT_LINE, 0, 0xff);
        space.bytes[CAPABILITIES] = MSIX as u8;
        let header = [MSIX_ID, (MSIX + CAPABILITY_BYTES) as u8, vectors as u8 - 1, 0];
        space.define(MSIX, u32::from_le_bytes(header), MSIX_ENABLED | MSIX_MASKED);
        space.define(MSIX + 4, MSIX_TABLE as u32, 0);
        space.define(MSIX + 8, MSIX_PENDING as u32, 0);

        // In the order of their types, which count from 1.
        let structures = [(COMMON, 0x38), (NOTIFY, PAGE), (ISR, 1), (DEVICE, PAGE), (0, 0)];
        for (kind, (offset, len)) in (1..).zip(structures) {
            let at = MSIX + usize::from(kind) * CAPABILITY_BYTES;
            let next = if at == WINDOW { 0 } else { (at + CAPABILITY_BYTES) as u8 };
            let size = if at == WINDOW || offset == NOTIFY { 20 } else { 16 };
            let writable = if at == WINDOW { u32::MAX } else { 0 };
            space.define(at, u32::from_le_bytes([VENDOR_CAPABILITY_ID, next, size, kind]), 0);
            space.define(at + 4, 0, writable & 0xff);
            space.define(at + 8, offset as u32, writable);
            space.define(at + 12, len as u32, writable);
            space.define(
                at + 16,
                if offset == NOTIFY { NOTIFY_STRIDE as u32 } else { 0 },
                writable,
            );
        }
        space
    }

    fn define(&mut self, at: usize, value: u32, writable: u32) {
        self.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
    }

    fn word(&self, at: usize) -> u32 {
        let mut word = [0; 4];
        self.read(at, &mut word);
        u32::from_le_bytes(word)
    }

    pub fn read(&self, at: usize, data: &mut [u8]) {
        read_space(&self.bytes, at as u64, data);
    }

    pub fn write(&mut self, at: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(self.writable).skip(at).zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }

    /// Where the BAR is, while the guest has it enabled.
    pub fn bar(&self) -> Option<u64> {
        (self.word(COMMAND) & MEMORY_ENABLED != 0).then(|| self.word(BAR).into())
    }

    pub fn sends_messages(&self) -> bool {
        self.word(MSIX) & (MSIX_ENABLED | MSIX_MASKED) == MSIX_ENABLED
    }

    /// The offset in the BAR and the length for which [`WINDOW_DATA`] stands, if they are valid.
    pub fn window(&self) -> Option<(u64, usize)> {
        let [bar, offset, len] = [4, 8, 12].map(|field| self.word(WINDOW + field));
        (bar == 0 && matches!(len, 1 | 2 | 4)).then_some((offset.into(), len as usize))
    }
}
