//! Heals images before any VM needs them. The daemon does it as a client of itself.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rekindle_drive::Target;
use rekindle_proto::{ImageSpec, OpenRequest, Opened, Refusal, ReleaseName, WarmStatus};
use tokio::sync::Semaphore;

use crate::lock;

const AT_ONCE: usize = 2;
const MAX_QUEUED: usize = 256;

pub(crate) struct Warming {
    socket: PathBuf,
    turns: Semaphore,
    /// Those that are not done, each with its error if it has failed.
    jobs: Mutex<BTreeMap<ReleaseName, Option<String>>>,
}

impl Warming {
    pub(crate) fn new(socket: PathBuf) -> Arc<Self> {
        Arc::new(Self { socket, turns: Semaphore::new(AT_ONCE), jobs: Mutex::default() })
    }

    pub(crate) fn start(
        self: &Arc<Self>,
        mut request: OpenRequest,
        opened: &Opened,
    ) -> Result<(), Refusal> {
        let (release, mut jobs) = (opened.release_name(), lock(&self.jobs));
        if jobs.len() >= MAX_QUEUED {
            jobs.retain(|_, error| error.is_none());
        }
        if jobs.len() >= MAX_QUEUED {
            return Err(Refusal::failed(format!(
                "{MAX_QUEUED} images are waiting to be warmed already"
            )));
        }
        if jobs.insert(release.clone(), None) == Some(None) {
            return Ok(());
        }
        request.patience = ImageSpec::DEFAULT_DEADLINE;
        let target = Target { socket: self.socket.clone(), request }.pinned(opened);
        tokio::spawn(self.clone().warm(release, target));
        Ok(())
    }

    pub(crate) fn status(&self) -> Vec<WarmStatus> {
        let jobs = lock(&self.jobs).clone().into_iter();
        jobs.map(|(release, error)| WarmStatus { release, error }).collect()
    }

    async fn warm(self: Arc<Self>, release: ReleaseName, target: Target) {
        let _turn = self.turns.acquire().await;
        let image = target.request.image.to_string();
        let outcome =
            tokio::task::spawn_blocking(move || rekindle_drive::heal(&target, None, |_| ())).await;
        match outcome.map_err(Refusal::failed).flatten() {
            Ok(healed) => {
                tracing::info!(image, repaired_blocks = healed.repaired_blocks, "warmed");
                lock(&self.jobs).remove(&release);
            }
            Err(refusal) => {
                tracing::warn!(image, "warming failed: {refusal}");
                lock(&self.jobs).insert(release, Some(refusal.message));
            }
        }
    }
}
