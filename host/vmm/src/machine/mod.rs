//! The running machine: KVM, its memory, its vCPUs and its devices.
//!
//! A start that fails leaves nothing behind: no guest code has run, and no thread or drive stays.

mod boot_timer;
mod bus;
pub mod recovery;
mod state;
mod vcpu;
mod vm;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use boot_timer::BootTimer;
use bus::Bus;
use rekindle_devices::virtio::{GuestRam, VirtioDevice};
pub use state::MachineState;
use vm::Vm;
use vm_memory::{Bytes, GuestAddress};

use crate::arch::{self, PlatformDevices, Stop, Vcpu, layout};
use crate::attestation::Attestation;
use crate::boot::LoadedGuest;
use crate::config::Config;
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

pub struct Peripherals {
    pub virtio: Vec<Box<dyn VirtioDevice>>,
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
    pub fn start(
        config: &Config,
        LoadedGuest { memory, entry, .. }: LoadedGuest,
        peripherals: Peripherals,
        on_stop: OnStop,
    ) -> Result<Self, Error> {
        let mut machine = Self::assemble(config, memory, peripherals)?;
        let vm = machine.vm.clone();
        for vcpu in arch::boot_vcpus(&vm.kvm, &vm.fd, config, entry)? {
            machine.add_vcpu(vcpu?, on_stop.clone())?;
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
        let vm = Arc::new(Vm::new(memory)?);
        for capability in config.cpu.required_capabilities() {
            let is_there = vm.kvm.check_extension_raw(capability.into()) > 0;
            ensure!(
                is_there,
                "the CPU template needs KVM's capability {capability}, which this host lacks"
            );
        }
        arch::create_interrupt_controllers(&vm.fd)?;
        if config.machine.track_dirty_pages {
            vm.track_dirty_pages()?;
        }
        let console =
            Console::new(vm.interrupt_line(layout::SERIAL_IRQ)?, &config.serial, lossless_console)?;
        let console = Arc::new(console);
        let platform = PlatformDevices::new(console.clone(), |irq| vm.interrupt_line(irq))?;
        let plug = |(device, slot)| vm.plug(device, slot).map(Some).map(Mutex::new);
        let virtio =
            virtio.into_iter().zip(layout::virtio_slots()).map(plug).collect::<Result<_, _>>()?;
        let bus = Bus { console, platform, boot_timer, link, tpm, virtio, exits: Arc::default() };
        let barrier = Arc::new(PauseBarrier::new(threads::kick_signal()?));
        bus.tpm.iter().for_each(|tpm| tpm.attach(barrier.clone()));
        bus.link.attach(vm.memory.clone(), vm.interrupt_line(layout::EVENT_IRQ)?);
        Ok(Self { vm, bus: bus.into(), barrier, vcpus: Vec::new() })
    }

    fn add_vcpu(&mut self, vcpu: Vcpu, on_stop: OnStop) -> Result<(), Error> {
        let role = Role::Vcpu(vcpu.index);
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
