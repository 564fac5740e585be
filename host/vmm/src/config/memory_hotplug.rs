//! `/hotplug/memory`: RAM that the guest can be given, and asked to give back, while it runs.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ensure};

const MIN_BLOCK_MIB: u32 = 2;
const MIN_SLOT_MIB: u32 = 128;
const MAX_TOTAL_MIB: u32 = 512 << 10;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryHotplugConfig {
    pub total_size_mib: u32,
    #[serde(default = "min_block_mib")]
    pub block_size_mib: u32,
    #[serde(default = "min_slot_mib")]
    pub slot_size_mib: u32,
}

fn min_block_mib() -> u32 {
    MIN_BLOCK_MIB
}

fn min_slot_mib() -> u32 {
    MIN_SLOT_MIB
}

impl MemoryHotplugConfig {
    pub(super) fn check(self) -> Result<(), Error> {
        let Self { total_size_mib: total, block_size_mib: block, slot_size_mib: slot } = self;
        ensure!(
            block >= MIN_BLOCK_MIB && block.is_power_of_two(),
            "`block_size_mib` must be a power of two, and at least {MIN_BLOCK_MIB}"
        );
        ensure!(
            slot >= MIN_SLOT_MIB && slot.is_multiple_of(block),
            "`slot_size_mib` must be a multiple of `block_size_mib`, and at least {MIN_SLOT_MIB}"
        );
        ensure!(
            total > 0 && total.is_multiple_of(slot),
            "`total_size_mib` must be one or more times the `slot_size_mib` of {slot}"
        );
        Ok(())
    }

    pub(super) fn check_room(self) -> Result<(), Error> {
        ensure!(
            self.total_size_mib <= MAX_TOTAL_MIB,
            "the `total_size_mib` of memory hot-plug is over {MAX_TOTAL_MIB}"
        );
        Ok(())
    }
}
