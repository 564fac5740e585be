//! The virtio-pci transport, and the one PCI bus that its devices are on.
//!
//! Each device is a single function with one memory BAR. It interrupts by MSI-X only.

mod bus;
mod config_space;
mod function;
mod hypervisor;
mod msix;
#[cfg(test)]
mod tests;

pub use bus::{DEVICE_NUMBERS, PciBus};
pub use config_space::BAR_SIZE;
pub use function::{PciState, PciTransport};
pub use hypervisor::{Hypervisor, MAX_VECTORS, Message};
