//! From a snapshot to a VM that goes on where it was. Everything is checked before the guest runs, and
//! a refusal leaves no file behind.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_devices::virtio::GuestRam;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::{DriveHandle, Layer, Release};
use rekindle_disk::protocol::Refusal;
use rekindle_format::ReleaseKind;
use rekindle_format::snapshot::{self, MEMORY_STREAM, Snapshot};
use serde_json::json;

use super::{MainLoop, Running};
use crate::config::{
    Backend, BackendType, Backing, Drive, HugePages, LoadBody, MachineConfig, SnapshotSource,
};
use crate::devices::{DeviceHandles, Devices, OpenDisk, open_disk};
use crate::error::{Context, Error, ensure};
use crate::machine::{Machine, Peripherals};
use crate::memory::allocate_ram;
use crate::monitor::Monitor;
use crate::pause::PauseBarrier;
use crate::sandbox;
use crate::snapshot::page_server::{self, PageServer};
use crate::snapshot::{
    Marks, OnMissingPage, Pager, SavedVm, Userfault, map_pooled_ram, memory_file, read_state,
};
use crate::start_record::StartRecord;

/// A vCPU that waits for the page itself may not come to the barrier, and need not.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);

enum OpenSnapshot {
    Files { state: PathBuf, memory: Backend },
    Published(Box<Release>, Box<ImageSpec>),
}

/// Who supplies the pages that guest RAM does not have yet.
enum PageFaultHandler {
    /// Anonymous memory, or a mapped file.
    Kernel,
    Server(PageServer),
    Pager(Pager, DriveHandle),
}

/// Overlays that a load has made. They go if it fails, or they would refuse the next.
#[derive(Default)]
struct NewOverlays(Vec<PathBuf>);

impl Drop for NewOverlays {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(std::fs::remove_file(path)));
    }
}

impl MainLoop {
    /// Firecracker ends when it cannot load a snapshot's files, and its clients wait for that. A
    /// published snapshot or a verified drive may only lack its origin, and so can be tried again.
    pub(super) fn restore(&mut self, body: &LoadBody) -> Result<(Running, StartRecord), Error> {
        ensure!(
            self.monitor.config().is_blank(),
            "a snapshot brings its own machine and devices, so none may be configured"
        );
        let source = body.source()?;
        let has_files = matches!(source, SnapshotSource::Files { .. });
        self.load(body, source).inspect_err(|error| {
            if has_files && !matches!(error, Error::Refused(_)) {
                self.fatal_error = Some(Error::new(error.to_string()));
            }
        })
    }

    fn load(
        &self,
        body: &LoadBody,
        source: SnapshotSource,
    ) -> Result<(Running, StartRecord), Error> {
        let began = Instant::now();
        let before = self.monitor.config();
        let (source, snapshot) = OpenSnapshot::open(source, &self.options.daemon_socket)?;
        let (name, published) = source.describe();
        let failure = format!("cannot load the snapshot {name}");
        let Snapshot { drives, machine: SavedVm { config, machine: state, link, patches }, .. } =
            snapshot;
        let mut config = body.configure(config, &drives, published.as_ref()).context(&failure)?;
        config.serial = before.serial.clone();
        config.has_pci = state.has_pci();

        let mut overlays = NewOverlays::default();
        let open = |drive: &Drive| self.reopen(drive, &drives, &source, &mut overlays);
        let (devices, opened) = Devices::open(&config, &self.monitor.metadata, open)?;
        devices.set_paused(true);
        let drives_open = Instant::now();
        let marks = match &source {
            OpenSnapshot::Published(release, _) if config.machine.track_dirty_pages => {
                Marks::at_load(release.opened().root_hash)
            }
            _ => Marks::default(),
        };
        let advances_clock =
            body.clock_realtime || body.clock_realtime_if_possible && state.can_advance_clock();
        let (memory, fault_handler) = source.into_memory(&config.machine)?;
        let memory_ready = Instant::now();
        let DeviceHandles { virtio, verified: handles, metrics } = opened;
        let peripherals = Peripherals {
            virtio,
            boot_timer: None,
            tpm: None,
            link: self.guest_link(&config, &handles, link),
            lossless_console: self.options.lossless_console,
        };
        let machine =
            Machine::restore(&config, memory, state, advances_clock, peripherals, self.on_stop());
        let machine = machine.context(&failure)?;
        devices.map_memory(machine.vm.clone(), machine.memory()).context(&failure)?;
        if let PageFaultHandler::Pager(pager, _) = &fault_handler {
            pager
                .commit(pause_on_missing_page(self.monitor.clone(), machine.barrier.clone()))
                .context(&failure)?;
        }
        machine.attach_input(&config)?;
        sandbox::confine_started_main_thread();

        overlays.0.clear();
        self.monitor.state().config = Arc::new(config);
        let mut running = self.adopt(machine, devices, patches, metrics);
        if running.machine.link().state().has_module {
            running.machine.link().call_main();
        }
        running.has_base.set(true);
        running.marks = marks.into();
        match fault_handler {
            PageFaultHandler::Kernel => {}
            // vCPUs outlive the machine, and must never find zeros where a page is missing.
            PageFaultHandler::Server(server) => std::mem::forget(server),
            PageFaultHandler::Pager(pager, handle) => {
                running.pager = Some(pager);
                self.monitor.state().memory = Some(handle);
            }
        }
        if body.resume_vm {
            running.devices.set_paused(false);
            running.machine.resume();
        }
        let now = Instant::now();
        self.monitor.metrics.note_latency("load_snapshot", now - began);
        let phases = vec![
            ("drives", drives_open - began),
            ("memory", memory_ready - drives_open),
            ("machine", now - memory_ready),
        ];
        let boot =
            json!({ "release": published.map(|_| name), "kernel": "snapshot", "kaslr_us": null });
        Ok((running, StartRecord::new(now, phases, boot, handles)))
    }

    fn reopen(
        &self,
        drive: &Drive,
        all: &[snapshot::Drive],
        source: &OpenSnapshot,
        overlays: &mut NewOverlays,
    ) -> Result<OpenDisk, Error> {
        let socket = &self.options.daemon_socket;
        let saved = all.iter().find(|saved| saved.id == drive.id);
        let (Backing::Verified(spec), Some(saved @ snapshot::Drive { release: Some(release), .. })) =
            (&drive.backing, saved)
        else {
            return open_disk(drive, socket);
        };
        let refused =
            |refusal: Refusal| Error::Refused(refusal.about(format!("drive {}", drive.id)));
        let layer = release.layer.map(|_| source.layer(saved)).transpose().map_err(refused)?;
        let (disk, handle) =
            rekindle_disk::drive::resume(spec, drive.read_only, socket, release, layer)
                .map_err(refused)?;
        overlays.0.extend(spec.overlay.clone().filter(|_| !drive.read_only));
        Ok((Box::new(disk), Some(handle)))
    }
}

impl OpenSnapshot {
    fn open(
        source: SnapshotSource,
        daemon_socket: &Path,
    ) -> Result<(Self, Snapshot<SavedVm>), Error> {
        match source {
            SnapshotSource::Files { state, memory } => {
                let snapshot = read_state(&state)?;
                Ok((Self::Files { state, memory }, snapshot))
            }
            SnapshotSource::Published(spec) => {
                let release = Release::open(&spec, ReleaseKind::Snapshot, daemon_socket)?;
                let snapshot = release.state::<SavedVm>()?;
                snapshot
                    .check_limits(&snapshot.machine.config, release.opened().size)
                    .context(release.name())?;
                Ok((Self::Published(release.into(), spec), snapshot))
            }
        }
    }

    /// Its name; and if it is published, the settings for its drives, which stay in its trust domain.
    fn describe(&self) -> (String, Option<ImageSpec>) {
        match self {
            Self::Files { state, .. } => (state.display().to_string(), None),
            Self::Published(release, spec) => {
                let domain = Some(release.opened().domain.clone());
                (release.name().to_string(), Some(ImageSpec { domain, ..ImageSpec::clone(spec) }))
            }
        }
    }

    fn layer(&self, drive: &snapshot::Drive) -> Result<Layer, Refusal> {
        match self {
            Self::Files { state, .. } => Layer::open(&drive.layer_path(state)),
            Self::Published(release, _) => Layer::fetch(release, &drive.layer_stream()),
        }
    }

    fn into_memory(self, machine: &MachineConfig) -> Result<(GuestRam, PageFaultHandler), Error> {
        match self {
            Self::Files {
                memory: Backend { backend_type: BackendType::File, backend_path },
                ..
            } => Ok((memory_file::load(&backend_path, machine)?, PageFaultHandler::Kernel)),
            Self::Files {
                memory: Backend { backend_type: BackendType::Uffd, backend_path },
                ..
            } => {
                let memory = allocate_ram(machine)?;
                let server = page_server::connect(&backend_path, &memory, machine)?;
                Ok((memory, PageFaultHandler::Server(server)))
            }
            Self::Published(release, _) => published_memory(*release, machine),
        }
    }
}

fn published_memory(
    mut release: Release,
    machine: &MachineConfig,
) -> Result<(GuestRam, PageFaultHandler), Error> {
    let name = release.name().clone();
    let has = release.opened().size;
    let needs = machine.ram_bytes();
    ensure!(has == needs, "{name} has {has} bytes of memory, and its state needs {needs}");
    if let Some((memory, faults, pool)) = map_pooled_ram(&mut release, machine) {
        let (drive, handle) = release.into_drive()?;
        let pager = Pager::start(faults, Some(pool), drive)?;
        return Ok((memory, PageFaultHandler::Pager(pager, handle)));
    }
    let memory = allocate_ram(machine)?;
    if machine.huge_pages == HugePages::None {
        match Userfault::register(&memory, false) {
            Ok(faults) => {
                let (drive, handle) = release.into_drive()?;
                let pager = Pager::start(faults, None, drive)?;
                return Ok((memory, PageFaultHandler::Pager(pager, handle)));
            }
            Err(why) => tracing::warn!(
                "{name}: all of its memory is fetched first, for lack of userfaultfd: {why}"
            ),
        }
    }
    let store =
        |offset, data: &[u8]| memory_file::store(&memory, offset, data).map_err(Refusal::failed);
    release.copy(MEMORY_STREAM, store)?;
    Ok((memory, PageFaultHandler::Kernel))
}

fn pause_on_missing_page(monitor: Arc<Monitor>, barrier: Arc<PauseBarrier>) -> OnMissingPage {
    Box::new(move |missing| {
        barrier.set_held(missing.is_some());
        match missing {
            Some(why) => {
                barrier.stop_vcpus(STOP_TIMEOUT);
                tracing::error!("the microVM is paused until it has a page of its memory: {why}");
            }
            None => tracing::info!("the microVM has the pages that it lacked"),
        }
        monitor.state().missing_page = missing.map(str::to_owned);
    })
}
