//! A paused vCPU in a snapshot. KVM checks each value that is put back.

use kvm_bindings::{
    CpuId, Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry,
    kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use super::hex_bytes::HexBytes;
use super::vcpu::Vcpu;
use super::xsave::ExtendedState;
use crate::error::{Context, Error, ensure};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const EFER_SVM_ENABLED: u64 = 1 << 12;
const CR4_VMX_ENABLED: u64 = 1 << 13;
/// Linux measures the rate no better than this.
const TSC_TOLERANCE_PPM: u64 = 250;
/// Below the most that KVM takes at once.
const MSRS_AT_ONCE: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    cpuid: Vec<HexBytes<kvm_cpuid_entry2>>,
    tsc_khz: u32,
    mp_state: HexBytes<kvm_mp_state>,
    regs: HexBytes<kvm_regs>,
    sregs: HexBytes<kvm_sregs>,
    #[serde(flatten)]
    extended: ExtendedState,
    xcrs: HexBytes<kvm_xcrs>,
    debug_regs: HexBytes<kvm_debugregs>,
    lapic: HexBytes<kvm_lapic_state>,
    /// In the order in which they are put back.
    msrs: Vec<(u32, u64)>,
    events: HexBytes<kvm_vcpu_events>,
}

impl VcpuState {
    pub fn cpuid(&self) -> Result<CpuId, Error> {
        let leaves = Vec::from_iter(self.cpuid.iter().map(|leaf| leaf.0));
        CpuId::from_entries(&leaves).context("CPUID has too many leaves")
    }

    pub fn msr_numbers(&self) -> Vec<u32> {
        self.msrs.iter().map(|&(number, _)| number).collect()
    }
}

/// The MSRs that hold a guest's state.
pub fn saved_msrs(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    let listed = kvm.get_msr_index_list().context("KVM cannot list its MSRs")?;
    // No guest is told of Hyper-V's interface, and VMX's MSRs only describe the host.
    let is_state =
        |msr: &u32| !matches!(msr, 0x4000_0000..=0x4000_01ff | 0x480..=0x492 | &TSC_DEADLINE);
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let machine_check_banks = 0x400..0x480;
    let listed = listed.as_slice().iter().copied().filter(is_state);
    Ok(listed.chain(mtrrs).chain(machine_check_banks).collect())
}

impl Vcpu {
    pub(super) fn save(&self, msrs: &[u32]) -> Result<VcpuState, Error> {
        let fd = &self.fd;
        let is_unlisted = |msr: &&u32| !msrs.contains(msr) && **msr != TSC_DEADLINE;
        let unlisted = self.changed_msrs.iter().filter(is_unlisted);
        // The deadline is counted by the time stamp counter, so it comes last.
        let msrs = Vec::from_iter(msrs.iter().chain(unlisted).copied().chain([TSC_DEADLINE]));
        let read = || {
            Ok::<_, kvm_ioctls::Error>(VcpuState {
                // First, since it makes KVM take up pending events, which changes the rest.
                mp_state: HexBytes(fd.get_mp_state()?),
                cpuid: self.cpuid.as_slice().iter().copied().map(HexBytes).collect(),
                tsc_khz: fd.get_tsc_khz().unwrap_or(0),
                regs: HexBytes(fd.get_regs()?),
                sregs: HexBytes(fd.get_sregs()?),
                extended: ExtendedState::read(fd, self.extra_words)?,
                xcrs: HexBytes(fd.get_xcrs()?),
                debug_regs: HexBytes(fd.get_debug_regs()?),
                lapic: HexBytes(fd.get_lapic()?),
                msrs: self.read_msrs(&msrs)?,
                events: HexBytes(fd.get_vcpu_events()?),
            })
        };
        let state = read().context(format!("KVM cannot read vCPU {}", self.index))?;
        ensure!(
            state.sregs.0.efer & EFER_SVM_ENABLED == 0 && state.sregs.0.cr4 & CR4_VMX_ENABLED == 0,
            "the guest is running VMs of its own, whose state cannot be saved"
        );
        Ok(state)
    }

    /// KVM stops at each one that this guest lacks, which is then left out.
    fn read_msrs(&self, mut left: &[u32]) -> Result<Vec<(u32, u64)>, kvm_ioctls::Error> {
        let mut found = Vec::new();
        while !left.is_empty() {
            let entry = |&index| kvm_msr_entry { index, ..Default::default() };
            let entries = Vec::from_iter(left.iter().take(MSRS_AT_ONCE).map(entry));
            let mut batch = Msrs::from_entries(&entries).expect("a batch is below the limit");
            let done = self.fd.get_msrs(&mut batch)?;
            found.extend(batch.as_slice().iter().take(done).map(|it| (it.index, it.data)));
            left = &left[entries.len().min(done + 1)..];
        }
        Ok(found)
    }

    pub(super) fn restore(&self, saved: &VcpuState) -> Result<(), Error> {
        let fd = &self.fd;
        let failure = format!("KVM refuses the state of vCPU {}", self.index);
        self.set_tsc_rate(saved.tsc_khz)?;
        // Each of these resets or depends on a part of those before it.
        fd.set_mp_state(saved.mp_state.0)
            .and_then(|()| fd.set_regs(&saved.regs.0))
            .and_then(|()| fd.set_sregs(&saved.sregs.0))
            .and_then(|()| saved.extended.write(fd, self.extra_words))
            .and_then(|()| fd.set_xcrs(&saved.xcrs.0))
            .and_then(|()| fd.set_debug_regs(&saved.debug_regs.0))
            .and_then(|()| fd.set_lapic(&saved.lapic.0))
            .context(&failure)?;
        self.restore_msrs(&saved.msrs).context(&failure)?;
        fd.set_vcpu_events(&saved.events.0).context(&failure)?;
        self.report_pause();
        Ok(())
    }

    fn set_tsc_rate(&self, khz: u32) -> Result<(), Error> {
        let here = self.fd.get_tsc_khz().unwrap_or(0);
        if khz == 0
            || u64::from(here.abs_diff(khz)) * 1_000_000 <= u64::from(khz) * TSC_TOLERANCE_PPM
        {
            return Ok(());
        }
        let why =
            format!("this processor counts at {here} kHz, and cannot count at the guest's {khz}");
        self.fd.set_tsc_khz(khz).context(why)
    }

    fn restore_msrs(&self, saved: &[(u32, u64)]) -> Result<(), Error> {
        let tsc = saved.iter().find(|(index, _)| *index == TSC).map_or(0, |&(_, value)| value);
        let entry = |&(index, data): &(u32, u64)| match (index, data) {
            // The timer may have run out, with its interrupt not yet in the APIC. One more is harmless.
            (TSC_DEADLINE, 0) => kvm_msr_entry { index, data: tsc, reserved: 0 },
            _ => kvm_msr_entry { index, data, reserved: 0 },
        };
        let entries = Vec::from_iter(saved.iter().map(entry));
        let mut left = &entries[..];
        while !left.is_empty() {
            let batch = &left[..left.len().min(MSRS_AT_ONCE)];
            let done =
                self.fd.set_msrs(&Msrs::from_entries(batch).context("MSRs")?).context("MSRs")?;
            if let Some(&kvm_msr_entry { index, data, .. }) = batch.get(done) {
                // Some can only be read, and others do not exist for this guest.
                let is_harmless =
                    data == 0 || index == TSC_DEADLINE || self.msr(index) == Some(data);
                ensure!(is_harmless, "this processor does not take {data:#x} for MSR {index:#x}");
            }
            left = &left[batch.len().min(done + 1)..];
        }
        Ok(())
    }
}
