//! What can be done to a VM once it runs. Each change reaches both its device and the configuration.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use rekindle_devices::balloon::Balloon;
use rekindle_devices::limiter::Limits;
use rekindle_devices::memory_hotplug::MemoryHotplug;
use rekindle_devices::service::Handle;
use rekindle_disk::Throttle;
use serde_json::{Value, json};

use crate::config::{BalloonConfig, InterfacePatch, PmemPatch};
use crate::devices::Devices;
use crate::error::{Context, Error, ensure};
use crate::machine::Machine;
use crate::monitor::{Monitor, Phase};
use crate::patching::{KernelPatches, PatchCounts};
use crate::snapshot::{Marks, Pager};

/// Dropping it closes the devices.
pub(crate) struct Running {
    pub machine: Machine,
    pub(super) devices: Devices,
    pub(super) monitor: Arc<Monitor>,
    pub(super) daemon_socket: PathBuf,
    /// Whether there is an earlier snapshot that a diff can build on.
    pub(super) has_base: Cell<bool>,
    pub(super) marks: RefCell<Marks>,
    /// How many clients of a capture keep the VM paused.
    pub(super) holds: Cell<usize>,
    pub(super) kernel_patches: RefCell<KernelPatches>,
    pub(super) patch_counts: Arc<PatchCounts>,
    /// The guest can make patches fail as often as it likes.
    pub(super) patch_lines: RefCell<Throttle>,
    /// Drops last, since the devices may need pages to stop.
    pub(super) pager: Option<Pager>,
}

impl Running {
    /// It waits for no origin. While the VM is paused, its memory and its devices stand still.
    pub fn set_paused(&self, is_paused: bool) -> Result<(), Error> {
        let began = Instant::now();
        // The vCPUs stop first and go on last, since they may be waiting for a device.
        if is_paused {
            self.machine.pause()?;
        }
        self.devices.set_paused(is_paused);
        if !is_paused {
            self.machine.resume();
        }
        self.monitor.state().phase = if is_paused { Phase::Paused } else { Phase::Running };
        let metric = if is_paused { "pause_vm" } else { "resume_vm" };
        self.monitor.metrics.note_latency(metric, began.elapsed());
        Ok(())
    }

    pub fn patch_interface(&self, patch: &InterfacePatch) -> Result<(), Error> {
        let id = &patch.iface_id;
        let device = self.devices.interfaces.get(id);
        device.context(format_args!("there is no network interface {id}"))?.with(|net| {
            net.rx_limiter.update(patch.rx_rate_limiter.unwrap_or_default());
            net.tx_limiter.update(patch.tx_rate_limiter.unwrap_or_default());
        });
        self.monitor.reconfigure(|config| {
            let named = config.interfaces.iter_mut().filter(|it| it.body.iface_id == *id);
            named.for_each(|interface| interface.body.apply(patch));
            Ok(())
        })
    }

    pub fn patch_pmem(&self, PmemPatch { id, rate_limiter }: PmemPatch) -> Result<(), Error> {
        let device = self.devices.pmem.get(&id).context(format_args!("there is no pmem {id}"))?;
        device.with(|pmem| pmem.limiter.update(rate_limiter.unwrap_or_default()));
        self.monitor.reconfigure(|config| {
            for pmem in config.pmem.iter_mut().filter(|pmem| pmem.id == id) {
                pmem.rate_limiter = Limits::merge(pmem.rate_limiter, rate_limiter);
            }
            Ok(())
        })
    }

    fn memory_hotplug(&self) -> Result<&Handle<MemoryHotplug>, Error> {
        let why = "the microVM was started without /hotplug/memory";
        self.devices.memory_hotplug.as_ref().context(why)
    }

    pub fn memory_hotplug_status(&self) -> Result<Value, Error> {
        let mut status = json!(self.monitor.config().machine.hotplug);
        self.memory_hotplug()?.with(|memory| {
            status["plugged_size_mib"] = json!(memory.plugged_size() >> 20);
            status["requested_size_mib"] = json!(memory.requested_size() >> 20);
        });
        Ok(status)
    }

    pub fn request_memory(&self, mib: u32) -> Result<(), Error> {
        let device = self.memory_hotplug()?;
        ensure!(device.is_active(), "the guest has not started the memory hot-plug device");
        ensure!(
            device.with(|memory| memory.request(u64::from(mib) << 20)),
            "`requested_size_mib` must be a multiple of `block_size_mib`, up to `total_size_mib`"
        );
        Ok(())
    }

    fn hinting_balloon(&self) -> Result<&Handle<Balloon>, Error> {
        let (device, balloon) = self.balloon()?;
        ensure!(balloon.free_page_hinting, "the balloon's `free_page_hinting` is off");
        Ok(device)
    }

    pub fn command_hinting(&self, command: impl FnOnce(&mut Balloon)) -> Result<(), Error> {
        let device = self.hinting_balloon()?;
        ensure!(device.is_active(), "the guest has not started the balloon");
        device.with(command);
        Ok(())
    }

    pub fn hinting_status(&self) -> Result<Value, Error> {
        let hinting = self.hinting_balloon()?.with(|balloon| balloon.hinting);
        Ok(json!({ "host_cmd": hinting.host_command, "guest_cmd": hinting.guest_command }))
    }

    fn balloon(&self) -> Result<(&Handle<Balloon>, BalloonConfig), Error> {
        let both = self.devices.balloon.as_ref().zip(self.monitor.config().balloon);
        both.context("there is no balloon")
    }

    fn keep_balloon(&self, balloon: BalloonConfig) -> Result<(), Error> {
        self.monitor.reconfigure(|config| {
            config.balloon = Some(balloon);
            Ok(())
        })
    }

    pub fn resize_balloon(&self, mib: u32) -> Result<(), Error> {
        let (device, mut balloon) = self.balloon()?;
        ensure!(device.is_active(), "the guest has not started the balloon");
        balloon.amount_mib = mib;
        self.keep_balloon(balloon)?;
        device.with(|device| device.set_target(mib));
        Ok(())
    }

    pub fn set_statistics_interval(&self, seconds: u16) -> Result<(), Error> {
        let (device, mut balloon) = self.balloon()?;
        ensure!(
            (seconds == 0) == (balloon.stats_polling_interval_s == 0),
            "the balloon's statistics cannot be turned on or off once the microVM runs"
        );
        balloon.stats_polling_interval_s = seconds;
        device.with(|device| device.set_statistics_interval(balloon.settings().statistics_every));
        self.keep_balloon(balloon)
    }

    pub fn balloon_statistics(&self) -> Result<Value, Error> {
        let (device, balloon) = self.balloon()?;
        ensure!(balloon.stats_polling_interval_s > 0, "the balloon's statistics are off");
        Ok(device.with(|device| device.statistics()).into())
    }
}
