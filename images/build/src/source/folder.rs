//! Reads a folder's files into a tree, with their owners, modes, extended attributes, hard links
//! and modification times. The folder itself becomes a plain root, whoever owns it.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags, lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;

use super::changes::ChangeDetector;
use super::extents::data_extents;
use crate::PublishOptions;
use crate::ext4::{Attributes, Content, Kind, NodeId, Time, Tree, Xattrs};
use crate::signing::KeyFinder;

/// Linux's limit for a value, and for a list of names.
const XATTR_BYTES: usize = 64 << 10;

pub(super) struct Folder {
    path: PathBuf,
}

impl Folder {
    pub fn open(options: &PublishOptions, changes: &mut ChangeDetector) -> io::Result<Self> {
        let path = options.source.canonicalize()?;
        let repo = std::path::absolute(&options.repo)?;
        let nearest = repo.ancestors().find_map(|folder| folder.canonicalize().ok());
        let is_url = options.repo.to_string_lossy().contains("://");
        if !is_url && nearest.is_some_and(|repo| repo.starts_with(&path)) {
            return Err(io::Error::other("the repository lies inside it; put it elsewhere"));
        }
        changes.add_folder(&path)?;
        Ok(Self { path })
    }

    pub fn add_to(&self, tree: &mut Tree, key: &KeyFinder) -> io::Result<()> {
        let about = |path: &Path, why| io::Error::other(format!("{path:?}: {why}"));
        let mut walk = Walk { tree, key, linked: HashMap::new() };
        let mut folders = vec![(self.path.clone(), Tree::ROOT)];
        while let Some((folder, parent)) = folders.pop() {
            for entry in fs::read_dir(&folder).map_err(|why| about(&folder, why))? {
                let path = entry.map_err(|why| about(&folder, why))?.path();
                let node = walk.add(&path, parent).map_err(|why| about(&path, why))?;
                if walk.tree.is_folder(node) {
                    folders.push((path, node));
                }
            }
        }
        Ok(())
    }
}

struct Walk<'a> {
    tree: &'a mut Tree,
    key: &'a KeyFinder,
    /// By device and inode.
    linked: HashMap<(u64, u64), NodeId>,
}

impl Walk<'_> {
    fn add(&mut self, path: &Path, parent: NodeId) -> io::Result<NodeId> {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let metadata = path.symlink_metadata()?;
        let identity = (metadata.dev(), metadata.ino());
        if let Some(&node) = self.linked.get(&identity) {
            return self.tree.link(parent, name, node).map(|()| node).map_err(io::Error::other);
        }
        let attributes = Attributes {
            mode: metadata.mode(),
            uid: metadata.uid(),
            gid: metadata.gid(),
            modified: Time { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 },
            xattrs: xattrs(path)?,
        };
        let kind = self.kind(path, &metadata)?;
        let node = self.tree.create(parent, name, kind, attributes).map_err(io::Error::other)?;
        if metadata.nlink() > 1 && !metadata.is_dir() {
            self.linked.insert(identity, node);
        }
        Ok(node)
    }

    fn kind(&mut self, path: &Path, metadata: &Metadata) -> io::Result<Kind> {
        let major = major(metadata.rdev());
        let minor = minor(metadata.rdev());
        Ok(match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => Kind::File(self.content(path, metadata.len())?),
            FileType::Directory => Kind::Folder,
            FileType::Symlink => Kind::Symlink(path.read_link()?.into_os_string().into_vec()),
            FileType::CharacterDevice => Kind::CharDevice { major, minor },
            FileType::BlockDevice => Kind::BlockDevice { major, minor },
            FileType::Fifo => Kind::Fifo,
            FileType::Socket => Kind::Socket,
            FileType::Unknown => return Err(io::Error::other("it is of an unknown type")),
        })
    }

    fn content(&mut self, path: &Path, size: u64) -> io::Result<Content> {
        // It may have been replaced since, by a link or by a FIFO.
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        // Packing would find the key too, but could not name its file.
        let read = |offset, bytes: &mut [u8]| {
            file.read_exact_at(bytes, offset)?;
            self.key.find(bytes).map_or(Ok(()), |_| {
                let why = "it is the secret key that signs, or holds it; move it out of the folder";
                Err(io::Error::other(why))
            })
        };
        self.tree.store_sparse(size, data_extents(&file, size)?, read).map_err(io::Error::other)
    }
}

fn xattrs(path: &Path) -> io::Result<Xattrs> {
    let mut xattrs = Xattrs::default();
    let mut names = Vec::with_capacity(XATTR_BYTES);
    match llistxattr(path, rustix::buffer::spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::NOTSUP) => {}
        Err(why) => return Err(why.into()),
    }
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        xattrs.set(name, &value).map_err(io::Error::other)?;
    }
    Ok(xattrs)
}
