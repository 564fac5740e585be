//! The whole machine in a snapshot, apart from its memory.

use rekindle_devices::virtio::GuestRam;
use serde::{Deserialize, Serialize};

use super::bus::BusState;
use super::{Machine, OnStop, Peripherals, vmclock};
use crate::arch::VmState;
use crate::config::Config;
use crate::error::{Context, Error};

#[derive(Serialize, Deserialize)]
pub struct MachineState {
    #[serde(flatten)]
    vm: VmState,
    bus: BusState,
}

impl MachineState {
    pub fn can_advance_clock(&self) -> bool {
        self.vm.can_advance_clock()
    }

    pub fn has_pci(&self) -> bool {
        self.bus.pci.is_some()
    }
}

impl Machine {
    /// The vCPUs and the devices are paused.
    pub fn save(&self) -> Result<MachineState, Error> {
        let bus = self.bus.save()?;
        let vm = VmState::save(&self.vm.kvm, &self.vm.fd, &Vec::from_iter(self.vcpus()))?;
        Ok(MachineState { vm, bus })
    }

    /// The devices are paused, and the result is too.
    pub fn restore(
        config: &Config,
        memory: GuestRam,
        saved: MachineState,
        advances_clock: bool,
        peripherals: Peripherals,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        let (mut machine, for_pci) = Self::assemble(config, memory, peripherals)?;
        let vm = machine.vm.clone();
        for vcpu in saved.vm.create_vcpus(&vm.kvm, &vm.fd, config)? {
            machine.add_vcpu(vcpu?, on_stop.clone())?;
        }
        saved.vm.restore(&vm.fd, machine.vcpus(), advances_clock)?;
        machine.bus.restore(saved.bus, for_pci)?;
        vmclock::note_restore(machine.memory()).context("cannot update VMClock")?;
        machine.new_generation()?;
        machine.link().notify();
        Ok(machine)
    }
}
