//! The lock on an image in a bucket or a registry: a small file that its holder keeps rewriting.
//!
//! A waiter takes over a lock that it has watched stand still for [`EXPIRY`], so a killed writer
//! needs no clean-up, and no two clocks are ever compared. The holder makes a change only within
//! [`FRESH`] of the start of a rewrite that succeeded. What is left of the expiry covers the change.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rekindle_format::{ImageName, layout};
use tempfile::TempDir;

use super::{Lock, Remote, Store};
use crate::error::{RepositoryError, Result};
use crate::lock;

const RENEW_EVERY: Duration = Duration::from_secs(10);
const FRESH: Duration = Duration::from_secs(20);
const EXPIRY: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(500);
/// Where two writers can both think that they won, each waits this long and looks again.
const SETTLE: Duration = Duration::from_secs(1);
const FREE: &[u8] = b"rekindle-lock 1\nfree\n";

pub(super) struct Lease {
    claim: Arc<Mutex<Claim>>,
    /// Dropping the sender stops the thread.
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    scratch: TempDir,
}

struct Claim {
    store: Remote,
    name: ImageName,
    holder: u128,
    count: u64,
    /// No later than when the file last changed.
    written: Instant,
    /// When the next count was first sent. It may have arrived, though no answer did.
    tried: Option<Instant>,
}

impl Lease {
    pub fn take(store: &Remote, name: &ImageName, wait: &mut dyn FnMut() -> bool) -> Result<Self> {
        let parent = crate::scratch_folder();
        let scratch = TempDir::with_prefix_in("rekindle-", &parent);
        let scratch = scratch.map_err(RepositoryError::io("write in", &parent))?;
        let claim = Arc::new(Mutex::new(Claim::win(store, name, wait)?));

        let (stop, stopped) = mpsc::channel();
        let shared = claim.clone();
        let renewer = thread::Builder::new().name("lease".to_owned()).spawn(move || {
            while stopped.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                // `confirm` tries again, and reports.
                let _ = lock(&shared).renew();
            }
        });
        Ok(Self { claim, renewer: renewer.ok().map(|thread| (stop, thread)), scratch })
    }
}

impl Lock for Lease {
    fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn confirm(&self) -> Result<()> {
        let mut claim = lock(&self.claim);
        // The first rewrite may only learn that an old one arrived.
        for _ in 0..2 {
            if claim.written.elapsed() >= FRESH {
                claim.renew()?;
            }
        }
        let is_fresh = claim.written.elapsed() < FRESH;
        is_fresh.then_some(()).ok_or_else(|| RepositoryError::Overtaken(claim.name.clone()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            let _ = thread.join();
        }
        // If this fails, the lock expires.
        let claim = lock(&self.claim);
        let (path, own) = (layout::lock(&claim.name), claim.text(claim.count));
        let _ = claim.store.hasty().swap(&path, Some(&own), FREE, &[]);
    }
}

impl Claim {
    fn win(store: &Remote, name: &ImageName, wait: &mut dyn FnMut() -> bool) -> Result<Self> {
        let path = layout::lock(name);
        let mut watched = (None, Instant::now());
        loop {
            let held = store.read(&path)?;
            if held != watched.0 {
                watched = (held.clone(), Instant::now());
            }
            if held.as_deref().is_none_or(|held| held == FREE) || watched.1.elapsed() >= EXPIRY {
                let (holder, written) = (fastrand::u128(..), Instant::now());
                let (store, name) = (store.clone(), name.clone());
                let claim = Self { store, name, holder, count: 0, written, tried: None };
                if claim.store.swap(&path, held.as_deref(), &claim.text(0), &[])?
                    && claim.stands()?
                {
                    return Ok(claim);
                }
            }
            if !wait() {
                return Err(RepositoryError::Overtaken(name.clone()));
            }
            thread::sleep(POLL.mul_f32(0.5 + fastrand::f32()));
        }
    }

    fn stands(&self) -> Result<bool> {
        if self.store.swaps_atomically() {
            return Ok(true);
        }
        thread::sleep(SETTLE);
        Ok(self.store.read(&layout::lock(&self.name))? == Some(self.text(self.count)))
    }

    fn renew(&mut self) -> Result<()> {
        let tried = *self.tried.get_or_insert_with(Instant::now);
        let (old, new) = (self.text(self.count), self.text(self.count + 1));
        if !self.store.swap(&layout::lock(&self.name), Some(&old), &new, &[])? {
            return Err(RepositoryError::Overtaken(self.name.clone()));
        }
        (self.count, self.written, self.tried) = (self.count + 1, tried, None);
        Ok(())
    }

    fn text(&self, count: u64) -> Vec<u8> {
        format!("rekindle-lock 1\nheld {:032x} {count}\n", self.holder).into_bytes()
    }
}
