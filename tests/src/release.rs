//! Looks into a repository, so that a test can aim a fault at one block.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rekindle_format::{
    DISK_STREAM, FANOUT, Geometry, Index, Location, Manifest, Signed, Stream, layout,
};

/// Where a frame is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The pack's path within the repository.
    pub pack: String,
    pub range: Range<u64>,
}

pub struct Release {
    repo: PathBuf,
    pub manifest: Manifest,
}

impl Release {
    pub fn open(repo: &Path, name: &str, version: u64) -> Self {
        let bytes = fs::read(repo.join(layout::release(&name.parse().unwrap(), version))).unwrap();
        let (manifest, _) = Signed::parse(&bytes).unwrap().verify(|_| true).unwrap();
        Self { repo: repo.to_owned(), manifest }
    }

    pub fn disk(&self) -> &Stream {
        &self.manifest.streams[DISK_STREAM]
    }

    /// The signed manifest's file.
    pub fn path(&self) -> PathBuf {
        self.repo.join(layout::release(&self.manifest.name, self.manifest.version))
    }

    pub fn packs(&self) -> Vec<PathBuf> {
        let packs = self.manifest.packs.0.iter();
        packs
            .map(|pack| self.repo.join(layout::pack(pack.owner(&self.manifest.name), &pack.sha256)))
            .collect()
    }

    /// The frame of a block of the disk, which equal blocks share. `None` for a block of zeros.
    pub fn frame(&self, block: u64) -> Option<Frame> {
        let root = self.disk().index?;
        let (mut location, mut digest) = (root.location, Some(root.sha256));
        for node in Geometry::new(self.disk().size).unwrap().path(block / FANOUT) {
            let Frame { pack, range } = self.locate(location);
            let mut bytes = vec![0; location.length as usize];
            let pack = File::open(self.repo.join(pack)).unwrap();
            pack.read_exact_at(&mut bytes, range.start).unwrap();
            let (index, _) = Index::decode(&bytes, node.height, &digest.unwrap()).unwrap();
            let slot = block / FANOUT.pow(u32::from(node.height) - 1) % FANOUT;
            let child = index.get(slot as usize)?;
            (location, digest) = (child.location, child.index_digest);
        }
        Some(self.locate(location))
    }

    pub fn locate(&self, location: Location) -> Frame {
        let (sha256, covers) = self.manifest.packs.find(location).unwrap();
        let range = location.offset - covers.start..location.end() - covers.start;
        let owner = self.manifest.packs.get(&sha256).unwrap().owner(&self.manifest.name);
        Frame { pack: layout::pack(owner, &sha256), range }
    }
}
