//! What a CPU template does to a host's CPUID and MSRs, and the five that have names.
//!
//! A static template hides what its hosts have beyond one older processor. It cannot hide what newer
//! ones have added, so it is refused on those.

use super::flags;
use super::leaves::{self, FEATURES, Leaf};
use crate::config::{Bitmap, CpuTemplate, StaticTemplate};
use crate::error::{Error, ensure};

/// A name, and the family, model and stepping of CPUID's first leaf.
type Model = (&'static str, u32);

const SIGNATURE_BITS: u32 = 0x0fff_3fff;
const IVY_BRIDGE: u32 = 0x306e4;
const HASWELL: u32 = 0x306f2;
const SKYLAKE: Model = ("Intel Skylake", 0x50654);
const CASCADE_LAKE: Model = ("Intel Cascade Lake", 0x50657);
const ICE_LAKE: Model = ("Intel Ice Lake", 0x606a6);
const MILAN: Model = ("AMD Milan", 0xa00f11);

const HIDDEN_BY_ALL: &str = "dtes64 monitor ds_cpl vmx tm2 cid sdbg xtpr pdcm pn dts acpi ss tm pbe \
    sgx hle rtm cqm mpx rdt_a rdseed adx clflushopt clwb intel_pt sha_ni umip pku ospke la57 rdpid \
    sgx_lc avx512f avx512dq avx512ifma avx512pf avx512er avx512cd avx512bw avx512vl avx512vbmi \
    avx512_vnni avx512_vpopcntdq avx512_4vnniw avx512_4fmaps mpx_bounds_state mpx_config_state \
    opmask_state zmm_hi256_state hi16_zmm_state pkru_state xsavec xgetbv1 xsaves 3dnowprefetch \
    pdpe1gb";
const HIDDEN_BY_C3: &str = "fma movbe bmi1 avx2 bmi2 invpcid abm";
const HIDDEN_BY_EACH_T2: &str = "smx est dca ia64 pcommit gfni vaes vpclmulqdq fsrm avx512_vbmi2 \
    avx512_bitalg avx512_vp2intersect mwaitx wbnoinvd";
/// So that T2CL on Intel and T2A on AMD have the same instructions.
const HIDDEN_ACROSS_VENDORS: &str = "sse4a misalignsse mmxext fxsr_opt";

const ARCH_CAPABILITIES: u32 = 0x10a;
/// What both Skylake and Cascade Lake can promise: RSBA, SKIP_L1DFL_VMENTRY, IF_PSCHANGE_MC_NO,
/// MISC_PACKAGE_CTLS, ENERGY_FILTERING_CTL, RRSBA, GDS_NO and RFDS_NO.
const T2S_CAPABILITIES: u64 = bits(&[2, 3, 6, 10, 11, 19, 26, 27]);
/// The bits that tell a guest which mitigations it needs, which T2CL takes from the host.
const MITIGATION_CAPABILITIES: u64 =
    bits(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 13, 14, 15, 17, 19, 24, 26, 27, 28]);

const fn bits(numbers: &[u32]) -> u64 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

/// A template, applied to one host.
pub struct Template {
    pub leaves: Vec<Leaf>,
    pub msrs: Vec<(u32, Bitmap<64>)>,
}

impl Template {
    pub fn custom(template: &CpuTemplate, host: &[Leaf]) -> Result<Self, Error> {
        let mut leaves = host.to_vec();
        template.change_cpuid(&mut leaves)?;
        let msrs = template.msr_modifiers.iter().map(|change| (change.addr.0, change.bitmap));
        Ok(Self { leaves, msrs: msrs.collect() })
    }

    pub fn named(name: StaticTemplate, host: &[Leaf]) -> Result<Self, Error> {
        let models: &[Model] = match name {
            StaticTemplate::None => return Self::custom(&CpuTemplate::default(), host),
            StaticTemplate::C3 | StaticTemplate::T2 => &[SKYLAKE, CASCADE_LAKE, ICE_LAKE],
            StaticTemplate::T2S => &[SKYLAKE, CASCADE_LAKE],
            StaticTemplate::T2CL => &[CASCADE_LAKE, ICE_LAKE],
            StaticTemplate::T2A => &[MILAN],
        };
        let signature = leaves::registers(host, FEATURES, 0)[0] & SIGNATURE_BITS;
        ensure!(
            models.iter().any(|model| model.1 == signature),
            "the CPU template {name:?} needs {}, and this host is a {} with the signature \
             {signature:#x}; set `cpu_template` to None, or PUT a custom one to /cpu-config",
            Vec::from_iter(models.iter().map(|model| model.0)).join(" or "),
            leaves::vendor(host)
        );
        Ok(Self::named_on_any_host(name, host))
    }

    pub(super) fn named_on_any_host(name: StaticTemplate, host: &[Leaf]) -> Self {
        let mut leaves = host.to_vec();
        let is_c3 = name == StaticTemplate::C3;
        if let Some(leaf) = leaves::find(&mut leaves, FEATURES, 0) {
            leaf.eax = leaf.eax & !SIGNATURE_BITS | if is_c3 { IVY_BRIDGE } else { HASWELL };
        }
        let (hidden, shown): (&[&str], _) = match name {
            StaticTemplate::C3 => (&[HIDDEN_BY_C3], ""),
            StaticTemplate::T2CL => {
                (&[HIDDEN_BY_EACH_T2, HIDDEN_ACROSS_VENDORS, "amd_mmx amd_fxsr"], "erms")
            }
            StaticTemplate::T2A => (
                &[HIDDEN_BY_EACH_T2, HIDDEN_ACROSS_VENDORS, "svm clzero"],
                "erms xsaveerptr ibrs_preferred ibrs_same_mode no_efer_lmsle",
            ),
            _ => (&[HIDDEN_BY_EACH_T2], "erms"),
        };
        [HIDDEN_BY_ALL]
            .iter()
            .chain(hidden)
            .for_each(|names| flags::set(&mut leaves, names, false));
        ["mce mtrr", shown].iter().for_each(|names| flags::set(&mut leaves, names, true));
        let capabilities = match name {
            StaticTemplate::T2S => Some(Bitmap { set: T2S_CAPABILITIES, clear: u64::MAX }),
            StaticTemplate::T2CL => Some(Bitmap { set: 0, clear: !MITIGATION_CAPABILITIES }),
            _ => None,
        };
        Self { leaves, msrs: Vec::from_iter(capabilities.map(|it| (ARCH_CAPABILITIES, it))) }
    }
}
