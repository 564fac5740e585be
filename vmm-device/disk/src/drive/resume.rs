//! Opens a verified drive as a snapshot left it: on the same release, and over its frozen overlay.

use std::path::Path;
use std::sync::Arc;

use rekindle_format::ReleaseKind;
use rekindle_format::snapshot::DriveRelease;

use crate::config::ImageSpec;
use crate::drive::session::Session;
use crate::drive::{DriveHandle, Release, Target, VerifiedDrive, overlay_file, volume};
use crate::os::HostFile;
use crate::overlay::{Overlay, OverlayError};
use crate::protocol::Refusal;
use crate::{IoRequest, Storage};

/// A frozen overlay.
pub struct Layer(Overlay);

impl Layer {
    pub fn open(path: &Path) -> Result<Self, Refusal> {
        let found =
            overlay_file::open(path, true).map_err(|why| overlay_file::refusal(path, why))?;
        let missing = "it does not exist; keep it beside the snapshot's state file";
        Ok(Self(found.ok_or_else(|| overlay_file::refusal(path, missing))?.overlay))
    }

    pub fn into_overlay(self) -> Overlay {
        self.0
    }

    /// Copies it out of a published snapshot, within the host's limits on overlays.
    pub fn fetch(snapshot: &Release, stream: &str) -> Result<Self, Refusal> {
        let failed = |why: OverlayError| {
            Refusal::failed(format!("cannot use its {stream}: {why}")).about(snapshot.name())
        };
        let file = overlay_file::nameless(&snapshot.session.target.socket);
        let file = Arc::new(HostFile::new(file.map_err(|why| failed(why.into()))?));
        let mut quota = volume::quota(file.clone(), &snapshot.session, None);
        let size = snapshot.copy(stream, |offset, data| {
            let approved = quota.approve(&*file, offset, data.len() as u64);
            let written = approved.and_then(|()| file.write(data, offset));
            written.map_err(|why| failed(why.into()))
        })?;
        file.resize(size).map_err(|why| failed(why.into()))?;
        Overlay::open(file).map(Self).map_err(failed)
    }
}

/// The floor applies as to any start. An overlay that `spec` names is made from `layer`, and must
/// not exist.
pub fn resume<R: IoRequest>(
    spec: &ImageSpec,
    read_only: bool,
    socket: &Path,
    saved: &DriveRelease,
    layer: Option<Layer>,
) -> Result<(VerifiedDrive<R>, DriveHandle), Refusal> {
    spec.validate(read_only).map_err(Refusal::failed)?;
    let layer = layer.map(|layer| layer.0);
    let is_the_saved_one = layer.as_ref().map(Overlay::identity) == saved.layer
        && layer.as_ref().is_none_or(|layer| layer.binding().root_hash == saved.root_hash);
    if !is_the_saved_one {
        return Err(Refusal::failed("its frozen overlay belongs to another snapshot"));
    }
    let mut target = Target::for_start(spec, socket);
    target.pin(&saved.name, saved.version, saved.root_hash);
    target.request.is_drive = true;
    let own = format!("the snapshot was taken on {}:{}", saved.name, saved.version);
    let session = Session::open(&target).map_err(|refusal| refusal.about(own))?;
    session.opened.expect(ReleaseKind::Disk)?;
    let overlay = if read_only { layer } else { Some(thaw(layer, spec, &session)?) };
    VerifiedDrive::start(session, overlay, read_only, spec)
}

/// A checkpoint's drive has no layer, since its release holds the writes.
fn thaw(layer: Option<Overlay>, spec: &ImageSpec, session: &Session) -> Result<Overlay, Refusal> {
    let size = layer.as_ref().map_or(session.opened.size, Overlay::size);
    let Some(path) = &spec.overlay else {
        let fresh = overlay_file::throw_away(session, size)?;
        let mut overlay = fresh.limited(session, spec.quota);
        layer.into_iter().for_each(|layer| overlay.lay_over(layer));
        return Ok(overlay);
    };
    if path.symlink_metadata().is_ok() {
        let why =
            "it exists, and may hold later writes than the snapshot; remove it or name another";
        return Err(overlay_file::refusal(path, why));
    }
    let made = overlay_file::create(path, &session.opened, size, |new, file| {
        new.set_quota(volume::quota(file.clone(), session, spec.quota));
        layer.map_or(Ok(()), |mut layer| layer.copy_to(new))
    });
    let made = made.map_err(|why| overlay_file::refusal(path, why))?;
    // A load that fails must leave nothing that would refuse the next.
    made.keep(&session.target, path).inspect_err(|_| drop(std::fs::remove_file(path)))?;
    Ok(made.overlay)
}
