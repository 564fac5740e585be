//! From a configuration to a running guest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::{BootImage, DriveHandle};

use super::{Handle, MainLoop, Reporter, Running, Step};
use crate::arch::{VirtioLayout, layout};
use crate::config::{Backing, Config, ConfigFile, Drive, LoadBody};
use crate::devices::{DeviceHandles, Devices, open_disk};
use crate::error::Error;
use crate::first_stage::FirstStage;
use crate::machine::{BootTimer, Machine, OnStop, Peripherals};
use crate::metrics::CounterGroup;
use crate::monitor::Phase;
use crate::patching::{KernelPatches, PatchCounts};
use crate::start_record::StartRecord;
use crate::{log, sandbox};

impl Handle {
    /// Returns at once. After a start that fails, the VM can be configured and started again.
    pub(crate) fn start(
        &self,
        snapshot: Option<LoadBody>,
        reporter: Option<Reporter>,
    ) -> Result<(), Error> {
        let mut state = self.monitor.state();
        state.phase.ensure_configuring()?;
        let job =
            move |main: &mut MainLoop| main.start(snapshot.as_ref()).map(|()| Step::Done(None));
        self.submit(Box::new(job), reporter)?;
        state.phase = Phase::Starting;
        Ok(())
    }

    /// The VM starts as soon as the main loop runs. Returns whether that may wait for another process.
    pub fn start_from(&self, mut file: ConfigFile) -> Result<bool, Error> {
        file.logger.take().map_or(Ok(()), log::configure)?;
        file.metrics
            .take()
            .map_or(Ok(()), |settings| self.monitor.metrics.open(&settings.metrics_path))?;
        let snapshot = file.snapshot.take();
        self.monitor.reconfigure(|config| {
            let has_pci = config.has_pci;
            *config = file.check()?;
            config.has_pci = has_pci;
            Ok(())
        })?;
        let may_wait = snapshot.is_some() || self.monitor.config().needs_daemon_or_attester();
        self.start(snapshot, None).map(|()| may_wait)
    }
}

impl MainLoop {
    /// Boots the configuration, or loads a snapshot.
    fn start(&mut self, snapshot: Option<&LoadBody>) -> Result<(), Error> {
        let started = match snapshot {
            Some(body) => self.restore(body),
            None => self.boot(&self.monitor.config()),
        };
        let mut state = self.monitor.state();
        let (running, record) = started.inspect_err(|_| state.phase = Phase::Configuring)?;
        let is_paused = snapshot.is_some_and(|body| !body.resume_vm);
        state.phase = if is_paused { Phase::Paused } else { Phase::Running };
        state.drives = record.drives.clone();
        state.record = Some(Arc::new(record));
        drop(state);
        running.glance_at_patches();
        self.running = Some(running);
        self.monitor.metrics.write();
        Ok(())
    }

    pub(super) fn on_stop(&self) -> OnStop {
        let main_loop = self.handle();
        Arc::new(move |outcome| main_loop.stop(outcome))
    }

    pub(super) fn adopt(
        &self,
        machine: Machine,
        devices: Devices,
        patches: KernelPatches,
        mut metrics: Vec<CounterGroup>,
    ) -> Running {
        metrics.extend(machine.metrics());
        let patch_counts = Arc::<PatchCounts>::default();
        if machine.link().state().is_patching {
            metrics.push(CounterGroup::new("patches", None, patch_counts.clone()));
        }
        self.monitor.metrics.add_groups(metrics);
        let monitor = self.monitor.clone();
        let daemon_socket = self.options.daemon_socket.clone();
        Running {
            machine,
            devices,
            monitor,
            daemon_socket,
            has_base: false.into(),
            marks: Default::default(),
            holds: Default::default(),
            kernel_patches: patches.into(),
            patch_counts,
            patch_lines: Default::default(),
            pager: None,
        }
    }

    fn boot(&self, config: &Config) -> Result<(Running, StartRecord), Error> {
        let began = Instant::now();
        let boot_timer = self.options.boot_timer.then(BootTimer::start);
        let source = config.boot_source()?;
        let daemon_socket = &self.options.daemon_socket;
        let (devices, opened) =
            Devices::open(config, &self.monitor.metadata, |drive| open_disk(drive, daemon_socket))?;
        let DeviceHandles { virtio, verified: handles, mut metrics } = opened;
        let image = source.image.as_deref().map(|spec| self.boot_image(spec, config, &handles));
        let image = image.transpose()?;
        let (mut patches, link) = self.patches_at_boot(config)?;
        let drives_open = Instant::now();
        let slots: Vec<_> = layout::virtio_slots().take(virtio.len()).collect();
        let release = image.as_ref().map(|(image, _)| image.clone());
        let layout = if config.has_pci { VirtioLayout::Pci } else { VirtioLayout::Mmio(&slots) };
        let mut first_stage = FirstStage { config, virtio: layout, image }.run()?;
        let kernel_loaded = Instant::now();
        if link.is_patching {
            patches.set_moves(std::mem::take(&mut first_stage.loaded.moves));
        }
        let tpm = self.measure_boot(config, release.as_ref(), &first_stage, &handles)?;
        if let Some(tpm) = &tpm {
            patches
                .all()
                .chain(link.services.all())
                .try_for_each(|patch| tpm.measure_patch(patch))?;
            metrics.push(CounterGroup::new("attestation", None, tpm.counters.clone()));
        }
        let link = self.guest_link(config, &handles, link);
        let peripherals = Peripherals {
            virtio,
            boot_timer,
            link,
            tpm,
            lossless_console: self.options.lossless_console,
        };
        let machine = Machine::boot(config, first_stage.loaded, peripherals, self.on_stop())?;
        devices.map_memory(machine.vm.clone(), machine.memory())?;
        config.machine.hotplug.map_or(Ok(()), |it| it.check_slots(machine.vm.free_slots()))?;
        machine.attach_input(config)?;
        sandbox::confine_started_main_thread();
        machine.resume();
        let now = Instant::now();
        let recovery = first_stage.recovery;
        let mut phases = vec![
            ("drives", drives_open - began),
            ("kernel", kernel_loaded - drives_open - recovery.unwrap_or_default()),
            ("machine", now - kernel_loaded),
        ];
        phases.extend(recovery.map(|took| ("recovery", took)));
        let running = self.adopt(machine, devices, patches, metrics);
        Ok((running, StartRecord::new(now, phases, first_stage.record, handles)))
    }

    /// A drive that names the image in the same way decides the release. Otherwise a channel that has
    /// just moved, or an overlay of an older version, would part the kernel from its modules.
    fn boot_image<'a>(
        &self,
        spec: &ImageSpec,
        config: &'a Config,
        handles: &BTreeMap<String, DriveHandle>,
    ) -> Result<(BootImage, Option<&'a Drive>), Error> {
        let is_same = |drive: &&Drive| matches!(&drive.backing, Backing::Verified(its) if its.name == spec.name && its.domain == spec.domain);
        match config.drives().find(is_same) {
            Some(drive) => Ok((handles[&drive.id].boot_image(), Some(drive))),
            None => BootImage::open(spec, &self.options.daemon_socket)
                .map(|image| (image, None))
                .map_err(|refusal| Error::Refused(refusal.about("boot source"))),
        }
    }
}
