//! A publisher in a scratch folder, and a reader that verifies what it wrote.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rekindle_build::{BuildError, PublishOptions, PublishReport, Signer, publish};
use rekindle_format::{
    BLOCK_BYTES, Block, DISK_STREAM, Decompressor, Dictionary, Digest, Geometry, Location,
    Manifest, Node, NodeId, SecretKey, Signed, layout,
};
use tempfile::TempDir;

pub fn secret_key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

pub fn key() -> Signer {
    Signer::Key(secret_key())
}

pub fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub struct Publisher(TempDir);

impl Publisher {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Publishes the file or folder `source` as the image `os`.
    pub fn publish(
        &self,
        change: impl FnOnce(&mut PublishOptions),
    ) -> Result<PublishReport, BuildError> {
        let name = "os".parse().unwrap();
        let mut options = PublishOptions::new(self.path("source"), self.path("repo"), name);
        change(&mut options);
        publish(&options, &key(), |_| {})
    }

    #[track_caller]
    pub fn refusal(&self, change: impl FnOnce(&mut PublishOptions), words: &str) {
        let refusal = self.publish(change).expect_err(words).to_string();
        assert!(refusal.contains(words) && !refusal.contains('\n'), "{refusal}");
    }

    pub fn manifest(&self, version: u64) -> Manifest {
        let bytes = fs::read(self.path(&format!("repo/os/releases/{version}"))).unwrap();
        Signed::parse(&bytes).unwrap().verify(|signer| *signer == key().public()).unwrap().0
    }

    /// Writes a release's disk to a sparse file, and returns its path.
    pub fn unpack(&self, version: u64) -> PathBuf {
        let manifest = self.manifest(version);
        let stream = &manifest.streams[DISK_STREAM];
        let read = |location: Location| {
            let (sha256, covers) = manifest.packs.find(location).unwrap();
            let pack = File::open(self.path("repo").join(layout::pack(&manifest.name, &sha256)));
            let mut frame = vec![0; location.length as usize];
            pack.unwrap().read_exact_at(&mut frame, location.offset - covers.start).unwrap();
            frame
        };
        let dictionary =
            stream.dictionary.map(|at| Dictionary::decode(&read(at.location), &at.sha256).unwrap());
        let mut decompressor = Decompressor::new(dictionary.as_ref()).unwrap();
        let geometry = Geometry::new(stream.size).unwrap();
        let path = self.path("unpacked");
        let disk = File::create(&path).unwrap();

        let root =
            stream.index.map(|at| (geometry.root(), at.location, stream.root_hash, at.sha256));
        let mut nodes: Vec<(NodeId, Location, Digest, Digest)> = Vec::from_iter(root);
        while let Some((id, location, digest, index)) = nodes.pop() {
            let (node, _) = Node::decode(&read(location), &geometry, id, &digest, &index).unwrap();
            for slot in node.index.stored().iter() {
                let child = node.index.get(slot).unwrap();
                let digest = node.hashes.get(slot);
                if let Some(index) = child.index_digest {
                    nodes.push((id.child(slot), child.location, digest, index));
                } else {
                    let block: Block = decompressor.block(&read(child.location), &digest).unwrap();
                    disk.write_all_at(&block, id.child(slot).index * BLOCK_BYTES).unwrap();
                }
            }
        }
        disk.set_len(stream.size).unwrap();
        path
    }
}
