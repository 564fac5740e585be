//! Reads the recordings that a release's boot profiles are made of.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rekindle_format::{BootProfile, Digest, Recording, Stream};
use rustix::fs::OFlags;

use crate::BuildError;
use crate::files::head;

/// More than a drive can write, with a line for every block of the largest profile.
const MAX_FILE_SIZE: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Profiles {
    by_stream: BTreeMap<String, BootProfile>,
    /// Each file, with the stream and the root hash that it was recorded on.
    recorded_on: Vec<(PathBuf, String, Digest)>,
}

impl Profiles {
    /// Recordings of one stream add up, in the order given.
    pub(super) fn read(paths: &[PathBuf]) -> Result<Self, BuildError> {
        let mut all = Self::default();
        for path in paths {
            let Recording { stream, root_hash, profile } =
                read(path).map_err(|why| refusal(path, why))?;
            let sum = all.by_stream.entry(stream.clone()).or_default();
            profile.runs().for_each(|run| _ = sum.add(run));
            all.recorded_on.push((path.clone(), stream, root_hash));
        }
        Ok(all)
    }

    pub(super) fn of(&self, stream: &str) -> Option<&BootProfile> {
        self.by_stream.get(stream)
    }

    /// Refuses a recording of a stream that is not there, and warns of one of other content.
    pub(super) fn check(
        &self,
        streams: &BTreeMap<String, Stream>,
    ) -> Result<Vec<String>, BuildError> {
        let mut warnings = Vec::new();
        for (path, name, root_hash) in &self.recorded_on {
            let stream = streams
                .get(name)
                .ok_or_else(|| refusal(path, format!("the release has no stream {name:?}")))?;
            if stream.root_hash != *root_hash {
                warnings.push(format!(
                    "{path:?} was recorded on other content, and may fetch the wrong blocks ahead"
                ));
            }
        }
        Ok(warnings)
    }
}

fn read(path: &Path) -> Result<Recording, Box<dyn std::error::Error>> {
    // Without NONBLOCK, opening a FIFO would wait for its other end.
    let file = File::options()
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(path)?;
    let found = file.metadata()?;
    if !found.is_file() || found.len() > MAX_FILE_SIZE {
        return Err("it is not a file of at most 64 MiB".into());
    }
    Ok(Recording::parse(&String::from_utf8_lossy(&head(file, MAX_FILE_SIZE)?))?)
}

fn refusal(path: &Path, why: impl ToString) -> BuildError {
    BuildError::Profile { path: path.to_owned(), why: why.to_string() }
}
