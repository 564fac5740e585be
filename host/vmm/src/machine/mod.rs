//! The running machine: KVM, its memory, its vCPUs and its devices.
//!
//! A start that fails leaves nothing behind: no guest code has run, and no thread or drive stays.

mod boot_timer;
mod bus;
mod pci;
pub mod recovery;
mod state;
mod vcpu;
mod vm;
mod vmclock;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use boot_timer::BootTimer;
use bus::Bus;
use pci::PciDevices;
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
pub use state::MachineState;
use vm::Vm;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use crate::arch::{self, PlatformDevices, Stop, Vcpu, layout};
use crate::attestation::Attestation;
use crate::boot::LoadedGuest;
use crate::config::{Config, DeviceId};
use crate::console::Console;
use crate::error::{Context, Error, ensure};
use crate::guest_link::GuestLink;
use crate::metrics::CounterGroup;
use crate::pause::PauseBarrier;
use crate::sandbox::Role;
use crate::sync::lock;
use crate::{terminal, threads};

/// A vCPU that is inside a device may be waiting for a disk or a vhost-user server.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Called on the thread of each vCPU that stops.
pub type OnStop = Arc<dyn Fn(Result<Stop, Error>) + Send + Sync>;

type VirtioDevices = Vec<(DeviceId, Box<dyn VirtioDevice>)>;

pub struct Peripherals {
    pub virtio: VirtioDevices,
    pub boot_timer: Option<BootTimer>,
    pub link: Arc<GuestLink>,
    pub tpm: Option<Arc<Attestation>>,
    pub lossless_console: bool,
}

/// Dropping it closes the devices, in preparation for the end of the process.
pub struct Machine {
    pub vm: Arc<Vm>,
    bus: Arc<Bus>,
    pub barrier: Arc<PauseBarrier>,
    /// Each is locked by its thread while it runs.
    vcpus: Vec<Arc<Mutex<Vcpu>>>,
}

impl Machine {
    /// The result is paused.
    pub fn boot(
        config: &Config,
        LoadedGuest { memory, entry, .. }: LoadedGuest,
        peripherals: Peripherals,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        let (mut machine, for_pci) = Self::assemble(config, memory, peripherals)?;
        for (id, device) in for_pci {
            machine.pci()?.plug(id, device)?;
        }
        let vm = machine.vm.clone();
        for vcpu in arch::boot_vcpus(&vm.kvm, &vm.fd, config, entry)? {
            machine.add_vcpu(vcpu?, on_stop.clone())?;
        }
        machine.new_generation()?;
        vmclock::create(machine.memory()).context("cannot write VMClock")?;
        Ok(machine)
    }

    /// All but the vCPUs, and the devices that it gives back for the PCI bus.
    fn assemble(
        config: &Config,
        memory: GuestRam,
        Peripherals { virtio, boot_timer, link, tpm, lossless_console }: Peripherals,
    ) -> Result<(Self, VirtioDevices), Error> {
        let vm = Arc::new(Vm::new(memory, &config.machine)?);
        for capability in config.cpu.required_capabilities() {
            let is_there = vm.kvm.check_extension_raw(capability.into()) > 0;
            ensure!(
                is_there,
                "the CPU template needs KVM's capability {capability}, which this host lacks"
            );
        }
        arch::create_interrupt_controllers(&vm.fd)?;
        let console =
            Console::new(vm.interrupt_line(layout::SERIAL_IRQ)?, &config.serial, lossless_console)?;
        let console = Arc::new(console);
        let pci = config.has_pci.then(|| PciDevices::new(vm.clone()));
        let pci_bus = pci.as_ref().map(|pci| pci.bus.clone());
        let platform =
            PlatformDevices::new(console.clone(), pci_bus, |irq| vm.interrupt_line(irq))?;
        let (for_pci, for_mmio) = virtio.into_iter().partition::<Vec<_>, _>(|_| config.has_pci);
        let plug = |((_, device), slot)| vm.plug(device, slot).map(Some).map(Mutex::new);
        let virtio =
            for_mmio.into_iter().zip(layout::virtio_slots()).map(plug).collect::<Result<_, _>>()?;
        let bus =
            Bus { console, platform, boot_timer, link, tpm, virtio, pci, exits: Arc::default() };
        let barrier = Arc::new(PauseBarrier::new(threads::kick_signal()?));
        bus.tpm.iter().for_each(|tpm| tpm.attach(barrier.clone(), vm.memory.clone()));
        bus.link.attach(vm.memory.clone(), vm.interrupt_line(layout::EVENT_IRQ)?);
        Ok((Self { vm, bus: bus.into(), barrier, vcpus: Vec::new() }, for_pci))
    }

    fn add_vcpu(&mut self, vcpu: Vcpu, on_stop: OnStop) -> Result<(), Error> {
        let role = Role::Vcpu { index: vcpu.index, has_pci: self.bus.pci.is_some() };
        let vcpu = Arc::new(Mutex::new(vcpu));
        self.vcpus.push(vcpu.clone());
        let bus = self.bus.clone();
        let barrier = self.barrier.clone();
        let vm = self.vm.clone();
        let work = move || {
            // It keeps the memory mapped while the vCPU can run.
            let _vm = vm;
            let mut outcome = None;
            while outcome.is_none() && barrier.wait() {
                outcome = vcpu::run(&mut lock(&vcpu), &bus, &barrier).transpose();
            }
            barrier.leave();
            outcome.map(&*on_stop);
        };
        self.barrier.add_thread(threads::spawn(role, work)?);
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

    pub fn pci(&self) -> Result<&PciDevices, Error> {
        let why = "adding or removing a device once the microVM runs needs PCI; see --enable-pci";
        self.bus.pci.as_ref().context(why)
    }

    /// Whether another process could map the RAM.
    pub fn shares_memory(&self) -> bool {
        self.memory().iter().all(|region| region.flags() & libc::MAP_SHARED != 0)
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

    /// Once it succeeds, no vCPU runs, and none is half way through an access to a device.
    pub fn pause(&self) -> Result<(), Error> {
        self.barrier.set_resumed(false);
        if self.barrier.stop_vcpus(PAUSE_TIMEOUT) {
            return Ok(());
        }
        self.resume();
        Err(Error::new("cannot pause: a vCPU is waiting for a drive or a page"))
    }

    pub fn resume(&self) {
        self.barrier.set_resumed(true);
    }

    /// Only while the machine is paused.
    pub fn vcpus(&self) -> impl Iterator<Item = MutexGuard<'_, Vcpu>> {
        self.vcpus.iter().map(|vcpu| lock(vcpu))
    }

    pub fn press_ctrl_alt_del(&self) -> Result<(), Error> {
        ensure!(self.bus.platform.press_ctrl_alt_del(), "the guest does not read its keyboard");
        Ok(())
    }

    pub fn metrics(&self) -> Vec<CounterGroup> {
        let mut groups = self.bus.platform.metrics();
        groups.push(CounterGroup::new("uart", None, self.bus.console.counters.clone()));
        groups.push(CounterGroup::new("vcpu", None, self.bus.exits.clone()));
        groups
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.barrier.abandon();
        self.bus.unplug_all();
    }
}
