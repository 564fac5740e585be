//! The thread that fills the pool for one worker's drives. It may wait for the disk file, and
//! nothing waits for it.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::image::{ImageKey, PooledImage};
use super::link::Link;
use super::mirror::{Mirror, PoolSource};
use super::store::PagePool;
use crate::lock;
use crate::os::Doorbell;

const TICK: Duration = Duration::from_millis(500);
/// After an audit it waits so many times as long as that took.
const AUDIT_REST: u32 = 10;

struct Links {
    epoll: OwnedFd,
    /// By their tokens, which count up from one.
    open: Mutex<HashMap<u64, Arc<Link>>>,
    /// Rings when one has left.
    doorbell: Doorbell,
}

impl Links {
    fn new() -> io::Result<Arc<Self>> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let doorbell = Doorbell::new()?;
        epoll::add(&epoll, &doorbell, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        Ok(Arc::new(Self { epoll, open: Mutex::default(), doorbell }))
    }
}

/// A drive's place in the pool, which ends when this is dropped.
pub struct Membership {
    links: Arc<Links>,
    token: u64,
    link: Arc<Link>,
    image: Arc<PooledImage>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        lock(&self.links.open).remove(&self.token);
        self.image.leave(&self.link);
        self.link.close();
        let _ = epoll::delete(&self.links.epoll, &*self.link);
        self.links.doorbell.ring();
    }
}

/// Its thread runs for as long as it has members.
pub struct Filler {
    pool: Arc<PagePool>,
    key: ImageKey,
    links: Weak<Links>,
    last_token: u64,
}

impl Filler {
    pub fn new(pool: Arc<PagePool>, key: ImageKey) -> Self {
        Self { pool, key, links: Weak::new(), last_token: 0 }
    }

    /// Returns the drive's end of its link too. `source` is used if a thread has to be started.
    pub fn join(&mut self, source: PoolSource) -> io::Result<(Membership, OwnedFd)> {
        let running = self.links.upgrade().filter(|links| !lock(&links.open).is_empty());
        let links = running.clone().map_or_else(Links::new, Ok)?;
        let (link, other_end) = Link::pair()?;
        let link = Arc::new(link);
        let image = self.pool.join(&self.key, link.clone())?;
        self.last_token += 1;
        let member = Membership { links, token: self.last_token, link, image };
        let Membership { links, token, link, image } = &member;
        lock(&links.open).insert(*token, link.clone());
        epoll::add(&links.epoll, &**link, EventData::new_u64(*token), EventFlags::IN)?;
        if running.is_none() {
            let pool = self.pool.clone();
            let image = image.clone();
            let own = links.clone();
            // On the new thread, so that the drive's start does not wait for it.
            let work = move || Mirror::new(pool, image, source).map(|mirror| run(&own, mirror));
            std::thread::Builder::new().name("pool".to_owned()).spawn(work)?;
            self.links = Arc::downgrade(links);
        }
        Ok((member, other_end))
    }
}

fn run(links: &Links, mut mirror: Mirror) {
    let mut events = Vec::with_capacity(64);
    let mut audits = Audits::new(&mut mirror);
    let mut tick_at = Instant::now() + TICK;
    while !lock(&links.open).is_empty() {
        let wait = tick_at.saturating_duration_since(Instant::now());
        let wait = if audits.under_way.is_some() { Duration::ZERO } else { wait };
        events.clear();
        let _ =
            epoll::wait(&links.epoll, spare_capacity(&mut events), wait.try_into().ok().as_ref());
        for event in &events {
            let Some(link) = lock(&links.open).get(&event.data.u64()).cloned() else { continue };
            match link.receive_report() {
                Ok(Some(report)) => mirror.admit(Instant::now(), &report),
                Ok(None) => {}
                Err(_) => {
                    link.close();
                    let _ = epoll::delete(&links.epoll, &*link);
                }
            }
        }
        audits.step(&mut mirror);
        if Instant::now() >= tick_at {
            mirror.rest();
            audits.start_if_due(&mut mirror);
            tick_at = Instant::now() + TICK;
        }
    }
    mirror.rest();
}

/// Decides when the disk file is compared with the pool: once it has changed, and is still again.
struct Audits {
    /// The stamp that the last one began with, and that of the last tick.
    audited: u64,
    latest: u64,
    not_before: Instant,
    under_way: Option<Audit>,
}

struct Audit {
    began: Instant,
    next_span: u64,
    restored: usize,
}

impl Audits {
    fn new(mirror: &mut Mirror) -> Self {
        let latest = mirror.stamp();
        let audited = *lock(&mirror.image.stamp).get_or_insert(latest);
        Self { audited, latest, not_before: Instant::now(), under_way: None }
    }

    fn start_if_due(&mut self, mirror: &mut Mirror) {
        let began = Instant::now();
        let is_still = std::mem::replace(&mut self.latest, mirror.stamp()) == self.latest;
        let is_due = self.latest != self.audited && began >= self.not_before;
        if is_still && is_due && self.under_way.is_none() {
            self.audited = self.latest;
            self.under_way = Some(Audit { began, next_span: 0, restored: 0 });
        }
    }

    fn step(&mut self, mirror: &mut Mirror) {
        let Some(audit) = &mut self.under_way else { return };
        if let Some(span) = mirror.image.next_span(audit.next_span)
            && let Some(restored) = mirror.audit(span)
        {
            audit.next_span = span + 1;
            audit.restored += restored;
            return;
        }
        if audit.restored > 0 {
            // Their healers look for the rest.
            mirror.image.notify_restored(audit.restored);
        }
        *lock(&mirror.image.stamp) = Some(self.audited);
        self.not_before = Instant::now() + audit.began.elapsed() * AUDIT_REST;
        self.under_way = None;
    }
}
