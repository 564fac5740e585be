//! The names of CPUID's feature bits. They are those of `/proc/cpuinfo`, where it has one.

use super::leaves::{self, Leaf};

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// Leaf, subleaf and register; and the names from bit 0 upward, with `-` for a bit that has none.
const NAMES: [((u32, u32, usize), &str); 15] = [
    (
        (1, 0, ECX),
        "pni pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm \
         - pcid dca sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx \
         f16c rdrand hypervisor",
    ),
    (
        (1, 0, EDX),
        "fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov \
         pat pse36 pn clflush - dts acpi mmx fxsr sse sse2 ss ht tm ia64 pbe",
    ),
    (
        (7, 0, EBX),
        "fsgsbase tsc_adjust sgx bmi1 hle avx2 fdp_excptn_only smep bmi2 erms invpcid rtm cqm \
         zero_fcs_fds mpx rdt_a avx512f avx512dq rdseed adx smap avx512ifma pcommit clflushopt \
         clwb intel_pt avx512pf avx512er avx512cd sha_ni avx512bw avx512vl",
    ),
    (
        (7, 0, ECX),
        "prefetchwt1 avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq \
         avx512_vnni avx512_bitalg tme avx512_vpopcntdq - la57 - - - - - rdpid keylocker \
         bus_lock_detect cldemote - movdiri movdir64b enqcmd sgx_lc pks",
    ),
    (
        (7, 0, EDX),
        "- - avx512_4vnniw avx512_4fmaps fsrm uintr - - avx512_vp2intersect srbds_ctrl md_clear \
         rtm_always_abort - tsx_force_abort serialize hybrid_cpu tsxldtrk - pconfig arch_lbr ibt \
         - amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d \
         arch_capabilities core_capabilities spec_ctrl_ssbd",
    ),
    (
        (7, 1, EAX),
        "sha512 sm3 sm4 rao_int avx_vnni avx512_bf16 lass cmpccxadd - - fzrm fsrs fsrc - - - \
         - fred lkgs wrmsrns - amx_fp16 - avx_ifma - - lam",
    ),
    (
        (7, 1, EDX),
        "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16 - - - prefetchiti - \
         - - - avx10",
    ),
    ((7, 2, EDX), "intel_psfd ipred_ctrl rrsba_ctrl ddpd_u bhi_ctrl mcdt_no"),
    (
        (0xd, 0, EAX),
        "x87_state sse_state avx_state mpx_bounds_state mpx_config_state opmask_state \
         zmm_hi256_state hi16_zmm_state - pkru_state - - - - - - - tile_config_state \
         tile_data_state",
    ),
    ((0xd, 1, EAX), "xsaveopt xsavec xgetbv1 xsaves xfd"),
    (
        (0x4000_0001, 0, EAX),
        "kvmclock kvm_nop_io_delay kvm_mmu_op kvmclock2 kvm_async_pf kvm_steal_time kvm_pv_eoi \
         kvm_pv_unhalt - kvm_pv_tlb_flush kvm_async_pf_vmexit kvm_pv_send_ipi kvm_poll_control \
         kvm_pv_sched_yield kvm_async_pf_int - - - - - - - - - kvmclock_stable",
    ),
    (
        (0x8000_0001, 0, ECX),
        "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs \
         xop skinit wdt - lwp fma4 tce - nodeid_msr - tbm topoext perfctr_core perfctr_nb - bpext \
         ptsc perfctr_llc mwaitx",
    ),
    (
        (0x8000_0001, 0, EDX),
        "- - - - - - - - - - - syscall - - - - \
         - - - - nx - mmxext amd_mmx amd_fxsr fxsr_opt pdpe1gb rdtscp - lm 3dnowext 3dnow",
    ),
    (
        (0x8000_0008, 0, EBX),
        "clzero irperf xsaveerptr - rdpru - - - - wbnoinvd - - amd_ibpb - amd_ibrs amd_stibp \
         - amd_stibp_always_on ibrs_preferred ibrs_same_mode no_efer_lmsle - - amd_ppin amd_ssbd \
         virt_ssbd amd_ssb_no cppc amd_psfd btc_no amd_ibpb_ret",
    ),
    (
        (0x8000_0021, 0, EAX),
        "no_nested_data_bp fs_gs_base_ns lfence_rdtsc - - verw_clear null_sel_clr_base - autoibrs \
         no_smm_ctl_msr - - - - - - - - - - - - - - - - - sbpb ibpb_brtype srso_no",
    ),
];

/// `register` counts from EAX.
pub fn name(function: u32, index: u32, register: usize, bit: u32) -> Option<&'static str> {
    let (_, names) = NAMES.iter().find(|(place, _)| *place == (function, index, register))?;
    names.split(' ').nth(bit as usize).filter(|name| *name != "-")
}

/// Each with its place and its mask.
fn named(wanted: &str) -> impl Iterator<Item = ((u32, u32, usize), u32)> {
    wanted.split_whitespace().map(|wanted| {
        let bit = |names: &str| names.split(' ').position(|name| name == wanted);
        let found = NAMES.iter().find_map(|&(place, names)| Some((place, 1 << bit(names)?)));
        found.expect("the monitor names only flags of this table")
    })
}

pub fn has(leaves: &[Leaf], flags: &str) -> bool {
    named(flags).all(|((function, index, register), mask)| {
        leaves::registers(leaves, function, index)[register] & mask != 0
    })
}

/// `flags` are separated by spaces. One whose leaf is absent stays off.
pub fn set(leaves: &mut [Leaf], flags: &str, is_on: bool) {
    for ((function, index, register), mask) in named(flags) {
        let mut values = leaves::registers(leaves, function, index);
        values[register] = if is_on { values[register] | mask } else { values[register] & !mask };
        if let Some(leaf) = leaves::find(leaves, function, index) {
            leaves::set_registers(leaf, values);
        }
    }
}
