//! From a paused VM to a snapshot's files. A failure changes neither the VM nor any earlier file.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use rekindle_disk::SharedStorage;
use rekindle_disk::os::HostFile;
use rekindle_format::snapshot::{self, DriveRelease, Snapshot};

use super::Running;
use crate::config::{Config, CreateBody, SnapshotType};
use crate::error::{Context, Error, ensure};
use crate::monitor::Phase;
use crate::snapshot::memory_file::{self, Pages};
use crate::snapshot::{AtomicFile, SavedVm};

impl Running {
    /// It waits for no drive's origin: requests in flight start again after a load.
    pub fn save(&self, body: &CreateBody) -> Result<(), Error> {
        let began = Instant::now();
        let config = self.monitor.config();
        ensure!(
            self.monitor.phase() == Phase::Paused,
            "a snapshot needs a paused microVM; PATCH /vm first"
        );
        config.ensure_savable()?;
        let mut state = AtomicFile::create(&body.snapshot_path)?;
        let memory = AtomicFile::create(&body.mem_file_path)?;
        let mut files = Vec::new();
        let drives = config
            .drives()
            .map(|drive| self.save_drive(&drive.id, &body.snapshot_path, &mut files));
        let drives = drives.collect::<Result<_, _>>()?;
        for (id, pmem) in &self.devices.pmem {
            pmem.with(|pmem| pmem.flush()).context(format_args!("cannot flush pmem {id}"))?;
        }
        // Before the memory, which KVM may still write to as it gives up its state.
        let machine = self.save_machine(&config)?;
        let is_diff = self.save_memory(&config, body.snapshot_type, &memory)?;
        let snapshot = self.describe(&config, drives, machine, is_diff);
        let bytes = snapshot.encode().context("cannot write the state")?;
        state.file.write_all(&bytes).map_err(|why| state.failed(why))?;
        files.extend([memory, state]);
        AtomicFile::commit(files)?;
        self.keep_layers(&snapshot.drives, &body.snapshot_path);
        self.machine.vm.forget_changes();
        self.marks.take();
        self.has_base.set(true);
        let kind = if body.snapshot_type == SnapshotType::Full { "full" } else { "diff" };
        self.monitor.metrics.note_latency(&format!("{kind}_create_snapshot"), began.elapsed());
        Ok(())
    }

    pub(super) fn save_machine(&self, config: &Config) -> Result<SavedVm, Error> {
        Ok(SavedVm {
            config: config.to_json(),
            machine: self.machine.save()?,
            link: self.machine.link().state().clone(),
            patches: self.kernel_patches.borrow().clone(),
        })
    }

    pub(super) fn describe(
        &self,
        config: &Config,
        drives: Vec<snapshot::Drive>,
        machine: SavedVm,
        is_diff: bool,
    ) -> Snapshot<SavedVm> {
        let interfaces = config.interfaces.iter().map(|it| it.body.iface_id.clone()).collect();
        let memory_size = memory_file::size(self.machine.memory());
        Snapshot { memory_size, is_diff, drives, interfaces, machine }
    }

    /// The guest's addresses that hold nothing and must not be touched, in order.
    pub(super) fn unplugged(&self) -> Vec<Range<u64>> {
        let hotplug = self.devices.memory_hotplug.as_ref();
        hotplug.map(|it| it.with(|it| it.unplugged())).unwrap_or_default()
    }

    fn keep_layers(&self, drives: &[snapshot::Drive], state: &Path) {
        for drive in
            drives.iter().filter(|it| it.release.as_ref().is_some_and(|it| it.layer.is_some()))
        {
            let handle = self.monitor.state().drives.get(&drive.id).cloned();
            if let Some(Err(why)) = handle.map(|handle| handle.keep_layer(&drive.layer_path(state)))
            {
                tracing::warn!("the host will not retain the release of drive {}: {why}", drive.id);
            }
        }
    }

    fn save_drive(
        &self,
        id: &str,
        state: &Path,
        files: &mut Vec<AtomicFile>,
    ) -> Result<snapshot::Drive, Error> {
        let failure = format!("cannot save drive {id}");
        ensure!(snapshot::Drive::is_usable_id(id), "{failure}: its ID is empty or has a slash");
        let mut saved = snapshot::Drive { id: id.to_owned(), release: None };
        let status = self.monitor.drive_status(id).ok();
        let staged =
            status.as_ref().map(|_| AtomicFile::create(&saved.layer_path(state))).transpose()?;
        let file =
            staged.as_ref().map(|staged| staged.file.try_clone()).transpose().context(&failure)?;
        let file = file.map(|file| Arc::new(HostFile::new(file)) as SharedStorage);
        let layer = self.devices.drives[id]
            .with_disk(|disk| disk.freeze(file))
            .flatten()
            .context(&failure)?;
        files.extend(staged.filter(|_| layer.is_some()));
        saved.release = status.map(|status| DriveRelease {
            name: status.name,
            version: status.version,
            root_hash: status.root_hash,
            layer,
        });
        Ok(saved)
    }

    /// Returns whether the file still has to be merged into an earlier one.
    fn save_memory(
        &self,
        config: &Config,
        kind: SnapshotType,
        staged: &AtomicFile,
    ) -> Result<bool, Error> {
        let memory = self.machine.memory();
        let changed = config
            .machine
            .track_dirty_pages
            .then(|| self.machine.vm.changed_pages())
            .transpose()?;
        let is_diff = kind == SnapshotType::Diff && self.has_base.get();
        let pages = match &changed {
            _ if !is_diff => Pages::NotZeros,
            Some(changed) => Pages::Changed(changed),
            None => Pages::All,
        };
        if let (Some(pager), Pages::NotZeros | Pages::All) = (&self.pager, &pages) {
            pager.fill()?;
        }
        let unplugged = self.unplugged();
        let write = || {
            let size = memory_file::size(memory);
            let is_merged = is_diff && memory_file::copy_earlier(&staged.path, size, &staged.file)?;
            memory_file::write(memory, &pages, &unplugged, &staged.file)
                .map(|()| is_diff && !is_merged)
        };
        write().map_err(|why| staged.failed(why))
    }
}
