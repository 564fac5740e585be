//! Snapshots: their files, and the ways in which their memory comes back. `docs/snapshots.md` has the
//! behaviour, and `main_loop` the steps of taking and loading one.

mod atomic_file;
mod marks;
pub mod memory_file;
pub mod page_server;
mod pager;
mod pooled_ram;
mod userfault;

use std::io::Read;
use std::path::Path;

use rekindle_format::snapshot::{MAX_SIZE, Snapshot};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use atomic_file::AtomicFile;
pub use marks::Marks;
pub use pager::{OnMissingPage, Pager};
pub use pooled_ram::map_pooled_ram;
pub use userfault::Userfault;

use crate::config::BootFile;
use crate::error::{Context, Error};
use crate::guest_link::LinkState;
use crate::machine::MachineState;
use crate::patching::KernelPatches;

const _: () =
    assert!(rekindle_format::snapshot::MAX_MMIO_DEVICES == crate::arch::layout::MAX_VIRTIO_DEVICES);

/// What the monitor keeps in a state file. A field that is added later must have a default.
#[derive(Serialize, Deserialize)]
pub struct SavedVm {
    /// In the form of `GET /vm/config`.
    pub config: Value,
    pub machine: MachineState,
    #[serde(default)]
    pub link: LinkState,
    #[serde(default)]
    pub patches: KernelPatches,
}

pub fn read_state(path: &Path) -> Result<Snapshot<SavedVm>, Error> {
    let file = BootFile::open("snapshot", path.into())?.file;
    let mut bytes = Vec::new();
    (&*file).take(MAX_SIZE).read_to_end(&mut bytes).context(path.display())?;
    Snapshot::decode(&bytes).context(path.display())
}

/// The format version of a state file that is intact.
pub fn describe(path: &Path) -> Result<u32, Error> {
    read_state(path).map(|_| rekindle_format::snapshot::VERSION)
}
