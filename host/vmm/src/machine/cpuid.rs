//! What CPUID tells a guest: all that KVM supports, in one package with a core for each vCPU.
//!
//! KVM's list describes the host's topology, so each leaf that mentions one is rewritten.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

use crate::error::{Context, Error};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const TSC_DEADLINE_BIT: u32 = 24;
const HYPERVISOR_BIT: u32 = 31;
const MANY_CORES_BIT: u32 = 28;

pub fn supported(kvm: &Kvm) -> Result<Vec<kvm_cpuid_entry2>, Error> {
    let list = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM cannot list CPUID")?;
    let mut leaves = list.as_slice().to_vec();
    // Older kernels leave these two out of the list.
    for leaf in leaves.iter_mut().filter(|leaf| leaf.function == FEATURES) {
        set(&mut leaf.ecx, HYPERVISOR_BIT, 1, 1);
        set(&mut leaf.ecx, TSC_DEADLINE_BIT, 1, kvm.check_extension(Cap::TscDeadlineTimer).into());
    }
    Ok(leaves)
}

pub fn for_vcpu(supported: &[kvm_cpuid_entry2], index: u8, count: u8) -> Result<CpuId, Error> {
    let (apic_id, cores) = (u32::from(index), u32::from(count));
    let core_bits = cores.next_power_of_two().ilog2();
    let is_intel =
        supported.iter().any(|leaf| leaf.function == 0 && leaf.ebx.to_le_bytes() == *b"Genu");
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied() {
        match leaf.function {
            FEATURES => {
                set(&mut leaf.ebx, 24, 8, apic_id);
                set(&mut leaf.ebx, 16, 8, 1 << core_bits);
                set(&mut leaf.edx, MANY_CORES_BIT, 1, (cores > 1).into());
            }
            // A type of zero ends the list of caches.
            INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                let is_shared = leaf.eax >> 5 & 7 >= 3;
                set(&mut leaf.eax, 14, 12, if is_shared { (1 << core_bits) - 1 } else { 0 });
                if leaf.function == INTEL_CACHES {
                    set(&mut leaf.eax, 26, 6, (1 << core_bits) - 1);
                }
            }
            PERFORMANCE_COUNTERS => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            function if TOPOLOGY.contains(&function) => {
                if leaf.index == 0 {
                    leaves.extend(topology_levels(function, apic_id, cores, core_bits));
                }
                continue;
            }
            AMD_SIZES if !is_intel => {
                set(&mut leaf.ecx, 0, 8, cores - 1);
                set(&mut leaf.ecx, 12, 4, core_bits);
            }
            AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (apic_id, apic_id, 0),
            _ => {}
        }
        leaves.push(leaf);
    }
    CpuId::from_entries(&leaves).context("CPUID has too many leaves")
}

/// Threads, cores, and the end of the list.
fn topology_levels(
    function: u32,
    apic_id: u32,
    cores: u32,
    core_bits: u32,
) -> [kvm_cpuid_entry2; 3] {
    [(0, 1, 0, 1), (1, 2, core_bits, cores), (2, 0, 0, 0)].map(|(index, kind, id_bits, members)| {
        kvm_cpuid_entry2 {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: id_bits,
            ebx: members,
            ecx: kind << 8 | index,
            edx: apic_id,
            ..Default::default()
        }
    })
}

/// Replaces `width` bits of `register`, from bit `at` upward.
fn set(register: &mut u32, at: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << at;
    *register = *register & !mask | value << at & mask;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_topology_is_replaced() {
        let leaf = |function, index, eax, ebx| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx,
            ..Default::default()
        };
        let host = [
            leaf(FEATURES, 0, 0, 0x7f80_0800),
            leaf(INTEL_CACHES, 0, 0xfc00_4121, 0),
            leaf(INTEL_CACHES, 1, 0xfc1f_c163, 0),
            leaf(0xb, 0, 1, 2),
            leaf(0xb, 1, 7, 128),
        ];
        let guest = for_vcpu(&host, 2, 3).unwrap();
        let guest: Vec<_> = guest.as_slice().iter().map(|l| [l.eax, l.ebx, l.ecx, l.edx]).collect();
        let expected = [
            [0, 0x0204_0800, 0, 1 << 28],
            [0x0c00_0121, 0, 0, 0],
            [0x0c00_c163, 0, 0, 0],
            [0, 1, 0x100, 2],
            [2, 3, 0x201, 2],
            [0, 0, 2, 2],
        ];
        assert_eq!(guest, expected);
    }
}
