//! From a configuration to a running guest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::{BootImage, DriveHandle};

use super::{MainLoop, Running};
use crate::config::{Backing, Config, Drive, LoadBody};
use crate::devices::{Devices, Parts, open_disk};
use crate::error::Error;
use crate::first_stage::FirstStage;
use crate::layout;
use crate::machine::{BootTimer, Machine, OnStop, Peripherals};
use crate::metrics::Source;
use crate::monitor::Phase;
use crate::patching::KernelPatches;
use crate::start_record::StartRecord;

impl MainLoop {
    /// Boots the configuration, or loads a snapshot.
    pub(crate) fn start(&mut self, snapshot: Option<&LoadBody>) -> Result<(), Error> {
        let started = match snapshot {
            Some(body) => self.restore(body),
            None => self.boot(&self.monitor.config()),
        };
        let mut state = self.monitor.state();
        let (running, record) = started.inspect_err(|_| state.phase = Phase::Configuring)?;
        let is_paused = snapshot.is_some_and(|body| !body.resume_vm);
        state.phase = if is_paused { Phase::Paused } else { Phase::Running };
        (state.drives, state.record) = (record.drives.clone(), Some(Arc::new(record)));
        drop(state);
        self.running = Some(running);
        self.monitor.metrics.write();
        Ok(())
    }

    pub(super) fn on_stop(&self) -> OnStop {
        let monitor = self.monitor.clone();
        Arc::new(move |outcome| monitor.stop(outcome))
    }

    pub(super) fn adopt(
        &self,
        machine: Machine,
        devices: Devices,
        patches: KernelPatches,
        mut metrics: Vec<Source>,
    ) -> Running {
        metrics.extend(machine.metrics());
        self.monitor.metrics.add_sources(metrics);
        let (monitor, daemon_socket) = (self.monitor.clone(), self.options.daemon_socket.clone());
        Running {
            machine,
            devices,
            monitor,
            daemon_socket,
            has_base: false.into(),
            kernel_patches: patches.into(),
            patch_lines: Default::default(),
            pager: None,
        }
    }

    fn boot(&self, config: &Config) -> Result<(Running, StartRecord), Error> {
        let (began, boot_timer) = (Instant::now(), self.options.boot_timer.then(BootTimer::start));
        let (source, daemon_socket) = (config.boot_source()?, &self.options.daemon_socket);
        let (devices, parts) =
            Devices::open(config, &self.monitor.metadata, |drive| open_disk(drive, daemon_socket))?;
        let Parts { virtio, verified: handles, mut metrics } = parts;
        let image = source.image.as_deref().map(|spec| self.boot_image(spec, config, &handles));
        let image = image.transpose()?;
        let (mut patches, link) = self.patches_at_boot(config)?;
        let drives_open = Instant::now();
        let slots: Vec<_> = layout::virtio_slots().take(virtio.len()).collect();
        let release = image.as_ref().map(|(image, _)| image.clone());
        let mut first_stage = FirstStage { config, slots: &slots, image }.run()?;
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
            metrics.push(Source::new("attestation", None, tpm.counters.clone()));
        }
        let link = self.guest_link(config, &handles, link);
        let peripherals = Peripherals {
            virtio,
            boot_timer,
            link,
            tpm,
            lossless_console: self.options.lossless_console,
        };
        let machine = Machine::start(config, first_stage.loaded, peripherals, self.on_stop())?;
        let (now, recovery) = (Instant::now(), first_stage.recovery);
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
