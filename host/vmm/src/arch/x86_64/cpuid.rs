//! What CPUID tells a guest: all that KVM supports, in one package, with one or two vCPUs a core.
//!
//! KVM's list describes the host's topology, so each leaf that mentions one is rewritten.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm};

use crate::config::MachineConfig;
use crate::error::{Context, Error};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const EXTENDED_LEAVES: u32 = 0x8000_0000;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const TSC_DEADLINE_BIT: u32 = 24;
const HYPERVISOR_BIT: u32 = 31;
const MANY_CORES_BIT: u32 = 28;
const AMD_TOPOLOGY_BIT: u32 = 22;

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

/// A count of vCPUs, and the bits of an APIC ID that tell them apart.
#[derive(Clone, Copy)]
struct Group {
    members: u32,
    bits: u32,
}

impl Group {
    fn of(members: u8) -> Self {
        Self { members: members.into(), bits: u32::from(members).next_power_of_two().ilog2() }
    }

    fn last_id(self) -> u32 {
        (1 << self.bits) - 1
    }
}

pub fn for_vcpu(
    supported: &[kvm_cpuid_entry2],
    index: u8,
    machine: &MachineConfig,
) -> Result<CpuId, Error> {
    let apic_id = u32::from(index);
    let package = Group::of(machine.vcpus);
    let core = Group::of(if machine.smt { machine.vcpus.min(2) } else { 1 });
    let is_intel =
        supported.iter().any(|leaf| leaf.function == 0 && leaf.ebx.to_le_bytes() == *b"Genu");
    // AMD's threads have a leaf of their own, which KVM lists only if the host has it.
    let has_amd_threads = !is_intel && core.members > 1;
    let is_missing = has_amd_threads && supported.iter().all(|leaf| leaf.function != AMD_TOPOLOGY);
    let added =
        is_missing.then(|| kvm_cpuid_entry2 { function: AMD_TOPOLOGY, ..Default::default() });
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied().chain(added) {
        match leaf.function {
            FEATURES => {
                set(&mut leaf.ebx, 24, 8, apic_id);
                set(&mut leaf.ebx, 16, 8, package.last_id() + 1);
                set(&mut leaf.edx, MANY_CORES_BIT, 1, (package.members > 1).into());
            }
            // A type of zero ends the list of caches.
            INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 >= 3 { package } else { core };
                set(&mut leaf.eax, 14, 12, sharers.last_id());
                if leaf.function == INTEL_CACHES {
                    set(&mut leaf.eax, 26, 6, package.last_id() >> core.bits);
                }
            }
            PERFORMANCE_COUNTERS => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            function if TOPOLOGY.contains(&function) => {
                if leaf.index == 0 {
                    leaves.extend(topology_levels(function, apic_id, core, package));
                }
                continue;
            }
            EXTENDED_LEAVES if has_amd_threads => leaf.eax = leaf.eax.max(AMD_TOPOLOGY),
            EXTENDED_FEATURES if has_amd_threads => set(&mut leaf.ecx, AMD_TOPOLOGY_BIT, 1, 1),
            AMD_SIZES if !is_intel => {
                set(&mut leaf.ecx, 0, 8, package.members - 1);
                set(&mut leaf.ecx, 12, 4, package.bits);
            }
            AMD_TOPOLOGY => {
                let place = core.last_id() << 8 | apic_id >> core.bits;
                leaf.eax = apic_id;
                leaf.ebx = place;
                leaf.ecx = 0;
            }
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
    core: Group,
    package: Group,
) -> [kvm_cpuid_entry2; 3] {
    [(0, 1, core), (1, 2, package), (2, 0, Group::of(0))].map(|(index, kind, group)| {
        kvm_cpuid_entry2 {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: group.bits,
            ebx: group.members,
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
        let guest = |index, vcpus, smt| {
            let machine = MachineConfig { vcpus, smt, ..Default::default() };
            let leaves = for_vcpu(&host, index, &machine).unwrap();
            Vec::from_iter(leaves.as_slice().iter().map(|l| [l.eax, l.ebx, l.ecx, l.edx]))
        };
        let expected = [
            [0, 0x0204_0800, 0, 1 << 28],
            [0x0c00_0121, 0, 0, 0],
            [0x0c00_c163, 0, 0, 0],
            [0, 1, 0x100, 2],
            [2, 3, 0x201, 2],
            [0, 0, 2, 2],
        ];
        assert_eq!(guest(2, 3, false), expected);
        let with_threads = [
            [0, 0x0304_0800, 0, 1 << 28],
            [0x0400_4121, 0, 0, 0],
            [0x0400_c163, 0, 0, 0],
            [1, 2, 0x100, 3],
            [2, 4, 0x201, 3],
            [0, 0, 2, 3],
            [3, 0x101, 0, 0],
        ];
        assert_eq!(guest(3, 4, true), with_threads);
    }
}
