//! Turns a running VM into a release, which holds what has changed since its last one.

use std::fs::File;
use std::sync::Arc;

use rekindle_build::{
    BuildError, Checkpoint, Progress, PublishOptions, PublishReport, Signer, check_secrecy,
    publish_checkpoint,
};
use rekindle_daemon::read_identities;
use rekindle_disk::drive::export;
use rekindle_disk::os::HostFile;
use rekindle_disk::overlay::{Binding, Overlay};
use rekindle_disk::protocol::Refusal;
use rekindle_format::Ancestor;
use rekindle_vmm::config::CapturePurpose;
use serde::Serialize;

use super::capture::Capture;
use super::history::History;
use super::overlay::changes;
use super::rehearsal::rehearse;
use super::request::{CheckpointBody, read_signer, refusal_of};
use crate::folder::Folder;
use crate::provenance::Provenance;
use crate::registry::Vm;

#[derive(Serialize)]
pub struct CheckpointReport {
    #[serde(flatten)]
    pub release: PublishReport,
    /// For how long the guest stood still, if it was not to stop.
    pub pause_us: u64,
    /// Of the memory and the drive, since the release that it builds on.
    pub changed_bytes: u64,
    pub stopped: bool,
}

struct Job<'a> {
    vm: &'a Vm,
    provenance: Provenance,
    sockets: &'a Folder,
    history: History<'a>,
    options: &'a PublishOptions,
    key: Signer,
    stop: bool,
}

impl Vm {
    /// Unless it is to stop, the guest runs on while this uploads. After a failure it always does.
    pub fn checkpoint(
        &self,
        body: &CheckpointBody,
        mut progress: impl FnMut(Progress),
    ) -> Result<CheckpointReport, Refusal> {
        let (provenance, sockets) = self.provenance()?;
        let mut options = body.options(self.name())?;
        check_secrecy(&options, Some("a checkpoint")).map_err(refusal_of)?;
        let key = read_signer(&body.key, body.sign_command.clone())?;
        // Without them it shares less, and that is all.
        let identities = provenance.host.identities(provenance.image.domain.as_deref());
        options.identities = read_identities(&identities).unwrap_or_default();
        let about = |why: Refusal| why.about(self.name());
        let history = History::lock(&sockets, &options).map_err(about)?;
        let stop = body.stop;
        let job =
            Job { vm: self, provenance, sockets: &sockets, history, options: &options, key, stop };
        let mut outcome = job.attempt(true, &mut progress).map_err(about)?;
        // If what it builds on cannot be read twice in a row, it is damaged. The VM has all it needs.
        for shares in [true, false] {
            if matches!(outcome, Err(BuildError::Base { .. } | BuildError::Source { .. })) {
                outcome = job.attempt(shares, &mut progress).map_err(about)?;
            }
        }
        outcome.map_err(refusal_of)
    }
}

impl Job<'_> {
    fn attempt(
        &self,
        shares: bool,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Result<CheckpointReport, BuildError>, Refusal> {
        let Self { provenance, history, .. } = self;
        let (since, last) = if shares { history.last(provenance)? } else { None }.unzip();
        let purpose = CapturePurpose::Checkpoint;
        let Capture { report, files, hold } =
            Capture::take(provenance, self.sockets, purpose, since, self.stop)?;
        let drive_stream = files.root_drive()?.whole_stream();
        let storage = |file: &File| {
            file.try_clone().map(|file| Arc::new(HostFile::new(file))).map_err(Refusal::failed)
        };
        let memory = changes(Overlay::open(storage(&files.memory)?).map_err(Refusal::failed)?);
        let memory = memory.map_err(Refusal::failed)?;
        // A VM on taps is not tried, since a copy would have none.
        let rehearses = report.is_full && provenance.fork_obstacle.is_none();
        let profile = rehearses.then(|| rehearse(provenance, &files, &memory)).transpose();
        let drive_file = storage(&files.drive)?;
        let mut drive = Overlay::open(drive_file.clone()).map_err(Refusal::failed)?;
        let binding = drive.binding().clone();
        let base = match last.filter(|_| !report.is_full) {
            None if shares => history.image(&binding)?,
            last => last,
        };
        if base.is_none() {
            export::fill_in(&mut drive, drive_file, &provenance.image, &provenance.daemon_socket)?;
        }
        let checkpoint = Checkpoint {
            state: files.state.try_clone().map_err(Refusal::failed)?,
            memory,
            drive_stream,
            drive: changes(drive).map_err(Refusal::failed)?,
            base,
            continues_base: !report.is_full,
            profile: profile.clone().unwrap_or_default(),
            ancestors: self.ancestors(&binding, report.ancestors),
            process: provenance.process.clone(),
        };
        let changed = checkpoint.memory.blocks.len() + checkpoint.drive.blocks.len();
        let mut release = match publish_checkpoint(self.options, &self.key, checkpoint, progress) {
            Ok(release) => release,
            Err(why) => return Ok(Err(why)),
        };
        release.warnings.extend(profile.err().map(|why| {
            format!("no pages are listed for hosts to fetch ahead, so resuming is slower: {why}")
        }));
        history.remember(report.id, &release);
        if self.stop {
            self.vm.end()?;
        }
        drop(hold);
        Ok(Ok(CheckpointReport {
            release,
            pause_us: report.pause_us,
            changed_bytes: changed as u64 * rekindle_format::BLOCK_BYTES,
            stopped: self.stop,
        }))
    }

    /// The name's own earlier checkpoints are none: its floor and its versions speak for those.
    fn ancestors(&self, drive: &Binding, of_drive: Vec<Ancestor>) -> Vec<Ancestor> {
        let resumed = self.provenance.resumed_from.as_ref();
        let is_resumed = resumed.is_some_and(|it| Some(it.release) == drive.release);
        let image = drive.release.filter(|_| !is_resumed).map(|release| Ancestor {
            name: drive.name.clone(),
            version: drive.version,
            release,
            root_hash: drive.root_hash,
            superseded: false,
        });
        let resumed = resumed.filter(|it| it.name != self.options.name).cloned();
        of_drive.into_iter().chain(image).chain(resumed).collect()
    }
}
