//! The layout of one trust domain's part of the state folder.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rekindle_format::{ChannelName, Digest, ImageName, Manifest, Signed, Stream, TreeId, layout};
use rekindle_trust::{Domain, lock_within};

use super::path::StatePath;

const LOCK_ATTEMPTS: usize = 100;
const LOCK_RETRY: Duration = Duration::from_millis(10);
/// A process that holds a domain's lock for longer has been stopped.
const DOMAIN_LOCK_WAIT: Duration = Duration::from_secs(1);
const DISK_RECORD_FILES: [&str; 5] = ["cache", "progress", "trimmed", "healed", "path"];

/// Names the content of a stream, whichever releases carry it.
pub(crate) fn content_id(stream: &Stream) -> Digest {
    content_of(&stream.tree_id())
}

pub(crate) fn content_of(tree: &TreeId) -> Digest {
    Digest::of_parts(&[&tree.root_hash.0, &tree.size.to_le_bytes()])
}

#[derive(Clone)]
pub(crate) struct DomainState(pub(super) StatePath);

impl DomainState {
    pub(crate) fn all(root: &StatePath) -> Vec<Self> {
        root.join("domains").children().into_iter().map(Self).collect()
    }

    pub(crate) fn name(&self) -> &str {
        self.0.name().unwrap_or_default()
    }

    /// Keeps other threads and processes out while it is held, unless one of them has been stopped.
    pub(crate) fn lock(&self) -> Option<File> {
        File::open(&self.0.path).ok().filter(|folder| lock_within(folder, DOMAIN_LOCK_WAIT))
    }

    /// A copy of the repository's file at `path`.
    pub(crate) fn signed(&self, path: &str) -> StatePath {
        self.0.join("images").join(path)
    }

    /// The folder of each image's name.
    pub(crate) fn names(&self) -> Vec<StatePath> {
        self.0.join("images").children()
    }

    /// The stored releases whose manifest is intact, whoever signed it.
    pub(crate) fn releases(&self) -> Vec<(StatePath, Manifest)> {
        let files = self.names().into_iter().flat_map(|name| name.join("releases").children());
        files.filter_map(|file| self.read_release(&file).map(|manifest| (file, manifest))).collect()
    }

    /// One of those.
    pub(crate) fn release(&self, name: &ImageName, version: u64) -> Option<Manifest> {
        self.read_release(&self.signed(&layout::release(name, version)))
    }

    fn read_release(&self, file: &StatePath) -> Option<Manifest> {
        let (mut manifest, _) =
            Signed::<Manifest>::parse(&file.read()?).ok()?.verify(|_| true).ok()?;
        if manifest.is_sealed() {
            let outline = self.outline(&manifest.name, manifest.version).read_json();
            (manifest.streams, manifest.boot) = outline.unwrap_or_default();
        }
        Some(manifest)
    }

    /// Notes which files are an encrypted release's, for those who tend the cache without its key.
    /// Nothing of it may be stored unless this succeeds.
    pub(crate) fn note_decrypted(&self, manifest: &Manifest) -> io::Result<()> {
        self.0.join("decrypted").replace(&[])?;
        let outline = serde_json::to_vec(&(&manifest.streams, &manifest.boot))?;
        self.outline(&manifest.name, manifest.version).replace(&outline)
    }

    /// Whether it may hold what was once encrypted.
    pub(crate) fn has_decrypted(&self) -> bool {
        self.0.join("decrypted").path.symlink_metadata().is_ok()
    }

    pub(crate) fn outline(&self, name: &ImageName, version: u64) -> StatePath {
        self.signed(&format!("{name}/outlines/{version}"))
    }

    /// A view of it that makes no file.
    pub(crate) fn read_only(self) -> Self {
        Self(self.0.writable_if(false))
    }

    /// Another domain of the same state folder.
    pub(crate) fn sibling(&self, name: &str) -> Option<Self> {
        Some(Self(self.0.beside(Domain::former(name)?.name())))
    }

    pub(crate) fn versions(&self, name: &ImageName) -> BTreeSet<u64> {
        self.signed(&layout::releases(name)).parse_children()
    }

    pub(crate) fn channels(&self, name: &ImageName) -> BTreeSet<ChannelName> {
        self.signed(&layout::channels(name)).parse_children()
    }

    /// Those that a channel was last looked up at, in place of the domain's own.
    pub(crate) fn noted_origins(&self, name: &ImageName, channel: &ChannelName) -> Vec<String> {
        self.origins(name, channel).read_json().unwrap_or_default()
    }

    /// Failing to only means that the next daemon asks the domain's own.
    pub(crate) fn note_origins(&self, name: &ImageName, channel: &ChannelName, origins: &[String]) {
        match serde_json::to_vec(origins) {
            Ok(bytes) if !origins.is_empty() => drop(self.origins(name, channel).replace(&bytes)),
            _ => self.origins(name, channel).remove(),
        }
    }

    fn origins(&self, name: &ImageName, channel: &ChannelName) -> StatePath {
        self.signed(&format!("{name}/origins/{channel}"))
    }

    pub(crate) fn disk(&self, content: Digest) -> StatePath {
        self.0.join(format!("disks/{content}.img"))
    }

    /// Where the blocks are that its disk file borrows.
    pub(crate) fn map(&self, content: Digest) -> StatePath {
        self.0.join(format!("disks/{content}.map"))
    }

    pub(crate) fn lenders(&self, content: Digest) -> StatePath {
        self.0.join(format!("disks/{content}.lenders"))
    }

    /// A folder with a note for each.
    pub(crate) fn borrowers(&self, content: Digest) -> StatePath {
        self.0.join(format!("borrowers/{content}"))
    }

    pub(crate) fn tree(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.tree"))
    }

    pub(crate) fn index(&self, tree: &TreeId) -> StatePath {
        self.0.join(format!("trees/{}.{:.16}.index", content_of(tree), tree.index))
    }

    /// Each release that carries the content may have its own.
    pub(crate) fn indexes(&self, content: Digest) -> Vec<StatePath> {
        let content = content.to_string();
        let is_index = |name: &str| name.starts_with(&content) && name.ends_with(".index");
        self.0.join("trees").children_where(is_index)
    }

    /// The unpacked kernel and initrd.
    pub(crate) fn boot_files(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.boot"))
    }

    pub(crate) fn used(&self, content: Digest) -> StatePath {
        self.0.join(format!("trees/{content}.used"))
    }

    /// All that have any file.
    pub(crate) fn content_ids(&self) -> BTreeSet<Digest> {
        let files =
            ["disks", "trees"].into_iter().flat_map(|folder| self.0.join(folder).children());
        files.filter_map(|file| file.path.file_prefix()?.to_str()?.parse().ok()).collect()
    }

    /// The tree, read-only. While it or a copy of its descriptor is open, the content is in use.
    pub(crate) fn use_content(&self, content: Digest) -> io::Result<File> {
        let file = self.tree(content);
        let mut tree = file.open()?.reopen()?;
        // An eviction holds the lock briefly. A client that holds it for ever must not stop others.
        for _ in 0..LOCK_ATTEMPTS {
            match tree.try_lock_shared() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY),
                Ok(()) if tree.metadata()?.nlink() == 0 && file.create().is_ok() => {}
                _ => break,
            }
            tree = file.open()?.reopen()?;
        }
        self.touch(content);
        Ok(tree)
    }

    /// Notes that the content was used now. Failing to only gets it evicted sooner.
    pub(crate) fn touch(&self, content: Digest) {
        let _ = self.used(content).create().and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub(crate) fn catalog(&self) -> StatePath {
        self.0.join("catalog")
    }

    /// `kind` is one of [`DISK_RECORD_FILES`].
    pub(crate) fn disk_record(&self, id: u32, kind: &str) -> StatePath {
        self.0.join(format!("holders/{id:08x}.{kind}"))
    }

    pub(crate) fn disk_record_files(&self, id: u32) -> Vec<PathBuf> {
        DISK_RECORD_FILES.map(|kind| self.disk_record(id, kind).path).into()
    }

    pub(crate) fn known_disk_ids(&self) -> BTreeSet<u32> {
        let id =
            |file: &StatePath| u32::from_str_radix(file.path.file_prefix()?.to_str()?, 16).ok();
        self.0.join("holders").children().iter().filter_map(id).collect()
    }

    /// It has a folder for each content, with the record of each kept overlay on it.
    pub(crate) fn overlays(&self) -> StatePath {
        self.0.join("overlays")
    }
}
