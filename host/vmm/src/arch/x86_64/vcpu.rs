//! One virtual processor: its CPUID, its MSRs and its registers.

use kvm_bindings::{CpuId, Msrs, kvm_msr_entry, kvm_regs};
use kvm_ioctls::{Kvm, SyncReg, VcpuFd, VmFd};

use super::boot::long_mode;
use super::cpu::{self, Template};
use super::stacks::{Position, Stack};
use super::xsave::ExtraWords;
use crate::config::{Config, StaticTemplate};
use crate::error::{Context, Error, ensure};

/// What firmware would have set: fast string copies, and write-back caching of all memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(MISC_ENABLE, 1), (MTRR_DEFAULT_TYPE, 1 << 11 | 6)];
/// SYSENTER's and SYSCALL's, the kernel's GS base and the time stamp counter. Linux starts with
/// zeros in them, whatever a template says.
const ZEROED_MSRS: [u32; 9] =
    [0x174, 0x175, 0x176, 0xc000_0081, 0xc000_0082, 0xc000_0083, 0xc000_0084, 0xc000_0102, 0x10];
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

pub struct Vcpu {
    pub index: u8,
    pub fd: VcpuFd,
    pub(super) cpuid: CpuId,
    /// Those that its template or its snapshot has set, which KVM may not list as state.
    pub(super) changed_msrs: Vec<u32>,
    pub(super) extra_words: ExtraWords,
    /// Whether KVM was asked to leave the registers in its shared page, as the last run ended.
    has_synced_registers: bool,
}

/// Each is made as it is taken, so that its thread can start meanwhile.
pub fn boot_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    config: &Config,
    entry: u64,
) -> Result<impl Iterator<Item = Result<Vcpu, Error>>, Error> {
    let host = cpu::host_leaves(kvm)?;
    let mut template = match config.machine.cpu_template {
        StaticTemplate::None => Template::custom(&config.cpu, &host)?,
        name => Template::named(name, &host)?,
    };
    template.msrs.retain(|(msr, _)| !ZEROED_MSRS.contains(msr));
    Ok((0..config.machine.vcpus).map(move |index| {
        let leaves = cpu::for_vcpu(&host, &template.leaves, index, &config.machine);
        let cpuid = CpuId::from_entries(&leaves).context("CPUID has too many leaves")?;
        let vcpu = Vcpu::new(vm, index, cpuid, template.msrs.iter().map(|it| it.0).collect())?;
        for &(msr, bitmap) in &template.msrs {
            let changed = vcpu.change_msr(msr, |value| bitmap.apply(value));
            changed.context("cannot apply the CPU template")?;
        }
        for (msr, value) in FIRMWARE_MSRS {
            vcpu.set_msr(msr, value).context(format_args!("KVM cannot set up vCPU {index}"))?;
        }
        // The others wait until the first wakes them.
        if index == 0 {
            long_mode::enter_at(&vcpu.fd, entry)
                .context("KVM cannot set the first vCPU's registers")?;
        }
        Ok(vcpu)
    }))
}

impl Vcpu {
    pub(super) fn new(
        vm: &VmFd,
        index: u8,
        cpuid: CpuId,
        changed_msrs: Vec<u32>,
    ) -> Result<Self, Error> {
        let failure = format!("KVM cannot set up vCPU {index}");
        let fd = vm.create_vcpu(index.into()).context(&failure)?;
        fd.set_cpuid2(&cpuid).context(&failure)?;
        let extra_words = ExtraWords::of(vm);
        Ok(Self { index, fd, cpuid, changed_msrs, extra_words, has_synced_registers: false })
    }

    fn change_msr(&self, index: u32, change: impl FnOnce(u64) -> u64) -> Result<(), Error> {
        let old = self.msr(index).context(format_args!("KVM has no MSR {index:#x}"))?;
        self.set_msr(index, change(old))
    }

    pub(super) fn msr(&self, index: u32) -> Option<u64> {
        let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
        (self.fd.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
    }

    fn set_msr(&self, index: u32, data: u64) -> Result<(), Error> {
        let msrs =
            Msrs::from_entries(&[kvm_msr_entry { index, data, reserved: 0 }]).context("MSR")?;
        ensure!(self.fd.set_msrs(&msrs) == Ok(1), "KVM refuses {data:#x} for MSR {index:#x}");
        Ok(())
    }

    /// After a pause they take no system call, which would be a good part of a live patch's pause.
    fn registers(&self) -> Result<kvm_regs, kvm_ioctls::Error> {
        let left = self.has_synced_registers.then(|| self.fd.sync_regs().regs);
        // One flag is always set, unless this KVM leaves nothing there.
        left.filter(|registers| registers.rflags != 0).map_or_else(|| self.fd.get_regs(), Ok)
    }

    /// Before each run. One that `is_pausing` returns at once.
    pub fn prepare_run(&mut self, is_pausing: bool) {
        match is_pausing {
            true => self.fd.set_sync_valid_reg(SyncReg::Register),
            false => self.fd.clear_sync_valid_reg(SyncReg::Register),
        }
        self.has_synced_registers = is_pausing;
    }

    /// Tells the guest's watchdogs that it has not hung, if it uses KVM's clock.
    pub fn report_pause(&self) {
        let _ = self.fd.kvmclock_ctrl();
    }

    pub fn position(&self, with_stack: bool) -> Result<Position, kvm_ioctls::Error> {
        let registers = self.registers()?;
        let special = with_stack.then(|| self.fd.get_sregs()).transpose()?;
        let stack = special.filter(|special| special.cs.dpl == 0).map(|special| Stack {
            pointer: registers.rsp,
            page_table: special.cr3,
            levels: if special.cr4 & CR4_FIVE_LEVELS == 0 { 4 } else { 5 },
        });
        Ok(Position { instruction: registers.rip, stack })
    }
}
