//! The one record that explains a VM's start: the time of each phase, where the kernel came from,
//! and for each verified drive its release, and the bytes and stalls of each source.
//!
//! The monitor cannot see into the guest, so it takes the start to be over when the guest has left
//! its drives alone for a while.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rekindle_disk::drive::DriveHandle;
use rekindle_disk::protocol::DriveStatus;
use serde_json::{Map, Value, json};

use crate::sync::lock;

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
const QUIET_FOR: Duration = Duration::from_secs(3);
const LONGEST_START: Duration = Duration::from_secs(120);

struct State {
    /// The guest's count of requests, and when it was last seen busy.
    activity: (u64, Instant),
    finished: Option<Value>,
}

pub struct StartRecord {
    /// By their IDs.
    pub drives: BTreeMap<String, DriveHandle>,
    phases: Vec<(&'static str, Duration)>,
    boot: Value,
    running_since: Instant,
    state: Mutex<State>,
}

impl StartRecord {
    /// The guest begins to run `now`, after `phases`.
    pub fn new(
        now: Instant,
        phases: Vec<(&'static str, Duration)>,
        boot: Value,
        drives: BTreeMap<String, DriveHandle>,
    ) -> Self {
        let state = Mutex::new(State { activity: (0, now), finished: None });
        Self { drives, phases, boot, running_since: now, state }
    }

    /// The record; until the start is over, as far as it has come.
    pub fn get(&self) -> Value {
        let state = lock(&self.state);
        state.finished.clone().unwrap_or_else(|| self.render(state.activity.1, None))
    }

    /// Logs the record if the start is over. Returns whether it has to be called again.
    pub fn poll(&self, now: Instant, has_stopped: bool) -> bool {
        let mut state = lock(&self.state);
        if state.finished.is_some() {
            return false;
        }
        let reads: Vec<_> = self.drives.values().map(|drive| drive.status().reads).collect();
        let requests = reads.iter().map(|reads| reads.requests).sum();
        if requests != state.activity.0 || reads.iter().any(|reads| reads.waiting_requests > 0) {
            state.activity = (requests, now);
        }
        let has_begun = requests > 0 || self.drives.is_empty();
        let ended_by = match () {
            () if has_stopped => "stop",
            () if has_begun && now >= state.activity.1 + QUIET_FOR => "quiet",
            () if now >= self.running_since + LONGEST_START => "time",
            () => return true,
        };
        let record = self.render(state.activity.1, Some(ended_by));
        tracing::info!("start record: {record}");
        state.finished = Some(record);
        false
    }

    fn render(&self, last_busy: Instant, ended_by: Option<&str>) -> Value {
        let guest = ("guest", last_busy - self.running_since);
        let phase =
            |&(name, time): &(&str, Duration)| (name.to_owned(), json!(time.as_micros() as u64));
        let phases: Map<_, _> = self.phases.iter().chain([&guest]).map(phase).collect();
        let drive = |(id, handle): (&String, &DriveHandle)| {
            let DriveStatus { name, version, root_hash, reads, .. } = handle.status();
            let record = json!({ "name": name, "version": version, "root_hash": root_hash, "sources": reads.sources });
            (id.clone(), record)
        };
        let drives: Map<_, _> = self.drives.iter().map(drive).collect();
        json!({ "ended_by": ended_by, "phases_us": phases, "boot": self.boot, "drives": drives })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_finished_once() {
        let now = Instant::now();
        let record = StartRecord::new(
            now,
            vec![("drives", Duration::from_millis(2))],
            Value::Null,
            BTreeMap::new(),
        );
        assert!(record.poll(now + QUIET_FOR / 2, false));
        assert_eq!(record.get()["ended_by"], Value::Null);
        assert!(!record.poll(now + QUIET_FOR, false));
        assert!(!record.poll(now + QUIET_FOR, true));
        let phases = json!({ "drives": 2000, "guest": 0 });
        assert_eq!(
            record.get(),
            json!({ "ended_by": "quiet", "phases_us": phases, "boot": null, "drives": {} })
        );
    }
}
