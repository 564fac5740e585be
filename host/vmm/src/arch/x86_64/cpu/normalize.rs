//! Makes a guest's CPUID describe its own machine, and as little of the host as Firecracker's does.
//!
//! The machine is one package, with one or two vCPUs a core. This comes after any template.

use kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
use rekindle_format::snapshot::MAX_VCPUS;

use super::flags;
use super::leaves::{
    self, AMD, AMD_CACHES, EXTENDED_LEAVES, FEATURES, INTEL, LEGACY_CACHES, Leaf, VENDOR, set_bits,
};
use crate::config::MachineConfig;

const INTEL_CACHES: u32 = 4;
const POWER: u32 = 6;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

/// In units of 8 bytes.
const CACHE_LINE: u32 = 8;
const AMD_APIC_ID_BITS: u32 = 7;

#[derive(Clone, Copy)]
struct Topology {
    apic_id: u32,
    vcpus: u32,
    threads_per_core: u32,
}

/// `templated` is `host` with the template's changes.
pub fn for_vcpu(
    host: &[Leaf],
    templated: &[Leaf],
    index: u8,
    machine: &MachineConfig,
) -> Vec<Leaf> {
    let topology = Topology {
        apic_id: index.into(),
        vcpus: machine.vcpus.into(),
        threads_per_core: if machine.smt { machine.vcpus.min(2).into() } else { 1 },
    };
    let mut guest = templated.to_vec();
    for function in TOPOLOGY {
        if guest.extract_if(.., |leaf| leaf.function == function).count() > 0 {
            guest.extend(topology.levels(function));
        }
    }
    guest.iter_mut().for_each(|leaf| normalize_leaf(leaf, host, topology));
    flags::set(&mut guest, "pdcm", false);
    // Linux 6.18 offers shadow stacks. Their pointer is no MSR, and a snapshot would lose it.
    flags::set(&mut guest, "shstk", false);
    flags::set(&mut guest, "hypervisor", true);
    flags::set(&mut guest, "tsc_deadline_timer", flags::has(host, "tsc_deadline_timer"));
    flags::set(&mut guest, "ht", topology.vcpus > 1);
    match leaves::vendor(host).as_str() {
        INTEL => normalize_intel(&mut guest, host),
        vendor => normalize_amd(&mut guest, vendor, topology),
    }
    guest
}

fn normalize_leaf(leaf: &mut Leaf, host: &[Leaf], topology: Topology) {
    match leaf.function {
        VENDOR => [_, leaf.ebx, leaf.ecx, leaf.edx] = leaves::registers(host, VENDOR, 0),
        FEATURES => {
            set_bits(&mut leaf.ebx, 8, 8, CACHE_LINE);
            set_bits(&mut leaf.ebx, 16, 8, topology.vcpus.next_power_of_two());
            set_bits(&mut leaf.ebx, 24, 8, topology.apic_id);
        }
        // A type of zero ends the list of caches.
        INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
            let level = leaf.eax >> 5 & 7;
            let sharers = if level >= 3 { topology.vcpus } else { topology.threads_per_core };
            set_bits(&mut leaf.eax, 14, 12, sharers - 1);
            if leaf.function == INTEL_CACHES {
                set_bits(&mut leaf.eax, 26, 6, topology.vcpus / topology.threads_per_core - 1);
            }
        }
        PERFORMANCE_COUNTERS => leaves::set_registers(leaf, [0; 4]),
        function if LEGACY_CACHES.contains(&function) => {
            leaves::set_registers(leaf, leaves::registers(host, function, 0));
            if function + 1 == LEGACY_CACHES.end {
                // Reserved.
                set_bits(&mut leaf.edx, 16, 2, 0);
            }
        }
        _ => {}
    }
}

fn normalize_intel(guest: &mut [Leaf], host: &[Leaf]) {
    if let Some(power) = leaves::find(guest, POWER, 0) {
        // Turbo Boost, and the bias between energy and speed.
        set_bits(&mut power.eax, 1, 1, 0);
        set_bits(&mut power.ecx, 3, 1, 0);
    }
    // These two say that something is absent, so they hold on any host that the guest may move to.
    flags::set(guest, "fdp_excptn_only zero_fcs_fds", true);
    // With it, a guest could idle a core of the host.
    flags::set(guest, "waitpkg", false);
    let own = leaves::brand(host);
    let frequency = own.split(' ').rfind(|word| word.ends_with("Hz"));
    let frequency = frequency.map(|frequency| format!(" @ {frequency}")).unwrap_or_default();
    leaves::set_brand(guest, &format!("Intel(R) Xeon(R) Processor{frequency}"));
}

/// Also for Hygon, whose leaves are AMD's.
fn normalize_amd(guest: &mut Vec<Leaf>, vendor: &str, topology: Topology) {
    // KVM emulates this MSR of Intel's, which no such processor has.
    flags::set(guest, "arch_capabilities", false);
    if let Some(sizes) = leaves::find(guest, AMD_SIZES, 0) {
        set_bits(&mut sizes.ecx, 0, 8, topology.vcpus - 1);
        set_bits(&mut sizes.ecx, 12, 4, AMD_APIC_ID_BITS);
    }
    let core = topology.apic_id / topology.threads_per_core;
    let place = (topology.threads_per_core - 1) << 8 | core;
    guest.retain(|leaf| leaf.function != AMD_TOPOLOGY);
    guest.push(Leaf {
        function: AMD_TOPOLOGY,
        eax: topology.apic_id,
        ebx: place,
        ..Leaf::default()
    });
    // With this flag Linux looks for its caches in the newer leaf only, which an emulator may lack.
    if leaves::registers(guest, AMD_CACHES, 0)[0] != 0 || topology.threads_per_core > 1 {
        flags::set(guest, "topoext", true);
        if let Some(last) = leaves::find(guest, EXTENDED_LEAVES, 0) {
            last.eax = last.eax.max(AMD_TOPOLOGY);
        }
    }
    if vendor == AMD {
        leaves::set_brand(guest, "AMD EPYC");
    }
}

impl Topology {
    /// Threads, cores, and the end of the list.
    fn levels(self, function: u32) -> [Leaf; 3] {
        let threads = (0, 1, self.threads_per_core.ilog2(), self.threads_per_core);
        let cores = (1, 2, MAX_VCPUS.next_power_of_two().ilog2(), self.vcpus);
        [threads, cores, (2, 0, 0, 0)].map(|(index, kind, id_bits, members)| Leaf {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: id_bits,
            ebx: members,
            ecx: kind << 8 | index,
            edx: self.apic_id,
            ..Leaf::default()
        })
    }
}
