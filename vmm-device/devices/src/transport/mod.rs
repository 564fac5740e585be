//! The ways in which a driver reaches a virtio device of this process: virtio-mmio and virtio-pci.
//!
//! Any access, of any size and in any order, is safe. One that the specification does not allow is
//! ignored, and reads as zero. What the driver has negotiated cannot change under an active device.

mod common;
mod interrupt;
pub mod mmio;
pub mod pci;
mod saved;
#[cfg(test)]
mod testing;

pub use saved::TransportState;
