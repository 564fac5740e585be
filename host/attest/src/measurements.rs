//! What a guest has measured, and what it has said of the files that neither release nor policy lists.

use std::collections::HashMap;

use rekindle_format::Digest;
use rekindle_witness::NamedFile;

use crate::evidence::File;
use crate::ima;

pub(crate) const MAX_MEASUREMENTS: usize = 1 << 18;
/// After so many, files are known by their digests alone.
const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub(crate) struct Measurements {
    /// As they have reached the TPM.
    pub all: Vec<Digest>,
    unlisted: HashMap<Digest, Option<File>>,
}

impl Measurements {
    pub fn note_unlisted(&mut self, measurement: Digest) {
        if self.all.len() < MAX_MEASUREMENTS {
            self.unlisted.entry(measurement).or_default();
        }
    }

    /// Takes each of `names` whose digest gives the measurement of an unlisted file.
    pub fn note_names(&mut self, names: &[u8]) {
        for NamedFile { sha256, mut name } in NamedFile::decode(names) {
            if self.unlisted.len() > MAX_NAMES {
                name.clear();
            }
            let digest = Digest(sha256);
            if let Some(file) = self.unlisted.get_mut(&ima::measurement(&digest)) {
                file.get_or_insert_with(|| (digest, String::from_utf8_lossy(&name).into_owned()));
            }
        }
    }

    pub fn file(&self, measurement: &Digest) -> Option<&File> {
        self.unlisted.get(measurement)?.as_ref()
    }

    /// In the order in which they ran.
    pub fn unlisted(&self) -> impl Iterator<Item = &Digest> {
        self.all.iter().filter(|measurement| self.unlisted.contains_key(measurement))
    }
}
