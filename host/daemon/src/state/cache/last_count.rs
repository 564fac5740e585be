//! What a state folder of many files took when it was last measured, so that no start has to walk
//! over all of them. Whatever its file system has lost since is taken to have gone into it.

use serde::{Deserialize, Serialize};

use crate::state::StatePath;

const FILE: &str = "usage";
/// Fewer are measured in a few milliseconds.
const MANY_FILES: u64 = 2048;
/// In seconds. Other programs may have freed as much as the cache has grown.
const MAX_AGE: u64 = 600;

#[derive(Serialize, Deserialize)]
pub(super) struct LastCount {
    time: u64,
    used: u64,
    room: u64,
}

impl LastCount {
    pub(super) fn save(root: &StatePath, files: u64, used: u64, room: u64) {
        let file = root.join(FILE);
        match serde_json::to_vec(&Self { time: crate::now(), used, room }) {
            Ok(bytes) if files >= MANY_FILES && room != u64::MAX => drop(file.replace(&bytes)),
            _ => file.remove(),
        }
    }

    pub(super) fn estimate(root: &StatePath, room: impl FnOnce() -> u64) -> Option<u64> {
        let last: Self = root.join(FILE).read_json()?;
        let is_recent = crate::now().checked_sub(last.time)? <= MAX_AGE;
        is_recent.then(|| last.used.saturating_add(last.room.saturating_sub(room())))
    }
}
