//! What a PCI device asks of the hypervisor, so that its notifications and interrupts stop no vCPU.

use std::io;

use vmm_sys_util::eventfd::EventFd;

/// Of one device: one for each queue, and one for its configuration.
pub const MAX_VECTORS: usize = 8;

/// An interrupt, as the guest has described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub address: u64,
    pub data: u32,
}

/// The addresses and messages are the guest's choice, so any call may fail.
pub trait Hypervisor: Send {
    /// Sends `message` for each signal of `line`, and at once if it has been signalled already.
    fn connect_vector(&self, vector: usize, line: &EventFd, message: Message) -> io::Result<()>;

    fn disconnect_vector(&self, vector: usize, line: &EventFd);

    /// Signals `kick` for each write of the guest to `address`.
    fn connect_kick(&self, address: u64, kick: &EventFd) -> io::Result<()>;

    fn disconnect_kick(&self, address: u64, kick: &EventFd);
}
