//! Applies a tar archive to a tree, as a container runtime would to a folder.
//!
//! Paths and links are resolved in the tree, whose root is its own parent, so there is nowhere to
//! escape to. A whiteout hides only what earlier layers made, wherever it stands in its own.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};

use super::about;
use super::tar::{Archive, Contents, Member, Type};
use crate::ext4::{Attributes, Error, Kind, NodeId, Tree, Xattrs};

const WHITEOUT: &[u8] = b".wh.";
/// After [`WHITEOUT`], hides everything in its folder.
const OPAQUE: &[u8] = b".wh..opq";
/// AUFS keeps its own files under such names at the top, and hard links may point to them.
const AUFS: &[u8] = b".wh..wh.";
/// As in Linux.
const MAX_SYMLINKS: usize = 40;

/// Adds a layer of a container image. Only its digest can tell whether it is whole.
pub fn add_layer(tree: &mut Tree, tar: impl Read) -> io::Result<()> {
    Layer::new(tree, true).apply(&mut Archive::of_layer(tar))?;
    let from_aufs = tree.children_from(Tree::ROOT, AUFS).take_while(|name| name.starts_with(AUFS));
    for name in Vec::from_iter(from_aufs.map(<[u8]>::to_vec)) {
        tree.remove(Tree::ROOT, &name);
    }
    Ok(())
}

/// Adds a whole root file system, in which no name is special. Returns whether the archive has an
/// end mark. If not, it may have been cut between two members.
pub fn add_root(tree: &mut Tree, tar: impl Read) -> io::Result<bool> {
    let mut archive = Archive::new(tar);
    Layer::new(tree, false).apply(&mut archive)?;
    archive.finish()
}

/// Why a folder is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Find,
    /// What is missing is created, and the way there is claimed.
    Make,
    /// A link that this layer made is not followed: the whiteout is for the folder that it replaced.
    Hide,
}

struct Layer<'a> {
    tree: &'a mut Tree,
    has_whiteouts: bool,
    /// In each folder, the names that this layer has made, or has made something under.
    own: HashMap<NodeId, HashSet<Box<[u8]>>>,
    /// Folders with nothing of earlier layers left under them.
    cleared: HashSet<NodeId>,
}

impl<'a> Layer<'a> {
    fn new(tree: &'a mut Tree, has_whiteouts: bool) -> Self {
        Self { tree, has_whiteouts, own: HashMap::new(), cleared: HashSet::new() }
    }

    fn apply(mut self, archive: &mut Archive<impl Read>) -> io::Result<()> {
        while let Some(member) = archive.next()? {
            let path = String::from_utf8_lossy(&member.path);
            self.add(&member, archive).map_err(about(format_args!("{path:?}")))?;
        }
        Ok(())
    }

    fn add(&mut self, member: &Member, data: &mut impl Read) -> Result<(), Error> {
        let path = clean(&member.path);
        let Some((&name, parents)) = path.split_last() else {
            return match member.kind {
                Type::Folder => self.tree.set_attributes(Tree::ROOT, attributes(member)?),
                _ => Err(Error::Unfit("the root must be a folder")),
            };
        };
        if let Some(hidden) = name.strip_prefix(WHITEOUT).filter(|_| self.has_whiteouts) {
            if let Some(folder) = self.resolve(parents, Purpose::Hide)? {
                self.hide(folder, hidden);
            }
            return Ok(());
        }

        let folder = self.resolve(parents, Purpose::Make)?;
        let folder = folder.ok_or(Error::Unfit("it lies inside something that is not a folder"))?;
        self.claim(folder, name);
        let (major, minor) = member.device;
        let kind = match member.kind {
            Type::HardLink => {
                let missing = Error::Unfit("it is a hard link to a file that does not exist");
                let target = self.find(&member.link)?.ok_or(missing)?;
                return self.tree.link(folder, name, target);
            }
            Type::Folder => match self.tree.child(folder, name) {
                Some(old) if self.tree.is_folder(old) => {
                    return self.tree.set_attributes(old, attributes(member)?);
                }
                _ => Kind::Folder,
            },
            Type::File => {
                let mut contents = Contents::new(&member.map, data);
                let read = |offset, bytes: &mut [u8]| contents.read_exact_at(offset, bytes);
                let extents = member.map.extents.iter().cloned();
                Kind::File(self.tree.store_sparse(member.map.size, extents, read)?)
            }
            Type::Symlink => Kind::Symlink(member.link.clone()),
            Type::CharDevice => Kind::CharDevice { major, minor },
            Type::BlockDevice => Kind::BlockDevice { major, minor },
            Type::Fifo => Kind::Fifo,
        };
        self.tree.create(folder, name, kind, attributes(member)?).map(drop)
    }

    /// Does not follow a link at the end of the path.
    fn find(&mut self, path: &[u8]) -> Result<Option<NodeId>, Error> {
        let path = clean(path);
        let Some((name, parents)) = path.split_last() else { return Ok(Some(Tree::ROOT)) };
        Ok(self.resolve(parents, Purpose::Find)?.and_then(|folder| self.tree.child(folder, name)))
    }

    /// The folder at `path`.
    fn resolve(&mut self, path: &[&[u8]], purpose: Purpose) -> Result<Option<NodeId>, Error> {
        let make = purpose == Purpose::Make;
        let mut ahead: Vec<Vec<u8>> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut here = Tree::ROOT;
        let mut above = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                here = above.pop().unwrap_or(Tree::ROOT);
                continue;
            }
            let is_earlier = self.has_whiteouts && !self.owns(here, &name);
            // A layer need not list the folder that takes the place of an earlier layer's file.
            let stays = |child: &NodeId| {
                !is_earlier || matches!(self.tree.kind(*child), Kind::Folder | Kind::Symlink(_))
            };
            let child = match self.tree.child(here, &name).filter(stays) {
                Some(child) => child,
                None if make => {
                    self.tree.create(here, &name, Kind::Folder, Attributes::of_plain_folder())?
                }
                None => return Ok(None),
            };
            match self.tree.kind(child) {
                Kind::Folder => {
                    if make {
                        self.claim(here, &name);
                    }
                    above.push(std::mem::replace(&mut here, child));
                }
                Kind::Symlink(_) if purpose == Purpose::Hide && !is_earlier => return Ok(None),
                Kind::Symlink(_) if symlinks == MAX_SYMLINKS => {
                    return Err(Error::Unfit("its path leads through too many symbolic links"));
                }
                Kind::Symlink(target) => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        (here, above) = (Tree::ROOT, Vec::new());
                    }
                    ahead.extend(names(target).rev().map(<[u8]>::to_vec));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    fn claim(&mut self, folder: NodeId, name: &[u8]) {
        if self.has_whiteouts && !self.owns(folder, name) {
            self.own.entry(folder).or_default().insert(name.into());
        }
    }

    fn owns(&self, folder: NodeId, name: &[u8]) -> bool {
        self.own.get(&folder).is_some_and(|names| names.contains(name))
    }

    fn hide(&mut self, folder: NodeId, name: &[u8]) {
        let mut to_clear = match name {
            OPAQUE => vec![folder],
            _ if self.owns(folder, name) => Vec::from_iter(self.tree.child(folder, name)),
            _ => return self.tree.remove(folder, name),
        };
        while let Some(folder) = to_clear.pop() {
            if !self.cleared.insert(folder) {
                continue;
            }
            let children = self.tree.children(folder).map(|(name, node)| (name.to_vec(), node));
            for (name, node) in children.collect::<Vec<_>>() {
                match self.owns(folder, &name) {
                    true => to_clear.push(node),
                    false => self.tree.remove(folder, &name),
                }
            }
        }
    }
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// The names along a path, with each `..` undone by its spelling alone.
pub(crate) fn clean(path: &[u8]) -> Vec<&[u8]> {
    let mut kept = Vec::new();
    for name in names(path) {
        if name == b".." {
            kept.pop();
        } else {
            kept.push(name);
        }
    }
    kept
}

fn attributes(member: &Member) -> Result<Attributes, Error> {
    let mut xattrs = Xattrs::default();
    for (name, value) in &member.xattrs {
        xattrs.set(name, value)?;
    }
    // Linux gives every symbolic link this mode, whatever an archive says.
    let mode = if member.kind == Type::Symlink { 0o777 } else { member.mode };
    Ok(Attributes { mode, uid: member.uid, gid: member.gid, modified: member.modified, xattrs })
}
