//! The recovery VM starts in long mode. It waits by `hlt`, and reports on two I/O ports.

use kvm_bindings::CpuId;
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use rekindle_devices::virtio::GuestRam;
use rekindle_handover::{DONE, EXIT_PORT, MESSAGE_PORT};
use vm_memory::{Bytes, GuestAddress};

use super::boot::long_mode;
use super::{cpu, layout};
use crate::arch::RecoveryExit;
use crate::error::{Context, Error};

/// `vm` has no interrupt controllers, so a vCPU that waits leaves KVM.
pub fn create_vcpu(kvm: &Kvm, vm: &VmFd, memory: &GuestRam, entry: u64) -> Result<VcpuFd, Error> {
    let failure = "cannot set up the recovery VM";
    memory.write_slice(&long_mode::gdt(), GuestAddress(layout::GDT)).context(failure)?;
    memory
        .write_slice(&long_mode::page_tables(), GuestAddress(layout::PAGE_TABLES))
        .context(failure)?;
    let vcpu = vm.create_vcpu(0).context(failure)?;
    let leaves = cpu::without_apic(cpu::host_leaves(kvm)?);
    vcpu.set_cpuid2(&CpuId::from_entries(&leaves).context(failure)?).context(failure)?;
    long_mode::enter_at(&vcpu, entry).context(failure)?;
    Ok(vcpu)
}

pub fn decode_exit(exit: VcpuExit<'_>) -> RecoveryExit<'_> {
    match exit {
        VcpuExit::Hlt => RecoveryExit::WaitsForDisk,
        VcpuExit::IoOut(MESSAGE_PORT, text) => RecoveryExit::Message(text),
        VcpuExit::IoOut(EXIT_PORT, [DONE]) => RecoveryExit::Done,
        VcpuExit::IoOut(EXIT_PORT, _) => RecoveryExit::Failed,
        VcpuExit::Shutdown => RecoveryExit::Crashed("ended by a triple fault".into()),
        exit => RecoveryExit::Crashed(format!("failed: KVM reports {exit:x?}")),
    }
}
