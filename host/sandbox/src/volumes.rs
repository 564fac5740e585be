//! What a guest gets mounted: the host's folders and files, and named volumes, which are disks.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use rekindle_agent::job::{Mount, MountSource, VOLUME_FOLDER};
use rekindle_build::ext4::{Attributes, Kind, Tree};
use rekindle_disk::protocol::Refusal;

use crate::name::Name;
use crate::share::Share;

/// The file is sparse.
const VOLUME_BYTES: u64 = 32 << 30;
const MAX_VOLUMES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource {
    /// A folder or a file.
    Host(PathBuf),
    /// It is made on its first use.
    Named(Name),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub source: VolumeSource,
    /// In the guest.
    pub path: String,
    pub read_only: bool,
}

impl FromStr for Volume {
    type Err = String;

    /// `SOURCE:PATH[:ro|:rw]`. A source is a path if it has a slash or starts with a dot.
    fn from_str(text: &str) -> Result<Self, String> {
        let (rest, read_only) = match text.rsplit_once(':') {
            Some((rest, mode @ ("ro" | "rw"))) => (rest, mode == "ro"),
            _ => (text, false),
        };
        let parts = rest.rsplit_once(':').filter(|(_, path)| path.starts_with('/'));
        let (source, path) = parts.ok_or_else(|| {
            format!(
                "{text:?} is no volume; write SOURCE:/PATH or SOURCE:/PATH:ro, as in ./site:/srv"
            )
        })?;
        let source = match source.contains('/') || source.starts_with('.') {
            true => VolumeSource::Host(source.into()),
            false => VolumeSource::Named(source.parse()?),
        };
        Ok(Self { source, path: path.to_owned(), read_only })
    }
}

pub struct VolumeDisk {
    /// It is locked for as long as the monitor has it open.
    pub file: Arc<File>,
    pub read_only: bool,
}

#[derive(Default)]
pub struct Volumes {
    /// Parents first.
    pub mounts: Vec<Mount>,
    pub shares: Vec<Share>,
    pub disks: Vec<VolumeDisk>,
    made: Vec<PathBuf>,
}

impl Volumes {
    /// The guest has `drives` before the first disk. Named volumes are in `folder`.
    pub fn open(volumes: &[Volume], folder: &Path, drives: usize) -> Result<Self, Refusal> {
        if volumes.len() > MAX_VOLUMES {
            return Err(Refusal::failed(format!("a VM can have at most {MAX_VOLUMES} volumes")));
        }
        let mut volumes = Vec::from_iter(volumes);
        volumes.sort_by_key(|volume| Path::new(&volume.path));
        let mut all = Self::default();
        for Volume { source, path, read_only } in volumes {
            all.check_path(path.as_ref())?;
            let source = match source {
                VolumeSource::Host(from) => {
                    let share = Share::open(from, *read_only)
                        .map_err(|why| Refusal::failed(format!("cannot share {from:?}: {why}")))?;
                    let is_folder = share.is_folder();
                    all.shares.push(share);
                    MountSource::Share { number: all.shares.len() - 1, is_folder }
                }
                VolumeSource::Named(name) => {
                    let number = (drives + all.disks.len()).try_into().unwrap_or(u8::MAX);
                    all.add_disk(&folder.join(format!("{name}.ext4")), *read_only).map_err(
                        |why| Refusal::failed(format!("cannot use the volume {name}: {why}")),
                    )?;
                    MountSource::Drive(number)
                }
            };
            all.mounts.push(Mount { source, path: path.clone(), read_only: *read_only });
        }
        Ok(all)
    }

    fn check_path(&self, path: &Path) -> Result<(), Refusal> {
        let why = if path.components().any(|part| part == Component::ParentDir) {
            "has `..` in it"
        } else if path.file_name().is_none() {
            "is the root"
        } else if self.mounts.last().is_some_and(|last| Path::new(&last.path) == path) {
            "is given twice"
        } else {
            return Ok(());
        };
        Err(Refusal::failed(format!("the volume's path {path:?} {why}")))
    }

    fn add_disk(&mut self, path: &Path, read_only: bool) -> io::Result<()> {
        if !path.exists() && make_disk(path)? {
            self.made.push(path.to_owned());
        }
        let file = File::open(path)?;
        match if read_only { file.try_lock_shared() } else { file.try_lock() } {
            Err(TryLockError::WouldBlock) => {
                self.made.retain(|made| made != path);
                Err(io::Error::other("it is in use, and VMs can share one only if all have it :ro"))
            }
            locked => locked.map_err(io::Error::from),
        }?;
        self.disks.push(VolumeDisk { file: file.into(), read_only });
        Ok(())
    }

    /// Until this, dropping them removes the named volumes that are new.
    pub fn keep(mut self) {
        self.made.clear();
    }
}

impl Drop for Volumes {
    fn drop(&mut self) {
        self.made.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

/// It appears whole. False if another process was quicker.
fn make_disk(path: &Path) -> io::Result<bool> {
    let folder = path.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let disk = tempfile::Builder::new().prefix(".new-").tempfile_in(&folder)?;
    let mut tree = Tree::new(tempfile::tempfile_in(&folder)?);
    tree.create(Tree::ROOT, VOLUME_FOLDER.as_bytes(), Kind::Folder, Attributes::of_plain_folder())
        .and_then(|_| tree.write(disk.as_file(), VOLUME_BYTES))
        .map_err(io::Error::other)?;
    disk.as_file().sync_all()?;
    match disk.persist_noclobber(path) {
        Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(failed) => Err(failed.error),
        Ok(_) => File::open(folder)?.sync_all().map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_are_read_as_docker_reads_them() {
        let host = |path: &str| VolumeSource::Host(path.into());
        for (text, source, read_only) in [
            ("/a b:/srv", host("/a b"), false),
            (".:/srv:ro", host("."), true),
            ("site/12:30:/srv:rw", host("site/12:30"), false),
            ("data:/srv", VolumeSource::Named("data".parse().unwrap()), false),
        ] {
            assert_eq!(text.parse(), Ok(Volume { source, path: "/srv".into(), read_only }));
        }
        for text in ["/srv", "data:srv", ":/srv", "a b:/srv", "/a:/srv:readonly", "/a:/srv:ro,z"] {
            assert!(text.parse::<Volume>().is_err(), "{text}");
        }
    }
}
