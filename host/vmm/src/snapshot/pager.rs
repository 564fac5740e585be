//! Supplies a published snapshot's pages as they are touched. Each is a read of a verified drive, so it
//! is hashed before it reaches guest RAM, and waits or fails as a block does.
//!
//! Where RAM is a private mapping of the pool, a page that is ready there is mapped and not copied.
//!
//! A page that cannot be had stays missing, and is requested again until it comes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_disk::page_pool::Segment;
use rekindle_disk::{Completed, Disk, IoRequest, Op};
use rekindle_format::{BLOCK_BYTES, BLOCK_SIZE, SPAN_BYTES, Slots};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fd::OwnedFd;

use super::Userfault;
use crate::error::{Context, Error};
use crate::sandbox::Role;
use crate::sync::lock;
use crate::threads;

/// The daemon asks for a block that failed no sooner.
const RETRY_AFTER: Duration = Duration::from_secs(5);
const FILL_BYTES: u64 = 128 << 10;
const FILLS_AT_ONCE: usize = 16;
/// What one page table covers.
const SHARE_AROUND_SPANS: u64 = 4;

/// Told why pages are missing, and with `None` that they have come.
pub type OnMissingPage = Box<dyn Fn(Option<&str>) + Send>;

enum Guest {
    /// With the reason why it must never run, if there is one.
    Loading(Option<String>),
    Running(OnMissingPage),
}

struct Shared {
    faults: Userfault,
    /// The one that RAM is a mapping of.
    pool: Option<Arc<Segment>>,
    wakeup: OwnedFd,
    guest: Mutex<Guest>,
}

impl Shared {
    fn ready(&self, span: u64) -> Slots {
        self.pool.as_ref().map_or(Slots::NONE, |pool| pool.ready(span))
    }
}

/// Dropping it stops the thread.
pub struct Pager {
    shared: Arc<Shared>,
    fills: Option<SyncSender<SyncSender<Result<(), String>>>>,
}

impl Pager {
    pub fn start(
        faults: Userfault,
        pool: Option<Arc<Segment>>,
        disk: impl Disk<PageRead> + 'static,
    ) -> Result<Self, Error> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context("pager")?;
        let guest = Mutex::new(Guest::Loading(None));
        let shared = Arc::new(Shared { faults, pool, wakeup, guest });
        let (fills, inbox) = mpsc::sync_channel(1);
        let worker = Worker {
            shared: shared.clone(),
            disk,
            requested: BTreeSet::new(),
            missing: BTreeSet::new(),
            mapped: BTreeMap::new(),
            retry_at: None,
            fill: None,
            done: Completed::default(),
        };
        threads::spawn(Role::Pager, move || worker.run(&inbox))?;
        Ok(Self { shared, fills: Some(fills) })
    }

    /// The guest may run only after this has succeeded.
    pub fn commit(&self, on_missing: OnMissingPage) -> Result<(), Error> {
        let mut guest = lock(&self.shared.guest);
        if let Guest::Loading(Some(why)) = &*guest {
            return Err(Error::new(format!("a page of its memory cannot be had: {why}")));
        }
        *guest = Guest::Running(on_missing);
        // vCPUs outlive the pager, and must never find zeros where a page is missing.
        std::mem::forget(self.shared.clone());
        Ok(())
    }

    /// Blocks until no page is missing.
    pub fn fill(&self) -> Result<(), Error> {
        let (report, outcome) = mpsc::sync_channel(1);
        self.fills
            .iter()
            .try_for_each(|fills| fills.send(report.clone()))
            .context("the pager has ended")?;
        drop(report);
        self.wake();
        outcome.recv().context("the pager has ended")?.context("a page of its memory cannot be had")
    }

    fn wake(&self) {
        // It fails only when the counter is full, and then a wakeup is pending.
        let _ = rustix::io::write(&self.shared.wakeup, &1_u64.to_ne_bytes());
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.fills = None;
        self.wake();
    }
}

/// A read into guest RAM.
pub struct PageRead {
    shared: Arc<Shared>,
    bytes: Range<u64>,
    is_fill: bool,
}

impl IoRequest for PageRead {
    fn op(&self) -> Op {
        Op::Read { offset: self.bytes.start, len: self.bytes.end - self.bytes.start }
    }

    fn put(&mut self, at: u64, data: &[u8]) -> io::Result<()> {
        let (pages, []) = data.as_chunks() else { return Err(io::ErrorKind::InvalidInput.into()) };
        let offsets = (self.bytes.start + at..).step_by(BLOCK_SIZE);
        offsets.zip(pages).try_for_each(|(offset, page)| {
            let slot = (offset % SPAN_BYTES / BLOCK_BYTES) as usize;
            let faults = &self.shared.faults;
            let is_ready = self.shared.ready(offset / SPAN_BYTES).contains(slot);
            if is_ready && faults.share(offset..offset + BLOCK_BYTES).is_ok() {
                return Ok(());
            }
            faults.supply(offset, page)
        })
    }

    fn get(&mut self, _at: u64, _data: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

struct Prefetch {
    left: Range<u64>,
    open: usize,
    outcome: Result<(), String>,
    report: SyncSender<Result<(), String>>,
}

struct Worker<D> {
    shared: Arc<Shared>,
    disk: D,
    /// Pages by their offsets. Each has a thread or an asynchronous fault of KVM's that waits for it,
    /// so these are few.
    requested: BTreeSet<u64>,
    missing: BTreeSet<u64>,
    /// By span: the pages that [`Worker::share_around`] has dealt with.
    mapped: BTreeMap<u64, Slots>,
    retry_at: Option<Instant>,
    fill: Option<Prefetch>,
    done: Completed<PageRead>,
}

impl<D: Disk<PageRead>> Worker<D> {
    fn run(mut self, inbox: &Receiver<SyncSender<Result<(), String>>>) {
        loop {
            let [has_faults, is_called, has_answers] = self.wait();
            if is_called {
                let _ = rustix::io::read(&self.shared.wakeup, &mut [0; 8]);
                match inbox.try_recv() {
                    Ok(report) => {
                        self.fill = Some(Prefetch {
                            left: 0..self.disk.size(),
                            open: 0,
                            outcome: Ok(()),
                            report,
                        });
                    }
                    Err(mpsc::TryRecvError::Disconnected) => return,
                    Err(mpsc::TryRecvError::Empty) => {}
                }
            }
            if has_faults {
                for page in self.shared.faults.faults() {
                    self.share_around(page);
                    if !self.missing.contains(&page) {
                        self.request(page);
                    }
                }
            }
            if has_answers {
                self.disk.poll(&mut self.done);
            }
            if self.retry_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.missing.clone().into_iter().for_each(|page| self.request(page));
            }
            self.advance_fill();
            while let Some((pages, outcome)) = self.done.pop() {
                self.finish(&pages, outcome.map_err(|why| why.to_string()));
            }
        }
    }

    fn wait(&self) -> [bool; 3] {
        let Shared { faults, wakeup, .. } = &*self.shared;
        let sources =
            [faults.as_fd(), wakeup.as_fd(), self.disk.wake_fd().unwrap_or(wakeup.as_fd())];
        let mut watched = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let can_fill = self.fill.as_ref().is_some_and(|fill| {
            fill.open == 0 || fill.open < FILLS_AT_ONCE && !fill.left.is_empty()
        });
        let left = self.retry_at.map(|at| at.saturating_duration_since(Instant::now()));
        let left = if can_fill { Some(Duration::ZERO) } else { left };
        let _ = poll(&mut watched, left.and_then(|left| left.try_into().ok()).as_ref());
        watched.map(|source| !source.revents().is_empty())
    }

    /// Maps all that the pool has near `page`. This saves memory as well as faults, since KVM asks
    /// to write to any page that a guest has to wait for, and so gets a copy of it.
    fn share_around(&mut self, page: u64) {
        let first = page / SPAN_BYTES / SHARE_AROUND_SPANS * SHARE_AROUND_SPANS;
        for span in first..first + SHARE_AROUND_SPANS {
            let ready = self.shared.ready(span);
            if ready.is_empty() {
                continue;
            }
            let offset = |slot: usize| span * SPAN_BYTES + slot as u64 * BLOCK_BYTES;
            let mapped = self.mapped.insert(span, ready).unwrap_or_default();
            for run in (ready & !mapped).runs() {
                // What is left missing is supplied when it is touched.
                let _ = self.shared.faults.share(offset(run.start)..offset(run.end));
            }
        }
    }

    fn request(&mut self, page: u64) {
        if self.requested.insert(page) {
            let pages = PageRead {
                shared: self.shared.clone(),
                bytes: page..page + BLOCK_BYTES,
                is_fill: false,
            };
            self.disk.submit(pages, &mut self.done);
        }
    }

    fn advance_fill(&mut self) {
        if let Some(fill) = self.fill.take_if(|fill| fill.open == 0 && fill.left.is_empty()) {
            let _ = fill.report.send(fill.outcome);
        }
        while let Some(fill) = &mut self.fill
            && fill.open < FILLS_AT_ONCE
            && !fill.left.is_empty()
        {
            let bytes = fill.left.start..fill.left.end.min(fill.left.start + FILL_BYTES);
            fill.left.start = bytes.end;
            fill.open += 1;
            self.disk.submit(
                PageRead { shared: self.shared.clone(), bytes, is_fill: true },
                &mut self.done,
            );
        }
    }

    fn finish(&mut self, pages: &PageRead, outcome: Result<(), String>) {
        if let Some(fill) = self.fill.as_mut().filter(|_| pages.is_fill) {
            fill.open -= 1;
            if outcome.is_err() {
                fill.left.start = fill.left.end;
                fill.outcome = outcome;
            }
            return;
        }
        let page = pages.bytes.start;
        self.requested.remove(&page);
        match (outcome, &mut *lock(&self.shared.guest)) {
            (Ok(()), Guest::Running(on_missing)) => {
                if self.missing.remove(&page) && self.missing.is_empty() {
                    on_missing(None);
                }
            }
            (Ok(()), Guest::Loading(_)) => {}
            (Err(why), Guest::Running(on_missing)) => {
                if self.missing.insert(page) && self.missing.len() == 1 {
                    on_missing(Some(&why));
                }
                self.retry_at.get_or_insert(Instant::now() + RETRY_AFTER);
            }
            // The main thread is waiting for this page, and must get on to refuse the load.
            (Err(why), Guest::Loading(failure)) => {
                failure.get_or_insert(why);
                self.shared.faults.abandon();
            }
        }
    }
}
