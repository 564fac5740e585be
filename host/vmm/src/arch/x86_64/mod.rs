//! x86-64: a PC without firmware, which ACPI describes.

pub mod boot;
pub mod cpu;
mod hex_bytes;
pub mod layout;
mod pci_ports;
pub mod platform;
pub mod recovery;
pub mod seccomp;
pub mod stacks;
pub mod vcpu;
mod vcpu_state;
pub mod vm;
mod xsave;
