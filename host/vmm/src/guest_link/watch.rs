//! The two threads behind a guest's module: one tells the guest of changes and has its patches looked
//! at, and one waits for the daemon.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rekindle_disk::Throttle;
use rekindle_disk::config::ImageSpec;
use rekindle_disk::os::threads::Kind;
use rekindle_disk::protocol::{Refusal, StagingState};
use rekindle_format::{ImageRef, Selector};

use super::GuestLink;
use crate::config::Backing;
use crate::error::Error;
use crate::monitor::Phase;
use crate::sandbox::Role;
use crate::sync::lock;
use crate::threads;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const DAEMON_POLL_INTERVAL: Duration = Duration::from_secs(5);

impl GuestLink {
    /// On the main thread, in answer to [`Self::call_main`].
    pub fn answer_call(self: &Arc<Self>) {
        self.state().is_main_called = false;
        let has_work = self.drive.is_some() || self.state().is_patching;
        if let Some(ranges) = lock(&self.inbox).take_if(|_| has_work)
            && let Err(why) = self.start_threads(ranges)
        {
            tracing::warn!(
                "the guest will not hear of its drive, and its patches are not watched: {why}"
            );
        }
    }

    fn start_threads(self: &Arc<Self>, ranges: Receiver<Range<u64>>) -> Result<(), Error> {
        let link = self.clone();
        threads::spawn(Role::Announcer, move || link.announce())?;
        if self.drive.is_none() {
            return Ok(());
        }
        let link = self.clone();
        threads::spawn(Role::Other(Kind::Healer), move || link.ask_daemon(&ranges)).map(drop)
    }

    fn announce(&self) {
        let mut told = None;
        loop {
            let drive = self.drive().map(|drive| drive.status()).map(|it| {
                let sound = it.healing.checked_blocks.saturating_sub(it.healing.wrong_blocks);
                let percent = (sound * 100).checked_div(it.healing.total_blocks);
                (it.name, it.version, it.healing.state, percent)
            });
            let now = Some((drive, self.state().staged_version));
            if now != told && self.monitor.phase() == Phase::Running {
                self.notify();
                told = now;
            }
            let has_patches = self.state().has_patches;
            has_patches.then(|| self.call_main());
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn ask_daemon(&self, ranges: &Receiver<Range<u64>>) {
        let mut due = Instant::now();
        let mut lines = Throttle::default();
        loop {
            if due <= Instant::now() {
                // While the daemon is away, what was last known stands.
                if let Ok(version) = self.staged_version() {
                    self.state().staged_version = version;
                }
                due = Instant::now() + DAEMON_POLL_INTERVAL;
            }
            if let Ok(range) = ranges.recv_timeout(due.saturating_duration_since(Instant::now()))
                && let Some(Err(why)) = self.drive().map(|drive| drive.heal_first(range))
                && lines.admit(Instant::now())
            {
                tracing::warn!("a range that the guest asked for was not healed: {why}");
            }
        }
    }

    /// The highest version above the drive's that is staged in the drive's own trust domain.
    fn staged_version(&self) -> Result<Option<u64>, Refusal> {
        let (Some((id, _)), Some(drive)) = (&self.drive, self.drive()) else { return Ok(None) };
        let status = drive.status();
        let mut jobs = rekindle_disk::drive::staging(&self.daemon_socket)?;
        jobs.retain(|job| {
            let is_newer = job.release.name == status.name && job.release.version > status.version;
            is_newer && job.state == StagingState::Staged
        });
        let spec = match self.monitor.state().config.drive(id).map(|drive| &drive.backing) {
            Ok(Backing::Verified(spec)) if !jobs.is_empty() => ImageSpec::clone(spec),
            _ => return Ok(None),
        };
        let name = ImageRef { name: status.name, selector: Selector::Version(status.version) };
        let domain = match spec.domain {
            Some(domain) => domain,
            None => {
                rekindle_disk::drive::describe(&ImageSpec { name, ..spec }, &self.daemon_socket)?
                    .domain
            }
        };
        Ok(jobs
            .iter()
            .filter(|job| job.release.domain == domain)
            .map(|it| it.release.version)
            .max())
    }
}
