//! The disks that wait for room in one window, first come first served. A disk stands in it once.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

/// A disk that leaves its turn unused for this long, being busy with its files, loses it.
const TURN_LASTS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    None,
    ForOne,
    /// So a disk that passes the queue takes nothing from its first.
    ForMore,
}

#[derive(Default)]
pub(super) struct WaitQueue {
    waiting: VecDeque<(u64, Waker)>,
    /// Since when others have seen that there is room for the first.
    offered_at: Option<Instant>,
}

impl WaitQueue {
    /// True if `disk` may use the room. Otherwise it is in the queue.
    pub(super) fn take_turn(&mut self, now: Instant, disk: u64, waker: &Waker, room: Room) -> bool {
        if room == Room::None {
            self.offered_at = None;
        } else if self.is_behind_another(disk)
            && now >= *self.offered_at.get_or_insert(now) + TURN_LASTS
        {
            self.advance();
        }
        if room == Room::ForMore || room == Room::ForOne && !self.is_behind_another(disk) {
            self.leave(disk);
            return true;
        }
        if self.waiting.iter().all(|(other, _)| *other != disk) {
            self.waiting.push_back((disk, waker.clone()));
        }
        false
    }

    pub(super) fn leave(&mut self, disk: u64) {
        match self.waiting.iter().position(|(other, _)| *other == disk) {
            Some(0) => self.advance(),
            Some(at) => drop(self.waiting.remove(at)),
            None => {}
        }
    }

    pub(super) fn wake_first(&self) {
        self.waiting.front().into_iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    fn is_behind_another(&self, disk: u64) -> bool {
        self.waiting.front().is_some_and(|(first, _)| *first != disk)
    }

    fn advance(&mut self) {
        self.waiting.pop_front();
        self.offered_at = None;
        self.wake_first();
    }
}
