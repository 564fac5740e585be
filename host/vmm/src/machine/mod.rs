//! The running machine: KVM, its memory, its vCPUs and its devices.
//!
//! A start that fails leaves nothing behind: no guest code has run, and no thread or drive stays.

mod boot_timer;
mod bus;
mod console;
mod cpuid;
mod gate;
mod memory;
pub mod recovery;
mod vcpu;
mod vm;

use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvm_ioctls::Kvm;
use rekindle_devices::virtio::VirtioDevice;
use vmm_sys_util::signal::Killable;

use crate::boot::Loaded;
use crate::config::Config;
use crate::error::{Context, Error, ensure};
use crate::metrics::Source;
use crate::threads::{self, Role};
use crate::{layout, terminal};
pub use boot_timer::BootTimer;
use bus::Bus;
use console::Console;
use gate::Gate;
pub use memory::allocate_ram;
use vcpu::Vcpu;
use vm::Vm;

/// A vCPU that is inside a device may be waiting for a disk or a vhost-user server.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const INTERRUPT_EVERY: Duration = Duration::from_millis(1);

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
    pub lossless_console: bool,
}

/// Dropping it closes the devices, in preparation for the end of the process.
pub struct Machine {
    bus: Arc<Bus>,
    gate: Arc<Gate>,
    vcpus: Vec<JoinHandle<()>>,
    interrupting_signal: i32,
}

impl Machine {
    pub fn start(
        config: &Config,
        Loaded { memory, entry, .. }: Loaded,
        Peripherals { virtio, boot_timer, lossless_console }: Peripherals,
        on_stop: OnStop,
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
        let bus =
            Bus::new(console, keyboard_irq, boot_timer, transports.collect::<Result<_, _>>()?);
        let interrupting_signal = threads::interrupting_signal()?;
        let mut machine =
            Self { bus: bus.into(), gate: Arc::default(), vcpus: Vec::new(), interrupting_signal };

        let mut features = cpuid::supported(&kvm)?;
        config.cpu.change_cpuid(&mut features)?;
        for index in 0..config.machine.vcpus {
            let leaves = cpuid::for_vcpu(&features, index, &config.machine)?;
            let vcpu = Vcpu::new(vm.clone(), index, &leaves, &config.cpu)?;
            // The others wait until the first wakes them.
            if index == 0 {
                vcpu.enter_kernel_at(entry)?;
            }
            machine.spawn(vcpu, index, on_stop.clone())?;
        }
        // As in Firecracker, a console that goes to a file has no input.
        if config.serial.serial_out_path.is_none() {
            let console = machine.bus.console.clone();
            threads::spawn(Role::Console, move || console.forward_stdin())?;
            terminal::take();
        }
        machine.resume();
        Ok(machine)
    }

    fn spawn(&mut self, vcpu: Vcpu, index: u8, on_stop: OnStop) -> Result<(), Error> {
        let (bus, gate) = (self.bus.clone(), self.gate.clone());
        let work = move || {
            let outcome = if gate.pass() { vcpu.run(&bus, &gate).transpose() } else { None };
            gate.leave();
            outcome.map(&*on_stop);
        };
        self.vcpus.push(threads::spawn(Role::Vcpu(index), work)?);
        Ok(())
    }

    /// Once it succeeds, no vCPU runs, and none is half way through an access to a device.
    pub fn pause(&self) -> Result<(), Error> {
        self.gate.set_open(false);
        let deadline = Instant::now() + LONGEST_PAUSE;
        while Instant::now() < deadline {
            // A signal that comes just before a vCPU enters the guest is lost, so it is repeated.
            for thread in &self.vcpus {
                let _ = thread.kill(self.interrupting_signal);
            }
            if self.gate.await_idle(self.vcpus.len(), INTERRUPT_EVERY) {
                return Ok(());
            }
        }
        self.resume();
        Err(Error::new("cannot pause: a vCPU is waiting for a drive that does not answer"))
    }

    pub fn resume(&self) {
        self.gate.set_open(true);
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
