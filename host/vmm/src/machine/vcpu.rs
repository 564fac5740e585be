//! One virtual processor, and the loop that runs it.

use std::sync::Arc;

use kvm_bindings::{CpuId, Msrs, kvm_msr_entry};
use kvm_ioctls::{VcpuExit, VcpuFd};

use super::Stop;
use super::bus::Bus;
use super::vm::Vm;
use crate::boot::long_mode;
use crate::error::{Context, Error, ensure};

/// What firmware would have set: fast string copies, and write-back caching of all memory.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(MISC_ENABLE, 1), (MTRR_DEFAULT_TYPE, 1 << 11 | 6)];
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

pub struct Vcpu {
    index: u8,
    fd: VcpuFd,
    /// Keeps the guest's memory mapped while this vCPU can run.
    _vm: Arc<Vm>,
}

impl Vcpu {
    pub fn new(vm: Arc<Vm>, index: u8, cpuid: &CpuId) -> Result<Self, Error> {
        let failure = format!("KVM cannot set up vCPU {index}");
        let fd = vm.create_vcpu(index).context(&failure)?;
        fd.set_cpuid2(cpuid).context(&failure)?;
        let msrs = FIRMWARE_MSRS.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
        let accepted =
            fd.set_msrs(&Msrs::from_entries(&msrs).context(&failure)?).context(&failure)?;
        ensure!(accepted == msrs.len(), "{failure}: it refuses MSR {:#x}", msrs[accepted].index);
        Ok(Self { index, fd, _vm: vm })
    }

    pub fn enter_kernel_at(&self, entry: u64) -> Result<(), Error> {
        self.fd
            .get_sregs()
            .and_then(|at_reset| self.fd.set_sregs(&long_mode::special_registers(at_reset)))
            .and_then(|()| self.fd.set_regs(&long_mode::registers(entry)))
            .context("KVM cannot set the first vCPU's registers")
    }

    pub fn run(mut self, bus: &Bus) -> Result<Stop, Error> {
        let cause = loop {
            match self.fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let Some(stop) = bus.write_port(port, data) {
                        return Ok(stop);
                    }
                }
                Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
                Ok(VcpuExit::Shutdown) => return Ok(Stop::TripleFault),
                Ok(VcpuExit::InternalError) => break "KVM reports an internal error".to_owned(),
                Ok(exit) => break format!("KVM reports {exit:x?}"),
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
                Err(error) => break error.to_string(),
            }
        };
        let place = self.fd.get_regs().map(|regs| format!(" at {:#x}", regs.rip));
        Err(Error::new(format!("vCPU {} failed{}: {cause}", self.index, place.unwrap_or_default())))
    }
}
