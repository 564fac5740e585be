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

    /// Linux 5.10 has 509 of them. Without this check, the guest would stop short of the total.
    pub fn check_slots(self, free_slots: usize) -> Result<(), Error> {
        let needed = (self.total_size_mib / self.slot_size_mib) as usize;
        ensure!(
            needed <= free_slots,
            "memory hot-plug needs {needed} memory slots, and KVM has {free_slots} left; \
             raise `slot_size_mib`"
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_slot_needs_one_of_kvms() {
        let config = |slot_size_mib| MemoryHotplugConfig {
            total_size_mib: 64 << 10,
            block_size_mib: 2,
            slot_size_mib,
        };
        assert!(config(128).check_slots(512).is_ok() && config(256).check_slots(508).is_ok());
        let refusal = config(128).check_slots(511).unwrap_err().to_string();
        assert!(refusal.contains("needs 512 memory slots, and KVM has 511 left"), "{refusal}");
    }
}
