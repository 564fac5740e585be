//! Waiting for an image's lock, whichever store has it. A owner keeps rewriting a note that names
//! it, so a waiter can tell one that works from one that is dead or stopped.

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rekindle_format::{ImageName, layout};

use crate::error::{RepositoryError, Result};

const MAX_OWNER_CHARS: usize = 100;

static THIS_PROCESS: LazyLock<String> = LazyLock::new(|| {
    let host = fs::read_to_string("/proc/sys/kernel/hostname");
    format!("process {} on {}", std::process::id(), host.as_deref().map_or("its host", str::trim))
});

/// The note of this process as `owner`, after `count` rewrites.
pub(super) fn owner_note(owner: u128, count: u64) -> Vec<u8> {
    format!("{}held {owner:032x} {count}\n{}\n", layout::LOCK_HEADER, *THIS_PROCESS).into_bytes()
}

pub(crate) struct LockWait<'a> {
    name: &'a ImageName,
    limit: Duration,
    began: Instant,
    announce: Option<Box<dyn FnOnce() + 'a>>,
    note: Option<Vec<u8>>,
    note_changed: Instant,
}

impl<'a> LockWait<'a> {
    /// Calls `announce` if it has to wait at all.
    pub fn new(name: &'a ImageName, limit: Duration, announce: impl FnOnce() + 'a) -> Self {
        let began = Instant::now();
        let announce = Some(Box::new(announce) as Box<_>);
        Self { name, limit, began, announce, note: None, note_changed: began }
    }

    /// Takes the owner's note as it is now, and returns how long it has stood still.
    pub(super) fn observe(&mut self, note: Option<&[u8]>) -> Duration {
        if note != self.note.as_deref() {
            self.note = note.map(<[u8]>::to_vec);
            self.note_changed = Instant::now();
        }
        self.note_changed.elapsed()
    }

    /// Fails once the wait has reached its limit.
    pub(super) fn keep_waiting(&mut self) -> Result<()> {
        if let Some(announce) = self.announce.take() {
            announce();
        }
        if self.began.elapsed() < self.limit {
            return Ok(());
        }
        let minutes = self.limit.as_secs() / 60;
        Err(self.refusal(format!("is still at work after {minutes} minutes; let it finish")))
    }

    pub(super) fn refusal(&self, why: String) -> RepositoryError {
        let note = String::from_utf8_lossy(self.note.as_deref().unwrap_or_default());
        // Whoever can write to the repository chooses this text.
        let printable = note.lines().nth(2).unwrap_or("another writer").chars();
        let owner = printable.filter(|c| !c.is_control()).take(MAX_OWNER_CHARS).collect();
        RepositoryError::Locked { name: self.name.clone(), owner, why }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_at_its_limit_and_names_the_holder() {
        let name = "os".parse().unwrap();
        let mut wait = LockWait::new(&name, Duration::ZERO, || {});
        wait.observe(Some(&owner_note(1, 2)));
        let refusal = wait.keep_waiting().unwrap_err().to_string();
        assert!(refusal.contains(&format!("process {} on ", std::process::id())), "{refusal}");
    }
}
