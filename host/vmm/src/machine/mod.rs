//! The running machine: KVM, its memory, its vCPUs and its devices.
//!
//! A start that fails leaves nothing behind: no guest code has run, and no thread or drive stays.

mod bus;
mod console;
mod cpuid;
pub mod recovery;
mod vcpu;
mod vm;

use std::fmt;
use std::sync::{Arc, OnceLock};

use kvm_ioctls::Kvm;
use rekindle_devices::virtio::VirtioDevice;

use crate::boot::Loaded;
use crate::config::MachineConfig;
use crate::error::{Context, Error};
use crate::layout;
use crate::threads::{self, Role};
use bus::Bus;
use console::Console;
use vcpu::Vcpu;
use vm::Vm;
pub use vm::allocate_ram;

/// How a guest ends its VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    PowerOff,
    Reboot,
    TripleFault,
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PowerOff => "the guest has powered off",
            Self::Reboot => "the guest has rebooted, which ends a microVM",
            Self::TripleFault => "the guest has reset by a triple fault, which ends a microVM",
        })
    }
}

/// Called on the thread of each vCPU that stops.
pub type OnStop = Arc<dyn Fn(Result<Stop, Error>) + Send + Sync>;

/// Dropping it closes the devices, in preparation for the end of the process.
pub struct Machine {
    bus: Arc<Bus>,
}

impl Machine {
    pub fn start(
        config: &MachineConfig,
        Loaded { memory, entry, .. }: Loaded,
        devices: Vec<Box<dyn VirtioDevice>>,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let vm = Arc::new(Vm::new(&kvm, memory)?);
        let console = Arc::new(Console::new(vm.interrupt_line(layout::SERIAL_IRQ)?));
        let transports = devices
            .into_iter()
            .zip(layout::virtio_slots())
            .map(|(device, slot)| vm.plug(device, slot));
        let bus = Arc::new(Bus::new(console.clone(), transports.collect::<Result<_, _>>()?));
        let machine = Self { bus };

        let features = cpuid::supported(&kvm)?;
        let mut work: Vec<(Role, Work)> = Vec::new();
        for index in 0..config.vcpus {
            let vcpu =
                Vcpu::new(vm.clone(), index, &cpuid::for_vcpu(&features, index, config.vcpus)?)?;
            // The others wait until the first wakes them.
            if index == 0 {
                vcpu.enter_kernel_at(entry)?;
            }
            let (bus, on_stop) = (machine.bus.clone(), on_stop.clone());
            work.push((Role::Vcpu(index), Box::new(move || on_stop(vcpu.run(&bus)))));
        }
        work.push((Role::Console, Box::new(move || console.forward_stdin())));
        spawn_all_or_none(work)?;
        Ok(machine)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.bus.unplug_all();
    }
}

type Work = Box<dyn FnOnce() + Send>;

fn spawn_all_or_none(work: Vec<(Role, Work)>) -> Result<(), Error> {
    let all_spawned = Arc::new(OnceLock::new());
    let outcome = work.into_iter().try_for_each(|(role, work)| {
        let all_spawned = all_spawned.clone();
        let gated = move || {
            if *all_spawned.wait() {
                work();
            }
        };
        threads::spawn(role, gated).map(drop)
    });
    all_spawned.get_or_init(|| outcome.is_ok());
    outcome
}
