//! The whole machine in a snapshot, apart from its memory.

use kvm_bindings::{
    KVM_CLOCK_REALTIME, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    kvm_clock_data, kvm_irqchip, kvm_pit_state2,
};
use rekindle_devices::virtio::GuestRam;
use serde::{Deserialize, Serialize};

use super::bus::BusState;
use super::features::Features;
use super::raw::Raw;
use super::vcpu::Vcpu;
use super::vcpu_state::{VcpuState, saved_msrs};
use super::{Machine, OnStop, Peripherals, cpuid};
use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::threads::lock;

#[derive(Serialize, Deserialize)]
pub struct MachineState {
    features: Features,
    vcpus: Vec<VcpuState>,
    interrupt_controllers: [Raw<kvm_irqchip>; 3],
    timer: Raw<kvm_pit_state2>,
    clock: Raw<kvm_clock_data>,
    bus: BusState,
}

impl Machine {
    /// The vCPUs and the devices are paused.
    pub fn save(&self) -> Result<MachineState, Error> {
        let (fd, failure) = (&self.vm.fd, "KVM cannot read the machine's state");
        let (bus, msrs) = (self.bus.save()?, saved_msrs(&self.kvm)?);
        let vcpus = self.vcpus().map(|vcpu| vcpu.save(&msrs)).collect::<Result<_, _>>()?;
        let controller = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            fd.get_irqchip(&mut chip).map(|()| Raw(chip)).context(failure)
        };
        let host = cpuid::supported(&self.kvm)?;
        Ok(MachineState {
            features: Features::in_use(lock(&self.vcpus[0]).cpuid.as_slice(), &host),
            vcpus,
            interrupt_controllers: [
                controller(KVM_IRQCHIP_PIC_MASTER)?,
                controller(KVM_IRQCHIP_PIC_SLAVE)?,
                controller(KVM_IRQCHIP_IOAPIC)?,
            ],
            timer: Raw(fd.get_pit2().context(failure)?),
            clock: Raw(fd.get_clock().context(failure)?),
            bus,
        })
    }

    /// The devices are paused, and the result is too. With `catches_up`, the guest's clock gains the
    /// time since the snapshot.
    pub fn restore(
        config: &Config,
        memory: GuestRam,
        saved: MachineState,
        catches_up: bool,
        peripherals: Peripherals,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        ensure!(
            saved.vcpus.len() == usize::from(config.machine.vcpus),
            "it has a wrong number of vCPUs"
        );
        let mut clock = saved.clock.0;
        clock.flags &= if catches_up { KVM_CLOCK_REALTIME } else { 0 };
        ensure!(
            !catches_up || clock.flags != 0,
            "`clock_realtime` needs a snapshot from Linux 5.16 or later, on a host with a stable TSC"
        );
        let mut machine = Self::assemble(config, memory, peripherals)?;
        saved.features.check(&cpuid::supported(&machine.kvm)?)?;
        for (index, state) in (0..).zip(&saved.vcpus) {
            let vcpu = Vcpu::new(machine.vm.clone(), index, state.cpuid()?, &config.cpu)?;
            machine.add_vcpu(vcpu, on_stop.clone())?;
        }
        // Side by side in time, so that KVM keeps their counters in step.
        machine.vcpus().zip(&saved.vcpus).try_for_each(|(vcpu, state)| vcpu.restore(state))?;
        let (fd, failure) = (&machine.vm.fd, "KVM refuses the machine's state");
        fd.set_pit2(&saved.timer.0).and_then(|()| fd.set_clock(&clock)).context(failure)?;
        saved
            .interrupt_controllers
            .iter()
            .try_for_each(|chip| fd.set_irqchip(&chip.0))
            .context(failure)?;
        machine.bus.restore(saved.bus)?;
        machine.new_generation()?;
        machine.notify_guest();
        Ok(machine)
    }
}
