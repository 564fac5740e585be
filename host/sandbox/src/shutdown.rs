//! Bounds the time that a guest may take to power off, once its program has ended.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rekindle_agent::job::Outcome;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::output::Sink;
use crate::program::Mailbox;

/// A guest with much memory can hold gigabytes that are yet to be written.
const FLUSH_GRACE: Duration = Duration::from_secs(300);
const POWER_OFF_GRACE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_secs(1);

/// Waits for the end of `monitor`, a pidfd. False if the guest's grace runs out first.
pub fn ends_in_time(monitor: &OwnedFd, mailbox: &Mailbox, sink: &Sink) -> bool {
    let mut grace = Grace::default();
    while !has_ended(monitor, TICK) {
        if grace.expires(mailbox.outcome(), sink.is_behind()) {
            return false;
        }
    }
    true
}

/// Waits for at most `timeout`.
pub fn has_ended(monitor: &OwnedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    let wait = || poll(&mut [PollFd::new(monitor, PollFlags::IN)], timeout.as_ref());
    rustix::io::retry_on_intr(wait) == Ok(1)
}

/// It counts ticks and reads no clock, so time in which this process is stopped is not charged.
#[derive(Default)]
struct Grace {
    flushing: Duration,
    powering_off: Duration,
}

impl Grace {
    /// Charges one tick to the step that the guest reports. The guest can write any report at any
    /// time, so none gives time back.
    fn expires(&mut self, outcome: Option<Outcome>, is_reader_behind: bool) -> bool {
        match outcome {
            // The guest is held up by a slow reader, who must still get all the output.
            Some(Outcome { is_flushing: true, .. }) if is_reader_behind => {}
            Some(Outcome { is_flushing: true, .. }) => self.flushing += TICK,
            Some(_) => self.powering_off += TICK,
            None => {}
        }
        self.flushing > FLUSH_GRACE || self.powering_off > POWER_OFF_GRACE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_the_program_nor_a_slow_reader_uses_up_the_grace() {
        let ended = |is_flushing| Some(Outcome { is_flushing, ..Outcome::default() });
        for (outcome, is_reader_behind, ticks) in [
            (None, false, None),
            (ended(true), true, None),
            (ended(true), false, Some(300)),
            (ended(false), true, Some(30)),
        ] {
            let mut grace = Grace::default();
            let last = (0..1000).find(|_| grace.expires(outcome.clone(), is_reader_behind));
            assert_eq!(last, ticks, "{outcome:?}");
        }
    }
}
