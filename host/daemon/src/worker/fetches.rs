//! Runs a worker's fetches on the async runtime, and posts their bytes to it as they arrive.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rekindle_disk::repairer::{Fetch, FetchId};
use rekindle_format::{ImageName, layout};
use rekindle_repo::Arrival;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::{Mail, Mailbox};
use crate::lock;
use crate::origins::OriginClient;

/// On a fast link a fetch ends sooner, and is unpacked in one piece.
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Dropping it ends those that are under way.
pub(super) struct Fetches {
    name: ImageName,
    sources: Vec<OriginClient>,
    mailbox: Arc<Mailbox>,
    runtime: Handle,
    /// Each with its origin.
    running: HashMap<FetchId, (usize, AbortHandle)>,
}

impl Fetches {
    pub(super) fn new(
        name: ImageName,
        sources: Vec<OriginClient>,
        mailbox: Arc<Mailbox>,
        runtime: Handle,
    ) -> Self {
        Self { name, sources, mailbox, runtime, running: HashMap::new() }
    }

    pub(super) fn start(&mut self, fetch: Fetch) {
        let Fetch { id, origin, pack, range } = fetch;
        let source = self.sources[origin].clone();
        let mailbox = self.mailbox.clone();
        let path = layout::pack(&self.name, &pack);
        let task = async move {
            let arrived = Mutex::new(Vec::with_capacity((range.end - range.start) as usize));
            let skipped = AtomicU64::new(0);
            let sink = |arrival: Arrival| match arrival {
                Arrival::Bytes(bytes) => lock(&arrived).extend_from_slice(bytes),
                Arrival::Skipped(count) => _ = skipped.fetch_add(count, Relaxed),
            };
            let mut read = pin!(source.read_range(&path, range, sink));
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

    pub(super) fn note_ended(&mut self, id: FetchId) {
        self.running.remove(&id);
    }

    pub(super) fn cancel(&mut self, id: FetchId) {
        if let Some((origin, task)) = self.running.remove(&id) {
            task.abort();
            self.sources[origin].note_stalled();
        }
    }
}

impl Drop for Fetches {
    fn drop(&mut self) {
        self.running.values().for_each(|(_, task)| task.abort());
    }
}
