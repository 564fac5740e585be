//! A drive's healer thread. It has a session of its own, which it ends while the disk is whole.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::config::{HealMode, ImageSpec};
use crate::drive::heal::make_whole;
use crate::drive::observer::HealObserver;
use crate::drive::session::Session;
use crate::drive::{DriveHandle, Target};
use crate::healer::{Goal, HealerSettings};
use crate::lock;
use crate::os::Doorbell;
use crate::os::threads::{self, Kind};
use crate::protocol::{HealState, HealStatus};

/// The guest counts as busy for this long after a request.
const BUSY_FOR: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// Lasting damage must not make the healer read the whole disk over and over.
const REST_BEFORE_ANOTHER_LOOK: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(3600);
const LOG_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Signals {
    stop: AtomicBool,
    damage_seen: AtomicBool,
    /// That of the thread's current session.
    doorbell: Mutex<Option<Doorbell>>,
}

/// Dropping it stops the thread, without waiting for a read that may hang.
pub(crate) struct HealerThread {
    signals: Arc<Signals>,
    thread: Thread,
}

impl HealerThread {
    pub(crate) fn start(
        spec: &ImageSpec,
        session: &Session,
        drive: DriveHandle,
    ) -> io::Result<Option<Self>> {
        let (state, delay) = match spec.heal {
            HealMode::Off => return Ok(None),
            HealMode::On => (HealState::Checking, Duration::ZERO),
            HealMode::Delayed => {
                (HealState::Delayed, spec.heal_delay.unwrap_or(ImageSpec::DEFAULT_HEAL_DELAY).0)
            }
        };
        drive.lock().healing.state = state;
        let signals = Arc::<Signals>::default();
        let now = Instant::now();
        let mut target = session.target.clone();
        target.request.is_drive = false;
        let worker = HealerLoop {
            target,
            settings: HealerSettings { rate: spec.heal_rate.map(|rate| rate.0), timeout: None },
            scrub: spec.scrub.map(|period| period.0),
            drive,
            signals: signals.clone(),
            repaired_before: 0,
            last_request: (0, None),
            rate: 0,
            counted: (0, now),
            last_log: now,
        };
        let thread =
            threads::spawn(Kind::Healer, move || _ = worker.work(now + delay))?.thread().clone();
        Ok(Some(Self { signals, thread }))
    }

    pub(crate) fn damage_seen(&self) {
        if !self.signals.damage_seen.swap(true, Ordering::SeqCst) {
            self.thread.unpark();
        }
    }
}

impl Drop for HealerThread {
    fn drop(&mut self) {
        self.signals.stop.store(true, Ordering::SeqCst);
        lock(&self.signals.doorbell).iter().for_each(Doorbell::ring);
        self.thread.unpark();
    }
}

struct HealerLoop {
    target: Target,
    settings: HealerSettings,
    scrub: Option<Duration>,
    drive: DriveHandle,
    signals: Arc<Signals>,
    repaired_before: u64,
    /// The guest's count of requests, and when that last changed.
    last_request: (u64, Option<Instant>),
    /// Its requests per second, up to when that count was last taken.
    rate: u32,
    counted: (u64, Instant),
    last_log: Instant,
}

impl HealerLoop {
    fn work(mut self, start_at: Instant) -> ControlFlow<()> {
        let mut goal = Goal::Resume;
        let mut retry = FIRST_RETRY;
        let mut rest = REST_BEFORE_ANOTHER_LOOK;
        let mut was_whole = false;
        self.sleep(Some(start_at), false)?;
        loop {
            let outcome = self.attempt(goal);
            self.stopped()?;
            let release = &self.target.request.image;
            let mut drive = self.drive.lock();
            self.repaired_before = drive.healing.repaired_blocks;
            let healing = &mut drive.healing;
            let repaired = match outcome {
                Ok(repaired) => repaired,
                Err(error) => {
                    healing.state = HealState::Failed;
                    healing.error = Some(error.clone());
                    drop(drive);
                    tracing::warn!(
                        "{release}: healing failed, and starts again in {retry:?}: {error}"
                    );
                    self.sleep(Some(Instant::now() + retry), false)?;
                    retry = (retry * 2).min(LONGEST_RETRY);
                    continue;
                }
            };
            healing.state = HealState::Whole;
            healing.checked_blocks = healing.total_blocks;
            healing.wrong_blocks = 0;
            healing.waiting_for = None;
            healing.error = None;
            drop(drive);
            if repaired > 0 || !was_whole {
                tracing::info!("{release}: the disk is whole; {repaired} blocks were repaired");
                rest = REST_BEFORE_ANOTHER_LOOK;
            }
            let whole_at = Instant::now();
            let scrub_at = self.scrub.map(|scrub| whole_at + scrub);
            self.sleep(scrub_at, true)?;
            if scrub_at.is_none_or(|at| Instant::now() < at) {
                self.sleep(scrub_at.into_iter().chain([whole_at + rest]).min(), false)?;
                rest = (rest * 2).min(LONGEST_REST);
            }
            // After damage, another drive's healer may have looked over the disk already.
            let is_scrub = scrub_at.is_some_and(|at| Instant::now() >= at);
            goal = if is_scrub { Goal::Heal } else { Goal::Resume };
            retry = FIRST_RETRY;
            was_whole = true;
        }
    }

    fn attempt(&mut self, goal: Goal) -> Result<u64, String> {
        let mut session = Session::open(&self.target).map_err(|refusal| refusal.to_string())?;
        *lock(&self.signals.doorbell) = Some(session.poller.doorbell());
        make_whole(&mut session, goal, self.settings, self)
    }

    fn sleep(&self, until: Option<Instant>, ends_on_damage: bool) -> ControlFlow<()> {
        loop {
            self.stopped()?;
            let left = until.map(|until| until.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO)
                || ends_on_damage && self.signals.damage_seen.load(Ordering::SeqCst)
            {
                return ControlFlow::Continue(());
            }
            left.map_or_else(std::thread::park, std::thread::park_timeout);
        }
    }

    fn stopped(&self) -> ControlFlow<()> {
        match self.signals.stop.load(Ordering::SeqCst) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }
}

impl HealObserver for HealerLoop {
    fn report(&mut self, mut status: HealStatus) -> ControlFlow<()> {
        status.repaired_blocks += self.repaired_before;
        if status.state == HealState::Healing && self.last_log.elapsed() >= LOG_EVERY {
            self.last_log = Instant::now();
            let HealStatus { repaired_blocks, wrong_blocks, .. } = status;
            let release = &self.target.request.image;
            tracing::info!(
                "{release}: healing; {repaired_blocks} blocks repaired, {wrong_blocks} to go"
            );
        }
        self.drive.lock().healing = status;
        self.stopped()
    }

    fn guest_load(&mut self, now: Instant) -> Option<u32> {
        let (requests, waiting) = {
            let reads = &self.drive.lock().reads;
            (reads.requests, reads.waiting_requests)
        };
        if requests != self.last_request.0 {
            self.last_request = (requests, Some(now));
        }
        let (before, since) = self.counted;
        if now >= since + BUSY_FOR {
            self.rate = ((requests - before) as f64 / (now - since).as_secs_f64()) as u32;
            self.counted = (requests, now);
        }
        let is_busy = waiting > 0 || self.last_request.1.is_some_and(|at| now < at + BUSY_FOR);
        is_busy.then_some(self.rate)
    }

    fn run_begins(&mut self) {
        self.signals.damage_seen.store(false, Ordering::SeqCst);
    }
}
