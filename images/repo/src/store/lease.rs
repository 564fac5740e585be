//! The lock on an image in a bucket or a registry: a small file that its owner keeps rewriting.
//!
//! A waiter takes over a lock that it has watched stand still for [`EXPIRY`], so a killed writer
//! needs no clean-up, and no two clocks are ever compared. The owner makes a change only within
//! [`FRESH`] of the start of a rewrite that succeeded. What is left of the expiry covers the change.
//!
//! A registry has no conditional write, so a write that comes late can hand the lock to two. There
//! the owner reads the lock back around each change, and reserves a version before it writes it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rekindle_format::{Digest, ImageName, layout};

use super::heartbeat::Heartbeat;
use super::lock_wait::{LockWait, owner_note};
use super::{Lock, LockingStore, Remote, Store};
use crate::PackWriter;
use crate::error::{RepositoryError, Result};

const RENEW_EVERY: Duration = Duration::from_secs(10);
const FRESH: Duration = Duration::from_secs(20);
const EXPIRY: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(500);
/// Where two writers can both think that they won, each waits this long and looks again.
const SETTLE: Duration = Duration::from_secs(1);
const FREE: &[u8] = b"rekindle-lock 1\nfree\n";

struct Lease {
    claim: Arc<Mutex<Claim>>,
    renewer: Option<Heartbeat>,
    scratch: PathBuf,
}

struct Claim {
    store: Remote,
    name: ImageName,
    owner: u128,
    count: u64,
    /// No later than when the file last changed.
    written: Instant,
    /// When the next count was first sent. It may have arrived, though no answer did.
    tried: Option<Instant>,
}

impl LockingStore for Remote {
    fn lock(&self, name: &ImageName, wait: &mut LockWait) -> Result<Box<dyn Lock>> {
        let claim = Arc::new(Mutex::new(Claim::win(self, name, wait)?));
        let shared = claim.clone();
        // If a renewal fails, or the thread does, `confirm` tries again, and reports.
        let renewer = Heartbeat::start(RENEW_EVERY, move || drop(shared.lock().renew())).ok();
        Ok(Box::new(Lease { claim, renewer, scratch: crate::os::scratch_folder() }))
    }
}

impl Lock for Lease {
    fn scratch(&self) -> &Path {
        &self.scratch
    }

    fn start_pack(&self) -> Result<PackWriter> {
        let file = tempfile::tempfile_in(&self.scratch);
        let file = file.map_err(RepositoryError::io("write in", &self.scratch))?;
        PackWriter::new(file, None, &self.scratch)
    }

    fn confirm(&self) -> Result<()> {
        let mut claim = self.claim.lock();
        // The first rewrite may only learn that an old one arrived.
        for _ in 0..2 {
            if claim.written.elapsed() >= FRESH {
                claim.renew()?;
            }
        }
        let is_safe = claim.is_unchallenged()? && claim.written.elapsed() < FRESH;
        is_safe.then_some(()).ok_or_else(|| claim.overtaken())
    }

    /// Lamport's splitter, which needs no clock. Each writer has written the lock, finds the
    /// version unmarked, marks it, and finds the lock still its own. Of two that do so, the one
    /// that wrote the lock later would have found the other's mark.
    fn reserve(&self, version: u64, release: Digest) -> Result<bool> {
        // Held throughout: a renewal in between would hide another writer's claim.
        let claim = self.claim.lock();
        let Claim { store, name, .. } = &*claim;
        let taken = format!("{version}");
        let won = format!("{version} {release}");
        if store.swaps_atomically() || store.has_mark(name, &won)? {
            return Ok(true);
        }
        if store.has_mark(name, &taken)? {
            return Ok(false);
        }
        store.set_mark(name, &taken)?;
        if !claim.is_unchallenged()? {
            return Err(claim.overtaken());
        }
        store.set_mark(name, &won).map(|()| true)
    }

    fn remove(mut self: Box<Self>) {
        self.renewer = None;
        if self.confirm().is_ok() {
            let claim = self.claim.lock();
            // A registry may forbid it. Then the lock is freed, as ever.
            let _ = claim.store.delete(&layout::lock(&claim.name));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewer = None;
        // If this fails, the lock expires.
        let claim = self.claim.lock();
        let path = layout::lock(&claim.name);
        let own = claim.text(claim.count);
        let _ = claim.store.with_short_deadline().swap(&path, Some(&own), FREE, &[]);
    }
}

impl Claim {
    fn win(store: &Remote, name: &ImageName, wait: &mut LockWait) -> Result<Self> {
        let path = layout::lock(name);
        loop {
            let held = store.read(&path)?;
            let unchanged_for = wait.observe(held.as_deref());
            if held.as_deref().is_none_or(|held| held == FREE) || unchanged_for >= EXPIRY {
                let owner = fastrand::u128(..);
                let written = Instant::now();
                let store = store.clone();
                let name = name.clone();
                let claim = Self { store, name, owner, count: 0, written, tried: None };
                if claim.store.swap(&path, held.as_deref(), &claim.text(0), &[])?
                    && claim.stands()?
                {
                    return Ok(claim);
                }
            }
            wait.keep_waiting()?;
            thread::sleep(POLL.mul_f32(0.5 + fastrand::f32()));
        }
    }

    fn stands(&self) -> Result<bool> {
        if !self.store.swaps_atomically() {
            thread::sleep(SETTLE);
        }
        self.is_unchallenged()
    }

    /// Whether no late write has replaced the claim. Only a registry lets one do so.
    fn is_unchallenged(&self) -> Result<bool> {
        if self.store.swaps_atomically() {
            return Ok(true);
        }
        let held = self.store.read(&layout::lock(&self.name))?;
        // The next count may have arrived, though no answer did.
        Ok(held.is_some_and(|held| [0, 1].iter().any(|next| held == self.text(self.count + next))))
    }

    fn overtaken(&self) -> RepositoryError {
        RepositoryError::Overtaken(self.name.clone())
    }

    fn renew(&mut self) -> Result<()> {
        let tried = *self.tried.get_or_insert_with(Instant::now);
        let old = self.text(self.count);
        let new = self.text(self.count + 1);
        if !self.store.swap(&layout::lock(&self.name), Some(&old), &new, &[])? {
            return Err(self.overtaken());
        }
        (self.count, self.written, self.tried) = (self.count + 1, tried, None);
        Ok(())
    }

    fn text(&self, count: u64) -> Vec<u8> {
        owner_note(self.owner, count)
    }
}
