//! The loop that runs one vCPU.

use kvm_ioctls::VcpuExit;

use super::bus::Bus;
use crate::arch::{Stop, Vcpu};
use crate::error::Error;
use crate::pause::PauseBarrier;

/// `None` once the vCPU is to pause.
pub fn run(vcpu: &mut Vcpu, bus: &Bus, barrier: &PauseBarrier) -> Result<Option<Stop>, Error> {
    let cause = loop {
        let is_pausing = !barrier.is_open();
        if bus.console.is_backed_up() && !is_pausing {
            bus.console.wait_for_reader();
            continue;
        }
        // KVM then finishes the last access and returns, so a paused vCPU's state is whole.
        vcpu.fd.set_kvm_immediate_exit(is_pausing.into());
        vcpu.prepare_run(is_pausing);
        match vcpu.fd.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
            Ok(VcpuExit::InternalError) => break "KVM reports an internal error".to_owned(),
            Ok(exit) => match bus.platform.handle_exit(exit) {
                Ok(None) => {}
                Ok(stop) => return Ok(stop),
                Err(unknown) => break format!("KVM reports {unknown:x?}"),
            },
            Err(error) if error.errno() == libc::EINTR && is_pausing => {
                vcpu.report_pause();
                return Ok(None);
            }
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(error) => break error.to_string(),
        }
    };
    bus.exits.failures.add(1);
    let place = vcpu.position(false).map(|at| format!(" at {:#x}", at.instruction));
    Err(Error::new(format!("vCPU {} failed{}: {cause}", vcpu.index, place.unwrap_or_default())))
}
