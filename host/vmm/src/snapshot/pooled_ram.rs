//! RAM that is a private mapping of the daemon's pool, so that clones share what they only read.

use std::sync::Arc;

use rekindle_devices::virtio::GuestRam;
use rekindle_disk::drive::Release;
use rekindle_disk::page_pool::Segment;

use super::Userfault;
use crate::config::{HugePages, MachineConfig};
use crate::memory::map_ram;

/// `None` if the machine, the daemon or the kernel does not allow it. All of it is missing at first.
pub fn map_pooled_ram(
    release: &mut Release,
    machine: &MachineConfig,
) -> Option<(GuestRam, Userfault, Arc<Segment>)> {
    if machine.huge_pages != HugePages::None || machine.shares_memory {
        return None;
    }
    let (file, segment) = release.pooled_memory()?;
    let memory = map_ram(machine, file.into()).ok()?;
    let faults = Userfault::register_pooled(&memory).ok()?;
    Some((memory, faults, segment))
}
