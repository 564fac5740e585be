//! Drops the records of overlays that are gone. It looks at clients' file systems, which may hang,
//! so it has a thread of its own and nobody waits long for it.

use std::fs;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::KeptOverlay;
use super::location::Listings;
use crate::lock;
use crate::state::{DomainState, StatePath};

const TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Sweeper {
    root: StatePath,
    /// When the sweep that is under way began.
    began: Mutex<Option<Instant>>,
    ended: Condvar,
}

impl Sweeper {
    pub(crate) fn new(root: StatePath) -> Arc<Self> {
        Arc::new(Self { root, began: Mutex::default(), ended: Condvar::new() })
    }

    pub(crate) fn sweep(self: &Arc<Self>) {
        let mut began = self.wait(lock(&self.began));
        if began.is_some() {
            return;
        }
        let own = self.clone();
        let thread = std::thread::Builder::new().name("sweeper".to_owned()).spawn(move || {
            DomainState::all(&own.root).iter().for_each(sweep_domain);
            *lock(&own.began) = None;
            own.ended.notify_all();
        });
        *began = thread.is_ok().then(Instant::now);
        drop(self.wait(began));
    }

    fn wait<'a>(&self, began: MutexGuard<'a, Option<Instant>>) -> MutexGuard<'a, Option<Instant>> {
        let left = began.map_or(Duration::ZERO, |at| TIMEOUT.saturating_sub(at.elapsed()));
        let waited = self.ended.wait_timeout_while(began, left, |began| began.is_some());
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

fn sweep_domain(domain: &DomainState) {
    let mut listings = Listings::new();
    for folder in domain.overlays().children() {
        for record in folder.children() {
            let Some(overlay) = record.read_json::<KeptOverlay>() else { continue };
            let mut exists = || overlay.place.may_hold(overlay.root_hash, &mut listings);
            if exists() {
                continue;
            }
            record.remove();
            // A new one at the same path has the same record.
            if exists() {
                let _ = super::write(&record, &overlay);
            }
        }
        // It goes only if it is empty.
        let _ = fs::remove_dir(&folder.path);
    }
}
