//! x86-64: a PC without firmware or PCI, which ACPI describes.

pub mod boot;
mod cpuid;
mod features;
mod hex_bytes;
pub mod layout;
pub mod platform;
pub mod recovery;
pub mod seccomp;
pub mod stacks;
pub mod vcpu;
mod vcpu_state;
pub mod vm;
