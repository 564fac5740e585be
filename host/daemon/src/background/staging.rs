//! Heals releases before any VM needs them. The daemon does it as a client of itself.
//!
//! A channel is followed only once its release is whole, so until then VMs start from the old one.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::config::ImageSpec;
use rekindle_disk::drive::Target;
use rekindle_disk::protocol::{
    HealStatus, OpenRequest, Refusal, ReleaseName, StagingState, StagingStatus,
};
use rekindle_format::{Channel, ChannelName};
use rekindle_trust::Verified;
use tokio::sync::Semaphore;

use crate::admission::{Admitter, Release};
use crate::lock;

/// Both are for each trust domain, so that no tenant holds up another's updates.
const AT_ONCE: usize = 2;
const MAX_JOBS: usize = 256;

/// The release, the channel that led to it, and a disk file that was named.
type Key = (ReleaseName, Option<ChannelName>, Option<PathBuf>);

struct Job {
    status: StagingStatus,
    channel: Option<Verified<Channel>>,
    ended: Option<Instant>,
}

pub(crate) struct Staging {
    admitter: Arc<Admitter>,
    /// The daemon's own.
    socket: PathBuf,
    permits: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// One that has ended stays until its channel moves on, or its place is needed.
    jobs: Mutex<BTreeMap<Key, Job>>,
}

impl Staging {
    pub(crate) fn new(admitter: Arc<Admitter>, socket: PathBuf) -> Arc<Self> {
        Arc::new(Self { admitter, socket, permits: Mutex::default(), jobs: Mutex::default() })
    }

    /// Does nothing new if the same is under way, or has ended within `cooldown` and moved no channel.
    pub(crate) fn start(
        self: &Arc<Self>,
        request: &OpenRequest,
        release: &Release,
        channel: Option<Verified<Channel>>,
        cooldown: Duration,
    ) -> Result<StagingStatus, Refusal> {
        let opened = self.admitter.describe(release, PathBuf::new());
        let channel_name = channel.as_ref().map(|found| found.document.channel.clone());
        let key = (opened.release_name(), channel_name.clone(), request.disk.clone());
        let mut jobs = lock(&self.jobs);
        let is_cooling_down = |job: &Job, ended: Instant| {
            let leads_nowhere = job.status.state == StagingState::Failed || channel.is_none();
            leads_nowhere && ended.elapsed() < cooldown
        };
        if let Some(job) = jobs.get_mut(&key)
            && job.ended.is_none_or(|ended| is_cooling_down(job, ended))
        {
            job.channel = channel;
            return Ok(job.status.clone());
        }
        make_room(&mut jobs, &opened.domain)?;
        let status = StagingStatus::queued(key.0.clone(), channel_name, request.disk.clone());
        jobs.insert(key.clone(), Job { status: status.clone(), channel, ended: None });

        let request = OpenRequest { timeout: ImageSpec::DEFAULT_DEADLINE, ..request.clone() };
        let overwrite = request.overwrite;
        let mut target = Target { socket: self.socket.clone(), request }.pinned(&opened);
        target.request.overwrite = overwrite;
        let new_permits = || Arc::new(Semaphore::new(AT_ONCE));
        let permits = lock(&self.permits).entry(opened.domain).or_insert_with(new_permits).clone();
        let staging = self.clone();
        self.admitter.runtime.spawn(async move {
            let _permit = permits.acquire().await;
            let _ = tokio::task::spawn_blocking(move || staging.run(&key, &target)).await;
        });
        Ok(status)
    }

    pub(crate) fn status(&self) -> Vec<StagingStatus> {
        lock(&self.jobs).values().map(|job| job.status.clone()).collect()
    }

    /// The host now follows `channel`, so what became of its other releases is of no interest.
    pub(crate) fn note_followed(&self, channel: &Verified<Channel>) {
        let Channel { name, channel: channel_name, version, .. } = &channel.document;
        lock(&self.jobs).retain(|(release, led_by, _), job| {
            let is_same_channel = (release.domain.as_str(), &release.name, led_by.as_ref())
                == (channel.domain.name(), name, Some(channel_name));
            !is_same_channel || release.version == *version || job.ended.is_none()
        });
    }

    fn run(&self, key: &Key, target: &Target) {
        let show = |progress: &HealStatus| {
            self.change(key, |job| job.status.advance(progress));
        };
        let outcome = rekindle_disk::drive::heal(target, None, show).and_then(|healed| {
            let Some(channel) = self.change(key, |job| job.channel.clone()).flatten() else {
                return Ok(healed);
            };
            // By today's keys: they may have been reloaded meanwhile.
            if self.admitter.lookup(&target.request)?.follow_staged(&channel)? {
                self.note_followed(&channel);
            }
            Ok(healed)
        });
        let image = target.request.image.to_string();
        let (state, error) = match outcome {
            Ok(healed) => {
                tracing::info!(image, repaired_blocks = healed.repaired_blocks, "staged");
                (StagingState::Staged, None)
            }
            Err(refusal) => {
                if !self.admitter.is_private {
                    tracing::warn!(image, "staging failed: {refusal}");
                }
                (StagingState::Failed, Some(refusal.message))
            }
        };
        self.change(key, |job| {
            job.status.state = state;
            job.status.error = error;
            job.status.waiting_for = None;
            job.ended = Some(Instant::now());
        });
    }

    fn change<T>(&self, key: &Key, change: impl FnOnce(&mut Job) -> T) -> Option<T> {
        lock(&self.jobs).get_mut(key).map(change)
    }
}

fn make_room(jobs: &mut BTreeMap<Key, Job>, domain: &str) -> Result<(), Refusal> {
    let own = jobs.iter().filter(|((release, ..), _)| release.domain == domain);
    if own.clone().count() >= MAX_JOBS {
        let oldest = own.filter_map(|(key, job)| Some((job.ended?, key.clone()))).min();
        let full = || Refusal::failed(format!("{MAX_JOBS} releases are waiting to be staged"));
        jobs.remove(&oldest.ok_or_else(full)?.1);
    }
    Ok(())
}
