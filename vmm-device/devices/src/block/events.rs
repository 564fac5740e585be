//! The loop that runs an [`Engine`], whichever transport owns the thread.
//!
//! Eventfds are watched by edge and never read. That saves a system call for each notification,
//! and a descriptor that a front end hands us can neither block the loop nor make it spin.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use super::Engine;
use crate::virtio::{Interrupt, millis_until};

const DISK: u64 = u64::MAX;
const OWNER: u64 = u64::MAX - 1;

/// How long an idle loop looks for the next event before it sleeps. Waking a core that has halted
/// takes longer than serving a request does.
const BUSY_POLL: Duration = Duration::from_micros(60);
/// After looking in vain, it sleeps at once the next time, then twice, and so on up to this.
const MOST_SKIPPED: u8 = 128;

#[derive(Clone, Copy)]
pub(crate) enum EventSource {
    /// An eventfd by which the driver notifies this queue.
    Kick(u16),
    /// An eventfd that calls the loop's owner.
    Doorbell,
    /// A socket that calls the loop's owner for as long as it is readable.
    Socket,
}

/// Stands in for the driver while there is none.
pub(crate) struct NoInterrupt;

impl Interrupt for NoInterrupt {
    fn queue_used(&self, _queue: usize) {}
    fn config_changed(&self) {}
    fn needs_reset(&self) {}
}

pub(crate) struct EventLoop {
    epoll: Epoll,
    /// How many waits are to sleep at once, and how many after the next look in vain.
    skips: Cell<(u8, u8)>,
}

impl EventLoop {
    pub fn new(engine: &Engine) -> io::Result<Self> {
        let events = Self { epoll: Epoll::new()?, skips: Cell::new((0, 1)) };
        events.watch_disk(engine)?;
        Ok(events)
    }

    /// The watch ends when the disk is dropped.
    pub fn watch_disk(&self, engine: &Engine) -> io::Result<()> {
        let event = EpollEvent::new(EventSet::IN, DISK);
        engine
            .wake_fd()
            .map_or(Ok(()), |fd| self.epoll.ctl(ControlOperation::Add, fd.as_raw_fd(), event))
    }

    pub fn watch(&self, fd: RawFd, source: EventSource) -> io::Result<()> {
        let edge = EventSet::IN | EventSet::EDGE_TRIGGERED;
        let event = match source {
            EventSource::Kick(queue) => EpollEvent::new(edge, queue.into()),
            EventSource::Doorbell => EpollEvent::new(edge, OWNER),
            EventSource::Socket => EpollEvent::new(EventSet::IN, OWNER),
        };
        self.epoll.ctl(ControlOperation::Add, fd, event)
    }

    /// Call before closing `fd`: while a duplicate is open elsewhere, closing ends no watch.
    pub fn unwatch(&self, fd: RawFd) {
        // It fails only for a descriptor that is not watched.
        let _ = self.epoll.ctl(ControlOperation::Delete, fd, EpollEvent::default());
    }

    /// Serves the guest until a doorbell or a socket calls the owner.
    pub fn run(&self, engine: &mut Engine, interrupt: &dyn Interrupt) -> io::Result<()> {
        let mut events = [EpollEvent::default(); 16];
        loop {
            let timeout =
                if engine.has_work() { engine.held_until().map_or(0, millis_until) } else { -1 };
            let count = match self.wait(timeout, &mut events) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut called = false;
            for event in &events[..count] {
                match event.data() {
                    OWNER => called = true,
                    DISK => engine.poll_disk(interrupt),
                    queue => engine.kick(queue as usize),
                }
            }
            if called {
                return Ok(());
            }
            engine.turn(interrupt);
        }
    }

    fn wait(&self, timeout: i32, events: &mut [EpollEvent]) -> io::Result<usize> {
        match self.skips.get() {
            _ if timeout >= 0 => {}
            (0, next) => {
                let began = Instant::now();
                while began.elapsed() < BUSY_POLL {
                    let count = self.epoll.wait(0, events)?;
                    if count > 0 {
                        self.skips.set((0, (next / 2).max(1)));
                        return Ok(count);
                    }
                    // The driver may be waiting for this very core.
                    std::thread::yield_now();
                }
                self.skips.set((next, next.saturating_mul(2).min(MOST_SKIPPED)));
            }
            (left, next) => self.skips.set((left - 1, next)),
        }
        self.epoll.wait(timeout, events)
    }
}
