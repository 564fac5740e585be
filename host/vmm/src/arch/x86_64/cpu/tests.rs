use std::collections::BTreeMap;
use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::Value;

use super::leaves::{self, AMD, INTEL, Leaf, registers};
use super::*;
use crate::config::{self, CpuTemplate, MachineConfig, StaticTemplate};

const STATIC: [StaticTemplate; 5] = {
    use StaticTemplate::*;
    [C3, T2, T2S, T2CL, T2A]
};

fn leaf(function: u32, index: u32, values: [u32; 4]) -> Leaf {
    let mut leaf = Leaf { function, index, ..Leaf::default() };
    leaves::set_registers(&mut leaf, values);
    leaf
}

/// A host of 128 threads, whose feature registers all hold `features`.
fn host(vendor: &str, signature: u32, features: u32) -> Vec<Leaf> {
    let [ebx, edx, ecx] = [0, 4, 8].map(|at| vendor.as_bytes()[at..at + 4].try_into().unwrap());
    let [ebx, ecx, edx] = [ebx, ecx, edx].map(u32::from_le_bytes);
    let caches = if vendor == INTEL { 4 } else { leaves::AMD_CACHES };
    let mut all = vec![
        leaf(0, 0, [0x1f, ebx, ecx, edx]),
        leaf(1, 0, [signature, 0x7f80_0000, features, features]),
        leaf(caches, 0, [0xfc00_4121, 0, 0, 0]),
        leaf(caches, 1, [0xfc1f_c163, 0, 0, 0]),
        leaf(0xb, 0, [1, 2, 0x100, 77]),
        leaf(0x8000_0000, 0, [0x8000_0008, 0, 0, 0]),
    ];
    let plain = [6, 7, 0xa, 0xd].into_iter().chain(0x8000_0001..=0x8000_0008);
    all.extend(plain.map(|function| leaf(function, 0, [features; 4])));
    all.push(leaf(0xd, 1, [features; 4]));
    leaves::set_brand(&mut all, "Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz");
    all
}

fn guest(host: &[Leaf], index: u8, vcpus: u8, smt: bool) -> Vec<Leaf> {
    for_vcpu(host, host, index, &MachineConfig { vcpus, smt, ..Default::default() })
}

#[test]
fn an_intel_guest_sees_its_own_topology_and_a_plain_brand() {
    let guest = guest(&host(INTEL, 0x606a6, !0), 3, 6, true);
    assert_eq!(registers(&guest, 1, 0)[1], 0x0308_0800);
    assert_eq!([0, 1].map(|cache| registers(&guest, 4, cache)[0]), [0x0800_4121, 0x0801_4163]);
    let levels = [0, 1, 2].map(|level| registers(&guest, 0xb, level));
    assert_eq!(levels, [[1, 2, 0x100, 3], [5, 6, 0x201, 3], [0, 0, 2, 3]]);
    assert_eq!(registers(&guest, 6, 0), [!2, !0, !8, !0]);
    assert_eq!(registers(&guest, 0xa, 0), [0; 4]);
    assert_eq!(["pdcm", "waitpkg", "ht"].map(|it| flags::has(&guest, it)), [false, false, true]);
    assert_eq!(leaves::brand(&guest), "Intel(R) Xeon(R) Processor @ 2.90GHz");
}

#[test]
fn an_amd_guest_does_too() {
    let guest = guest(&host(AMD, 0xa00f11, 0), 3, 6, true);
    assert_eq!(registers(&guest, 0x8000_0008, 0)[2], 0x7005);
    assert_eq!(registers(&guest, 0x8000_001e, 0), [3, 0x101, 0, 0]);
    assert_eq!(registers(&guest, 0x8000_0000, 0)[0], 0x8000_001e);
    assert!(flags::has(&guest, "topoext hypervisor"));
    assert_eq!(leaves::brand(&guest), "AMD EPYC");
}

#[test]
fn no_guest_has_shadow_stacks() {
    for vendor in [INTEL, AMD] {
        assert!(!flags::has(&guest(&host(vendor, 0, !0), 0, 1, false), "shstk"));
    }
}

#[test]
fn half_of_amx_is_hidden_whole() {
    let mut listed = host(INTEL, 0x806f8, !0);
    assert!(flags::has(&host::complete(listed.clone(), |_, _| [0; 4]), "amx_tile"));
    flags::set(&mut listed, "tile_data_state", false);
    let offered = host::complete(listed, |_, _| [0; 4]);
    assert!(!flags::has(&offered, "tile_config_state") && !flags::has(&offered, "amx_tile"));
}

#[test]
fn a_static_template_is_for_the_hosts_whose_features_it_knows() {
    let taken = |vendor, signature| {
        STATIC.map(|name| u8::from(Template::named(name, &host(vendor, signature, !0)).is_ok()))
    };
    assert_eq!(taken(INTEL, 0x50654), [1, 1, 1, 0, 0]);
    assert_eq!(taken(INTEL, 0x50657), [1, 1, 1, 1, 0]);
    assert_eq!(taken(INTEL, 0x606a6), [1, 1, 0, 1, 0]);
    assert_eq!(taken(INTEL, 0x806f8), [0; 5]);
    assert_eq!(taken(AMD, 0xa00f11), [0, 0, 0, 0, 1]);
    let refusal = Template::named(StaticTemplate::T2S, &host(AMD, 0xa00f11, 0)).err().unwrap();
    assert!(refusal.to_string().contains("T2S needs Intel Skylake or Intel Cascade Lake"));

    let t2 = Template::named(StaticTemplate::T2, &host(INTEL, 0x606a6, !0)).unwrap().leaves;
    assert_eq!(registers(&t2, 1, 0)[0], 0x306f2);
    assert_eq!(["avx2", "avx512f"].map(|it| flags::has(&t2, it)), [true, false]);
}

#[test]
fn only_what_the_guest_was_told_of_and_had_is_needed() {
    let with = |ebx| [leaf(7, 0, [0, ebx, 0, 0]), leaf(7, 2, [0, 0, 0, ebx << 8])];
    let used = Features::in_use(&with(0b1011), &with(0b0111));
    assert!(used.check(&with(0b0011)).is_ok());
    let refusal = used.check(&with(0b1101)).unwrap_err().to_string();
    assert!(
        refusal.contains(": tsc_adjust, bit 9 of EDX in CPUID leaf 0x7, subleaf 2;"),
        "{refusal}"
    );
}

proptest! {
    #[test]
    fn each_vcpu_has_each_leaf_once_and_normalizing_again_changes_nothing(
        is_intel: bool, features: u32, cores in 1..=16u8, smt: bool, index: u8,
    ) {
        let vcpus = cores << u8::from(smt);
        let host = host(if is_intel { INTEL } else { AMD }, 0, features);
        let once = guest(&host, index % vcpus, vcpus, smt);
        prop_assert_eq!(table(&once).len(), once.len());
        prop_assert_eq!(table(&guest(&once, index % vcpus, vcpus, smt)), table(&once));
    }
}

fn table(leaves: &[Leaf]) -> BTreeMap<(u32, u32), [u32; 4]> {
    let key = |leaf: &Leaf| (leaf.function, leaf.index);
    leaves.iter().map(|it| (key(it), [it.eax, it.ebx, it.ecx, it.edx])).collect()
}

/// The folder `tests/data` of Firecracker's source, which has its templates and real hosts' tables.
fn recordings() -> Option<PathBuf> {
    let folder = std::env::var_os("FIRECRACKER_DATA").map(PathBuf::from);
    if folder.is_none() {
        eprintln!("left out, since FIRECRACKER_DATA is not set");
    }
    folder
}

/// What a guest of Firecracker with one vCPU saw on each x86-64 host, by the host's name.
fn recorded_guests() -> BTreeMap<String, Vec<Leaf>> {
    let Some(folder) = recordings() else { return BTreeMap::new() };
    let mut all = BTreeMap::new();
    for file in folder.join("cpu_template_helper").read_dir().unwrap().map(Result::unwrap) {
        let recorded: Value = config::parse(&config::read_file(&file.path()).unwrap()).unwrap();
        let Some(listed) = recorded["guest_cpu_config"]["cpuid_modifiers"].as_array() else {
            continue;
        };
        let number = |text: &Value| u32::from_str_radix(&text.as_str().unwrap()[2..], 16).unwrap();
        let blank = |it: &Value| leaf(number(&it["leaf"]), number(&it["subleaf"]), [0; 4]);
        let mut leaves = Vec::from_iter(listed.iter().map(blank));
        let values: CpuTemplate =
            serde_json::from_value(recorded["guest_cpu_config"].clone()).unwrap();
        values.change_cpuid(&mut leaves).unwrap();
        all.insert(file.file_name().into_string().unwrap(), leaves);
    }
    assert!(all.len() >= 12);
    all
}

#[test]
fn on_recorded_hosts_a_guest_sees_what_firecrackers_did() {
    for (name, mut recorded) in recorded_guests() {
        // Puts back what the host had, and the recording has lost.
        let mut host = guest(&recorded, 27, 32, true);
        flags::set(&mut host, "pdcm", true);
        let brand =
            leaves::brand(&recorded).replace("Processor", "Gold CPU").replace("EPYC", "EPYC 7R13");
        leaves::set_brand(&mut host, &brand);
        if leaves::vendor(&host) == INTEL {
            flags::set(&mut host, "waitpkg", true);
            flags::set(&mut host, "fdp_excptn_only zero_fcs_fds", false);
            leaves::find(&mut host, 0xa, 0).unwrap().eax = 0x0830_0802;
        } else {
            flags::set(&mut host, "arch_capabilities", true);
            flags::set(&mut host, "topoext", false);
        }
        let host =
            host::complete(host.clone(), |function, index| registers(&host, function, index));
        let ours = guest(&host, 0, 1, false);
        // The one difference.
        flags::set(&mut recorded, "shstk", false);
        for ((function, index), expected) in table(&recorded) {
            assert_eq!(registers(&ours, function, index), expected, "{name} {function:#x}.{index}");
        }
    }
}

#[test]
fn on_recorded_hosts_the_static_templates_are_firecrackers() {
    let Some(folder) = recordings() else { return };
    let extremes = [0, !0].map(|all| host(INTEL, all, all));
    for name in STATIC {
        let file = folder.join(format!("custom_cpu_templates/{name:?}.json"));
        let theirs: CpuTemplate = config::parse(&config::read_file(&file).unwrap()).unwrap();
        for host in recorded_guests().values().chain(&extremes) {
            let both =
                [Template::named_on_any_host(name, host), Template::custom(&theirs, host).unwrap()];
            assert_eq!(table(&both[0].leaves), table(&both[1].leaves), "{name:?}");
            let [ours, theirs] = both.map(|template| {
                let effect =
                    |(msr, bits): &(u32, config::Bitmap<64>)| (*msr, bits.apply(0), bits.apply(!0));
                Vec::from_iter(template.msrs.iter().map(effect))
            });
            assert_eq!(ours, theirs, "{name:?}");
        }
    }
}

#[test]
fn between_recorded_hosts_a_snapshot_moves_only_with_its_features() {
    if recordings().is_none() {
        return;
    }
    let hosts = recorded_guests();
    let moved = |template, from: &str, to: &str| {
        let [from, to] = [from, to].map(|name| &hosts[&format!("fingerprint_{name}_6.1host.json")]);
        let guest = Template::named(template, from).unwrap().leaves;
        Features::in_use(&guest, from)
            .check(to)
            .err()
            .map(|why| why.to_string())
            .unwrap_or_default()
    };
    let none = StaticTemplate::None;
    assert_eq!(moved(none, "AMD_GENOA", "AMD_GENOA"), "");
    assert!(moved(none, "AMD_GENOA", "AMD_MILAN").contains("avx512f"));
    assert!(moved(none, "AMD_MILAN", "INTEL_ICELAKE").contains("AuthenticAMD"));
    assert!(moved(none, "INTEL_SAPPHIRE_RAPIDS", "INTEL_ICELAKE").contains("amx_tile"));
    assert!(moved(none, "INTEL_ICELAKE", "INTEL_CASCADELAKE").contains("sha_ni"));
    assert_eq!(moved(StaticTemplate::T2CL, "INTEL_CASCADELAKE", "INTEL_ICELAKE"), "");
    // T2 hides the newer instructions, but not a newer control of speculation.
    let back = moved(StaticTemplate::T2, "INTEL_ICELAKE", "INTEL_CASCADELAKE");
    assert!(back.contains("using: intel_psfd;"), "{back}");
}
