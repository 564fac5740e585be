//! Keeps the channels that VMs start from up to date, so that no start waits for an origin.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_format::{ChannelName, ImageName};
use tokio::sync::Notify;

use super::Lookup;
use crate::lock;

/// For each trust domain, so that no tenant can crowd out another.
const MAX_CHANNELS: usize = 4096;
/// However many VMs start, the origins are asked no more often than this.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(86_400);

/// The domains, the origins, and the channel.
type Key = (Vec<String>, Vec<String>, ImageName, ChannelName);

pub(crate) struct Watchlist {
    every: Duration,
    watched: Mutex<HashMap<Key, Arc<Notify>>>,
}

impl Watchlist {
    pub(crate) fn new(every: Duration) -> Arc<Self> {
        Arc::new(Self { every, watched: Mutex::default() })
    }

    /// A VM has started from `channel`. Looks it up now, and from time to time.
    pub(crate) fn note(self: &Arc<Self>, lookup: Lookup, channel: ChannelName) {
        let key = (
            lookup.domains.iter().map(|domain| domain.name().to_owned()).collect(),
            lookup.sources.iter().map(|source| source.address.clone()).collect(),
            lookup.name.clone(),
            channel,
        );
        let mut watched = lock(&self.watched);
        if let Some(used) = watched.get(&key) {
            used.notify_one();
        } else if watched.keys().filter(|other| other.0 == key.0).count() < MAX_CHANNELS
            && !lookup.sources.is_empty()
        {
            let used = watched.entry(key.clone()).or_default().clone();
            tokio::spawn(self.clone().watch(key, lookup, used));
        }
    }

    async fn watch(self: Arc<Self>, key: Key, lookup: Lookup, used: Arc<Notify>) {
        let (mut last_used, mut last_problem) = (Instant::now(), None);
        let (image, channel) = (&key.2, &key.3);
        while last_used.elapsed() < FORGET_AFTER {
            let problem = lookup.refresh_known(channel).await.err();
            if let Some(problem) = problem.as_ref().filter(|_| last_problem.is_none()) {
                tracing::warn!(%image, %channel, "the channel cannot be refreshed: {problem}");
            }
            last_problem = problem;
            let gap = SHORTEST_GAP.min(self.every);
            tokio::time::sleep(gap).await;
            if tokio::time::timeout(self.every - gap, used.notified()).await.is_ok() {
                last_used = Instant::now();
            }
        }
        lock(&self.watched).remove(&key);
    }
}
