//! Where a kept overlay lies, and whether it is still there. Processes see different files under
//! one path, so a file counts as gone only for one that sees the folders which held it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirEntryExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rekindle_disk::os::HostFile;
use rekindle_disk::overlay::{Overlay, OverlayError};
use rekindle_format::Digest;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Location {
    pub(crate) path: PathBuf,
    /// The granted one that it came through.
    pub(super) socket: Option<PathBuf>,
    /// Of the file system under it. `None` if the daemon could not see the file.
    mount_point: Option<PathBuf>,
    inode: u64,
    /// Of the folders above it, the nearest first.
    folders: Vec<u64>,
}

/// The folders that have been read: the time of their last change, and their files by inode.
pub(super) type Listings = HashMap<PathBuf, (Option<SystemTime>, HashMap<u64, PathBuf>)>;

impl Location {
    /// `path` is the client's, whose root may be a jail: one of the folders above its `socket`.
    pub(crate) fn find(file: &File, path: &Path, socket: Option<&Path>) -> io::Result<Self> {
        if path.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(ErrorKind::InvalidFilename.into());
        }
        let own = file.metadata()?;
        let is_same = |path: &PathBuf| {
            path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == (own.dev(), own.ino()))
        };
        let roots =
            [Path::new("/")].into_iter().chain(socket.into_iter().flat_map(Path::ancestors));
        let mut candidates = roots.map(|root| root.join(path.strip_prefix("/").unwrap_or(path)));
        let found = candidates.find(is_same).and_then(|path| path.canonicalize().ok());
        let above = || found.iter().flat_map(|path| path.ancestors().skip(1));
        Ok(Self {
            socket: socket.map(Path::to_owned),
            mount_point: above().find(|folder| is_mount_point(folder)).map(Path::to_owned),
            inode: own.ino(),
            folders: above().map(|folder| folder.metadata().map_or(0, |it| it.ino())).collect(),
            path: found.unwrap_or_else(|| path.to_owned()),
        })
    }

    /// Tells it from other places.
    pub(super) fn key(&self) -> String {
        format!("{:?} {:?}", self.path, self.mount_point.is_none().then_some(self.inode))
    }

    /// Whether an overlay on `root_hash` may be here, or under another name in the same folder.
    pub(super) fn may_hold(&self, root_hash: Digest, listings: &mut Listings) -> bool {
        let Some(mount_point) = &self.mount_point else {
            // A client that is not trusted may have made the path up.
            return self.socket.as_ref().is_none_or(|socket| socket.try_exists().unwrap_or(true));
        };
        if may_be_overlay(&self.path, root_hash)
            || !is_mount_point(mount_point)
            || self.is_covered()
        {
            return true;
        }
        let Some(folder) = self.path.parent() else { return true };
        let changed = folder.metadata().and_then(|found| found.modified()).ok();
        let (read_at, listing) = listings.entry(folder.to_owned()).or_default();
        if std::mem::replace(read_at, changed) != changed {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            *listing = entries.map(|entry| (entry.ino(), entry.path())).collect();
        }
        listing.get(&self.inode).is_some_and(|path| may_be_overlay(path, root_hash))
    }

    /// Another folder is mounted over one of those above it, as under systemd's `PrivateTmp`.
    fn is_covered(&self) -> bool {
        self.path.ancestors().skip(1).zip(&self.folders).any(|(folder, inode)| {
            rustix::fs::statx(CWD, folder, AtFlags::empty(), StatxFlags::INO).is_ok_and(|found| {
                found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
                    && found.stx_ino != *inode
            })
        })
    }
}

fn may_be_overlay(path: &Path, root_hash: Digest) -> bool {
    let is_ours = || {
        if !path.metadata()?.is_file() {
            return Ok(false);
        }
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        match Overlay::binding_of(&HostFile::new(file)) {
            Err(OverlayError::Io(why)) => Err(why),
            binding => Ok(binding.is_ok_and(|binding| binding.root_hash == root_hash)),
        }
    };
    let is_gone =
        |why: io::Error| matches!(why.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    is_ours().unwrap_or_else(|why| !is_gone(why))
}

fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    device(folder).is_some_and(|own| folder.parent().is_none_or(|above| device(above) != Some(own)))
}
