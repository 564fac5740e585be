//! `--seccomp-filter`: an operator's filters, in the file that Firecracker's `seccompiler-bin` writes.

use std::collections::BTreeMap;
use std::path::Path;

use seccompiler::{BpfProgram, sock_filter};

use crate::config::read_file;
use crate::error::{Context, Error, ensure};

const MAX_FILE_BYTES: usize = 100_000;
const MAX_INSTRUCTIONS: usize = libc::BPF_MAXINSNS as usize;

/// By Firecracker's kinds of thread. An empty one allows everything.
#[derive(Default)]
pub struct CustomFilters {
    pub(super) vmm: BpfProgram,
    pub(super) api: BpfProgram,
    pub(super) vcpu: BpfProgram,
}

impl CustomFilters {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let filters = read_file(path).and_then(|bytes| Self::parse(&bytes));
        filters.context(format_args!("--seccomp-filter {}", path.display()))
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        ensure!(bytes.len() <= MAX_FILE_BYTES, "it is over {MAX_FILE_BYTES} bytes");
        let named: BTreeMap<String, Vec<u64>> =
            bitcode::deserialize(bytes).context("it is not from seccompiler-bin")?;
        let mut named =
            BTreeMap::from_iter(named.into_iter().map(|(name, it)| (name.to_lowercase(), it)));
        let mut take = |name: &str| {
            let words =
                named.remove(name).context(format_args!("it has no filter for `{name}`"))?;
            ensure!(
                words.len() <= MAX_INSTRUCTIONS,
                "its filter for `{name}` has over {MAX_INSTRUCTIONS} instructions"
            );
            Ok(words.into_iter().map(instruction).collect())
        };
        let filters = Self { vmm: take("vmm")?, api: take("api")?, vcpu: take("vcpu")? };
        match named.keys().next() {
            Some(name) => Err(Error::new(format!("`{name}` is none of vmm, api and vcpu"))),
            None => Ok(filters),
        }
    }
}

fn instruction(word: u64) -> sock_filter {
    let [_, _, jt, jf, ..] = word.to_le_bytes();
    sock_filter { code: word as u16, jt, jf, k: (word >> 32) as u32 }
}
