//! Keeps the channels that VMs start from up to date, and has their new releases staged, so that no
//! start waits for an origin.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::protocol::{OpenRequest, Purpose, Refusal};
use rekindle_format::{ChannelName, ImageName, ImageRef, Selector};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Staging;
use crate::admission::Admitter;
use crate::{Config, lock};

/// For each trust domain, so that no tenant can crowd out another.
const MAX_CHANNELS: usize = 4096;
/// However many VMs start, the origins are asked no more often than this.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
/// Between the first lookups after a start.
const RESTORE_GAP: Duration = Duration::from_millis(10);
const DEFAULT_REFRESH: Duration = Duration::from_secs(60);
const FORGET_AFTER: Duration = Duration::from_secs(86_400);

/// The domain and the origins as a request names them, and the channel.
type Key = (Option<String>, Vec<String>, ImageName, ChannelName);
type Watches = HashMap<Key, Entry>;

struct Entry {
    watch: Arc<Watch>,
    task: AbortHandle,
    /// `None` if nothing has started from it under this daemon.
    last_used: Option<Instant>,
}

#[derive(Default)]
struct Watch {
    used: Notify,
    /// A drive whose healer is on has started from it.
    is_wanted_whole: AtomicBool,
}

pub(crate) struct Watchlist {
    admitter: Arc<Admitter>,
    staging: Arc<Staging>,
    every: Duration,
    stages: bool,
    /// By domain.
    watched: Mutex<HashMap<Option<String>, Watches>>,
}

impl Watchlist {
    pub(crate) fn new(
        config: &Config,
        admitter: Arc<Admitter>,
        staging: Arc<Staging>,
    ) -> Arc<Self> {
        let every = config.refresh.map_or(DEFAULT_REFRESH, |every| every.0);
        let stages = config.stage_updates.unwrap_or(true);
        Arc::new(Self { admitter, staging, every, stages, watched: Mutex::default() })
    }

    /// `channel` has been used. Looks it up from time to time, and now unless that has just been done.
    pub(crate) fn note(self: &Arc<Self>, request: &OpenRequest, channel: &ChannelName) {
        let key = (
            request.domain.clone(),
            request.origins.clone(),
            request.image.name.clone(),
            channel.clone(),
        );
        let watch = self.add(key, self.every, Some(Instant::now()));
        if let Some(watch) = watch.filter(|_| !request.fresh) {
            watch.is_wanted_whole.fetch_or(!request.is_lazy, Ordering::Relaxed);
            watch.used.notify_one();
        }
    }

    /// Follows the channels that the host knew before this daemon started.
    pub(crate) fn restore(self: &Arc<Self>) {
        let mut delay = Duration::ZERO;
        let tenants = self.admitter.tenants();
        for tenant in tenants.all() {
            // As a request would name it, so that no channel is watched twice.
            let is_default = tenants.find(None).is_ok_and(|(it, _)| Arc::ptr_eq(&it, tenant));
            let named = tenant.name.clone().filter(|_| !is_default);
            for state in
                tenant.policy.domains.iter().map(|domain| self.admitter.state.domain(domain))
            {
                for name in
                    state.names().iter().take(MAX_CHANNELS).filter_map(|it| it.name()?.parse().ok())
                {
                    for channel in state.channels(&name) {
                        let origins = state.noted_origins(&name, &channel);
                        let key = (named.clone(), origins, ImageName::clone(&name), channel);
                        self.add(key, delay, None);
                        delay = (delay + RESTORE_GAP).min(self.every / 2);
                    }
                }
            }
        }
    }

    /// Where the domain has too many, one that is `used` takes the place of the least recently
    /// used, or it would stay on its cached release for good. Any other is left out.
    fn add(
        self: &Arc<Self>,
        key: Key,
        delay: Duration,
        used: Option<Instant>,
    ) -> Option<Arc<Watch>> {
        let mut watched = lock(&self.watched);
        let watched = watched.entry(key.0.clone()).or_default();
        if let Some(entry) = watched.get_mut(&key) {
            entry.last_used = entry.last_used.max(used);
            return Some(entry.watch.clone());
        }
        if watched.len() >= MAX_CHANNELS {
            used?;
            let oldest = watched.iter().min_by_key(|(_, entry)| entry.last_used)?.0.clone();
            watched.remove(&oldest)?.task.abort();
        }
        let watch = Arc::<Watch>::default();
        let own = watch.clone();
        let own_key = key.clone();
        let watchlist = self.clone();
        let task = async move { watchlist.watch(own_key, delay, &own).await };
        let task = self.admitter.runtime.spawn(task).abort_handle();
        watched.insert(key, Entry { watch: watch.clone(), task, last_used: used });
        Some(watch)
    }

    async fn watch(&self, key: Key, delay: Duration, watch: &Watch) {
        let (domain, origins, image, channel) = &key;
        let followed =
            ImageRef { name: image.clone(), selector: Selector::Channel(channel.clone()) };
        let request = &OpenRequest {
            domain: domain.clone(),
            origins: origins.clone(),
            ..OpenRequest::new(followed, Purpose::Stage)
        };
        let _ = tokio::time::timeout(delay, watch.used.notified()).await;
        let mut last_used = Instant::now();
        let mut last_problem = None;
        while last_used.elapsed() < FORGET_AFTER {
            let problem = self.refresh(request, channel, watch).await.err();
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
        if let Some(watched) = lock(&self.watched).get_mut(domain) {
            watched.retain(|_, entry| !std::ptr::eq(&*entry.watch, watch));
        }
    }

    async fn refresh(
        &self,
        request: &OpenRequest,
        channel: &ChannelName,
        watch: &Watch,
    ) -> Result<(), Refusal> {
        let lookup = self.admitter.lookup(request)?;
        if lookup.origins.is_empty() {
            return Ok(());
        }
        let (found, release) = lookup.newest(channel, request).await?;
        // A host that fetches only what its guests read must not pull a whole image at each update.
        let is_worth_waiting =
            |old| watch.is_wanted_whole.load(Ordering::Relaxed) || lookup.is_whole(&old);
        let old = lookup.current(channel)?.filter(|old| old.signed.id() != release.id);
        if self.stages && old.is_some_and(is_worth_waiting) {
            self.staging.start(request, &release, Some(found), self.every)?;
        } else if lookup.remember(&found)? {
            self.staging.note_followed(&found);
        }
        Ok(())
    }
}
