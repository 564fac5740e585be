//! The lock on an image in a bucket or a registry: a small file that its holder keeps rewriting.
//!
//! A waiter takes over a lock that it has watched stand still for [`EXPIRY`], so a killed writer
//! needs no clean-up, and no two clocks are ever compared. The holder makes a change only within
//! [`FRESH`] of the start of a rewrite that succeeded. What is left of the expiry covers the change.
//!
//! A registry has no conditional write, so a write that comes late can hand the lock to two. There
//! the holder reads the lock back around each change, and reserves a version before it writes it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rekindle_format::{Digest, ImageName, layout};

use super::heartbeat::Heartbeat;
use super::waiter::{Waiter, holder_note};
use super::{Lock, Remote, Store};
use crate::error::{RepositoryError, Result};
use crate::{PackWriter, lock};

const RENEW_EVERY: Duration = Duration::from_secs(10);
const FRESH: Duration = Duration::from_secs(20);
const EXPIRY: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(500);
/// Where two writers can both think that they won, each waits this long and looks again.
const SETTLE: Duration = Duration::from_secs(1);
const FREE: &[u8] = b"rekindle-lock 1\nfree\n";

pub(super) struct Lease {
    claim: Arc<Mutex<Claim>>,
    renewer: Option<Heartbeat>,
    scratch: PathBuf,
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
    pub fn take(store: &Remote, name: &ImageName, waiter: &mut Waiter) -> Result<Self> {
        let claim = Arc::new(Mutex::new(Claim::win(store, name, waiter)?));
        let shared = claim.clone();
        // If a renewal fails, or the thread does, `confirm` tries again, and reports.
        let renewer = Heartbeat::start(RENEW_EVERY, move || drop(lock(&shared).renew())).ok();
        Ok(Self { claim, renewer, scratch: crate::scratch_folder() })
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
        let mut claim = lock(&self.claim);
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
        let claim = lock(&self.claim);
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
            let claim = lock(&self.claim);
            // A registry may forbid it. Then the lock is freed, as ever.
            let _ = claim.store.delete(&layout::lock(&claim.name));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewer = None;
        // If this fails, the lock expires.
        let claim = lock(&self.claim);
        let (path, own) = (layout::lock(&claim.name), claim.text(claim.count));
        let _ = claim.store.hasty().swap(&path, Some(&own), FREE, &[]);
    }
}

impl Claim {
    fn win(store: &Remote, name: &ImageName, waiter: &mut Waiter) -> Result<Self> {
        let path = layout::lock(name);
        loop {
            let held = store.read(&path)?;
            let unchanged_for = waiter.observe(held.as_deref());
            if held.as_deref().is_none_or(|held| held == FREE) || unchanged_for >= EXPIRY {
                let (holder, written) = (fastrand::u128(..), Instant::now());
                let (store, name) = (store.clone(), name.clone());
                let claim = Self { store, name, holder, count: 0, written, tried: None };
                if claim.store.swap(&path, held.as_deref(), &claim.text(0), &[])?
                    && claim.stands()?
                {
                    return Ok(claim);
                }
            }
            waiter.keep_waiting()?;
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
        let (old, new) = (self.text(self.count), self.text(self.count + 1));
        if !self.store.swap(&layout::lock(&self.name), Some(&old), &new, &[])? {
            return Err(self.overtaken());
        }
        (self.count, self.written, self.tried) = (self.count + 1, tried, None);
        Ok(())
    }

    fn text(&self, count: u64) -> Vec<u8> {
        holder_note(self.holder, count)
    }
}
