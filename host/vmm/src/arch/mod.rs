//! All that depends on the processor's architecture. Another one is a folder beside `x86_64` that
//! gives the items below, with the same public methods.
//!
//! The rest of the monitor names no register, I/O port or KVM structure of one architecture, and
//! `tests/arch_boundary.rs` checks that. Nothing in here knows of threads, the API or the main loop.

mod types;
#[cfg(target_arch = "x86_64")]
mod x86_64;

pub use types::{Kaslr, RecoveryExit, Slot, Stop, VirtioLayout};
#[cfg(target_arch = "x86_64")]
use x86_64 as target;

/// Where RAM and the devices are, and the devices' interrupt lines.
pub use target::layout;

/// Linux's boot protocol: first the kernel and the initrd, then the description of the machine.
pub use target::boot::{DEFAULT_KERNEL_ARGUMENTS, load_kernel, write_boot_tables};

/// What KVM needs of each VM, the interrupt controllers and timer, and their state with the vCPUs'.
pub use target::vm::{VmState, create_interrupt_controllers, line_routes, prepare_vm};

/// What the process must ask for before its sandbox and its first vCPU.
pub use target::cpu::allow_extended_state;

/// A vCPU, and the set of them that boots a kernel with a CPU template applied.
pub use target::vcpu::{Vcpu, boot_vcpus};

/// The devices that only this architecture has. They get each exit that is not a memory access.
pub use target::platform::{PlatformDevices, PlatformState};

/// How the recovery VM starts, and what its exits mean.
pub use target::recovery;

/// For kernel patches: where a paused vCPU will go on, and the filler for unused code.
pub use target::stacks::{Position, TRAP};

/// The audit architecture, and the system calls and ioctls that other architectures lack.
pub use target::seccomp;

#[cfg(test)]
pub use target::stacks::Stack;
