//! Guest RAM before anything else can reach it, when it can be filled like any other bytes.

use rekindle_devices::virtio::GuestRam;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::config::MachineConfig;
use crate::error::Error;
use crate::memory::allocate_ram;

pub struct FreshRam(GuestRam);

impl FreshRam {
    pub fn new(machine: &MachineConfig) -> Result<Self, Error> {
        allocate_ram(machine).map(Self)
    }

    /// The first region.
    #[allow(unsafe_code)]
    pub fn low(&mut self) -> &mut [u8] {
        let Some(region) = self.0.iter().next() else { return &mut [] };
        // SAFETY: The region is one readable and writable mapping that lives as long as `self`. It
        // was made for `self`, and no guest, device or other process gets it before `share`.
        unsafe { std::slice::from_raw_parts_mut(region.as_ptr(), region.len() as usize) }
    }

    pub fn share(self) -> GuestRam {
        self.0
    }
}
