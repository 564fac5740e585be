//! Keeps the channels that VMs start from up to date, and has their new releases staged, so that no
//! start waits for an origin.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_format::{ChannelName, ImageName};
use rekindle_proto::{OpenRequest, Period, Purpose, Refusal};
use tokio::sync::Notify;

use crate::host::Host;
use crate::lock;

/// For each trust domain, so that no tenant can crowd out another.
const MAX_CHANNELS: usize = 4096;
/// However many VMs start, the origins are asked no more often than this.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(86_400);

/// The domain and the origins as a request names them, and the channel.
type Key = (Option<String>, Vec<String>, ImageName, ChannelName);

#[derive(Default)]
struct Watch {
    used: Notify,
    /// A drive whose healer is on has started from it.
    is_wanted_whole: AtomicBool,
}

pub(crate) struct Watchlist {
    every: Duration,
    stages: bool,
    watched: Mutex<HashMap<Key, Arc<Watch>>>,
}

impl Watchlist {
    pub(crate) fn new(every: Duration, stages: bool) -> Self {
        Self { every, stages, watched: Mutex::default() }
    }

    /// A VM has started from `channel`. Looks it up now, and from time to time.
    pub(crate) fn note(&self, host: &Arc<Host>, request: &OpenRequest, channel: &ChannelName) {
        let OpenRequest { domain, origins, image, .. } = request.clone();
        let key = (domain, origins, image.name, channel.clone());
        let mut watched = lock(&self.watched);
        if let Some(watch) = watched.get(&key) {
            watch.is_wanted_whole.fetch_or(!request.is_lazy, Ordering::Relaxed);
            watch.used.notify_one();
        } else if watched.keys().filter(|other| other.0 == key.0).count() < MAX_CHANNELS {
            let watch = watched.entry(key.clone()).or_default().clone();
            watch.is_wanted_whole.store(!request.is_lazy, Ordering::Relaxed);
            let request = OpenRequest {
                purpose: Purpose::Stage,
                patience: Period::seconds(0),
                disk: None,
                root_hash: None,
                stream: None,
                is_drive: false,
                ..request.clone()
            };
            let host = host.clone();
            tokio::spawn(async move { host.watchlist.watch(&host, key, &request, &watch).await });
        }
    }

    async fn watch(&self, host: &Arc<Host>, key: Key, request: &OpenRequest, watch: &Watch) {
        let (mut last_used, mut last_problem) = (Instant::now(), None);
        let (image, channel) = (&key.2, &key.3);
        while last_used.elapsed() < FORGET_AFTER {
            let problem = self.look(host, request, channel, watch).await.err();
            let last_kind = last_problem.map(|last: Refusal| last.kind);
            if let Some(problem) = problem.as_ref().filter(|new| last_kind != Some(new.kind)) {
                tracing::warn!(%image, %channel, "the channel cannot be refreshed: {problem}");
            }
            last_problem = problem;
            let gap = SHORTEST_GAP.min(self.every);
            tokio::time::sleep(gap).await;
            if tokio::time::timeout(self.every - gap, watch.used.notified()).await.is_ok() {
                last_used = Instant::now();
            }
        }
        lock(&self.watched).remove(&key);
    }

    async fn look(
        &self,
        host: &Arc<Host>,
        request: &OpenRequest,
        channel: &ChannelName,
        watch: &Watch,
    ) -> Result<(), Refusal> {
        let lookup = host.lookup(request)?;
        if lookup.sources.is_empty() {
            return Ok(());
        }
        let (found, release) = lookup.newest(channel, request).await?;
        // A host that fetches only what its guests read must not pull a whole image at each update.
        let is_worth_waiting =
            |old| watch.is_wanted_whole.load(Ordering::Relaxed) || lookup.is_whole(&old);
        let old = lookup.current(channel)?.filter(|old| old.signed.id() != release.id);
        if self.stages && old.is_some_and(is_worth_waiting) {
            host.staging.start(host, request, &release, Some(found), self.every)?;
        } else if lookup.remember(&found)? {
            host.staging.note_followed(&found);
        }
        Ok(())
    }
}
