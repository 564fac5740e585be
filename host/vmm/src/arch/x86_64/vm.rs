//! What KVM emulates beside the vCPUs: the PICs, the I/O APIC, the PIT and its own clock.

use std::ops::Deref;

use kvm_bindings::{
    KVM_CLOCK_REALTIME, KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE, KVM_PIT_SPEAKER_DUMMY, kvm_clock_data, kvm_irq_routing_entry,
    kvm_irq_routing_irqchip, kvm_irqchip, kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::{Cap, Kvm, VmFd};
use serde::{Deserialize, Serialize};

use super::cpu::{self, Features};
use super::hex_bytes::HexBytes;
use super::layout;
use super::vcpu::Vcpu;
use super::vcpu_state::{VcpuState, saved_msrs};
use crate::config::Config;
use crate::error::{Context, Error, ensure};

pub fn prepare_vm(vm: &VmFd) -> Result<(), Error> {
    vm.set_tss_address(layout::KVM_TSS).context("KVM cannot place its task segment")
}

/// Before the vCPUs.
pub fn create_interrupt_controllers(vm: &VmFd) -> Result<(), Error> {
    vm.create_irq_chip().context("KVM cannot create the interrupt controllers")?;
    let timer = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
    vm.create_pit2(timer).context("KVM cannot create the timer")
}

/// The routes that KVM starts with, which any table that replaces them must repeat.
pub fn line_routes() -> impl Iterator<Item = kvm_irq_routing_entry> {
    let io_apic = (0..layout::IO_APIC_LINES).map(|line| (line, KVM_IRQCHIP_IOAPIC, line));
    let pic = |line| if line < 8 { KVM_IRQCHIP_PIC_MASTER } else { KVM_IRQCHIP_PIC_SLAVE };
    let pics = (0..16).map(move |line| (line, pic(line), line % 8));
    io_apic.chain(pics).map(|(gsi, irqchip, pin)| {
        let type_ = KVM_IRQ_ROUTING_IRQCHIP;
        let mut entry = kvm_irq_routing_entry { gsi, type_, ..Default::default() };
        entry.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
        entry
    })
}

#[derive(Serialize, Deserialize)]
pub struct VmState {
    features: Features,
    vcpus: Vec<VcpuState>,
    interrupt_controllers: [HexBytes<kvm_irqchip>; 3],
    timer: HexBytes<kvm_pit_state2>,
    clock: HexBytes<kvm_clock_data>,
}

impl VmState {
    /// There is at least one vCPU, and all are paused.
    pub fn save(kvm: &Kvm, vm: &VmFd, vcpus: &[impl Deref<Target = Vcpu>]) -> Result<Self, Error> {
        let failure = "KVM cannot read the machine's state";
        let msrs = saved_msrs(kvm)?;
        let controller = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).map(|()| HexBytes(chip)).context(failure)
        };
        Ok(Self {
            features: Features::in_use(vcpus[0].cpuid.as_slice(), &cpu::host_leaves(kvm)?),
            vcpus: vcpus.iter().map(|vcpu| vcpu.save(&msrs)).collect::<Result<_, _>>()?,
            interrupt_controllers: [
                controller(KVM_IRQCHIP_PIC_MASTER)?,
                controller(KVM_IRQCHIP_PIC_SLAVE)?,
                controller(KVM_IRQCHIP_IOAPIC)?,
            ],
            timer: HexBytes(vm.get_pit2().context(failure)?),
            clock: HexBytes(vm.get_clock().context(failure)?),
        })
    }

    /// The vCPUs for [`Self::restore`], if this host has the features that they used.
    pub fn create_vcpus(
        &self,
        kvm: &Kvm,
        vm: &VmFd,
        config: &Config,
    ) -> Result<impl Iterator<Item = Result<Vcpu, Error>>, Error> {
        ensure!(
            self.vcpus.len() == usize::from(config.machine.vcpus),
            "it has a wrong number of vCPUs"
        );
        self.features.check(&cpu::host_leaves(kvm)?)?;
        Ok((0..)
            .zip(&self.vcpus)
            .map(|(index, state)| Vcpu::new(vm, index, state.cpuid()?, state.msr_numbers())))
    }

    pub fn can_advance_clock(&self) -> bool {
        self.clock.0.flags & KVM_CLOCK_REALTIME != 0
    }

    /// With `advances_clock`, the guest's clock gains the time since the snapshot.
    pub fn restore(
        &self,
        vm: &VmFd,
        vcpus: impl Iterator<Item = impl Deref<Target = Vcpu>>,
        advances_clock: bool,
    ) -> Result<(), Error> {
        let mut clock = self.clock.0;
        clock.flags &= if advances_clock { KVM_CLOCK_REALTIME } else { 0 };
        ensure!(
            !advances_clock || clock.flags != 0,
            "`clock_realtime` needs a snapshot from Linux 5.16 or later, on a host with a stable TSC"
        );
        let known_flags = vm.check_extension_int(Cap::AdjustClock) as u32;
        ensure!(clock.flags & !known_flags == 0, "`clock_realtime` needs Linux 5.16 or later");
        // Side by side in time, so that KVM keeps their counters in step.
        vcpus.zip(&self.vcpus).try_for_each(|(vcpu, state)| vcpu.restore(state))?;
        let failure = "KVM refuses the machine's state";
        vm.set_pit2(&self.timer.0).and_then(|()| vm.set_clock(&clock)).context(failure)?;
        self.interrupt_controllers
            .iter()
            .try_for_each(|chip| vm.set_irqchip(&chip.0))
            .context(failure)
    }
}
