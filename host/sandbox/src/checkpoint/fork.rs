//! Starts running copies of a VM. They map one sealed copy of its memory, and lay their overlays over
//! one copy of its overlay.

use std::fs::File;
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rekindle_disk::lock;
use rekindle_disk::protocol::Refusal;
use rekindle_vmm::config::CapturePurpose;
use serde::{Deserialize, Serialize};

use super::capture::Capture;
use crate::config::SandboxConfig;
use crate::detach::launch;
use crate::fork::{CapturedFiles, Fork};
use crate::host::HostSettings;
use crate::name::Name;
use crate::provenance::Provenance;
use crate::registry::{Listing, Registry, Vm, VmInfo};

pub const MAX_FORKS: u32 = 1024;

/// The fields are flags of `rekindle fork`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkBody {
    pub count: Option<u32>,
    pub name: Option<Name>,
}

/// What the keeper of one copy reads.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForkOrder {
    name: Name,
    parent: Provenance,
    /// The state, the memory and the drive, as the process that has asked holds them.
    files: [PathBuf; 3],
}

impl ForkOrder {
    pub fn config(self) -> Result<(HostSettings, Listing, SandboxConfig), Refusal> {
        let Self { name, parent, files } = self;
        let [state, memory, drive] = files.map(|path| {
            let gone = |why| Refusal::failed(format!("its copy is gone: {why}"));
            File::open(path).map(Arc::new).map_err(gone)
        });
        let files = CapturedFiles { state: state?, memory: memory?, drive: drive? };
        let host = parent.host.clone();
        let config = SandboxConfig::of_fork(Fork { files, parent, is_rehearsal: false });
        Ok((host, Listing { name: Some(name), outlasts: true }, config))
    }
}

impl Vm {
    /// All the copies run when it returns, or none does. `keeper` gives a command that reads a
    /// [`ForkOrder`], and acts as [`crate::launch`] expects.
    pub fn fork(
        &self,
        body: &ForkBody,
        registry: &Registry,
        keeper: &(dyn Fn() -> Command + Sync),
    ) -> Result<Vec<VmInfo>, Refusal> {
        let names = self.names_for(body)?;
        let (parent, sockets) = self.provenance()?;
        let about = |why: Refusal| why.about(self.name());
        parent.fork_obstacle.iter().try_for_each(|why| Err(about(Refusal::failed(why))))?;
        let Capture { files, .. } =
            Capture::take(&parent, &sockets, CapturePurpose::Fork, None, false).map_err(about)?;
        let path = |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let paths = [&files.state, &files.memory, &files.drive].map(|file| path(file).into());
        let start = |name: &Name| {
            let order =
                ForkOrder { name: name.clone(), parent: parent.clone(), files: paths.clone() };
            let order = serde_json::to_vec(&order).map_err(Refusal::failed)?;
            registry.find(&launch(keeper(), &order).map_err(Refusal::failed)?.into_name()?)
        };

        let waiting = Mutex::new(names.iter());
        let started = Mutex::new(Vec::new());
        let has_failed = AtomicBool::new(false);
        let work = || {
            let next = || lock(&waiting).next().filter(|_| !has_failed.load(Ordering::Relaxed));
            while let Some(name) = next() {
                let outcome = start(name);
                has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
                lock(&started).push(outcome);
            }
        };
        let threads = 2 * std::thread::available_parallelism().map_or(1, NonZero::get);
        std::thread::scope(|scope| {
            for _ in 1..threads.min(names.len()) {
                drop(std::thread::Builder::new().spawn_scoped(scope, work));
            }
            work();
        });
        let mut started = std::mem::take(&mut *lock(&started));
        started.sort_by_key(|vm| vm.as_ref().ok().map(|vm| vm.name().clone()));
        let all: Result<Vec<_>, _> =
            started.iter().map(|vm| vm.as_ref().map_err(Clone::clone)?.info()).collect();
        all.inspect_err(|_| started.iter().flatten().for_each(|vm| drop(vm.end())))
    }

    fn names_for(&self, ForkBody { count, name }: &ForkBody) -> Result<Vec<Name>, Refusal> {
        match (count.unwrap_or(1), name) {
            (1, Some(name)) => Ok(vec![name.clone()]),
            (count @ 1..=MAX_FORKS, None) => {
                (0..count).map(|_| self.name().with_random_end().map_err(Refusal::failed)).collect()
            }
            (1..=MAX_FORKS, Some(_)) => Err(Refusal::failed("--name is for a single copy")),
            _ => Err(Refusal::failed(format!("--count must be from 1 to {MAX_FORKS}"))),
        }
    }
}
