//! One virtual processor, and the loop that runs it.

use std::sync::Arc;

use kvm_bindings::{CpuId, Msrs, kvm_msr_entry, kvm_regs};
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};

use super::Stop;
use super::bus::Bus;
use super::gate::Gate;
use super::vm::Vm;
use crate::boot::long_mode;
use crate::config::CpuTemplate;
use crate::error::{Context, Error, ensure};

/// What firmware would have set: fast string copies, and write-back caching of all memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(MISC_ENABLE, 1), (MTRR_DEFAULT_TYPE, 1 << 11 | 6)];
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

pub struct Vcpu {
    pub(super) index: u8,
    pub fd: VcpuFd,
    pub(super) cpuid: CpuId,
    /// Whether KVM was asked to leave the registers in its shared page, as the last run ended.
    has_left_registers: bool,
    /// Keeps the guest's memory mapped while this vCPU can run.
    _vm: Arc<Vm>,
}

impl Vcpu {
    pub fn new(
        vm: Arc<Vm>,
        index: u8,
        cpuid: CpuId,
        template: &CpuTemplate,
    ) -> Result<Self, Error> {
        let failure = format!("KVM cannot set up vCPU {index}");
        let vcpu = Self {
            index,
            fd: vm.create_vcpu(index).context(&failure)?,
            cpuid,
            has_left_registers: false,
            _vm: vm,
        };
        vcpu.fd.set_cpuid2(&vcpu.cpuid).context(&failure)?;
        for (msr, value) in FIRMWARE_MSRS {
            vcpu.change_msr(msr, |_| value).context(&failure)?;
        }
        for change in &template.msr_modifiers {
            let changed = vcpu.change_msr(change.addr.0, |value| change.bitmap.apply(value));
            changed.context("cannot apply the CPU template")?;
        }
        Ok(vcpu)
    }

    fn change_msr(&self, index: u32, change: impl FnOnce(u64) -> u64) -> Result<(), Error> {
        let old =
            self.msr(index).ok_or_else(|| Error::new(format!("KVM has no MSR {index:#x}")))?;
        self.set_msr(index, change(old))
    }

    pub fn msr(&self, index: u32) -> Option<u64> {
        let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
        (self.fd.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
    }

    pub(super) fn set_msr(&self, index: u32, data: u64) -> Result<(), Error> {
        let msrs =
            Msrs::from_entries(&[kvm_msr_entry { index, data, reserved: 0 }]).context("MSR")?;
        ensure!(self.fd.set_msrs(&msrs) == Ok(1), "KVM refuses {data:#x} for MSR {index:#x}");
        Ok(())
    }

    pub fn enter_kernel_at(&self, entry: u64) -> Result<(), Error> {
        self.fd
            .get_sregs()
            .and_then(|at_reset| self.fd.set_sregs(&long_mode::special_registers(at_reset)))
            .and_then(|()| self.fd.set_regs(&long_mode::registers(entry)))
            .context("KVM cannot set the first vCPU's registers")
    }

    /// After a pause they take no system call, which would be a good part of a live patch's pause.
    pub fn registers(&self) -> Result<kvm_regs, kvm_ioctls::Error> {
        let left = self.has_left_registers.then(|| self.fd.sync_regs().regs);
        // One flag is always set, unless this KVM leaves nothing there.
        left.filter(|registers| registers.rflags != 0).map_or_else(|| self.fd.get_regs(), Ok)
    }

    /// `None` once the gate has closed.
    pub(super) fn run(&mut self, bus: &Bus, gate: &Gate) -> Result<Option<Stop>, Error> {
        let cause = loop {
            let is_pausing = !gate.is_open();
            if bus.console.is_backed_up() && !is_pausing {
                bus.console.wait_for_reader();
                continue;
            }
            // KVM then finishes the last access and returns, so a paused vCPU's state is whole.
            self.fd.set_kvm_immediate_exit(is_pausing.into());
            match is_pausing {
                true => self.fd.set_sync_valid_reg(SyncReg::Register),
                false => self.fd.clear_sync_valid_reg(SyncReg::Register),
            }
            self.has_left_registers = is_pausing;
            match self.fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let Some(stop) = bus.write_port(port, data) {
                        return Ok(Some(stop));
                    }
                }
                Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
                Ok(VcpuExit::Shutdown) => return Ok(Some(Stop::TripleFault)),
                Ok(VcpuExit::InternalError) => break "KVM reports an internal error".to_owned(),
                Ok(exit) => break format!("KVM reports {exit:x?}"),
                Err(error) if error.errno() == libc::EINTR && is_pausing => {
                    // Tells the guest's watchdogs that it has not hung, if it uses KVM's clock.
                    let _ = self.fd.kvmclock_ctrl();
                    return Ok(None);
                }
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
                Err(error) => break error.to_string(),
            }
        };
        bus.exits.failures.add(1);
        let place = self.fd.get_regs().map(|regs| format!(" at {:#x}", regs.rip));
        Err(Error::new(format!("vCPU {} failed{}: {cause}", self.index, place.unwrap_or_default())))
    }
}
