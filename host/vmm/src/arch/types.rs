//! The values that cross the boundary, and that are the same on each architecture.

use std::fmt;

/// Where one virtio device is.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u64,
    pub irq: u32,
}

/// Where the guest finds its virtio devices.
#[derive(Clone, Copy)]
pub enum VirtioLayout<'a> {
    Mmio(&'a [Slot]),
    Pci,
}

/// What the monitor randomizes in a kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Kaslr {
    Off,
    Base,
    BaseAndFunctions,
}

/// Why the recovery VM has left KVM, other than for its disk.
pub enum RecoveryExit<'a> {
    WaitsForDisk,
    /// A part of the reason why it fails.
    Message(&'a [u8]),
    Done,
    Failed,
    Crashed(String),
}

/// How a guest ends its VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    PowerOff,
    Reboot,
    /// By a fault that the processor cannot deliver, which this names.
    Fault(&'static str),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerOff => write!(f, "the guest has powered off"),
            Self::Reboot => write!(f, "the guest has rebooted, which ends a microVM"),
            Self::Fault(fault) => write!(f, "the guest has reset by {fault}, which ends a microVM"),
        }
    }
}
