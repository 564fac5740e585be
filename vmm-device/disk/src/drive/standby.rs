//! One healer for each disk file, chosen by a lock that dies with its holder. A second one only
//! costs time, so nobody waits for a holder that is not getting on: it may have been stopped.

use std::fs::File;
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;
use rustix::io::Errno;

use crate::drive::observer::HealObserver;
use crate::drive::session::{Event, Session};
use crate::protocol::{ClientMessage, HealState, HealStatus, Request, RequestId, Response};

const LOCK_RETRY: Duration = Duration::from_millis(250);
/// A command waits only while the other healer is writing, and so would fetch the same blocks.
const COMMAND_TAKES_OVER_AFTER: Duration = Duration::from_secs(2);
/// A drive waits for up to twice this, so that one of many takes over and the others see it.
const DRIVE_TAKES_OVER_AFTER: Duration = Duration::from_secs(15);
const RECALL_EVERY: Duration = Duration::from_secs(3);

/// Returns with the lock, or once its holder has shown no progress for a while.
pub(crate) fn stand_by(
    session: &mut Session,
    is_command: bool,
    observer: &mut impl HealObserver,
) -> Result<(), String> {
    let modified =
        |session: &Session| session.disk_file().metadata().and_then(|it| it.modified()).ok();
    let [jitter] = crate::os::random::array().unwrap_or_default();
    let limit = match is_command {
        true => COMMAND_TAKES_OVER_AFTER,
        false => DRIVE_TAKES_OVER_AFTER.mul_f32(1.0 + f32::from(jitter) / 256.0),
    };
    let mut progress = (modified(session), None);
    let mut progressed_at = Instant::now();
    let mut recalled_at = progressed_at;
    while has_another_healer(session.disk_file()) && progressed_at.elapsed() < limit {
        let total_blocks = session.geometry.blocks();
        let status =
            HealStatus { state: HealState::Standby, total_blocks, ..HealStatus::default() };
        if observer.report(status).is_break() {
            return Err("stopped".to_owned());
        }
        if !is_command && recalled_at.elapsed() >= RECALL_EVERY {
            recalled_at = Instant::now();
            // A healer's own request ids count up from one.
            session.send(&mut vec![
                ClientMessage::Cancel(RequestId::MAX),
                ClientMessage::Request(RequestId::MAX, Request::Recall),
            ]);
        }
        session.poller.wait(Some(Instant::now() + LOCK_RETRY));
        let mut seen = (modified(session), progress.1);
        for event in session.poll() {
            match event {
                Event::Response(_, Response::Checkpoint(checkpoint)) => seen.1 = Some(checkpoint),
                // The daemon or the origin is away, so no healer could get on.
                Event::Response(_, Response::Waiting(_)) => progressed_at = Instant::now(),
                _ => {}
            }
        }
        if std::mem::replace(&mut progress, seen) != seen {
            progressed_at = Instant::now();
        }
    }
    Ok(())
}

/// Takes the lock if it is free. A file system that cannot tell gets several healers.
fn has_another_healer(disk: &File) -> bool {
    let is_refused = |operation| rustix::fs::flock(disk, operation) == Err(Errno::WOULDBLOCK);
    if !is_refused(FlockOperation::NonBlockingLockExclusive) {
        return false;
    }
    // Only a healer's lock is exclusive. Network file systems make `flock` a lock on all bytes,
    // which the shared locks of the disk's own users refuse for ever.
    let is_healer = is_refused(FlockOperation::NonBlockingLockShared);
    let _ = rustix::fs::flock(disk, FlockOperation::NonBlockingUnlock);
    is_healer
}
