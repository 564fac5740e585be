//! Gets data out for other tools: the hash tree for `veritysetup`, and a drive as a raw disk.

use std::path::Path;
use std::sync::Arc;

use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, ImageRef, SPAN_BYTES, Selector, verity};

use crate::Tree;
use crate::config::ImageSpec;
use crate::drive::output::Output;
use crate::drive::session::Session;
use crate::drive::verified_drive::open_with_overlay;
use crate::drive::{Target, VerifiedDrive, volume};
use crate::os::HostFile;
use crate::overlay::Overlay;
use crate::protocol::{Opened, OverlayLimits, Purpose, Refusal};

/// Writes a hash file with a superblock. `progress` gets bytes of the image: done, and in all.
pub fn verity(
    target: &Target,
    path: &Path,
    mut progress: impl FnMut(u64, u64),
) -> Result<Opened, Refusal> {
    let mut session = Session::open(&target.purpose(Purpose::Check))?;
    let output = Output::create(path, &[&session.opened.disk], target.request.overwrite)?;
    let geometry = session.geometry.clone();
    let root_hash = session.opened.root_hash;
    output.write(&verity::superblock(&geometry, &root_hash), 0)?;
    let mut tree = Tree::new(geometry.clone(), root_hash, 1);
    for span in 0..geometry.spans() {
        session.leaf(&mut tree, span, false)?;
        let last_span = |end: u64| end.min(geometry.spans()) - 1;
        for node in geometry.path(span).filter(|node| last_span(node.end_span()) == span) {
            if let Some(offset) = verity::offset(&geometry, node) {
                output.write(&tree.recent(node).0, offset)?;
            }
        }
        progress(span * SPAN_BYTES, geometry.size());
    }
    output.commit(None)?;
    Ok(session.opened)
}

/// Writes the image, under `overlay` if there is one, as a sparse raw disk. An overlay's data can
/// be had even when its release is below the floor or has expired.
pub fn raw(
    target: &Target,
    overlay: Option<&Path>,
    path: &Path,
    mut progress: impl FnMut(u64, u64),
) -> Result<Opened, Refusal> {
    let (session, kept) = match overlay {
        Some(_) => open_with_overlay(target.purpose(Purpose::Continue), overlay, true)?,
        None => {
            // Admitted as for a check, so that exporting raises no floor.
            let checked = Session::open(&target.purpose(Purpose::Check))?;
            let mut pinned = checked.target.purpose(Purpose::Continue);
            pinned.request.overwrite = target.request.overwrite;
            (Session::open(&pinned)?, None)
        }
    };
    let inputs: Vec<_> = overlay.into_iter().chain([&*session.opened.disk]).collect();
    let output = Output::create(path, &inputs, target.request.overwrite)?;
    kept.iter().zip(overlay).try_for_each(|(kept, path)| kept.keep(&session.target, path))?;
    let kept = kept.map(|kept| kept.overlay);
    let size = kept.as_ref().map_or(session.opened.size, |overlay| overlay.size());
    output.expect_size(size)?;
    let mut drive = VerifiedDrive::new(session, kept, true, target.timeout());
    drive.each_run(size, |offset, data| {
        progress(offset, size);
        output.write(data, offset)
    })?;
    output.commit(Some(size))?;
    Ok(drive.session.opened.clone())
}

/// Copies into `overlay`, which is in `file`, all of its release that shows through it. `settings`
/// say where that is. Only free space limits it.
pub fn fill_in(
    overlay: &mut Overlay,
    file: Arc<HostFile>,
    settings: &ImageSpec,
    socket: &Path,
) -> Result<(), Refusal> {
    let binding = overlay.binding().clone();
    let name = ImageRef { name: binding.name, selector: Selector::Version(binding.version) };
    let spec = ImageSpec { name, disk: None, ..settings.clone() };
    let mut target = Target::new(&spec, socket, false).purpose(Purpose::Continue);
    target.request.root_hash = Some(binding.root_hash);
    let written = overlay.blocks().map_err(Refusal::failed)?;
    let mut image = VerifiedDrive::new(Session::open(&target)?, None, true, target.timeout());
    let limits = OverlayLimits { quota: None, ..image.session.opened.overlay_limits };
    overlay.set_quota(volume::quota_on(file, limits, socket, None));
    image.each_run(binding.image_size, |offset, data| {
        let blocks = (offset / BLOCK_BYTES..).zip(data.chunks(BLOCK_SIZE));
        blocks.filter(|(number, _)| !written.contains(*number)).try_for_each(|(number, data)| {
            let mut block = [0; BLOCK_SIZE];
            block[..data.len()].copy_from_slice(data);
            overlay.put(number, &[block]).map_err(Refusal::failed)
        })
    })
}
