//! Opens a verified drive as a snapshot left it: on the same release, and over its frozen overlay.

use std::path::Path;
use std::sync::Arc;

use rekindle_disk::{HostFile, Overlay, OverlayError, Request, Storage};
use rekindle_format::snapshot::DriveRelease;
use rekindle_format::{ReleaseKind, Selector};
use rekindle_proto::{ImageSpec, Opened, Refusal};

use crate::drive::start_target;
use crate::link::Link;
use crate::quota::Quota;
use crate::{DriveHandle, Release, VerifiedDrive, overlay_file};

/// A frozen overlay.
pub struct Layer(Overlay);

impl Layer {
    pub fn open(path: &Path) -> Result<Self, Refusal> {
        let found =
            overlay_file::open(path, true).map_err(|why| overlay_file::refusal(path, why))?;
        let missing = "it does not exist; keep it beside the snapshot's state file";
        Ok(Self(found.ok_or_else(|| overlay_file::refusal(path, missing))?.overlay))
    }

    /// Copies it out of a published snapshot, within the host's limits on overlays.
    pub fn fetch(snapshot: &Release, stream: &str) -> Result<Self, Refusal> {
        let failed = |why: OverlayError| {
            Refusal::failed(format!("cannot use its {stream}: {why}")).about(snapshot.name())
        };
        let file = overlay_file::nameless().map_err(|why| failed(why.into()))?;
        let (file, limits) = (Arc::new(HostFile::new(file)), snapshot.opened().overlay_limits);
        let quota = Quota { file: file.clone(), limit: limits.quota, keep_free: limits.keep_free };
        let mut guard = quota.into_guard();
        let size = snapshot.copy(stream, |offset, data| {
            let written = guard(offset, data.len() as u64).and_then(|()| file.write(data, offset));
            written.map_err(|why| failed(why.into()))
        })?;
        file.resize(size).map_err(|why| failed(why.into()))?;
        Overlay::open(file).map(Self).map_err(failed)
    }
}

/// The floor applies as to any start. An overlay that `spec` names is made from `layer`, and must
/// not exist.
pub fn resume<R: Request>(
    spec: &ImageSpec,
    read_only: bool,
    socket: &Path,
    saved: &DriveRelease,
    layer: Option<Layer>,
) -> Result<(VerifiedDrive<R>, DriveHandle), Refusal> {
    spec.validate(read_only).map_err(Refusal::failed)?;
    let layer = layer.map(|layer| layer.0);
    let is_the_saved_one = layer.as_ref().map(Overlay::identity) == saved.layer
        && layer.as_ref().map_or(read_only, |layer| layer.binding().root_hash == saved.root_hash);
    if !is_the_saved_one {
        return Err(Refusal::failed("its frozen overlay belongs to another snapshot"));
    }
    let mut target = start_target(spec, socket);
    let request = &mut target.request;
    if request.image.name == saved.name && matches!(request.image.selector, Selector::Channel(_)) {
        request.image.selector = Selector::Version(saved.version);
    }
    (request.root_hash, request.is_drive) = (Some(saved.root_hash), true);
    let own = format!("the snapshot was taken on {}:{}", saved.name, saved.version);
    let link = Link::open(&target).map_err(|refusal| refusal.about(own))?;
    link.opened.expect(ReleaseKind::Disk)?;
    let overlay = match layer {
        Some(layer) if !read_only => Some(thaw(layer, spec, &link.opened)?),
        as_it_is => as_it_is,
    };
    VerifiedDrive::start(link, overlay, read_only, spec)
}

fn thaw(mut layer: Overlay, spec: &ImageSpec, opened: &Opened) -> Result<Overlay, Refusal> {
    let Some(path) = &spec.overlay else {
        let fresh = overlay_file::throw_away(opened, layer.size())?;
        let mut overlay = fresh.limited(opened.overlay_limits, spec.quota);
        overlay.lay_over(layer);
        return Ok(overlay);
    };
    if path.symlink_metadata().is_ok() {
        let why =
            "it exists, and may hold later writes than the snapshot; remove it or name another";
        return Err(overlay_file::refusal(path, why));
    }
    let made = overlay_file::create(path, opened, layer.size(), |new| layer.copy_to(new));
    Ok(made
        .map_err(|why| overlay_file::refusal(path, why))?
        .limited(opened.overlay_limits, spec.quota))
}
