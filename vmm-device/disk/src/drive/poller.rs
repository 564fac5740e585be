//! One descriptor that becomes readable on a timer, on a doorbell, or when a socket is ready.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::os::Doorbell;

pub(crate) struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    doorbell: Doorbell,
    set_for: Option<Instant>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, timer_flags)?,
            doorbell: Doorbell::new()?,
            set_for: None,
        };
        poller.watch(&poller.timer)?;
        poller.watch(&poller.doorbell)?;
        Ok(poller)
    }

    pub(crate) fn doorbell(&self) -> Doorbell {
        self.doorbell.clone()
    }

    pub(crate) fn watch(&self, source: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(0), EventFlags::IN)?)
    }

    pub(crate) fn watch_writable(&self, source: impl AsFd, writable: bool) -> io::Result<()> {
        let flags = if writable { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.epoll, source, EventData::new_u64(0), flags)?)
    }

    /// Closing is not enough: a child that is between fork and exec keeps a descriptor alive.
    pub(crate) fn unwatch(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    /// Makes sure of a wake at `at` or earlier.
    pub(crate) fn wake_by(&mut self, at: Instant) {
        if self.set_for.is_some_and(|set_for| set_for <= at) {
            return;
        }
        // Zero would switch the timer off.
        let delay = at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let it_value =
            Timespec { tv_sec: delay.as_secs() as i64, tv_nsec: delay.subsec_nanos().into() };
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        let set = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        self.set_for = set.ok().map(|_| at);
    }

    /// Call before looking for work, so that a later ring is not lost.
    pub(crate) fn reset(&mut self) {
        self.doorbell.reset();
        if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() {
            self.set_for = None;
        }
    }

    /// May return early.
    pub(crate) fn wait(&mut self, until: Option<Instant>) {
        until.into_iter().for_each(|at| self.wake_by(at));
        let _ = rustix::event::poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], None);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
