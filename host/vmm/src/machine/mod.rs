//! The running machine: KVM, its memory, its vCPUs and its devices.
//!
//! A start that fails leaves nothing behind: no guest code has run, and no thread or drive stays.

mod boot_timer;
mod bus;
mod console;
mod cpuid;
mod features;
mod gate;
mod memory;
mod raw;
pub mod recovery;
mod saved;
mod vcpu;
mod vcpu_state;
mod vm;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use boot_timer::BootTimer;
use bus::Bus;
use console::Console;
pub use gate::Gate;
use kvm_ioctls::Kvm;
pub use memory::{allocate_ram, map_ram};
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
pub use saved::MachineState;
pub use vcpu::Vcpu;
use vm::Vm;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

use crate::attestation::Attestation;
use crate::boot::Loaded;
use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::guest_link::GuestLink;
use crate::metrics::Source;
use crate::threads::{self, Role, lock};
use crate::{layout, terminal};

/// A vCPU that is inside a device may be waiting for a disk or a vhost-user server.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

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

pub struct Peripherals {
    pub virtio: Vec<Box<dyn VirtioDevice>>,
    pub boot_timer: Option<BootTimer>,
    pub link: Arc<GuestLink>,
    pub tpm: Option<Arc<Attestation>>,
    pub lossless_console: bool,
}

/// Dropping it closes the devices, in preparation for the end of the process.
pub struct Machine {
    kvm: Kvm,
    vm: Arc<Vm>,
    bus: Arc<Bus>,
    pub gate: Arc<Gate>,
    /// Each is locked by its thread while it runs.
    vcpus: Vec<Arc<Mutex<Vcpu>>>,
    event_irq: EventFd,
}

impl Machine {
    pub fn start(
        config: &Config,
        Loaded { memory, entry, .. }: Loaded,
        peripherals: Peripherals,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        let mut machine = Self::assemble(config, memory, peripherals)?;
        let mut features = cpuid::supported(&machine.kvm)?;
        config.cpu.change_cpuid(&mut features)?;
        for index in 0..config.machine.vcpus {
            let leaves = cpuid::for_vcpu(&features, index, &config.machine)?;
            let vcpu = Vcpu::new(machine.vm.clone(), index, leaves, &config.cpu)?;
            // The others wait until the first wakes them.
            if index == 0 {
                vcpu.enter_kernel_at(entry)?;
            }
            machine.add_vcpu(vcpu, on_stop.clone())?;
        }
        machine.new_generation()?;
        machine.attach_input(config)?;
        machine.resume();
        Ok(machine)
    }

    /// All but the vCPUs.
    fn assemble(
        config: &Config,
        memory: GuestRam,
        Peripherals { virtio, boot_timer, link, tpm, lossless_console }: Peripherals,
    ) -> Result<Self, Error> {
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        for capability in config.cpu.required_capabilities() {
            let is_there = kvm.check_extension_raw(capability.into()) > 0;
            ensure!(
                is_there,
                "the CPU template needs KVM's capability {capability}, which this host lacks"
            );
        }
        let vm = Arc::new(Vm::new(&kvm, memory)?);
        if config.machine.track_dirty_pages {
            vm.track_dirty_pages()?;
        }
        let console =
            Console::new(vm.interrupt_line(layout::SERIAL_IRQ)?, &config.serial, lossless_console)?;
        let transports = virtio
            .into_iter()
            .zip(layout::virtio_slots())
            .map(|(device, slot)| vm.plug(device, slot));
        let keyboard_irq = vm.interrupt_line(layout::KEYBOARD_IRQ)?;
        let transports = transports.collect::<Result<_, _>>()?;
        let bus = Bus::new(console, keyboard_irq, boot_timer, link, tpm, transports);
        let gate = Arc::new(Gate::new(threads::interrupting_signal()?));
        bus.tpm.iter().for_each(|tpm| tpm.attach(gate.clone()));
        let event_irq = vm.interrupt_line(layout::EVENT_IRQ)?;
        bus.link
            .attach(vm.memory.clone(), event_irq.try_clone().context("cannot share an interrupt")?);
        Ok(Self { kvm, vm, bus: bus.into(), gate, vcpus: Vec::new(), event_irq })
    }

    fn add_vcpu(&mut self, vcpu: Vcpu, on_stop: OnStop) -> Result<(), Error> {
        let (role, vcpu) = (Role::Vcpu(vcpu.index), Arc::new(Mutex::new(vcpu)));
        self.vcpus.push(vcpu.clone());
        let (bus, gate) = (self.bus.clone(), self.gate.clone());
        let work = move || {
            let mut outcome = None;
            while outcome.is_none() && gate.pass() {
                outcome = lock(&vcpu).run(&bus, &gate).transpose();
            }
            gate.leave();
            outcome.map(&*on_stop);
        };
        self.gate.add_thread(threads::spawn(role, work)?);
        Ok(())
    }

    /// The last step that can fail, since its thread stays.
    pub fn attach_input(&self, config: &Config) -> Result<(), Error> {
        // As in Firecracker, a console that goes to a file has no input.
        if config.serial.serial_out_path.is_none() {
            let console = self.bus.console.clone();
            threads::spawn(Role::Console, move || console.forward_stdin())?;
            terminal::take();
        }
        Ok(())
    }

    fn new_generation(&self) -> Result<(), Error> {
        let id: [u8; 16] =
            rekindle_disk::os::random::array().context("cannot get random numbers")?;
        let written = self.memory().write_slice(&id, GuestAddress(layout::GENERATION_ID));
        written.context("cannot write the generation ID")
    }

    /// Has the guest look at its ACPI devices.
    pub fn notify_guest(&self) {
        // It fails only when the counter is full, and then an interrupt is pending.
        let _ = self.event_irq.write(1);
    }

    pub fn link(&self) -> &Arc<GuestLink> {
        &self.bus.link
    }

    pub fn attestation(&self) -> Option<&Arc<Attestation>> {
        self.bus.tpm.as_ref()
    }

    pub fn memory(&self) -> &Arc<GuestRam> {
        &self.vm.memory
    }

    /// For each region, a bit for each page that has changed since [`Machine::forget_changes`].
    pub fn changed_pages(&self) -> Result<Vec<Vec<u64>>, Error> {
        self.vm.changed_pages()
    }

    pub fn forget_changes(&self) {
        self.vm.forget_changes();
    }

    /// Once it succeeds, no vCPU runs, and none is half way through an access to a device.
    pub fn pause(&self) -> Result<(), Error> {
        self.gate.set_resumed(false);
        if self.gate.gather(LONGEST_PAUSE) {
            return Ok(());
        }
        self.resume();
        Err(Error::new("cannot pause: a vCPU is waiting for a drive or a page"))
    }

    pub fn resume(&self) {
        self.gate.set_resumed(true);
    }

    /// Only while the machine is paused.
    pub fn vcpus(&self) -> impl Iterator<Item = MutexGuard<'_, Vcpu>> {
        self.vcpus.iter().map(|vcpu| lock(vcpu))
    }

    pub fn press_ctrl_alt_del(&self) -> Result<(), Error> {
        ensure!(self.bus.press_ctrl_alt_del(), "the guest does not read its keyboard");
        Ok(())
    }

    pub fn metrics(&self) -> [Source; 3] {
        [
            Source::new("i8042", None, self.bus.keyboard_counters.clone()),
            Source::new("uart", None, self.bus.console.counters.clone()),
            Source::new("vcpu", None, self.bus.exits.clone()),
        ]
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.gate.abandon();
        self.bus.unplug_all();
    }
}
