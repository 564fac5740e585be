//! Whoever runs a healer: a command that shows its progress, or a drive that also paces it.

use std::ops::ControlFlow;
use std::time::Instant;

use crate::os::threads::spare_cores;
use crate::protocol::HealStatus;

pub(crate) trait HealObserver {
    /// `Break` ends the work.
    fn report(&mut self, status: HealStatus) -> ControlFlow<()>;

    /// How many more threads may look over the disk.
    fn helpers(&self) -> usize {
        0
    }

    /// The guest's requests per second, if it is busy.
    fn guest_load(&mut self, _now: Instant) -> Option<u32> {
        None
    }

    /// Damage that was seen before this needs no further run: the daemon has seen it too, and
    /// no longer recalls the disk as whole.
    fn run_begins(&mut self) {}
}

impl<F: FnMut(&HealStatus)> HealObserver for F {
    fn helpers(&self) -> usize {
        spare_cores()
    }

    fn report(&mut self, status: HealStatus) -> ControlFlow<()> {
        self(&status);
        ControlFlow::Continue(())
    }
}
