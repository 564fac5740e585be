//! What the system call filters need to know of this architecture.

use libc::*;

/// `AUDIT_ARCH_X86_64`. A call by any other convention kills the process.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// Older calls, which the C library prefers where they exist.
pub const BASIC_CALLS: &[c_long] = &[SYS_poll];
pub const EPOLL_CALLS: &[c_long] = &[SYS_epoll_wait];
pub const MAIN_THREAD_CALLS: &[c_long] =
    &[SYS_open, SYS_readlink, SYS_rename, SYS_unlink, SYS_getpgrp];

/// What a vCPU's thread asks of KVM, beside running it.
pub const VCPU_IOCTLS: &[u32] = &[KVM_GET_REGS, KVM_KVMCLOCK_CTRL];
const KVM_GET_REGS: u32 = _IOR::<kvm_bindings::kvm_regs>(kvm_bindings::KVMIO, 0x81) as u32;
const KVM_KVMCLOCK_CTRL: u32 = _IO(kvm_bindings::KVMIO, 0xad) as u32;
