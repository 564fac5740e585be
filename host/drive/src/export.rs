//! Gets data out for other tools: the hash tree for `veritysetup`, and a drive as a raw disk.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rekindle_disk::{Answer, Ask, Tree};
use rekindle_format::verity;
use rekindle_proto::{Opened, Purpose, Refusal};
use tempfile::NamedTempFile;

use crate::drive::open_with_overlay;
use crate::link::Link;
use crate::whole::SPAN_BYTES;
use crate::{Target, VerifiedDrive};

/// Writes a hash file with a superblock. `progress` gets bytes of the image: done, and in all.
pub fn verity(
    target: &Target,
    path: &Path,
    mut progress: impl FnMut(u64, u64),
) -> Result<Opened, Refusal> {
    let mut link = Link::open(&target.purpose(Purpose::Check))?;
    let output = Output::create(path, &[&link.opened.disk])?;
    let (geometry, root_hash) = (link.geometry.clone(), link.opened.root_hash);
    output.write(&verity::superblock(&geometry, &root_hash), 0)?;
    let mut tree = Tree::new(geometry.clone(), root_hash, 1);
    for span in 0..geometry.spans() {
        if tree.load(span, &*link.files().tree).is_none() {
            let answer = link.call(span, Ask::Hashes { span, urgent: false });
            let answer = answer.map_err(|why| Refusal::failed(why).about(link.release()))?;
            if !matches!(answer, Answer::Data(path) if tree.accept(span, &path).is_some()) {
                return Err(Refusal::failed("the daemon sent a wrong hash block"));
            }
        }
        let last_span = |end: u64| end.min(geometry.spans()) - 1;
        for node in geometry.path(span).filter(|node| last_span(node.end_span()) == span) {
            if let Some(offset) = verity::offset(&geometry, node) {
                output.write(&tree.recent(node).0, offset)?;
            }
        }
        progress(span * SPAN_BYTES, geometry.size());
    }
    output.commit(None)?;
    Ok(link.opened)
}

/// Writes the image, under `overlay` if there is one, as a sparse raw disk. An overlay's data can
/// be had even when its release is below the floor or has expired.
pub fn raw(
    target: &Target,
    overlay: Option<&Path>,
    path: &Path,
    mut progress: impl FnMut(u64, u64),
) -> Result<Opened, Refusal> {
    let (link, kept) = match overlay {
        Some(_) => open_with_overlay(target.purpose(Purpose::Continue), overlay, true)?,
        None => {
            // Admitted as for a check, so that exporting raises no floor.
            let checked = Link::open(&target.purpose(Purpose::Check))?;
            (Link::open(&checked.target.purpose(Purpose::Continue))?, None)
        }
    };
    let inputs: Vec<_> = overlay.into_iter().chain([&*link.opened.disk]).collect();
    let output = Output::create(path, &inputs)?;
    let kept = kept.map(|kept| kept.overlay);
    let size = kept.as_ref().map_or(link.opened.size, |overlay| overlay.size());
    let mut drive = VerifiedDrive::new(link, kept, true, target.patience());
    drive.each_run(size, |offset, data| {
        progress(offset, size);
        output.write(data, offset)
    })?;
    output.commit(Some(size))?;
    Ok(drive.link.opened.clone())
}

/// A file that appears whole or not at all.
struct Output<'a> {
    path: &'a Path,
    staged: NamedTempFile,
}

impl<'a> Output<'a> {
    fn create(path: &'a Path, inputs: &[&Path]) -> Result<Self, Refusal> {
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(cannot_write(path, "it exists and is not a file"));
        }
        if identity(path).is_some() && inputs.iter().any(|input| identity(input) == identity(path))
        {
            return Err(cannot_write(path, "the export is read from it"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let staged = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder.unwrap_or(Path::new(".")))
            .map_err(|why| cannot_write(path, why.kind()))?;
        Ok(Self { path, staged })
    }

    fn write(&self, data: &[u8], offset: u64) -> Result<(), Refusal> {
        self.staged.as_file().write_all_at(data, offset).map_err(|why| cannot_write(self.path, why))
    }

    fn commit(self, size: Option<u64>) -> Result<(), Refusal> {
        let (path, file) = (self.path, self.staged.as_file());
        (size.map_or(Ok(()), |size| file.set_len(size)).and_then(|()| file.sync_all()))
            .and_then(|()| self.staged.persist(path).map(drop).map_err(|failure| failure.error))
            .map_err(|why| cannot_write(path, why))
    }
}

fn cannot_write(path: &Path, why: impl std::fmt::Display) -> Refusal {
    Refusal::failed(format!("cannot write {path:?}: {why}"))
}
