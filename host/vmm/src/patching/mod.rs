//! Live patches. `docs/patching.md` has the behaviour.
//!
//! The monitor writes a kernel patch itself, and leaves a service patch to the guest's agent. Both are
//! state machines that a snapshot can hold; `main_loop::patches` runs them on the real machine.

mod kernel;
mod listing;
mod offer;
mod services;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use kernel::{KernelPatches, Vcpus};
pub use listing::{Listed, PatchCounts, PatchState};
pub use offer::Offer;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::Release;
use rekindle_format::{Digest, ImageRef, ReleaseKind, Selector};
use rekindle_patch::orders::PatchId;
use rekindle_patch::{Patch, STREAM};
use serde::{Deserialize, Serialize};
pub use services::{ROLL_CALL_TIMEOUT, Services};

use crate::error::{Context, Error, ensure};

/// Of each kind, in one VM.
const MAX_PATCHES: usize = 64;
const MAX_TOTAL_BYTES: usize = 4 << 20;

/// A patch whose signature the daemon has checked.
#[derive(Clone, Serialize, Deserialize)]
pub struct VerifiedPatch {
    /// `NAME:VERSION`.
    pub release: ImageRef,
    pub id: PatchId,
    pub file_bytes: u32,
    pub patch: Patch,
    /// With its signatures, if the VM has a TPM to measure it.
    #[serde(skip)]
    pub manifest: Option<String>,
}

impl VerifiedPatch {
    /// It may wait for an origin.
    pub fn fetch(spec: &ImageSpec, daemon_socket: &Path, is_measured: bool) -> Result<Self, Error> {
        let release =
            Release::open(spec, ReleaseKind::Patch, daemon_socket).map_err(Error::Refused)?;
        let file = release.read(STREAM, Patch::MAX_FILE_BYTES as u64).map_err(Error::Refused)?;
        let manifest =
            is_measured.then(|| release.manifest()).transpose().map_err(Error::Refused)?;
        let release = release.name().clone();
        let id = Digest::of(&file).0;
        let patch = Patch::parse(&file).context(&release)?;
        Ok(Self { release, id, file_bytes: file.len() as u32, patch, manifest })
    }

    /// Whether it may join the `others` of its kind.
    fn check_conflicts<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Result<(), Error> {
        let mut count = 1;
        let mut bytes = self.file_bytes as usize;
        for other in others {
            let name = &other.release;
            ensure!(
                other.id != self.id && *name != self.release,
                "it is applied already, as {name}"
            );
            if let Some(function) = self.patch.conflict(&other.patch) {
                return Err(Error::new(format!(
                    "it conflicts with {name}: both replace {function}"
                )));
            }
            count += 1;
            bytes += other.file_bytes as usize;
        }
        ensure!(
            count <= MAX_PATCHES && bytes <= MAX_TOTAL_BYTES,
            "it is too large: a VM takes {MAX_PATCHES} patches of a kind, with 4 MiB of files"
        );
        Ok(())
    }

    /// Whether it is another version of `other`, for the same build.
    pub fn replaces(&self, other: &Self) -> bool {
        let is_same_build = self.patch.build_id == other.patch.build_id;
        let is_same = self.id == other.id || self.release == other.release;
        self.release.name == other.release.name && is_same_build && !is_same
    }

    /// Without a version, a name stands for any.
    pub fn matches(&self, name: &ImageRef) -> bool {
        *name == self.release
            || name.name == self.release.name && !matches!(name.selector, Selector::Version(_))
    }

    fn list(&self, state: PatchState, error: Option<String>) -> Listed {
        Listed {
            name: self.release.clone(),
            kind: if self.patch.is_for_kernel() { "kernel" } else { "service" },
            functions: self.patch.sites.iter().map(|site| site.function.clone()).collect(),
            state,
            error,
            processes: None,
            in_force: (state == PatchState::Applied).then(|| self.release.clone()),
        }
    }
}
