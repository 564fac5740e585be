//! Builds a live patch from C source, with the compiler of the machine that it runs on.
//!
//! `unit` reads compiled files as named items and their references. `kernel` and `service` decide
//! which items a patch needs and what the rest resolve to, and `assembly` lays them out.

mod assembly;
mod changes;
mod compile;
mod indirect;
mod kernel;
mod machine_code;
mod service;
mod symbols;
mod unit;
mod vmlinux;

use std::path::Path;

pub use kernel::KernelPatch;
use rekindle_patch::Patch;
pub use service::ServicePatch;

/// One line, after whatever the compiler has printed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub struct BuiltPatch {
    pub patch: Patch,
    /// What differs from a build of the fixed source.
    pub warnings: Vec<String>,
}

macro_rules! fail {
    ($($message:tt)+) => { return Err($crate::patch::Error(format!($($message)+))) };
}
use fail;

impl From<object::Error> for Error {
    fn from(why: object::Error) -> Self {
        Self(format!("an ELF file is damaged: {why}"))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    if path.exists() && !path.is_file() {
        fail!("{} is not a file", path.display());
    }
    std::fs::read(path).map_err(|why| Error(format!("cannot read {}: {why}", path.display())))
}
