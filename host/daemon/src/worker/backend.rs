//! Runs a worker's fetches on the async runtime, and posts their bytes to it as they arrive.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rekindle_disk::repairer::{Fetch, FetchId};
use rekindle_disk::worker::{Backend, LenderFiles, Mail, Mailbox, Sharing};
use rekindle_repo::ResponseChunk;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::lenders::Lenders;
use super::parts::ContentFile;
use super::pooling::Pooling;
use crate::admission::{OriginClient, Release};
use crate::lock;
use crate::state::{State, content_id};

/// On a fast link a fetch ends sooner, and is unpacked in one piece.
const REPORT_EVERY: Duration = Duration::from_millis(100);

pub(super) struct DaemonBackend {
    pub(super) release: Release,
    pub(super) state: Arc<State>,
    /// Files that there was no room for. Once there is, the clients start over with a new worker.
    pub(super) missing: Vec<ContentFile>,
    pub(super) lenders: Arc<Lenders>,
    pub(super) pooling: Option<Pooling>,
    pub(super) origins: Vec<OriginClient>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) runtime: Handle,
    /// Each with its origin.
    pub(super) running: HashMap<FetchId, (usize, AbortHandle)>,
}

impl Backend for DaemonBackend {
    fn start_fetch(&mut self, fetch: Fetch) {
        let Fetch { id, origin, pack, range } = fetch;
        let client = self.origins[origin].clone();
        let mailbox = self.mailbox.clone();
        let manifest = &self.release.manifest;
        let pack =
            manifest.packs.get(&pack).expect("the repairer asks only for the release's packs");
        let path = client.origin.pack_path(&manifest.name, pack);
        let task = async move {
            let arrived = Mutex::new(Vec::with_capacity((range.end - range.start) as usize));
            let skipped = AtomicU64::new(0);
            let sink = |arrival: ResponseChunk| match arrival {
                ResponseChunk::Bytes(bytes) => lock(&arrived).extend_from_slice(bytes),
                ResponseChunk::Skipped(count) => _ = skipped.fetch_add(count, Relaxed),
            };
            let mut read = pin!(client.read_range(&path, range, sink));
            loop {
                let outcome = tokio::time::timeout(REPORT_EVERY, &mut read).await.ok();
                let has_ended = outcome.is_some();
                if let count @ 1.. = skipped.swap(0, Relaxed) {
                    mailbox.post(Mail::Skipped(id, count));
                }
                if has_ended || !lock(&arrived).is_empty() {
                    mailbox.post(Mail::Fetched(id, std::mem::take(&mut lock(&arrived)), outcome));
                }
                if has_ended {
                    return;
                }
            }
        };
        self.running.insert(id, (origin, self.runtime.spawn(task).abort_handle()));
    }

    fn end_fetch(&mut self, id: FetchId, is_stalled: bool) {
        if let Some((origin, task)) = self.running.remove(&id).filter(|_| is_stalled) {
            task.abort();
            self.origins[origin].note_stalled();
        }
    }

    fn should_restart(&self) -> bool {
        // The release's own view of the state folder may be one that allows no file at all.
        let domain = || self.state.domain(&self.release.domain);
        let content = content_id(&self.release.disk);
        !self.missing.is_empty()
            && self.missing.iter().all(|file| file(&domain(), content).create().is_ok())
    }

    fn restrict_sharing(&self, sharing: Sharing) {
        self.lenders.restrict(sharing);
    }

    fn lenders(&self) -> LenderFiles {
        self.lenders.files()
    }

    fn join_pool(&mut self) -> Option<(Box<dyn Send>, OwnedFd)> {
        let (membership, link) = self.pooling.as_mut()?.join(&self.lenders, &self.mailbox)?;
        Some((Box::new(membership), link))
    }

    fn note_unused(&self) {
        self.release.state.touch(content_id(&self.release.disk));
    }
}

impl Drop for DaemonBackend {
    fn drop(&mut self) {
        self.running.values().for_each(|(_, task)| task.abort());
    }
}
