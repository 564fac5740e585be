//! What this host can offer a guest.

use std::arch::x86_64::__cpuid_count;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Cap, Kvm};

use super::flags;
use super::leaves::{self, AMD_CACHES, BRAND, EXTENDED_LEAVES, LEGACY_CACHES, Leaf};
use crate::error::{Context, Error};

const AMX: &str =
    "tile_config_state tile_data_state amx_tile amx_int8 amx_bf16 amx_fp16 amx_complex";
const MAX_CACHES: u32 = 8;

/// Lets guests use AMX, whose registers outgrow 4 KiB. Linux takes this only before the first vCPU.
#[expect(unsafe_code)]
pub fn allow_extended_state() {
    const ARCH_REQ_XCOMP_GUEST_PERM: libc::c_long = 0x1025;
    const TILE_DATA: libc::c_long = 18;
    // It fails where the processor or the kernel has no AMX, and then KVM offers none.
    // SAFETY: This request takes a number, and involves no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_GUEST_PERM, TILE_DATA) };
}

pub fn host_leaves(kvm: &Kvm) -> Result<Vec<Leaf>, Error> {
    let list = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM cannot list CPUID")?;
    let mut leaves = complete(list.as_slice().to_vec(), |function, index| {
        let found = __cpuid_count(function, index);
        [found.eax, found.ebx, found.ecx, found.edx]
    });
    flags::set(&mut leaves, "tsc_deadline_timer", kvm.check_extension(Cap::TscDeadlineTimer));
    Ok(leaves)
}

/// For a VM with no interrupt controllers, which KVM does not allow these features.
pub fn without_apic(mut leaves: Vec<Leaf>) -> Vec<Leaf> {
    flags::set(&mut leaves, "x2apic tsc_deadline_timer kvm_pv_unhalt", false);
    leaves
}

/// KVM leaves out the brand, and some kernels the caches, so those come from the `processor` itself.
pub(super) fn complete(
    mut leaves: Vec<Leaf>,
    processor: impl Fn(u32, u32) -> [u32; 4],
) -> Vec<Leaf> {
    for leaf in &mut leaves {
        if BRAND.contains(&leaf.function) || LEGACY_CACHES.contains(&leaf.function) {
            leaves::set_registers(leaf, processor(leaf.function, 0));
        }
    }
    if processor(EXTENDED_LEAVES, 0)[0] >= AMD_CACHES {
        leaves.retain(|leaf| leaf.function != AMD_CACHES);
        for index in 0..MAX_CACHES {
            let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
            let mut leaf = Leaf { function: AMD_CACHES, index, flags, ..Leaf::default() };
            leaves::set_registers(&mut leaf, processor(AMD_CACHES, index));
            leaves.push(leaf);
            // A type of zero ends the list.
            if leaf.eax & 0x1f == 0 {
                break;
            }
        }
    }
    // Linux 5.17 to 6.3 list half of AMX to a process that may not use it, which crashes a guest.
    if !flags::has(&leaves, "tile_config_state tile_data_state") {
        flags::set(&mut leaves, AMX, false);
    }
    // Older kernels leave it out of the list.
    flags::set(&mut leaves, "hypervisor", true);
    leaves
}
